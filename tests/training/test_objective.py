import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxsure import MSE, SURE, DnCNN, Exact, Hutchinson, UNet
from jaxsure.inference.capabilities import select_estimator
from jaxsure.training.objective import Objective
from jaxsure.training.patches import Batch
from tests.helpers import (
    KEY,
    approx,
    compute_z_scores,
    draw_normal,
    make_random_model,
    make_scene,
    map_over_keys,
)


def compute_gradient_z_score(network, estimator):
    """Returns the z-score of SURE's gradient minus the true error's, in the worst direction."""
    clean = make_scene(0, (16, 16))[None, ..., None] / 25 - 5
    variables = make_random_model(network).variables

    def gradient(objective, key, batch):
        def loss(params):
            return objective({**variables, "params": params}, key, batch)[0]

        return ravel_pytree(jax.grad(loss)(variables["params"]))[0]

    def difference(key):
        noise_key, key = jax.random.split(key)
        y = clean + jax.random.normal(noise_key, clean.shape)
        batch = Batch(y, jnp.ones_like(y), clean)
        by_sure, by_mse = Objective(network, SURE(), estimator), Objective(network, MSE())
        return gradient(by_sure, key, batch._replace(target=None)) - gradient(by_mse, key, batch)

    # One half finds the direction and the other measures along it.
    first_half, second_half = np.split(np.asarray(map_over_keys(difference, 1000)), 2)
    return compute_z_scores(second_half @ (first_half.mean(0) / (first_half.var(0) + 1e-12)))


@pytest.mark.parametrize(
    "network",
    [UNet(4), DnCNN(3, 4), DnCNN(3, 4, "silu"), DnCNN(3, 4, batch_norm=True)],
    ids=["unet", "relu", "silu", "batch_norm"],
)
def test_default_estimator_gradient_is_unbiased(network):
    assert abs(compute_gradient_z_score(network, select_estimator(network))) < 4


def test_jvp_gradient_is_biased_for_relu_network():
    assert compute_gradient_z_score(DnCNN(3, 4), Hutchinson()) > 20


def test_batch_normalisation_does_not_couple_divergence():
    network = DnCNN(3, 4, "silu", batch_norm=True)
    variables, ys = make_random_model(network).variables, draw_normal((2, 4, 4, 1))
    loss, statistics = jax.jit(Objective(network, SURE(), Exact(3)))(
        variables, KEY, Batch(ys, jnp.ones_like(ys))
    )

    def apply_with_fixed_statistics(ys):
        return network.apply({**variables, "batch_stats": statistics["batch_stats"]}, ys)

    in_training, _ = network.apply(variables, ys, mutable=["batch_stats"])
    np.testing.assert_allclose(apply_with_fixed_statistics(ys), in_training, atol=1e-4)
    trace = jnp.trace(jax.jacfwd(apply_with_fixed_statistics)(ys).reshape(32, 32))
    assert loss == approx(
        jnp.mean((apply_with_fixed_statistics(ys) - ys) ** 2) - 1 + 2 * trace / 32, rel=1e-4
    )
