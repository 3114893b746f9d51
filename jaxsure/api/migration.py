"""Resuming checkpoints for which the current release would resolve a different plan."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import flax.linen as nn

from jaxsure.api.config import TaskConfig
from jaxsure.api.plan import Plan, resolve_plan
from jaxsure.inference.model import Model, infer_variable_shapes
from jaxsure.io import tensors
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.networks import Hollow, UNet
from jaxsure.training.budget import DEFAULT_SECONDS
from jaxsure.training.training_set import TrainingSet

# The network of the weights that were bundled when format 1 was written.
_V1_BUNDLED_NETWORK = UNet(48, 2, 2)
_MAX_HOLE_RADIUS = 12


def restore_stored_action(
    plan: Plan,
    config: TaskConfig,
    data: TrainingSet,
    get_checkpoints: Callable[[Plan], Checkpoints],
) -> Plan:
    """Returns the plan of the interrupted run if it differs only in its action, or else `plan`.

    The noise estimate selects "adapt" or "mix", and changes with the bundled noise estimator.
    `get_checkpoints` returns the checkpoints of a run with a given plan.
    """
    stored_plan = get_checkpoints(plan).read_plan()
    if (plan.action, stored_plan.get("action")) not in (("adapt", "mix"), ("mix", "adapt")):
        return plan
    candidate = resolve_plan(config, data, stored_plan["action"])
    return candidate if get_checkpoints(candidate).matches_plan(stored_plan) else plan


def infer_v1_checkpoint_config(
    config: TaskConfig,
    checkpoints: Checkpoints | None,
    correlation_radii: tuple[int, int] = (0, 0),
) -> TaskConfig:
    """Returns `config` with the network that fits a format 1 checkpoint, which names none."""
    if checkpoints is None or not isinstance(config.init, str) or config.recipe.network is not None:
        return config
    weights = checkpoints.read_v1_weights()
    shapes = {name: weight.shape for name, weight in weights.items()}
    # The U-Net's first layer reads 2×2 blocks of pixels.
    channel_count = shapes.get("params/Conv_0/kernel", (4, 0))[-2] // 4
    for network in _list_v1_networks(shapes, correlation_radii):
        expected = infer_variable_shapes(network, channel_count)
        if shapes != {name: leaf.shape for name, leaf in tensors.flatten_by_path(expected).items()}:
            continue
        if network != _V1_BUNDLED_NETWORK or config.init == "random":
            return dataclasses.replace(
                config, recipe=dataclasses.replace(config.recipe, network=network)
            )
        model = Model.of(network, tensors.unflatten_like(expected, weights))
        # A run that is given a model trains only with an explicit budget.
        has_budget = config.seconds is not None or config.steps is not None
        seconds = config.seconds if has_budget else DEFAULT_SECONDS
        return dataclasses.replace(config, init=model, seconds=seconds)
    return config


def _list_v1_networks(
    shapes: dict[str, tuple[int, ...]], correlation_radii: tuple[int, int]
) -> list[nn.Module]:
    """Returns format 1's default networks, with holes nearest to `correlation_radii` first."""
    if kernel_shape := shapes.get("params/Conv_0/kernel"):
        return [UNet(kernel_shape[-1], depth) for depth in (1, 2)]
    if not (kernel_shape := shapes.get("params/Dense_0/kernel")):
        return []
    radii = range(_MAX_HOLE_RADIUS + 1)
    holes = sorted(
        itertools.product(radii, radii), key=lambda hole: math.dist(hole, correlation_radii)
    )
    return [
        Hollow(kernel_shape[-1], hole=hole, slices=slices)
        for hole in holes
        for slices in (False, True)
    ]
