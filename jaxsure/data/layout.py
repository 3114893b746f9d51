"""The meaning of an array's axes, and its view as a sequence of (H, W, C) frames."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Real, Shaped

from jaxsure.errors import JaxsureError

type Frame = Real[np.ndarray, "height width channels"]

_MAX_INFERRED_CHANNELS = 16
# A last axis that is this many times shorter than the two before it is not an image axis.
_MIN_THIN_AXIS_RATIO = 4
_AXIS_NAMES = {
    "X": ("x", "column", "col", "width", "lon", "longitude"),
    "Y": ("y", "row", "height", "lat", "latitude"),
    "Z": ("z", "depth", "slice", "plane", "level"),
    "T": ("t", "time", "frame"),
    "C": ("c", "channel", "channels", "ch", "band", "wavelength"),
    "S": ("s", "rgb", "colour", "color"),
    "N": ("n", "image", "sample", "batch", "position"),
}
_AXIS_LETTERS = {name: letter for letter, names in _AXIS_NAMES.items() for name in names}
# A frame is held in memory while it is denoised, whereas a stack is streamed.
MAX_FRAME_VALUES = 2**30
MAX_TOTAL_VALUES = 2**40


@dataclasses.dataclass(frozen=True)
class Layout:
    """A shape, and a letter for each of its axes.

    Y and X are rows and columns, and C and S are channels. Any other letter is a frame axis: N
    indexes independent images, and the rest (Z, T, or Q if unnamed) frames that may be correlated.
    """

    shape: tuple[int, ...]
    axes: str

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], axes: str | None = None) -> Layout:
        """Validates `axes`, or infers them from `shape` if they are None."""
        if len(shape) < 2 or 0 in shape:
            raise JaxsureError(f"an array of shape {shape} is not an image")
        axes = _infer_axes(shape) if axes is None else axes.upper()
        if len(axes) != len(shape) or axes.count("Y") != 1 or axes.count("X") != 1:
            raise JaxsureError(
                f"axes {axes} do not fit shape {shape}: give a letter to each axis, "
                "with one Y and one X"
            )
        layout = cls(tuple(shape), axes)
        if math.prod(shape) > min(MAX_TOTAL_VALUES, MAX_FRAME_VALUES * layout.frame_count):
            raise JaxsureError(
                f"shape {layout.shape} is past the limit of {MAX_FRAME_VALUES:,} values in a "
                f"frame, or {MAX_TOTAL_VALUES:,} in total"
            )
        return layout

    @classmethod
    def from_axis_names(cls, shape: tuple[int, ...], names: Sequence[Hashable] | None) -> Layout:
        """Maps dimension names to letters. A missing Y or X takes the last unrecognised axis."""
        letters = [_AXIS_LETTERS.get(str(name).lower(), "Q") for name in names or ()]
        if len(letters) != len(shape) or set(letters) == {"Q"}:
            return cls.from_shape(shape)
        for letter in "XY":
            if letter not in letters and "Q" in letters:
                letters["".join(letters).rindex("Q")] = letter
        return cls.from_shape(shape, "".join(letters))

    @property
    def _channel_axes(self) -> list[int]:
        return [axis for axis, letter in enumerate(self.axes) if letter in "CS"]

    @functools.cached_property
    def _axis_order(self) -> list[int]:
        """The permutation to frame axes, Y, X and channel axes."""
        image_axes = [self.axes.index("Y"), self.axes.index("X"), *self._channel_axes]
        return [axis for axis in range(len(self.axes)) if axis not in image_axes] + image_axes

    @functools.cached_property
    def channel_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self._channel_axes)

    @functools.cached_property
    def frame_count(self) -> int:
        return math.prod(self._frame_axis_sizes)

    @functools.cached_property
    def plane_shape(self) -> tuple[int, int]:
        return self.shape[self.axes.index("Y")], self.shape[self.axes.index("X")]

    @property
    def _frame_letters(self) -> str:
        return "".join(letter for letter in self.axes if letter not in "YXCS")

    @functools.cached_property
    def _frame_axis_sizes(self) -> list[int]:
        pairs = zip(self.shape, self.axes, strict=True)
        return [size for size, letter in pairs if letter not in "YXCS"]

    @property
    def is_sequential(self) -> bool:
        """Whether a Z or T axis has at least three frames."""
        pairs = zip(self._frame_axis_sizes, self._frame_letters, strict=True)
        return any(size > 2 and letter in "ZT" for size, letter in pairs)

    @property
    def linked_axes(self) -> list[int]:
        """Indices, among the frame axes, of those along which frames may show the same scene."""
        pairs = enumerate(zip(self._frame_axis_sizes, self._frame_letters, strict=True))
        return [axis for axis, (size, letter) in pairs if size > 1 and letter != "N"]

    @property
    def linked_letters(self) -> str:
        return "".join(self._frame_letters[axis] for axis in self.linked_axes)

    def list_frame_sequences(self, fastest_axis: int) -> list[list[int]]:
        """Returns lists of frame indices in which consecutive frames are adjacent.

        Each list is a serpentine scan of the linked axes, in which `fastest_axis` varies fastest.
        """
        linked = [*(axis for axis in self.linked_axes if axis != fastest_axis), fastest_axis]
        indices = np.arange(self.frame_count).reshape(self._frame_axis_sizes)
        indices = np.moveaxis(indices, linked, range(-len(linked), 0))
        for _ in linked[1:]:
            indices[..., 1::2, :] = indices[..., 1::2, ::-1].copy()
            indices = indices.reshape(*indices.shape[:-2], -1)
        return indices.reshape(-1, indices.shape[-1]).tolist()

    def get_neighbour_indices(self, index: int) -> tuple[int, int]:
        """Returns the previous and next frame along Z, or else T, or else the last frame axis."""
        sizes = self._frame_axis_sizes
        candidates = [axis for axis, size in enumerate(sizes) if size > 1]
        if not candidates:
            raise JaxsureError("a network that reads neighbouring slices needs a stack")
        axis = max(candidates, key=lambda axis: ("TZ".find(self._frame_letters[axis]), axis))
        stride = math.prod(sizes[axis + 1 :])
        position = index // stride % sizes[axis]
        previous_step = -1 if position else 1
        next_step = 1 if position < sizes[axis] - 1 else -1
        return index + previous_step * stride, index + next_step * stride

    def view_frame(self, array: np.ndarray, index: int) -> Shaped[np.ndarray, "height width ..."]:
        """Returns a view of one frame, with any channel axes last."""
        return array.transpose(self._axis_order)[np.unravel_index(index, self._frame_axis_sizes)]

    def split_frames(self, array: np.ndarray) -> Shaped[np.ndarray, "frames height width channels"]:
        return array.transpose(self._axis_order).reshape(-1, *self.plane_shape, self.channel_count)

    def join_frames(self, frames: Shaped[np.ndarray, "frames height width channels"]) -> np.ndarray:
        """Inverts `split_frames`."""
        ordered = frames.reshape([self.shape[axis] for axis in self._axis_order])
        return ordered.transpose(np.argsort(self._axis_order).tolist())


def _infer_axes(shape: tuple[int, ...]) -> str:
    """The last of three or more axes is C if it is short, and a frame axis if it is only thin."""
    image_axes = "YX"
    if len(shape) > 2:
        shortest = min(shape[-3:-1])
        if shape[-1] <= max(4, min(_MAX_INFERRED_CHANNELS, shortest - 1)):
            image_axes = "YXC"
        elif _MIN_THIN_AXIS_RATIO * shape[-1] <= shortest:
            image_axes = "YXQ"
    return image_axes.rjust(len(shape), "Q")


class LazySequence[Item](Sequence[Item]):
    """A sequence that calls `get_item(index)` on every access."""

    def __init__(self, count: int, get_item: Callable[[int], Item]) -> None:
        self._indices, self._get_item = range(count), get_item

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._get_item(self._indices[index])


@dataclasses.dataclass(frozen=True, eq=False)
class Stack(Sequence[np.ndarray]):
    """An array as a sequence of (H, W, C) frames, which are read on access.

    Attributes:
      pixels: The array, which may be memory-mapped or a dask array.
      layout: The meaning of its axes.
      has_alpha: Whether its last channel is opacity, which the frames exclude.
      release_pages: Called on each access, to release the pages of a memory-mapped file.
      fill_value: The value that marks a missing measurement, if any.
    """

    pixels: np.ndarray
    layout: Layout
    has_alpha: bool = False
    release_pages: Callable[[], None] = lambda: None
    fill_value: float | None = None

    def __post_init__(self) -> None:
        if self.pixels.dtype.kind not in "iuf":
            kind = "bilevel, with no noise to remove" if self.pixels.dtype == bool else "not real"
            raise JaxsureError(f"the image is {self.pixels.dtype}, which is {kind}")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one frame."""
        height, width = self.layout.plane_shape
        return height, width, self.layout.channel_count - self.has_alpha

    @property
    def is_rgb(self) -> bool:
        """Whether the layout declares red, green and blue: three samples (S), or interleaved C.

        A C axis before the rows and columns, as in OME and ImageJ files, holds separate signals.
        """
        axes, shape = self.layout.axes, self.layout.shape
        if "S" in axes and shape[axes.index("S")] == self.layout.channel_count:
            return self.shape[2] == 3
        return self.shape[2] == 3 and axes.endswith(("YXC", "XYC"))

    def __len__(self) -> int:
        return self.layout.frame_count

    def __getitem__(self, index: int) -> Frame:  # type: ignore[override]
        if not 0 <= index < len(self):
            raise IndexError(index)
        self.release_pages()
        height, width, channel_count = self.shape
        frame = np.asarray(self.layout.view_frame(self.pixels, index))
        return frame.reshape(height, width, -1)[..., :channel_count]

    def get_neighbours(self, index: int) -> tuple[Frame, Frame]:
        """Returns the previous and next frame. The first and last repeat their one neighbour."""
        previous_index, next_index = self.layout.get_neighbour_indices(index)
        return self[previous_index], self[next_index]
