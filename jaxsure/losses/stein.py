"""Losses based on Stein's lemma, which need a divergence."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from jaxsure.divergence import Denoiser
from jaxsure.errors import require_positive
from jaxsure.losses.interface import Example, Loss
from jaxsure.noise import get_correlation
from jaxsure.risk import sure

# In noise levels. Noise does not exceed this, but a star or a hot pixel does, and its squared
# residual would dominate a whole batch.
_OUTLIER_THRESHOLD = 12.0


@dataclasses.dataclass(frozen=True)
class SURE(Loss):
    """‖y − f(y)‖² − tr C + 2 tr(C J), for Gaussian noise of covariance C; see `sure`.

    Its mean is the true squared error. It needs the correct C. Beyond 12σ, the first term grows
    only logarithmically. See Metzler et al., arXiv 1805.10531.
    """

    takes_added_noise = True

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "*shape"], PyTree]:
        y, noise = example.noisy, example.noise
        risk = sure(key, fn, y, noise, estimator=example.estimator, target=example.original)
        return risk.map - _compute_outlier_excess((y - risk.output) ** 2, noise.variance(y)), state


@dataclasses.dataclass(frozen=True)
class SmoothedSURE(Loss):
    """SURE of the network averaged over added Gaussian noise, which smooths its kinks.

    With n drawn like the input's noise, and s = √(1 + α²), let f± = s·f((y ± αn)/s). The loss is

        (‖y − f₊‖² + ‖y − f₋‖²)/2 − tr C + nᵀ(f₊ − f₋)/α

    Its mean is the true error at s times the data's sigma, for any α. A finite difference is biased
    at so large a step, because its data term is not smoothed too, and at a small step its gradient
    has a high variance. This is `R2R` rearranged, with `SURE`'s limit on outliers and its support
    for added noise. It is the default for a network that is not known to be smooth.

    Attributes:
      alpha: α. A small value gives a noisy gradient, and a large one trains at a lower SNR.
    """

    alpha: float = 0.5
    uses_estimator = False
    takes_added_noise = True

    def __post_init__(self) -> None:
        require_positive("alpha", self.alpha)

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "*shape"], PyTree]:
        y = example.noisy
        target = y if example.original is None else example.original
        variance = example.noise.variance(target)
        if example.original is None:
            probe = weighted_probe = example.noise.sample(key, y) - y
        else:  # The input's noise is white with a sigma of 1, and the target's is part of it.
            probe = jax.random.normal(key, y.shape)
            weighted_probe = variance * probe
        total_sigma = (1 + self.alpha**2) ** 0.5
        plus, minus = (
            total_sigma * fn((y + step * probe) / total_sigma) for step in (self.alpha, -self.alpha)
        )
        squared_residual = ((target - plus) ** 2 + (target - minus) ** 2) / 2
        data_term = squared_residual - _compute_outlier_excess(squared_residual, variance)
        return data_term - variance + weighted_probe * (plus - minus) / self.alpha, state


@dataclasses.dataclass(frozen=True)
class UNSURE(Loss):
    """min over f, max over η, of ‖y − f(y)‖² + 2η tr(C J), for Gaussian noise of unknown level.

    The multiplier η, which is the state, rises until the mean divergence is zero. The residual
    then differs from the true error by a constant, whatever the level; C gives only the noise's
    shape. The best such f has error m/(1 − m/σ²), where m is the minimum MSE, so it loses most
    under weak noise. The square of each patch's mean divergence is added, as in an augmented
    Lagrangian, which equalises that penalty across images. See Tachella, Davies and Jacques (2025).

    Attributes:
      rate: The step of η for each unit of divergence per pixel.
    """

    rate: float = 0.02
    uses_level = False

    def __post_init__(self) -> None:
        require_positive("rate", self.rate)

    def init(self) -> Float[Array, ""]:
        return jnp.ones(())

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: Float[Array, ""]
    ) -> tuple[Float[Array, "*shape"], Float[Array, ""]]:
        y = example.noisy
        variance = example.noise.variance(y)
        sigma = jnp.sqrt(jnp.mean(variance).clip(0))
        divergence = example.estimator(
            key, fn, y, weights=variance, sigma=sigma, correlation=get_correlation(example.noise)
        )
        squared_residual = (y - divergence.output) ** 2
        data_term = squared_residual - _compute_outlier_excess(squared_residual, variance)
        value = data_term + 2 * state * divergence.diagonal
        mean_divergence = jnp.mean(example.mask * divergence.diagonal)
        return value + mean_divergence**2, state + self.rate * mean_divergence


def _compute_outlier_excess(
    squared_residual: Float[Array, "*shape"], variance: ArrayLike
) -> Float[Array, "*shape"]:
    """Returns the amount to subtract so that a squared outlier grows only logarithmically."""
    limit = _OUTLIER_THRESHOLD**2 * jnp.maximum(variance, jnp.mean(variance).clip(1))
    ratio = jnp.maximum(squared_residual / limit, 1)
    return limit * (ratio - 1 - jnp.log(ratio))
