"""jaxsure denoise INPUT --output=PATH [--model=MODEL] [--sigma=S] [--seconds=T | --steps=N]

Denoises an image, a movie, a volume or a directory, and needs no other flag. It estimates the
noise, removes it with the bundled model or with --model, and prints a summary. With --seconds or
--steps, it first trains on INPUT. --report=page.html shows whether to trust the result. A directory
gives a directory with the same names. An interrupted run resumes when it is repeated.
"""

import sys
from pathlib import Path

from absl import flags

from jaxsure.cli import job_flags, noise_flags
from jaxsure.jobs.denoise import denoise_files
from jaxsure.jobs.output_types import REAL_DTYPES
from jaxsure.program import get_explicit_flags, get_required_path


def define_flags(flag_values: flags.FlagValues) -> None:
    job_flags.define_output_flags(flag_values, REAL_DTYPES)
    flags.DEFINE_integer(
        "flips",
        1,
        "Average over 1, 2, 4 or 8 flips, at a proportional cost in time.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "risk_map",
        None,
        "Plot the estimated error in this PNG, or directory of PNGs.",
        flag_values=flag_values,
    )
    noise_flags.define_noise_flags(flag_values)
    job_flags.define_image_flags(flag_values)
    job_flags.define_run_flags(flag_values, default_init="auto")
    job_flags.define_logdir_flag(flag_values)


def run(flag_values: flags.FlagValues, input: Path) -> None:
    model = job_flags.parse_model(flag_values)
    report = denoise_files(
        input,
        get_required_path(flag_values, "output"),
        model,
        **get_explicit_flags(flag_values, ("dtype", "format", "flips", "risk_map", "logdir")),
        **noise_flags.parse_noise_arguments(flag_values),
        **job_flags.parse_image_arguments(flag_values),
        **job_flags.parse_run_arguments(flag_values, model),
        **job_flags.parse_job_arguments(flag_values),
    )
    if report.failed:
        sys.exit(1)
