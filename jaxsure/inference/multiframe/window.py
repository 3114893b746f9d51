"""Denoising a window of consecutive frames in overlapping tiles, each by its best method."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.data import bands
from jaxsure.inference.multiframe import drift
from jaxsure.inference.multiframe.block import Block, BlockDenoiser
from jaxsure.inference.multiframe.method_selection import Method, MethodSelector
from jaxsure.inference.multiframe.ripple import find_sinusoids, select_ripples
from jaxsure.noise.estimation.blocks import sample_blocks

# A smaller tile has fewer components, and estimates each one's time course less accurately.
_TILE_SIZE = 64
_TILE_OVERLAP = 8
# Frames share their noise if a quarter of the differences between neighbours have less than this
# fraction of the expected variance.
_MIN_DIFFERENCE_FRACTION = 0.6
_SAMPLE_BLOCK_COUNT = 64
# A tile with at least this fraction of the highest rank gets the method of the highest-rank tile.
_SIMILAR_RANK_FRACTION = 0.7


class WindowResult(NamedTuple):
    """The result for a window of frames.

    Attributes:
      maps: The update to each value, stacked with the diagonal of C J if SURE is needed.
      single_frame_weight: The weight of the single-frame result, which `maps` does not include.
      ripple_rms: The RMS amplitude of the ripple that was removed.
    """

    maps: Float[np.ndarray, "maps frames height width channels"]
    single_frame_weight: Float[np.ndarray, "frames height width #channels"]
    ripple_rms: float = 0.0


def split_into_spans(
    size: int, max_length: int, overlap: int = _TILE_OVERLAP
) -> list[tuple[slice, Float[np.ndarray, " length"]]]:
    """Returns the fewest overlapping spans that cover an axis, with weights that sum to 1."""
    span_count = max(-(-(size - overlap) // (max_length - overlap)), 1)
    length = -(-(size + overlap * (span_count - 1)) // span_count)
    starts = np.linspace(0, size - length, span_count).astype(int).tolist()
    spans = [slice(start, start + length) for start in starts]
    tent = np.minimum(np.arange(length), np.arange(length)[::-1]).astype(np.float32) + 0.5
    total = np.zeros(size, np.float32)
    for span in spans:
        total[span] += tent
    return [(span, tent / total[span]) for span in spans]


def denoise_window(
    block: Block,
    denoiser: BlockDenoiser,
    seed: list[int],
    with_risk: bool,
    remove_ripple: bool,
    zero_level: Float[np.ndarray, " channels"],
) -> WindowResult:
    """Removes ripple, aligns the frames, and denoises each tile by the method that SURE selects.

    Args:
      block: The frames.
      denoiser: Denoises single planes.
      seed: Determines every random draw.
      with_risk: Whether to estimate the diagonal of C J too.
      remove_ripple: Whether to remove the sinusoids that cannot be signal.
      zero_level: The value in each channel of `block` that corresponds to 0 in the file.
    """
    map_count = 2 if with_risk else 1
    if not has_independent_noise(block):
        maps = np.zeros((map_count, *block.pixels.shape), np.float32)
        return WindowResult(maps, np.ones_like(block.pixels[..., :1]))
    rng, frame_shape = np.random.default_rng(seed), block.pixels.shape[1:3]
    sinusoids, scenes = find_sinusoids(block.pixels), block.pixels
    if sinusoids:
        scenes = scenes - sum(sinusoid.render(frame_shape) for sinusoid in sinusoids)
    shifts = drift.estimate_drift(block._replace(pixels=scenes), rng)
    ripples = select_ripples(sinusoids, scenes, shifts, zero_level) if remove_ripple else []
    ripple = sum(sinusoid.render(frame_shape) for sinusoid in ripples)
    if ripple_rms := float(np.sqrt(np.mean(ripple**2))):
        block = block._replace(pixels=block.pixels - ripple)
    canvas = drift.align_frames(block, shifts, rng)

    canvas_shape = canvas.pixels.shape[1:3]
    tiles = list(itertools.product(*(split_into_spans(size, _TILE_SIZE) for size in canvas_shape)))
    selectors = [
        MethodSelector(canvas.crop(np.s_[:, rows, columns]), denoiser, [*seed, index])
        for index, ((rows, _), (columns, _)) in enumerate(tiles)
    ]
    maps = np.zeros((map_count, *canvas.pixels.shape), np.float32)
    single_frame_weight = np.zeros(canvas_shape, np.float32)
    for tile, selector, method in zip(tiles, selectors, _select_methods(selectors), strict=True):
        (rows, row_weights), (columns, column_weights) = tile
        weights = np.outer(row_weights, column_weights)
        if method == "frames" and not ripple_rms:
            single_frame_weight[rows, columns] += weights
            continue
        tile_maps = selector.denoise(method, with_risk)
        tile_maps[0] -= canvas.pixels[:, rows, columns]
        maps[:, :, rows, columns] += weights[..., None] * tile_maps
    if shifts.any():
        maps = np.stack([drift.undo_alignment(frames, shifts) for frames in maps])
    maps[0] -= ripple
    weights = np.broadcast_to(single_frame_weight[..., None], (len(shifts), *canvas_shape, 1))
    return WindowResult(maps, drift.undo_alignment(weights, shifts), ripple_rms)


def measure_central_gain(block: Block, denoiser: BlockDenoiser, seed: list[int]) -> float:
    """Returns the decrease in SURE that neighbouring frames give in the central tile."""
    top, left = (max(size - _TILE_SIZE, 0) // 2 for size in block.pixels.shape[1:3])
    tile = block.crop(np.s_[:, top : top + _TILE_SIZE, left : left + _TILE_SIZE])
    return MethodSelector(tile, denoiser, seed).trial.gain if has_independent_noise(tile) else 0.0


def has_independent_noise(block: Block) -> bool:
    """Returns whether neighbours differ by all their noise, unlike copies and resampled frames."""
    samples = [sample_blocks([frame], _SAMPLE_BLOCK_COUNT).pixels for frame in block.pixels]
    if len(samples) < 2 or not samples[0].size:
        return False

    def sum_fine_bands(energies: np.ndarray) -> np.ndarray:
        return np.sum(energies * bands.FINE_BAND_WEIGHTS, axis=(-2, -1))

    frame_energy, difference_energy = (
        sum_fine_bands(bands.compute_band_energies(blocks)).mean((1, 2))
        for blocks in (np.array(samples), np.diff(samples, axis=0))
    )
    model_energy = block.variances.mean((1, 2, 3)) * sum_fine_bands(block.spectrum).mean()
    noise_energy = np.minimum(frame_energy, model_energy)
    threshold = _MIN_DIFFERENCE_FRACTION * (noise_energy[1:] + noise_energy[:-1])
    return bool(np.quantile(difference_energy - threshold, 0.25) > 0)


def _select_methods(selectors: Sequence[MethodSelector]) -> list[Method]:
    """Returns a method for each tile from few trials, since a trial costs more than a tile.

    Components win where the rank is low. So the tile of highest rank gets a trial, and bisection
    finds the rank from which its method applies.
    """
    ranks = sorted(selector.rank for selector in selectors)
    by_rank = {selector.rank: selector for selector in selectors}
    high_rank_method = by_rank[ranks[-1]].trial.method
    if high_rank_method == "components":
        return [high_rank_method] * len(selectors)
    low_ranks = [rank for rank in ranks if rank < _SIMILAR_RANK_FRACTION * ranks[-1]]
    boundary = bisect.bisect_left(
        low_ranks, True, key=lambda rank: by_rank[rank].trial.method != "components"
    )
    return [
        "components" if selector.rank in low_ranks[:boundary] else high_rank_method
        for selector in selectors
    ]
