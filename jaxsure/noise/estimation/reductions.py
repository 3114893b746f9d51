"""Reductions for small arrays, where NumPy's general functions are mostly call overhead.

The noise estimator calls about a hundred of them for each image, however small that is.
"""

import numpy as np
from jaxtyping import Float, Shaped


def average_pixels(planes: Shaped[np.ndarray, "... height width"]) -> Float[np.ndarray, "..."]:
    """Returns `planes.mean((-2, -1))`."""
    return np.add.reduce(planes, (-2, -1)) / (planes.shape[-2] * planes.shape[-1])


def compute_quantiles(
    samples: Float[np.ndarray, "samples ..."], ranks: Float[np.ndarray, " ranks"] | float
) -> Float[np.ndarray, "..."]:
    """Returns `np.quantile(samples, ranks, axis=0)` for finite samples."""
    ordered = np.sort(samples, axis=0)
    positions = np.multiply(ranks, len(samples) - 1)
    indices = positions.astype(int)
    lower, upper = ordered[indices], ordered[np.minimum(indices + 1, len(samples) - 1)]
    fractions = (positions - indices).reshape(positions.shape + (1,) * (samples.ndim - 1))
    return lower + (upper - lower) * fractions
