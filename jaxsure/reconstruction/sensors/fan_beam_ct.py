"""Fan-beam CT with a flat detector."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.fft
from jaxtyping import Bool, Float, Real
from numpy.random import Generator
from numpy.typing import ArrayLike

from jaxsure.errors import JaxsureError, require_positive
from jaxsure.reconstruction.operators.fan_beam import FanBeam
from jaxsure.reconstruction.problem import Correction, InverseProblem, PreparedProblem
from jaxsure.reconstruction.sensors import rotation, tomography
from jaxsure.reconstruction.sensors.rotation import Angles
from jaxsure.reconstruction.sensors.sinogram import Sinogram, estimate_extension_lengths

CORRECTIONS = ("dead_counts", "air", "angle_unit", "centre", "stripes", "truncation")
OPTIONS = ("source_distance", "detector_distance", "detector_pitch")
# The views' mean centroid is on the axis only if no gap between angles exceeds this, in degrees.
MAX_FULL_TURN_GAP = 30


class FanGeometry(NamedTuple):
    """A scan's geometry. Its pixel is the detector's pitch, as seen at the axis.

    Attributes:
      angles: In degrees.
      centre: The detector column of the ray through the axis.
      source_distance: From the source to the axis, in pixels.
      pixel_size: In the unit of the user's distances.
      corrections: Those that gave the angles and the centre.
    """

    angles: Angles
    centre: float
    source_distance: float
    pixel_size: float
    corrections: tuple[Correction, ...] = ()


def calibrate_geometry(
    sinograms: Sequence[Real[np.ndarray, "views width"]],
    source_distance: float | None = None,
    detector_distance: float | None = None,
    detector_pitch: float | None = None,
    angles: ArrayLike | None = None,
    centre: float | None = None,
    skip_corrections: Collection[str] = (),
) -> FanGeometry:
    """Returns the geometry that all `sinograms` share.

    Args:
      sinograms: The slices of one scan.
      source_distance: From the source to the axis.
      detector_distance: From the source to the detector, in the same unit.
      detector_pitch: The spacing of the detector's columns, in the same unit.
      angles: One per view. By default they are even over 360°.
      centre: The zero-based column of the ray through the axis. A full turn estimates it.
      skip_corrections: The members of `CORRECTIONS` that are not applied.
    """
    if source_distance is None or detector_distance is None or detector_pitch is None:
        raise JaxsureError(f"a fan beam needs all of {', '.join(OPTIONS)}")
    for name, length in zip(
        OPTIONS, (source_distance, detector_distance, detector_pitch), strict=True
    ):
        require_positive(name, length)
    sinogram = tomography.sum_slices(sinograms, skip_corrections)
    view_count, width = sinogram.shape
    pixel_size = detector_pitch * source_distance / detector_distance
    if not width * pixel_size / 2 < source_distance <= detector_distance:
        raise JaxsureError(
            f"source_distance={source_distance:g} must be at most detector_distance="
            f"{detector_distance:g}, which must exceed half the detector's width of "
            f"{width * detector_pitch:g}"
        )
    if (
        "truncation" not in skip_corrections
        and estimate_extension_lengths(sinogram, width / 2).any()
    ):
        raise JaxsureError(
            "the object is wider than the detector, which is not supported for a fan beam; "
            "skip_corrections=truncation solves it regardless"
        )
    if angles is None:
        angles = np.arange(view_count) * 360 / view_count
    angles, corrections = tomography.parse_angles(angles, sinogram.shape, skip_corrections)
    if centre is None:
        centre = middle = (width - 1) / 2
        directions = np.sort(angles % 360)
        is_full_turn = np.diff(directions, append=directions[0] + 360).max() <= MAX_FULL_TURN_GAP
        if is_full_turn and "centre" not in skip_corrections:
            centre = rotation.estimate_centre(sinogram, angles, middle)
        if centre != middle:
            corrections += (tomography.describe_centre(centre, middle),)
    tomography.validate_centre(centre, width)
    return FanGeometry(angles, centre, source_distance / pixel_size, pixel_size, corrections)


def prepare_fan_beam(
    sinogram: Real[np.ndarray, "views width"],
    rng: Generator,
    geometry: FanGeometry,
    skip_corrections: Collection[str] = (),
) -> PreparedProblem:
    """Builds the problem for one sinogram. The output is attenuation per unit of the distances."""
    sinogram, corrections = tomography.correct_detector(sinogram, geometry.centre, skip_corrections)
    view_count, width = sinogram.shape
    # Below this cosine frequency the views overlap in the image's spectrum. Weighting by the
    # inverse of that overlap makes the data step converge in a few iterations.
    coverage = (np.arange(width) + 0.5) / (2 * view_count / np.pi)
    response = np.sqrt(np.minimum(coverage, 1))
    arrays = geometry.angles, np.arange(width) - geometry.centre, geometry.source_distance, response
    operator = FanBeam((width, width), *(jnp.asarray(array, jnp.float32) for array in arrays))

    def filter_views(views: np.ndarray, gains: np.ndarray) -> Sinogram:
        spectra = scipy.fft.dct(views.reshape(view_count, width), norm="ortho")
        return scipy.fft.idct(spectra * gains, norm="ortho")

    def initialize(y: Float[np.ndarray, " rows"], is_used: Bool[np.ndarray, " rows"]) -> np.ndarray:
        views = is_used[::width]
        subset = geometry._replace(angles=geometry.angles[views])
        return back_project(filter_views(y, 1 / response)[views], subset) * np.asarray(
            operator.disc
        )

    problem = InverseProblem(
        operator=operator,
        y=np.float32(filter_views(sinogram, response)).ravel(),
        measured=np.ones(sinogram.size, bool),
        held_out=np.repeat(tomography.select_held_out_views(geometry.angles % 360), width),
        groups=np.arange(sinogram.size) // width,
        initialize=initialize,
        error_hint="the distances, the centre, and the sign of the angles",
        weight_residual=lambda r: filter_views(r, np.sqrt(coverage) / response).ravel(),
        corrections=(*geometry.corrections, *corrections),
        measurement_shape=sinogram.shape,
        skip_corrections=tuple(skip_corrections),
    )
    problem = tomography.constrain_attenuation(problem, sinogram)
    return problem, lambda x: x * np.asarray(operator.disc) / geometry.pixel_size


def back_project(sinogram: Sinogram, geometry: FanGeometry) -> Float[np.ndarray, "width width"]:
    """Returns the filtered back-projection per pixel (Kak and Slaney 1988, section 3.4.2).

    It is exact for even angles over a full turn, and otherwise only a starting point.
    """
    view_count, width = sinogram.shape
    distance, offsets = geometry.source_distance, np.arange(width) - geometry.centre
    filtered = tomography.apply_ramp_filter(sinogram * distance / np.hypot(distance, offsets))
    rows, columns = np.float32(np.indices((width, width)) - (width - 1) / 2)
    image = np.zeros((width, width))
    for theta, view in zip(np.deg2rad(geometry.angles), filtered, strict=True):
        cosine, sine = np.float32([np.cos(theta), np.sin(theta)])
        depths = np.maximum(1 - (rows * cosine + columns * sine) / distance, 1e-3)
        image += (
            np.interp((columns * cosine - rows * sine) / depths, offsets, view, 0, 0) / depths**2
        )
    return image * np.pi / view_count
