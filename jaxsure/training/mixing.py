"""Chooses the mixing weight between a hollow network and a general one, by validation SURE."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsure import compiler
from jaxsure.inference.capabilities import select_validation_estimator
from jaxsure.inference.model import Model
from jaxsure.networks import Variables, bind
from jaxsure.risk import sure
from jaxsure.training.patches import Batch, PatchSampler

type _RisksAndOutput = tuple[Float[Array, "*shape"], Float[Array, "*shape"]]


def create_mixture_optimizer(
    general: Model, hollow: nn.Module, patches: PatchSampler
) -> Callable[[Variables], tuple[float, float]]:
    """Returns a function from the hollow network's variables to (weight s, mixture risk).

    With risks G and H, and D the mean squared difference between the two outputs, that risk is

        (1 − s) G + s H − s (1 − s) D

    The weight minimises it after G − H is reduced by one standard error, so that sampling error
    alone cannot displace `general`.
    """
    batches = patches.validation_batches
    is_validation_pixel = np.concatenate([batch.mask for batch in batches]) > 0

    def evaluate_network(network: nn.Module, variables: Variables) -> Float[np.ndarray, "2 pixels"]:
        compute_maps = _compile_risk_maps(network)
        maps = [compute_maps(variables, index, batch) for index, batch in enumerate(batches)]
        return np.concatenate(maps, axis=1, dtype=float)[:, is_validation_pixel]

    general_risks, general_output = evaluate_network(general.network, general.variables)

    def optimize_weight(variables: Variables) -> tuple[float, float]:
        hollow_risks, hollow_output = evaluate_network(hollow, variables)
        gains = general_risks - hollow_risks
        squared_distance = np.mean((hollow_output - general_output) ** 2) + np.finfo(float).tiny
        gain_lower_bound = gains.mean() - gains.std() / len(gains) ** 0.5
        weight = float(np.clip((1 + gain_lower_bound / squared_distance) / 2, 0, 1))
        mean_risk = general_risks.mean() - weight * gains.mean()
        return weight, float(mean_risk - weight * (1 - weight) * squared_distance)

    return optimize_weight


@functools.lru_cache(maxsize=4)
def _compile_risk_maps(network: nn.Module) -> Callable[[Variables, int, Batch], _RisksAndOutput]:
    def compute_maps(variables: Variables, seed: int, batch: Batch) -> _RisksAndOutput:
        def compute_patch_maps(key: PRNGKeyArray, patch: Batch) -> _RisksAndOutput:
            fn = bind(network, variables, **patch.inputs)
            estimator = select_validation_estimator(network)
            risk = sure(key, fn, patch.noisy, patch.noise, estimator=estimator)
            return risk.map, risk.output

        keys = jax.random.split(jax.random.key(seed), len(batch.noisy))
        return jax.vmap(compute_patch_maps)(keys, batch)

    return compiler.jit(compute_maps)
