"""Readable names for the methods and conditions of an ablation."""

from jaxsure.ablation.grid import Condition, Method

BUDGET_LABELS = {"steps": "equal steps", "time": "equal time"}
_DISPLAY_NAMES = {
    "antithetic": "Antithetic",
    "closed_form": "Closed form",
    "dip": "DIP",
    "dncnn": "DnCNN",
    "exact": "Exact",
    "extrapolated": "Extrapolated",
    "gsure": "GSURE",
    "hollow": "Hollow",
    "hourglass": "Hourglass",
    "hutchinson": "Hutchinson",
    "hutchpp": "Hutch++",
    "informed": "Informed U-Net",
    "monte_carlo": "Monte Carlo",
    "mse": "Supervised",
    "probing": "Probing",
    "r2r": "R2R",
    "smoothed_sure": "Smoothed SURE",
    "unet": "U-Net",
    "unsure": "UNSURE",
}
_ACTIVATION_NAMES = {"relu": "ReLU", "silu": "SiLU", "gelu": "GELU"}


def format_method(method: Method) -> str:
    """Returns a label such as "Monte Carlo, 4 probes, ε = 0.1σ", which omits the defaults."""
    parts = [] if method.loss == "sure" else [_get_display_name(method.loss)]
    if method.alpha is not None:
        parts.append(f"α = {method.alpha:g}")
    if method.estimator is not None:
        parts.append(_get_display_name(method.estimator))
    if method.probes not in (None, 1):
        parts.append(f"{method.probes:g} probes")
    if method.epsilon is not None:
        parts.append(f"ε = {method.epsilon:g}σ")
    if method.distribution == "gaussian":
        parts.append("Gaussian probes")
    if method.precision != "float32":
        parts.append(method.precision)
    if method.noise != "once":
        parts.append("redrawn noise")
    return ", ".join(parts)


def format_condition(condition: Condition) -> str:
    """Returns a label such as "DnCNN, ReLU, σ = 25"."""
    parts = [_get_display_name(condition.network)]
    if condition.activation is not None:
        parts.append(_ACTIVATION_NAMES.get(condition.activation, condition.activation))
    if condition.rate is not None:
        parts.append(f"{100 * condition.rate:g}% sampling")
    return ", ".join([*parts, f"σ = {condition.sigma:g}"])


def _get_display_name(name: str) -> str:
    return _DISPLAY_NAMES.get(name, name)
