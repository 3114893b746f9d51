"""Converts an instrument's data into an inverse problem, and its solution into an image."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxsure.data.layout import LazySequence
from jaxsure.errors import require_choice
from jaxsure.reconstruction.problem import PreparedProblem
from jaxsure.reconstruction.sensors import (
    fan_beam_ct,
    magnetic_resonance,
    non_cartesian_mri,
    optics,
    psf,
    resampling,
    tomography,
)

# The corrections that the solver applies to any sensor's data.
LIKELIHOOD_CORRECTIONS = ("noise", "clipping", "nonnegativity")


class Sensor(NamedTuple):
    """How to reconstruct from one kind of instrument.

    Attributes:
      prepare: Takes one slice's data, a random generator and the options. Returns the problem, and
        the function that maps its solution to the output image.
      corrections: The names that its `skip_corrections` option accepts.
      slice_rank: The number of axes of one slice, or None if the data are images.
      calibrate: If the slices share a geometry, takes all of them and the options. Its result
        replaces the options, as the `geometry` argument of `prepare`.
    """

    prepare: Callable[..., PreparedProblem]
    corrections: tuple[str, ...]
    slice_rank: int | None = None
    calibrate: Callable[..., object] | None = None


SENSORS = {
    "mri": Sensor(magnetic_resonance.prepare_mri, magnetic_resonance.CORRECTIONS, 3),
    "blur": Sensor(optics.prepare_blur, ("fill_value", *psf.CORRECTIONS)),
    "ct": Sensor(tomography.prepare_ct, tomography.CORRECTIONS, 2, tomography.calibrate_geometry),
    "mask": Sensor(optics.prepare_mask, ("fill_value",)),
    "downsample": Sensor(resampling.prepare_downsample, ("fill_value", *psf.CORRECTIONS)),
    "mosaic": Sensor(resampling.prepare_mosaic, ("fill_value",)),
}


def select_sensor(name: str, options: Mapping[str, object]) -> Sensor:
    """Returns the entry of `SENSORS`, or its variant for the geometry that `options` give."""
    require_choice("sensor", name, SENSORS)
    if name == "mri" and (trajectory := options.get("trajectory")) is not None:
        prepare = non_cartesian_mri.prepare_non_cartesian_mri
        first = trajectory[0] if isinstance(trajectory, LazySequence) else trajectory
        return Sensor(prepare, non_cartesian_mri.CORRECTIONS, max(np.ndim(first), 2))
    if name == "ct" and options.keys() & fan_beam_ct.OPTIONS:
        prepare_fan, calibrate = fan_beam_ct.prepare_fan_beam, fan_beam_ct.calibrate_geometry
        return Sensor(prepare_fan, fan_beam_ct.CORRECTIONS, 2, calibrate)
    return SENSORS[name]
