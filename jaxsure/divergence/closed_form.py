"""The divergence of a function that provides its Jacobian near the diagonal."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsure.divergence.interface import Divergence, Estimator, Weights
from jaxsure.errors import JaxsureError


class Band(NamedTuple):
    """A function's output, and the entries of its Jacobian J within some rows and columns.

    Attributes:
      output: The function's value.
      radii: The maximum row and column offsets of those entries.
      apply: `apply(b, k)` is Σ J[i, i + d] k[d] b[i + d] over those offsets d.
    """

    output: Float[Array, "*shape"]
    radii: tuple[int, int]
    apply: Callable[[Array, Array], Array]


def require_hollow(hollow: bool) -> None:
    if not hollow:
        raise JaxsureError("the closed-form divergence needs a hollow network")


@dataclasses.dataclass(frozen=True)
class ClosedForm(Estimator):
    """The exact trace, with no probe, for a function whose `band(y)` gives a `Band`.

    A model with a hollow network is such a function.
    """

    def check(self, fn: object) -> None:
        require_hollow(getattr(fn, "band", None) is not None)

    def measure(
        self,
        key: PRNGKeyArray,
        fn: Any,
        y: Float[Array, "*shape"],
        weights: Weights,
        sigma: ArrayLike | None,
    ) -> Divergence:
        band: Band = fn.band(y)
        correlation = jnp.ones((1, 1)) if weights.correlation is None else weights.correlation
        margins = [
            radius - size // 2 for radius, size in zip(band.radii, correlation.shape, strict=True)
        ]
        if min(margins) < 0:
            raise JaxsureError(
                f"a hole of radii {band.radii} does not span a correlation of {correlation.shape}"
            )
        kernel = jnp.pad(correlation, [(margin, margin) for margin in margins])
        w = weights.diagonal
        diagonal = (w * band.apply(jnp.ones_like(w), kernel) + band.apply(w, kernel)) / 2
        return Divergence.of(band.output, diagonal, 0, 0)
