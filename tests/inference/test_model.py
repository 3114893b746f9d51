"""A model as a pure function of an image and its noise level."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure.data import bands
from tests.helpers import add_white_noise, compute_mse, make_random_model, make_scene

pytestmark = pytest.mark.usefixtures("quick_compilation")

CLEAN = make_scene(0, (32, 32))
apply_model = jax.jit(lambda model, y, sigma: model(y, sigma))


def test_complex_image_is_denoised_as_its_two_real_parts():
    model, clean = jaxsure.bundled_model(), CLEAN * np.exp(1j * np.linspace(0, 2, 32))
    y = (add_white_noise(clean.real, 0, 15) + 1j * add_white_noise(clean.imag, 1, 15)).astype(
        np.complex64
    )
    output = apply_model(model, y, 15.0)
    assert output.dtype == np.complex64
    assert compute_mse(np.abs(output - clean), 0) < 0.25 * compute_mse(np.abs(y - clean), 0)
    np.testing.assert_allclose(output.real, apply_model(model, y.real, 15.0), atol=0.01)
    np.testing.assert_allclose(output.imag, apply_model(model, y.imag, 15.0), atol=0.01)


@jax.jit
def differentiate_model(model, y, sigma):
    def sum_output(y, sigma):
        output = model(y, sigma)
        return output.sum(), output

    return jax.grad(sum_output, argnums=(0, 1), has_aux=True)(y, sigma)


@pytest.mark.parametrize("sigma", [0.0, 1e-30])
@pytest.mark.parametrize("scale", [1.0, 1e6])
def test_zero_sigma_is_the_identity_with_finite_gradients(sigma, scale):
    y = scale * add_white_noise(CLEAN, 0)
    (y_gradient, sigma_gradient), output = differentiate_model(jaxsure.bundled_model(), y, sigma)
    np.testing.assert_array_equal(output, y)
    np.testing.assert_array_equal(y_gradient, 1)
    assert sigma_gradient == 0


@pytest.mark.parametrize(("y", "sigma"), [(0 * CLEAN, 0.0), (CLEAN, 1e-7), (CLEAN, 1e-5)])
def test_constant_image_and_tiny_sigma_stay_finite(y, sigma):
    gradients, output = differentiate_model(jaxsure.bundled_model(), y, sigma)
    np.testing.assert_allclose(output, y, atol=1e-3)
    assert all(jnp.isfinite(gradient).all() for gradient in gradients)


def test_zero_sigma_in_one_channel_keeps_only_that_channel():
    model, y = make_random_model(jaxsure.DnCNN(2, 4)), np.dstack([CLEAN, CLEAN])
    output = model(y, np.array([0.0, 5.0]))
    np.testing.assert_array_equal(output[..., 0], CLEAN)
    np.testing.assert_allclose(output[..., 1], model(CLEAN, 5.0), atol=1e-3)


def test_bundled_model_requires_sigma_even_under_jit_or_reloaded(tmp_path):
    model = jaxsure.bundled_model()
    jaxsure.save_model(model, tmp_path / "copy")
    for call in (
        model,
        jaxsure.load_model(tmp_path / "copy"),
        lambda y: apply_model(model, y, None),
    ):
        with pytest.raises(jaxsure.JaxsureError, match="sigma is required"):
            call(CLEAN / 255)


def test_bundled_model_fitted_to_data_defaults_to_their_sigma():
    y = add_white_noise(make_scene(0), 0) / 255
    model = jaxsure.train(y, 0.1, init="bundled", seconds=0, progress=False)
    np.testing.assert_allclose(jax.jit(model.__call__)(y), apply_model(model, y, 0.1), atol=1e-4)


@pytest.mark.parametrize("sigma", [-1.0, np.nan, np.inf])
def test_invalid_sigma_is_rejected(sigma):
    with pytest.raises(jaxsure.JaxsureError, match="sigma must be finite and non-negative"):
        jaxsure.bundled_model()(CLEAN, sigma)


def test_tiled_call_matches_the_whole_image_in_value_and_gradient():
    model, y = (
        make_random_model(jaxsure.DnCNN(3, 4, "silu")),
        add_white_noise(make_scene(0, (37, 50)), 0),
    )

    @functools.partial(jax.jit, static_argnums=2)
    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def differentiate(y, sigma, tile_size):
        output = model(y, sigma, tile_size=tile_size)
        return jnp.mean(output**2), output

    tiled, whole = differentiate(y, 25.0, 16), differentiate(y, 25.0, None)
    chex.assert_trees_all_close(tiled, whole, rtol=1e-3, atol=1e-3)


def test_each_image_of_a_batch_has_its_mean_and_sigma():
    model, sigmas = make_random_model(jaxsure.DnCNN(2, 4)), np.array([5.0, 20.0])
    batch = np.stack([CLEAN, 3 * CLEAN + 100])[..., None]
    expected = [apply_model(model, *arguments) for arguments in zip(batch, sigmas, strict=True)]
    np.testing.assert_allclose(apply_model(model, batch, sigmas), expected, rtol=1e-4)


def test_true_spectrum_lowers_the_error_under_correlated_noise():
    noise = scipy.ndimage.uniform_filter(add_white_noise(0 * CLEAN, 0, 45), 3, mode="wrap")
    triangle = np.array([1, 2, 3, 2, 1]) / 3
    spectrum = bands.convert_to_spectrum(np.outer(triangle, triangle))
    apply = jax.jit(lambda model, spectrum: model(CLEAN + noise, 15.0, spectrum))
    true_mse, white_mse = (
        compute_mse(apply(jaxsure.bundled_model(), each), CLEAN)
        for each in (spectrum, np.ones((6, 6)))
    )
    assert true_mse < 0.7 * white_mse
