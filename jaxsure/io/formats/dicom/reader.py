"""Reading DICOM."""

import collections
import contextlib
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError, prefix_errors
from jaxsure.io.colour import Colour, ColourModel
from jaxsure.io.files import is_dicom, list_visible_entries, wrap_read_errors
from jaxsure.io.formats.dicom import planes as dicom_planes
from jaxsure.io.formats.dicom.geometry import derive_geometry, group_by_slice
from jaxsure.io.formats.dicom.planes import Plane, open_dataset
from jaxsure.io.image import Image, Scaling, allocate_array, release_pages


class Header(NamedTuple):
    """An image's planes in the order of its frames, and whether they came from a directory."""

    planes: list[Plane]
    is_directory: bool


def is_non_image_object(path: Path) -> bool:
    """Returns whether a DICOM file is a report, plan or other object without pixels.

    An unreadable file counts as an image, so that reading it reports the damage.
    """
    with contextlib.suppress(JaxsureError), wrap_read_errors(path, "DICOM"):
        return _lacks_pixels_by_design(open_dataset(path, with_pixels=False))
    return False


def _lacks_pixels_by_design(dataset: pydicom.Dataset) -> bool:
    """A truncated image also lacks the pixel attributes, but its SOP class names an image."""
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    is_identified = bool(sop_class) and "SOPInstanceUID" in dataset
    return (
        is_identified and "Image Storage" not in sop_class.name and "BitsAllocated" not in dataset
    )


def read_file(path: Path) -> list[Image]:
    is_directory = path.is_dir()
    planes_by_series: dict[Hashable, list[Plane]] = collections.defaultdict(list)
    first_datasets: dict[Hashable, pydicom.Dataset] = {}
    for file_path in filter(is_dicom, list_visible_entries(path)) if is_directory else [path]:
        with prefix_errors(file_path.name if is_directory else ""):
            dataset = open_dataset(file_path, with_pixels=False)
            if _lacks_pixels_by_design(dataset):
                continue
            if "BitsAllocated" not in dataset:
                raise JaxsureError("holds no image, or is truncated")
            for plane in dicom_planes.list_planes(file_path, dataset):
                planes_by_series[plane.series_key].append(plane)
                first_datasets.setdefault(plane.series_key, dataset)
    return [
        _read_image(planes, first_datasets[key], is_directory)
        for key, planes in planes_by_series.items()
    ]


def _read_image(planes: list[Plane], dataset: pydicom.Dataset, is_directory: bool) -> Image:
    """`dataset` is the header of one file, for the attributes that all of `planes` share."""
    groups = group_by_slice(planes)
    planes = [plane for group in groups for plane in group]
    is_volume = len({len(group) for group in groups}) == 1
    # A mosaic holds one volume per repetition.
    time_keyword = "RepetitionTime" if dicom_planes.is_mosaic(dataset) else "FrameTime"
    time_step = float(dataset.get(time_keyword) or 0) / 1000
    has_time_index = any(plane.time_key[0] for plane in planes)
    if is_volume and (len(groups) > 1 or time_step or has_time_index):
        sizes = {"Z": len(groups), "T": len(groups[0])}
    else:
        sizes = {"Q": len(planes)}
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    sizes |= dict(zip("YX", planes[0].shape, strict=True))
    if dataset.SamplesPerPixel > 1 or dicom_planes.is_palette_colour(dataset):
        sizes["S"] = 3
    layout = Layout.from_shape(tuple(sizes.values()), "".join(sizes))

    stored_dtype = dicom_planes.get_stored_dtype(dataset)
    scaling, *other_scalings = {Scaling(stored_dtype, x.slope, x.intercept) for x in planes}
    is_scaled = bool(other_scalings) or not scaling.is_identity
    dtype = np.result_type(stored_dtype, np.float32) if is_scaled else stored_dtype
    padding, fill = dataset.get("PixelPaddingValue"), None
    header_only = [] if is_volume else ["the position of each slice"]
    # With several scalings the padding has no single physical value, and becomes NaN.
    blank = padding if isinstance(padding, int) and other_scalings else None
    if isinstance(padding, int) and not other_scalings:
        fill = float(np.array(padding * scaling.slope + scaling.offset).astype(dtype))
    colour = Colour(icc_profile=dataset.get("ICCProfile"))
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        if is_scaled:  # Inverting would change the physical values.
            header_only.append("the inverted display (MONOCHROME1)")
        else:
            range_sum = -1 if stored_dtype.kind == "i" else 2**dataset.BitsStored - 1
            colour = Colour(ColourModel.INVERTED, full_scale=range_sum)
    if "ModalityLUTSequence" in dataset:
        header_only.append("the modality look-up table")
    return Image(
        _decode_planes(planes, layout, dtype, blank),
        layout,
        header=Header(planes, is_directory),
        scaling=scaling if is_scaled and not other_scalings else None,
        geometry=derive_geometry([group[0] for group in groups], is_volume, time_step),
        colour=colour,
        fill=fill,
        header_only=tuple(header_only),
    )


def _decode_planes(
    planes: list[Plane], layout: Layout, dtype: np.dtype, blank: int | None
) -> np.ndarray:
    """Returns the physical values, with NaN where `blank` is stored. Each file is decoded once."""
    pixels = allocate_array(layout.shape, dtype)
    targets = pixels.reshape(len(planes), *layout.plane_shape, -1)
    indices_by_path = collections.defaultdict(list)
    for index, plane in enumerate(planes):
        indices_by_path[plane.path].append(index)
    for path, indices in indices_by_path.items():
        frames = dicom_planes.decode_frames(open_dataset(path, with_pixels=True))
        for index in indices:
            plane = planes[index]
            stored = frames[plane.frame_index][plane.region]
            scaling = Scaling(stored.dtype, plane.slope, plane.intercept, blank)
            release_pages(targets)[index] = (
                stored if scaling.is_identity else scaling.decode(stored)
            )
    return pixels
