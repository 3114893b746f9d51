"""Finding the regions from which a denoiser has removed more than noise."""

import dataclasses

import einops
import numpy as np
from jaxtyping import Bool, Float, Real

from jaxsure.inference.denoiser import Denoiser
from jaxsure.noise.estimation.fit import fit_frames
from jaxsure.noise.models.description import ChannelFit, NoiseFit

# The size of the square cells that are tested, in pixels.
CELL_SIZE = 24
# A result is too smooth if more than this fraction of its cells have lost detail.
MAX_OVERSMOOTHED_FRACTION = 0.02


@dataclasses.dataclass(frozen=True)
class OversmoothingParameters:
    """The amount by which the variance removed from a cell may exceed the noise variance.

    Attributes:
      bin_size: Under white noise the residual is first averaged in bins of this size, which
        preserves detail and suppresses noise. Other noise is not known well enough at that scale.
      sampling_z_score: The allowance for sampling error, in standard errors.
      description_z_score: The allowance for the error of the noise description.
      white_tolerance, coloured_tolerance: A further relative allowance, for white noise of a
        simple model and for any other, whose level is less certain.
      min_variance_fraction: A lower limit relative to the mean variance. A linear variance reaches
        zero where there is no light.
    """

    bin_size: int = 3
    sampling_z_score: float = 3.0
    description_z_score: float = 2.0
    white_tolerance: float = 0.1
    coloured_tolerance: float = 0.6
    min_variance_fraction: float = 0.2


_PARAMETERS = OversmoothingParameters()


def fit_reference_noise(denoiser: Denoiser) -> NoiseFit | None:
    """Estimates the noise if its level was trusted; otherwise None, as each frame's fit serves."""
    stack = denoiser.stack
    if not stack.options.trust_sigma:
        return None
    return fit_frames(stack, assume_noisy=True, colour=stack.options.colour)


def find_oversmoothed_cells(
    noisy: Real[np.ndarray, "height width channels"],
    output: Float[np.ndarray, "height width channels"],
    fit: NoiseFit,
    ripple_rms: float = 0,
) -> Bool[np.ndarray, "cell_rows cell_columns"]:
    """Returns for each whole cell whether more was removed than the noise and ripple explain."""
    height, width = np.array(noisy.shape[:2]) // CELL_SIZE * CELL_SIZE
    bin_size = 1 if any(fit.reach) else _PARAMETERS.bin_size
    bin_count = CELL_SIZE // bin_size

    def split_into_cells(image: np.ndarray) -> Float[np.ndarray, "channels rows columns bins"]:
        # Strided sums are several times faster than a reduction.
        image = sum(image[i:height:bin_size, :width] for i in range(bin_size)) / bin_size**2
        image = sum(image[:, i::bin_size] for i in range(bin_size))
        return einops.rearrange(image, "(i h) (j w) c -> c i j (h w)", h=bin_count, w=bin_count)

    with np.errstate(invalid="ignore"):
        removed_variance = split_into_cells(noisy - output).var(axis=3).sum(axis=0)
        brightness = split_into_cells(output).mean(axis=3)
        limits = [
            _compute_variance_limit(channel, channel_brightness, bin_size)
            for channel, channel_brightness in zip(fit.channels, brightness, strict=True)
        ]
        return removed_variance > np.sum(limits, axis=0) + len(limits) * ripple_rms**2


def _compute_variance_limit(
    channel: ChannelFit, brightness: Float[np.ndarray, "rows columns"], bin_size: int
) -> Float[np.ndarray, "rows columns"]:
    """Returns the largest variance that noise can give to the bins of each cell."""
    variance = channel.compute_variance(brightness)
    if channel.curve is not None:
        max_factor = 1 if channel.curve.place is None else np.max(channel.curve.place)
        variance = channel.curve.replace(place=None).variance(brightness) * max_factor
    if channel.has_variance_map:
        variance = np.max(variance)
    variance = np.maximum(variance, _PARAMETERS.min_variance_fraction * channel.sigma**2)
    # Sparse counts have heavy tails, and correlation reduces the effective number of pixels.
    excess_kurtosis = channel.gain**2 / (variance + 1e-30)
    correlation_area = bin_size**2 * np.sum(channel.correlation**2)
    sampling_error = np.sqrt(2 * correlation_area + excess_kurtosis) / CELL_SIZE
    is_simple = channel.is_white and channel.curve is None
    tolerance = (
        _PARAMETERS.sampling_z_score * sampling_error
        + _PARAMETERS.description_z_score * channel.variance_error
        + (_PARAMETERS.white_tolerance if is_simple else _PARAMETERS.coloured_tolerance)
    )
    return np.broadcast_to(variance * (1 + tolerance) / bin_size**2, brightness.shape)
