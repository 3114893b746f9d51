"""Fan-beam CT, against the analytic projections of discs."""

import jax.numpy as jnp
import numpy as np
import pytest
import skimage.transform

import jaxsure
from jaxsure import JaxsureError
from jaxsure.reconstruction.operators.fan_beam import FanBeam
from tests.helpers import add_white_noise, compute_mse, draw_normal
from tests.reconstruction.sensors.phantoms import compute_baseline, get_corrections

# Rows of (row, column, radius, attenuation), in pixels from the axis. A pixel is 0.5 units wide.
DISCS = np.array([[1, -2, 20, 1], [-8, 4, 6, 1], [9, -7, 4, -0.6]])
GEOMETRY = {"source_distance": 40, "detector_distance": 80, "detector_pitch": 1}
WIDTH = 56


def draw_discs():
    rows, columns = (np.indices((4 * WIDTH, 4 * WIDTH)) + 0.5) / 4 - WIDTH / 2
    image = sum(mu * (np.hypot(rows - row, columns - column) < r) for row, column, r, mu in DISCS)
    return skimage.transform.downscale_local_mean(image, 4)


def project_discs(angles, centre=(WIDTH - 1) / 2):
    """Returns chord lengths in pixels, with positions written as row + i·column."""
    direction = np.exp(1j * np.deg2rad(angles))[:, None]
    source, crossings = 80 * direction, 1j * direction * (np.arange(WIDTH) - centre)
    rays = (crossings - source) / np.abs(crossings - source)
    return sum(
        2 * mu * np.sqrt(np.maximum(r**2 - ((row + 1j * column - source) / rays).imag ** 2, 0))
        for row, column, r, mu in DISCS
    )


def test_operator_matches_analytic_chords():
    angles = np.arange(0, 360, 25.0)
    operator = FanBeam((WIDTH, WIDTH), angles, jnp.arange(WIDTH) - 26.0, jnp.float32(80))
    expected = project_discs(angles, 26).ravel()
    assert compute_mse(operator(draw_discs()), expected) < 0.02**2 * np.mean(expected**2)


def test_filtered_operator_satisfies_contract():
    angles, offsets = jnp.array([0.0, 50, 200]), jnp.arange(7.0) - 3
    jaxsure.testing.check_operator(
        FanBeam((6, 6), angles, offsets, jnp.float32(9), draw_normal((7,)))
    )


def test_full_turn_is_centred_and_back_projected_in_physical_units():
    sinogram = 0.5 * project_discs(np.arange(120) * 3, centre=29)
    assert get_corrections(sinogram, "ct", **GEOMETRY)["centre"] == pytest.approx(29, abs=0.1)
    is_covered = np.hypot(*(np.indices((WIDTH, WIDTH)) - 27.5)) < 24
    image = compute_baseline(sinogram, "ct", **GEOMETRY)
    assert compute_mse(image[is_covered], draw_discs()[is_covered]) < 0.05**2


def test_limited_angles_beat_back_projection(cli):
    angles = np.arange(16) * 9.0
    sinogram = add_white_noise(0.5 * project_discs(angles), 0, 0.05)
    np.save("y.npy", sinogram)
    np.savetxt("angles.txt", angles)
    flags = [f"--{name}={value}" for name, value in GEOMETRY.items()]
    arguments = "y.npy", "--sensor=ct", "--angles=angles.txt", "--output=x.npy", *flags
    assert cli("reconstruct", *arguments)[0] == 0
    baseline = compute_baseline(sinogram, "ct", angles=angles, **GEOMETRY)
    assert compute_mse(np.load("x.npy"), draw_discs()) < 0.15 * compute_mse(baseline, draw_discs())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source_distance": 40}, "needs all of"),
        (GEOMETRY | {"detector_distance": 30}, "at most detector_distance=30"),
        (GEOMETRY | {"detector_pitch": 10}, "half the detector's width"),
        (GEOMETRY | {"detector_pitch": -1}, "detector_pitch"),
    ],
)
def test_inconsistent_geometry_raises(options, message):
    with pytest.raises(JaxsureError, match=message):
        get_corrections(project_discs(np.arange(12) * 30), "ct", **options)


def test_truncated_scan_raises():
    with pytest.raises(JaxsureError, match="wider than the detector"):
        get_corrections(project_discs(np.arange(12) * 30)[:, 14:-14], "ct", **GEOMETRY)
