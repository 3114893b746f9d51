"""Estimators of the divergence tr J of a function, behind one interface."""

from jaxsure.divergence.closed_form import ClosedForm
from jaxsure.divergence.coloured import Exact, Probing
from jaxsure.divergence.hutchpp import HutchPlusPlus
from jaxsure.divergence.independent import Antithetic, Extrapolated, Hutchinson, MonteCarlo
from jaxsure.divergence.interface import Denoiser, Divergence, Estimator, Jacobian

ESTIMATORS: dict[str, type[Estimator]] = {
    "monte_carlo": MonteCarlo,
    "antithetic": Antithetic,
    "extrapolated": Extrapolated,
    "hutchinson": Hutchinson,
    "probing": Probing,
    "hutchpp": HutchPlusPlus,
    "exact": Exact,
    "closed_form": ClosedForm,
}

__all__ = [
    "ESTIMATORS",
    "Antithetic",
    "ClosedForm",
    "Denoiser",
    "Divergence",
    "Estimator",
    "Exact",
    "Extrapolated",
    "HutchPlusPlus",
    "Hutchinson",
    "Jacobian",
    "MonteCarlo",
    "Probing",
]
