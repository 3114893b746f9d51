import math

import numpy as np
import pytest

from jaxsure.io.geometry import Geometry, convert_to_canonical_unit


@pytest.mark.parametrize(
    ("unit", "axis", "expected"),
    [
        *[(unit, "X", 2) for unit in ("µm", "μm", "um", "Micron", "micrometer")],
        ("nm", "Y", 2e-3),
        ("Å", "Z", 2e-4),
        ("mm", "X", 2e3),
        ("Mm", "X", 2e12),
        ("meter", "X", 2e6),
        ("sec", "T", 2),
        ("msec", "T", 2e-3),
        ("hour", "T", 7200),
    ],
)
def test_units_convert_to_micrometres_or_seconds(unit, axis, expected):
    assert convert_to_canonical_unit("2", unit, axis) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("unit", "axis"),
    [(None, "X"), ("", "X"), ("pixel", "X"), ("inch", "X"), ("s", "Z"), ("m", "T")],
)
def test_unknown_or_mismatched_unit_gives_no_spacing(unit, axis):
    step = convert_to_canonical_unit(2, unit, axis)
    assert math.isnan(step)
    assert not Geometry({axis: step}).spacing


def test_relabelled_axes_keep_their_steps_and_patient_positions():
    affine = np.vstack([np.random.default_rng(0).normal(size=(3, 4)), [0, 0, 0, 1]])
    geometry = Geometry({"X": 1, "Y": 2, "Z": 3}, patient_affine=affine)
    cycled = geometry.relabel_axes({"X": "Y", "Y": "Z", "Z": "X"})
    assert cycled.spacing == {"Y": 1, "Z": 2, "X": 3}
    np.testing.assert_allclose(cycled.patient_affine @ [7, 4, 5, 1], affine @ [4, 5, 7, 1])
    movie = geometry.relabel_axes({"Z": "T"})
    assert (movie.spacing, movie.patient_affine) == ({"X": 1, "Y": 2}, None)
