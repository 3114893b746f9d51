import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsure.divergence import Antithetic, Extrapolated, MonteCarlo
from tests.helpers import KEY, draw_normal, map_over_keys


@pytest.mark.parametrize(("kind", "degree"), [(MonteCarlo, 1), (Antithetic, 2), (Extrapolated, 4)])
def test_difference_is_exact_up_to_its_polynomial_degree(kind, degree):
    y = draw_normal((20,))

    def compute_error(power):
        diagonal = kind(epsilon=0.5)(KEY, lambda x: x**power, y, sigma=1.0).diagonal
        return np.abs(diagonal - power * y ** (power - 1)).max()

    assert compute_error(degree) < 1e-3
    assert compute_error(degree + 1) > 0.1


def test_antithetic_probes_halve_gradient_variance_at_kinks():
    def compute_gradient_variance(estimator):
        def differentiate(key):
            y = jax.random.normal(key, (256,))
            return jax.grad(
                lambda bias: estimator(KEY, lambda x: jnp.maximum(x + bias, 0), y, sigma=1.0).value
            )(0.0)

        return np.var(map_over_keys(differentiate, 2000))

    ratio = compute_gradient_variance(Antithetic()) / compute_gradient_variance(MonteCarlo())
    assert ratio == pytest.approx(0.5, abs=0.1)
