"""jaxsure ablate [--train=DIR --test=DIR] --output=DIR [--estimators=A,B --network=MODULE:NAME ...]

Compares divergence estimators, losses and networks over seeds, for denoising and for LDAMP. Every
combination of the list flags is run. The images are clean, from 0 to 255; without them, the sample
photographs are used. Writes results.csv, LaTeX tables, PDF figures and index.html. Finished runs in
the output directory are not repeated.
"""

import dataclasses
from collections.abc import Callable

from absl import flags

from jaxsure.ablation.config import STUDIES, AblationConfig
from jaxsure.ablation.grid import DEFAULT_DNCNN_OPTIONS, SUPERVISED
from jaxsure.ablation.results import summarize_results
from jaxsure.ablation.tables import build_table, render_text
from jaxsure.divergence import ESTIMATORS
from jaxsure.errors import JaxsureError
from jaxsure.jobs.ablate import ablate
from jaxsure.networks import NETWORKS
from jaxsure.program import check_output_paths, get_required_path

# The type of each list's items, and its help.
_LIST_FLAGS: dict[str, tuple[type, str]] = {
    "studies": (str, f"Any of {', '.join(STUDIES)}."),
    "estimators": (str, f"Any of {', '.join(ESTIMATORS)}, MODULE:NAME, or {SUPERVISED}."),
    "probes": (int, "Probe counts."),
    "distributions": (str, "Probe distributions: rademacher or gaussian."),
    "epsilons": (float, "Finite-difference steps, as fractions of sigma; 0.1 for monte_carlo."),
    "losses": (str, "Any of sure, smoothed_sure, r2r, unsure, gsure, mse, dip or MODULE:NAME."),
    "alphas": (float, "For r2r (0.3) and smoothed_sure (0.5): the added noise, over sigma."),
    "noises": (str, "Draw the training noise once, or have it redrawn at every step."),
    "precisions": (str, "The network's dtypes: float32 or bfloat16."),
    "network": (str, f"Any of {', '.join(NETWORKS)} or MODULE:NAME."),
    "activations": (str, "Activations, for the networks that take one."),
    "sigma": (float, "Levels of the noise to add, for denoising."),
    "seeds": (int, "Seeds of the weights, patches and probes; --seed draws the data's noise."),
    "rates": (float, "For ldamp: measurements per pixel."),
    "measurement_sigma": (float, "For ldamp: levels of the noise in the measurements."),
}
_SCALAR_FLAGS: dict[str, tuple[Callable[..., object], str]] = {
    "depth": (flags.DEFINE_integer, f"Network depth; {DEFAULT_DNCNN_OPTIONS['depth']} for dncnn."),
    "width": (flags.DEFINE_integer, f"Network width; {DEFAULT_DNCNN_OPTIONS['width']} for dncnn."),
    "batch_norm": (flags.DEFINE_boolean, "Use batch normalisation, in the networks that take it."),
    "steps": (flags.DEFINE_integer, "Training steps, for the comparison at equal steps."),
    "seconds": (
        flags.DEFINE_float,
        "Training time, for the comparison at equal time; by default the time that the first "
        "method takes for --steps. 0 skips that comparison.",
    ),
    "batch_size": (flags.DEFINE_integer, "Patches per step."),
    "patch_size": (flags.DEFINE_integer, "A patch's side length, for training and gradients."),
    "optimizer": (flags.DEFINE_string, "muon or adam."),
    "learning_rate": (flags.DEFINE_float, "The peak rate; by default it depends on the run."),
    "crop": (flags.DEFINE_integer, "The side length of the centre of each image that is scored."),
    "trials": (flags.DEFINE_integer, "Random draws for each bias and variance."),
    "points": (flags.DEFINE_integer, "The maximum number of points on a training curve."),
    "operator": (flags.DEFINE_string, "For ldamp: the kind of sensor, as in jaxsure measure."),
    "layers": (flags.DEFINE_integer, "For ldamp: the solver's iterations."),
    "solver": (flags.DEFINE_string, "For ldamp: auto, damp, dvamp or dit."),
}


def define_flags(flag_values: flags.FlagValues) -> None:
    for name, default, help_text in (
        ("output", "runs/ablation", "The directory for the results."),
        ("train", None, "Clean training images: a directory, a file or tfds:NAME[:SPLIT]."),
        ("test", None, "Clean test images, likewise."),
        ("shard", "0/1", "I/N: run part I of N. The last shard to finish writes the tables."),
    ):
        flags.DEFINE_string(name, default, help_text, flag_values=flag_values)
    for name, (_, help_text) in _LIST_FLAGS.items():
        default_text = ",".join(map(str, getattr(AblationConfig, name))) or None
        flags.DEFINE_list(name, default_text, help_text, flag_values=flag_values)
    for name, (define_flag, help_text) in _SCALAR_FLAGS.items():
        define_flag(name, getattr(AblationConfig, name), help_text, flag_values=flag_values)


def parse_config(flag_values: flags.FlagValues) -> AblationConfig:
    options = {
        field.name: flag_values[field.name].value for field in dataclasses.fields(AblationConfig)
    }
    for name, (item_type, _) in _LIST_FLAGS.items():
        try:
            options[name] = [item_type(item) for item in getattr(flag_values, name) or ()]
        except ValueError as error:
            raise JaxsureError(f"--{name} must be a list of numbers: {error}") from error
    return AblationConfig(**options)  # type: ignore[arg-type]


def run(flag_values: flags.FlagValues) -> None:
    check_output_paths(flag_values, [])
    results = ablate(
        flag_values.train,
        flag_values.test,
        get_required_path(flag_values, "output"),
        shard=flag_values.shard,
        report=flag_values.report,
        overwrite=flag_values.overwrite,
        **vars(parse_config(flag_values)),
    )
    if flag_values.shard == "0/1":
        summary = summarize_results(results)
        for study in results["study"].unique():
            print(render_text(build_table(summary, study)))
