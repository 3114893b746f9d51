"""The configuration of a task, which flags and Python arguments both resolve to."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn

from jaxsure.divergence import ClosedForm
from jaxsure.errors import JaxsureError, require_choice, require_seed
from jaxsure.inference.model import Model
from jaxsure.io.models import bundled_model
from jaxsure.losses import MSE, SURE, Loss, resolve_loss
from jaxsure.networks import Hollow
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.models.distributions import Noise
from jaxsure.training.budget import Budget
from jaxsure.training.recipe import Recipe

INITS = ("auto", "bundled", "random")


def reject_options(reason: str, **options: object) -> None:
    """Raises "NAME `reason`" for the first option that is not None, since it would be ignored."""
    for name, value in options.items():
        if value is not None:
            raise JaxsureError(f"{name} {reason}")


def select_init[T](model: T | None, init: T | str | None) -> T | str:
    """Returns `TaskConfig.init` for a function that takes both `model` and `init`."""
    if model is None:
        return "auto" if init is None else init
    if init not in (None, "auto"):
        raise JaxsureError("init selects the initial weights, and cannot be combined with model")
    return model


def select_measurement_noise(
    sigma: float | None, noise: str | Noise | None
) -> str | Noise | float | None:
    """Returns the `noise` of `reconstruct` for a function that takes both `sigma` and `noise`."""
    if sigma is None:
        return noise
    if noise not in (None, "gaussian"):
        raise JaxsureError(
            f"sigma={sigma} means white Gaussian noise; give sigma or noise, not both"
        )
    return sigma


@dataclasses.dataclass(frozen=True, eq=False)
class TaskConfig:
    """A caller's options, validated against each other before any data are read.

    Attributes:
      init: One of `INITS`, or a model. For a run that does not train, any denoiser.
      supervised: Whether clean images accompany the data.
      uses_admm: Whether the measurements are reconstructed by plug-and-play ADMM, which does not
        adapt the bundled model by default.

    The other attributes are as for `train`. `recipe` and `loss` are converted to a `Recipe` and to
    a `Loss` or None.
    """

    task: Literal["train", "denoise", "reconstruct"]
    noise: NoiseOptions = dataclasses.field(default_factory=NoiseOptions)
    seconds: float | None = None
    steps: int | None = None
    seed: int = 0
    recipe: Any = None
    init: Any = "auto"
    slices: bool | None = None
    loss: Any = None
    supervised: bool = False
    uses_admm: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "recipe", self.recipe or Recipe())
        object.__setattr__(self, "loss", None if self.loss is None else resolve_loss(self.loss))
        require_seed(self.seed)
        if self.supervised != self.objective.supervised:
            raise JaxsureError("the loss mse needs the clean images, and no other loss takes them")
        if self.trains:
            Budget(self.seconds, self.steps)  # Validates both.
        if isinstance(self.init, str):
            self._check_named_init()
        elif self.trains and not isinstance(self.init, Model):
            raise JaxsureError(
                f"only a Model can be adapted, not a {type(self.init).__name__}; "
                "omit seconds and steps"
            )
        self.reject_unless_training(
            slices=self.slices, **dict.fromkeys(self.training_option_names, True)
        )
        if self.recipe.network is not None and self.pretrained is not None:
            self._check_pretrained_network()

    def _check_named_init(self) -> None:
        require_choice("init", self.init, INITS)
        if not self.trains and not self._starts_from_bundled:
            raise JaxsureError(
                "seconds is 0, but a network with random weights needs time to train"
            )

    def _check_pretrained_network(self) -> None:
        if self.recipe.network != self.pretrained.network:
            raise JaxsureError(
                f"network={type(self.recipe.network).__name__} differs from the network of the "
                "initial weights; omit it, or train with init=random"
            )

    @property
    def trains(self) -> bool:
        """Whether the run trains. `resolve_plan` may still find too little noise to train on."""
        if self.seconds is not None or self.steps is not None:
            return self.seconds != 0 or self.steps is not None
        if self.task == "train":
            return True
        if not isinstance(self.init, str):
            return False  # A given model is adapted only with an explicit budget.
        if self.training_option_names or self.slices or self.network is not None:
            return True
        if self.task == "denoise":
            return self.init != "auto"
        return self.init == "random" or not self.uses_admm

    def reject_unless_training(self, **options: object) -> None:
        """Raises if the run does not train and one of `options` is not None."""
        if not self.trains:
            reject_options("is for training, which needs positive seconds or steps", **options)

    @property
    def objective(self) -> Loss:
        """`loss`, or its default."""
        return self.loss or (MSE() if self.supervised else SURE())

    @property
    def network(self) -> nn.Module | None:
        """The network that the recipe names, or that its estimator implies."""
        if self.recipe.network is None and self.recipe.estimator == ClosedForm():
            return Hollow()
        return self.recipe.network

    @property
    def training_option_names(self) -> list[str]:
        """The non-default options that only training uses. Assessment also uses the estimator."""
        names = [
            field.name
            for field in dataclasses.fields(Recipe)
            if field.name != "estimator" and getattr(self.recipe, field.name) != field.default
        ]
        if self.loss is not None or self.supervised:
            names.append("loss")
        return names

    @property
    def pretrained(self) -> Any:
        """The denoiser to apply or to start from, or None for random weights."""
        if not isinstance(self.init, str):
            return self.init
        return bundled_model() if self._starts_from_bundled else None

    @property
    def _starts_from_bundled(self) -> bool:
        if self.init == "auto":
            return self.network is None and not (self.slices and self.trains)
        return self.init == "bundled"
