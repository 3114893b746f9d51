"""Random probes, and sums over many of them in bounded memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import scipy.special
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsure.errors import require_choice, require_count

DISTRIBUTIONS: dict[str, Callable[..., jax.Array]] = {
    "rademacher": jax.random.rademacher,
    "gaussian": jax.random.normal,
}
NORMAL_95 = 1.959964

# Probes of a small input are vectorised, up to this many elements at once.
_MAX_VECTORISED_ELEMENTS = 2**15


def check_probes(probes: int, distribution: str, minimum: int = 1) -> None:
    require_count("probes", probes, minimum)
    require_choice("distribution", distribution, DISTRIBUTIONS)


def draw_probe(
    key: PRNGKeyArray, distribution: str, template: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Returns independent samples of mean 0 and variance 1, shaped and typed like `template`."""
    return DISTRIBUTIONS[distribution](key, template.shape, template.dtype)


def accumulate_terms(
    term: Callable[[Array], Array], count: int, template: Float[Array, "*shape"]
) -> tuple[Float[Array, "*shape"], Float[Array, " count"]]:
    """Adds up `term(0)` … `term(count − 1)`, each shaped like `template`.

    Memory does not grow with `count`, under `grad` too, where terms are recomputed.

    Returns:
      The element-wise sum of the terms, and the (count,) totals of each.
    """
    if count == 1:
        single_term = term(jnp.asarray(0))
        return single_term, single_term.sum()[None]
    rounds = -(-count // max(1, _MAX_VECTORISED_ELEMENTS // template.size))
    width = -(-count // rounds)

    def add_terms(total: Array, indices: Int[Array, " width"]) -> tuple[Array, Array]:
        terms = jax.vmap(lambda index: jnp.where(index < count, term(index), 0))(indices)
        return total + terms.sum(0), terms.reshape(width, -1).sum(1)

    indices = jnp.arange(rounds * width).reshape(rounds, width)
    if rounds == 1:  # On a CPU, XLA differentiates a convolution far more slowly inside a loop.
        return add_terms(jnp.zeros_like(template), indices[0])
    total, totals = jax.lax.scan(jax.checkpoint(add_terms), jnp.zeros_like(template), indices)
    return total, totals.ravel()[:count]


def compute_sampling_error(
    samples: Float[Array, " count"],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the mean's standard error and Student's 95% margin, or NaNs for one sample."""
    count = len(samples)
    if count == 1:
        unknown = jnp.full((), jnp.nan, samples.dtype)
        return unknown, unknown
    stderr = jax.lax.stop_gradient(samples).std(ddof=1) / count**0.5
    return stderr, stderr * float(scipy.special.stdtrit(count - 1, 0.975))
