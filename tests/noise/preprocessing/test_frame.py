"""The preprocessing of a frame: fill values, outliers and the cache."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.noise.preprocessing.frame import PreprocessingCache, preprocess_frame
from jaxsure.noise.preprocessing.outliers import repair_outliers
from tests.helpers import (
    add_white_noise,
    make_scene,
)

CLEAN = make_scene(0, (256, 256))[..., None]


@given(st.sampled_from(["normal", "poisson", "exponential", "clipped"]), st.integers(0, 99))
def test_noise_without_impulses_is_not_repaired(kind, seed):
    rng = np.random.default_rng(seed)
    y = {
        "normal": lambda: add_white_noise(CLEAN, seed),
        "poisson": lambda: rng.poisson(CLEAN / 10 ** rng.uniform(0.5, 4)),
        "exponential": lambda: np.minimum(rng.exponential(CLEAN), 700),
        "clipped": lambda: add_white_noise(CLEAN, seed, 50).clip(0, 255),
    }[kind]()
    repaired, actual = repair_outliers(y, "auto")
    assert (repaired is y, actual.impulses) == (True, 0)


@pytest.mark.parametrize("photons", [2, 3, 4, 5, 6, 8, 12])
def test_zero_counts_are_not_impulses(photons):
    counts = np.random.default_rng(0).poisson(photons * (CLEAN - 60) / 70)
    assert repair_outliers(counts, "auto")[1].impulses == 0


def test_preprocessing_masks_fill_values_and_replaces_spikes_in_a_copy():
    frame = add_white_noise(CLEAN[:64, :64], 0, 5)
    frame[10, 10], frame[20:24, 20:24] = 900, 0
    original = frame.copy()
    result = preprocess_frame(frame, fill_value=0, outlier_mode="remove")
    np.testing.assert_array_equal(frame, original)
    np.testing.assert_array_equal(result.find_unmeasured(np.s_[:, :]), original == 0)
    assert result.outlier_counts == (0, 1, 1)
    assert abs(result.pixels[10, 10, 0] - CLEAN[10, 10, 0]) < 15


def test_cache_counts_each_frame_once_and_analyses_an_unchanged_frame_once(monkeypatch):
    frames = add_white_noise(np.stack([CLEAN[:64, :64]] * 2), 0, 5)
    frames[1, 10, 10] = 900
    spy = mock.Mock(wraps=preprocess_frame)
    monkeypatch.setattr("jaxsure.noise.preprocessing.frame.preprocess_frame", spy)
    cache = PreprocessingCache(None, "remove")
    for index in (0, 1, 0, 1):
        assert cache.get_pixels(index, frames[index]).max() < 300
    assert spy.call_count == 2
    assert cache.outlier_counts == (0, 1, 1)
