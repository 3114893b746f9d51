"""Aligning the frames of a drifting scene by whole pixels, so that no value is resampled."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import scipy.fft
import skimage.registration
from jaxtyping import Complex, Float, Int
from numpy.random import Generator

from jaxsure.inference.multiframe.block import Block, Frames, smooth_frames, subtract_frame_means

# The row and column offset of the scene in each frame.
type Shifts = Int[np.ndarray, "frames 2"]


@dataclasses.dataclass(frozen=True)
class DriftParameters:
    """The parameters of `estimate_drift`.

    Attributes:
      max_shift_fraction: The largest shift, as a fraction of the frame's size.
      smoothing_width: Frames are compared after Gaussian smoothing over this many pixels.
      taper_width: Frames fade out over this many pixels, or their borders would favour no shift.
      max_iteration_count: Each iteration aligns every frame to the sum of the others.
      min_explained_fraction: Alignment must remove this fraction of the variance between frames
        that noise does not explain. Otherwise the shifts are mostly random, and principal
        components represent the motion.
    """

    max_shift_fraction: float = 1 / 4
    smoothing_width: float = 1.2
    taper_width: int = 8
    max_iteration_count: int = 3
    min_explained_fraction: float = 1 / 3


_PARAMETERS = DriftParameters()


def estimate_drift(block: Block, rng: Generator) -> Shifts:
    """Returns the shifts relative to their median, or zeros if alignment would not help."""
    frame_count = len(block.pixels)
    frames = _prepare_frames(block.pixels)
    noise = block.crop(np.s_[:: frame_count // 4 + 1]).draw_noise(rng)
    noise_variance = np.mean(_prepare_frames(noise) ** 2)
    shifts, aligned = np.zeros((frame_count, 2), int), frames
    for iteration in range(_PARAMETERS.max_iteration_count):
        previous_shifts, total = shifts, aligned.sum(axis=0)
        shifts = np.zeros_like(shifts)
        for index, frame in enumerate(frames):
            reference = total - aligned[index] if iteration else frames[frame_count // 2]
            shifts[index] = _register_frame(scipy.fft.fft2(frame), scipy.fft.fft2(reference))
        aligned = np.stack(
            [np.roll(frame, -shift, (0, 1)) for frame, shift in zip(frames, shifts, strict=True)]
        )
        if np.array_equal(shifts, previous_shifts):
            break
    variance = frames.var(axis=0, ddof=1).mean()
    explained_variance = variance - aligned.var(axis=0, ddof=1).mean()
    excess_variance = max(variance - noise_variance, noise_variance / 4)
    if explained_variance > _PARAMETERS.min_explained_fraction * excess_variance:
        return shifts - np.median(shifts, axis=0).astype(int)
    return np.zeros_like(shifts)


def align_frames(block: Block, shifts: Shifts, rng: Generator) -> Block:
    """Returns the frames on a common canvas. Gaps get the other frames' mean, plus new noise."""
    if not shifts.any():
        return block
    frame_count, height, width, channel_count = block.pixels.shape
    extra_rows, extra_columns = np.ptp(shifts, axis=0)
    shape = frame_count, height + extra_rows, width + extra_columns, channel_count
    is_covered = np.zeros(shape, bool)
    canvas = Block(np.zeros(shape, np.float32), np.zeros(shape, np.float32), block.spectrum)
    for index, region in enumerate(_iterate_regions(shifts, height, width)):
        canvas.pixels[region] = block.pixels[index]
        canvas.variances[region] = block.variances[index]
        is_covered[region] = True
    counts = is_covered.sum(axis=0, dtype=np.float32)

    def average_frames(frames: Frames, default: float) -> np.ndarray:
        return np.where(counts, frames.sum(axis=0) / np.maximum(counts, 1), default)

    means = average_frames(canvas.pixels, block.pixels.mean())
    variances = average_frames(canvas.variances, block.variances.mean())
    for index, is_missing in enumerate(~is_covered):
        np.copyto(canvas.variances[index], variances, where=is_missing)
        noise = canvas.crop(np.s_[index : index + 1]).draw_noise(rng)[0]
        np.copyto(canvas.pixels[index], means + noise, where=is_missing)
    return canvas


def undo_alignment(canvas: np.ndarray, shifts: Shifts) -> np.ndarray:
    """Returns each frame's region of a (T, H, W, C) canvas from `align_frames`."""
    if not shifts.any():
        return canvas
    height, width = canvas.shape[1:3] - np.ptp(shifts, axis=0)
    return np.stack([canvas[region] for region in _iterate_regions(shifts, height, width)])


def _prepare_frames(frames: Frames) -> Float[np.ndarray, "frames height width"]:
    """Returns the frames grey, centred, smoothed and tapered."""
    centres = [np.arange(size) + 0.5 for size in frames.shape[1:3]]
    ramps = [np.minimum(np.minimum(x, x[::-1]) / _PARAMETERS.taper_width, 1) for x in centres]
    centred = subtract_frame_means(frames.mean(axis=3))
    taper = np.outer(*ramps).astype(np.float32)
    return smooth_frames(centred, _PARAMETERS.smoothing_width) * taper


def _register_frame(
    spectrum: Complex[np.ndarray, "height width"], reference: Complex[np.ndarray, "height width"]
) -> Int[np.ndarray, " 2"]:
    """Returns the shift of a frame from the reference, or zeros if it exceeds the limit.

    Both spectra are modified.
    """
    # scikit-image maximises the correlation's magnitude. By Cauchy-Schwarz these constant terms
    # make it non-negative, so that a frame is never aligned to its negative.
    spectrum[0, 0], reference[0, 0] = np.linalg.norm(spectrum), np.linalg.norm(reference)
    if not (spectrum[0, 0] and reference[0, 0]):
        return np.zeros(2, int)
    shift, _, _ = skimage.registration.phase_cross_correlation(
        spectrum / spectrum[0, 0], reference / reference[0, 0], space="fourier", normalization=None
    )
    is_in_range = np.all(np.abs(shift) <= _PARAMETERS.max_shift_fraction * np.array(spectrum.shape))
    return shift.astype(int) if is_in_range else np.zeros(2, int)


def _iterate_regions(shifts: Shifts, height: int, width: int) -> Iterator[tuple[int, slice, slice]]:
    """Yields the index of each frame's region in the canvas."""
    for index, (top, left) in enumerate(shifts.max(axis=0) - shifts):
        yield index, slice(top, top + height), slice(left, left + width)
