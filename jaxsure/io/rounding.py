"""Checks and remedies for the saturation and rounding of a result in an integer dtype."""

import numpy as np
from jaxtyping import Float, Real

from jaxsure.errors import JaxsureError

# The change that rounding may cause, as a fraction of the flux above the darkest value.
_MAX_FLUX_CHANGE = 0.01
# A mean change below this, in counts per pixel, is ignored however little flux there is.
_NEGLIGIBLE_COUNTS = 1e-3
# Fractional floats that span fewer counts than this are not counts.
_MIN_COUNT_RANGE = 8
# This fraction of the pixels may saturate at either end, by over `_NOISE_MARGIN_SIGMAS`.
_MAX_SATURATED_FRACTION = 0.01
_NOISE_MARGIN_SIGMAS = 3


def check_dtype_range(
    pixels: Real[np.ndarray, "..."], sigma: float, source_dtype: np.dtype, dtype: np.dtype
) -> None:
    """Raises JaxsureError if `pixels` would saturate in `dtype`, or round to a few levels."""
    if dtype.kind == "f" or dtype == source_dtype:
        return
    finite_pixels = pixels[np.isfinite(pixels)]
    if not finite_pixels.size:
        return
    low, high = np.quantile(finite_pixels, (_MAX_SATURATED_FRACTION, 1 - _MAX_SATURATED_FRACTION))
    limits, margin = np.iinfo(dtype), _NOISE_MARGIN_SIGMAS * sigma
    saturates = low + margin < limits.min - 1 or high - margin > limits.max + 1
    is_too_coarse = (
        source_dtype.kind == "f"
        and np.ptp(finite_pixels) < _MIN_COUNT_RANGE
        and np.any(finite_pixels % 1)
    )
    if saturates or is_too_coarse:
        raise JaxsureError(
            f"its values range from {low:.4g} to {high:.4g}, which {dtype} would "
            f"{'saturate' if saturates else 'round to a few levels'}; omit --dtype, and write TIFF"
        )


class RoundingLoss:
    """Accumulates, tile by tile, how rounding changes the flux of each channel."""

    def __init__(self, channel_count: int) -> None:
        self._pixel_counts = np.zeros(channel_count)
        self._totals = np.zeros(channel_count)
        self._rounding_errors = np.zeros(channel_count)
        self._minima = np.full(channel_count, np.inf)

    def add(
        self,
        result: Float[np.ndarray, "height width channels"],
        source: Real[np.ndarray, "height width channels"],
    ) -> None:
        """Adds one tile of the unrounded `result`, and the same tile of its `source`."""
        for index, plane in enumerate(np.moveaxis(result, 2, 0)):
            self._pixel_counts[index] += plane.size
            self._totals[index] += plane.sum(dtype=float)
            self._rounding_errors[index] += (plane - np.rint(plane)).sum(dtype=float)
            self._minima[index] = min(self._minima[index], source[..., index].min())

    @property
    def is_significant(self) -> bool:
        flux = self._totals - self._pixel_counts * np.nan_to_num(self._minima, posinf=0)
        tolerance = _MAX_FLUX_CHANGE * flux + _NEGLIGIBLE_COUNTS * self._pixel_counts
        return bool(np.any(np.abs(self._rounding_errors) > tolerance))


def dither(
    pixels: Float[np.ndarray, "height width channels"],
) -> Float[np.ndarray, "height width channels"]:
    """Returns `pixels` rounded by error diffusion in raster order, which preserves the flux."""
    flat_pixels = pixels.reshape(-1, pixels.shape[2])
    integer_parts = np.floor(flat_pixels)
    carries = np.rint(np.cumsum(flat_pixels - integer_parts, axis=0, dtype=float))
    return (integer_parts + np.diff(carries, axis=0, prepend=0)).reshape(pixels.shape)
