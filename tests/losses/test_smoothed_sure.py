import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure import SURE, DnCNN, Example, Gaussian, Recipe
from jaxsure.losses import SmoothedSURE
from jaxsure.training.denoiser import select_white_noise_loss
from tests.helpers import (
    KEY,
    SIGMA,
    SMALL,
    add_white_noise,
    compute_mse,
    compute_z_scores,
    draw_normal,
    make_scene,
    map_over_keys,
)

CLEAN = draw_normal((8, 8))
TOTAL_SIGMA = 1.25**0.5


def denoise_with_kinks(y):
    return jax.nn.relu(jaxsure.LinearFilter.gaussian(0.7)(y))


def test_value_equals_r2r_for_same_noise():
    example = Example(draw_normal((8, 8), 1), Gaussian(0.7))
    actual, expected = (
        loss(KEY, denoise_with_kinks, example, None)[0]
        for loss in (SmoothedSURE(), jaxsure.R2R(0.5))
    )
    # Their constant terms differ: R2R's contains the added noise, and this loss's its mean.
    added_noise = example.noise.sample(KEY, example.noisy) - example.noisy
    np.testing.assert_allclose(actual, expected - 4 * (added_noise**2 - 0.49), atol=1e-4)


@pytest.mark.parametrize("original_sigma", [None, 0.6], ids=["plain", "added_noise"])
def test_mean_equals_true_error_at_higher_sigma(original_sigma):
    def compute_loss_error(key):
        loss_key, noise_key = jax.random.split(key)
        first, second, third = jax.random.normal(noise_key, (3, *CLEAN.shape))
        example = Example(CLEAN + first, Gaussian(1.0))
        if original_sigma:
            original = CLEAN + original_sigma * first
            example = Example(original + 0.8 * second, Gaussian(original_sigma), original=original)
        value, _ = SmoothedSURE()(loss_key, denoise_with_kinks, example, None)
        output = TOTAL_SIGMA * denoise_with_kinks(CLEAN / TOTAL_SIGMA + third)
        return value.mean() - jnp.mean((output - CLEAN) ** 2)

    assert abs(compute_z_scores(map_over_keys(compute_loss_error, 10000))) < 4


def test_outlier_grows_only_logarithmically():
    example = Example(jnp.zeros((4, 4)).at[0, 0].set(1e4), Gaussian(1.0))
    assert SmoothedSURE()(KEY, jnp.zeros_like, example, None)[0].max() < 1e4


@pytest.mark.parametrize(
    ("recipe", "loss", "expected"),
    [
        (Recipe(DnCNN()), SURE(), SmoothedSURE()),
        (Recipe(DnCNN(), jaxsure.MonteCarlo()), SURE(), SURE()),
        (Recipe(DnCNN(activation="silu")), SURE(), SURE()),
        (Recipe(DnCNN()), jaxsure.UNSURE(), jaxsure.UNSURE()),
    ],
)
def test_it_replaces_only_the_default_finite_difference(recipe, loss, expected):
    assert select_white_noise_loss(recipe, loss) == expected


@pytest.mark.parametrize(("task", "expected"), [("shot_noise", SURE()), ("ldamp", SmoothedSURE())])
def test_default_applies_to_solver_noise_and_not_to_shot_noise(task, expected, monkeypatch):
    def raise_loss(objective, *unused):
        raise LookupError(objective.loss)

    monkeypatch.setattr("jaxsure.training.denoiser.get_trainer", raise_loss)
    options = {"steps": 20, "recipe": Recipe(DnCNN(2, 2)), "progress": False}
    with pytest.raises(LookupError) as raised:
        if task == "ldamp":
            jaxsure.train_ldamp(
                jaxsure.measure([make_scene(0), make_scene(1)], rate=0.5), **options
            )
        else:
            counts = np.random.default_rng(0).poisson(make_scene(0))
            jaxsure.train(counts, noise=jaxsure.PoissonGaussian(1.0), **options)
    assert raised.value.args == (expected,)


def test_default_trains_relu_network_better_than_finite_difference(training_images):
    def compute_test_error(estimator):
        recipe = dataclasses.replace(SMALL, network=DnCNN(3, 8), estimator=estimator)
        model = jaxsure.train(training_images, SIGMA, steps=150, recipe=recipe, progress=False)
        return compute_mse(model(add_white_noise(make_scene(100), 100)), make_scene(100))

    assert compute_test_error(None) < compute_test_error(jaxsure.MonteCarlo())
