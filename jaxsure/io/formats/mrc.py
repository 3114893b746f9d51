"""MRC, with its voxel size, origin, labels and extended header."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mrcfile
import numpy as np

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.conversion import Metadata
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image

_ANGSTROMS_PER_MICROMETRE = 1e4
# IMOD writes its stamp at this byte offset, followed by its flags.
_IMOD_STAMP_OFFSET = 152
_IMOD_STAMP = 1146047817
_IMOD_SIGNED_BYTES_FLAG = 1
_IMOD_STANDARD_ORIGIN_FLAG = 4
_MRC2014_VERSION = 20140
# The header fields that describe the new file's array, and so are not copied.
_ARRAY_FIELDS = {"nx", "ny", "nz", "mode", "nsymbt", "map", "machst"}


class Header(NamedTuple):
    fields: np.recarray
    extended: np.ndarray


def read_file(path: Path) -> list[Image]:
    # Many programs omit the stamps that the standard requires.
    with (
        warnings.catch_warnings(action="ignore"),
        mrcfile.open(path, permissive=True, header_only=True) as file,
    ):
        fields, extended, voxel_size = file.header, file.extended_header, file.voxel_size
    shape = mrcfile.utils.data_shape_from_header(fields)
    dtype = mrcfile.utils.data_dtype_from_header(fields)
    order = [int(fields[name]) for name in ("maps", "mapr", "mapc")]
    axes = "".join("XYZ"[i - 1] for i in order) if sorted(order) == [1, 2, 3] else "ZYX"
    if fields.ispg == 0 or path.suffix.lower() == ".mrcs":
        axes = "QYX"
    layout = Layout.from_shape(shape, ("Q" + axes)[-len(shape) :])
    data_offset = fields.nbytes + int(fields.nsymbt)
    if path.stat().st_size < data_offset + np.prod(shape) * dtype.itemsize:
        raise JaxsureError("is truncated: it holds less data than its header claims")
    if _has_unsigned_bytes(fields):
        dtype = np.dtype(np.uint8)
    is_oblique = any(angle not in (0, 90) for angle in fields.cellb.item())
    image = Image(
        np.memmap(path, dtype, "r", data_offset, shape),
        layout,
        header=Header(fields, extended),
        geometry=_read_geometry(fields, voxel_size, axes),
        header_only=("the angles of the unit cell",) if is_oblique else (),
    )
    return [image]


def _get_imod_flags(fields: np.recarray) -> int | None:
    stamp, flags = np.frombuffer(fields.tobytes(), fields.nx.dtype, 2, _IMOD_STAMP_OFFSET)
    return int(flags) if stamp == _IMOD_STAMP else None


def _has_unsigned_bytes(fields: np.recarray) -> bool:
    """Decides as IMOD does: by its flag, or else by the range of values in the header.

    Where that range fits both types, IMOD assumes unsigned. So does this function, unless the
    file declares MRC2014, which defines bytes as signed.
    """
    if fields.mode != 0:
        return False
    if (flags := _get_imod_flags(fields)) is not None:
        return not flags & _IMOD_SIGNED_BYTES_FLAG
    minimum, maximum = float(fields.dmin), float(fields.dmax)
    if maximum >= 128:
        return -minimum <= maximum - 128
    return minimum >= 0 and int(fields.nversion) < _MRC2014_VERSION


def _read_geometry(fields: np.recarray, voxel_size: np.recarray, axes: str) -> Geometry:
    spacing = dict(zip("XYZ", np.divide(voxel_size.item(), _ANGSTROMS_PER_MICROMETRE), strict=True))
    origin = dict(
        zip("XYZ", np.divide(fields.origin.item(), _ANGSTROMS_PER_MICROMETRE), strict=True)
    )
    flags = _get_imod_flags(fields)
    if flags is not None and not flags & _IMOD_STANDARD_ORIGIN_FLAG:
        origin = {axis: -position for axis, position in origin.items()}
    if not any(origin.values()):  # A crystallographic map gives its first indices instead.
        starts = zip(axes, (fields.nzstart, fields.nystart, fields.nxstart), strict=True)
        origin = {axis: int(start) * spacing[axis] for axis, start in starts if axis in spacing}
    return Geometry(spacing, origin)


def rewrite_file(path: Path, images: list[Image]) -> None:
    (image,) = images
    source = image.header
    assert isinstance(source, Header)

    def copy_fields(file: mrcfile.mrcmemmap.MrcMemmap) -> None:
        for name in set(source.fields.dtype.names) - _ARRAY_FIELDS:
            file.header[name] = source.fields[name]

    is_unsigned = image.pixels.dtype == np.uint8 and _has_unsigned_bytes(source.fields)
    mode = 0 if is_unsigned else mrcfile.utils.mode_from_dtype(image.pixels.dtype)
    _write_mrc(path, image, mode, source.extended, copy_fields)


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    image = image.reorder_axes("TCSZYX")
    axes, geometry = image.layout.axes, image.geometry

    def set_fields(file: mrcfile.mrcmemmap.MrcMemmap) -> None:
        if file.data.ndim == 3 and axes[0] != "Z":
            file.set_image_stack()
        file.voxel_size = tuple(
            geometry.spacing.get(x, 0) * _ANGSTROMS_PER_MICROMETRE for x in "XYZ"
        )
        file.header.origin = tuple(
            geometry.origin.get(x, 0) * _ANGSTROMS_PER_MICROMETRE for x in "XYZ"
        )

    dtype = np.dtype(np.float32) if image.scaling else image.pixels.dtype
    _write_mrc(path, image, mrcfile.utils.mode_from_dtype(dtype), None, set_fields)
    stored = {Metadata.PIXEL_SIZE, Metadata.SLICE_SPACING, Metadata.ORIGIN}
    return stored | {Metadata.AXES} if set(axes) <= set("QZYX") else stored


def _write_mrc(
    path: Path,
    image: Image,
    mode: int,
    extended_header: np.ndarray | None,
    set_fields: Callable[[mrcfile.mrcmemmap.MrcMemmap], None],
) -> None:
    """Writes the planes by system calls, since a full disk would kill a writer of mapped memory."""
    shape = image.pixels.shape
    shape = shape if len(shape) < 5 else (np.prod(shape[:-3]), *shape[-3:])
    with mrcfile.new_mmap(path, shape, mode, extended_header=extended_header) as file:
        set_fields(file)
        moments = []
        with path.open("r+b") as raw_file:
            raw_file.seek(file.header.nbytes + int(file.header.nsymbt))
            for plane in image.iter_planes(2):
                raw_file.write(np.ascontiguousarray(plane.astype(file.data.dtype)).data)
                moments.append(
                    (plane.min(), plane.max(), plane.mean(dtype=float), plane.var(dtype=float))
                )
        minima, maxima, means, variances = np.array(moments, float).T
        # Readers infer the signedness of bytes from the range, so it must be the true one.
        if np.isfinite(means).all():
            file.header.dmin, file.header.dmax = minima.min(), maxima.max()
            file.header.dmean = means.mean()
            file.header.rms = np.sqrt(variances.mean() + means.var())
        else:
            file.reset_header_stats()
