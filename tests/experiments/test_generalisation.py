"""Blind denoising of scenes and noise from generators that the training does not use."""

import numpy as np
import pytest

import jaxsure
from experiments.generalisation.draws import (
    compute_exposed_fraction,
    generate_draw,
    score_output,
)

SEED, DRAW_COUNT, SIZE = 0, 40, 128


@pytest.fixture(scope="module")
def scores():
    draws = {index: generate_draw(SEED, index, SIZE) for index in range(DRAW_COUNT)}
    return {
        f"{index}: {draw.scene}, {draw.noise}": score_output(draw, jaxsure.denoise(draw.noisy))
        for index, draw in draws.items()
    }


def test_output_is_never_worse_than_the_input_and_usually_beats_the_best_gaussian_filter(scores):
    degraded = {name: score.gain_db for name, score in scores.items() if not score.gain_db >= -0.2}
    behind_filter = {name: score.lead_db for name, score in scores.items() if not score.lead_db > 0}
    message = f"gains below -0.2 dB: {degraded}; behind the filter: {behind_filter}"
    assert not degraded, message
    # On a Gaussian random field the best filter is nearly optimal: the oracle Wiener filter leads
    # it by 0.08 dB on average. Those draws must only come close, and are not in the 95%.
    fractal = [name for name in scores if "fractal_surface" in name]
    assert len(behind_filter.keys() - fractal) <= 0.05 * (DRAW_COUNT - len(fractal)), message
    assert all(scores[name].lead_db > -1 for name in fractal), message


def test_draw_depends_only_on_its_seed_and_index():
    first, repeated, other = (generate_draw(seed, 3, 32).noisy for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert not np.allclose(first, other)


def test_noise_under_a_stronger_scene_of_the_same_spectrum_is_not_identifiable():
    scene, noise = np.random.default_rng(0).standard_normal((2, 64, 64))
    assert compute_exposed_fraction(3 * scene, noise) < 0.01
    assert compute_exposed_fraction(100 + 0.3 * scene, noise) > 0.99


def test_score_is_relative_to_the_input_and_to_the_best_filter():
    draw = generate_draw(SEED, 10, 64)
    unchanged = score_output(draw, draw.noisy)
    halved = score_output(draw, (draw.noisy + draw.clean) / 2)
    assert unchanged.gain_db == 0
    assert unchanged.lead_db < -1
    assert halved.gain_db == pytest.approx(6.02, abs=0.01)
    assert halved.lead_db - unchanged.lead_db == pytest.approx(6.02, abs=0.01)
