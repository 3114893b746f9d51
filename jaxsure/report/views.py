"""The frames of a stack that a page displays, subsampled to a budget of values."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Real

from jaxsure.data.tiling import Region

_MAX_FRAME_COUNT = 12
# Fewer frames are shown rather than subsampling them below this side length.
_MIN_VIEW_SIZE = 384
# Overlays are smooth, and are sampled at up to this many points per side.
_MAX_OVERLAY_SIZE = 128


class Frame(NamedTuple):
    """A frame before and after processing, and overlays that cover it at any resolution.

    Attributes:
      oversmoothed: True where more than noise may have been removed.
      error: The predicted RMS error, in the data's units.
    """

    before: Real[np.ndarray, "height width channels"]
    after: Real[np.ndarray, "height width channels"]
    oversmoothed: Bool[np.ndarray, "cell_rows cell_columns"] | None = None
    error: Float[np.ndarray, "error_rows error_columns channels"] | None = None


class View(NamedTuple):
    """One image of the viewer.

    Attributes:
      plane: "XY", "XZ" or "YZ".
      origin: The row and column of the first pixel, in the whole frame.
      stride: The distance between displayed pixels, in pixels of the whole frame.
      aspect_ratio: The height of a displayed pixel over its width.
    """

    caption: str
    frame: Frame
    plane: str = "XY"
    origin: tuple[int, int] = (0, 0)
    stride: int = 1
    aspect_ratio: float = 1.0
    is_crop: bool = False


def build_views(
    frame_count: int,
    frame_shape: tuple[int, ...],
    load_frame: Callable[[int], Frame],
    value_budget: int,
) -> list[View]:
    """Returns views of evenly spaced frames, with at most `value_budget` values per layer.

    If the frames must be subsampled, a crop of the middle frame is added at full resolution.
    """
    height, width, channel_count = frame_shape
    pixel_budget = value_budget // channel_count
    affordable_count = pixel_budget // min(height * width, _MIN_VIEW_SIZE**2)
    view_count = int(np.clip(affordable_count, 1, min(frame_count, _MAX_FRAME_COUNT)))
    needs_crop = height * width * view_count > pixel_budget
    pixels_per_view = pixel_budget // (view_count + needs_crop)
    stride = compute_stride((height, width), pixels_per_view)
    middle = frame_count // 2
    indices = np.linspace(0, frame_count - 1, view_count).round().astype(int)
    indices[view_count // 2] = middle
    views = []
    for index in np.unique(indices).tolist():
        frame = load_frame(index)
        name = f"Frame {index + 1} of {frame_count}" if frame_count > 1 else "The whole image"
        caption = f"{name}, subsampled by {stride}" if stride > 1 else name
        views.append(View(caption, _extract_region(frame, np.s_[:, :], stride), stride=stride))
        if needs_crop and index == middle:
            region = _select_crop(frame, math.isqrt(pixels_per_view))
            top, left = region[0].start, region[1].start
            caption = f"{name}: a crop at full resolution, from row {top}, column {left}"
            crop = _extract_region(frame, region, 1)
            views.append(View(caption, crop, origin=(top, left), is_crop=True))
    return views


def compute_stride(shape: tuple[int, int], max_pixel_count: int) -> int:
    """Returns the smallest stride that leaves at most `max_pixel_count` pixels, and at least 1."""
    stride = max(math.isqrt(math.prod(shape) // max(max_pixel_count, 1)), 1)
    while math.prod(math.ceil(size / stride) for size in shape) > max(max_pixel_count, 1):
        stride += 1
    return stride


def _select_crop(frame: Frame, size: int) -> Region:
    """Centres the crop on an oversmoothed cell if there is one, and otherwise on the frame."""
    shape, centre = np.array(frame.after.shape[:2]), np.array([0.5, 0.5])
    if frame.oversmoothed is not None and len(cells := np.argwhere(frame.oversmoothed)):
        centre = cells[len(cells) // 2] / frame.oversmoothed.shape
    corner = np.clip(centre * shape - size / 2, 0, np.maximum(shape - size, 0))
    top, left = corner.astype(int).tolist()
    return slice(top, top + size), slice(left, left + size)


def _extract_region(frame: Frame, region: Region, stride: int) -> Frame:
    """Subsamples rather than averages, because averaging would hide the noise."""

    def sample_overlay(overlay: np.ndarray | None) -> np.ndarray | None:
        if overlay is None or not overlay.size:
            return None
        indices = []
        for axis, span in enumerate(region):
            size = frame.after.shape[axis]
            positions = np.arange(size)[span]
            positions = positions[:: math.ceil(len(positions) / _MAX_OVERLAY_SIZE)]
            indices.append(positions * overlay.shape[axis] // size)
        return overlay[np.ix_(*indices)]

    return Frame(
        frame.before[region][::stride, ::stride].copy(),
        frame.after[region][::stride, ::stride].copy(),
        sample_overlay(frame.oversmoothed),
        sample_overlay(frame.error),
    )
