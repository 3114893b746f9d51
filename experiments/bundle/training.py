"""The flags and the training call that the bundled weights' recipes share."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from absl import flags
from jaxtyping import PyTree

from jaxsure.io.checkpoints import Checkpoints, compute_fingerprint
from jaxsure.io.metrics import log_metrics
from jaxsure.program import log_message
from jaxsure.training.budget import Budget
from jaxsure.training.loop import Progress, Trainer

_CHECKPOINT_SECONDS = 60
_VALIDATION_COUNT = 12
# A checkpoint resumes only under the same values of these flags, where a recipe has them.
_PLAN_FLAGS = (
    *("train", "teacher", "drawings", "textures", "images", "dataset_seed", "hard_fraction"),
    *("steps", "seconds", "batch_size", "patch_size", "learning_rate", "weight_decay", "seed"),
    *("denoiser", "clean_weight"),
)


def define_flags(flag_values: flags.FlagValues, batch_size: int, learning_rate: float) -> None:
    flags.DEFINE_string(
        "start", None, "Weights to start from, instead of random ones.", flag_values=flag_values
    )
    flags.DEFINE_integer("steps", None, "The number of training steps.", flag_values=flag_values)
    flags.DEFINE_float(
        "seconds", None, "The training time, as an alternative to --steps.", flag_values=flag_values
    )
    flags.DEFINE_integer("batch_size", batch_size, "Examples per step.", flag_values=flag_values)
    flags.DEFINE_float(
        "learning_rate", learning_rate, "The peak learning rate.", flag_values=flag_values
    )
    flags.DEFINE_float(
        "weight_decay", 0.03, "Muon's decoupled weight decay.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "workers", 1, "The number of simulation processes.", flag_values=flag_values
    )


def train_weights(
    flag_values: flags.FlagValues,
    name: str,
    trainer: Trainer,
    variables: PyTree,
    get_batch: Callable[[int], PyTree],
    validate: Callable[[PyTree], float],
    **common_options: PyTree,
) -> Progress:
    """Trains in the subdirectory `name` of --output, and resumes from there.

    It returns the last weights, since the held-out loss is too noisy to rank the late ones.
    """
    directory = Path(flag_values.output, name)
    validated: list[Progress] = []

    def report_progress(progress: Progress) -> None:
        if progress.variables is not None:
            validated[:] = [progress]
            step, seconds, loss = progress.step, progress.seconds, progress.risk
            log_message(f"Step {step}, {seconds:.0f} s: held-out loss {loss:.5f}")
            log_metrics(directory / "metrics", step, {"held_out_loss": loss})

    plan = {flag: flag_values[flag].value for flag in _PLAN_FLAGS if flag in flag_values}
    checkpoints = Checkpoints(directory, _CHECKPOINT_SECONDS)
    best = trainer.fit(
        variables,
        get_batch,
        validate,
        Budget(flag_values.seconds, flag_values.steps),
        flag_values.seed,
        report_progress,
        validations=_VALIDATION_COUNT,
        checkpoints=checkpoints.with_plan(start=compute_fingerprint(variables), **plan),
        **common_options,
    )
    return validated[-1] if validated else best


def convert_to_float16(variables: PyTree) -> PyTree:
    """Halves the size of a weights file, which is stored in the repository."""
    return jax.tree.map(lambda weight: np.asarray(weight, np.float16), variables)
