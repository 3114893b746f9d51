"""Flags that several commands share, and their conversion to the keyword arguments of a job."""

import dataclasses
from pathlib import Path
from typing import Any

from absl import flags

from jaxsure.api.config import INITS
from jaxsure.inference.model import Model
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.io.models import load_model
from jaxsure.losses import LOSSES
from jaxsure.program import get_explicit_flags, get_invocation, reject_flags
from jaxsure.program.host_flags import define_host_flags
from jaxsure.program.recipe_flags import (
    NETWORK_FLAGS,
    define_training_flags,
    parse_network,
    parse_recipe,
)

# Flags that name files which the command reads, and passes to the job as objects.
_INPUT_FILE_FLAGS = ("model", "variance_map")


def parse_job_arguments(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Returns the arguments that every job takes."""
    paths = [getattr(flag_values, name, None) for name in _INPUT_FILE_FLAGS]
    input_paths = tuple(Path(path) for path in paths if path)
    return {
        "report": flag_values.report,
        "overwrite": flag_values.overwrite,
        "invocation": dataclasses.replace(get_invocation(), input_paths=input_paths),
    }


def define_image_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "axes",
        None,
        "A letter for each axis, such as TYX or YXC; along N, frames are unrelated.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "dataset",
        None,
        "The array to read from an HDF5 or Zarr file that holds several.",
        flag_values=flag_values,
    )


def parse_image_arguments(flag_values: flags.FlagValues) -> dict[str, Any]:
    return get_explicit_flags(flag_values, ("axes", "dataset"))


def define_output_flags(flag_values: flags.FlagValues, dtypes: tuple[str, ...]) -> None:
    """Defines the flags of a command that applies a model and writes images."""
    flags.DEFINE_string("output", None, "The file or directory to write.", flag_values=flag_values)
    flags.DEFINE_string("model", None, "A file from jaxsure train.", flag_values=flag_values)
    flags.DEFINE_enum("dtype", None, dtypes, "The output's pixel type.", flag_values=flag_values)
    flags.DEFINE_string(
        "format",
        None,
        "For an output directory: the files' suffix, such as tif or nii.gz.",
        flag_values=flag_values,
    )


def parse_model(flag_values: flags.FlagValues) -> Model | None:
    if not flag_values.model:
        return None
    if ":" in (flag_values.network or ""):  # The file does not store a user's network class.
        return load_model(flag_values.model, parse_network(flag_values))
    reject_flags(flag_values, ("network", *NETWORK_FLAGS), "is set by the model")
    return load_model(flag_values.model)


def define_run_flags(flag_values: flags.FlagValues, default_init: str) -> None:
    """Defines the flags of a command that can train."""
    define_training_flags(flag_values)
    flags.DEFINE_enum(
        "init",
        default_init,
        INITS,
        "The initial weights; auto is bundled unless a network is named.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "loss",
        None,
        f"{', '.join(LOSSES)} or MODULE:NAME; sure by default. mse needs --clean.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "checkpoint_seconds",
        Checkpoints.seconds,
        "The interval between training checkpoints.",
        flag_values=flag_values,
    )
    define_host_flags(flag_values)


def define_logdir_flag(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "logdir",
        None,
        "Log a denoiser's held-out error here, for TensorBoard and as JSON Lines.",
        flag_values=flag_values,
    )


def parse_run_arguments(
    flag_values: flags.FlagValues, model: Model | None = None
) -> dict[str, Any]:
    """Imports every MODULE:NAME, so that a mistake in one is reported before any work."""
    names = ("seconds", "steps", "seed", "init", "loss", "checkpoint_seconds")
    recipe = parse_recipe(flag_values, model.network if model else None)
    return {"recipe": recipe, **get_explicit_flags(flag_values, names)}
