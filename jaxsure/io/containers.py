"""What HDF5 and Zarr share: named arrays, chunked access and the CF attribute conventions."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image, Scaling, allocate_array, release_pages

# The number of values that are read or written at once.
MAX_BLOCK_VALUES = 2**23
FILL_ATTRIBUTES = ("_FillValue", "missing_value")
# The voxel size in micrometres, ordered ZYX, as Fiji and ilastik write it.
SPACING_ATTRIBUTE = "element_size_um"
_SCALING_ATTRIBUTES = ("scale_factor", "add_offset")
# These are expressed in packed units, so they are invalid once an array is unpacked.
_PACKED_ATTRIBUTES = (*_SCALING_ATTRIBUTES, "valid_min", "valid_max", "valid_range")
# An array whose second-longest axis is shorter than this is a table.
_MIN_IMAGE_SIZE = 8
_MAX_LISTED_NAMES = 12
# Coordinates are evenly spaced if they are within this fraction of a step of a regular grid.
_COORDINATE_TOLERANCE = 0.01

type Block = tuple[slice, ...]
type Attributes = Mapping[str, object]


class ChunkedArray(Protocol):
    """An HDF5 dataset, a Zarr array or a NumPy array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, block: Block, /) -> np.ndarray: ...

    def __setitem__(self, block: Block, pixels: np.ndarray, /) -> None: ...


def is_image_array(node: object) -> bool:
    """Returns whether a member of a container is a real array that is large enough for an image."""
    shape = getattr(node, "shape", None) or ()
    is_large = len(shape) > 1 and sorted(shape)[-2] >= _MIN_IMAGE_SIZE
    return is_large and np.dtype(getattr(node, "dtype", object)).kind in "iuf"


def select_dataset(names: list[str], dataset: str | None) -> str:
    """Returns `dataset` if it is in `names`, or the only name if `dataset` is None."""
    listing = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listing += ", ..."
    if not names:
        raise JaxsureError("holds no array that can be an image, and links are not followed")
    if dataset is None:
        if len(names) > 1:
            raise JaxsureError(f"holds several images; name one with --dataset: {listing}")
        return names[0]
    if dataset.strip("/") not in names:
        raise JaxsureError(f"has no image {dataset}; it holds {listing}")
    return dataset.strip("/")


def _get_number(attributes: Attributes, name: str) -> float | None:
    numbers = np.ravel(attributes.get(name, []))
    is_number = numbers.size and numbers.dtype.kind in "iuf" and not np.isnan(numbers[0])
    return numbers[0].item() if is_number else None


def get_declared_fill(attributes: Attributes) -> float | None:
    """Returns the fill value by the CF conventions, or None if it is absent or NaN."""
    fills = (_get_number(attributes, name) for name in FILL_ATTRIBUTES)
    return next((fill for fill in fills if fill is not None), None)


def is_packed(attributes: Attributes) -> bool:
    """Returns whether the CF conventions scale the stored values."""
    return any(_get_number(attributes, name) is not None for name in _SCALING_ATTRIBUTES)


def list_stale_attributes(attributes: Attributes) -> tuple[str, ...]:
    """Returns the attributes to omit when an array is replaced by an unpacked one."""
    return (*_PACKED_ATTRIBUTES, *FILL_ATTRIBUTES) if is_packed(attributes) else ()


def read_array(array: ChunkedArray, layout: Layout, attributes: Attributes) -> Image:
    """Returns `array` in physical units. If it is packed, its fill value becomes NaN."""
    fill, scaling, dtype = get_declared_fill(attributes), None, np.dtype(array.dtype)
    if is_packed(attributes):
        slope, offset = (_get_number(attributes, name) for name in _SCALING_ATTRIBUTES)
        scaling = Scaling(dtype, float(slope or 1), offset or 0, fill)
        fill, dtype = None, np.dtype(float)
    pixels = allocate_array(array.shape, dtype)
    for block in iter_blocks(array):
        release_pages(pixels)[block] = scaling.decode(array[block]) if scaling else array[block]
    return Image(pixels, layout, scaling=scaling, fill=fill)


def write_array(array: ChunkedArray, pixels: np.ndarray, scaling: Scaling | None = None) -> None:
    for block in iter_blocks(array):
        block_pixels = release_pages(pixels)[block]
        array[block] = scaling.encode(block_pixels) if scaling else block_pixels


def iter_blocks(array: ChunkedArray, max_values: int = MAX_BLOCK_VALUES) -> Iterator[Block]:
    """Yields blocks of whole shards or chunks that cover `array`, so none is decoded twice."""
    chunk_shape = getattr(array, "shards", None) or getattr(array, "chunks", None)
    block_shape = list(chunk_shape or [1] * len(array.shape))
    for axis in reversed(range(len(block_shape))):
        chunk_count = max(max_values // math.prod(block_shape), 1)
        block_shape[axis] = min(block_shape[axis] * chunk_count, array.shape[axis])
    slices_by_axis = [
        [slice(start, min(start + block_size, size)) for start in range(0, size, block_size)]
        for size, block_size in zip(array.shape, block_shape, strict=True)
    ]
    return itertools.product(*slices_by_axis)


def read_geometry(
    attributes: Attributes, coordinates: Mapping[str, tuple[np.ndarray, object]]
) -> tuple[Geometry, tuple[str, ...]]:
    """Returns an array's geometry, and its `Image.header_only`.

    Args:
      attributes: The array's attributes.
      coordinates: By axis letter, the axis's coordinate array and the name of its unit.
    """
    element_size = np.ravel(attributes.get(SPACING_ATTRIBUTE, [])).tolist()
    spacing = dict(zip("XYZ", reversed(element_size), strict=False))
    origin, other_letters = {}, ""
    for letter, (positions, unit) in coordinates.items():
        if len(positions) < 2:
            continue
        step = math.nan
        if letter in "TZYX" and positions.dtype.kind in "iuf":
            grid, grid_step = np.linspace(
                *positions[[0, -1]].tolist(), len(positions), retstep=True
            )
            if np.allclose(positions, grid, 0, _COORDINATE_TOLERANCE * abs(grid_step)):
                step = convert_to_canonical_unit(grid_step, unit, letter)
        if step > 0:
            spacing[letter] = step
            origin[letter] = convert_to_canonical_unit(positions[0], unit, letter)
        else:
            other_letters += letter
    header_only = (f"the coordinates along {other_letters}",) if other_letters else ()
    return Geometry(spacing, origin), header_only


def list_element_size(geometry: Geometry) -> list[float]:
    """Returns the value of `SPACING_ATTRIBUTE`, with 0 for an unknown step."""
    return [geometry.spacing.get(axis, 0.0) for axis in "ZYX"]
