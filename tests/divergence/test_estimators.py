import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure import Exact, Hutchinson, HutchPlusPlus, JaxsureError, MonteCarlo, Probing
from tests.helpers import (
    KEY,
    approx,
    compute_dense_jacobian,
    compute_z_scores,
    draw_normal,
    make_random_model,
    map_over_keys,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

RANDOMISED_ESTIMATORS = [
    MonteCarlo(4),
    Hutchinson(3),
    Hutchinson(4, "gaussian"),
    Probing(1),
    Probing(7),
    Probing(5, "gaussian"),
    HutchPlusPlus(12),
]

ALL_ESTIMATORS = [MonteCarlo(2), Hutchinson(2), Probing(3), HutchPlusPlus(5), Exact(2), Exact()]
KERNEL = draw_normal((5, 5), 3) / 5


def local(y, gain=1.0):
    """Non-linear and asymmetric, of radius 2, and mixing channels."""
    return jnp.tanh(gain * jaxsure.LinearFilter(KERNEL)(y + 0.5 * y[..., ::-1]) + y)


@pytest.mark.parametrize("estimator", RANDOMISED_ESTIMATORS, ids=repr)
def test_estimate_is_unbiased_and_calibrated_against_dense_jacobian(estimator):
    y, weights = draw_normal((13, 11, 2)), 1 + draw_normal((13, 11, 1), 1) ** 2
    diagonal = weights * np.diag(compute_dense_jacobian(local, y)).reshape(y.shape)
    d = map_over_keys(lambda key: estimator(key, local, y, weights=weights), 1000)
    assert abs(compute_z_scores(d.value, diagonal.sum())) < 4
    assert np.abs(compute_z_scores(d.diagonal, diagonal)).max() < 5
    np.testing.assert_allclose(d.diagonal.sum((1, 2, 3)), d.value, rtol=1e-4)
    np.testing.assert_allclose(d.output[0], local(y), atol=1e-5)
    assert np.mean(d.stderr**2) == approx(np.var(d.value), rel=0.2)
    assert 0.90 <= np.mean(np.abs(d.value - diagonal.sum()) <= d.margin) <= 0.99


def test_probing_is_calibrated_for_dense_symmetric_jacobian():
    matrix = draw_normal((200, 200))
    matrix += matrix.T
    d = map_over_keys(lambda key: Probing(4)(key, lambda y: matrix @ y, jnp.ones(200)), 1000)
    assert 0.92 <= np.mean(np.abs(d.value - jnp.trace(matrix)) <= d.margin) <= 0.98


def test_single_independent_probe_has_nan_standard_error():
    assert np.isnan(Hutchinson()(KEY, jnp.tanh, draw_normal((4, 4))).stderr)


@pytest.mark.parametrize("estimator", ALL_ESTIMATORS, ids=repr)
def test_estimator_composes_with_jit_vmap_and_grad(estimator):
    def value(gain, y):
        return estimator(KEY, lambda x: local(x, gain), y, sigma=1.0).value

    ys = draw_normal((2, 6, 5, 1))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(value), (None, 0)))(1.0, ys)
    single = jax.jit(value)
    assert values[1] == approx(single(1.0, ys[1]), rel=1e-4)
    if not isinstance(estimator, HutchPlusPlus):  # Its gradient holds the sketch still.
        difference = (single(1.01, ys[1]) - single(0.99, ys[1])) / 0.02
        assert gradients[1] == approx(difference, rel=0.02, abs=0.01)


@pytest.mark.parametrize("kind", [MonteCarlo, Hutchinson, Probing])
def test_memory_is_independent_of_probe_count(kind):
    def get_temporary_bytes(probes):
        def value(gain, y):
            return kind(probes)(KEY, lambda x: jnp.tanh(gain * x + jnp.roll(x, 1)), y).value

        compiled = jax.jit(jax.grad(value)).lower(1.0, draw_normal((64, 64))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert get_temporary_bytes(400) < 1.2 * get_temporary_bytes(40)


def test_probing_has_less_variance_than_hutchinson_on_local_function():
    blur, y = jaxsure.LinearFilter.gaussian(1.0), draw_normal((32, 32))
    probing, hutchinson = (
        np.var(map_over_keys(lambda key, e=estimator: e(key, blur, y).value, 100))
        for estimator in (Probing(13), Hutchinson(13))
    )
    assert probing < hutchinson / 100


def test_hutchpp_is_exact_at_low_rank():
    factor = draw_normal((50, 3))
    d = HutchPlusPlus(12)(KEY, lambda y: factor @ (factor.T @ y), jnp.ones(50))
    assert d.value == approx(jnp.sum(factor**2), rel=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_finite_difference_step_scales_with_data(scale):
    y = draw_normal((16, 16))
    for sigma in (None, 0.5 * scale):
        d = MonteCarlo()(KEY, lambda x: scale * jnp.tanh(x / scale), scale * y, sigma=sigma)
        assert d.value == approx(jnp.sum(1 - jnp.tanh(y) ** 2), rel=0.01)


def test_finite_difference_runs_at_highest_precision():
    model = make_random_model(jaxsure.DnCNN(2, 2))
    program = jax.jit(MonteCarlo()).lower(KEY, model, draw_normal((8, 8))).as_text()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert len(convolutions) == 4
    assert all("HIGHEST" in line for line in convolutions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Hutchinson(0), "probes"),
        (lambda: Probing(0), "probes"),
        (lambda: MonteCarlo(0), "probes"),
        (lambda: HutchPlusPlus(2), "at least 3"),
        (lambda: MonteCarlo(epsilon=0), "epsilon"),
        (lambda: MonteCarlo(epsilon=float("nan")), "epsilon"),
        (lambda: Hutchinson(distribution="uniform"), "distribution"),
        (lambda: Exact(-1), "radius"),
        (lambda: Exact()(KEY, jnp.sin, jnp.ones(3), weights=jnp.ones(2)), "weights"),
    ],
)
def test_invalid_setting_is_named_in_error(call, message):
    with pytest.raises(JaxsureError, match=message):
        call()


@pytest.mark.parametrize("estimator", ALL_ESTIMATORS, ids=repr)
def test_invalid_dtype_or_output_shape_is_named_in_error(estimator):
    with pytest.raises(JaxsureError, match="floats, not uint8"):
        estimator(KEY, lambda y: y, np.ones((4, 4), np.uint8))
    with pytest.raises(JaxsureError, match=r"shape \(4, 4\), not shape \(4, 1\)"):
        estimator(KEY, lambda y: y[:, :1], jnp.ones((4, 4)))
