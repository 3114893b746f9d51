"""Expands an ablation's options into the distinct cells of its grid."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn

from jaxsure import plugins
from jaxsure.ablation.config import AblationConfig
from jaxsure.ablation.inspection import find_receptive_radius
from jaxsure.api.factories import make_network
from jaxsure.divergence import ESTIMATORS, Estimator, Exact, HutchPlusPlus
from jaxsure.errors import JaxsureError
from jaxsure.inference.capabilities import select_estimator
from jaxsure.losses import LOSSES, MSE, SURE, Loss
from jaxsure.networks import NETWORKS, DnCNN, build_network
from jaxsure.training.recipe import Recipe

# In the list of estimators, this stands for the loss "mse".
SUPERVISED = "supervised"
# The paper's 17 layers of 64 channels would take days on a CPU.
DEFAULT_DNCNN_OPTIONS = {"depth": 4, "width": 16}
_MIN_HUTCHPP_PROBES = 3
# The option that lists the values of each optional field of `Method`.
_METHOD_OPTIONS = {
    "alpha": "alphas",
    "estimator": "estimators",
    "probes": "probes",
    "distribution": "distributions",
    "epsilon": "epsilons",
}
_logger = logging.getLogger(__name__)


class Condition(NamedTuple):
    """The settings that are held fixed while methods are compared."""

    network: str
    activation: str | None
    sigma: float
    rate: float | None


class Method(NamedTuple):
    """The settings that are compared. One that the loss or the estimator does not take is None."""

    loss: str
    alpha: float | None = None
    estimator: str | None = None
    probes: int | None = None
    distribution: str | None = None
    epsilon: float | None = None
    precision: str = "float32"
    noise: str = "once"


class Cell(NamedTuple):
    """One point of the grid, with the objects that its settings name. It runs once per seed."""

    study: str
    condition: Condition
    method: Method
    loss: Loss
    recipe: Recipe


def build_grid(config: AblationConfig, channels: int) -> list[Cell]:
    """Returns the cells, grouped by study and condition. Each group starts with its baseline."""
    cells = []
    networks = _build_networks(config)
    for study, (labels, network) in itertools.product(dict.fromkeys(config.studies), networks):
        levels: Sequence[tuple[float, float | None]] = [(sigma, None) for sigma in config.sigma]
        if study == "ldamp":
            levels = list(itertools.product(config.measurement_sigma, config.rates))
        methods = _build_methods(config, network, channels)
        for level, (method, loss, recipe) in itertools.product(dict.fromkeys(levels), methods):
            if _applies_to_study(study, method, loss):
                cells.append(Cell(study, Condition(*labels, *level), method, loss, recipe))
    if not cells:
        raise JaxsureError(
            "the grid is empty: the study value needs the loss sure, gradient an unsupervised "
            f"loss, and hutchpp at least {_MIN_HUTCHPP_PROBES} probes"
        )
    _log_unused_options(config, cells)
    return cells


def _build_networks(config: AblationConfig) -> list[tuple[tuple[str, str | None], nn.Module]]:
    """Returns each (name, activation) with its network. Options go to those that take them."""
    requested = {"depth": config.depth, "width": config.width, "batch_norm": config.batch_norm}
    activations: Sequence[str | None] = config.activations or (None,)
    networks = {}
    accepted_names: set[str] = set()
    for name, plugin in _resolve_plugins("network", config.network, NETWORKS).items():
        accepted_names |= plugins.get_option_names(plugin)
        for activation in activations:
            options = _select_options(plugin, {**requested, "activation": activation})
            if plugin is DnCNN:
                options = DEFAULT_DNCNN_OPTIONS | options
            networks[name, options.get("activation")] = (
                make_network(name, **options)
                if name in NETWORKS
                else build_network(name, plugin, **options)
            )
    for option, value in (*requested.items(), ("activation", config.activations or None)):
        if value is not None and option not in accepted_names:
            names = ", ".join(dict.fromkeys(name for name, _ in networks))
            raise JaxsureError(f"{option}={value} does not apply to {names}")
    return list(networks.items())


def _build_methods(
    config: AblationConfig, network: nn.Module, channels: int
) -> list[tuple[Method, Loss, Recipe]]:
    """Returns the distinct methods for one network, with any supervised ones first."""
    methods = {}
    for noise, precision in itertools.product(config.noises, config.precisions):
        for method, loss, estimator in _iterate_losses_and_estimators(config):
            if estimator == Exact():
                estimator = Exact(find_receptive_radius(network, channels))
            recipe = Recipe(
                network,
                select_estimator(network, estimator),
                optimizer=config.optimizer,
                learning_rate=config.learning_rate,
                batch_size=config.batch_size,
                patch_size=config.patch_size,
                precision=precision,
                allow_jvp_on_kinks=True,
                validations=config.points,
            )
            method = method._replace(precision=precision, noise=noise)
            methods[method] = (method, loss, recipe)
    return sorted(methods.values(), key=lambda entry: not entry[1].supervised)


def _iterate_losses_and_estimators(
    config: AblationConfig,
) -> Iterator[tuple[Method, Loss, Estimator | None]]:
    if SUPERVISED in config.estimators:
        yield Method("mse"), MSE(), None
    estimators = list(_iterate_estimators(config))
    alphas: Sequence[float | None] = config.alphas or (None,)
    losses = _resolve_plugins("loss", config.losses, LOSSES)
    for (name, plugin), alpha in itertools.product(losses.items(), alphas):
        options = _select_options(plugin, {"alpha": alpha})
        loss = plugins.build_plugin("loss", name, plugin, Loss, **options)
        options = _get_effective_options(plugin, loss, ["alpha"])
        if loss.remeasures:
            raise JaxsureError(f"the loss {name} trains through ADMM, which no study runs")
        if not loss.uses_estimator:
            yield Method(name, **options), loss, None
            continue
        for fields, estimator in estimators:
            yield Method(name, **options, **fields), loss, estimator


def _iterate_estimators(config: AblationConfig) -> Iterator[tuple[dict[str, Any], Estimator]]:
    """Yields each estimator, with its fields of `Method`."""
    epsilons: Sequence[float | None] = config.epsilons or (None,)
    combinations = list(itertools.product(config.probes, config.distributions, epsilons))
    specifications = [entry for entry in config.estimators if entry != SUPERVISED]
    for name, plugin in _resolve_plugins("estimator", specifications, ESTIMATORS).items():
        for probes, distribution, epsilon in combinations:
            if plugin is HutchPlusPlus and probes in range(1, _MIN_HUTCHPP_PROBES):
                continue
            requested = {"probes": probes, "distribution": distribution, "epsilon": epsilon}
            options = _select_options(plugin, requested)
            estimator = plugins.build_plugin("estimator", name, plugin, Estimator, **options)
            options = _get_effective_options(plugin, estimator, requested)
            yield {"estimator": name, **options}, estimator


def _applies_to_study(study: str, method: Method, loss: Loss) -> bool:
    if study == "training":
        return True
    if method.noise != "once":
        return False
    if study == "value":  # It measures the estimator alone.
        return loss == SURE()
    return study == "ldamp" or not loss.supervised  # The supervised gradient is the reference.


def _log_unused_options(config: AblationConfig, cells: Sequence[Cell]) -> None:
    """These are not errors, so that flags can narrow the grid of a flagfile."""
    for field, option in _METHOD_OPTIONS.items():
        if config.is_changed(option) and all(getattr(c.method, field) is None for c in cells):
            _logger.warning("No run in this grid takes the option %s", option)
    for study in set(config.studies) - {cell.study for cell in cells}:
        _logger.warning("The study %s is skipped, as it applies to none of these losses", study)
    if "hutchpp" in config.estimators and min(config.probes) < _MIN_HUTCHPP_PROBES:
        _logger.info("hutchpp is skipped below %d probes", _MIN_HUTCHPP_PROBES)


def _resolve_plugins(
    role: str, specifications: Sequence[object], built_in: Mapping[str, object]
) -> dict[str, object]:
    """Returns each class or instance by the name that the results use for it."""
    resolved: dict[str, object] = {}
    for specification in specifications:
        if isinstance(specification, str):
            resolved[specification] = plugins.find_plugin(role, specification, built_in)
            continue
        name = describe_plugin(specification)
        resolved[f"{name} #{len(resolved) + 1}" if name in resolved else name] = specification
    return resolved


def describe_plugin(plugin: object) -> str:
    """Returns its class name, with a dataclass instance's scalar fields that are not defaults."""
    if isinstance(plugin, type):
        return plugin.__name__
    arguments = [
        f"{field.name}={value!r}"
        for field in (dataclasses.fields(plugin) if dataclasses.is_dataclass(plugin) else ())
        if isinstance(value := getattr(plugin, field.name), int | float | str)
        and value != field.default
    ]
    return type(plugin).__name__ + (f"({', '.join(arguments)})" if arguments else "")


def _get_effective_options(
    plugin: object, instance: object, names: Iterable[str]
) -> dict[str, Any]:
    """Returns the values in `instance`, defaults included, of the options that `plugin` takes."""
    return _select_options(plugin, {name: getattr(instance, name, None) for name in names})


def _select_options(plugin: object, options: Mapping[str, object]) -> dict[str, Any]:
    """Returns those `options` that are not None and that `plugin` takes."""
    names = plugins.get_option_names(plugin)
    return {name: value for name, value in options.items() if name in names and value is not None}
