"""jaxsure train DATA --output=MODEL [--sigma=S] [--seconds=T | --steps=N]

Trains a denoiser if DATA is a noisy image, a stack, a directory or tfds:NAME[:SPLIT]. Trains a
reconstruction if DATA is a measurement file, .npz or .mat. With --sensor, it adapts the bundled
model to an instrument's data. An interrupted run resumes when it is repeated.
"""

from pathlib import Path

from absl import flags

from jaxsure.cli import job_flags, measurement_flags, noise_flags
from jaxsure.jobs.train import train_from_files
from jaxsure.program import get_explicit_flags, get_required_path
from jaxsure.training.ldamp import LDAMP

_LDAMP_FLAGS = ("layers", "shared", "end_to_end", "images_per_step")


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The model file to write.", flag_values=flag_values)
    flags.DEFINE_string(
        "clean",
        None,
        "Clean copies of DATA, to train the supervised baseline by MSE.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "add_noise",
        None,
        "DATA is clean: add noise of this sigma, fixed for each image.",
        flag_values=flag_values,
    )
    noise_flags.define_noise_flags(flag_values)
    job_flags.define_image_flags(flag_values)
    job_flags.define_run_flags(flag_values, default_init="random")
    job_flags.define_logdir_flag(flag_values)
    measurement_flags.define_measurement_flags(flag_values)
    flags.DEFINE_integer(
        "layers",
        LDAMP.layers,
        "For measurements: LDAMP's iteration count.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean(
        "shared",
        LDAMP.shared,
        "One denoiser for all layers; --noshared for one each.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean(
        "end_to_end", LDAMP.end_to_end, "Train all the layers jointly.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "images_per_step",
        None,
        "For training through the solver; by default one per device.",
        flag_values=flag_values,
    )


def run(flag_values: flags.FlagValues, data: Path) -> None:
    ldamp_options = get_explicit_flags(flag_values, _LDAMP_FLAGS)
    train_from_files(
        data,
        get_required_path(flag_values, "output"),
        plan=LDAMP(**ldamp_options) if ldamp_options else None,
        **get_explicit_flags(flag_values, ("clean", "add_noise", "logdir")),
        **noise_flags.parse_noise_arguments(flag_values),
        **measurement_flags.parse_measurement_arguments(flag_values),
        **job_flags.parse_image_arguments(flag_values),
        **job_flags.parse_run_arguments(flag_values),
        **job_flags.parse_job_arguments(flag_values),
    )
