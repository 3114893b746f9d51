import jax
import numpy as np
import pytest
import pywt
import scipy.signal

from jaxsure import LinearFilter, WaveletThreshold
from tests.helpers import (
    SIGMA,
    add_white_noise,
    compute_dense_jacobian,
    compute_mse,
    draw_normal,
    make_scene,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_linear_filter_matches_scipy_convolution():
    kernel, y = draw_normal((3, 5)), draw_normal((9, 4), 1)
    expected = scipy.signal.convolve2d(y, kernel, "same")
    np.testing.assert_allclose(LinearFilter(kernel)(y), expected, atol=1e-5)


def test_wavelet_threshold_matches_pywavelets():
    y = draw_normal((32, 16))
    coarse, *levels = pywt.wavedec2(np.asarray(y), "db2", "periodization", level=2)
    shrunk = [tuple(pywt.threshold(band, 0.75) for band in level) for level in levels]
    expected = pywt.waverec2([coarse, *shrunk], "db2", "periodization")
    np.testing.assert_allclose(jax.jit(WaveletThreshold(1.5, 2))(y, 0.5), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(13, 7), (1, 9), (6, 5, 3)])
@pytest.mark.parametrize(
    "denoiser",
    [LinearFilter.gaussian(0.8), WaveletThreshold(1.0, 2), WaveletThreshold(levels=1)],
    ids=["linear", "fixed", "tuned"],
)
def test_analytic_divergence_equals_dense_trace(denoiser, shape):
    y = draw_normal(shape)
    trace = np.trace(compute_dense_jacobian(lambda x: denoiser(x, 0.8), y))
    assert jax.jit(denoiser.divergence)(y, 0.8) == pytest.approx(trace, rel=1e-5)


def test_sure_thresholds_beat_best_fixed_threshold():
    clean = make_scene(0, (128, 128))
    y = add_white_noise(clean, 0)
    apply = jax.jit(lambda denoiser: denoiser(y, SIGMA))
    best = min(compute_mse(apply(WaveletThreshold(t, 3)), clean) for t in np.arange(0.5, 4, 0.25))
    assert compute_mse(apply(WaveletThreshold(levels=3)), clean) < best
