"""jaxsure noise INPUT [--output=FIGURE.png]

Fits a noise model to an image, a stack or a directory, and prints it. The figure shows the variance
against brightness, and the autocorrelation.
"""

from pathlib import Path

from absl import flags

from jaxsure.cli import job_flags, noise_flags
from jaxsure.jobs.noise import fit_noise_in_files
from jaxsure.noise.estimation.fit import NOISE_KINDS
from jaxsure.program import get_explicit_flags


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "Plot the fit in this PNG.", flag_values=flag_values)
    flags.DEFINE_enum(
        "noise",
        None,
        NOISE_KINDS,
        "Fit this model instead of selecting one.",
        flag_values=flag_values,
    )
    noise_flags.define_channels_flag(flag_values)
    job_flags.define_image_flags(flag_values)


def run(flag_values: flags.FlagValues, input: Path) -> None:
    report = fit_noise_in_files(
        input,
        **get_explicit_flags(flag_values, ("output", "noise", "channels")),
        **job_flags.parse_image_arguments(flag_values),
        **job_flags.parse_job_arguments(flag_values),
    )
    channels = report.noise.channels
    for index, channel in enumerate(channels):
        print(f"Channel {index}: {channel.describe()}" if len(channels) > 1 else channel.describe())
