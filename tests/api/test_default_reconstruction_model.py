"""The model that `reconstruct` uses when none is given."""

import jaxsure
from tests.helpers import compute_mse, make_scene


def test_default_model_has_lower_mse_than_wavelet_thresholding():
    clean = make_scene(0, (128, 128))[:32, :32]
    measurements = jaxsure.measure(clean, rate=0.3, sigma=1.0)
    bundled_mse, wavelet_mse = (
        compute_mse(jaxsure.reconstruct(measurements, model, seconds=0).images[0], clean)
        for model in (None, jaxsure.WaveletThreshold(levels=2))
    )
    assert bundled_mse < 0.7 * wavelet_mse
