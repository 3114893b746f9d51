"""The white floor of an image's power spectrum, which bounds its white noise from above."""

import functools
import math
from typing import NamedTuple

import einops
import numpy as np
import scipy.fft
from jaxtyping import Float

from jaxsure.data.tiling import Region
from jaxsure.noise.preprocessing.regions import fill_missing

type Plane = Float[np.ndarray, "height width"]

# Spectra are taken of crops with side lengths in this range, at most this many along each axis.
MIN_CROP_SIZE, MAX_CROP_SIZE, _CROPS_PER_AXIS = 24, 256, 2
# The frequency plane is divided into this many cells along each axis, or half as many in a crop
# whose cells would otherwise have fewer than `_MIN_CELL_BINS` bins.
_CELLS_PER_AXIS, _MIN_CELL_BINS = 8, 36
# The Hann window correlates adjacent bins, so that this many count as one independent sample.
BINS_PER_SAMPLE = (35 / 18) ** 2
# A cell lies on the floor if the log of its power is within this many standard errors of it.
_STANDARD_ERRORS = 2.5
# Flatness is measured above this radial frequency, in cycles per pixel.
_MIN_FLAT_FREQUENCY = 0.5
# A crop with a smaller fraction of finite values is not measured.
_MIN_FINITE_FRACTION = 0.5


class WhiteFloor(NamedTuple):
    """The lowest level of a power spectrum.

    Attributes:
      variance: The variance of white noise with this power.
      flatness: The geometric over the arithmetic mean of the spectrum at the highest frequencies.
        It is 1 for white noise, and less where the spectrum keeps falling, as after a filter.
      flatness_error: Its standard error under white noise.
    """

    variance: float
    flatness: float
    flatness_error: float


def select_crops(shape: tuple[int, ...]) -> list[Region]:
    """Returns evenly spaced, disjoint crops of an image, or none if it is too small."""
    if min(shape[:2]) < MIN_CROP_SIZE:
        return []
    rows, columns = (_select_spans(size) for size in shape[:2])
    return [(row, column) for row in rows for column in columns]


def _select_spans(size: int) -> list[slice]:
    length = scipy.fft.prev_fast_len(min(size, MAX_CROP_SIZE), real=True)
    count = min(size // length, _CROPS_PER_AXIS)
    starts = [size * (2 * index + 1) // (2 * count) - length // 2 for index in range(count)]
    return [slice(start, start + length) for start in starts]


def fill_crop(plane: Plane) -> Plane | None:
    """Returns an (H, W) crop with its NaNs filled, or None if it is constant or mostly missing."""
    is_finite = np.isfinite(plane)
    if is_finite.all():
        return plane if np.ptp(plane) else None
    if is_finite.mean() < _MIN_FINITE_FRACTION:
        return None
    mean = plane[is_finite].mean()
    return fill_missing(plane - mean) + mean


def estimate_floor_variance(plane: Plane) -> float:
    """Returns the median floor over crops of an (H, W) image, or 0 if none can be measured."""
    variances = []
    for region in select_crops(plane.shape):
        crop = plane[region].astype(float)
        if (filled := fill_crop(crop)) is not None:
            finite_fraction = np.mean(np.isfinite(crop) * get_window(crop.shape) ** 2)
            variances.append(measure_white_floor(filled).variance / finite_fraction)
    return float(np.median(variances)) if variances else 0.0


def compute_periodogram(plane: Plane) -> np.ndarray:
    """Returns the Hann-windowed (H, W // 2 + 1) periodogram. White noise gives its variance."""
    spectrum = scipy.fft.rfft2((plane - plane.mean()) * get_window(plane.shape), norm="ortho")
    return spectrum.real**2 + spectrum.imag**2


@functools.lru_cache(maxsize=16)
def get_window(shape: tuple[int, ...]) -> np.ndarray:
    """Returns the two-dimensional Hann window, scaled to a mean square of 1."""
    window = np.outer(*(np.hanning(size + 2)[1:-1] for size in shape))
    return window / np.sqrt(np.mean(window**2))


def measure_white_floor(plane: Plane) -> WhiteFloor:
    """Measures the floor of a finite (H, W) crop, as the mean of its lowest spectral cells."""
    power = compute_periodogram(plane)
    count = _CELLS_PER_AXIS // (1 if plane.size >= _MIN_CELL_BINS * _CELLS_PER_AXIS**2 else 2)
    height, width = power.shape[0] // count, power.shape[1] // (count // 2)
    cells = einops.rearrange(
        power[: height * count, -width * (count // 2) :],
        "(i h) (j w) -> (i j) (h w)",
        h=height,
        w=width,
    )
    levels = np.sort(cells.mean(axis=1))
    tolerance = math.exp(_STANDARD_ERRORS * math.sqrt(BINS_PER_SAMPLE / (height * width)))
    # The largest set of lowest cells whose highest member is still consistent with their mean.
    means = np.cumsum(levels) / np.arange(1, len(levels) + 1)
    last = np.flatnonzero(levels <= tolerance * means)[-1]
    return WhiteFloor(float(means[last]), *_measure_flatness(power, plane.shape))


@functools.lru_cache(maxsize=16)
def _find_finest_bins(shape: tuple[int, ...]) -> np.ndarray:
    frequencies = np.hypot(scipy.fft.fftfreq(shape[0])[:, None], scipy.fft.rfftfreq(shape[1]))
    return frequencies > _MIN_FLAT_FREQUENCY


def _measure_flatness(power: np.ndarray, shape: tuple[int, ...]) -> tuple[float, float]:
    """The log of an exponential bin has bias −γ and, given the mean, variance π²/6 − 1."""
    finest = power[_find_finest_bins(shape)]
    if not finest.min() > 0:
        return 0.0, 0.0
    flatness = math.exp(np.log(finest).mean() + np.euler_gamma) / float(finest.mean())
    return flatness, math.sqrt((math.pi**2 / 6 - 1) * math.sqrt(BINS_PER_SAMPLE) / finest.size)
