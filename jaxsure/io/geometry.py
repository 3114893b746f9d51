"""The position of an image's voxels in space and time, independent of the file format."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

MICROMETRES_PER_MILLIMETRE = 1e3
# A slice that an affine places within this distance of its stored position is evenly spaced.
SLICE_TOLERANCE_MM = 0.05
# Spellings in image files that astropy does not parse, or that need no conversion.
_UNIT_ALIASES = {
    **dict.fromkeys(["µm", "μm", "micron", "microns", "micrometer", "micrometers"], "um"),
    **dict.fromkeys(["sec", "second", "seconds"], "s"),
    "msec": "ms",
}


@dataclasses.dataclass(frozen=True)
class Geometry:
    """What a file states about the positions of its voxels. Unknown values are absent or None.

    Attributes:
      spacing: The step along the axes X, Y and Z in micrometres, and along T in seconds.
      origin: The position of the first voxel along X, Y and Z in micrometres, in a coordinate
        system that is aligned with the image's axes.
      patient_affine: Maps the indices (x, y, z, 1) to millimetres towards the patient's right,
        anterior and superior (RAS), as in NIfTI.
      slice_positions: The RAS position of each slice's first voxel, if the slices are unevenly
        spaced. `patient_affine` then fits only some of them, and `spacing` has no Z.
      orientation: The EXIF code of the flip and rotation that display the image upright.
    """

    spacing: Mapping[str, float] = dataclasses.field(default_factory=dict)
    origin: Mapping[str, float] = dataclasses.field(default_factory=dict)
    patient_affine: Float[np.ndarray, "4 4"] | None = None
    slice_positions: Float[np.ndarray, "slices 3"] | None = None
    orientation: int = 1

    def __post_init__(self) -> None:
        """Removes the zeros and NaNs that files store in place of unknown values."""
        spacing = {
            axis: float(step)
            for axis, step in self.spacing.items()
            if axis in "TZYX" and 0 < step < math.inf
        }
        origin = {
            axis: float(position)
            for axis, position in self.origin.items()
            if axis in "ZYX" and math.isfinite(position)
        }
        object.__setattr__(self, "spacing", spacing)
        object.__setattr__(self, "origin", origin if any(origin.values()) else {})

    def relabel_axes(self, new_letters: Mapping[str, str]) -> Geometry:
        """Returns the geometry after each axis in `new_letters` is given its new letter.

        A step is dropped if its axis changes between space and time. The patient affine is
        dropped unless X, Y and Z are only permuted.
        """
        spatial_letters = [new_letters.get(axis, axis) for axis in "XYZ"]

        def relabel(by_axis: Mapping[str, float]) -> dict[str, float]:
            unchanged = {axis: x for axis, x in by_axis.items() if axis not in new_letters}
            return unchanged | {
                new: by_axis[old]
                for old, new in new_letters.items()
                if old in by_axis and (old == "T") == (new == "T")
            }

        affine = None
        if self.patient_affine is not None and sorted(spatial_letters) == ["X", "Y", "Z"]:
            affine = self.patient_affine[:, [*map(spatial_letters.index, "XYZ"), 3]]
        has_same_slices = affine is not None and spatial_letters[2] == "Z"
        slice_positions = self.slice_positions if has_same_slices else None
        return Geometry(
            relabel(self.spacing), relabel(self.origin), affine, slice_positions, self.orientation
        )

    def measure_slice_errors(self) -> Float[np.ndarray, " slices"]:
        """Returns each uneven slice's distance from its position by `patient_affine`, in mm."""
        if self.slice_positions is None or self.patient_affine is None:
            return np.zeros(0)
        step, first_position = self.patient_affine[:3, 2:].T
        fitted = first_position + np.outer(np.arange(len(self.slice_positions)), step)
        return np.linalg.norm(fitted - self.slice_positions, axis=1)


def convert_to_canonical_unit(value: float | str | None, unit: object, axis: str) -> float:
    """Returns `value` in seconds for the axis T, and otherwise in micrometres.

    The result is NaN if `value` is None, or if `unit` is unknown or of another dimension.
    """
    if value is None or not isinstance(unit, str):
        return math.nan
    unit, canonical_unit = _UNIT_ALIASES.get(unit.lower(), unit), "s" if axis == "T" else "um"
    if unit == canonical_unit:
        return float(value)
    import astropy.units  # It takes a quarter of a second to import.

    parsed_unit = astropy.units.Unit(unit, parse_strict="silent")
    if not parsed_unit.is_equivalent(canonical_unit):
        return math.nan
    return float(parsed_unit.to(canonical_unit, float(value)))
