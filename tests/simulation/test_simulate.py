"""The noise simulator."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsure
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation import SIMULATORS, simulate
from tests.helpers import compute_z_scores, make_scene

CLEAN = make_scene(0, (256, 256))[..., None]
COLOUR = CLEAN * [1, 0.9, 0.7]


@pytest.mark.parametrize("kind", SIMULATORS)
@given(seed=st.integers(0, 2**31), channels=st.sampled_from([1, 3]))
def test_simulation_is_seeded_finite_and_matches_its_properties(kind, seed, channels):
    picture = COLOUR[:64, :64, :channels] / 255
    first, second = (simulate(picture, kind, seed) for _ in range(2))
    np.testing.assert_array_equal(first.noisy, second.noisy)
    noise = first.noise[..., 0]
    assert np.isfinite(noise).all()
    assert noise.any() == (NoiseProperty.NOISY in first.properties)
    if NoiseProperty.WHITE in first.properties:
        assert abs(compute_z_scores((noise[:, 1:] * noise[:, :-1]).ravel())) < 6


@pytest.mark.parametrize("kind", sorted(SIMULATORS.keys() - {"none"}))
def test_simulated_noise_has_zero_mean(kind):
    noises = [simulate(COLOUR[:48, :48] / 255, kind, seed).noise for seed in range(60)]
    assert abs(np.mean([noise.mean() / noise.std() for noise in noises])) < 0.03


@pytest.mark.parametrize("kind", sorted(SIMULATORS.keys() - {"none"}))
def test_denoising_removes_most_simulated_noise(kind):
    captures = [simulate(CLEAN[:128, :128] / 255, kind, seed) for seed in range(5)]
    residual_ratios = [
        np.mean((jaxsure.denoise(c.noisy) - c.truth) ** 2) / np.mean(c.noise**2) for c in captures
    ]
    assert max(residual_ratios) <= 1
    assert np.median(residual_ratios) < 0.4


def test_tone_curve_darkens_the_mean_of_phone_captures():
    captures = [jaxsure.simulate(np.full((64, 64, 3), 0.35), "phone", seed) for seed in range(20)]
    offsets = np.array([np.mean(c.noisy - (c.truth - c.bias)) for c in captures])
    biases = np.array([np.mean(c.bias) for c in captures])
    assert offsets.mean() < -1 / 255
    assert offsets.mean() == pytest.approx(biases.mean(), rel=0.25)
