"""The flags that describe the noise in images."""

from pathlib import Path
from typing import Any

from absl import flags

from jaxsure.errors import JaxsureError
from jaxsure.io.images import read_images
from jaxsure.noise.estimation.fit import NOISE_KINDS
from jaxsure.noise.estimation.options import CHANNEL_MODES
from jaxsure.noise.models.distributions import Noise, PoissonGaussian, VarianceMap
from jaxsure.noise.preprocessing.outliers import OUTLIER_MODES
from jaxsure.program import get_explicit_flags


def define_noise_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_float(
        "sigma",
        None,
        "The RMS noise level, in the file's units; estimated by default.",
        flag_values=flag_values,
    )
    flags.DEFINE_enum(
        "noise",
        None,
        NOISE_KINDS,
        "Fit this noise model; rician also removes the bias of a magnitude image.",
        flag_values=flag_values,
    )
    define_noise_model_flags(flag_values)
    flags.DEFINE_enum(
        "outliers",
        "auto",
        OUTLIER_MODES,
        "auto removes impulses and ripple; remove also removes hot pixels and spikes.",
        flag_values=flag_values,
    )
    define_channels_flag(flag_values)
    flags.DEFINE_boolean(
        "slices",
        None,
        "Train a hollow network that reads the neighbouring frames.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean(
        "trust_sigma",
        False,
        "Use the given noise even if the data contradict it.",
        flag_values=flag_values,
    )


def define_noise_model_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_float(
        "gain",
        None,
        "The noise model: a pixel of mean y has variance gain*y + intercept.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "intercept",
        None,
        "With --gain; 0 by default, and negative for data with a pedestal.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "variance_map",
        None,
        "The noise model: an image of each pixel's variance.",
        flag_values=flag_values,
    )


def define_channels_flag(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_enum(
        "channels",
        "auto",
        CHANNEL_MODES,
        "rgb denoises three channels jointly, separate each alone; auto is rgb for colour.",
        flag_values=flag_values,
    )


def parse_noise_arguments(flag_values: flags.FlagValues) -> dict[str, Any]:
    names = ("sigma", "outliers", "channels", "slices", "trust_sigma")
    return {"noise": parse_noise_model(flag_values), **get_explicit_flags(flag_values, names)}


def parse_noise_model(flag_values: flags.FlagValues) -> str | Noise | None:
    """Returns the `noise` argument that --noise, --gain or --variance_map stands for."""
    if flag_values.intercept is not None and flag_values.gain is None:
        raise JaxsureError(f"--intercept={flag_values.intercept:g} is incomplete; give --gain too")
    names = list(get_explicit_flags(flag_values, ("noise", "gain", "variance_map")))
    if flag_values.gain is not None and flag_values.noise == "poisson_gaussian":
        names.remove("noise")  # It only names the model that --gain gives.
    if len(names) > 1:
        raise JaxsureError(f"--{names[0]} and --{names[1]} both set the noise model; give one")
    if flag_values.gain is not None:
        return PoissonGaussian(flag_values.gain, flag_values.intercept or 0.0)
    if flag_values.variance_map:
        return VarianceMap(read_images(Path(flag_values.variance_map))[0].get_frames()[0])
    return flag_values.noise
