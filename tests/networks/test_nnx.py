import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsure
from examples.own_network import Normalised
from jaxsure import JaxsureError, Recipe, convert_from_nnx, convert_to_nnx
from jaxsure.inference.model import initialize_variables
from jaxsure.networks import bind, build_network, convert_to_linen, get_network_traits
from jaxsure.training.objective import Objective
from jaxsure.training.patches import Batch
from tests.helpers import (
    KEY,
    SIGMA,
    SMALL,
    add_white_noise,
    compute_mse,
    draw_normal,
    make_random_model,
    make_scene,
)

CLEAN = make_scene(100)
NOISY = add_white_noise(CLEAN, 100)
RECIPE = dataclasses.replace(SMALL, network=Normalised)


class Stack(nnx.Module):
    """Has a list of layers, dropout, and state that is neither a parameter nor a statistic."""

    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Conv(1, 1, (3, 3), rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.gain = nnx.Variable(jnp.array(0.5))

    def __call__(self, y):
        return self.gain * self.layers[1](self.dropout(jnp.tanh(self.layers[0](y))))


class LinenNormalised(nn.Module):
    @nn.compact
    def __call__(self, y):
        is_training = self.is_mutable_collection("batch_stats")
        x = nn.Conv(4, (5, 5), use_bias=False, name="first")(y)
        x = nn.BatchNorm(use_running_average=not is_training, momentum=0.0, name="norm")(x)
        return y + nn.Conv(1, (3, 3), name="last")(nn.gelu(x))


def flatten_names(variables):
    return {
        collection: {
            f"{layer}.{name}": array
            for layer, arrays in tree.items()
            for name, array in arrays.items()
        }
        for collection, tree in variables.items()
    }


@pytest.fixture(scope="module")
def trained(training_images):
    return jaxsure.train(training_images, SIGMA, steps=150, recipe=RECIPE, progress=False)


@pytest.mark.parametrize("network", [Normalised, Stack(nnx.Rngs(0))], ids=["class", "instance"])
def test_nnx_network_passes_contract(network):
    jaxsure.testing.check_network(network)


def test_batch_normalised_loss_gradient_and_statistics_equal_linen():
    def differentiate(network, variables):
        def compute_loss(params):
            objective = Objective(network, jaxsure.SURE(), jaxsure.Hutchinson())
            return objective(variables | {"params": params}, KEY, Batch(y, jnp.ones_like(y)))

        gradient, updates = jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"])
        return {"params": gradient, "batch_stats": updates["batch_stats"]}

    y = 1 + 2 * draw_normal((2, 6, 6, 1))
    variables = make_random_model(LinenNormalised()).variables
    expected = differentiate(LinenNormalised(), variables)
    actual = differentiate(build_network("", Normalised, width=4), flatten_names(variables))
    chex.assert_trees_all_close(actual, flatten_names(expected), atol=1e-4)


def test_instance_supplies_initial_weights_and_is_not_modified():
    module, y = Stack(nnx.Rngs(3)), draw_normal((5, 5, 1))
    network = convert_to_linen(module)
    output = bind(network, initialize_variables(network, 1, seed=7))(y)
    assert not module.dropout.deterministic
    np.testing.assert_allclose(output, nnx.view(module, deterministic=True)(y), atol=1e-6)
    assert convert_to_linen(module) == network
    module.layers[0].bias[...] += 1
    assert convert_to_linen(module) != network


def test_class_is_initialised_from_seed_and_declares_traits():
    network = convert_to_linen(Normalised)
    first, second = (initialize_variables(network, 1, seed)["params"] for seed in (0, 1))
    assert not np.allclose(first["first.kernel"], second["first.kernel"])
    assert get_network_traits(network).radius == 3
    assert Recipe(Normalised).resolve_estimator() == jaxsure.Hutchinson()


def test_precision_applies_to_convolutions():
    network = convert_to_linen(Normalised)
    fn = bind(network, initialize_variables(network, 1, 0), "bfloat16")
    jaxpr = jax.make_jaxpr(fn)(draw_normal((4, 4, 1)))
    convolutions = [eq for eq in jaxpr.eqns if eq.primitive.name == "conv_general_dilated"]
    assert [eq.outvars[0].aval.dtype.name for eq in convolutions] == ["bfloat16"] * 2
    assert jaxpr.out_avals[0].dtype == jnp.float32


def test_training_reduces_error_and_updates_statistics(trained):
    assert compute_mse(jaxsure.denoise(NOISY, trained), CLEAN) < compute_mse(NOISY, CLEAN) / 3
    assert np.abs(trained.variables["batch_stats"]["norm.var"] - 1).max() > 0.1


def test_model_converts_to_module_and_back(trained):
    module = convert_to_nnx(trained)
    assert isinstance(module, Normalised)
    expected = trained(NOISY, SIGMA)
    standardised = (NOISY - NOISY.mean())[..., None] / SIGMA
    output = module(standardised)[..., 0] * SIGMA + NOISY.mean()
    np.testing.assert_allclose(output, expected, atol=1e-2)
    np.testing.assert_allclose(convert_from_nnx(module, sigma=SIGMA)(NOISY), expected, atol=1e-2)


def test_saved_model_loads_with_named_network(trained, cli, tmp_path):
    model_path, input_path, output_path = (tmp_path / name for name in ("m", "a.npy", "b.npy"))
    jaxsure.save_model(trained, model_path)
    with pytest.raises(JaxsureError, match="custom network, Normalised"):
        jaxsure.load_model(model_path)
    for network in (Normalised, Normalised(rngs=nnx.Rngs(5))):
        loaded = jaxsure.load_model(model_path, network)
        chex.assert_trees_all_equal(loaded.variables, trained.variables)
    np.save(input_path, NOISY)
    paths = input_path, f"--model={model_path}", f"--output={output_path}"
    assert cli("denoise", *paths, "--network=examples.own_network:Normalised")[0] == 0
    np.testing.assert_allclose(np.load(output_path), jaxsure.denoise(NOISY, trained), atol=1e-3)


def test_ldamp_trains_nnx_network_per_layer():
    clean = np.stack([make_scene(seed) for seed in range(4)])
    measurements = jaxsure.measure(clean, rate=0.5, sigma=1.0)
    plan = jaxsure.LDAMP(layers=2, shared=False)
    model = jaxsure.train_ldamp(measurements, steps=100, plan=plan, recipe=RECIPE, progress=False)
    assert model.variables["params"]["first.kernel"].shape == (2, 5, 5, 1, 16)
    test_measurements = jaxsure.measure(CLEAN, rate=0.5, sigma=1.0)
    result = jaxsure.reconstruct(test_measurements, model, flips=1)
    assert compute_mse(result.images[0], CLEAN) < CLEAN.var() / 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Recipe(jnp.tanh), "wrap a plain function"),
        (lambda: Recipe(nnx.Conv), "cannot make the network Conv"),
        (lambda: build_network("net", Normalised, depth=2), "--depth does not apply to net"),
        (lambda: initialize_variables(convert_to_linen(Normalised), 3, 0), "channel count"),
        (lambda: convert_to_nnx(jaxsure.bundled_model()), "not a flax.nnx module"),
        (lambda: convert_from_nnx(jaxsure.UNet(), sigma=1.0), "must be a flax.nnx module"),
    ],
)
def test_invalid_use_is_named_in_error(call, message):
    with pytest.raises(JaxsureError, match=message):
        call()
