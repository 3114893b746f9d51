"""Scanner ripple: a sinusoid over the whole frame, with a different phase in each frame.

Interference fringes and structured illumination fit that description too. Unlike ripple, they
modulate the scene's brightness, and their phase is usually stepped through whole cycles.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage
from jaxtyping import Complex, Float

from jaxsure.inference.multiframe.block import Frames, subtract_frame_means
from jaxsure.inference.multiframe.drift import Shifts

# Cycles per pixel along rows and columns.
type Frequency = Float[np.ndarray, " 2"]


@dataclasses.dataclass(frozen=True)
class RippleParameters:
    """The thresholds for detecting sinusoids and for classifying them as ripple.

    Attributes:
      max_sinusoid_count: The largest number of sinusoids to find.
      sample_frame_count: The search uses about this many frames.
      min_peak_ratio: The least ratio of a peak's power to the median of its neighbourhood.
      neighbourhood_size: The size of that neighbourhood, in frequency bins.
      max_residual_fraction: The largest fraction of a peak that the sinusoid may leave. A pattern
        on a specimen varies in amplitude across the frame, and leaves more.
      min_steady_coherence: A pattern in the scene has at least this coherence between frames.
      min_step_coherence: Phase stepping tolerates an RMS phase error of about 26 degrees.
      min_z_score: A modulation is excluded at this many standard errors from the measurement.
    """

    max_sinusoid_count: int = 4
    sample_frame_count: int = 16
    min_peak_ratio: float = 30.0
    neighbourhood_size: int = 9
    max_residual_fraction: float = 0.1
    min_steady_coherence: float = 0.5
    min_step_coherence: float = 0.9
    min_z_score: float = 3.0


_PARAMETERS = RippleParameters()


class Sinusoid(NamedTuple):
    """A plane wave with a complex amplitude for each frame and channel."""

    frequency: Frequency
    amplitudes: Complex[np.ndarray, "frames channels"]

    def render(self, shape: tuple[int, ...]) -> Frames:
        """Returns the wave in frames of this (H, W) shape."""
        wave = _compute_wave(self.frequency, shape)[..., None]
        return 2 * (self.amplitudes[:, None, None] * wave).real

    def has_steady_phase(self, shifts: Shifts) -> bool:
        """Returns whether the phase is constant, before or after alignment by `shifts`."""
        aligned = self.amplitudes * np.exp(2j * np.pi * shifts @ self.frequency)[:, None]
        return any(
            np.vdot(series[:-1], series[1:]).real
            > _PARAMETERS.min_steady_coherence * np.vdot(series[1:], series[1:]).real
            for series in (self.amplitudes, aligned)
        )

    def is_phase_stepped(self) -> bool:
        """Returns whether the phase advances by ±2π/N per frame, for an integer N.

        Frames are weighted by their power, as a pattern of structured illumination is present in
        only some of them.
        """
        frame_count = len(self.amplitudes)
        steps = 2 * np.pi / np.arange(2, 2 * frame_count)
        carriers = np.exp(1j * np.outer(np.r_[steps, -steps], np.arange(frame_count)))
        weighted = self.amplitudes * np.abs(self.amplitudes)
        coherent_power = np.abs(carriers @ weighted).sum(axis=1).max()
        return bool(coherent_power > _PARAMETERS.min_step_coherence * np.abs(weighted).sum())

    def is_additive(self, scenes: Frames, zero_level: np.ndarray | float) -> bool:
        """Returns whether the data show that the amplitude is independent of the brightness.

        The covariance of the local amplitude with the brightness is 0 for ripple, and predictable
        for a modulation. It must be significantly nearer to 0. A flat scene gives no evidence.

        Args:
          scenes: The frames from which the sinusoid has been subtracted.
          zero_level: The value in `scenes` that corresponds to 0 in the file, per channel.
        """
        waves = self.render(scenes.shape[1:3])
        waves -= waves.mean(axis=0)
        power = np.einsum("t...,t...->...", waves, waves)
        # Light is non-negative, so its mean is at least the amplitude of its modulation.
        brightness = np.maximum(
            np.abs(scenes.mean((0, 1, 2), dtype=float) - zero_level),
            2 * np.abs(self.amplitudes).max(),
        )
        # The halves have independent noise, so their product measures the contrast without bias.
        halves = np.stack([scenes[start::2].mean(axis=0) for start in (0, 1)])
        even, odd = subtract_frame_means(halves)
        modulated_covariance = np.sum(power * even * odd / brightness)
        terms = np.einsum("t...,t...->...", waves, scenes) * (even + odd) / 2
        upper_bound = abs(terms.sum()) + _PARAMETERS.min_z_score * np.linalg.norm(terms)
        return bool(upper_bound < modulated_covariance / 2)


def select_ripples(
    sinusoids: list[Sinusoid], scenes: Frames, shifts: Shifts, zero_level: np.ndarray | float
) -> list[Sinusoid]:
    """Returns the `sinusoids` that cannot be signal. `scenes` are the frames without them all."""
    return [
        sinusoid
        for sinusoid in sinusoids
        if not (sinusoid.has_steady_phase(shifts) or sinusoid.is_phase_stepped())
        and sinusoid.is_additive(scenes, zero_level)
    ]


def find_sinusoids(frames: Frames) -> list[Sinusoid]:
    """Returns the pure sinusoids by which the frames differ from each other."""
    shape = frames.shape[1:3]
    sample = frames[:: len(frames) // _PARAMETERS.sample_frame_count + 1]
    changes = subtract_frame_means(sample - sample.mean(axis=0))
    taper = np.outer(*(np.hanning(size + 2)[1:-1] for size in shape)).astype(np.float32)[..., None]
    half_size = _PARAMETERS.neighbourhood_size // 2

    def compute_power(changes: Frames) -> Float[np.ndarray, "height width"]:
        return np.sum(np.abs(scipy.fft.fft2(changes * taper, axes=(1, 2))) ** 2, axis=(0, 3))

    sinusoids = []
    for _ in range(_PARAMETERS.max_sinusoid_count):
        power = compute_power(changes)
        background = scipy.ndimage.median_filter(power[::2, ::2], half_size + 1, mode="wrap")
        background = np.kron(background, np.ones((2, 2)))[: shape[0], : shape[1]] + 1e-20
        peak = np.unravel_index(np.argmax(power / background), shape)
        if power[peak] < _PARAMETERS.min_peak_ratio * background[peak]:
            break
        frequency = _refine_frequency(changes * taper, np.array(peak) / shape)
        changes = changes - _fit_sinusoid(changes, frequency).render(shape)
        offsets = np.arange(-half_size, half_size + 1)
        neighbourhood = np.ix_((peak[0] + offsets) % shape[0], (peak[1] + offsets) % shape[1])
        residual_power = np.sum((compute_power(changes) - background)[neighbourhood])
        if residual_power > _PARAMETERS.max_residual_fraction * np.sum(power[neighbourhood]):
            break
        sinusoids.append(_fit_sinusoid(subtract_frame_means(frames), frequency))
    return sinusoids


def _refine_frequency(frames: Frames, frequency: Frequency) -> Frequency:
    """Returns the nearby frequency at which the frames have the most power."""
    import scipy.optimize  # Importing it takes a tenth of a second, and ripple is rare.

    shape = frames.shape[1:3]

    def compute_loss(bins: np.ndarray) -> float:
        return -np.log(np.sum(np.abs(_fit_sinusoid(frames, bins / shape).amplitudes) ** 2))

    initial_bins = frequency * shape
    options = {"initial_simplex": initial_bins + 0.3 * np.eye(3, 2), "xatol": 0.003}
    optimum = scipy.optimize.minimize(
        compute_loss, initial_bins, method="Nelder-Mead", options=options
    )
    return optimum.x / shape


def _fit_sinusoid(frames: Frames, frequency: Frequency) -> Sinusoid:
    wave = _compute_wave(frequency, frames.shape[1:3]).conj()
    real = np.tensordot(frames, wave.real, ((1, 2), (0, 1)))
    imaginary = np.tensordot(frames, wave.imag, ((1, 2), (0, 1)))
    return Sinusoid(frequency, (real + 1j * imaginary) / wave.size)


def _compute_wave(
    frequency: Frequency, shape: tuple[int, ...]
) -> Complex[np.ndarray, "height width"]:
    row_wave, column_wave = (
        np.exp(2j * np.pi * cycles * np.arange(size))
        for cycles, size in zip(frequency, shape, strict=True)
    )
    return np.outer(row_wave, column_wave).astype(np.complex64)
