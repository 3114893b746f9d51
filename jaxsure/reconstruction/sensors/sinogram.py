"""Detector corrections for one CT sinogram: dead counts, the air level, stripes and truncation."""

import math

import numpy as np
import scipy
from jaxtyping import Bool, Float, Real

from jaxsure.errors import JaxsureError

type Sinogram = Float[np.ndarray, "views width"]

# The median of the square of a standard normal variable.
CHI_SQUARE_MEDIAN = 0.454936
# A spike's neighbours rise by less than this fraction of it. A small dense object is not that
# sharp in most views, so this fraction of the large excursions must be spikes.
MAX_SPIKE_NEIGHBOUR_RISE = 0.05
MIN_SPIKE_FRACTION = 0.8
# An end of the detector sees air if it varies by less than this fraction of the contrast, and its
# level is below the next fraction. Above that level, both ends must meet the stricter tolerance.
AIR_FLATNESS = 0.03
MAX_AIR_LEVEL = 0.5
STRICT_AIR_FLATNESS = 0.005
# An air level below this fraction of the contrast is not subtracted.
MIN_AIR_LEVEL = 0.002
# The scatter between this many ranges of angles gives the uncertainty of a stripe.
STRIPE_BLOCK_COUNT = 6
# Standard deviations beyond which a column is a strong stripe, or a ring in the object.
STRONG_STRIPE_SIGMAS = 4.5
RING_SIGMAS = 2.0
# The object's mean curvature is at least this multiple of the stripes' standard deviation. That
# limits the correction to periods below about 14 columns, where stripes can be told from it.
CURVATURE_FLOOR = 0.2
# An object is truncated if it exceeds this fraction of its peak at an end of the detector, and
# extends beyond it by more than this many columns.
MIN_TRUNCATED_LEVEL = 0.03
MIN_TRUNCATED_COLUMNS = 2.0


def compute_line_integrals(
    counts: Real[np.ndarray, "views width"],
    flats: Real[np.ndarray, "flat_frames width"],
    darks: Real[np.ndarray, "dark_frames width"],
) -> Sinogram:
    """Returns −log of the transmission, with NaN where a count or flat is not above the dark."""
    dark = darks.mean(axis=0, dtype=float)
    signal, beam = counts - dark, flats.mean(axis=0, dtype=float) - dark
    return np.log(np.where(beam > 0, beam, np.nan) / np.where(signal > 0, signal, np.nan))


def find_dead_counts(sinogram: Sinogram) -> Bool[np.ndarray, "views width"]:
    """Returns the non-finite samples, and one-column spikes that exceed the object's range.

    The logarithm turns a count just above the dark level into such a spike.
    """
    is_dead = ~np.isfinite(sinogram)
    filled = interpolate_samples(sinogram, is_dead)
    smoothed = scipy.ndimage.median_filter(filled, (1, 5), mode="mirror")
    excess = filled - smoothed
    is_large = excess > np.ptp(smoothed)
    neighbours = scipy.ndimage.maximum_filter(excess, footprint=[[1, 0, 1]], mode="mirror")
    is_spike = neighbours < MAX_SPIKE_NEIGHBOUR_RISE * excess
    if np.ptp(smoothed) > 0 and np.sum(is_large & is_spike) >= MIN_SPIKE_FRACTION * is_large.sum():
        return is_dead | is_large
    return is_dead


def interpolate_samples(sinogram: Sinogram, is_dead: Bool[np.ndarray, "views width"]) -> Sinogram:
    """Interpolates along the detector, and between views for a view that is entirely dead."""
    if is_dead.mean() > 0.5:
        raise JaxsureError(
            f"{is_dead.mean():.0%} of the sinogram is NaN, infinite or not above the dark frame"
        )
    filled = np.where(is_dead, np.nan, sinogram)
    for lines in (filled, filled.T):
        for index in np.flatnonzero(np.isnan(lines).any(axis=1)):
            line = lines[index]
            valid = np.flatnonzero(~np.isnan(line))
            if len(valid):
                line[:] = np.interp(np.arange(len(line)), valid, line[valid])
    return filled


def estimate_noise_level(sinogram: Sinogram) -> float:
    """Returns a robust standard deviation of the noise, which fine detail can only raise."""
    differences = np.diff(np.diff(sinogram, 2, axis=1), axis=0)
    if not differences.size:
        return 0.0
    return float(np.median(np.abs(differences)) / (12 * CHI_SQUARE_MEDIAN) ** 0.5)


def estimate_air_level(sinogram: Sinogram) -> Float[np.ndarray, "views 1"] | None:
    """Returns each view's value in air, or None if that is zero or no end of the detector sees air.

    A beam that drifts from its flat frames adds this offset to the whole view.
    """
    half = int(np.clip(sinogram.shape[1] // 32, 2, 8))
    if sinogram.shape[1] < 8 * half:
        return None
    ends = np.stack([sinogram[:, : 2 * half], sinogram[:, : -2 * half - 1 : -1]])
    levels = np.median(ends, axis=2)
    contrast = np.quantile(sinogram - levels.min(axis=0)[:, None], 0.99)
    level_error = 1.25 * estimate_noise_level(sinogram) / (2 * half) ** 0.5
    rises = np.median(ends[..., half:], axis=2) - np.median(ends[..., :half], axis=2)
    variations = np.quantile(np.abs(rises), 0.9, axis=1) - 3 * level_error
    is_air = variations < AIR_FLATNESS * contrast
    if not is_air.any():
        return None
    mismatches = np.abs(levels[0] - levels[1]) - 4 * level_error
    air = np.where(is_air.all() & (mismatches < 0), levels.mean(axis=0), levels[is_air].min(axis=0))
    mean_variations = np.abs([*rises.mean(axis=1), np.mean(levels[0] - levels[1])])
    is_strictly_flat = max(*variations, *mean_variations) < STRICT_AIR_FLATNESS * contrast
    if np.abs(air).max() > MAX_AIR_LEVEL * contrast and not is_strictly_flat:
        return None
    if air.std() < 2 * level_error:
        air = np.full_like(air, air.mean())
    if np.mean(air**2) ** 0.5 <= max(MIN_AIR_LEVEL * contrast, level_error):
        return None
    return air[:, None]


def estimate_stripes(sinogram: Sinogram, centre: float) -> Float[np.ndarray, " width"]:
    """Returns the offset that each detector column adds to every view, which may be all zeros.

    The curvature that all views share comes from stripes or from rings in the object. A ring also
    appears at the column mirrored about `centre`, and a stripe does not. So the asymmetric part
    gives the stripes' variance, and the symmetric part is left alone. The result is their
    posterior mean under a heavy-tailed prior.
    """
    view_count, width = sinogram.shape
    if view_count < 2 * STRIPE_BLOCK_COUNT or width < 16:
        return np.zeros(width)
    curvatures = np.diff(sinogram, 2, axis=1)
    shared = np.median(curvatures, axis=0)
    blocks = [np.median(block, axis=0) for block in np.array_split(curvatures, STRIPE_BLOCK_COUNT)]
    variances = np.var(blocks, axis=0, ddof=1) / STRIPE_BLOCK_COUNT
    variances = np.maximum(variances, scipy.ndimage.gaussian_filter1d(variances, 2))
    variances += (1e-5 * np.abs(sinogram).max() + 1e-30) ** 2
    mirror = round(2 * centre) - 2 - np.arange(width - 2)
    has_mirror = (mirror >= 0) & (mirror < width - 2)
    mirror = mirror.clip(0, width - 3)
    if not has_mirror.any():
        return np.zeros(width)
    stripe_variance = _estimate_stripe_variance(
        (shared - shared[mirror])[has_mirror], (variances + variances[mirror])[has_mirror]
    )

    def compute_symmetric_power(curvature: np.ndarray) -> Float[np.ndarray, " columns"]:
        envelope = scipy.ndimage.maximum_filter1d(curvature**2, 3)
        return np.minimum(envelope, envelope[mirror])

    # The second difference of independent stripes has 6 times their variance.
    chance = 6 * stripe_variance + variances
    rings = compute_symmetric_power(shared)
    is_strong = shared**2 > np.maximum(STRONG_STRIPE_SIGMAS**2 * chance, 4 * rings)
    variances += 4 * rings * (rings > RING_SIGMAS**2 * np.median(chance))
    # Smoothing removes 99% of the stripes' curvature, and keeps that of broad rings.
    variances += 16 * compute_symmetric_power(scipy.ndimage.gaussian_filter1d(shared, 1.5))
    variances += CURVATURE_FLOOR**2 * stripe_variance
    is_strong, stripes = np.pad(is_strong, 1, "edge"), np.pad(shared, 1, "edge") / 2
    difference = scipy.sparse.diags_array(
        [1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(width - 2, width)
    )
    # Reweighting concentrates a strong stripe's three nonzero curvatures in one column.
    for _ in range(8):
        prior = scipy.sparse.diags_array(stripe_variance + is_strong * stripes**2)
        covariance = difference @ prior @ difference.T + scipy.sparse.diags_array(variances)
        stripes = prior @ difference.T @ scipy.sparse.linalg.spsolve(covariance.tocsc(), shared)
    return stripes


def _estimate_stripe_variance(
    asymmetry: Float[np.ndarray, " columns"], variances: Float[np.ndarray, " columns"]
) -> float:
    """Returns the variance that explains `asymmetry`, or 0 if `variances` nearly do."""
    if np.median(asymmetry**2 / variances) < 3 * CHI_SQUARE_MEDIAN:
        return 0.0
    return float(np.median(asymmetry**2 / CHI_SQUARE_MEDIAN - variances) / 12)


def estimate_extension_lengths(sinogram: Sinogram, centre: float) -> Float[np.ndarray, " views"]:
    """Returns how many columns the object extends beyond the detector in each view, or zeros.

    A uniform disc fitted to the mean view gives the object's total attenuation. Every complete
    view has that total, so each view's deficit gives its length.
    """
    view_count, width = sinogram.shape
    edges = np.maximum(sinogram[:, [0, -1]], 0)
    threshold = max(MIN_TRUNCATED_LEVEL * sinogram.max(), 5 * estimate_noise_level(sinogram))
    if width < 16:
        return np.zeros(view_count)
    # Two columns must agree, as one may be a stripe.
    is_truncated = np.quantile(np.minimum(edges, sinogram[:, [1, -2]]), 0.95, axis=0) > threshold
    if not is_truncated.any():
        return np.zeros(view_count)
    # A disc's squared projection is linear in the squared distance from the axis.
    profile, distances = np.mean(sinogram**2, axis=0), np.abs(np.arange(width) - centre)
    rises = profile[[3, -4]] - profile[[0, -1]]
    if np.all((3 * profile[[0, -1]] < MIN_TRUNCATED_COLUMNS * rises)[is_truncated]):
        return np.zeros(view_count)
    # A dense core shrinks the fit to all columns, and too short an extension is the worse error.
    radius = 0.0
    for is_fitted in (distances >= 0, distances > np.median(distances)):
        slope, intercept = np.polyfit(distances[is_fitted] ** 2, profile[is_fitted], 1)
        radius = max(radius, (intercept / -slope) ** 0.5 if slope < 0 < intercept else math.inf)
    lengths = np.clip(radius - distances[[0, -1]], MIN_TRUNCATED_COLUMNS, width / 2)
    totals, heights = sinogram.sum(axis=1), edges.sum(axis=1) + 0.1 * threshold
    # The least truncated views give the best estimate. A square-root taper has a mean of 2/3.
    total = np.average(totals + 2 / 3 * edges @ lengths, weights=heights**-2.0)
    lengths = np.clip(1.5 * (total - totals) / heights, 1, width / 2)
    return np.where(edges.max(axis=1) > threshold, lengths, 1.0)


def resample_about_axis(
    sinogram: Sinogram, centre: float, extension_lengths: Float[np.ndarray, " views"]
) -> Float[np.ndarray, "views grid_width"]:
    """Returns the sinogram with the axis at column `grid_width // 2`, wide enough for the object.

    Each view tapers to zero over its extension length. The sub-pixel shift is a phase ramp, which
    leaves the noise white.
    """
    width = sinogram.shape[1]
    shift = width // 2 - centre
    if not shift and not extension_lengths.any():
        return sinogram
    padding = math.ceil(abs(shift) + extension_lengths.max()) + 1
    steps = np.arange(1, padding + 1) / np.maximum(extension_lengths[:, None], 1)
    taper = np.sqrt(np.maximum(1 - steps, 0))
    padded = np.hstack([sinogram[:, :1] * taper[:, ::-1], sinogram, sinogram[:, -1:] * taper])
    spectra = scipy.ndimage.fourier_shift(scipy.fft.rfft(padded), (0, shift), padded.shape[1])
    shifted = scipy.fft.irfft(spectra, padded.shape[1])
    threshold = max(MIN_TRUNCATED_LEVEL * sinogram.max(), 6 * estimate_noise_level(sinogram))
    occupied = np.flatnonzero((padded > threshold).any(axis=0)) - padding - centre
    margin = int(np.clip(round(np.abs(occupied).max(initial=0)) - width // 2, 0, padding))
    return shifted[:, padding - margin : padding + width + margin]
