"""The content of an image file, independent of its format."""

import contextlib
import dataclasses
import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxsure.data.layout import Layout, Stack
from jaxsure.data.scratch import create_mapped_array
from jaxsure.data.tiling import Region
from jaxsure.io.colour import Colour
from jaxsure.io.geometry import Geometry

# A larger array is memory-mapped from a file.
MAX_IN_MEMORY_BYTES = 2**27


class Scaling(NamedTuple):
    """A file's encoding of physical values: stored = (physical − offset) / slope, in `dtype`.

    `blank` is the stored value that encodes NaN, if there is one.
    """

    dtype: np.dtype
    slope: float = 1.0
    offset: float = 0.0
    blank: float | None = None

    @property
    def is_identity(self) -> bool:
        return (self.slope, self.offset, self.blank) == (1, 0, None)

    def decode(self, stored: Real[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        physical = stored * self.slope + float(self.offset)
        return physical if self.blank is None else np.where(stored == self.blank, np.nan, physical)

    def encode(self, physical: Float[np.ndarray, "*shape"]) -> Real[np.ndarray, "*shape"]:
        stored = saturate_cast((physical - self.offset) / self.slope, self.dtype)
        if self.blank is not None:
            if self.dtype.kind != "f":  # A measurement must not round to `blank`.
                stored[stored == self.blank] = self.blank + (
                    1 if self.blank < np.iinfo(self.dtype).max else -1
                )
            stored[np.isnan(physical)] = self.blank
        return stored


@dataclasses.dataclass(frozen=True)
class Image:
    """Pixels in physical units, and the metadata that is needed to write them in any format.

    Attributes:
      pixels: The array, with any alpha channel. It may be memory-mapped, read-only or shared.
      layout: The meaning of its axes.
      alpha: Whether the last channel is opacity, which is never denoised.
      header: The source format's `Header`, which only that format's writer uses.
      scaling: Set if the file stores scaled integers; `pixels` then holds the decoded floats.
      geometry: The positions of the voxels.
      colour: How the values are displayed.
      channel_names: One name per channel, or none.
      fill: The value that the file declares for missing data.
      exif: The portable EXIF block of a photograph.
      header_only: Describes each piece of geometry or meaning that only `header` holds, such as
        "the colour look-up table", so that a conversion can report its loss.
    """

    pixels: np.ndarray
    layout: Layout
    alpha: bool = False
    header: object = None
    scaling: Scaling | None = None
    geometry: Geometry = dataclasses.field(default_factory=Geometry)
    colour: Colour = dataclasses.field(default_factory=Colour)
    channel_names: tuple[str, ...] = ()
    fill: float | None = None
    exif: bytes | None = None
    header_only: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Removes channel names and colours that are blank or do not match the channels."""
        channel_count = self.layout.channel_count
        if not any(self.channel_names) or len(self.channel_names) != channel_count:
            object.__setattr__(self, "channel_names", ())
        if len(self.colour.channel_colours) not in (0, channel_count):
            object.__setattr__(self, "colour", dataclasses.replace(self.colour, channel_colours=()))

    @classmethod
    def from_array(cls, pixels: np.ndarray, axes: str | None = None) -> Image:
        return cls(pixels, Layout.from_shape(pixels.shape, axes))

    @property
    def stack(self) -> Stack:
        return Stack(self.pixels, self.layout, self.alpha, self.release_pages, self.fill)

    def with_pixels(self, pixels: np.ndarray, axes: str) -> Image:
        layout = Layout.from_shape(pixels.shape, axes)
        return dataclasses.replace(self, pixels=pixels, layout=layout)

    def reorder_axes(self, letters: str) -> Image:
        """Returns a view whose axes follow the order of `letters`, after any other axes."""
        order = sorted(range(self.pixels.ndim), key=lambda i: letters.find(self.layout.axes[i]))
        axes = "".join(self.layout.axes[axis] for axis in order)
        return self.with_pixels(self.pixels.transpose(order), axes)

    def split_positions(self) -> list[Image]:
        """Returns one image per index of the axes that OME lacks, such as stage position."""
        image = self.reorder_axes("TZCYXS")
        axes = "".join(letter for letter in image.layout.axes if letter in "TZCYXS")
        indices = np.ndindex(image.pixels.shape[: -len(axes)])
        return [image.with_pixels(image.pixels[index], axes) for index in indices]

    def get_frames(self) -> Real[np.ndarray, "frames height width channels"]:
        """Returns every frame, without alpha."""
        return self.layout.split_frames(self.pixels)[..., : self.stack.shape[2]]

    def release_pages(self) -> None:
        release_pages(self.pixels)

    def iter_planes(self, plane_ndim: int) -> Iterator[np.ndarray]:
        """Yields the subarrays that span the last `plane_ndim` axes, in storage order."""
        for index in np.ndindex(self.pixels.shape[:-plane_ndim]):
            self.release_pages()
            yield self.pixels[index]

    def allocate_like(self, dtype: np.dtype | None = None, directory: Path | None = None) -> Image:
        """Returns an uninitialised image for `write_region`, mapped in `directory` if large."""
        if dtype is None:
            pixels = allocate_array(self.pixels.shape, self.pixels.dtype, directory)
            return dataclasses.replace(self, pixels=pixels)
        pixels = allocate_array(self.pixels.shape, dtype, directory)
        return dataclasses.replace(self, pixels=pixels, scaling=None)

    def write_region(
        self,
        frame_index: int,
        region: Region,
        signal: Float[np.ndarray, "height width channels"],
        source: Image,
    ) -> None:
        """Writes `signal` into `region` of a frame, with the alpha channel of `source`."""
        target = self.layout.view_frame(self.pixels, frame_index)[region]
        original = source.layout.view_frame(source.pixels, frame_index)[region]
        original = original.reshape(*signal.shape[:2], -1)
        if self.alpha:
            signal = np.concatenate([signal, original[..., -1:]], axis=-1)
        pixels = saturate_cast(signal, target.dtype)
        if self.fill is not None:  # A measurement must not round to the fill value.
            became_fill = (pixels == self.fill) & (original != self.fill)
            pixels = np.where(became_fill, saturate_cast(original, target.dtype), pixels)
        target[...] = pixels.reshape(target.shape)
        self.release_pages()


def allocate_array(
    shape: tuple[int, ...], dtype: np.dtype, directory: Path | None = None
) -> np.ndarray:
    """Returns an uninitialised array. A large one is mapped from a scratch file in `directory`."""
    if math.prod(shape) * dtype.itemsize <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    return create_mapped_array(shape, dtype, directory)


def release_pages(array: np.ndarray) -> np.ndarray:
    """Returns `array`. If it is a large mapping, its pages are first dropped from memory."""
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    # A copy-on-write mapping would lose its changes.
    if (
        isinstance(base, mmap.mmap)
        and len(base) > MAX_IN_MEMORY_BYTES
        and not _is_copy_on_write(array)
    ):
        with contextlib.suppress(AttributeError):  # Windows has no madvise.
            base.madvise(mmap.MADV_DONTNEED)
    return array


def _is_copy_on_write(array: np.ndarray) -> bool:
    """A writable mapping of unknown mode counts as copy-on-write."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.mode == "c" if hasattr(array, "mode") else bool(array.flags.writeable)


def saturate_cast(array: Real[np.ndarray, "*shape"], dtype: np.dtype) -> Real[np.ndarray, "*shape"]:
    """Returns `array` in `dtype`, saturated. For an integer dtype it is rounded, and NaN is 0."""
    if dtype.kind == "f":
        limit = np.finfo(dtype).max
        return np.where(np.isinf(array), array, np.clip(array, -limit, limit)).astype(dtype)
    limits = np.iinfo(dtype)
    # As floats, the largest 64-bit integers round up and out of range.
    maximum = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    widened = array.astype(float) if dtype.itemsize > 2 or array.itemsize < 4 else array
    return np.clip(np.rint(np.nan_to_num(widened)), limits.min, maximum).astype(dtype)
