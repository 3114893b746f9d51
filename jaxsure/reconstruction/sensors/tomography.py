"""Parallel-beam CT."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Bool, Float, Real
from numpy.random import Generator
from numpy.typing import ArrayLike

from jaxsure.errors import JaxsureError
from jaxsure.reconstruction.operators.imaging import Radon
from jaxsure.reconstruction.problem import Correction, InverseProblem, PreparedProblem
from jaxsure.reconstruction.sensors import rotation
from jaxsure.reconstruction.sensors.rotation import Angles
from jaxsure.reconstruction.sensors.sinogram import (
    Sinogram,
    estimate_air_level,
    estimate_extension_lengths,
    estimate_noise_level,
    estimate_stripes,
    find_dead_counts,
    interpolate_samples,
    resample_about_axis,
)

CORRECTIONS = ("dead_counts", "air", "angle_unit", "angles", "centre", "stripes", "truncation")
# One view in this many is held out. A smaller fraction of a sparse scan is too few to tune on.
HELD_OUT_INTERVAL = 10
# All detector rows share one geometry, which is estimated from the sum of this many of them.
GEOMETRY_SLICE_COUNT = 9
# Stripes below this fraction of the sinogram's peak are left alone.
MIN_STRIPE_LEVEL = 0.002
# A sinogram is signed if it falls below zero by more than noise, and this fraction of its peak.
MAX_NEGATIVE_LEVEL = 0.01


class Geometry(NamedTuple):
    """A scan's angles in degrees, its axis column, and the corrections that gave them."""

    angles: Angles
    centre: float
    corrections: tuple[Correction, ...] = ()


def calibrate_geometry(
    sinograms: Sequence[Real[np.ndarray, "views width"]],
    angles: ArrayLike | None = None,
    centre: float | None = None,
    skip_corrections: Collection[str] = (),
) -> Geometry:
    """Returns the geometry that all `sinograms` share.

    Args:
      sinograms: The slices of one scan.
      angles: One per view. By default they are even over 180° or 360°, whichever fits the data.
      centre: The zero-based detector column of the rotation axis. By default it is estimated.
      skip_corrections: The members of `CORRECTIONS` that are not applied.
    """
    sinogram = sum_slices(sinograms, skip_corrections)
    width = sinogram.shape[1]
    if centre is not None:
        validate_centre(centre, width)
    is_truncated = estimate_extension_lengths(sinogram, width // 2).any()
    if is_truncated and np.abs(sinogram[[0, -1]]).max() < 0.1 * sinogram[:, [0, -1]].max():
        raise JaxsureError(
            f"the first and last rows of the sinogram of shape {sinogram.shape} are empty, and its "
            "first and last columns are not; transpose it to (views, detector)"
        )
    angles, corrections = _resolve_angles(sinogram, angles, is_truncated, skip_corrections)
    if centre is not None or "centre" in skip_corrections:
        return Geometry(angles, width // 2 if centre is None else centre, corrections)
    centre = _estimate_centre(sinogram, angles, is_truncated)
    if "stripes" not in skip_corrections:
        destriped = sinogram - estimate_stripes(sinogram, centre)
        centre = _estimate_centre(destriped, angles, is_truncated)
    if centre != width // 2:
        corrections += (describe_centre(centre, width // 2),)
    return Geometry(angles, centre, corrections)


def sum_slices(sinograms: Sequence[np.ndarray], skipped: Collection[str]) -> Sinogram:
    """Returns the sum of up to `GEOMETRY_SLICE_COUNT` evenly spaced slices, each corrected."""
    indices = np.linspace(0, len(sinograms) - 1, min(len(sinograms), GEOMETRY_SLICE_COUNT))
    return np.sum([_correct_samples(sinograms[int(index)], skipped)[0] for index in indices], 0)


def validate_centre(centre: float, width: int) -> None:
    if not 0 <= centre <= width - 1:
        raise JaxsureError(f"centre={centre} must be a detector column from 0 to {width - 1}")


def describe_centre(centre: float, default: float) -> Correction:
    message = f"The rotation axis is at column {centre:.2f}, not {default:g}"
    return Correction("centre", centre, message)


def parse_angles(
    given: ArrayLike, shape: tuple[int, ...], skipped: Collection[str]
) -> tuple[Angles, tuple[Correction, ...]]:
    """Returns one angle in degrees for each view of a sinogram of `shape`."""
    angles = np.ravel(given).astype(float)
    if len(angles) != shape[0] or not np.isfinite(angles).all():
        raise JaxsureError(
            f"a sinogram of shape {shape}, (views, detector), needs {shape[0]} finite angles, and "
            f"{np.isfinite(angles).sum()} were given"
        )
    # No scan covers only a few degrees, and none covers many turns.
    if 0 < np.ptp(angles) < 2.1 * math.pi and "angle_unit" not in skipped:
        message = f"The angles span {np.ptp(angles):.2f}, so they were read as radians"
        return np.rad2deg(angles), (Correction("angle_unit", "radians", message),)
    return angles, ()


def _estimate_centre(sinogram: Sinogram, angles: Angles, is_truncated: bool) -> float:
    if not is_truncated:
        return rotation.estimate_centre(sinogram, angles, sinogram.shape[1] // 2)
    fit = rotation.fit_mirror_axis(sinogram, angles)
    if fit is None or fit.mismatch > rotation.MAX_MISMATCH:
        return sinogram.shape[1] // 2
    return fit.centre


def _resolve_angles(
    sinogram: Sinogram, given: ArrayLike | None, is_truncated: bool, skipped: Collection[str]
) -> tuple[Angles, tuple[Correction, ...]]:
    """Returns the angles in degrees. Raises JaxsureError if the data contradict them."""
    count = len(sinogram)
    corrections: tuple[Correction, ...] = ()
    if given is None:
        candidates = rotation.list_default_angles(count)
    else:
        angles, corrections = parse_angles(given, sinogram.shape, skipped)
        candidates = [angles]
    if "angles" in skipped:
        return candidates[0], corrections
    angles = rotation.select_angles(sinogram, candidates, is_truncated)
    if angles is not candidates[0]:
        message = f"The views are consistent with angles from 0° to {angles[-1]:.4g}°"
        corrections = (Correction("angles", float(angles[-1]), message),)
    return angles, corrections


def _correct_samples(
    sinogram: Real[np.ndarray, "views width"], skipped: Collection[str]
) -> tuple[Sinogram, list[Correction]]:
    """Applies the corrections that do not depend on the geometry."""
    if np.iscomplexobj(sinogram):
        raise JaxsureError(f"the sinogram must be real, but has dtype {sinogram.dtype}")
    sinogram, corrections = np.asarray(sinogram, float), []
    if "dead_counts" in skipped:
        if not np.isfinite(sinogram).all():
            raise JaxsureError(
                "the sinogram has NaN or infinite values, and dead_counts is skipped"
            )
    elif (is_dead := find_dead_counts(sinogram)).any():
        sinogram = interpolate_samples(sinogram, is_dead)
        message = f"{is_dead.mean():.2%} of the counts were dead, and were interpolated"
        corrections.append(Correction("dead_counts", float(is_dead.mean()), message))
    if "air" not in skipped and (air := estimate_air_level(sinogram)) is not None:
        sinogram = sinogram - air
        message = f"Air measured {air.mean():.2g} on average, and was set to 0 in every view"
        corrections.append(Correction("air", float(air.mean()), message))
    return sinogram, corrections


def correct_detector(
    sinogram: Real[np.ndarray, "views width"], centre: float, skipped: Collection[str] = ()
) -> tuple[Sinogram, list[Correction]]:
    """Returns the sinogram without dead counts, an air level or stripes."""
    sinogram, corrections = _correct_samples(sinogram, skipped)
    if "stripes" not in skipped:
        stripes = estimate_stripes(sinogram, centre)
        if np.abs(stripes).max() > MIN_STRIPE_LEVEL * np.abs(sinogram).max():
            sinogram = sinogram - stripes
            rms = float(np.mean(stripes**2) ** 0.5)
            message = f"Detector stripes of RMS {rms:.2g} were removed"
            corrections.append(Correction("stripes", rms, message))
    return sinogram, corrections


def correct_sinogram(
    sinogram: Real[np.ndarray, "views width"], centre: float, skipped: Collection[str] = ()
) -> tuple[Float[np.ndarray, "views grid_width"], list[Correction]]:
    """Returns the corrected sinogram, centred on a grid that contains the whole object."""
    sinogram, corrections = correct_detector(sinogram, centre, skipped)
    lengths = np.zeros(len(sinogram))
    if "truncation" not in skipped:
        lengths = estimate_extension_lengths(sinogram, centre)
    if lengths.any():
        message = (
            f"The object is wider than the detector, so views were extrapolated by up to "
            f"{lengths.max():.0f} columns; values may have a smooth offset"
        )
        corrections.append(Correction("truncation", float(lengths.max()), message))
    return resample_about_axis(sinogram, centre, lengths), corrections


def prepare_ct(
    sinogram: Real[np.ndarray, "views width"],
    rng: Generator,
    geometry: Geometry,
    skip_corrections: Collection[str] = (),
) -> PreparedProblem:
    """Builds the problem for one sinogram. The output is (width, width), centred on the axis."""
    output_width = sinogram.shape[1]
    sinogram, corrections = correct_sinogram(sinogram, geometry.centre, skip_corrections)
    view_count, width = sinogram.shape
    operator = Radon((width, width), jnp.asarray(geometry.angles, jnp.float32))
    # Extrapolated columns are no evidence for or against a solution.
    columns = np.arange(width) - width // 2 + geometry.centre
    window = np.ones(width)
    if width > output_width:
        distances = np.minimum(columns, output_width - 1 - columns)
        window = np.sin(np.pi / 2 * np.clip(8 * distances / output_width, 0, 1)) ** 2

    def back_project(
        y: Float[np.ndarray, " rows"], is_used: Bool[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "width width"]:
        weights = is_used.reshape(view_count, width)
        filtered = apply_ramp_filter(y.reshape(view_count, width))
        filtered = filtered * weights * np.pi / weights[:, 0].sum()
        return np.asarray(jax.jit(Radon.adjoint)(operator, filtered.ravel()))

    def weight_residual(residual: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        """Weights by frequency, since each view represents a wedge of the image's spectrum."""
        spectra = scipy.fft.dct(residual.reshape(view_count, width) * window, norm="ortho")
        return (spectra * np.sqrt((np.arange(width) + 0.5) / width)).ravel()

    def crop_to_disc(x: Float[np.ndarray, "width width"]) -> Float[np.ndarray, "output output"]:
        inner = slice((width - output_width) // 2, (width + output_width) // 2)
        offsets = np.arange(output_width) - output_width // 2
        return x[inner, inner] * (offsets[:, None] ** 2 + offsets**2 <= (output_width // 2) ** 2)

    problem = InverseProblem(
        operator=operator,
        y=sinogram.astype(np.float32).ravel(),
        measured=np.ones(sinogram.size, bool),
        held_out=np.repeat(select_held_out_views(geometry.angles % 180), width),
        groups=np.arange(sinogram.size) // width,
        initialize=back_project,
        error_hint="the angles, the centre of rotation, and that the sinogram is (views, detector)",
        weight_residual=weight_residual,
        corrections=(*geometry.corrections, *corrections),
        measurement_shape=sinogram.shape,
        skip_corrections=tuple(skip_corrections),
    )
    return constrain_attenuation(problem, sinogram), crop_to_disc


def select_held_out_views(directions: Angles) -> Bool[np.ndarray, " views"]:
    """Returns views that are evenly spread over `directions`, or none if there are under 3."""
    ranks, count = np.argsort(np.argsort(directions)), len(directions)
    return (ranks % HELD_OUT_INTERVAL == min(HELD_OUT_INTERVAL, count) // 2) & (count > 2)


def constrain_attenuation(problem: InverseProblem, sinogram: Sinogram) -> InverseProblem:
    """Returns the problem with x ≥ 0, unless the sinogram is signed, as phase contrast makes it."""
    tolerance = max(MAX_NEGATIVE_LEVEL * sinogram.max(), 6 * estimate_noise_level(sinogram))
    if "nonnegativity" in problem.skip_corrections or sinogram.min() < -tolerance:
        return problem
    correction = Correction("nonnegativity", 0.0, "Attenuation is constrained to be non-negative")
    return problem.replace(nonnegative=True, corrections=(*problem.corrections, correction))


def apply_ramp_filter(
    sinogram: Float[np.ndarray, "views width"],
) -> Float[np.ndarray, "views width"]:
    """Uses the ramp's spatial samples, which preserves the mean (Kak and Slaney 1988)."""
    width = sinogram.shape[1]
    lags = np.abs(scipy.fft.ifftshift(np.arange(-width, width)))
    taps = np.where(lags == 0, 1 / 4, -(lags % 2) / (np.pi * np.maximum(lags, 1)) ** 2)
    return scipy.fft.irfft(scipy.fft.rfft(sinogram, 2 * width) * scipy.fft.rfft(taps))[:, :width]
