"""Non-Cartesian MRI, against a direct Fourier sum."""

import functools
from pathlib import Path

import ismrmrd
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure import JaxsureError
from jaxsure.api.scan import Scan
from jaxsure.io.instruments import read_array
from jaxsure.jobs.instruments import read_instrument_file
from jaxsure.reconstruction.operators import stack_real_imaginary
from jaxsure.reconstruction.operators.non_cartesian import NonCartesianCoils
from tests.helpers import compute_mse, draw_normal
from tests.reconstruction.sensors.ismrmrd_files import create_space, save_ismrmrd
from tests.reconstruction.sensors.phantoms import MAPS, SUBJECT, compute_baseline

ANGLES = np.arange(24)[:, None] * np.pi / 24
SPOKES = np.arange(-32, 32, 0.5) * np.exp(1j * ANGLES)
TIMES = np.linspace(0, 1, 500)
ARMS = 32 * TIMES**1.5 * np.exp(2j * np.pi * (2.5 * TIMES + np.arange(8)[:, None] / 8))
TRAJECTORIES = {
    name: np.stack([k.real, k.imag], axis=-1)
    for name, k in {"radial": SPOKES, "spiral": ARMS}.items()
}


def sum_directly(images, trajectory):
    rows, columns = (
        np.exp(-2j * np.pi * trajectory[..., axis, None] * (np.arange(size) - size / 2) / size)
        for axis, size in enumerate(images.shape[1:])
    )
    samples = np.einsum("chw,...h,...w->c...", images, rows, columns, optimize=True)
    return samples / images[0].size ** 0.5


@functools.cache
def measure(name):
    samples = sum_directly(MAPS * SUBJECT, TRAJECTORIES[name])
    return samples + np.asarray(draw_normal(samples.shape) + 1j * draw_normal(samples.shape, 1))


def test_operator_matches_the_direct_sum_and_its_normal_is_exact():
    maps, x = (draw_normal(shape) + 1j * draw_normal(shape, 1) for shape in ((2, 9, 12), (9, 12)))
    trajectory, weights = 2 * draw_normal((30, 2), 2), 1 + jnp.abs(draw_normal((30,), 3))
    operator = NonCartesianCoils((9, 12), maps, trajectory, weights)
    mask = np.tile(np.float32(np.arange(30) % 4 > 0), 4)

    @jax.jit
    def evaluate():
        products = operator.normal(mask)(x), operator.adjoint(mask * operator(x))
        return operator(x), *products, jaxsure.adjoint_error(jax.random.key(0), operator)

    y, shortcut, product, adjoint_error = evaluate()
    expected = sum_directly(np.asarray(maps * x), np.asarray(trajectory)) * np.asarray(weights)
    np.testing.assert_allclose(y, stack_real_imaginary(expected.ravel()), atol=2e-3)
    np.testing.assert_allclose(shortcut, product, atol=5e-3)
    assert adjoint_error < 1e-5


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_estimated_maps_match_the_true_ones(name):
    problem, _ = Scan(measure(name), "mri", 0, trajectory=TRAJECTORIES[name])[0]
    similarity = np.abs(np.sum(np.conj(problem.operator.maps) * MAPS, axis=0))
    assert np.quantile(similarity[SUBJECT > 50], 0.02) > 0.99


def test_radial_scan_beats_gridding(cli):
    np.save("k.npy", measure("radial"))
    np.save("t.npy", TRAJECTORIES["radial"])
    assert (
        cli("reconstruct", "k.npy", "--sensor=mri", "--trajectory=t.npy", "--output=x.npy")[0] == 0
    )
    gridded = compute_baseline(measure("radial"), "mri", trajectory=TRAJECTORIES["radial"])
    assert compute_mse(np.load("x.npy"), SUBJECT) < min(
        0.1 * compute_mse(gridded, SUBJECT), 0.01 * SUBJECT.var()
    )


def test_ismrmrd_trajectory_is_converted_to_the_recon_field_of_view():
    kspace, trajectory = measure("radial").astype("c8"), TRAJECTORIES["radial"]
    lines = [
        ismrmrd.Acquisition.from_array(kspace[:, index], np.float32(spoke[:, ::-1] / 64))
        for index, spoke in enumerate(trajectory)
    ]
    save_ismrmrd("scan.h5", lines, create_space((128, 128)), create_space((64, 64)), "radial")
    slices, options = read_instrument_file(Path("scan.h5"), "mri")
    np.testing.assert_array_equal(slices[0], kspace)
    np.testing.assert_allclose(options["trajectory"][0], trajectory, atol=1e-4)
    assert Scan(slices, "mri", 0, **options)[0][0].operator.shape == (64, 64)


def test_bart_arrays_are_read_with_x_last():
    trajectory = TRAJECTORIES["radial"]
    Path("t.hdr").write_text("# Dimensions\n3 128 24 1 1\n")
    np.pad(trajectory[..., ::-1], [(0, 0), (0, 0), (0, 1)]).astype("c8").tofile("t.cfl")
    np.testing.assert_allclose(read_array(Path("t.cfl")), trajectory, atol=1e-5)
    Path("k.hdr").write_text("# Dimensions\n1 128 24 4 1\n")
    measure("radial").astype("c8").tofile("k.cfl")
    np.testing.assert_allclose(read_array(Path("k.cfl")), measure("radial"), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trajectory": TRAJECTORIES["spiral"]}, r"trajectory of shape \(24, 128, 2\)"),
        ({"trajectory": TRAJECTORIES["radial"] / 64}, "cycles per field of view"),
        ({"trajectory": TRAJECTORIES["radial"], "shape": (64, 48), "maps": MAPS}, "maps of shape"),
        ({"shape": (64, 64)}, "shape does not apply"),
    ],
)
def test_inconsistent_geometry_raises(options, message):
    with pytest.raises(JaxsureError, match=message):
        Scan(measure("radial"), "mri", 0, **options)[0]
