"""The gain of a trained model over another, compared with the true difference in error."""

import dataclasses
import json

import numpy as np
import pytest

import jaxsure
from jaxsure.assessment.comparison import measure_gain
from jaxsure.data.stacks import compute_digest
from jaxsure.inference.factory import create_denoiser
from tests.helpers import SIGMA, add_white_noise, compute_mse, make_noisy_stacks, make_scene

CLEAN = make_scene(0, (256, 256))
IMAGE = add_white_noise(CLEAN, 0)


def mark_as_trained_on(model, image):
    digests = np.array([compute_digest(image[..., None])])
    return dataclasses.replace(model, seen=digests, holdout_side=8)


def compare_models(model, general_model, image=IMAGE):
    (stack,) = make_noisy_stacks(image, SIGMA, trust_sigma=True)
    return measure_gain(create_denoiser(mark_as_trained_on(model, image), stack), general_model)


def compute_true_mse(model, image=IMAGE, clean=CLEAN):
    return compute_mse(jaxsure.denoise(image, model, SIGMA, trust_sigma=True), clean)


@pytest.fixture(scope="module")
def weak_model(model):
    """Applies half of the small model's update, so that some noise remains."""
    network = jaxsure.Function(
        lambda _, y: (y + model(y, 1.0)) / 2, lambda key: np.zeros(1, "f4"), model.radius
    )
    return jaxsure.Model.of(network, {"params": {"weights": np.zeros(1, "f4")}}, sigma=SIGMA)


def test_gain_is_significant_with_the_right_sign_and_covers_the_truth(model, weak_model):
    strong_mse, weak_mse = compute_true_mse(model), compute_true_mse(weak_model)
    gain, loss = compare_models(model, weak_model), compare_models(weak_model, model)
    assert (gain.is_better, gain.is_worse, loss.is_better, loss.is_worse) == (1, 0, 0, 1)
    assert gain.interval[0] < weak_mse - strong_mse < gain.interval[1]
    assert (
        loss.interval_decibels[0] < 10 * np.log10(strong_mse / weak_mse) < loss.interval_decibels[1]
    )
    json.dumps(gain.to_json(), allow_nan=False)


def test_interval_has_its_nominal_coverage(model, weak_model):
    def is_covered(seed):
        clean = make_scene(seed, (128, 128))
        image = add_white_noise(clean, seed)
        low, high = compare_models(model, weak_model, image).interval
        true = compute_true_mse(weak_model, image, clean) - compute_true_mse(model, image, clean)
        return low < true < high

    # Fewer than 34 of 40 has a probability of 0.3% at a coverage of 95%.
    assert sum(map(is_covered, range(40))) >= 34


def test_model_has_no_gain_over_itself(model):
    gain = compare_models(model, model)
    assert gain.mse_reduction == pytest.approx(0, abs=1e-6)
    assert not (gain.is_better or gain.is_worse)


def test_gain_is_withheld_for_an_unseen_image_and_where_sure_is_invalid(model):
    assert measure_gain(create_denoiser(model, *make_noisy_stacks(IMAGE)), model) is None
    counts = 10.0 * np.random.default_rng(0).poisson(CLEAN / 10 - 6)
    denoiser = create_denoiser(mark_as_trained_on(model, counts), *make_noisy_stacks(counts))
    assert measure_gain(denoiser, model) is None


def test_assess_compares_a_trained_model_with_the_bundled_one(model):
    trained = mark_as_trained_on(model, IMAGE)
    gain = jaxsure.assess(IMAGE, trained, SIGMA, diagnostics=True).gain_over_bundled
    true = compute_true_mse(jaxsure.bundled_model()) - compute_true_mse(model)
    assert gain.interval[0] < true < gain.interval[1]
    assert jaxsure.assess(IMAGE, trained, SIGMA).gain_over_bundled is None
