import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxsure
from jaxsure import ClosedForm, Correlated, Gaussian, Hollow, JaxsureError, PoissonGaussian
from jaxsure.networks import bind
from tests.helpers import (
    KEY,
    compute_dense_jacobian,
    compute_z_scores,
    draw_normal,
    make_random_model,
    make_scene,
    map_over_keys,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

BOX = np.outer([1, 2, 3, 2, 1], [1, 2, 3, 2, 1]) / 9
SCAN = np.array([[0.3, 1, 0.3]])


def build_covariance(variance, correlation):
    """Returns the dense covariance matrix, built entry by entry."""
    positions, radii = np.argwhere(np.ones(variance.shape)), np.array(correlation.shape) // 2
    matrix = np.zeros((variance.size,) * 2)
    for i, first in enumerate(positions):
        for j, second in enumerate(positions):
            if np.all(np.abs(second - first) <= radii):
                mean = (variance[*first] + variance[*second]) / 2
                matrix[i, j] = correlation[*(second - first + radii)] * mean
    return matrix


@pytest.mark.parametrize("channels", [1, 2])
def test_closed_form_equals_dense_jacobian_diagonal(channels):
    model, y = make_random_model(Hollow(4)), draw_normal((7, 6, channels))
    actual = jax.jit(lambda y: ClosedForm()(KEY, model, y))(y)
    np.testing.assert_allclose(
        actual.diagonal.ravel(), np.diag(compute_dense_jacobian(model, y)), atol=1e-5
    )
    assert 0 < actual.diagonal.min() < actual.diagonal.max() < 1


@pytest.mark.parametrize(("hole", "correlation"), [((0, 1), SCAN), ((2, 2), BOX), ((2, 2), SCAN)])
def test_estimators_equal_dense_trace_under_correlation(hole, correlation):
    model, y = make_random_model(Hollow(4, hole=hole)), draw_normal((8, 7))
    variance = np.linspace(0.5, 2, y.size).reshape(y.shape)
    expected = np.trace(build_covariance(variance, correlation) @ compute_dense_jacobian(model, y))
    for estimator in (ClosedForm(), jaxsure.Exact()):
        options = {"weights": variance, "correlation": correlation}
        actual = jax.jit(lambda y, e=estimator, o=options: e(KEY, model, y, **o).value)(y)
        assert actual == pytest.approx(expected, rel=1e-4)


def test_closed_form_rejects_small_or_missing_hole():
    with pytest.raises(JaxsureError, match="does not span"):
        jax.jit(ClosedForm())(
            KEY, make_random_model(Hollow(4)), draw_normal((4, 4)), correlation=SCAN
        )
    with pytest.raises(JaxsureError, match="hollow network"):
        ClosedForm()(KEY, jnp.tanh, draw_normal((4, 4)))


def test_declared_radius_equals_receptive_radius():
    model = make_random_model(Hollow(4))
    rows, columns = np.nonzero(np.abs(compute_dense_jacobian(model, draw_normal((40, 1)))) > 1e-7)
    assert np.abs(rows - columns).max() == model.radius


def compute_bias_z_score(network, sample_noisy, noise):
    """Returns the mean of SURE minus the true error over noise draws, in standard errors."""
    variables, clean = make_random_model(network).variables, make_scene(0, (8, 8))[..., None] / 150

    def compute_sure_error(key):
        y = sample_noisy(key, clean)
        fn = bind(network, variables, variance=noise.variance(y) + 0 * y)
        risk = jaxsure.sure(key, fn, y, noise, estimator=ClosedForm())
        return risk.value - jnp.mean((risk.output - clean) ** 2)

    return compute_z_scores(map_over_keys(compute_sure_error, 2000))


def test_sure_is_unbiased_for_single_photons_over_pedestal():
    def sample_noisy(key, clean):
        photons = jax.random.poisson(key, (clean - 0.2) / 0.8)
        return 0.8 * photons + 0.2

    assert abs(compute_bias_z_score(Hollow(4), sample_noisy, PoissonGaussian(0.8, -0.16))) < 4
    assert abs(compute_bias_z_score(Hollow(4), sample_noisy, PoissonGaussian(0.8, 0.0))) > 8


def test_sure_is_unbiased_for_skewed_correlated_noise():
    root = scipy.linalg.cholesky(build_covariance(np.ones((8, 8)), SCAN), lower=True)

    def sample_noisy(key, clean):
        return clean + (root @ (jax.random.exponential(key, (64,)) - 1)).reshape(clean.shape)

    network = Hollow(4, hole=(0, 1))
    assert abs(compute_bias_z_score(network, sample_noisy, Correlated(Gaussian(1.0), SCAN))) < 4
    assert abs(compute_bias_z_score(network, sample_noisy, Gaussian(1.0))) > 6
