"""Ripple removal distinguishes a scanner's ripple from fringes that are signal."""

import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure.inference.multiframe.ripple import find_sinusoids, select_ripples
from tests.helpers import add_white_noise, compute_mse, make_scene
from tests.inference.multiframe.movies import make_ripple

ROWS, COLUMNS = np.indices((64, 64))
SCENES = {
    "flat": np.full((64, 64), 110.0),
    "vignetted": 110 * np.exp(-((ROWS - 32) ** 2 + (COLUMNS - 32) ** 2) / 64**2),
    "discs": make_scene(0),
}
RANDOM_PHASES = np.random.default_rng(0).uniform(0, 2 * np.pi, 12)
# Each pattern has a phase per frame, and either one orientation or one per frame.
STEPPED_PATTERNS = {
    "three steps": (2 * np.pi / 3 * np.arange(3), 0.3),
    "four steps": (np.pi / 2 * np.arange(4), 0.0),
    "repeated miscalibrated steps": (-1.1 * 2 * np.pi / 5 * (np.arange(15) % 5), 2.0),
    "structured illumination": (2 * np.pi / 3 * np.arange(9), np.repeat([0.2, 1.25, 2.3], 3)),
}


def make_waves(phases, angles):
    phases, angles = (np.reshape(x, (-1, 1, 1)) for x in (phases, angles))
    return np.cos(0.8 * (np.sin(angles) * ROWS + np.cos(angles) * COLUMNS) + phases)


def count_ripples(frames):
    """Returns the number of sinusoids selected for removal. At least one must be detected."""
    frames = frames[..., None].astype("f4")
    sinusoids = find_sinusoids(frames)
    assert sinusoids
    scenes = frames - sum(sinusoid.render((64, 64)) for sinusoid in sinusoids)
    return len(select_ripples(sinusoids, scenes, np.zeros((len(frames), 2)), zero_level=0))


@pytest.mark.parametrize("pattern", ["four steps", "structured illumination"])
def test_fringes_are_denoised_and_not_removed(pattern):
    clean = 110 + 80 * make_waves(*STEPPED_PATTERNS[pattern])
    movie = np.random.default_rng(0).poisson(clean).astype("f4")
    output = jaxsure.denoise(movie, axes="TYX")
    np.testing.assert_allclose(output, jaxsure.denoise(movie, axes="TYX", outliers="keep"))
    filtered = (scipy.ndimage.gaussian_filter(movie, (0, x, x)) for x in np.arange(0.3, 1.5, 0.1))
    assert compute_mse(output, clean) < min(compute_mse(each, clean) for each in filtered)


@pytest.mark.parametrize("scene_name", SCENES)
@pytest.mark.parametrize("pattern", STEPPED_PATTERNS)
def test_phase_stepped_fringes_are_preserved_even_if_additive(pattern, scene_name):
    clean = SCENES[scene_name] + 50 * make_waves(*STEPPED_PATTERNS[pattern])
    assert count_ripples(np.random.default_rng(0).normal(clean, 10)) == 0


@pytest.mark.parametrize("scene_name", SCENES)
@pytest.mark.parametrize("pedestal", [0, 1000])
def test_fringes_that_modulate_the_scene_are_preserved_at_random_phases(scene_name, pedestal):
    clean = SCENES[scene_name] * (1 + 0.4 * make_waves(RANDOM_PHASES, 0.7))
    assert count_ripples(pedestal + np.random.default_rng(0).poisson(clean)) == 0


@pytest.mark.parametrize("scene_name", ["vignetted", "discs"])
@pytest.mark.parametrize("phases", [RANDOM_PHASES, 2.6 * np.arange(12)], ids=["random", "mains"])
def test_additive_unsynchronised_ripple_is_removed(scene_name, phases):
    clean = SCENES[scene_name] + 20 * make_waves(phases, 0.7)
    assert count_ripples(np.random.default_rng(0).normal(clean, 10)) == 1


def test_pattern_on_part_of_the_frame_is_not_a_sinusoid():
    is_specimen = np.hypot(ROWS[:48, :48] - 14, COLUMNS[:48, :48] - 14) < 12
    pattern = is_specimen * make_ripple(np.random.default_rng(0).uniform(0, 7, 16))
    assert not find_sinusoids(add_white_noise(pattern, 0, 5)[..., None])


def test_slowly_moving_grating_has_a_steady_phase():
    (grating,) = find_sinusoids(add_white_noise(make_ripple(np.arange(16) / 2), 0)[..., None])
    assert grating.has_steady_phase(np.zeros((16, 2)))
