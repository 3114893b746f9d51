"""Estimation of the complex noise level from a magnitude image."""

import numpy as np

from jaxsure.noise.estimation.blocks import Blocks
from jaxsure.noise.estimation.profile import NoiseProfile
from jaxsure.noise.models.rice import RAYLEIGH_MEAN, tabulate_rice_mean

# The mean of a 4×4 cell of pure noise stays below this multiple of sigma. An image shows air if
# this fraction of its cells do.
_MAX_AIR_LEVEL, _MIN_AIR_FRACTION = 1.75, 0.05
_FIXED_POINT_ITERATIONS = 8


def estimate_rice_sigmas(blocks: Blocks, profile: NoiseProfile) -> list[float]:
    """Returns the sigma of each channel's real part: from the air, or else from the variance."""
    signals, means = tabulate_rice_mean()
    variances = signals**2 + 2 - means**2
    sigmas = []
    for index, mean_variance in enumerate(profile.mean_variances):
        sigma = np.sqrt(mean_variance)
        for _ in range(_FIXED_POINT_ITERATIONS):
            relative_variances = np.interp(profile.knots[index] / sigma, means, variances)
            sigma = np.sqrt(mean_variance / (profile.knot_fractions[index] @ relative_variances))
        cells = blocks.cell_means[:, index]
        air = cells[(cells > 0) & (cells < _MAX_AIR_LEVEL * sigma)]
        if air.size > _MIN_AIR_FRACTION * cells.size:
            sigma = np.median(air) / RAYLEIGH_MEAN
        sigmas.append(float(sigma))
    return sigmas
