"""Estimates the axis and the angular range of a parallel-beam scan from its own consistency.

If every view contains the whole object, its n-th moment is a trigonometric polynomial of degree n
in the angle (Helgason and Ludwig). A truncated scan only has the weaker condition that the view at
θ + 180° is the mirror image of the view at θ.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.errors import JaxsureError
from jaxsure.reconstruction.sensors.sinogram import Sinogram, estimate_noise_level

type Angles = Float[np.ndarray, " views"]

# The axis is moved only by more than this many columns, and this many standard errors.
MIN_AXIS_OFFSET = 0.1
MIN_AXIS_SIGMAS = 4.0
# With fewer views, the moments do not determine the angular range.
MIN_VIEWS_FOR_ANGLES = 12
MAX_MOMENT_VIEWS = 128
MAX_MOMENT_ORDER = 4
# Moments are in units of the object's RMS radius. Discretisation leaves residuals up to this.
MOMENT_TOLERANCE = 3e-4
# The factors by which the angles are scaled in search of a more consistent range.
ANGLE_SCALES = np.geomspace(0.15, 2.2, 540)
# Angles are rejected if others reduce the moments' RMS residual by the first factor, or by the
# second if the opposite views disagree too.
DECISIVE_RESIDUAL_RATIO = 3.0
SUGGESTIVE_RESIDUAL_RATIO = 1.35
# Limits on `MirrorFit.mismatch`. Noise alone gives 1/3 for exactly opposite views.
MAX_FULL_TURN_MISMATCH = 0.6
MAX_MISMATCH = 12.0
# The axis of a truncated scan is moved only if that reduces the mismatch by this factor.
MIN_MIRROR_GAIN = 2.0


class MirrorFit(NamedTuple):
    """The axis column, and the mismatch of opposite views relative to that of adjacent ones."""

    centre: float
    mismatch: float


def estimate_centre(sinogram: Sinogram, angles: Angles, default: float) -> float:
    """Returns the axis column of a complete scan, or `default` if that fits the data."""
    view_count, width = sinogram.shape
    sinogram = _mask_air(sinogram)
    theta = np.deg2rad(angles)
    basis = np.stack([np.ones(view_count), np.cos(theta), np.sin(theta)], axis=1)
    basis *= sinogram.sum(axis=1, keepdims=True)
    coefficients, squared_error, rank, _ = np.linalg.lstsq(
        basis, sinogram @ (np.arange(width) - default)
    )
    if rank < 3 or view_count < 5:
        return default
    variance = squared_error[0] / (view_count - 3) * np.sum(np.linalg.pinv(basis)[0] ** 2)
    offset = float(coefficients[0])
    is_significant = abs(offset) > max(MIN_AXIS_OFFSET, MIN_AXIS_SIGMAS * variance**0.5)
    return default + offset if is_significant and abs(offset) < width / 2 else default


def list_default_angles(view_count: int) -> list[Angles]:
    """Returns even angles over 180° and over 360°, each without and then with the end point."""
    return [
        np.linspace(0, span, view_count, endpoint=includes_end)
        for span in (180, 360)
        for includes_end in (False, True)
    ]


def select_angles(sinogram: Sinogram, candidates: list[Angles], is_truncated: bool) -> Angles:
    """Returns the first candidate, unless the data favour another.

    Args:
      sinogram: The scan.
      candidates: The user's angles alone, or the result of `list_default_angles`.
      is_truncated: Whether the moments are unusable.

    Raises:
      JaxsureError: The data contradict every candidate.
    """
    fits = [fit_mirror_axis(sinogram, angles) for angles in candidates]
    mismatches = np.array([math.nan if fit is None else fit.mismatch for fit in fits])
    scaled = np.outer(ANGLE_SCALES, candidates[0])
    residuals = compute_moment_residuals(sinogram, np.vstack([candidates, scaled]))
    ratios, index = residuals / residuals.min(), 0
    if len(candidates) > 1:
        if is_truncated:
            half_turn, full_turn = mismatches.reshape(2, 2).min(axis=1)
            index = 2 * (
                full_turn < MAX_FULL_TURN_MISMATCH and half_turn > 4 * MAX_FULL_TURN_MISMATCH
            )
            index += mismatches[index + 1] < 0.15 * mismatches[index]
        else:
            index = 2 * (ratios[:2].min() > SUGGESTIVE_RESIDUAL_RATIO * ratios[2:4].min())
            # The end point changes the angles little, so both kinds of evidence must agree.
            is_mirrored = mismatches[index + 1] < 0.5 * mismatches[index]
            index += is_mirrored and ratios[index] > 1.05 * ratios[index + 1]
    is_mismatched = mismatches[index] > MAX_MISMATCH
    remedy = "pass the true angles (--angles), or skip_corrections=angles to keep these"
    span = np.ptp(candidates[0])
    if is_truncated:
        # A sample that drifts fails this test too, so it does not overrule a user's angles.
        if is_mismatched and len(candidates) > 1:
            raise JaxsureError(f"the views do not span the default {span:.0f}°; {remedy}")
    elif ratios[index] > (SUGGESTIVE_RESIDUAL_RATIO if is_mismatched else DECISIVE_RESIDUAL_RATIO):
        estimate = np.ptp(scaled[residuals[len(candidates) :].argmin()])
        raise JaxsureError(
            f"the views span about {estimate:.0f}°, but the angles span {span:.0f}°; {remedy}"
        )
    return candidates[index]


def compute_moment_residuals(
    sinogram: Sinogram, candidates: Float[np.ndarray, "candidates views"]
) -> Float[np.ndarray, " candidates"]:
    """Returns how far the moments are from consistent under each set of angles, in degrees.

    The result is the geometric mean of the RMS residuals of the centroid and the central moments,
    so it does not depend on the axis. It is constant if the moments are undefined.
    """
    stride = math.ceil(len(sinogram) / MAX_MOMENT_VIEWS)
    sinogram, theta = _mask_air(sinogram)[::stride], np.deg2rad(candidates[:, ::stride])
    totals = sinogram.sum(axis=1, keepdims=True)
    if len(sinogram) < MIN_VIEWS_FOR_ANGLES or totals.min() <= 0:
        return np.ones(len(candidates))
    density, columns = sinogram / totals, np.arange(sinogram.shape[1])
    centroids = density @ columns
    offsets = columns - centroids[:, None]
    radius = max(abs(np.mean(np.sum(density * offsets**2, axis=1))), 1) ** 0.5
    residuals = []
    for order in range(1, MAX_MOMENT_ORDER + 1):
        terms = [
            np.cos(theta) ** power * np.sin(theta) ** (order - power) for power in range(order + 1)
        ]
        moments = np.sum(density * (offsets / radius) ** order, axis=1)
        if order == 1:
            terms, moments = [*terms, np.ones_like(theta)], centroids / radius
        basis = np.linalg.qr(np.stack(terms, axis=-1)).Q
        errors = moments - np.matvec(basis, np.vecmat(moments, basis))
        residuals.append(np.sqrt(np.mean(errors**2, axis=1) + MOMENT_TOLERANCE**2))
    return np.exp(np.mean(np.log(residuals), axis=0))


def fit_mirror_axis(sinogram: Sinogram, angles: Angles) -> MirrorFit | None:
    """Returns the axis of a truncated scan, or None if no views are close to opposite.

    Each view is compared with the mirror image of the view that its neighbours extrapolate to at
    the opposite angle. The axis must lie in the central half of the detector, or in the central
    three quarters for a full turn.
    """
    view_count, width = sinogram.shape
    if view_count < MIN_VIEWS_FOR_ANGLES:
        return None
    order = np.argsort(angles)
    sinogram, angles = sinogram[order], angles[order]
    step = np.median(np.diff(angles))
    gaps = (angles[:, None] + 180 - angles + 180) % 360 - 180
    nearest = np.abs(gaps).argmin(axis=1)
    gaps = gaps[np.arange(view_count), nearest]
    (views,) = np.nonzero(np.abs(gaps) <= 2.5 * step)
    views = views[np.abs(gaps[views]) <= np.abs(gaps).min() + step / 2]
    if not (step > 0 and len(views)):
        return None
    rates = np.gradient(sinogram, axis=0) / step
    first, second, gaps = sinogram[views], sinogram[nearest[views]], gaps[views, None]
    # With one pair of views, a short overlap can match by chance.
    margin = width // 4 if len(views) > 4 else width // 2
    twice_centres = np.arange(margin, 2 * width - margin)

    def compute_mismatches(fraction: float) -> Float[np.ndarray, " centres"]:
        """Extrapolates the first view over `fraction` of the gap, and the second over the rest."""
        left = first - fraction * gaps * rates[views]
        right = second + (1 - fraction) * gaps * rates[nearest[views]]
        overlaps = (slice(max(twice - width + 1, 0), twice + 1) for twice in twice_centres)
        return np.array([np.mean((left[:, x] - right[:, x][:, ::-1]) ** 2) for x in overlaps])

    # A straight edge makes a cusp in angle, across which extrapolation fails.
    mismatches = min(map(compute_mismatches, (0, 0.5, 1)), key=np.min)
    best = int(mismatches[1:-1].argmin()) + 1
    before, minimum, after = mismatches[best - 1 : best + 2]
    curvature = before - 2 * minimum + after
    vertex = np.clip((before - after) / (2 * curvature), -1, 1) if curvature > 0 else 0
    centre = float(twice_centres[best] + vertex) / 2
    reference = np.mean(np.diff(sinogram, 2, axis=0) ** 2) + (1e-3 * sinogram.std()) ** 2 + 1e-30
    if mismatches[2 * (width // 2) - margin] <= MIN_MIRROR_GAIN * minimum + reference / 2:
        centre = float(width // 2)
    return MirrorFit(centre, float(minimum / reference))


def _mask_air(sinogram: Sinogram) -> Sinogram:
    """Zeroes the outer columns that the object never reaches, whose noise has the most leverage."""
    profile = np.abs(sinogram).max(axis=0)
    threshold = max(5 * estimate_noise_level(sinogram), 0.02 * profile.max())
    (occupied,) = np.nonzero(profile > threshold)
    if not len(occupied):
        return sinogram
    padding, columns = max(sinogram.shape[1] // 32, 2), np.arange(sinogram.shape[1])
    return sinogram * ((columns >= occupied[0] - padding) & (columns <= occupied[-1] + padding))
