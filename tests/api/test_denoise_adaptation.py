"""Denoising with a model that was trained on, or adapted to, the noisy data."""

import numpy as np
import pytest

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure.data.samples import load_photograph
from tests.helpers import BRIEF, SIGMA, SMALL, add_white_noise, compute_mse, make_scene

CLEAN = make_scene(0, (128, 128))


def train_model(images, steps, **options):
    return jaxsure.train(images, steps=steps, progress=False, **options)


def test_adapting_the_bundled_model_lowers_mse_on_an_unfamiliar_texture():
    rows, columns = np.indices((128, 128))
    clean = 128 + 14 * (np.sin(2.1 * rows + 0.9 * columns) + np.sin(0.7 * rows - 2.3 * columns))
    image = add_white_noise(clean, 0)
    adapted = jaxsure.denoise(image, sigma=SIGMA, steps=60, recipe=BRIEF, progress=False)
    assert compute_mse(adapted, clean) < 0.8 * compute_mse(
        jaxsure.denoise(image, sigma=SIGMA), clean
    )


@pytest.mark.filterwarnings("ignore:What was removed has sharp spectral peaks")
def test_adapting_a_trained_model_lowers_mse(model):
    clean = 128 + 40 * np.sin(np.add.outer(np.arange(128) * 0.6, np.arange(128) * 1.1))
    image, recipe = add_white_noise(clean, 0), jaxsure.Recipe(batch_size=4, patch_size=32)
    adapted = jaxsure.denoise(image, model, SIGMA, steps=100, recipe=recipe, progress=False)
    assert compute_mse(adapted, clean) < 0.7 * compute_mse(
        jaxsure.denoise(image, model, SIGMA), clean
    )


@pytest.mark.slow
def test_mixture_with_a_hollow_network_lowers_mse_under_shot_noise(tmp_path):
    # Pixels that are two rows and a column apart are equal here, unlike in any photograph.
    rng = np.random.default_rng(0)
    clean = 150 + 10 * rng.standard_normal(600)[np.add.outer(np.arange(256), 2 * np.arange(170))]
    image, noise = 4.0 * rng.poisson(clean / 4), jaxsure.PoissonGaussian(4.0)
    bundled_mse, snapshots = compute_mse(jaxsure.denoise(image, noise=noise), clean), []
    mixture = train_model(image, 300, noise=noise, init="auto", callback=snapshots.append)
    jaxsure.save_model(mixture, tmp_path / "model")
    initial_mse, final_mse = (
        compute_mse(jaxsure.denoise(image, model, noise=noise), clean)
        for model in (snapshots[0].model, jaxsure.load_model(tmp_path / "model"))
    )
    assert initial_mse < 1.03 * bundled_mse
    assert final_mse < 0.9 * bundled_mse
    # The hollow network would not remove correlated noise, so its weight is zero for that.
    blurred = corrupt_image("blurred", clean)
    output = jaxsure.denoise(blurred, snapshots[-1].model)
    np.testing.assert_allclose(output, jaxsure.denoise(blurred), atol=0.01)


@pytest.mark.slow
def test_correlated_noise_adapts_the_bundled_model_only_with_explicit_init(tmp_path):
    clean = np.dstack([CLEAN, 0.9 * CLEAN, CLEAN + 20])
    image = corrupt_image("blurred", clean)
    bundled_output = jaxsure.denoise(image)
    np.testing.assert_array_equal(jaxsure.denoise(image, steps=12, progress=False), bundled_output)
    jaxsure.save_model(train_model(image, 12, init="bundled", recipe=BRIEF), tmp_path / "model")
    adapted = jaxsure.denoise(image, jaxsure.load_model(tmp_path / "model"))
    assert compute_mse(adapted, clean) < 1.1 * compute_mse(bundled_output, clean)


def test_options_override_the_selected_network_and_noise_model():
    image = corrupt_image("shot", CLEAN)
    model = train_model(image, 100, recipe=SMALL)
    assert (model.network, model.white) == (SMALL.network, False)
    assert compute_mse(jaxsure.denoise(image, model), CLEAN) < compute_mse(image, CLEAN) / 2
    assert train_model(image, 1, noise="gaussian", recipe=SMALL).white


def test_hollow_model_is_saved_with_its_noise_and_predicts_its_error(tmp_path):
    clean = make_scene(1, (128, 256))
    image = corrupt_image("shot", clean)
    model = train_model(image, 80, recipe=jaxsure.Recipe(batch_size=2, patch_size=32))
    assert isinstance(model.network, jaxsure.Hollow)
    jaxsure.save_model(model, tmp_path / "model")
    assessment = jaxsure.assess(image, jaxsure.load_model(tmp_path / "model"))
    np.testing.assert_allclose(assessment.output, jaxsure.denoise(image, model), atol=1e-3)
    assert assessment.in_sample
    low, high = assessment.interval
    assert low < compute_mse(assessment.output, clean) < high < compute_mse(image, clean) / 2


@pytest.mark.slow
def test_variance_map_keeps_the_error_low_in_quiet_pixels():
    variance = np.where(np.random.default_rng(0).random(CLEAN.shape) < 0.5, 1.0, 1600.0)
    image, noise = add_white_noise(CLEAN, 0, np.sqrt(variance)), jaxsure.VarianceMap(variance)
    trained = train_model(image, 150, noise=noise)
    for model in (trained, None):
        errors = (jaxsure.denoise(image, model, noise=noise) - CLEAN) ** 2
        assert errors[variance == 1].mean() < 0.3 * errors[variance > 1].mean() < 80
    with pytest.raises(jaxsure.JaxsureError, match="variance map"):
        jaxsure.denoise(image, trained)


@pytest.mark.slow
def test_network_reads_neighbouring_slices_only_if_they_share_a_scene():
    clean = np.stack([load_photograph("astronaut")[110:174, 210:274]] * 5) + 60
    volume = corrupt_image("shot", clean)
    models = train_model(volume, 150, axes="ZYX"), train_model(volume, 150)
    assert [model.network.slices for model in models] == [True, False]
    errors = [compute_mse(jaxsure.denoise(volume, model), clean) for model in models]
    assert errors[0] < 0.9 * errors[1]
    unrelated = corrupt_image("shot", np.stack([make_scene(seed) for seed in range(5)]))
    for stack in (unrelated, np.stack([volume[0]] * 5)):
        assert not train_model(stack, 1, axes="ZYX").network.slices


@pytest.mark.slow
def test_deep_image_prior_returns_its_weights_from_before_overfitting():
    recipe = jaxsure.Recipe(jaxsure.Hourglass(16, 2), batch_size=4, patch_size=32)
    image, snapshots = add_white_noise(CLEAN, 0), []
    best = train_model(
        image, 400, sigma=SIGMA, loss="dip", recipe=recipe, callback=snapshots.append
    )
    best_mse, final_mse = (
        compute_mse(jaxsure.denoise(image, model), CLEAN) for model in (best, snapshots[-1].model)
    )
    assert best_mse < min(0.7 * final_mse, SIGMA**2 / 2)
