import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure import Exact, Gaussian, Hutchinson, MonteCarlo, Probing
from tests.helpers import KEY, approx, compute_z_scores, draw_normal, map_over_keys


@pytest.mark.parametrize("estimator", [MonteCarlo(), Hutchinson(), Probing(5), Exact(3)], ids=repr)
@pytest.mark.parametrize("sigma", [0.7, np.linspace(0.2, 1.5, 12)], ids=["uniform", "map"])
def test_sure_mean_equals_true_error(estimator, sigma):
    clean, blur = draw_normal((12, 12)), jaxsure.LinearFilter.gaussian(0.7)

    def compute_sure_error(key):
        noise_key, key = jax.random.split(key)
        y = clean + sigma * jax.random.normal(noise_key, clean.shape)
        r = jaxsure.sure(
            key, lambda x: 2 * jnp.tanh(blur(x) / 2), y, Gaussian(sigma), estimator=estimator
        )
        errors = (r.output - clean) ** 2
        return r.value - errors.mean(), r.map - errors

    values, maps = map_over_keys(compute_sure_error, 2000)
    assert abs(compute_z_scores(values)) < 4
    assert np.abs(compute_z_scores(maps)).max() < 5


@pytest.mark.parametrize("sigma", [-1.0, float("nan"), float("inf")])
def test_invalid_sigma_is_rejected(sigma):
    with pytest.raises(jaxsure.JaxsureError, match="sigma"):
        jaxsure.sure(KEY, jnp.tanh, draw_normal((4, 4)), Gaussian(sigma))


def test_integer_sigma_does_not_overflow():
    risk = jaxsure.sure(KEY, lambda y: y, draw_normal((4, 4)), Gaussian(np.uint8(25)))
    assert risk.value == approx(625, rel=1e-4)


@pytest.mark.parametrize("sigma", [2, 0.5, np.float32(0.5), np.linspace(0.2, 1.0, 4)])
def test_number_or_array_is_taken_as_gaussian_sigma(sigma):
    y = draw_normal((4, 4))
    expected = jaxsure.sure(KEY, jnp.tanh, y, Gaussian(sigma)).value
    assert jaxsure.sure(KEY, jnp.tanh, y, sigma).value == expected
    traced = jax.jit(lambda sigma: jaxsure.sure(KEY, jnp.tanh, y, sigma).value)(sigma)
    assert traced == approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("noise", "target", "message"),
    [
        (-0.1, None, "sigma"),
        (None, None, "noise must be a Noise or a sigma"),
        ("gaussian", None, "noise must be a Noise or a sigma"),
        (1.0, np.zeros((4, 4, 1)), r"target has shape \(4, 4, 1\)"),
    ],
)
def test_invalid_noise_or_target_is_named_in_error(noise, target, message):
    with pytest.raises(jaxsure.JaxsureError, match=message):
        jaxsure.sure(KEY, jnp.tanh, draw_normal((4, 4)), noise, target=target)
