"""The generalised SURE, which scores a whole reconstruction."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxsure.divergence import Denoiser, Estimator, Hutchinson
from jaxsure.errors import JaxsureError
from jaxsure.losses.interface import Example
from jaxsure.losses.stein import SURE
from jaxsure.noise import Gaussian
from jaxsure.reconstruction.operators import Operator
from jaxsure.reconstruction.operators.gram import Gram
from jaxsure.risk import convert_to_noise

_DEFAULT_ESTIMATOR = Hutchinson()


def gsure(
    key: PRNGKeyArray,
    fn: Callable[[Array], Array],
    y: Float[Array, " measurements"],
    operator: Operator,
    gram: Gram,
    noise: Gaussian | float,
    *,
    estimator: Estimator = _DEFAULT_ESTIMATOR,
) -> Float[Array, ""]:
    """Computes GSURE per pixel, for a reconstruction g = `fn` of measurements y = A x + w.

    With w ~ N(0, σ²I) and P = A⁺A,

        GSURE = ‖A⁺(y − A g(y))‖² − σ² tr (AAᵀ)⁺ + 2σ² div_y (A⁺ᵀ g)

    has the mean of ‖P(x − g(y))‖². It ignores the error in the null space of A, and it needs a
    scalar σ and linearly independent rows. See Eldar (2009).

    Args:
      key: Seeds the estimator's probes.
      fn: The reconstruction g, from (m,) measurements to an image.
      y: The measurements.
      operator: A.
      gram: `gram_of(operator)`.
      noise: The noise in `y`, or its σ.
      estimator: Estimates the divergence.

    Returns:
      The estimate, divided by the number of pixels.

    Example:
      The pseudo-inverse passes all the noise, here 1 per measurement at a gain of 4.

      >>> operator = jaxsure.Design("fast_jl", (8, 8), rate=0.25).build()
      >>> inverse, y = lambda y: operator.adjoint(y) / 4, jnp.ones(16)
      >>> gram, noise = jaxsure.gram_of(operator), jaxsure.Gaussian(1.0)
      >>> round(float(jaxsure.gsure(jax.random.key(0), inverse, y, operator, gram, noise)), 4)
      0.0625
    """
    gaussian = convert_to_noise(noise)
    if not isinstance(gaussian, Gaussian):
        raise JaxsureError(f"gsure needs Gaussian noise, not {type(gaussian).__name__}")
    sigma = gaussian.get_sigma()
    ridge = jnp.full((operator.block_count, 1), gram.min_ridge)

    def solve_gram(z: Float[Array, " measurements"]) -> Float[Array, " measurements"]:
        return gram.solve(operator, z.reshape(operator.block_count, -1), ridge).ravel()

    divergence = estimator(key, lambda y: solve_gram(operator(fn(y))), y, sigma=sigma)
    misfit = jnp.sum(operator.adjoint(solve_gram(y) - divergence.output) ** 2)
    trace = operator.block_count * jnp.sum(gram.counts / (gram.values + gram.min_ridge))
    return (misfit - sigma**2 * trace + 2 * sigma**2 * divergence.value) / operator.columns


@dataclasses.dataclass(frozen=True)
class GSURE(SURE):
    """`gsure` of a whole reconstruction. For a denoiser A is the identity, and this is SURE."""

    on_measurements = True

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "*shape"], PyTree]:
        if example.operator is None or example.gram is None:
            return super().__call__(key, fn, example, state)
        if not isinstance(example.noise, Gaussian):
            raise JaxsureError("GSURE needs sigma, the level of the noise in the measurements")
        y, operator, gram = example.noisy, example.operator, example.gram
        return gsure(key, fn, y, operator, gram, example.noise, estimator=example.estimator), state
