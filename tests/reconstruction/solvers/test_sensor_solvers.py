"""D-VDAMP and measurement splitting on sensor data."""

import numpy as np
import pytest
import skimage.data
import skimage.restoration
import skimage.transform

import jaxsure
from jaxsure import JaxsureError
from tests.helpers import SMALL, add_white_noise, compute_mse
from tests.reconstruction.sensors.phantoms import CLEAN, COLUMNS, KSPACE, MAPS, ROWS, compute_kspace


def test_dvdamp_predicts_its_mse_and_rejects_line_sampling():
    subject = skimage.data.coins()[:128, :128] * np.exp(1j * np.arange(128) / 30)
    radii = np.hypot(*(np.indices(subject.shape) - 64))
    points = np.random.default_rng(1).random(radii.shape) < 0.12 + 8 / (radii + 1)
    kspace = compute_kspace(subject[None])
    options = {"sensor": "mri", "solver": "dvdamp", "maps": np.ones((128, 128)), "phase": True}
    result = jaxsure.reconstruct(kspace * points, **options)
    error = np.mean(np.abs(result.images - subject) ** 2)
    assert error < 0.2 * np.mean(np.abs(kspace * ~points) ** 2)
    assert result.predicted_mse[0] == pytest.approx(error, rel=0.2)
    with pytest.raises(JaxsureError, match="lie on lines"):
        jaxsure.reconstruct(KSPACE, sensor="mri", solver="dvdamp", maps=MAPS)


def test_splitting_loss_lowers_inpainting_mse_on_a_texture():
    clean = CLEAN + 25 * np.sign(np.sin(2.1 * ROWS + 1.3 * COLUMNS))
    is_missing = np.random.default_rng(0).random(clean.shape) < 0.5
    masked = np.where(is_missing, np.nan, add_white_noise(clean, 0, 5))
    after = jaxsure.reconstruct(masked, sensor="mask", steps=24, progress=False)
    before = jaxsure.reconstruct(masked, sensor="mask")
    assert compute_mse(after.images, clean) < 0.97 * compute_mse(before.images, clean)
    assert after.in_sample


def test_equivariant_loss_improves_an_undertrained_denoiser(model):
    clean = CLEAN[:32, :32]
    is_missing = np.random.default_rng(0).random(clean.shape) < 0.5
    masked = np.where(is_missing, np.nan, add_white_noise(clean, 0, 5))
    options = {"sensor": "mask", "progress": False}
    after = jaxsure.reconstruct(masked, model, steps=24, loss="equivariant", **options)
    before = jaxsure.reconstruct(masked, model, **options)
    assert compute_mse(after.images, clean) < 0.99 * compute_mse(before.images, clean)


def test_random_weights_learn_to_inpaint_from_the_measurements():
    is_missing = np.random.default_rng(0).random(CLEAN.shape) < 0.5
    masked = np.where(is_missing, np.nan, add_white_noise(CLEAN, 0, 10))
    result = jaxsure.reconstruct(
        masked, sensor="mask", init="random", recipe=SMALL, steps=200, progress=False
    )
    wavelet = jaxsure.reconstruct(masked, jaxsure.WaveletThreshold(1.0, levels=3), sensor="mask")
    assert compute_mse(result.images, CLEAN) < 0.9 * compute_mse(
        result.diagnose(0).baseline[..., 0], CLEAN
    )
    assert compute_mse(result.images, CLEAN) < compute_mse(wavelet.images, CLEAN)
