"""Precisions other than float32."""

import jax
import pytest

import jaxsure
from jaxsure.networks import bind
from tests.helpers import compute_mse, draw_normal, make_random_model, make_scene

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_dvamp_reconstructs_in_double_precision():
    clean = make_scene(0)
    with jax.enable_x64():
        measurements = jaxsure.measure(clean[:32, :32], rate=0.5)
        result = jaxsure.reconstruct(measurements, jaxsure.WaveletThreshold(1.3, levels=2))
    assert compute_mse(result.images[0], clean[:32, :32]) < clean.var() / 4


def test_bfloat16_network_does_not_round_its_input():
    model, y = make_random_model(jaxsure.UNet(4, levels=1)), 300 + draw_normal((16, 16, 1))
    reduced, full = (
        jax.jit(bind(model.network, model.variables, dtype))(y) for dtype in ("bfloat16", "float32")
    )
    assert 0 < compute_mse(reduced, full) < 0.01 * compute_mse(full, y)
