"""Restoring the flux of transients: events that the frames before and after do not contain.

A denoiser that combines frames shrinks whatever only a few of them contain. The missing flux is in
the residual, where it may be too weak to detect, so transients are detected in the noisy frames.
Each gives a template, and the residual's local least-squares fit to that template is added back.
The fit has few degrees of freedom, so it adds little noise even where the whole frame changes.
"""

import dataclasses

import numpy as np
import scipy.ndimage
from numpy.random import Generator

from jaxsure.inference.multiframe.block import Block, Frames, smooth_frames


@dataclasses.dataclass(frozen=True)
class TransientParameters:
    """The parameters of `TransientRestorer`.

    Attributes:
      baseline_frame_count: The length of the running median. A transient is under half as long.
      widths: The standard deviations of the Gaussian matched filters in pixels, in ascending order.
      z_score_range: A detection's weight rises linearly from 0 to 1 over this range. A hard
        threshold would add variance to SURE's finite difference.
      window_size: The size of the square in which a template has one coefficient, in pixels.
      ridge: Added to the template's mean square, so that marginal detections have little effect.
      iteration_count: The number of coordinate descent passes over the templates.
      noise_frame_count: The number of simulated noise frames that calibrate the filters.
    """

    baseline_frame_count: int = 9
    widths: tuple[float, ...] = (1.0, 3.0)
    z_score_range: tuple[float, float] = (3.5, 5.5)
    window_size: int = 25
    ridge: float = 0.05
    iteration_count: int = 2
    noise_frame_count: int = 16


DEFAULT_PARAMETERS = TransientParameters()
# The median absolute value of a standard normal variable.
_NORMAL_MEDIAN = 0.6745
# A tile that is mostly saturated or masked has a measured noise level of 0.
_MIN_NOISE_RATIO = 0.25


class TransientRestorer:
    """Restores transients in blocks that have the frame shape and noise spectrum of `block`."""

    def __init__(
        self, block: Block, rng: Generator, parameters: TransientParameters = DEFAULT_PARAMETERS
    ) -> None:
        ones = np.ones((parameters.noise_frame_count, *block.pixels.shape[1:]), np.float32)
        noise = Block(ones, ones, block.spectrum).draw_noise(rng)
        self._parameters = parameters
        self._noise_levels = {w: smooth_frames(noise, w).std((0, 1, 2)) for w in parameters.widths}

    def restore_flux(self, block: Block, estimate: Frames) -> Frames:
        """Returns the `estimate` of `block`, with each transient's measured flux."""
        deviations = np.sqrt(block.variances)
        baseline = compute_running_median(estimate, self._parameters.baseline_frame_count)
        templates = self._compute_templates((block.pixels - baseline) / deviations)
        gains = [x / (self._average_locally(x**2) + self._parameters.ridge) for x in templates]
        residual = (block.pixels - estimate) / deviations
        correction = np.zeros_like(residual)
        for _ in range(self._parameters.iteration_count):
            for template, gain in zip(templates, gains, strict=True):
                correction += gain * self._average_locally(template * (residual - correction))
        return estimate + deviations * correction

    def _compute_templates(self, changes: Frames) -> list[Frames]:
        """Returns the smoothed z-scores of `changes` per width, which are 0 away from transients.

        A detection also counts at every larger width, whose template then constrains the total
        flux around a small transient.
        """
        low, high = self._parameters.z_score_range
        detections, templates = np.zeros_like(changes), []
        for width, noise_level in self._noise_levels.items():
            z_scores = compute_z_scores(changes, width, noise_level)
            detections += z_scores * np.clip((np.abs(z_scores) - low) / (high - low), 0, 1)
            templates.append(smooth_frames(detections, width))
        return templates

    def _average_locally(self, frames: Frames) -> Frames:
        size = self._parameters.window_size
        return scipy.ndimage.uniform_filter(frames, size, mode="constant", axes=(1, 2))


def compute_z_scores(changes: Frames, width: float, noise_level: np.ndarray) -> Frames:
    """Returns a Gaussian matched filter's response to `changes`, divided by its noise level.

    `noise_level` is the noise model's prediction for that response. The model is fitted to single
    frames and may include static texture, which `changes` lack, so their own level can lower it.
    """
    response = smooth_frames(changes, width)
    measured_level = np.median(np.abs(response[:, ::2, ::2]), axis=(0, 1, 2)) / _NORMAL_MEDIAN
    return response / np.clip(measured_level, _MIN_NOISE_RATIO * noise_level, noise_level)


def compute_running_median(frames: np.ndarray, frame_count: int) -> np.ndarray:
    """Returns the median of the `frame_count` nearest frames. Padding would repeat a frame."""
    frame_count = min(frame_count, len(frames))
    windows = np.lib.stride_tricks.sliding_window_view(frames, frame_count, axis=0)
    starts = np.clip(np.arange(len(frames)) - frame_count // 2, 0, len(windows) - 1)
    # On short rows, a sort is several times faster than the partition in np.median.
    middle = np.sort(windows)[..., [(frame_count - 1) // 2, frame_count // 2]]
    return middle.mean(axis=-1)[starts]
