"""The options of an ablation."""

import dataclasses
import numbers
from collections.abc import Sequence

import numpy as np

from jaxsure.divergence import Estimator
from jaxsure.errors import (
    JaxsureError,
    require_choice,
    require_count,
    require_non_negative,
    require_positive,
    require_seed,
)
from jaxsure.losses import Loss
from jaxsure.networks import NetworkLike
from jaxsure.reconstruction.solvers.amp import DEFAULT_ITERATIONS

STUDIES = ("value", "gradient", "training", "ldamp")
NOISE_MODES = ("once", "redrawn")
_LDAMP_OPTIONS = ("operator", "rates", "measurement_sigma", "layers", "solver")
_MIN_CROP = 16


@dataclasses.dataclass(frozen=True, eq=False)
class AblationConfig:
    """The fields are the flags of `jaxsure ablate`. A sequence may be given as a single value."""

    studies: Sequence[str] = ("value", "gradient", "training")
    seeds: Sequence[int] = (0, 1, 2)
    seed: int = 0
    sigma: Sequence[float] = (25.0,)

    network: Sequence[str | NetworkLike] = ("dncnn",)
    activations: Sequence[str] = ()
    depth: int | None = None
    width: int | None = None
    batch_norm: bool | None = None

    losses: Sequence[str | Loss] = ("sure",)
    alphas: Sequence[float] = ()
    estimators: Sequence[str | Estimator] = (
        "monte_carlo",
        "hutchinson",
        "probing",
        "hutchpp",
        "exact",
    )
    probes: Sequence[int] = (1,)
    distributions: Sequence[str] = ("rademacher",)
    epsilons: Sequence[float] = ()
    precisions: Sequence[str] = ("float32",)
    noises: Sequence[str] = ("once",)

    steps: int = 600
    seconds: float | None = None
    batch_size: int = 4
    patch_size: int = 32
    optimizer: str = "muon"
    learning_rate: float | None = None
    crop: int = 128
    trials: int = 32
    points: int = 8

    operator: str = "fast_jl"
    rates: Sequence[float] = (0.2,)
    measurement_sigma: Sequence[float] = (1.0,)
    layers: int = DEFAULT_ITERATIONS
    solver: str = "auto"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(field.default, tuple):
                items = _convert_to_tuple(getattr(self, field.name))
                if field.default and not items:
                    raise JaxsureError(f"{field.name} must not be empty")
                if field.type == Sequence[float]:
                    items = tuple(_convert_to_float(field.name, item) for item in items)
                object.__setattr__(self, field.name, items)
        self._validate()

    def _validate(self) -> None:
        for study in self.studies:
            require_choice("studies", study, STUDIES)
        for mode in self.noises:
            require_choice("noises", mode, NOISE_MODES)
        for seed in (self.seed, *self.seeds):
            require_seed(seed)
        if len(set(self.seeds)) < len(self.seeds):
            raise JaxsureError(f"seeds must be distinct, not {list(self.seeds)}")
        for sigma in self.sigma:
            require_positive("sigma", sigma)
        for sigma in self.measurement_sigma:
            require_non_negative("measurement_sigma", sigma)
        if self.seconds is not None:
            require_non_negative("seconds", self.seconds)
        for name in ("steps", "points", "layers"):
            require_count(name, getattr(self, name))
        require_count("trials", self.trials, minimum=2)
        require_count("crop", self.crop, minimum=_MIN_CROP)
        if "ldamp" not in self.studies:
            for name in filter(self.is_changed, _LDAMP_OPTIONS):
                raise JaxsureError(f"{name} applies only to the study ldamp; add it to studies")
        elif set(self.studies) == {"ldamp"} and self.is_changed("sigma"):
            raise JaxsureError("sigma does not apply to the study ldamp; use measurement_sigma")

    def is_changed(self, name: str) -> bool:
        """Returns whether the option `name` differs from its default."""
        return getattr(self, name) != getattr(AblationConfig, name)


def _convert_to_tuple(option: object) -> tuple[object, ...]:
    """Also converts NumPy scalars, which JSON cannot encode."""
    items = option if isinstance(option, list | tuple | range | np.ndarray) else [option]
    return tuple(item.item() if isinstance(item, np.generic) else item for item in items)


def _convert_to_float(name: str, number: object) -> float:
    """Makes 25 and 25.0 the same setting, so that Python and the command share finished runs."""
    if not isinstance(number, numbers.Real):
        raise JaxsureError(f"{name} must hold numbers, not {number!r}")
    return float(number)
