"""Views across the frames of a stack: orthogonal sections of a volume, and traces of a movie."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.data.layout import Layout
from jaxsure.report.views import Frame, View, compute_stride

_MAX_SECTIONS_PER_PLANE = 7

type FrameLoader = Callable[[int], Frame]


class Traces(NamedTuple):
    """The mean of each square cell of `cell_size` pixels, in each frame of a movie."""

    before: Float[np.ndarray, "frames cell_rows cell_columns channels"]
    after: Float[np.ndarray, "frames cell_rows cell_columns channels"]
    cell_size: int
    frame_shape: tuple[int, int]


def select_sequence(layout: Layout, letter: str) -> list[int]:
    """Returns the frame indices along the axis `letter`, at the middle of all other axes.

    `letter` is "Z" or "T". An unnamed axis may be either: the last stands in for Z, and the first
    for T. The list is empty if there is no such axis.
    """
    frame_axes = [
        (name, size)
        for name, size in zip(layout.axes, layout.shape, strict=True)
        if name not in "YXCS"
    ]
    named = [axis for axis in layout.linked_axes if frame_axes[axis][0] == letter]
    unnamed = [axis for axis in layout.linked_axes if frame_axes[axis][0] not in "ZT"]
    if not (candidates := named or unnamed):
        return []
    sizes = [size for _, size in frame_axes]
    position: list[int | slice] = [size // 2 for size in sizes]
    position[candidates[-1 if letter == "Z" else 0]] = slice(None)
    return np.arange(layout.frame_count).reshape(sizes)[*position].tolist()


def build_sections(
    indices: Sequence[int],
    frame_shape: tuple[int, ...],
    load_frame: FrameLoader,
    value_budget: int,
    aspect_ratio: float = 1.0,
) -> list[View]:
    """Returns evenly spaced XZ and YZ sections of the volume whose slices are `indices`.

    Z runs down each section. `aspect_ratio` is the slice spacing over the pixel size.
    """
    height, width, channel_count = frame_shape
    section_shape = len(indices), max(height, width)
    pixels_per_plane = value_budget // channel_count // 2
    count = min(pixels_per_plane // math.prod(section_shape), _MAX_SECTIONS_PER_PLANE)
    count = max(count - 1, 0) | 1  # An odd count includes the central section.
    stride = compute_stride(section_shape, pixels_per_plane // count)
    rows, columns = (
        np.unique(np.arange(1, count + 1) * size // (count + 1)) for size in (height, width)
    )
    xz_lines, yz_lines = [], []
    for frame in map(load_frame, indices[::stride]):
        images = frame.before, frame.after
        xz_lines.append([image[rows, ::stride] for image in images])
        yz_lines.append([image[::stride, columns].swapaxes(0, 1) for image in images])
    suffix = f", subsampled by {stride}" if stride > 1 else ""
    views = []
    for plane, axis_name, positions, lines in (
        ("XZ", "row", rows, xz_lines),
        ("YZ", "column", columns, yz_lines),
    ):
        sections = np.einsum("zipxc->pizxc", np.array(lines))
        for position, (before, after) in zip(positions, sections, strict=True):
            caption = f"{plane} section at {axis_name} {position}{suffix}"
            views.append(View(caption, Frame(before, after), plane, aspect_ratio=aspect_ratio))
    return views


def build_traces(
    indices: Sequence[int], frame_shape: tuple[int, ...], load_frame: FrameLoader, value_budget: int
) -> Traces:
    """Returns traces over the frames `indices`, in the smallest cells that fit `value_budget`."""
    height, width, channel_count = frame_shape
    indices = indices[: value_budget // channel_count]
    cell_size = compute_stride((height, width), value_budget // (channel_count * len(indices)))
    means = np.array(
        [
            [_average_cells(frame.before, cell_size), _average_cells(frame.after, cell_size)]
            for frame in map(load_frame, indices)
        ]
    )
    return Traces(means[:, 0], means[:, 1], cell_size, (height, width))


def _average_cells(
    image: Float[np.ndarray, "height width channels"], cell_size: int
) -> Float[np.ndarray, "cell_rows cell_columns channels"]:
    """Averages the finite values. A cell that has none is NaN."""

    def sum_cells(array: np.ndarray) -> np.ndarray:
        for axis in (0, 1):
            starts = np.arange(0, array.shape[axis], cell_size)
            array = np.add.reduceat(array, starts, axis, dtype=float)
        return array

    is_finite = np.isfinite(image)
    with np.errstate(invalid="ignore"):
        return sum_cells(np.where(is_finite, image, 0)) / sum_cells(is_finite)
