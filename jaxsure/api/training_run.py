"""Executing a plan that trains on images."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxsure.api.plan import Plan
from jaxsure.api.progress import ProgressBar, infer_nominal_peak
from jaxsure.data.holdout import HOLDOUT_FRACTION, Holdout
from jaxsure.inference.capabilities import explain_missing_prediction
from jaxsure.inference.conditioning import check_variance_map
from jaxsure.inference.model import Model
from jaxsure.inference.normalization import create_normalizer
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.networks import Mixture
from jaxsure.training.budget import Budget
from jaxsure.training.denoiser import create_validator, fit_denoiser
from jaxsure.training.loop import Progress
from jaxsure.training.mixing import create_mixture_optimizer
from jaxsure.training.patches import MAX_VALIDATION_PATCHES, Batch, PatchSampler
from jaxsure.training.reservoir import Reservoir
from jaxsure.training.training_set import TrainingSet

# Maximum standard deviation of the augmentation noise, as a multiple of sigma. Larger values lower
# the training SNR too far.
_MAX_AUGMENTATION_SIGMA = 0.5


class Snapshot(NamedTuple):
    """The model at one validation, after `step` steps and `seconds` of training."""

    step: int
    seconds: float
    model: Model


def execute_plan(
    plan: Plan,
    reservoir: Reservoir,
    budget: Budget,
    checkpoints: Checkpoints | None,
    progress: bool,
    callback: Callable[[Snapshot], None] | None,
) -> Model:
    """Returns the model with the lowest validation loss. The plan's action is not "apply"."""
    data, network, initial_model = plan.data, plan.recipe.module, plan.create_initial_model()
    assert data is not None
    base_model = attach_noise_fit(plan.pretrained or initial_model, data)
    # A model that was trained on some of these data must keep the same held-out blocks.
    block_size = base_model.holdout_side or Holdout.select_block_size(data.pixel_count)
    digests = np.union1d(base_model.seen, [crop.digest for crop in data.crops]).astype(np.uint32)
    patches = _create_patch_sampler(plan, data, reservoir, base_model, block_size)
    noise_variance = base_model.sigma**2
    optimize_mixture = (
        create_mixture_optimizer(base_model, network, patches) if plan.action == "mix" else None
    )
    compute_loss = create_validator(network, plan.loss, patches, plan.checks_level)

    def validate(variables: PyTree) -> float:
        return optimize_mixture(variables)[1] if optimize_mixture else compute_loss(variables)

    def build_model(state: Progress) -> Model:
        model = dataclasses.replace(
            base_model,
            variables=state.variables,
            held_out_mse=state.risk * noise_variance,
            seen=digests,
            holdout_side=block_size,
        )
        if optimize_mixture is None:
            return model
        params = {
            "general": base_model.variables["params"],
            "hollow": state.variables["params"],
            "share": np.float32(optimize_mixture(state.variables)[0]),
        }
        mixture = Mixture(base_model.network, network)
        return dataclasses.replace(model, variables={"params": params}, network=mixture)

    min_displayed_loss = _compute_min_displayed_loss(data, base_model, block_size)
    with ProgressBar(budget, _infer_peak(data, base_model.sigma), progress, plan.describe()) as bar:

        def report_progress(state: Progress) -> None:
            if state.step == 0 and plan.pretrained is None:
                budget.require_time_left()
            mse = state.risk * noise_variance if state.risk > min_displayed_loss else math.nan
            bar.update(state.step, state.fraction, mse)
            if callback and state.variables is not None:
                callback(Snapshot(state.step, state.seconds, build_model(state)))

        best_state = fit_denoiser(
            initial_model.variables,
            patches,
            plan.recipe,
            plan.loss,
            validate,
            budget,
            plan.seed,
            report_progress,
            _sample_augmentation_sigma if plan.adds_noise else None,
            validations=plan.validation_count,
            rate=plan.learning_rate_scale,
            checkpoints=checkpoints,
            # The stored loss may have been measured with other bundled weights.
            revalidate_on_resume=plan.pretrained is not None,
        )
        return build_model(best_state)


def attach_noise_fit(model: Model, data: TrainingSet) -> Model:
    """Returns `model` with the noise of `data`.

    A variance map is specific to one sensor, so the model stores only its RMS level.
    """
    noise = data.fit.replace_channels(
        channel.rescale(channel.sigma) if channel.has_variance_map else channel
        for channel in data.fit.channels
    )
    return dataclasses.replace(model, sigma=data.fit.sigma or model.sigma, noise=noise)


def _sample_augmentation_sigma(rng: np.random.Generator) -> float:
    return rng.uniform(0, _MAX_AUGMENTATION_SIGMA)


def _create_patch_sampler(
    plan: Plan, data: TrainingSet, reservoir: Reservoir, model: Model, block_size: int
) -> PatchSampler:
    pairs = list(_iterate_training_images(data, reservoir, model, block_size))
    # A batch has one channel count, so of grey and colour images only the commoner kind is used.
    channel_count = statistics.mode(image.noisy.shape[2] for image, _ in pairs)
    pairs = [(image, holdout) for image, holdout in pairs if image.noisy.shape[2] == channel_count]
    images, holdouts = zip(*pairs, strict=True)
    recipe = plan.recipe
    return PatchSampler(images, recipe.patch, recipe.batch, plan.seed, holdouts)


def _iterate_training_images(
    data: TrainingSet, reservoir: Reservoir, model: Model, block_size: int
) -> Iterator[tuple[Batch, Holdout]]:
    """Yields each normalised network input of each crop, with its held-out blocks."""
    radii = data.correlation_radii
    for crops, fit in data.stacks:
        for crop in crops:
            model.check_shape(crop.pixels.shape)
            check_variance_map(fit, crop.frame_shape)
            normalizer = create_normalizer(
                model.traits, fit, crop.pixels, crop.mean, crop.frame_shape, crop.window, radii
            )
            inputs = normalizer.create_inputs(crop.neighbours)
            masks = normalizer.split_channels(normalizer.find_valid_pixels())
            targets: list[np.ndarray | None] = [None] * len(inputs)
            if crop.clean is not None:
                clean_inputs = dataclasses.replace(normalizer, pixels=crop.clean).create_inputs()
                targets = [clean_input.noisy for clean_input in clean_inputs]
            origin = (crop.window[0].start, crop.window[1].start)
            holdout = Holdout(block_size, crop.holdout_phase, origin)
            for network_input, mask, target in zip(inputs, masks, targets, strict=True):
                image = Batch(**network_input._asdict(), mask=mask, target=target)
                yield jax.tree.map(reservoir.store.add, image), holdout


def _infer_peak(data: TrainingSet, sigma: float) -> float | None:
    """Returns the peak for the displayed PSNR, or None if no pixel is finite."""
    extrema = np.array(
        [
            ufunc.reduce(crop.pixels, axis=None)
            for crop in data.crops
            for ufunc in (np.fmin, np.fmax)
        ],
        float,
    )
    extrema = extrema[np.isfinite(extrema)]
    return infer_nominal_peak(extrema.min(), extrema.max(), sigma) if len(extrema) else None


def _compute_min_displayed_loss(data: TrainingSet, model: Model, block_size: int) -> float:
    """Returns the validation loss whose standard error is a quarter of it, or about 1 dB."""
    channels = data.fit.noisy_channels
    if explain_missing_prediction(data.fit, model) or not all(c.is_confirmed for c in channels):
        return math.inf
    pixel_count = min(data.pixel_count * HOLDOUT_FRACTION, MAX_VALIDATION_PATCHES * block_size**2)
    variance_error = max((channel.variance_error for channel in channels), default=0)
    return 4 * math.hypot(variance_error, (2 / pixel_count) ** 0.5)
