"""The flags of a training budget and a `Recipe`."""

import flax.linen as nn
from absl import flags

from jaxsure.api.factories import make_estimator, make_network
from jaxsure.divergence import ESTIMATORS
from jaxsure.inference.capabilities import select_estimator
from jaxsure.networks import NETWORKS
from jaxsure.program.flag_access import get_explicit_flags, parse_integer_pair
from jaxsure.training.recipe import Recipe, create_default_unet

NETWORK_FLAGS = ("width", "depth", "levels", "activation", "batch_norm", "hole")
_ESTIMATOR_FLAGS = ("probes", "distribution", "epsilon", "radius")
# These have the names of `Recipe`'s fields.
RECIPE_FLAGS = (
    "optimizer",
    "learning_rate",
    "batch_size",
    "patch_size",
    "precision",
    "allow_jvp_on_kinks",
)


def define_training_flags(flag_values: flags.FlagValues) -> None:
    """Defines --seconds, --steps, and the flags that `parse_recipe` reads."""
    flags.DEFINE_float(
        "seconds", None, "Training time, including compilation.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "steps", None, "Train for this many steps instead, reproducibly.", flag_values=flag_values
    )
    _define_network_flags(flag_values)
    _define_estimator_flags(flag_values)
    flags.DEFINE_string("optimizer", Recipe.optimizer, "muon or adam.", flag_values=flag_values)
    flags.DEFINE_float(
        "learning_rate",
        None,
        "The peak rate; by default it depends on the optimizer and the budget.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "batch_size",
        None,
        "Patches per step, over all devices; by default it depends on the device.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "patch_size",
        None,
        "A patch's side length: 48 on a CPU, 64 on accelerators.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "precision",
        Recipe.precision,
        "The network's dtype: float32 or bfloat16.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean(
        "allow_jvp_on_kinks",
        False,
        "For ablations: train a ReLU network on a jvp, which does not converge.",
        flag_values=flag_values,
    )


def _define_network_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "network",
        None,
        f"{', '.join(NETWORKS)} or MODULE:NAME; by default it depends on the noise.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "width",
        None,
        "Feature channels: 32 for unet, 48 for hollow, 64 for dncnn; fewer in a short run.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "depth",
        None,
        "Blocks per side for unet (1), or layers for hollow (2) or dncnn (17).",
        flag_values=flag_values,
    )
    flags.DEFINE_integer("levels", None, "Resolutions of unet (2).", flag_values=flag_values)
    flags.DEFINE_string(
        "activation",
        None,
        "For dncnn: relu (the default), silu, gelu or softplus.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean(
        "batch_norm", None, "For dncnn: use batch normalisation.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "hole",
        None,
        "For hollow: the blind spot's radii, ROWS,COLUMNS; by default the correlation radii.",
        flag_values=flag_values,
    )


def _define_estimator_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "divergence",
        None,
        f"{', '.join(ESTIMATORS)} or MODULE:NAME; by default it depends on the network.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer("probes", None, "The estimator's probe count.", flag_values=flag_values)
    flags.DEFINE_string(
        "distribution",
        None,
        "Of the probes: rademacher (the default) or gaussian.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "epsilon",
        None,
        "The step of monte_carlo, as a fraction of sigma (0.1).",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "radius",
        None,
        "For exact; by default the network's receptive radius.",
        flag_values=flag_values,
    )


def parse_recipe(flag_values: flags.FlagValues, model_network: nn.Module | None = None) -> Recipe:
    """Returns the recipe. Given the network of a loaded model, the recipe names no network."""
    network = parse_network(flag_values) if model_network is None else None
    name = flag_values.divergence
    estimator_options = get_explicit_flags(flag_values, _ESTIMATOR_FLAGS)
    if estimator_options and name is None:
        default_estimator = select_estimator(model_network or network or create_default_unet())
        name = next(name for name, cls in ESTIMATORS.items() if cls is type(default_estimator))
    estimator = None if name is None else make_estimator(name, **estimator_options)
    return Recipe(network, estimator, **get_explicit_flags(flag_values, RECIPE_FLAGS))


def parse_network(flag_values: flags.FlagValues) -> nn.Module | None:
    """Returns None if no flag describes the network, which is then selected from the noise."""
    options = get_explicit_flags(flag_values, NETWORK_FLAGS)
    if not (flag_values.network or options):
        return None
    if "hole" in options:
        options["hole"] = parse_integer_pair("hole", options["hole"], minimum=0)
    implies_hollow = flag_values.divergence == "closed_form" or "hole" in options
    return make_network(flag_values.network or ("hollow" if implies_hollow else "unet"), **options)
