"""Applying a trained model to images and stacks."""

import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure import JaxsureError
from jaxsure.inference.model import infer_variable_shapes
from tests.helpers import SIGMA, add_white_noise, make_scene

NOISY = add_white_noise(make_scene(100, (67, 43)), 100)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (16, 100), (1, 1e9)])
def test_output_is_equivariant_to_units_and_offset(model, scale, offset):
    output = jaxsure.denoise(NOISY.astype(float) * scale + offset, model, SIGMA * scale)
    np.testing.assert_allclose((output - offset) / scale, jaxsure.denoise(NOISY, model), atol=0.01)


def test_denoise_matches_calling_the_model(model):
    np.testing.assert_allclose(model(NOISY), jaxsure.denoise(NOISY, model, flips=1), atol=0.01)


def test_stack_is_denoised_frame_by_frame(model):
    stack = np.stack([NOISY, NOISY[::-1]], axis=-1)
    output = jaxsure.denoise(stack, model, axes="YXN")
    np.testing.assert_allclose(output[..., 0], jaxsure.denoise(NOISY, model), atol=1e-3)


def test_single_channel_model_denoises_each_channel_independently(model):
    image = np.stack([NOISY, NOISY[::-1]], axis=-1)
    expected = jaxsure.denoise(NOISY, model)
    np.testing.assert_allclose(jaxsure.denoise(image, model)[..., 0], expected, atol=1e-3)
    np.testing.assert_allclose(model(image)[..., 0], model(NOISY), atol=1e-3)


def test_channel_count_mismatch_is_rejected():
    network = jaxsure.UNet(4)
    model = jaxsure.Model.of(network, infer_variable_shapes(network, 3), channels=3)
    with pytest.raises(JaxsureError, match="3 channel"):
        jaxsure.denoise(NOISY, model)


def test_correlation_that_the_model_was_not_trained_for_is_rejected(model):
    noise = scipy.ndimage.uniform_filter(add_white_noise(np.zeros((128, 128)), 0, 75), 3)
    image = make_scene(0, (128, 128)) + noise
    with pytest.raises(JaxsureError, match="not trained for such correlation"):
        jaxsure.denoise(image, model)
    assert jaxsure.denoise(image, model, trust_sigma=True).shape == image.shape
