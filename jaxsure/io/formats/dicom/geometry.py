"""Arranging DICOM slices in space and time, and deriving the volume's geometry."""

import itertools

import numpy as np
from jaxtyping import Float

from jaxsure.io.formats.dicom.planes import Plane
from jaxsure.io.geometry import MICROMETRES_PER_MILLIMETRE, SLICE_TOLERANCE_MM, Geometry

# DICOM's axes point left and posterior, and NIfTI's right and anterior.
LPS_TO_RAS = np.array([-1, -1, 1])
# Stack coordinates that differ by less than this, in millimetres, are the same slice.
_SAME_SLICE_TOLERANCE = 0.01


def group_by_slice(planes: list[Plane]) -> list[list[Plane]]:
    """Returns the planes at each stack coordinate, in time order.

    The stack ascends along the slice normal, unless a single file stores it descending.
    """
    groups: list[list[Plane]] = []
    for plane in sorted(planes, key=lambda plane: plane.stack_coordinate):
        if (
            groups
            and plane.stack_coordinate - groups[-1][-1].stack_coordinate < _SAME_SLICE_TOLERANCE
        ):
            groups[-1].append(plane)
        else:
            groups.append([plane])
    is_single_file = len({plane.path for plane in planes}) == 1
    if is_single_file and planes[0].stack_coordinate > planes[-1].stack_coordinate:
        groups.reverse()
    return [sorted(group, key=lambda plane: plane.time_key) for group in groups]


def derive_geometry(slices: list[Plane], is_volume: bool, time_step: float) -> Geometry:
    """Returns the geometry of an image.

    Args:
      slices: The first plane at each stack coordinate.
      is_volume: Whether the image has one index for each of `slices`. If not, it has no affine.
      time_step: In seconds, or 0 if unknown.
    """
    first, spacing = slices[0], {"T": time_step}
    if first.pixel_spacing is None:
        return Geometry(spacing)
    spacing |= dict(zip("XY", first.pixel_spacing * MICROMETRES_PER_MILLIMETRE, strict=True))
    if not is_volume:
        return Geometry(spacing)
    if first.directions is None or any(plane.position is None for plane in slices):
        return Geometry(spacing | {"Z": (first.slice_spacing or 0) * MICROMETRES_PER_MILLIMETRE})
    positions = np.array([plane.position for plane in slices]) * LPS_TO_RAS
    in_plane_steps = first.directions * first.pixel_spacing[:, None] * LPS_TO_RAS
    if len(slices) == 1:
        # An affine must be invertible, so a lone slice needs a step whether or not one is stored.
        length = first.slice_spacing or first.thickness or 1
        origin, step = positions[0], np.cross(*first.directions) * LPS_TO_RAS * length
    else:
        origin, step = _fit_longest_even_run(positions)
    affine = np.eye(4)
    affine[:3] = np.stack([*in_plane_steps, step, origin], axis=1)
    uneven_geometry = Geometry(spacing, patient_affine=affine, slice_positions=positions)
    if uneven_geometry.measure_slice_errors().max() > SLICE_TOLERANCE_MM:
        return uneven_geometry
    if len(slices) > 1:
        spacing["Z"] = np.linalg.norm(step) * MICROMETRES_PER_MILLIMETRE
    return Geometry(spacing, patient_affine=affine)


def _fit_longest_even_run(
    positions: Float[np.ndarray, "slices 3"],
) -> tuple[Float[np.ndarray, " 3"], Float[np.ndarray, " 3"]]:
    """Returns the (origin, step) of the line through the longest run of evenly spaced positions.

    That places as many consecutive slices exactly as one affine can.
    """
    steps = np.diff(positions, axis=0)
    # Each of the two steps in a difference can have the error of two positions.
    is_change = np.linalg.norm(np.diff(steps, axis=0), axis=1) > 2 * SLICE_TOLERANCE_MM
    boundaries = [0, *(np.flatnonzero(is_change) + 1), len(steps)]
    start, stop = max(itertools.pairwise(boundaries), key=lambda run: run[1] - run[0])
    step = (positions[stop] - positions[start]) / (stop - start)
    return positions[start] - start * step, step
