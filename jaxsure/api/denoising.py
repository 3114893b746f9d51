"""Denoising arrays, fitting their noise, and estimating the remaining error."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxsure.api.config import TaskConfig, select_init
from jaxsure.api.training import train_on_stacks
from jaxsure.assessment.diagnostics import add_diagnostics
from jaxsure.assessment.prediction import PredictionOptions
from jaxsure.assessment.result import Assessment
from jaxsure.assessment.run import Pass, Task, assess_pass, exhaust_generator, verify_pass
from jaxsure.assessment.verification import warn_if_failed
from jaxsure.data.layout import Stack
from jaxsure.data.stacks import (
    Images,
    convert_to_stack,
    is_labelled,
    is_lazy,
    iterate_stacks,
)
from jaxsure.divergence import Estimator
from jaxsure.errors import JaxsureError, warn_user
from jaxsure.inference.black_box import ImageFunction
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.inference.factory import create_denoiser
from jaxsure.inference.model import Model
from jaxsure.io.models import bundled_model
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.models.distributions import Noise
from jaxsure.noise.stack import NoisyStack
from jaxsure.training.reservoir import Reservoir
from jaxsure.training.training_set import TrainingSet

# The arguments of `train` that `denoise` accepts: those of its `TaskConfig`, and the others.
_CONFIG_OPTIONS = {"seconds", "steps", "seed", "recipe", "init", "slices", "loss"}
_RUN_OPTIONS = {"clean", "checkpoints", "progress", "callback"}


def fit_noise(
    noisy: Images, *, kind: str | None = None, axes: str | None = None, channels: str = "auto"
) -> NoiseFit:
    """Describes the noise in an image, a stack, or a list or an iterator of either.

    Args:
      noisy: The images. Impulses in them are not counted as noise.
      kind: "gaussian", "poisson_gaussian", "correlated" or "rician" to fit only that model.
      axes: A letter for each axis, such as "NYX" or "YXC". The default is inferred from the shape.
      channels: As for `denoise`.

    Returns:
      One description of all the images: each channel's level, spectrum and dependence on
      brightness.

    Example:
      >>> round(jaxsure.fit_noise(np.random.default_rng(0).normal(100, 10, (256, 256))).sigma)
      10
    """
    options = NoiseOptions(noise=kind, channels=channels)
    stacks = (NoisyStack.from_stack(stack, options) for stack in iterate_stacks(noisy, axes))
    first_stacks = list(itertools.islice(stacks, 2))
    if len(first_stacks) == 1:
        return first_stacks[0].resolve_noise()
    reservoir = Reservoir.from_stacks(itertools.chain(first_stacks, stacks))
    return TrainingSet.from_reservoir(reservoir, options).fit


def denoise(
    noisy: ArrayLike,
    model: Model | ImageFunction | None = None,
    sigma: float | None = None,
    *,
    noise: str | Noise | None = None,
    axes: str | None = None,
    flips: int | None = None,
    trust_sigma: bool = False,
    outliers: str = "auto",
    channels: str = "auto",
    **training: Any,
) -> Any:
    """Denoises an image or a stack of any size.

    Args:
      noisy: The image or stack. NaNs and infinities are preserved, and affect no other value.
      model: From `train` or `load_model`. The default is the bundled model, for any noise.
      sigma, noise: As for `train`. By default the noise is estimated from the data.
      axes: A letter for each axis, such as "TYX" or "YXC". The default is inferred from the shape.
        Neighbouring frames are used where they reduce the error, except along an axis N.
      flips: The number of flips and rotations to average: 1, 2, 4 or 8. Time is proportional to it.
      trust_sigma: Whether to use the noise level even if the data contradict it.
      outliers: "auto" removes impulses, "remove" hot pixels and spikes too, and "keep" neither.
      channels: "rgb" denoises three channels jointly, and "separate" each alone. With "auto" they
        are joint if the layout declares red, green and blue, and the data agree.
      **training: Arguments of `train`. `seconds` or `steps` adapts the model to `noisy` first.

    Returns:
      Floats with the input's shape and units. An xarray `DataArray` gives a `DataArray`, and a dask
      array gives a lazy result.

    Warns:
      JaxsureWarning: If the residual fails verification, or `sigma` is below the estimate.

    Example:
      >>> noisy = np.random.default_rng(0).normal(100, 10, (64, 64))
      >>> bool(jaxsure.denoise(noisy).std() < 2)
      True
    """
    if unknown_names := training.keys() - _CONFIG_OPTIONS - _RUN_OPTIONS:
        raise JaxsureError(f"denoise has no option {min(unknown_names)!r}")
    run_options = {name: training.pop(name) for name in _RUN_OPTIONS & training.keys()}
    training["init"] = select_init(model, training.get("init"))
    options = NoiseOptions(sigma, noise, trust_sigma, outliers, channels)
    is_supervised = run_options.get("clean") is not None
    config = TaskConfig("denoise", options, supervised=is_supervised, **training)
    config.reject_unless_training(
        callback=run_options.get("callback"),
        checkpoints=run_options.get("checkpoints"),
        estimator=config.recipe.estimator,
    )
    stack = NoisyStack.from_stack(convert_to_stack(noisy, axes), options)
    if config.trains:
        model = train_on_stacks([stack], config, axes, notify=None, **run_options)
    else:
        model = config.pretrained
    denoiser = _create_denoiser_and_warn(model, stack, 1 if flips is None else flips)
    if is_lazy(stack.pixels) and isinstance(model, Model):
        from jaxsure.api.lazy import denoise_lazily  # dask is an extra.

        return _copy_labels(noisy, denoise_lazily(denoiser))
    output = _allocate_output(stack)

    def start_pass(attempt: Denoiser) -> Pass[float]:
        ripple_rms = 0.0
        for tile in attempt.iterate_tiles():
            output[tile.frame_index][tile.region] = tile.output
            ripple_rms = max(ripple_rms, tile.ripple_rms)
            yield tile
        return ripple_rms

    ripple_rms, _, verification = exhaust_generator(verify_pass(denoiser, start_pass))
    warn_if_failed(verification)
    if ripple_rms:
        warn_user(f'Removed a ripple of {ripple_rms:.3g} RMS, which outliers="keep" would keep.')
    return _copy_labels(noisy, stack.layout.join_frames(output))


def denoise_stepwise(noisy: ArrayLike, axes: str | None) -> Task[Assessment]:
    """As `denoise` with default options and no warnings, for a caller that may cancel it."""
    stack = NoisyStack.from_stack(convert_to_stack(noisy, axes), NoiseOptions())
    return _assess_in_memory(create_denoiser(bundled_model(), stack), None)


def assess(
    noisy: ArrayLike,
    model: Model | ImageFunction | None = None,
    sigma: float | None = None,
    *,
    noise: str | Noise | None = None,
    axes: str | None = None,
    flips: int = 1,
    trust_sigma: bool = False,
    outliers: str = "auto",
    channels: str = "auto",
    estimator: Estimator | None = None,
    seed: int = 0,
    diagnostics: bool = False,
) -> Assessment:
    """Denoises, and estimates the error from the noisy data alone.

        SURE = (‖y − f(y)‖² − tr C + 2 tr(C J))/n

    See Stein (1981), and Ramani, Blu and Unser (2008) for a black box.

    Args:
      noisy, sigma, noise, axes, flips, trust_sigma, outliers, channels: As for `denoise`.
      model: A model, or any function of one (H, W) or (H, W, C) frame in its own units, such as
        BM3D. If the function requires a second argument, that is the RMS noise level.
      estimator: Estimates tr(C J). The default suits the model. For a function it is
        `MonteCarlo()`, which needs no derivatives.
      seed: Seeds the probes and the diagnostics.
      diagnostics: Whether to measure `retention` and `gain_over_bundled`. They take further passes
        over a bounded sample of the data.

    Returns:
      The output, its estimated error with an interval, and statistics of the residual.

    Example:
      The mean of 3×3 pixels leaves a ninth of the variance.

      >>> import scipy.ndimage
      >>> noisy = np.random.default_rng(0).normal(0, 3, (400, 400))
      >>> round(jaxsure.assess(noisy, lambda y: scipy.ndimage.uniform_filter(y, 3), 3).mse)
      1
    """
    options = NoiseOptions(sigma, noise, trust_sigma, outliers, channels)
    prediction = PredictionOptions(bundled_model, estimator, seed, always_probe=True)
    stack = NoisyStack.from_stack(convert_to_stack(noisy, axes), options)
    denoiser = _create_denoiser_and_warn(bundled_model() if model is None else model, stack, flips)
    assessment = exhaust_generator(_assess_in_memory(denoiser, prediction, diagnostics))
    warn_if_failed(assessment.verification)
    return assessment


def _assess_in_memory(
    denoiser: Denoiser, prediction: PredictionOptions | None, diagnostics: bool = False
) -> Task[Assessment]:
    stack = denoiser.stack
    output = _allocate_output(stack)
    error_map = np.empty(output.shape) if prediction else None

    def write_tile(tile: TileResult) -> None:
        output[tile.frame_index][tile.region] = tile.output
        if error_map is not None:
            errors = np.nan if tile.errors is None else tile.errors
            error_map[tile.frame_index][tile.region] = errors

    assessment, denoiser, verification = yield from verify_pass(
        denoiser, lambda attempt: assess_pass(attempt, write_tile, prediction)
    )
    if prediction and diagnostics:
        assessment = add_diagnostics(assessment, denoiser, bundled_model, prediction.seed)
    return assessment._replace(
        output=stack.layout.join_frames(output),
        map=None if error_map is None else stack.layout.join_frames(error_map),
        noisy=Stack(stack.pixels, stack.layout),
        verification=verification,
    )


def _copy_labels(noisy: Any, output: ArrayLike) -> ArrayLike:
    """Gives `output` the labels of a `DataArray`, but not its file's integer encoding."""
    return noisy.copy(data=output).drop_encoding() if is_labelled(noisy) else output


def _create_denoiser_and_warn(
    model: Model | ImageFunction, stack: NoisyStack, flips: int
) -> Denoiser:
    """Warns if a given noise level is below the estimate."""
    denoiser = create_denoiser(model, stack, flips)
    if level_note := stack.get_level_note():
        warn_user(level_note)
    return denoiser


def _allocate_output(stack: NoisyStack) -> Float[np.ndarray, "frames height width channels"]:
    return np.empty((len(stack), *stack.shape), np.result_type(stack.pixels.dtype, np.float32))
