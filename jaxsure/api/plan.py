"""The plan of a run, resolved from its configuration and the noise in its data."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np

from jaxsure import devices
from jaxsure.api.config import TaskConfig
from jaxsure.api.plan_schemas import PLAN_SCHEMAS, RECIPE_SCHEMA
from jaxsure.errors import JaxsureError
from jaxsure.inference import capabilities
from jaxsure.inference.model import Model, initialize_variables
from jaxsure.io.checkpoints import BUNDLED_INIT, compute_fingerprint, encode_setting
from jaxsure.io.models import bundled_model
from jaxsure.losses import Loss, Splitting
from jaxsure.networks import Hollow
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.models.validity import explain_invalid_sure
from jaxsure.training.budget import DEFAULT_SECONDS
from jaxsure.training.recipe import Recipe
from jaxsure.training.training_set import TrainingSet

type Action = Literal["apply", "adapt", "mix", "train"]


@dataclasses.dataclass(frozen=True)
class _StepSchedule:
    """The default step count, which is proportional to the pixel count between two limits."""

    steps_per_megapixel: int
    min_steps: int
    max_steps: int

    def compute_step_count(self, pixel_count: int) -> int:
        step_count = self.steps_per_megapixel * pixel_count / 1e6
        return int(np.clip(step_count, self.min_steps, self.max_steps))


_ADAPTATION_SCHEDULE = _StepSchedule(1000, 150, 600)
_BLIND_SPOT_SCHEDULE = _StepSchedule(4000, 400, 5000)
# On fewer pixels, adaptation does not improve on the pretrained model.
_MIN_ADAPTATION_PIXELS = 4096
# Up to this pixel count, a network without a blind spot overfits without noise augmentation.
_MAX_AUGMENTED_PIXELS = 2**20
# On two cores the narrow networks take about twice as many steps, and are better up to this budget.
_MAX_SHORT_RUN_SECONDS = 90
_NARROW_UNET_WIDTH = 16
_NARROW_HOLLOW_WIDTH = 32
# Multiples of the default learning rate, at which pretrained weights would degrade.
_IMAGE_ADAPTATION_RATE_SCALE = 0.04
_AMP_ADAPTATION_RATE_SCALE = 0.15
_ADMM_ADAPTATION_RATE_SCALE = 0.06
# The bundled network is large, so frequent validation would take much of a short run.
_MAX_ADAPTATION_VALIDATIONS = 5


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Everything apart from the data that determines a run's result. A checkpoint stores it.

    Attributes:
      action: "apply" uses `pretrained` unchanged, "adapt" fine-tunes it, "mix" trains a hollow
        network to average with it, and "train" starts from random weights.
      recipe: The recipe, with the network that is trained.
      data: The training images and their noise; None for measurements.
      channels, white: As in `Model`, for a network with random weights.
      learning_rate_scale: The multiple of the recipe's learning rate.
      adds_noise: Whether to add noise to the network's input, which delays overfitting.
      checks_level: Whether a negative held-out SURE is an error.
      note: The reason for the action, if it is not the usual one.
    """

    action: Action
    pretrained: Model | None
    recipe: Recipe
    loss: Loss
    seconds: float | None
    steps: int | None
    seed: int
    data: TrainingSet | None = None
    channels: int = 1
    white: bool = True
    learning_rate_scale: float = 1.0
    adds_noise: bool = False
    checks_level: bool = False
    note: str = ""

    @property
    def validation_count(self) -> int:
        """About one validation, which costs a few steps, per 10 steps or per 4 seconds."""
        count = self.steps // 10 + 1 if self.steps else int(self.seconds or 0) // 4 + 2
        if self.action == "adapt":
            count = min(count, _MAX_ADAPTATION_VALIDATIONS)
        return min(count, self.recipe.validations)

    def create_initial_model(self) -> Model:
        """Returns the model whose weights are trained, at step 0."""
        if self.pretrained is not None and self.action != "mix":
            return self.pretrained
        network = self.recipe.module
        variables = jax.device_get(initialize_variables(network, self.channels, self.seed))
        return dataclasses.replace(Model.of(network, variables, self.channels), white=self.white)

    def get_checkpoint_settings(self) -> dict[str, Any]:
        """Returns the JSON that identifies this run in its checkpoints."""
        fields = {
            "action": self.action,
            "loss": self.loss,
            "seconds": self.seconds,
            "steps": self.steps,
            "seed": self.seed,
            **RECIPE_SCHEMA.get_fields(self.recipe),
            "batch_size": self.recipe.batch,
            "init": self._identify_initial_weights(),
        }
        return encode_setting(fields, PLAN_SCHEMAS)

    def _identify_initial_weights(self) -> str | None:
        if self.pretrained is None:
            return None
        # By identity: a user's copy of the bundled weights does not change with the release.
        if self.pretrained.variables is bundled_model().variables:
            return BUNDLED_INIT
        return compute_fingerprint(self.pretrained.variables)

    def describe(self) -> str:
        """Returns the noise and the action, as a message for the user."""
        network = self.recipe.module
        name = getattr(network, "title", f"a {type(network).__name__}")
        text = {
            "apply": "Applying the model unchanged",
            "adapt": "Adapting the model",
            "mix": f"Training {name}, to mix with the model",
            "train": f"Training {name} from random weights",
        }[self.action]
        if self.note:
            text += f", {self.note}"
        return f"Noise: {self.data.describe()}. {text}." if self.data else f"{text}."


def resolve_plan(
    config: TaskConfig, data: TrainingSet | None = None, preferred_action: Action | None = None
) -> Plan:
    """Returns the plan for the images in `data`, or without it, for a solver's white noise.

    `preferred_action`, "adapt" or "mix", overrides the choice that the noise estimate implies.
    """
    has_budget = config.seconds is not None or config.steps is not None
    pretrained = config.pretrained
    if data and not data.stacks and config.init == "auto":
        pretrained = bundled_model()  # There is no noise to train on.
    action: Action = "train" if pretrained is None else "adapt" if config.trains else "apply"
    recipe = config.recipe
    if action != "apply":
        network = config.network if pretrained is None else pretrained.network
        recipe = dataclasses.replace(recipe, network=network)
    seconds = config.seconds if has_budget else DEFAULT_SECONDS
    plan = Plan(
        action, pretrained, recipe, config.objective, seconds, config.steps, config.seed, data
    )
    if data is None:
        scale = 1 if pretrained is None else _AMP_ADAPTATION_RATE_SCALE
        return dataclasses.replace(plan, learning_rate_scale=scale)
    if action == "apply":
        return plan
    if plan.loss.remeasures:
        raise JaxsureError(
            f"the loss {type(plan.loss).__name__} is for measurements, or for a sensor"
        )
    if pretrained is None:
        plan = _plan_from_random_weights(plan, config, data)
    else:
        plan = _plan_from_pretrained(plan, pretrained, config, data, preferred_action)
    data = plan.data or data
    if config.init == "auto" and not has_budget:
        plan = _set_default_step_count(plan, data.pixel_count)
    return dataclasses.replace(plan, adds_noise=_needs_noise_augmentation(plan, data))


def resolve_admm_plan(config: TaskConfig) -> Plan:
    """Returns the plan for measurements under which SURE does not hold."""
    config = dataclasses.replace(config, uses_admm=True)
    if not config.trains:
        return resolve_plan(config)
    plan = resolve_plan(dataclasses.replace(config, loss=config.loss or Splitting()))
    if not plan.loss.remeasures:
        raise JaxsureError(
            f"the loss {type(plan.loss).__name__} cannot train on a sensor with a structured "
            "operator; use the loss splitting or equivariant"
        )
    if plan.pretrained is None:
        return plan
    return dataclasses.replace(plan, learning_rate_scale=_ADMM_ADAPTATION_RATE_SCALE)


def _plan_from_pretrained(
    plan: Plan, model: Model, config: TaskConfig, data: TrainingSet, preferred_action: Action | None
) -> Plan:
    """Selects among "apply", "adapt" and "mix".

    A network without a blind spot exploits any error in the noise model, which lowers SURE while
    the true error rises. So it is adapted only if the noise is fully known. A hollow network needs
    only the variance of independent noise.
    """
    non_white_reason = data.non_white_reason
    capabilities.check_channel_mode(model, config.noise.channels)
    reads_frames = capabilities.reads_neighbouring_frames(model.network)
    if config.slices not in (None, reads_frames):
        raise JaxsureError(
            f"slices={config.slices} conflicts with the network of the initial weights; "
            "omit it, or train with init=random"
        )
    plan = dataclasses.replace(plan, pretrained=model.select_layer(), white=model.white)
    if data.pixel_count < _MIN_ADAPTATION_PIXELS:
        return dataclasses.replace(
            plan, action="apply", note="as there are too few noisy pixels to train on"
        )
    if not capabilities.supports_noise(model, non_white_reason):
        raise JaxsureError(
            "the model is for white Gaussian noise, and cannot be adapted to this: "
            f"{non_white_reason}"
        )
    is_noise_fully_given = all(
        channel.is_given and not channel.gain and not channel.curve
        for channel in data.fit.noisy_channels
    )
    prefers_adaptation = preferred_action == "adapt" if preferred_action else not non_white_reason
    can_mix = capabilities.supports_any_noise(model.network) and config.init != "bundled"
    if prefers_adaptation or is_noise_fully_given or not can_mix:
        scale = 1 if plan.recipe.learning_rate else _IMAGE_ADAPTATION_RATE_SCALE
        return dataclasses.replace(plan, learning_rate_scale=scale)
    independent = data.filter_stacks(
        lambda fit: not (any(fit.reach) or explain_invalid_sure(fit, True))
    )
    if independent.pixel_count < _MIN_ADAPTATION_PIXELS:
        reason = explain_invalid_sure(data.fit, True) or non_white_reason
        return dataclasses.replace(plan, action="apply", note=f"as SURE cannot guide it: {reason}")
    hollow = Hollow(_NARROW_HOLLOW_WIDTH if _is_short_run(plan) else Hollow.width, hole=(0, 0))
    recipe = dataclasses.replace(config.recipe, network=hollow)
    return dataclasses.replace(plan, action="mix", recipe=recipe, data=independent, white=False)


def _plan_from_random_weights(plan: Plan, config: TaskConfig, data: TrainingSet) -> Plan:
    """Selects and configures the network."""
    if not data.stacks:
        raise JaxsureError(
            "there is no noise to learn from: the images look clean, are constant, or have too few "
            "pixels to measure it; if there is some, give its sigma"
        )
    network, non_white_reason, note = config.network, data.non_white_reason, ""
    uses_frames = config.slices
    if uses_frames is None and (
        network is None or capabilities.can_learn_from_neighbouring_frames(network)
    ):
        uses_frames = data.has_redundant_frames()
    joins_channels = config.noise.channels != "separate" and (
        network is not None or all(stack.fit.colour for stack in data.stacks)
    )
    if network is None:
        network = _select_network(plan, bool(non_white_reason or uses_frames), joins_channels)
        if non_white_reason:
            note = f"as the noise is not white and Gaussian: {non_white_reason}"
    has_variance_map = any(channel.has_variance_map for channel in data.fit.noisy_channels)
    network = capabilities.configure_for_noise(
        network, data.correlation_radii, bool(uses_frames), has_variance_map
    )
    if config.slices and not capabilities.reads_neighbouring_frames(network):
        raise JaxsureError("slices=True, but only the hollow network reads neighbouring slices")
    if config.noise.channels == "rgb" and not capabilities.supports_joint_channels(network):
        raise JaxsureError(
            "channels=rgb cannot be honoured by the hollow network, which takes one channel at a "
            "time; name another network, or omit channels"
        )
    channel_counts = {1}
    if joins_channels and not capabilities.accepts_any_channel_count(network):
        channel_counts = {len(stack.fit.channels) for stack in data.stacks}
    if len(channel_counts) > 1:
        raise JaxsureError(
            f"the images differ in their number of channels: {sorted(channel_counts)}"
        )
    white = capabilities.will_assume_white_noise(
        network, bool(non_white_reason) and _has_structured_noise(data)
    )
    return dataclasses.replace(
        plan,
        recipe=dataclasses.replace(config.recipe, network=network),
        channels=max(channel_counts),
        white=white,
        checks_level=white and plan.loss.uses_level and not config.noise.trust_sigma,
        note=note,
    )


def _select_network(plan: Plan, needs_blind_spot: bool, is_colour: bool) -> nn.Module:
    if needs_blind_spot:
        return Hollow(_NARROW_HOLLOW_WIDTH) if _is_short_run(plan) else Hollow()
    network = plan.recipe.module
    if _is_short_run(plan) and not is_colour:
        return network.clone(width=_NARROW_UNET_WIDTH)
    return network


def _set_default_step_count(plan: Plan, pixel_count: int) -> Plan:
    """Replaces the default time budget, except for a U-Net with random weights."""
    if capabilities.resists_overfitting(plan.recipe.module):
        schedule = _BLIND_SPOT_SCHEDULE
    elif plan.pretrained is not None:
        schedule = _ADAPTATION_SCHEDULE
    else:
        return plan
    return dataclasses.replace(plan, seconds=None, steps=schedule.compute_step_count(pixel_count))


def _needs_noise_augmentation(plan: Plan, data: TrainingSet) -> bool:
    """The added noise is white, so the network must see white noise in the data too."""
    sees_non_white_noise = capabilities.supports_any_noise(plan.recipe.module) and not all(
        _is_uniform_white(stack.fit) for stack in data.stacks
    )
    return (
        plan.white
        and not sees_non_white_noise
        and plan.loss.takes_added_noise
        and not plan.loss.supervised
        and data.pixel_count <= _MAX_AUGMENTED_PIXELS
    )


def _is_short_run(plan: Plan) -> bool:
    """False with an explicit estimator, so that an ablation compares networks of one size."""
    is_short = plan.seconds is not None and plan.seconds <= _MAX_SHORT_RUN_SECONDS
    return is_short and plan.recipe.estimator is None and not devices.has_accelerator()


def _has_structured_noise(data: TrainingSet) -> bool:
    """Returns whether one level per channel is not enough to describe the noise."""
    return any(data.correlation_radii) or any(
        channel.gain or channel.has_variance_map or channel.is_custom_model
        for stack in data.stacks
        for channel in stack.fit.noisy_channels
    )


def _is_uniform_white(fit: NoiseFit) -> bool:
    """Returns whether the noise is white, with one level for all jointly denoised channels."""
    return not (
        fit.departure or (fit.colour and np.ptp([channel.sigma for channel in fit.channels]))
    )
