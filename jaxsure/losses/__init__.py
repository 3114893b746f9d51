"""Training losses. `Loss` defines their contract."""

from jaxsure import plugins
from jaxsure.losses.generalised import GSURE
from jaxsure.losses.interface import Example, Loss
from jaxsure.losses.pairs import DIP, MSE, R2R
from jaxsure.losses.remeasuring import Equivariant, Splitting
from jaxsure.losses.stein import SURE, UNSURE, SmoothedSURE

LOSSES: dict[str, type[Loss]] = {
    "sure": SURE,
    "smoothed_sure": SmoothedSURE,
    "r2r": R2R,
    "unsure": UNSURE,
    "gsure": GSURE,
    "splitting": Splitting,
    "equivariant": Equivariant,
    "mse": MSE,
    "dip": DIP,
}

__all__ = [
    "DIP",
    "GSURE",
    "LOSSES",
    "MSE",
    "R2R",
    "SURE",
    "UNSURE",
    "Equivariant",
    "Example",
    "Loss",
    "SmoothedSURE",
    "Splitting",
    "resolve_loss",
]


def resolve_loss(loss: str | Loss) -> Loss:
    """Returns an instance for a loss, a key of `LOSSES`, or the MODULE:NAME of a loss."""
    if isinstance(loss, str):
        return plugins.build_plugin("loss", loss, plugins.find_plugin("loss", loss, LOSSES), Loss)
    return plugins.build_plugin("loss", getattr(loss, "__name__", type(loss).__name__), loss, Loss)
