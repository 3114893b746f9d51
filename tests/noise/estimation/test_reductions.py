"""The estimator's reductions, against NumPy's."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.noise.estimation.reductions import average_pixels, compute_quantiles


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.floats(0, 1))
def test_quantiles_equal_numpy_quantiles(shape, rank):
    samples = np.random.default_rng(0).normal(size=shape)
    for ranks in (rank, np.array([0, rank, 1])):
        expected = np.quantile(samples, ranks, axis=0)
        np.testing.assert_allclose(compute_quantiles(samples, ranks), expected, atol=1e-12)


def test_pixel_average_equals_numpy_mean_in_value_and_dtype():
    planes = np.random.default_rng(0).random((2, 3, 4, 5), np.float32)
    for array in (planes, planes > 0.5):
        np.testing.assert_allclose(average_pixels(array), array.mean((2, 3)), 1e-6, strict=True)
