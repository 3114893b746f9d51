"""Noise estimates for many small images, from running the estimator on a few."""

import functools

import numpy as np
import pytest

from jaxsure.noise.estimation.batch import estimate_batch
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.estimation.resolution import estimate_noise
from jaxsure.training.reservoir import Reservoir
from jaxsure.training.training_set import TrainingSet
from tests.helpers import add_white_noise, make_noisy_stacks, make_scene

estimate_default_noise = functools.partial(estimate_noise, NoiseOptions())


def make_noisy_images(sigmas):
    return [
        add_white_noise(make_scene(seed), seed, sigma)[..., None]
        for seed, sigma in enumerate(sigmas)
    ]


def test_estimator_calls_do_not_grow_with_the_image_count():
    calls = []

    def count_calls(frames):
        calls.append(frames)
        return estimate_default_noise(frames)

    fits = estimate_batch(make_noisy_images([20] * 300), count_calls)
    assert len(calls) < 40
    np.testing.assert_allclose([fit.sigma for fit in fits], 20, rtol=0.1)


def test_each_image_of_a_mixed_set_gets_its_level():
    sigmas = np.random.default_rng(0).permutation([10] * 90 + [30] * 60 + [17, 80, 0, 0])
    fits = estimate_batch(make_noisy_images(sigmas), estimate_default_noise)
    np.testing.assert_allclose([fit.sigma for fit in fits], sigmas, rtol=0.12)


@pytest.mark.parametrize(("outlier_sigma", "sigma"), [(0, None), (60, 20.0)])
def test_training_set_excludes_clean_or_sigma_mismatched_file(outlier_sigma, sigma):
    reservoir = Reservoir.from_stacks(
        make_noisy_stacks(make_noisy_images([20] * 70 + [outlier_sigma] + [20] * 30), sigma)
    )
    data = TrainingSet.from_reservoir(reservoir, NoiseOptions(sigma))
    assert set(range(101)) - {crop.stack_index for crop in data.crops} == {70}
