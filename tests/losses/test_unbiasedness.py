import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsure
from jaxsure import Example, Gaussian
from tests.helpers import KEY, compute_z_scores, draw_normal, map_over_keys

CORRELATION = np.outer([0.3, 1, 0.3], [0.4, 1, 0.4])


@pytest.mark.parametrize("noise", [Gaussian(0.7), jaxsure.Correlated(Gaussian(0.7), CORRELATION)])
def test_r2r_mean_equals_true_error_at_higher_sigma(noise):
    clean, loss, level = draw_normal((8, 8)), jaxsure.R2R(0.5), 1.25**0.5

    def fn(y):
        return jax.nn.relu(jaxsure.LinearFilter.gaussian(0.7)(y))

    def compute_loss_error(key):
        keys = jax.random.split(key, 3)
        value, _ = loss(keys[0], fn, Example(noise.sample(keys[1], clean), noise), None)
        noisier = clean + level * (noise.sample(keys[2], clean) - clean)
        return value.mean() - jnp.mean((level * fn(noisier / level) - clean) ** 2)

    assert abs(compute_z_scores(map_over_keys(compute_loss_error, 20000))) < 4


@settings(max_examples=5)
@given(st.floats(0.5, 2))
def test_unsure_optimum_is_independent_of_given_sigma(given_sigma):
    """With no divergence allowed, the best linear filter is least squares on the neighbours."""
    y = jnp.asarray(np.sin(np.arange(4000) / 9) + np.random.default_rng(0).normal(size=4000), "f4")
    neighbours = jnp.roll(y, 1) + jnp.roll(y, -1)
    weights, _ = _find_saddle_point(y, neighbours, given_sigma)
    np.testing.assert_allclose(weights, [0, y @ neighbours / (neighbours @ neighbours)], atol=0.01)


@jax.jit
def _find_saddle_point(y, neighbours, given_sigma):
    loss, example = jaxsure.UNSURE(0.3), Example(y, Gaussian(given_sigma), jaxsure.Hutchinson())

    def value(weights, state):
        values, state = loss(
            KEY, lambda y: weights[0] * y + weights[1] * neighbours, example, state
        )
        return values.mean(), state

    def step(_, carry):
        gradient, state = jax.grad(value, has_aux=True)(*carry)
        # The curvature reaches about 40 at given_sigma=2, so a step of over 0.05 diverges.
        return carry[0] - 0.03 * gradient, state

    return jax.lax.fori_loop(0, 5000, step, (jnp.array([1.0, 0.0]), loss.init()))
