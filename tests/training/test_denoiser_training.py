import dataclasses

import chex
import numpy as np
import pytest

import jaxsure
from jaxsure import DnCNN, JaxsureError
from tests.helpers import SIGMA, SMALL, add_white_noise, compute_mse, make_scene

CLEAN = make_scene(100, (96, 96))
NOISY = add_white_noise(CLEAN, 100)


def train(images, network=None, sigma=SIGMA, steps=200, clean=None, **settings):
    recipe = dataclasses.replace(SMALL, network=network or SMALL.network, **settings)
    return jaxsure.train(images, sigma, steps=steps, recipe=recipe, clean=clean, progress=False)


def compute_error_ratio(model):
    return compute_mse(NOISY, CLEAN) / compute_mse(jaxsure.denoise(NOISY, model, flips=1), CLEAN)


def test_sure_trains_to_within_two_decibels_of_supervised(model, training_images):
    clean = [make_scene(seed) for seed in range(len(training_images))]
    supervised = train(training_images, steps=400, clean=clean)
    assert compute_error_ratio(model) > max(7, 10**-0.2 * compute_error_ratio(supervised))


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        (DnCNN(3, 8), {}),
        (DnCNN(3, 8, batch_norm=True), {"optimizer": "adam", "learning_rate": 0.01}),
        (DnCNN(3, 8, "silu"), {"estimator": jaxsure.Exact(3), "patch_size": 12, "batch_size": 2}),
        (DnCNN(3, 8, "silu"), {"precision": "bfloat16"}),
    ],
    ids=["relu", "batch_norm", "exact", "bfloat16"],
)
@pytest.mark.slow
def test_non_default_recipe_reduces_error(training_images, network, settings):
    assert compute_error_ratio(train(training_images, network, **settings)) > 3


def test_training_is_reproducible_and_does_not_modify_input(training_images):
    before = training_images.copy()
    first, second = (train(training_images, steps=5) for _ in range(2))
    chex.assert_trees_all_equal(first.variables, second.variables)
    np.testing.assert_array_equal(training_images, before)


@pytest.mark.slow
def test_training_tolerates_clipping_and_constant_borders():
    def photograph(seed):
        clean = np.pad(np.maximum(2 * make_scene(seed) - 220, 0), 8, constant_values=128)
        image = np.clip(np.rint(add_white_noise(clean, seed)), 0, 255).astype(np.uint8)
        image[:8] = 128
        return clean, image

    model = train([photograph(seed)[1] for seed in range(24)], steps=400)
    clean, image = photograph(100)
    assert compute_mse(jaxsure.denoise(image, model), clean) < compute_mse(image, clean) / 2


def test_negative_risk_stops_training(training_images):
    with pytest.raises(JaxsureError, match="cannot be negative"):
        train(training_images, sigma=1.3 * SIGMA)


@pytest.mark.parametrize(
    ("images", "settings", "message"),
    [
        (NOISY, {"sigma": -1}, "sigma must be"),
        (NOISY, {"sigma": 60}, r"measures 2\d"),
        (NOISY / 255, {}, r"measures 0\.[01]"),
        (NOISY, {"steps": 0}, "steps"),
        (NOISY, {"learning_rate": 1e30}, "loss became"),
        ([], {}, "no images"),
        (NOISY[:8, :8], {}, "too few"),
        (NOISY[:8, :8], {"sigma": None}, "too few"),
        (np.ones((32, 32)), {}, "constant"),
        (NOISY * np.nan, {}, "no noise to learn from"),
        (NOISY * 1j, {}, "complex"),
        ([NOISY, np.stack([NOISY] * 3, -1)], {}, "channels"),
    ],
)
def test_invalid_input_is_named_in_error(images, settings, message):
    with pytest.raises(JaxsureError, match=message):
        train(images, **settings)
