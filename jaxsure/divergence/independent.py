"""Estimators that average bᵀ J b over independent random probes b."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxsure.divergence.finite_difference import linearize_by_difference
from jaxsure.divergence.interface import Denoiser, Divergence, Estimator, Jacobian
from jaxsure.divergence.probes import (
    accumulate_terms,
    check_probes,
    compute_sampling_error,
    draw_probe,
)
from jaxsure.errors import require_positive


@dataclasses.dataclass(frozen=True)
class Hutchinson(Estimator):
    """tr J ≈ bᵀ(J b), with J b by forward-mode differentiation (Hutchinson 1990).

    The value is unbiased for any function. Its gradient in a network's weights misses the
    kinks of a ReLU, so it trains smooth networks only.

    Attributes:
      probes: How many probes to average.
      distribution: "rademacher" (±1, the lowest variance) or "gaussian".
    """

    probes: int = 1
    distribution: str = "rademacher"

    def __post_init__(self) -> None:
        check_probes(self.probes, self.distribution)

    def estimate(self, key: PRNGKeyArray, jacobian: Jacobian) -> Divergence:
        def compute_term(index: Int[Array, ""]) -> Float[Array, "*shape"]:
            b = draw_probe(jax.random.fold_in(key, index), self.distribution, jacobian.output)
            return b * jacobian.apply(b)

        total, samples = accumulate_terms(compute_term, self.probes, jacobian.output)
        return Divergence.of(jacobian.output, total / self.probes, *compute_sampling_error(samples))


@dataclasses.dataclass(frozen=True)
class MonteCarlo(Hutchinson):
    """tr J ≈ bᵀ(f(y + εb) − f(y))/ε, the finite difference of Ramani, Blu and Unser (2008).

    The step biases the value by O(ε²), and makes the gradient account for kinks, so this is the
    estimator that trains ReLU networks. A step that is too small is lost to rounding, which
    is why `fn` runs at the highest matrix precision. Outside jit, `fn` may be a black box that
    JAX cannot trace, and is then called with NumPy arrays.

    Attributes:
      epsilon: The step, as a fraction of the noise level. If no level is given,
        max |y|/100 is used, so that the default is the paper's max |y|/1000.
    """

    epsilon: float = 0.1
    sees_kinks = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("epsilon", self.epsilon)

    def linearize(
        self, fn: Denoiser, y: Float[Array, "*shape"], sigma: ArrayLike | None
    ) -> tuple[Float[Array, "*shape"], Denoiser]:
        y = y.astype(jnp.promote_types(y.dtype, jnp.float32))
        level = jnp.abs(y).max() / 100 if sigma is None else jnp.asarray(sigma, y.dtype)
        step = jax.lax.stop_gradient(self.epsilon * jnp.where(level > 0, level, 1))
        precise_fn = jax.default_matmul_precision("highest")(_make_traceable(fn, y))
        return linearize_by_difference(precise_fn, y, step)


@dataclasses.dataclass(frozen=True)
class Antithetic(MonteCarlo):
    """tr J ≈ bᵀ(f(y + εb) − f(y − εb))/2ε: `MonteCarlo`, averaged over the probes b and −b.

    For a network with kinks, the variance of a finite difference's gradient falls with the distance
    that it spans. This one spans 2ε with the bias of a step of ε, and calls `fn` twice per probe.
    """

    def linearize(
        self, fn: Denoiser, y: Float[Array, "*shape"], sigma: ArrayLike | None
    ) -> tuple[Float[Array, "*shape"], Denoiser]:
        output, product = super().linearize(fn, y, sigma)
        return output, lambda b: (product(b) - product(-b)) / 2


@dataclasses.dataclass(frozen=True)
class Extrapolated(Antithetic):
    """Richardson extrapolation of `Antithetic`: (4 D(ε) − D(2ε))/3, for its estimate D.

    That cancels the bias of order ε², which training would exploit, and so permits a larger step.
    It calls `fn` four times for each probe.
    """

    epsilon: float = 0.3

    def linearize(
        self, fn: Denoiser, y: Float[Array, "*shape"], sigma: ArrayLike | None
    ) -> tuple[Float[Array, "*shape"], Denoiser]:
        output, product = super().linearize(fn, y, sigma)
        return output, lambda b: (4 * product(b) - product(2 * b) / 2) / 3


def _make_traceable(fn: Denoiser, y: Float[Array, "*shape"]) -> Denoiser:
    """Returns `fn`, or if JAX cannot trace it, a wrapper that calls it with NumPy arrays."""
    if isinstance(y, jax.core.Tracer):
        return fn
    # A real error in `fn` is raised again by the first call on the host.
    with contextlib.suppress(Exception):
        jax.eval_shape(fn, y)
        return fn

    def call_on_host(x: ArrayLike) -> np.ndarray:
        return np.asarray(fn(np.array(x)))

    def call_wrapped(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if isinstance(x, jax.core.Tracer):
            return jax.pure_callback(call_on_host, x, x, vmap_method="sequential")
        return jnp.asarray(call_on_host(x))

    return call_wrapped
