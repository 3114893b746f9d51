"""The Rician bias in the magnitude of a complex image, as MRI scanners store it."""

import functools

import numpy as np
import scipy.special
from jaxtyping import Float

from jaxsure.noise.models.description import ChannelFit, NoiseStatus

# The mean magnitude of pure noise, in units of the standard deviation of each complex part.
RAYLEIGH_MEAN = np.sqrt(np.pi / 2)
# That mean is 1.91 times the magnitude's standard deviation, and the darkest 4×4 cells have about
# half of it.
_DARKEST_LEVEL_RANGE = (0.5, 1.9)
# Bright regions have 2.3 times the variance of pure noise.
_MAX_VARIANCE_RATIO = 4.0


def remove_rician_bias(
    mean: Float[np.ndarray, "*shape"], sigma: np.ndarray | float
) -> Float[np.ndarray, "*shape"]:
    """Returns the signal whose noisy magnitude has this `mean` (Koay and Basser 2006)."""
    signals, means = tabulate_rice_mean()
    ratio = mean / sigma
    asymptote = np.sqrt(np.maximum(ratio**2 - 1, 0))
    return sigma * np.where(ratio < means[-1], np.interp(ratio, means, signals), asymptote)


def is_likely_magnitude(channel: ChannelFit) -> bool:
    """Returns whether the darkest level and the variance curve match uncorrected Rician noise."""
    noise = channel.curve or channel.marginal
    if noise is None or channel.status is not NoiseStatus.ESTIMATED or channel.rice_sigma:
        return False
    darkest, _, brightest = channel.brightness_range
    dark_variance = float(np.mean(noise.variance(darkest)))
    bright_variance = float(np.mean(noise.variance(brightest)))
    low, high = _DARKEST_LEVEL_RANGE
    is_biased = dark_variance > 0 and low < darkest / dark_variance**0.5 < high
    return is_biased and dark_variance < bright_variance < _MAX_VARIANCE_RATIO * dark_variance


@functools.cache
def tabulate_rice_mean() -> tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Returns signal levels, and the mean of the Rice distribution at each, in units of sigma."""
    signals = np.linspace(0, 12, 481)
    x = signals**2 / 4
    laguerre = (1 + 2 * x) * scipy.special.i0e(x) + 2 * x * scipy.special.i1e(x)
    return signals, RAYLEIGH_MEAN * laguerre
