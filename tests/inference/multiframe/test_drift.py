"""Estimating whole-pixel drift."""

import numpy as np
import pytest

from jaxsure.inference.multiframe.drift import estimate_drift
from tests.helpers import SIGMA, add_white_noise
from tests.inference.multiframe.movies import STATIC_MOVIE, make_block, make_drifting_movie


def estimate_shifts(clean, sigma=SIGMA):
    return estimate_drift(
        make_block(add_white_noise(clean, 0, sigma), sigma**2), np.random.default_rng(0)
    )


@pytest.mark.parametrize("seed", range(1, 4))
def test_shifts_are_recovered_up_to_a_constant(seed):
    shifts = np.random.default_rng(seed).integers(-4, 5, (16, 2))
    assert not np.ptp(estimate_shifts(make_drifting_movie(shifts)) - shifts, axis=0).any()


@pytest.mark.parametrize("sigma", [SIGMA, 0])
def test_static_and_constant_movies_have_no_drift(sigma):
    assert not estimate_shifts(STATIC_MOVIE, sigma).any()
    assert not estimate_shifts(0 * STATIC_MOVIE, sigma).any()
