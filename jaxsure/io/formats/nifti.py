"""NIfTI, with its affine, units, scaling and the rest of its header."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from jaxtyping import Float
from numpy.lib import recfunctions

from jaxsure.data.layout import Layout
from jaxsure.io.conversion import Metadata, list_picture_metadata
from jaxsure.io.geometry import MICROMETRES_PER_MILLIMETRE, Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image, Scaling

# NIfTI's seven axes have fixed meanings.
_AXES = "XYZTCNN"
_MAX_NIFTI1_SIZE = 2**15 - 1
# Axes are orthogonal if the cosines of their angles are below this.
_MAX_COSINE = 1e-4

# nibabel prints a line for each header field that it repairs.
nibabel.imageglobals.logger.setLevel(logging.ERROR)


class Header(NamedTuple):
    """The header, and its `pixdim` before nibabel replaces each 0, meaning unknown, by 1."""

    fields: nibabel.Nifti1Header
    pixdim: Float[np.ndarray, " 8"]


def read_file(path: Path) -> list[Image]:
    file = nibabel.load(path, mmap="r")
    assert isinstance(file, nibabel.Nifti1Image), "it holds no volume"
    layout = Layout.from_shape(file.shape, _AXES[: len(file.shape)])
    with nibabel.openers.ImageOpener(str(path)) as stream:
        block = stream.read(file.header_class.sizeof_hdr)
    header = Header(file.header, file.header_class(block, check=False)["pixdim"])
    proxy = file.dataobj
    assert isinstance(proxy, nibabel.arrayproxy.ArrayProxy)
    stored = np.asanyarray(proxy.get_unscaled())
    image = Image(stored, layout, header=header, geometry=_read_geometry(header))
    if stored.dtype.names:  # RGB24 or RGBA32, to which no scaling applies.
        pixels = np.stack([stored[name] for name in stored.dtype.names], axis=-1)
        image = image.with_pixels(pixels, layout.axes + "S")
        return [dataclasses.replace(image, alpha=len(stored.dtype.names) == 4)]
    scaling = Scaling(stored.dtype, float(proxy.slope), float(proxy.inter))
    if scaling.is_identity:
        return [image]
    return [dataclasses.replace(image, pixels=scaling.decode(stored), scaling=scaling)]


def _read_geometry(header: Header) -> Geometry:
    fields = header.fields
    length_unit, time_unit = fields.get_xyzt_units()
    affine = fields.get_best_affine() if fields["sform_code"] or fields["qform_code"] else None
    if length_unit == "unknown" and affine is not None:
        # An identity without a unit is a placeholder. Any other affine is in mm by convention.
        if np.array_equal(affine, np.eye(4)):
            affine = None
        else:
            length_unit = "mm"
    if length_unit == "unknown":
        micrometres_per_unit = np.nan
    elif length_unit == "mm":
        micrometres_per_unit = MICROMETRES_PER_MILLIMETRE
    else:
        micrometres_per_unit = convert_to_canonical_unit(1, length_unit, "X")
    steps = np.abs(header.pixdim[1:5].astype(float))
    spacing = dict(zip("XYZ", steps[:3] * micrometres_per_unit, strict=True))
    if time_unit != "unknown":
        spacing["T"] = convert_to_canonical_unit(steps[3], time_unit, "T")
    if affine is not None:
        affine[:3] *= micrometres_per_unit / MICROMETRES_PER_MILLIMETRE
    return Geometry(spacing, patient_affine=affine)


def rewrite_file(path: Path, images: list[Image]) -> None:
    (image,) = images
    assert isinstance(image.header, Header)
    fields = image.header.fields
    pixels = _arrange_pixels(image) if fields.get_data_dtype().names else image.pixels
    pixels = image.scaling.encode(pixels) if image.scaling else pixels
    is_nifti2 = isinstance(fields, nibabel.Nifti2Header)
    image_class = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
    file = image_class(pixels, None, fields, dtype=pixels.dtype)
    file.header["pixdim"][1:] = np.abs(image.header.pixdim[1:])
    _save_file(path, file, image.scaling)


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    # NIfTI has no blank value, so an image with missing data stays in floats.
    scaling = image.scaling if image.scaling and image.scaling.blank is None else None
    pixels = _arrange_pixels(image)
    pixels = scaling.encode(pixels) if scaling else pixels
    pixels = pixels.astype(np.float32) if pixels.dtype == np.float16 else pixels
    is_nifti2 = max(pixels.shape) > _MAX_NIFTI1_SIZE
    image_class = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
    file = image_class(pixels, None, dtype=pixels.dtype)
    _write_geometry(file.header, image.geometry)
    _save_file(path, file, scaling)
    stored = {Metadata.PIXEL_SIZE, Metadata.SLICE_SPACING, Metadata.TIME_STEP}
    if pixels.dtype.names:
        stored |= list_picture_metadata(image)
    elif set(image.layout.axes) <= set("XYZTC"):
        stored.add(Metadata.AXES)
    return stored | {Metadata.PATIENT_AFFINE}


def _save_file(path: Path, file: nibabel.Nifti1Image, scaling: Scaling | None) -> None:
    if scaling:
        file.header.set_slope_inter(scaling.slope, scaling.offset)
    file.to_filename(path)


def _write_geometry(header: nibabel.Nifti1Header, geometry: Geometry) -> None:
    """Without a patient affine both transform codes stay 0, which claims no orientation."""
    spacing, affine = geometry.spacing, geometry.patient_affine
    has_length_unit = affine is not None or bool(spacing.keys() - {"T"})
    if affine is not None:
        header.set_sform(affine, "scanner")
        steps = np.linalg.norm(affine[:3, :3], axis=0)
        directions = affine[:3, :3] / steps
        # The qform cannot express the shear of a tilted gantry.
        if np.allclose(directions.T @ directions, np.eye(3), atol=_MAX_COSINE):
            header.set_qform(affine, "scanner")
        header["pixdim"][1:4] = steps
    elif has_length_unit:
        # The default step of 1 would read as 1 mm, so an unknown step is written as 0.
        for index, (axis, size) in enumerate(zip("XYZ", header.get_data_shape(), strict=False)):
            if axis in spacing or size > 1:
                header["pixdim"][index + 1] = spacing.get(axis, 0) / MICROMETRES_PER_MILLIMETRE
    if "T" in spacing:
        header["pixdim"][4] = spacing["T"]
    header.set_xyzt_units("mm" if has_length_unit else None, "sec" if "T" in spacing else None)


def _arrange_pixels(image: Image) -> np.ndarray:
    """Returns the pixels in NIfTI's axis order, with 8-bit colour as a structured dtype."""
    pixels, axes = image.pixels, image.layout.axes
    if pixels.dtype == np.uint8 and "S" in axes and image.stack.is_rgb:
        dtype = np.dtype([(name, np.uint8) for name in "RGBA"[: image.layout.channel_count]])
        samples_last = np.ascontiguousarray(np.moveaxis(pixels, axes.index("S"), -1))
        pixels = recfunctions.unstructured_to_structured(samples_last, dtype)
        axes = axes.replace("S", "")
    axes = axes if "C" in axes else axes.replace("S", "C")
    source_by_target = {_AXES.index(x): i for i, x in enumerate(axes) if x in "XYZTC"}
    # Any other axis takes the first free position, but not a Z that the affine gives a meaning.
    free_targets = {2, 3, 5, 6} if image.geometry.patient_affine is None else {3, 5, 6}
    for source in sorted(set(range(len(axes))) - set(source_by_target.values()), reverse=True):
        source_by_target[min(free_targets - source_by_target.keys())] = source
    ordered = pixels.transpose([source_by_target[target] for target in sorted(source_by_target)])
    missing_targets = set(range(max(source_by_target))) - source_by_target.keys()
    return np.expand_dims(ordered, sorted(missing_targets))
