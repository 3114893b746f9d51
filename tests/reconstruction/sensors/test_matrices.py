"""Solver selection and reconstruction for a user's matrix."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal
import skimage.data
import skimage.restoration
import skimage.transform

import jaxsure
from jaxsure import JaxsureError, Measurements
from jaxsure.reconstruction.sensors.matrices import is_incoherent
from tests.helpers import add_white_noise, compute_mse, draw_normal
from tests.reconstruction.sensors.phantoms import (
    CLEAN,
)

SMALL = CLEAN[:32, :32]
BLUR = scipy.ndimage.gaussian_filter(np.eye(1024).reshape(-1, 32, 32), 0.5, axes=(1, 2))
WALSH = sorted(scipy.linalg.hadamard(32), key=lambda row: np.count_nonzero(np.diff(row)))[:16]
MATRICES = {
    "blur": BLUR.reshape(1024, -1),
    "coarse patterns": np.kron(WALSH, WALSH) > 0,
    "pixels": np.eye(1024)[::3],
    "masks": np.random.default_rng(0).random((300, 1024)) < 0.5,
    "gaussian": np.asarray(draw_normal((300, 1024))),
}


@pytest.mark.parametrize("name", MATRICES)
def test_only_random_matrices_are_incoherent(name):
    operator = jaxsure.Dense((32, 32), jnp.asarray(MATRICES[name], float))
    assert is_incoherent(operator) == (name in ("masks", "gaussian"))


@pytest.mark.parametrize(("name", "sigma"), [("coarse patterns", 1), ("blur", 10)])
def test_structured_matrix_beats_least_squares_and_predicts_no_mse(name, sigma):
    matrix = MATRICES[name] * 1.0
    y = add_white_noise(matrix @ SMALL.ravel(), 0, sigma)
    result = jaxsure.reconstruct(Measurements.from_matrix(y, matrix))
    baseline = y if name == "blur" else np.linalg.lstsq(matrix, y)[0]
    assert compute_mse(result.images.ravel(), SMALL.ravel()) < 0.7 * compute_mse(
        baseline, SMALL.ravel()
    )
    assert np.isnan(result.predicted_mse).all()


@pytest.mark.parametrize("seed", [2, 7])
def test_few_held_out_measurements_do_not_select_the_weakest_strength(seed):
    y = add_white_noise(MATRICES["blur"] @ SMALL.ravel(), seed, 10)
    result = jaxsure.reconstruct(Measurements.from_matrix(y, MATRICES["blur"]))
    assert compute_mse(result.images.ravel(), SMALL.ravel()) < 0.7 * compute_mse(y, SMALL.ravel())


@pytest.mark.parametrize("name", ["gaussian", "masks"])
def test_matrix_with_reversed_rows_raises(name):
    matrix, wavelet = MATRICES[name] * 1.0, jaxsure.WaveletThreshold(1.3, levels=3)
    y = matrix @ SMALL.ravel()
    assert jaxsure.reconstruct(Measurements.from_matrix(y, matrix), wavelet).solver != "admm"
    with pytest.raises(JaxsureError, match="does not explain"):
        jaxsure.reconstruct(Measurements.from_matrix(y, matrix[::-1]), wavelet)


def test_complete_hadamard_matrix_passes_the_consistency_check():
    matrix = scipy.linalg.hadamard(1024) / 32
    measured = dataclasses.replace(
        Measurements.from_matrix(add_white_noise(matrix @ SMALL.ravel(), 0, 4), matrix), sigma=4
    )
    result = jaxsure.reconstruct(measured, jaxsure.WaveletThreshold(1.3, levels=3))
    assert compute_mse(result.images[0], SMALL) < 4**2


@pytest.mark.parametrize("sigma", [0, 1])
def test_zero_frame_in_a_batch_is_reconstructed(sigma):
    frames = np.stack([SMALL, 0 * SMALL, SMALL.T])
    images = jaxsure.reconstruct(jaxsure.measure(frames, rate=0.4, sigma=sigma), seconds=0).images
    assert max(map(compute_mse, images, frames, strict=True)) < SMALL.var() / 10


def test_noise_is_estimated_for_orthogonal_rows():
    clean = skimage.data.camera()[64:160, 192:288].astype(float)
    with_sigma = jaxsure.measure(clean, rate=0.5, sigma=25)
    errors = [
        compute_mse(jaxsure.reconstruct(measured, seconds=0).images[0], clean)
        for measured in (dataclasses.replace(with_sigma, sigma=None), with_sigma)
    ]
    assert errors[0] < 1.12 * errors[1]


def test_block_size_need_not_divide_the_image():
    clean = CLEAN[:27, :30]
    jaxsure.save_measurements(jaxsure.measure(clean, "blockwise", rate=0.5, block=8), "y.npz")
    wavelet = jaxsure.WaveletThreshold(1.3, levels=2)
    (image,) = jaxsure.reconstruct(jaxsure.load_measurements("y.npz"), wavelet).images
    assert compute_mse(image, clean) < clean.var() / 3


def test_measured_jpegs_are_reconstructed_as_jpegs(cli):
    Path("in").mkdir()
    PIL.Image.fromarray(SMALL.astype("u1")).save("in/a.jpg")
    assert cli("measure", "in", "--output=y.npz", "--rate=0.4")[0] == 0
    assert cli("reconstruct", "y.npz", "--output=out", "--seconds=0")[0] == 0
    assert compute_mse(PIL.Image.open("out/a.jpg"), SMALL) < SMALL.var() / 10
