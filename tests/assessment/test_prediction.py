"""The error that `assess` predicts, compared with the true error."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from experiments.corruptions import compress_jpeg
from jaxsure.data.samples import load_photograph
from jaxsure.report.plots import compute_local_rmse
from tests.helpers import SIGMA, add_white_noise, compute_mse, make_scene


def covers_true_mse(assessment, clean):
    low, high = assessment.interval
    return low < compute_mse(assessment.output, clean) < high


def test_predicted_mse_is_unbiased_on_unseen_images(model):
    clean = np.stack([make_scene(seed, (256, 256)) for seed in range(100, 108)])
    assessment = jaxsure.assess(add_white_noise(clean, 100), model)
    errors = (assessment.output - clean) ** 2
    standard_error = np.std(assessment.map - errors) / np.sqrt(clean.size)
    assert not assessment.in_sample
    assert abs(assessment.mse - errors.mean()) < 4 * standard_error


def test_smoothed_error_map_correlates_with_the_true_error(model):
    clean = np.full((256, 256), 128, np.float32)
    clean[:, 128:] += 20 * np.sin(2.0 * np.arange(128))
    image = add_white_noise(clean, 0)
    predicted = compute_local_rmse(jaxsure.assess(image, model).map[..., None])
    true = np.sqrt(scipy.ndimage.gaussian_filter((jaxsure.denoise(image, model) - clean) ** 2, 12))
    assert np.corrcoef(predicted.ravel(), true.ravel())[0, 1] > 0.8


def test_training_image_is_recognised(model, training_images):
    assert jaxsure.assess(training_images[3], model).in_sample


def test_prediction_is_withheld_for_noise_that_the_model_does_not_support(model):
    clean = make_scene(0, (128, 128)) - 60
    image = 10.0 * np.random.default_rng(0).poisson(clean / 10)
    assessment = jaxsure.assess(image, model)
    assert compute_mse(assessment.output, clean) < compute_mse(image, clean) / 4
    assert np.isnan(assessment.mse)
    assert "grows with brightness" in assessment.reason


def test_estimated_sigma_widens_the_interval(model):
    clean = make_scene(7, (256, 256))
    image = add_white_noise(clean, 7, sigma=40)
    given, estimated = jaxsure.assess(image, model, 40), jaxsure.assess(image, model)
    assert np.ptp(estimated.interval) > 1.5 * np.ptp(given.interval)
    assert covers_true_mse(given, clean)
    assert covers_true_mse(estimated, clean)


def test_interval_has_its_nominal_coverage(model):
    def is_covered(seed):
        clean = make_scene(seed)
        assessment = jaxsure.assess(add_white_noise(clean, seed), model, SIGMA, trust_sigma=True)
        return covers_true_mse(assessment, clean)

    assert 0.9 <= np.mean([is_covered(seed) for seed in range(100, 300)]) < 0.995


@pytest.mark.parametrize(
    ("kind", "options", "min_interval_count"),
    [
        ("sigma 24", {}, 4),
        ("sigma 26", {}, 4),
        ("shot", {}, 3),
        # Clipping and compression make the estimated noise too uncertain. A given level is too high
        # for the darkest of the clipped images, whose SURE is negative.
        ("uint8", {}, 0),
        ("uint8", {"sigma": SIGMA, "trust_sigma": True}, 3),
        ("jpeg", {}, 0),
    ],
)
def test_interval_on_photographs_is_informative_or_has_a_reason(kind, options, min_interval_count):
    rng, interval_count = np.random.default_rng(0), 0
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        clean = load_photograph(name)[:192, :192]
        image = add_white_noise(clean, len(name), {"sigma 24": 24, "sigma 26": 26}.get(kind, SIGMA))
        if kind == "uint8":
            image = np.rint(image).clip(0, 255)
        elif kind == "jpeg":
            image = compress_jpeg(image, 85)
        elif kind == "shot":
            image = 4.0 * rng.poisson(clean / 4)
        assessment = jaxsure.assess(image, **options)
        assert compute_mse(assessment.output, clean) < compute_mse(image, clean) / 4
        assert np.isnan(assessment.mse) == bool(assessment.reason)
        if not assessment.reason:
            interval_count += 1
            assert covers_true_mse(assessment, clean)
            assert assessment.interval[1] < compute_mse(image, clean) / 2
    assert interval_count >= min_interval_count


def test_in_sample_prediction_uses_held_out_pixels():
    """This network memorises each noisy value, and has zero divergence."""

    def look_up_value(table, image):
        """The table is so fine that a held-out value rarely shares an entry with a trained one."""
        return table[(2.5e5 * image).astype(int) % len(table)]

    network = jaxsure.Function(look_up_value, lambda key: jnp.ones(2**21, "f4"))
    recipe = jaxsure.Recipe(network, None, "adam", 0.3, batch_size=1, patch_size=128)
    # On other pixels it returns the mean plus sigma, whose error is twice the variance.
    image = add_white_noise(np.random.default_rng(0).choice([-SIGMA, SIGMA], (128, 128)), 0)
    snapshots = []
    options = {"loss": "dip", "recipe": recipe, "callback": snapshots.append, "progress": False}
    jaxsure.train(image, SIGMA, steps=100, trust_sigma=True, **options)
    assessment = jaxsure.assess(
        image, snapshots[-1].model, SIGMA, trust_sigma=True, estimator=jaxsure.Hutchinson()
    )
    assert assessment.in_sample
    assert np.nanmean(assessment.map) < 0
    assert assessment.mse == pytest.approx(2 * SIGMA**2, rel=0.3)
    assert assessment.interval[0] < 2 * SIGMA**2 < assessment.interval[1]


def test_each_channel_has_a_prediction_only_if_sure_holds_for_its_noise():
    clean = np.stack([make_scene(seed, (128, 128)) for seed in range(4)])
    clean[3] = 0
    stains = add_white_noise(clean, 0, np.reshape([10, 40, 0, 0], (4, 1, 1)))
    stains[2] += scipy.ndimage.uniform_filter(add_white_noise(0 * clean[2], 1, 60), 3)
    assessment = jaxsure.assess(stains, axes="CYX")
    assert "correlated" in assessment.reason
    quiet, loud, correlated, constant = assessment.channels
    for index, channel in enumerate((quiet, loud)):
        assert (
            channel.interval[0]
            < compute_mse(assessment.output[index], clean[index])
            < channel.interval[1]
        )
        assert channel.removed_rms**2 == pytest.approx(
            compute_mse(assessment.output[index], stains[index])
        )
    assert [quiet.noise.sigma, loud.noise.sigma] == pytest.approx([10, 40], rel=0.1)
    assert quiet.interval[1] < loud.interval[1] / 4
    assert (correlated.reason, constant.reason) == (assessment.reason, "no noise was found")
    assert json.loads(json.dumps(assessment.to_json(), allow_nan=False))["channels"][0]["noise"]
