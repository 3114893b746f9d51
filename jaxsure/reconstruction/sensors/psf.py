"""Prepares a measured or computed point-spread function of any rank for deconvolution."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import scipy
from jaxtyping import Float

from jaxsure.errors import JaxsureError
from jaxsure.reconstruction.problem import Correction

type Psf = Float[np.ndarray, "*spatial channels"]

CORRECTIONS = ("psf_origin", "psf_pedestal", "psf_grid")
# The floor is read from this fraction of the samples, those farthest from the centroid.
FLOOR_FRACTION = 0.08
MIN_FLOOR_SAMPLES = 8
# It is a pedestal if the next samples inwards exceed it by less than these fractions of the floor
# and of the peak. The wings of a PSF keep falling.
MAX_RISE_OVER_FLOOR = 0.1
MAX_RISE_OVER_PEAK = 0.01
# A floor that holds less than this fraction of the sum is left alone.
MIN_PEDESTAL_FRACTION = 0.005
# Samples above this fraction of the peak form the core, which locates the PSF.
CORE_LEVEL = 0.1
# Margins that hold less than this fraction of the absolute sum are cropped.
NEGLIGIBLE_FRACTION = 1e-6
# Sample spacings within this relative difference are equal.
SPACING_TOLERANCE = 0.005
# A PSF's radius along an axis encloses this fraction of its sum.
ENCLOSED_FRACTION = 0.95


def calibrate_psf(
    psf: Psf,
    skipped: Collection[str] = (),
    scale: Sequence[float] | None = None,
    max_shape: tuple[int, ...] | None = None,
) -> tuple[Psf, tuple[Correction, ...]]:
    """Returns the PSF with unit sum per channel, its origin at n // 2 and empty margins cropped.

    Args:
      psf: Of any level and origin.
      skipped: The members of `CORRECTIONS` that are not applied.
      scale: Its sample spacing over the required one, for each spatial axis.
      max_shape: The largest size to keep along each axis.
    """
    psf, corrections = psf.astype(float), []
    spatial_axes = tuple(range(psf.ndim - 1))
    if "psf_origin" not in skipped and (origin := _find_displaced_origin(psf.mean(axis=-1))):
        psf = np.roll(psf, np.array(psf.shape[:-1]) // 2 - origin, spatial_axes)
        message = f"The PSF's origin was at index {origin}, and was moved to its centre"
        corrections.append(Correction("psf_origin", origin, message))
    if "psf_pedestal" not in skipped:
        planes, levels = zip(*map(_remove_pedestal, np.moveaxis(psf, -1, 0)), strict=True)
        if any(levels):
            psf, level = np.stack(planes, axis=-1), float(np.mean(levels))
            message = f"A constant pedestal of {level:.4g} was subtracted from the PSF"
            corrections.append(Correction("psf_pedestal", level, message))
    if scale is not None and "psf_grid" not in skipped:
        factors = np.asarray(scale, float)
        if factors.shape != (psf.ndim - 1,) or not np.all(np.abs(np.log10(factors + 1e-30)) < 1.5):
            raise JaxsureError(f"psf_scale={scale} must be {psf.ndim - 1} ratios from 1/30 to 30")
        if not np.allclose(factors, 1, rtol=SPACING_TOLERANCE):
            psf, ratios = _resample(psf, factors), tuple(factors.round(3).tolist())
            message = f"The PSF's samples were {ratios} times the image's, and it was resampled"
            corrections.append(Correction("psf_grid", ratios, message))
    if max_shape is not None:
        sizes = np.minimum(psf.shape, max_shape)[:-1]
        starts = np.array(psf.shape[:-1]) // 2 - sizes // 2
        psf = psf[*map(slice, starts, starts + sizes, strict=True)]
    totals = psf.sum(spatial_axes)
    if not np.all(totals > 0):
        raise JaxsureError(f"psf must have a positive sum, not {totals.min():g}")
    return _crop_margins(psf / totals), tuple(corrections)


def measure_radii(psf: Psf) -> tuple[int, ...]:
    """Returns the distance from the origin that holds most of the PSF, along each spatial axis."""
    radii = []
    for axis, size in enumerate(psf.shape[:-1]):
        profile = np.moveaxis(psf, axis, 0).reshape(size, -1).sum(axis=1)
        enclosed = np.cumsum(np.bincount(np.abs(np.arange(size) - size // 2), profile))
        radii.append(int(np.argmax(enclosed >= ENCLOSED_FRACTION * enclosed[-1])))
    return tuple(radii)


def _resample(psf: Psf, factors: Float[np.ndarray, " axes"]) -> Psf:
    """Integrates the PSF over the cells of the new grid, which keeps its sum and its origin."""
    for axis, factor in enumerate(factors):
        size = psf.shape[axis]
        edges = (np.arange(size + 1) - size // 2 - 0.5) * factor
        radius = math.ceil(-edges[0] - 0.5)
        sums = np.cumulative_sum(psf, axis=axis, include_initial=True)
        new_edges = np.clip(np.arange(-radius, radius + 2) - 0.5, edges[0], edges[-1])
        psf = np.diff(scipy.interpolate.PchipInterpolator(edges, sums, axis)(new_edges), axis=axis)
    return psf


def _find_displaced_origin(psf: Float[np.ndarray, "*spatial"]) -> tuple[int, ...] | None:
    """Returns the origin of a compact PSF that lies far from the array's centre, or None.

    A PSF that wraps around the corners is in FFT order, with its origin at index 0. For one that
    lies elsewhere, the origin is its centroid. A small offset is a real shift, and is kept.
    """
    excess = psf - np.median(psf)
    is_core = excess > CORE_LEVEL * excess.max()
    shape, centre = np.array(psf.shape), np.array(psf.shape) // 2
    if not is_core.any():
        return None
    core, unwrapped = np.argwhere(is_core), np.argwhere(np.fft.fftshift(is_core))
    extent, unwrapped_extent = np.ptp(core, axis=0) + 1, np.ptp(unwrapped, axis=0) + 1
    wraps = (extent == shape).any() and (unwrapped_extent < shape).all()
    middle = tuple(slice(n // 2 - n // 8, n // 2 + n // 8 + 1) for n in psf.shape)
    if wraps and not is_core[middle].any():
        return (0,) * psf.ndim
    gaps = np.maximum(core.min(axis=0) - centre, centre - core.max(axis=0))
    if (gaps > np.maximum(extent / 2, 2)).any():
        return tuple(np.rint(np.average(core, 0, excess[is_core])).astype(int).tolist())
    return None


def _remove_pedestal(psf: Float[np.ndarray, "*spatial"]) -> tuple[np.ndarray, float]:
    """Returns the PSF without its constant floor and that floor's noise, and the floor's level."""
    excess = np.maximum(psf - np.median(psf), 0)
    count = max(int(FLOOR_FRACTION * psf.size), MIN_FLOOR_SAMPLES)
    if psf.size < 4 * count or not excess.any():
        return psf, 0.0
    centroid = scipy.ndimage.center_of_mass(excess**2)
    distances = np.linalg.norm((np.indices(psf.shape).T - centroid) / psf.shape, axis=-1).T
    ordered = psf.ravel()[np.argsort(-distances, axis=None)]
    outer, inner = ordered[:count], ordered[count : 2 * count]
    noise = max(1.4826 * np.median(np.abs(outer - np.median(outer))), 1e-9 * psf.max())
    # A clipped mean resolves a level between two integer counts, which a median does not.
    spread = 4 * max(noise, np.quantile(np.abs(outer - np.median(outer)), 0.9))
    level, inner_level = (
        np.clip(x, np.median(x) - spread, np.median(x) + spread).mean() for x in (outer, inner)
    )
    peak, error = psf.max() - level, spread / 4 / count**0.5
    tolerance = min(MAX_RISE_OVER_FLOOR * abs(level), MAX_RISE_OVER_PEAK * peak)
    is_flat = abs(inner_level - level) < tolerance + 3 * error and outer.std() < 0.05 * peak
    is_large = abs(level) > max(10 * error, MIN_PEDESTAL_FRACTION * abs(psf.mean()))
    if not (is_flat and is_large):
        return psf, 0.0
    psf = psf - level
    smoothed = scipy.ndimage.gaussian_filter(psf, 1)
    is_signal = (smoothed > spread / (2 * np.pi**0.5) ** (psf.ndim / 2)) | (psf > 1.5 * spread)
    return psf * scipy.ndimage.maximum_filter(is_signal, 5), float(level)


def _crop_margins(psf: Psf) -> Psf:
    """Crops equally at both ends of each axis, which keeps the origin at n // 2."""
    for axis in range(psf.ndim - 1):
        profile = np.abs(np.moveaxis(psf, axis, 0)).reshape(psf.shape[axis], -1).sum(axis=1)
        outer_sums = np.cumsum(profile + profile[::-1])[: (len(profile) - 1) // 2]
        margin = np.sum(outer_sums < NEGLIGIBLE_FRACTION * profile.sum())
        psf = psf.take(np.arange(margin, len(profile) - margin), axis)
    return psf
