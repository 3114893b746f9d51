"""Hutch++: the trace on a sketched subspace exactly, and the rest by random probes."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsure.divergence.interface import Divergence, Estimator, Jacobian
from jaxsure.divergence.probes import (
    accumulate_terms,
    check_probes,
    compute_sampling_error,
    draw_probe,
)

_MAX_RANK = 32


@dataclasses.dataclass(frozen=True)
class HutchPlusPlus(Estimator):
    """Hutch++ (Meyer, Musco, Musco and Woodruff 2021).

    A third of the jvps find an orthonormal Q that spans J's leading directions, a third give
    tr(J QQᵀ), and the rest estimate tr(J (I − QQᵀ)). It is unbiased, and has less variance where a
    few directions hold most of the trace, which is not so for image denoisers. Q has at most 32
    columns, so that memory is bounded.

    Attributes:
      probes: The number of jvps in total; at least 3.
      distribution: "rademacher" or "gaussian".
    """

    probes: int = 18
    distribution: str = "rademacher"

    def __post_init__(self) -> None:
        check_probes(self.probes, self.distribution, minimum=3)

    def estimate(self, key: PRNGKeyArray, jacobian: Jacobian) -> Divergence:
        output = jacobian.output
        rank = min(self.probes // 3, _MAX_RANK, output.size)
        deflated_count = self.probes - 2 * rank

        def get_probe(index: Int[Array, ""]) -> Float[Array, "*shape"]:
            return draw_probe(jax.random.fold_in(key, index), self.distribution, output)

        sketch = jax.lax.map(
            lambda i: jacobian.apply(get_probe(i)), deflated_count + jnp.arange(rank)
        )
        # The estimate is unbiased for every Q, so the gradient need not pass through it.
        basis = jnp.linalg.qr(jax.lax.stop_gradient(sketch).reshape(rank, -1).T)[0].T

        def compute_subspace_term(index: Int[Array, ""]) -> Float[Array, "*shape"]:
            q = basis[index].reshape(output.shape)
            return q * jacobian.apply(q)

        def compute_deflated_term(index: Int[Array, ""]) -> Float[Array, "*shape"]:
            b = get_probe(index)
            with jax.default_matmul_precision("highest"):
                deflated = b - (basis @ b.ravel() @ basis).reshape(b.shape)
            # Projecting one side only keeps the diagonal unbiased, as well as the trace.
            return b * jacobian.apply(deflated)

        leading, _ = accumulate_terms(compute_subspace_term, rank, output)
        rest, samples = accumulate_terms(compute_deflated_term, deflated_count, output)
        diagonal = leading + rest / deflated_count
        return Divergence.of(output, diagonal, *compute_sampling_error(samples))
