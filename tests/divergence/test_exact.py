import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure import Exact, JaxsureError
from tests.helpers import KEY, approx, compute_dense_jacobian, draw_normal, make_random_model

pytestmark = pytest.mark.usefixtures("quick_compilation")

KERNEL = draw_normal((5, 5), 3) / 5


def local(y, gain=1.0):
    """Non-linear and asymmetric, of radius 2, and mixing channels."""
    return jnp.tanh(gain * jaxsure.LinearFilter(KERNEL)(y + 0.5 * y[..., ::-1]) + y)


@pytest.mark.parametrize("shape", [(23, 19), (9, 21, 3)])
@pytest.mark.parametrize(
    "network",
    [
        jaxsure.DnCNN(3, 4),
        jaxsure.DnCNN(4, 4, "silu", batch_norm=True),
        jaxsure.UNet(4, levels=1),
        jaxsure.UNet(4),
    ],
    ids=["relu", "batch_norm", "one_level", "unet"],
)
def test_exact_equals_dense_trace_of_network(network, shape):
    # Long enough that colours repeat, whatever the radius.
    y = draw_normal((shape[0], max(shape[1], network.radius + 6) | 1, *shape[2:]))
    model = make_random_model(network, 3 if y.ndim == 3 else 1)
    diagonal = np.diag(compute_dense_jacobian(model, y))
    d = jax.jit(Exact(model.radius))(KEY, model, y)
    assert d.value == approx(diagonal.sum(), rel=1e-5)
    np.testing.assert_allclose(d.diagonal.ravel(), diagonal, atol=1e-5 * np.abs(diagonal).max())
    assert d.stderr == 0


def test_exact_without_radius_handles_non_local_function():
    def fn(y):
        return jax.nn.softmax(y.ravel()).reshape(y.shape) * y.sum()

    y = draw_normal((9, 11))
    assert Exact()(KEY, fn, y).value == approx(np.trace(compute_dense_jacobian(fn, y)), rel=1e-5)


def test_exact_gradient_equals_dense_trace_gradient():
    y = draw_normal((8, 7, 2))

    def trace(gain):
        return jnp.trace(jax.jacfwd(local)(y, gain).reshape(y.size, y.size))

    actual = jax.jit(jax.grad(lambda gain: Exact(2)(KEY, lambda x: local(x, gain), y).value))(1.0)
    assert actual == approx(jax.jit(jax.grad(trace))(1.0), rel=1e-4)


def test_too_small_radius_raises_or_returns_nan():
    model, y = make_random_model(jaxsure.DnCNN(4, 4)), draw_normal((20, 20))
    with pytest.raises(JaxsureError, match="receptive radius 4"):
        jax.jit(Exact(3))(KEY, model, y)
    with pytest.raises(JaxsureError, match="too small"):
        Exact(2)(KEY, jax.jit(lambda x: model(x)), y)
    assert np.isnan(jax.jit(lambda y: Exact(2)(KEY, lambda x: model(x), y).value)(y))
