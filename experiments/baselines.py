"""The oracle-tuned Gaussian filter, which any blind denoiser should beat."""

import itertools

import numpy as np
import scipy.ndimage
from numpy.typing import ArrayLike

_SPATIAL_WIDTHS = (0, *np.geomspace(0.3, 6, 40))
_TEMPORAL_WIDTHS = (0, 0.5, 1, 2, 4)


def compute_rmse(image: ArrayLike, truth: ArrayLike) -> float:
    return float(np.sqrt(np.mean(np.subtract(image, truth, dtype=float) ** 2)))


def compute_best_gaussian_rmse(
    noisy: np.ndarray,
    truth: np.ndarray,
    spatial_axes: tuple[int, int] = (-2, -1),
    time_axis: int | None = None,
) -> float:
    """Returns the lowest RMSE over filter widths, 0 included. `time_axis` has a separate width."""
    errors = []
    temporal_widths = (0,) if time_axis is None else _TEMPORAL_WIDTHS
    for spatial_width, temporal_width in itertools.product(_SPATIAL_WIDTHS, temporal_widths):
        widths = np.zeros(noisy.ndim)
        if time_axis is not None:
            widths[time_axis] = temporal_width
        widths[list(spatial_axes)] = spatial_width
        errors.append(
            compute_rmse(scipy.ndimage.gaussian_filter(noisy, widths, output=float), truth)
        )
    return min(errors)
