"""Conversion of users' arrays to stacks, and summaries of a frame."""

import hashlib
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxsure.data.layout import Frame, Layout, Stack
from jaxsure.errors import JaxsureError

type Images = ArrayLike | Stack | Iterable[ArrayLike | Stack]

# Frames are summarised in strips of about this many values, which bounds temporary memory.
_STRIP_VALUES = 2**20


def is_labelled(image: object) -> bool:
    """Returns whether `image` is an xarray `DataArray`, without importing xarray."""
    return hasattr(image, "dims") and hasattr(image, "coords")


def is_lazy(image: object) -> bool:
    """Returns whether `image` is a dask array, without importing dask."""
    return hasattr(image, "dask")


def convert_to_stack(image: ArrayLike | Stack, axes: str | None = None) -> Stack:
    """Wraps a NumPy, masked, xarray or dask array. Masked values become NaN."""
    if isinstance(image, Stack):
        return image
    array: Any = image
    fill_value = None
    if is_labelled(array):
        fill_value = _get_fill_value(array.attrs)
        axes = axes or Layout.from_axis_names(array.shape, array.dims).axes
        array = array.data
    if isinstance(array, list | tuple) and len({np.shape(item) for item in array}) > 1:
        raise JaxsureError("the images differ in shape; pass them one at a time")
    if np.ma.is_masked(array):
        array = np.ma.filled(np.ma.asarray(array, float), np.nan)
    if not is_lazy(array):
        array = np.asarray(array)
    return Stack(array, Layout.from_shape(array.shape, axes), fill_value=fill_value)


def _get_fill_value(attributes: Mapping[Hashable, object]) -> float | None:
    """Returns the CF fill value of an xarray array that was opened without masking it."""
    value = attributes.get("_FillValue", attributes.get("missing_value"))
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def iterate_stacks(images: Images, axes: str | None = None) -> Iterator[Stack]:
    """Yields one stack for an array, or lazily one for each item of a list, tuple or iterator."""
    for image in images if isinstance(images, list | tuple | Iterator) else [images]:
        yield convert_to_stack(image, axes)


def compute_channel_means(frame: Frame) -> Float[np.ndarray, " channels"]:
    """Returns the mean of each channel's finite values, or 0 if it has none."""
    totals, counts = np.zeros((2, frame.shape[2]))
    for strip in _split_into_strips(frame):
        for index, plane in enumerate(np.moveaxis(strip, 2, 0)):
            is_finite = np.isfinite(plane)
            totals[index] += np.where(is_finite, plane, 0).sum(dtype=float)
            counts[index] += is_finite.sum()
    return totals / np.maximum(counts, 1)


def compute_digest(frame: Frame) -> np.uint32:
    """Returns a hash that identifies `frame` in any dtype, and does not reveal its content."""
    hasher = hashlib.sha256()
    for strip in _split_into_strips(frame):
        hasher.update(np.ascontiguousarray(strip, np.float32).data)
    return np.frombuffer(hasher.digest(), "<u4")[0]


def _split_into_strips(frame: Frame) -> list[Frame]:
    return np.array_split(frame, min(frame.size // _STRIP_VALUES + 1, len(frame)))
