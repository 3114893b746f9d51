"""Reverting the changes of a network that noise cannot explain. All arrays are in noise units."""

import dataclasses

import numpy as np
from jaxtyping import Float

from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.preprocessing.regions import compute_local_mean


@dataclasses.dataclass(frozen=True)
class PostprocessingParameters:
    """The limits on a network's changes.

    Attributes:
      window_size: The size of the window in which changes are averaged, in pixels.
      pixel_ratio_range: The input's weight rises from 0 to 1 over this range of one pixel's
        squared change divided by its variance.
      window_ratio_range: The same for the mean squared change in a window.
      min_variance: A fitted linear variance can reach zero in the darkest parts of an image.
      flux_window_size: A box filter of this size, applied twice, just fits in a tile's margin.
      max_update_sigmas: Under a variance map, the largest change in a pixel's own sigma. The
        network would otherwise blend a quiet pixel with its noisy neighbours.
    """

    window_size: int = 9
    pixel_ratio_range: tuple[float, float] = (36.0, 64.0)
    window_ratio_range: tuple[float, float] = (4.0, 8.0)
    min_variance: float = 0.05
    flux_window_size: int = 49
    max_update_sigmas: float = 3.5


_PARAMETERS = PostprocessingParameters()
# The receptive radius of `compute_input_weight`.
INPUT_WEIGHT_RADIUS = _PARAMETERS.window_size // 2 + 1


def limit_update(
    noisy: Float[np.ndarray, "height width"],
    output: Float[np.ndarray, "height width"],
    variance: Float[np.ndarray, "height width"],
) -> None:
    """Clips `output` in place to within `max_update_sigmas` standard deviations of `noisy`."""
    limit = _PARAMETERS.max_update_sigmas * np.sqrt(variance)
    output.clip(noisy - limit, noisy + limit, out=output)


def restore_local_flux(
    noisy: Float[np.ndarray, "height width"],
    output: Float[np.ndarray, "height width"],
    is_mosaic: bool,
) -> None:
    """Adds the local mean of the residual to `output` in place, per colour if it is a mosaic.

    Noise averages to nearly zero over so wide a window, so that mean is the network's bias.
    """
    step = 2 if is_mosaic else 1
    window_size = _PARAMETERS.flux_window_size // step | 1
    for row, column in np.ndindex(step, step):
        phase = np.s_[row::step, column::step]
        residual = noisy[phase] - output[phase]
        output[phase] += compute_local_mean(compute_local_mean(residual, window_size), window_size)


def compute_input_weight(
    noisy: Float[np.ndarray, "height width channels"],
    output: Float[np.ndarray, "height width channels"],
    variance: Float[np.ndarray, "height width channels"],
    fit: NoiseFit,
) -> Float[np.ndarray, "height width channels"]:
    """Returns a weight for `noisy` that rises to 1 where more than noise was removed.

    Stars, hot pixels and burnt-in labels are unlike the data that trained the network, and a region
    without noise needs no denoising.
    """
    window_size = _PARAMETERS.window_size
    variance = variance.clip(_PARAMETERS.min_variance)
    squared_change = (output - noisy) ** 2
    weight = _compute_ramp(squared_change / variance, *_PARAMETERS.pixel_ratio_range)
    local_variance = compute_local_mean(variance, window_size)
    for index, channel in enumerate(fit.channels):
        if min(noisy.shape[:2]) > 2 and not (channel.gain or min(channel.correlation.shape) > 1):
            # The noise is part of the finest detail, so it cannot be much stronger than that.
            detail_power = np.diff(np.diff(noisy[..., index], 2, axis=0), 2, axis=1) ** 2 / 36
            detail_power = np.pad(np.minimum(detail_power, 100), 1, "edge")
            upper_bound = 3 * compute_local_mean(detail_power, window_size).clip(0) + 1e-6
            local_variance[..., index] = np.minimum(local_variance[..., index], upper_bound)
    local_change = compute_local_mean(np.where(weight > 0, 0, squared_change), window_size)
    window_weight = _compute_ramp(local_change / local_variance, *_PARAMETERS.window_ratio_range)
    weight = np.maximum(weight, window_weight)
    weight[..., [not channel.has_noise for channel in fit.channels]] = 1
    return weight


def _compute_ramp(ratio: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((ratio - low) / (high - low), 0, 1)
