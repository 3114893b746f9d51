"""Training a denoiser."""

import functools
import sys
import time
from collections.abc import Callable, Iterable

from jaxsure import devices
from jaxsure.api.config import TaskConfig, reject_options, select_measurement_noise
from jaxsure.api.migration import infer_v1_checkpoint_config, restore_stored_action
from jaxsure.api.plan import Plan, resolve_plan
from jaxsure.api.plug_and_play import load_or_train_denoiser
from jaxsure.api.scan import Scan
from jaxsure.api.training_run import Snapshot, attach_noise_fit, execute_plan
from jaxsure.data.stacks import Images, iterate_stacks
from jaxsure.errors import warn_user
from jaxsure.inference.capabilities import reads_neighbouring_frames
from jaxsure.inference.model import Model
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.losses import Loss
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.models.distributions import Noise
from jaxsure.noise.stack import NoisyStack
from jaxsure.training.budget import DEFAULT_SECONDS, Budget
from jaxsure.training.recipe import Recipe
from jaxsure.training.reservoir import MAX_VALUES_IN_MEMORY, Reservoir
from jaxsure.training.training_set import TrainingSet

# The rates at which training consumes pixels, which size the sample for a timed run.
_CPU_PIXELS_PER_SECOND = 5e5
_ACCELERATOR_PIXELS_PER_SECOND = 5e7
# A sample that a run passes over fewer times than this would improve the model little.
_TARGET_EPOCH_COUNT = 8


def train(
    noisy: Images,
    sigma: float | None = None,
    *,
    noise: str | Noise | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    recipe: Recipe | None = None,
    init: str | Model | None = None,
    slices: bool | None = None,
    loss: str | Loss | None = None,
    axes: str | None = None,
    clean: Images | None = None,
    trust_sigma: bool = False,
    outliers: str = "auto",
    channels: str = "auto",
    checkpoints: Checkpoints | None = None,
    progress: bool = True,
    callback: Callable[[Snapshot], None] | None = None,
    sensor: str | None = None,
    **instrument: object,
) -> Model:
    """Trains a denoiser on noisy images alone.

    By default it minimises SURE, ‖y − f(y)‖² − tr C + 2 tr(C J), whose mean is the true error
    (Metzler et al., arXiv 1805.10531).

    Args:
      noisy: An image, a stack, or a list or an iterator of either, of any sizes.
      sigma: The RMS level of their noise, in the data's units. By default it is estimated.
      noise: "gaussian", "poisson_gaussian", "correlated" or "rician" to fit that model and no
        other, or a whole model such as `PoissonGaussian(gain, intercept)`.
      seconds: The training time, including compilation. Without it or `steps`, a run takes 60 s
        from its first step, or with `init="auto"` a step count that depends on the data's size.
        0 returns `init` unchanged.
      steps: The step count, instead of a time. With `seed`, the run is then reproducible.
      seed: Seeds the weights, patches and probes.
      recipe: The network, estimator and optimiser. By default the noise selects the network.
      init: The initial weights: "random", "bundled", a model, or "auto" for the bundled ones
        unless a network or `slices` is given. By default "random", or for a sensor "auto".
      slices: Whether the network reads the neighbouring frames. From random weights it does by
        default in stacks along Z or T whose frames are correlated.
      loss: "sure", "r2r", "unsure", "gsure", "dip", or "mse", which `clean` implies; a `Loss`; or
        "MODULE:NAME" for one of your own.
      axes: A letter for each axis of the arrays, such as "NYX" or "YXC"; inferred by default.
      clean: The clean images, to train the supervised baseline.
      trust_sigma: Continue even if the data contradict `sigma` or `noise`.
      outliers: "auto" removes impulses first, "remove" spikes too, and "keep" neither.
      channels: "rgb" denoises three channels jointly, and "separate" each alone. With "auto" they
        are joint if the layout declares red, green and blue, and the data agree.
      checkpoints: Where to save the run periodically, and to resume it from.
      progress: Print the plan, and show a progress bar.
      callback: Called at the start, and whenever the held-out error is measured.
      sensor, **instrument: As for `reconstruct`, whose solver the model is then trained in. The
        loss is "splitting" or "equivariant", and `sigma` or `noise` describes the measurements.

    Returns:
      The model that had the lowest SURE (with `clean`, MSE) on pixels held out from training.

    Example:
      >>> noisy = np.random.default_rng(0).normal(100, 10, (64, 64))
      >>> recipe = jaxsure.Recipe(jaxsure.DnCNN(2, 4, "silu"), patch_size=16)
      >>> model = jaxsure.train(noisy, steps=100, recipe=recipe, progress=False)
      >>> bool(model.held_out_mse < 50)
      True
    """
    if sensor is None:
        reject_options("is not an argument of train, unless it has a sensor", **instrument)
    else:
        reason = "is for images, and does not apply to a sensor"
        reject_image_options(reason, trust_sigma, outliers, channels, slices)
        reject_options(reason, axes=axes, clean=clean, callback=callback)
    if init is None:
        init = "auto" if sensor else "random"
    noise_options = NoiseOptions(sigma, noise, trust_sigma, outliers, channels)
    config = TaskConfig(
        "train", noise_options, seconds, steps, seed, recipe, init, slices, loss, clean is not None
    )
    config.reject_unless_training(checkpoints=checkpoints, callback=callback)
    if sensor is not None:
        scan = Scan(noisy, sensor, seed, **instrument)
        return load_or_train_denoiser(
            scan, config, checkpoints, progress, select_measurement_noise(sigma, noise)
        )
    stacks = (NoisyStack.from_stack(stack, noise_options) for stack in iterate_stacks(noisy, axes))
    return train_on_stacks(stacks, config, axes, clean, checkpoints, progress, callback)


def reject_image_options(
    reason: str,
    trust_sigma: bool,
    outliers: str,
    channels: str,
    slices: bool | None,
) -> None:
    """Raises if one of these options, which only training on images uses, is not its default."""
    reject_options(
        reason,
        trust_sigma=trust_sigma or None,
        outliers=None if outliers == "auto" else outliers,
        channels=None if channels == "auto" else channels,
        slices=slices,
    )


def train_on_stacks(
    stacks: Iterable[NoisyStack],
    config: TaskConfig,
    axes: str | None = None,
    clean: Images | None = None,
    checkpoints: Checkpoints | None = None,
    progress: bool = True,
    callback: Callable[[Snapshot], None] | None = None,
    notify: Callable[[str], None] | None = warn_user,
) -> Model:
    """Samples the stacks, resolves the plan for their noise, and executes it.

    `axes` are those of `clean`. `notify` receives the note on a given level that is below the
    estimate.
    """
    network = config.network if config.pretrained is None else config.pretrained.network
    reservoir = Reservoir.from_stacks(
        stacks,
        _compute_reservoir_size(config),
        config.seed,
        True if reads_neighbouring_frames(network) else config.slices,
        None if clean is None else iterate_stacks(clean, axes),
    )
    # The budget includes estimating the noise, but not reading the files.
    start_time = time.monotonic() - reservoir.estimation_seconds
    data = TrainingSet.from_reservoir(reservoir, config.noise)
    if notify and data.level_note:
        notify(data.level_note)
    config = infer_v1_checkpoint_config(config, checkpoints, data.correlation_radii)
    plan = resolve_plan(config, data)
    if plan.action == "apply":
        if progress and devices.is_primary_process():
            print(plan.describe(), file=sys.stderr)
        return attach_noise_fit(plan.create_initial_model().select_layer(), data)
    if checkpoints:
        get_checkpoints = functools.partial(_bind_checkpoints, checkpoints, reservoir, config)
        plan = restore_stored_action(plan, config, data, get_checkpoints)
        checkpoints = get_checkpoints(plan)
    budget = Budget(plan.seconds, plan.steps, start_time)
    return execute_plan(plan, reservoir, budget, checkpoints, progress, callback)


def _bind_checkpoints(
    checkpoints: Checkpoints, reservoir: Reservoir, config: TaskConfig, plan: Plan
) -> Checkpoints:
    return checkpoints.with_plan(
        data=reservoir.digests,
        **plan.get_checkpoint_settings(),
        **config.noise.get_checkpoint_settings(),
    )


def _compute_reservoir_size(config: TaskConfig) -> int:
    """Returns the number of values to sample from the data."""
    if config.steps is not None:
        recipe = config.recipe
        pixel_count = float(config.steps * recipe.batch * recipe.patch**2)
    else:
        seconds = DEFAULT_SECONDS if config.seconds is None else config.seconds
        rate = (
            _ACCELERATOR_PIXELS_PER_SECOND if devices.has_accelerator() else _CPU_PIXELS_PER_SECOND
        )
        pixel_count = seconds * rate
    return max(MAX_VALUES_IN_MEMORY, int(pixel_count / _TARGET_EPOCH_COUNT))
