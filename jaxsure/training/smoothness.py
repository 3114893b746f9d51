"""Stops a custom network with kinks from being trained on a jvp, which would learn nothing."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array, Float, PyTree

from jaxsure import compiler
from jaxsure.divergence.kinks import MAX_MISSED_FRACTION, measure_missed_gradient
from jaxsure.errors import JaxsureError
from jaxsure.losses import Loss
from jaxsure.networks import NETWORKS, Variables, bind
from jaxsure.training.recipe import Recipe

_TEST_IMAGE_SIZE = 32


def require_trainable(recipe: Recipe, loss: Loss, variables: Variables, channels: int) -> None:
    """Raises JaxsureError if `loss` would differentiate a jvp of a network with kinks.

    A custom network is tested whatever it declares. `Recipe` checks the built-in ones by their
    declarations, which saves a compilation.
    """
    estimator = recipe.resolve_estimator()
    uses_jvp = loss.uses_estimator and not estimator.sees_kinks
    if not uses_jvp or recipe.allow_jvp_on_kinks or type(recipe.module) in NETWORKS.values():
        return
    if has_kinks(recipe.module, variables, channels):
        raise JaxsureError(
            f"{type(estimator).__name__} cannot train {type(recipe.module).__name__}, which is not "
            "smooth: the gradient of a jvp misses the kinks, so nothing is learnt; use the Monte "
            "Carlo divergence or a smooth activation, or allow_jvp_on_kinks for an ablation"
        )


def has_kinks(network: nn.Module, variables: Variables, channels: int) -> bool:
    """Returns whether the gradient of a jvp is wrong for `network` near `variables`."""
    return bool(_compile_measurement(network, channels)(variables) > MAX_MISSED_FRACTION)


@functools.lru_cache(maxsize=4)
def _compile_measurement(
    network: nn.Module, channels: int
) -> Callable[[Variables], Float[Array, ""]]:
    def measure(variables: Variables) -> Float[Array, ""]:
        def apply_network(params: PyTree, y: Array) -> Array:
            return bind(network, variables | {"params": params})(y)

        image_key, key = jax.random.split(jax.random.key(0, impl="unsafe_rbg"))
        y = jax.random.normal(image_key, (_TEST_IMAGE_SIZE, _TEST_IMAGE_SIZE, channels))
        return measure_missed_gradient(key, apply_network, variables["params"], y)

    return compiler.jit(measure, skip_optimization=True)
