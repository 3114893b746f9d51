"""The noisier training pairs of the bundled denoiser."""

import numpy as np

from experiments.bundle.pairs import NoisierPatches
from tests.helpers import add_white_noise, compute_z_scores


def test_input_has_unit_noise_that_is_uncorrelated_with_the_target():
    images = [
        add_white_noise(np.zeros((200, 200, 1)), seed, sigma) for seed, sigma in enumerate((9, 14))
    ]
    batch = NoisierPatches(images, [9, 14], (20, 20), 8, 300, seed=0).sample_batch(0)
    assert abs(compute_z_scores(np.mean(batch.noisy**2, (1, 2, 3)), 1)) < 4
    assert abs(compute_z_scores(np.mean(batch.noisy * batch.target, (1, 2, 3)))) < 4
