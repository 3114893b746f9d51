"""Tests of whether a residual, the input minus the output, contains signal.

They use no estimate of the noise's level. Each one needs both statistical significance and an
effect size, which is relative to the residual's own variance and to the input's white floor.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.special
from jaxtyping import Float

from jaxsure.noise.estimation import white_floor

type Crop = Float[np.ndarray, "height width"]

# The name of each check, and the description of a residual that fails it.
CHECKS = {
    "spectral_peaks": "has sharp spectral peaks",
    "predictable": "is predictable from pixels beyond the noise's correlation",
    "one_sided": "has a one-sided distribution over a much weaker white floor",
    "no_scene_left": "is nearly all of the image's contrast",
    "repeats": "repeats between frames",
}
# Peaks are searched among up to this many strongest bins. A bin's background is measured along
# each direction from the first offset, which is beyond the window's main lobe, to the last. That is
# 1/16 of a cycle per pixel, within these limits.
_PEAK_CANDIDATES = 256
_FIRST_OFFSET, _LAST_OFFSET_RANGE = 3, (4, 9)
_BACKGROUND_DIRECTIONS = np.array([(0, 1), (1, 0), (1, 1), (1, -1)])
_MAX_LAG = 24
# The claimed correlation radii count as at least this, since they are measured along the axes only.
_MIN_RADIUS = 3
# A claimed radius of at least this may have been truncated.
_TRUNCATED_RADIUS = 6
# Frames whose difference has less than this fraction of the floor's variance are duplicates.
_DUPLICATE_RATIO = 1e-3


@dataclasses.dataclass(frozen=True)
class Tolerances:
    """The significance level and the effect sizes at which the checks fail.

    Attributes:
      false_alarm_rate: The probability that chance gives a peak or a correlation in one crop.
      min_structured_fraction: The minimum fraction of the residual's variance that is structured.
      min_structured_to_floor: The minimum ratio of that structured variance to the white floor's.
      min_residual_to_floor: The minimum ratio of the residual's variance to a white floor.
      min_floor_flatness: The minimum spectral flatness at which a floor counts as white.
      filtered_flatness: That of demosaicked noise, which a floor must significantly exceed.
      min_floor_to_step: The minimum ratio of that floor's variance to the squared quantisation
        step. Rounding and JPEG compression leave a white floor of up to about 1.
      min_skewness: The minimum skewness of a one-sided residual.
      max_scene_to_residual: The largest ratio of the output's variance to the residual's at which
        no scene is left.
      max_texture_scene_to_residual: The same, at which the residual may still be the main texture.
    """

    false_alarm_rate: float = 1e-3
    min_structured_fraction: float = 0.2
    min_structured_to_floor: float = 0.5
    min_residual_to_floor: float = 6.0
    min_floor_flatness: float = 0.9
    filtered_flatness: float = 0.8
    min_floor_to_step: float = 2.0
    min_skewness: float = 0.8
    max_scene_to_residual: float = 0.25
    max_texture_scene_to_residual: float = 10.0


TOLERANCES = Tolerances()


class CropStatistics(NamedTuple):
    """Moments of one crop, which can be averaged over crops.

    Attributes:
      floor_variance: That of the input's white floor.
      residual_variance, residual_third_moment: The residual's central moments.
      peak_variance: The residual's variance in significant spectral peaks.
      distant_covariance: A lower confidence bound on its largest covariance at a distant lag.
      variance_over_floor: Its variance without the means of rows and columns, if the input has a
        white floor; otherwise 0.
      output_mean, output_mean_square: The output's raw moments.
    """

    floor_variance: float
    residual_variance: float
    residual_third_moment: float
    peak_variance: float
    distant_covariance: float
    variance_over_floor: float
    output_mean: float
    output_mean_square: float

    @property
    def output_variance(self) -> float:
        return self.output_mean_square - self.output_mean**2


def measure_crop(
    noisy: Crop,
    residual: Crop,
    radii: tuple[int, int],
    quantisation_step: float = 0.0,
    tolerances: Tolerances = TOLERANCES,
) -> CropStatistics:
    """Measures a finite crop.

    Args:
      noisy, residual: The input, and the input minus the output.
      radii: The row and column radii within which the noise is claimed to be correlated.
      quantisation_step: That of the input. Rounding leaves a white floor, which is no evidence.
      tolerances: The significance level, and the flatness of a white floor.
    """
    floor, output = white_floor.measure_white_floor(noisy), noisy - residual
    centred = residual - residual.mean()
    squares = centred**2
    variance = float(squares.mean())
    z_score = -scipy.special.ndtri(tolerances.false_alarm_rate)
    min_flatness = max(
        tolerances.min_floor_flatness,
        tolerances.filtered_flatness * (1 + z_score * floor.flatness_error),
    )
    min_floor_variance = tolerances.min_floor_to_step * quantisation_step**2
    # A crop is too small to test if even an exactly white floor would not pass.
    has_floor = min_flatness <= min(floor.flatness, 1) and floor.variance > min_floor_variance
    return CropStatistics(
        floor.variance,
        variance,
        float(np.mean(squares * centred)),
        variance * measure_peak_fraction(centred, tolerances.false_alarm_rate),
        variance * measure_distant_correlation(centred, radii, tolerances.false_alarm_rate),
        float(np.var(_subtract_line_means(centred))) if has_floor else 0.0,
        float(output.mean()),
        float(np.mean(output**2)),
    )


def find_failed_checks(
    crops: Sequence[CropStatistics], tolerances: Tolerances = TOLERANCES
) -> list[str]:
    """Returns the names of the spatial checks that the crops of one frame fail together."""
    mean = CropStatistics(*np.mean(crops, axis=0))
    variance = mean.residual_variance
    limit = max(
        tolerances.min_structured_fraction * variance,
        tolerances.min_structured_to_floor * mean.floor_variance,
    )
    is_over_floor = _has_floor_beneath(mean, tolerances)
    is_skewed = abs(mean.residual_third_moment) > tolerances.min_skewness * variance**1.5
    is_empty = mean.output_variance < tolerances.max_scene_to_residual * variance
    failed = {
        "spectral_peaks": mean.peak_variance > limit,
        "predictable": mean.distant_covariance > limit,
        "one_sided": is_over_floor and is_skewed,
        "no_scene_left": is_over_floor and is_empty,
    }
    return [name for name, has_failed in failed.items() if has_failed]


def may_be_texture(crops: Sequence[CropStatistics], tolerances: Tolerances = TOLERANCES) -> bool:
    """Returns whether a residual is far above the white floor, and comparable to the scene.

    That holds for a random texture under white noise, but also for a sum of two kinds of noise, so
    it fails no check by itself.
    """
    mean = CropStatistics(*np.mean(crops, axis=0))
    limit = tolerances.max_texture_scene_to_residual * mean.residual_variance
    return _has_floor_beneath(mean, tolerances) and mean.output_variance < limit


def _has_floor_beneath(mean: CropStatistics, tolerances: Tolerances) -> bool:
    return mean.variance_over_floor > max(
        mean.residual_variance / 2, tolerances.min_residual_to_floor * mean.floor_variance
    )


def measure_peak_fraction(residual: Crop, false_alarm_rate: float) -> float:
    """Returns the fraction of a residual's variance that lies in significant spectral peaks.

    A periodogram's bin is exponential about its background, so the largest of n exceeds it
    log(n / rate) times at that rate. The background is the highest of the medians along four
    directions, so that a ridge, such as that of row noise, is not a peak.
    """
    power, (height, width) = white_floor.compute_periodogram(residual), residual.shape
    mirrored = np.roll(power[::-1], 1, axis=0)[:, (width - 1) // 2 : 0 : -1]
    full = np.concatenate([power, mirrored], axis=1)
    threshold = math.log(power.size / false_alarm_rate)
    # Weaker bins contain a negligible part of the variance, and white noise has few stronger ones.
    indices = np.flatnonzero(full > threshold * full.mean() / 2)
    if not indices.size:
        return 0.0
    rows, columns = np.divmod(indices[np.argsort(full.flat[indices])[-_PEAK_CANDIDATES:]], width)
    # Next to zero frequency, a smooth field cannot be distinguished from a peak.
    is_resolved = (
        np.hypot(np.minimum(rows, height - rows), np.minimum(columns, width - columns))
        > _FIRST_OFFSET + 1
    )
    rows, columns = rows[is_resolved], columns[is_resolved]
    offsets = np.arange(_FIRST_OFFSET, np.clip(min(height, width) // 16, *_LAST_OFFSET_RANGE) + 1)
    row_steps, column_steps = _BACKGROUND_DIRECTIONS.T[..., None] * np.r_[-offsets, offsets]
    neighbours = full[
        (rows[:, None, None] + row_steps) % height, (columns[:, None, None] + column_steps) % width
    ]
    background = np.median(neighbours, axis=2).max(axis=1) / math.log(2)
    candidates = full[rows, columns]
    peaks = candidates[candidates > background * threshold]
    return float(peaks.sum() / full.sum()) if peaks.size else 0.0


def measure_distant_correlation(
    residual: Crop, radii: tuple[int, int], false_alarm_rate: float
) -> float:
    """Returns a lower confidence bound on the largest autocorrelation beyond `radii`.

    The standard error is Bartlett's, √(Σρ²/n), over the lags within `radii`.
    """
    total_power = np.mean((residual * white_floor.get_window(residual.shape)) ** 2)
    if not total_power > 0:
        return 0.0
    power = white_floor.compute_periodogram(_subtract_line_means(residual))
    rows, columns = np.ogrid[tuple(slice(-lag, lag + 1) for lag in _get_max_lags(residual.shape))]
    correlation = scipy.fft.irfft2(power, residual.shape)[rows, columns] / total_power
    row_radius, column_radius = np.maximum(radii, _MIN_RADIUS) + 1
    is_near = (abs(rows) <= row_radius) & (abs(columns) <= column_radius)
    if min(radii) <= 1 and max(radii) >= _TRUNCATED_RADIUS:  # Streaks along one axis.
        is_near = is_near | (abs(rows if radii[1] > radii[0] else columns) <= min(radii))
    distant = np.abs(correlation[~is_near])
    if not distant.size:
        return 0.0
    sample_count = residual.size / white_floor.BINS_PER_SAMPLE
    standard_error = math.sqrt(np.sum(correlation[is_near] ** 2) / sample_count)
    z_score = -scipy.special.ndtri(false_alarm_rate / distant.size)
    return max(float(distant.max() - z_score * standard_error), 0.0)


def measure_repetition(
    noisy: tuple[Crop, Crop],
    residuals: tuple[Crop, Crop],
    tolerances: Tolerances = TOLERANCES,
) -> float | None:
    """Tests one finite crop of two frames for a residual that repeats.

    Half the variance of the frames' difference bounds the variance N of their noise. The residuals
    of a Wiener filter share at most N/4, and residuals that share over N have lost more signal than
    there was noise.

    Returns:
      None if the check passes. Otherwise that bound over the variance of the white floor.
    """
    noise_bound = float(np.var(noisy[0] - noisy[1])) / 2
    first, second = map(_subtract_line_means, residuals)
    products = first * second
    variance = math.sqrt(np.var(residuals[0]) * np.var(residuals[1]))
    limit = max(noise_bound, tolerances.min_structured_fraction * variance)
    if products.mean() <= limit:
        return None
    # Means over rows are nearly independent, whatever the correlation within a row.
    standard_error = products.mean(axis=1).std() / math.sqrt(len(products))
    z_score = -scipy.special.ndtri(tolerances.false_alarm_rate)
    floor_variance = white_floor.measure_white_floor(noisy[0]).variance
    is_duplicate = noise_bound <= _DUPLICATE_RATIO * floor_variance
    if is_duplicate or not floor_variance or products.mean() - z_score * standard_error <= limit:
        return None
    return noise_bound / floor_variance


def _get_max_lags(shape: tuple[int, ...]) -> list[int]:
    return [min(_MAX_LAG, size // 3) for size in shape]


def _subtract_line_means(residual: Crop) -> Crop:
    """Offsets of whole rows and columns are detector noise, although they extend far and repeat."""
    residual = residual - residual.mean(axis=0)
    return residual - residual.mean(axis=1, keepdims=True)
