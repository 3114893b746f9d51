"""Passes of a denoiser over its stack, with assessment and verification."""

import math
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from jaxsure.assessment.oversmoothing import find_oversmoothed_cells, fit_reference_noise
from jaxsure.assessment.prediction import ErrorPredictor, PredictionOptions
from jaxsure.assessment.result import Assessment, ChannelAssessment
from jaxsure.assessment.verification import Verification, Verifier
from jaxsure.data.layout import Stack
from jaxsure.inference.denoiser import Denoiser, TileResult

# A pass yields each tile as it is denoised, and then returns its result.
type Pass[Result] = Generator[TileResult, None, Result]
# A task yields the fraction of its current pass that is complete, and then returns its result.
type Task[Result] = Generator[float, None, Result]


class VerifiedPass[Result](NamedTuple):
    """The result of the last pass, its denoiser, and the outcome of verification."""

    result: Result
    denoiser: Denoiser
    verification: Verification


def verify_pass[Result](
    denoiser: Denoiser, start_pass: Callable[[Denoiser], Pass[Result]], is_sample: bool = False
) -> Task[VerifiedPass[Result]]:
    """Runs a pass and verifies its tiles. If they fail, runs it again with the fallback noise.

    Args:
      denoiser: That of the first pass.
      start_pass: Returns a new pass for a denoiser.
      is_sample: As for `Verifier`.
    """
    verifier = Verifier(denoiser, is_sample)
    for attempt in verifier.iterate_attempts():
        result = yield from track_progress(attempt.stack, start_pass(attempt), verifier.add)
    return VerifiedPass(result, attempt, verifier.result)


def track_progress[Result](
    stack: Stack, tiles: Pass[Result], on_tile: Callable[[TileResult], None] | None = None
) -> Task[Result]:
    """Runs a pass over `stack`, and calls `on_tile` with each tile."""
    value_count, total_count = 0, len(stack) * math.prod(stack.shape)
    while True:
        try:
            tile = next(tiles)
        except StopIteration as stop:
            return stop.value
        if on_tile:
            on_tile(tile)
        value_count += tile.output.size
        yield value_count / total_count


def exhaust_generator[Result](
    task: Task[Result], on_progress: Callable[[float], object] | None = None
) -> Result:
    """Runs `task` to its end, calling `on_progress` with each fraction, and returns its result."""
    while True:
        try:
            fraction = next(task)
        except StopIteration as stop:
            return stop.value
        if on_progress:
            on_progress(fraction)


def assess_pass(
    denoiser: Denoiser, write: Callable[[TileResult], None], prediction: PredictionOptions | None
) -> Pass[Assessment]:
    """Denoises the stack, passes each tile to `write`, and measures what was removed.

    The assessment has no output, map or verification. Without `prediction` it has no error either.
    """
    stack, reference_fit = denoiser.stack, fit_reference_noise(denoiser)
    predictor = prediction and ErrorPredictor(denoiser, prediction)
    sigmas: dict[int, float] = {}
    value_counts, removed_energies = np.zeros((2, stack.shape[2]))
    cell_count = oversmoothed_count = 0
    multiframe_count = ripple_rms = 0.0
    for tile in (predictor or denoiser).iterate_tiles():
        write(tile)
        raw_pixels = stack.read_raw_frame(tile.frame_index)[tile.region]
        is_finite = np.isfinite(raw_pixels)
        removed = np.subtract(raw_pixels, tile.output, np.zeros(is_finite.shape), where=is_finite)
        finite_counts = [np.count_nonzero(plane) for plane in np.moveaxis(is_finite, 2, 0)]
        value_counts += finite_counts
        removed_energies += np.einsum("hwc,hwc->c", removed, removed)
        multiframe_count += tile.multiframe_fraction * sum(finite_counts)
        ripple_rms = max(ripple_rms, tile.ripple_rms)
        sigmas[tile.frame_index] = tile.fit.sigma
        pixels = stack[tile.frame_index][tile.region]
        is_oversmoothed = find_oversmoothed_cells(
            pixels, tile.output, reference_fit or tile.fit, tile.ripple_rms
        )
        oversmoothed_count += int(is_oversmoothed.sum())
        cell_count += is_oversmoothed.size
        yield tile
    channels = []
    for index, channel in enumerate(denoiser.noise.fit.channels):
        error = predictor.predict(slice(index, index + 1)) if predictor else Assessment()
        removed_rms = math.sqrt(removed_energies[index] / max(value_counts[index], 1))
        channels.append(
            ChannelAssessment(channel, removed_rms, error.mse, error.interval, error.reason)
        )
    value_count = max(int(value_counts.sum()), 1)
    return (predictor.predict() if predictor else Assessment())._replace(
        removed_rms=math.sqrt(removed_energies.sum() / value_count),
        outliers=stack.outlier_counts,
        sigmas=tuple(sigmas[index] for index in sorted(sigmas)),
        with_neighbours=float(multiframe_count / value_count),
        ripple_rms=ripple_rms,
        lost_detail=oversmoothed_count / max(cell_count, 1),
        level_note=stack.get_level_note(),
        channels=tuple(channels),
    )
