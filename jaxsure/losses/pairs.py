"""Losses that compare the output with a target, and need no divergence."""

import dataclasses

from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxsure.divergence import Denoiser
from jaxsure.errors import require_positive
from jaxsure.losses.interface import Example, Loss


@dataclasses.dataclass(frozen=True)
class R2R(Loss):
    """Recorrupted-to-Recorrupted: ‖f(y + αn) − (y − n/α)‖², where n is drawn like the noise.

    For Gaussian noise the input's noise and the target's are independent, so up to a constant its
    mean is the true error at √(1 + α²) times the data's sigma. The input is divided by that factor,
    so the trained network applies to y itself. It needs the correct covariance. See Pang, Zheng,
    Quan and Ji (2021).

    It is averaged over n and −n. That cancels the large term n·f/α, and leaves a central
    difference instead of the divergence, whose gradient accounts for the kinks of a ReLU.

    Attributes:
      alpha: α. A small value gives a noisy gradient, and a large one trains at a lower SNR.
    """

    alpha: float = 0.3
    uses_estimator = False

    def __post_init__(self) -> None:
        require_positive("alpha", self.alpha)

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "*shape"], PyTree]:
        y, alpha = example.noisy, self.alpha
        total_sigma = (1 + alpha**2) ** 0.5
        added_noise = example.noise.sample(key, y) - y

        def compute_error(n: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
            return (total_sigma * fn((y + alpha * n) / total_sigma) - (y - n / alpha)) ** 2

        error = (compute_error(added_noise) + compute_error(-added_noise)) / 2
        return error - example.noise.variance(y) * (1 + alpha**-2), state


@dataclasses.dataclass(frozen=True)
class MSE(Loss):
    """‖f(y) − x‖² against the clean image x: the supervised baseline."""

    supervised = takes_added_noise = True
    uses_estimator = uses_level = False

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "*shape"], PyTree]:
        return (fn(example.noisy) - example.clean) ** 2, state


@dataclasses.dataclass(frozen=True)
class DIP(Loss):
    """‖f(y) − y‖², the data error of Deep Image Prior (Ulyanov, Vedaldi and Lempitsky 2018).

    It eventually fits the noise, so it needs a network that fits the signal first, such as
    `Hourglass`. Held-out SURE selects the weights from between those two stages.
    """

    uses_estimator = False

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "*shape"], PyTree]:
        return (fn(example.noisy) - example.noisy) ** 2, state
