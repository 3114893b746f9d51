import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from examples.own_network import shrinkage
from jaxsure import Hutchinson, JaxsureError, MonteCarlo, Recipe
from jaxsure.inference.model import initialize_variables
from jaxsure.testing import check_network, check_smoothness
from jaxsure.training.smoothness import has_kinks, require_trainable
from tests.helpers import SIGMA, add_white_noise, draw_normal, make_scene

pytestmark = pytest.mark.usefixtures("quick_compilation")

PARAMS = {"first": draw_normal((1, 8)), "bias": jnp.zeros(8), "last": jnp.zeros((8, 1))}


class UndeclaredReLU(nn.Module):
    @nn.compact
    def __call__(self, y):
        return y + nn.Dense(1, kernel_init=nn.initializers.zeros)(nn.relu(nn.Conv(4, (3, 3))(y)))


class FalselySmooth(UndeclaredReLU):
    smooth = True


def make_perceptron(activation):
    return lambda params, y: y + activation(y @ params["first"] + params["bias"]) @ params["last"]


@pytest.mark.parametrize(
    "fn",
    [
        *map(make_perceptron, (jnp.tanh, jax.nn.softplus, jax.nn.elu, lambda x: x)),
        lambda params, y: make_perceptron(jnp.tanh)(params, jnp.clip(y, -1, 1)),
        lambda params, y: y,
    ],
    ids=["tanh", "softplus", "elu", "linear", "clipped_input", "identity"],
)
def test_function_with_correct_jvp_gradient_passes(fn):
    check_smoothness(fn, PARAMS, draw_normal((24, 24, 1)))


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.leaky_relu, jnp.abs, jax.nn.hard_tanh])
def test_kinks_are_detected_behind_last_layer_of_zeros(activation):
    with pytest.raises(AssertionError, match="not smooth"):
        check_smoothness(make_perceptron(activation), PARAMS, draw_normal((24, 24, 1)))


def test_learnt_threshold_has_kinks():
    assert has_kinks(shrinkage, initialize_variables(shrinkage, 1, 0), 1)


def test_contract_rejects_false_declaration():
    with pytest.raises(AssertionError, match="not smooth"):
        check_network(FalselySmooth())


@pytest.mark.parametrize(
    "recipe", [Recipe(UndeclaredReLU(), Hutchinson()), Recipe(FalselySmooth())]
)
def test_train_rejects_jvp_on_custom_network_with_kinks(recipe):
    with pytest.raises(JaxsureError, match=r"Hutchinson cannot train \w+, which is not smooth"):
        jaxsure.train(
            add_white_noise(make_scene(0), 0), SIGMA, steps=1, recipe=recipe, progress=False
        )


@pytest.mark.parametrize("end_to_end", [False, True])
def test_train_ldamp_rejects_jvp_on_custom_network_with_kinks(end_to_end):
    measurements = jaxsure.measure(np.stack([make_scene(0), make_scene(1)]), rate=0.5)
    plan = jaxsure.LDAMP(2, end_to_end=end_to_end)
    with pytest.raises(JaxsureError, match="not smooth"):
        jaxsure.train_ldamp(measurements, steps=2, plan=plan, recipe=Recipe(FalselySmooth()))


@pytest.mark.parametrize(
    ("recipe", "loss"),
    [
        (Recipe(FalselySmooth(), MonteCarlo()), jaxsure.SURE()),
        (Recipe(FalselySmooth()), jaxsure.R2R()),
        (Recipe(FalselySmooth(), allow_jvp_on_kinks=True), jaxsure.SURE()),
    ],
    ids=["finite_difference", "no_divergence", "allowed"],
)
def test_kinks_are_accepted_without_jvp_or_when_allowed(recipe, loss):
    variables = initialize_variables(recipe.module, 1, 0)
    assert has_kinks(recipe.module, variables, 1)
    require_trainable(recipe, loss, variables, 1)
