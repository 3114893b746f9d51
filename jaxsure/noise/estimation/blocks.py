"""Sampling of the 16×16 blocks on which an image's noise is estimated."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import einops
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsure.data.bands import BLOCK_SIZE
from jaxsure.data.layout import Frame
from jaxsure.noise.estimation.quantisation import JPEG_BLOCK_SIZE
from jaxsure.noise.estimation.reductions import compute_quantiles
from jaxsure.noise.models.interpolation import KNOT_COUNT

# Brightness is the mean over square cells of this size.
CELL_SIZE = 4
_MAX_SAMPLED_FRAMES = 128
# A block with a larger fraction of missing values is not used.
_MAX_MISSING_FRACTION = 0.1
# The fraction of cells beyond each end knot, so that a few stars do not stretch the curve.
_KNOT_TAIL_FRACTION = 0.0005
_RANKS = np.linspace(0, 1, 65)
_CLIPPED_RANKS = _RANKS.clip(_KNOT_TAIL_FRACTION, 1 - _KNOT_TAIL_FRACTION)
_KNOT_COORDINATES = np.linspace(0, 1, KNOT_COUNT)


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """Blocks of an image.

    Attributes:
      pixels: Their values, with NaN where one is missing.
      positions: The row and column of each block's centre, from 0 to 1 across the image.
    """

    pixels: Float[np.ndarray, "blocks channels 16 16"]
    positions: Float[np.ndarray, "blocks 2"]

    def select(self, mask: Bool[np.ndarray, " blocks"]) -> Blocks:
        return Blocks(self.pixels[mask], self.positions[mask])

    def select_channel(self, index: int) -> Blocks:
        return Blocks(self.pixels[:, index : index + 1], self.positions)

    @functools.cached_property
    def cells(self) -> Float[np.ndarray, "blocks channels cells pixels"]:
        pattern = "n c (a i) (b j) -> n c (a b) (i j)"
        return einops.rearrange(self.pixels, pattern, i=CELL_SIZE, j=CELL_SIZE)

    @functools.cached_property
    def cell_means(self) -> Float[np.ndarray, "blocks channels cells"]:
        return self.cells.mean(axis=3)

    def find_complete(self) -> Bool[np.ndarray, " blocks"]:
        """Returns which blocks have few enough missing values."""
        return np.isnan(self.pixels).mean((1, 2, 3)) < _MAX_MISSING_FRACTION

    def find_varying(self) -> Bool[np.ndarray, " blocks"]:
        """Returns which blocks are complete and not constant."""
        low, high = np.fmin.reduce(self.pixels, (2, 3)), np.fmax.reduce(self.pixels, (2, 3))
        return self.find_complete() & (high > low).any(axis=1)

    def fill_missing(self) -> Blocks:
        """Returns the blocks with each missing value replaced by its block's mean."""
        if not (is_missing := np.isnan(self.pixels)).any():
            return self
        means = np.nanmean(self.pixels, (2, 3), keepdims=True)
        return Blocks(np.where(is_missing, means, self.pixels), self.positions)

    def find_valid_cells(self) -> Bool[np.ndarray, "blocks channels cells"]:
        """Returns False for constant cells, except at the minimum, which may be zero photons."""
        cells, minimum = self.cells, self.pixels.min((0, 2, 3))[:, None]
        return (cells != cells[..., :1]).any(axis=3) | (cells[..., 0] == minimum)

    def compute_knots(self) -> Float[np.ndarray, "channels 8"]:
        """Returns brightness knots, evenly spaced in the mean of their rank and their value."""
        means = self.cell_means.swapaxes(1, 2).reshape(-1, self.pixels.shape[1])
        quantiles = compute_quantiles(means, _CLIPPED_RANKS).T
        offsets = quantiles - quantiles[:, :1]
        coordinates = (_RANKS + offsets / np.where(offsets[:, -1:], offsets[:, -1:], 1)) / 2
        pairs = zip(coordinates, quantiles, strict=True)
        return np.array([np.interp(_KNOT_COORDINATES, *pair) for pair in pairs])


def sample_blocks(frames: Sequence[Frame], count: int) -> Blocks:
    """Returns up to about `count` blocks, evenly spread over `frames`. Infinities become NaN."""
    indices = _space_indices(len(frames) - 1, min(_MAX_SAMPLED_FRAMES, count))
    pixels = [np.empty((0, frames[0].shape[2], BLOCK_SIZE, BLOCK_SIZE))]
    positions = [np.empty((0, 2))]
    for index in indices:
        frame = _fold_thin_frame(frames[index])
        corners = _plan_corners(frame.shape[:2], count / len(indices))
        if not len(corners):
            continue
        windows = np.lib.stride_tricks.sliding_window_view(frame, (BLOCK_SIZE,) * 2, (0, 1))
        pixels.append(windows[*corners.T])
        positions.append((corners + BLOCK_SIZE / 2) / frame.shape[:2])
    blocks = Blocks(np.concatenate(pixels, dtype=float), np.concatenate(positions))
    blocks.pixels[np.isinf(blocks.pixels)] = np.nan
    return blocks


@functools.lru_cache(maxsize=64)
def _plan_corners(shape: tuple[int, ...], count: float) -> Int[np.ndarray, "blocks 2"]:
    """Returns the corners of up to about `count` evenly spaced blocks, on the JPEG grid."""
    if min(shape) < BLOCK_SIZE:
        return np.empty((0, 2), int)
    block_counts = [-(-size // BLOCK_SIZE) for size in shape]
    axis_fraction = min(math.sqrt(count / math.prod(block_counts)), 1)
    axes = []
    for size, block_count in zip(shape, block_counts, strict=True):
        last = (size - BLOCK_SIZE) // JPEG_BLOCK_SIZE
        steps = np.linspace(0, last, max(round(block_count * axis_fraction), 1))
        axes.append(JPEG_BLOCK_SIZE * np.unique(np.rint(steps).astype(int)))
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)


@functools.lru_cache(maxsize=64)
def _space_indices(last: int, count: int) -> tuple[int, ...]:
    return tuple(np.unique(np.linspace(0, last, count).astype(int)).tolist())


def _fold_thin_frame(frame: Frame) -> Frame:
    """Cuts a frame thinner than a block into segments and stacks them, which keeps the variance."""
    height, width = frame.shape[:2]
    if min(height, width) >= BLOCK_SIZE:
        return frame
    if height > width:
        return _fold_thin_frame(frame.swapaxes(0, 1)).swapaxes(0, 1)
    cropped = frame[:, : width // BLOCK_SIZE * BLOCK_SIZE]
    return einops.rearrange(cropped, "h (n w) c -> (n h) w c", w=BLOCK_SIZE)
