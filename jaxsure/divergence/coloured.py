"""Estimators that probe one colour of a colouring at a time."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsure.divergence.interface import Divergence, Estimator, Jacobian
from jaxsure.divergence.lattice import assign_block_colours, assign_lattice_colours
from jaxsure.divergence.probes import NORMAL_95, accumulate_terms, check_probes, draw_probe
from jaxsure.errors import JaxsureError, require_count

# The standard error is estimated from about this many pixels, in at most this many rounds.
_STDERR_PIXELS = 224
_MAX_STDERR_ROUNDS = 16
# An error below this fraction of the trace is rounding, not a radius that is too small.
_ROUNDING_TOLERANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class Probing(Estimator):
    """Hutchinson's estimator with each probe confined to one colour of a lattice.

    Only pixels of one colour contribute to each other's error, and they lie far apart, so the
    variance for a local function is far below that of as many independent probes. It is unbiased
    for any function. Like every jvp estimator, it trains smooth networks only.

    The standard error costs two more jvps (more on small inputs); jit drops them if unused.

    Attributes:
      probes: The number of colours.
      distribution: "rademacher" or "gaussian". Gaussian probes add variance on the
        diagonal, which no colouring removes.
    """

    probes: int = 16
    distribution: str = "rademacher"

    def __post_init__(self) -> None:
        check_probes(self.probes, self.distribution)

    def estimate(self, key: PRNGKeyArray, jacobian: Jacobian) -> Divergence:
        colours, count = assign_lattice_colours(jacobian.output.shape, self.probes)
        return _probe_colours(key, jacobian, colours, count, self.distribution)


@dataclasses.dataclass(frozen=True)
class Exact(Estimator):
    """The exact trace, in (radius + 1)² jvps per channel, whatever the image's size.

    A radius that is too small is refused. Where `fn` has a `radius` attribute, as a model
    has, the two are compared. Otherwise a spot check looks for coupling between pixels of one
    colour: it raises an error or, under jit and vmap, where it cannot, makes the result NaN.

    Attributes:
      radius: No output depends on an input more than this many rows or columns away. None
        takes one jvp per element, and suits any function.
    """

    radius: int | None = None

    def __post_init__(self) -> None:
        if self.radius is not None:
            require_count("radius", self.radius, minimum=0)

    def check(self, fn: object) -> None:
        required_radius = getattr(fn, "radius", None)
        if (
            self.radius is not None
            and required_radius is not None
            and self.radius < required_radius
        ):
            raise JaxsureError(
                f"radius {self.radius} is not exact for a network of receptive radius "
                f"{required_radius}; use {required_radius}, or Probing for a cheaper estimate"
            )

    def estimate(self, key: PRNGKeyArray, jacobian: Jacobian) -> Divergence:
        colours, count = assign_block_colours(jacobian.output.shape, self.radius)
        divergence = _probe_colours(jax.random.key(0), jacobian, colours, count, "rademacher")
        is_coupled = divergence.stderr > _ROUNDING_TOLERANCE * jnp.abs(divergence.diagonal).sum()
        if not isinstance(is_coupled, jax.core.Tracer) and is_coupled:
            raise JaxsureError(
                f"radius {self.radius} is too small: fn couples pixels that lie further apart; "
                "raise it, or pass radius=None"
            )
        # 1 for a valid result, and NaN otherwise.
        factor = jnp.where(is_coupled, jnp.nan, 1).astype(divergence.value.dtype)
        error = factor - 1
        return Divergence(
            divergence.output, factor * divergence.value, factor * divergence.diagonal, error, error
        )


def _probe_colours(
    key: PRNGKeyArray,
    jacobian: Jacobian,
    colours: Int[Array, "*shape"],
    count: int,
    distribution: str,
) -> Divergence:
    probe_key, stderr_key = jax.random.split(key)
    probe = draw_probe(probe_key, distribution, jacobian.output)

    def compute_term(colour: Int[Array, ""]) -> Float[Array, "*shape"]:
        b = jnp.where(colours == colour, probe, 0)
        return b * jacobian.apply(b)

    diagonal, _ = accumulate_terms(compute_term, count, jacobian.output)
    variance = _estimate_coupling_variance(stderr_key, jacobian, colours, count)
    if distribution == "gaussian":
        # Each b² has variance 2, and b⁴ has mean 3.
        variance += 2 / 3 * jnp.sum(diagonal**2)
    stderr = jnp.sqrt(jax.lax.stop_gradient(variance))
    return Divergence.of(jacobian.output, diagonal, stderr, NORMAL_95 * stderr)


def _estimate_coupling_variance(
    key: PRNGKeyArray, jacobian: Jacobian, colours: Int[Array, "*shape"], count: int
) -> Float[Array, ""]:
    """Estimates Σ (J_ij² + J_ij J_ji) over i ≠ j of one colour: the variance of ±1 probing.

    The variance of the colours' totals is unsuitable, as most of it is real variation of the
    diagonal. Instead a random half of a colour is probed, and the response is read at the other
    half, which samples a quarter of the pairs and none of the diagonal. Applying J to that
    response gives the terms J_ij J_ji.
    """
    if count == colours.size:
        return jnp.zeros((), jacobian.output.dtype)
    rounds = min(-(-_STDERR_PIXELS * count // colours.size), _MAX_STDERR_ROUNDS)
    colour_key, key = jax.random.split(key)
    first_colour = jax.random.randint(colour_key, (), 0, count)

    def compute_term(index: Int[Array, ""]) -> Float[Array, "*shape"]:
        half_key, sign_key = jax.random.split(jax.random.fold_in(key, index))
        in_colour = colours == (first_colour + index * count // rounds) % count
        is_probed = jax.random.bernoulli(half_key, shape=colours.shape)
        b = jnp.where(in_colour & is_probed, draw_probe(sign_key, "rademacher", jacobian.output), 0)
        response = jnp.where(in_colour & ~is_probed, jacobian.apply(b), 0)
        return response**2 + b * jacobian.apply(response)

    _, samples = accumulate_terms(compute_term, rounds, jacobian.output)
    return jnp.maximum(4 * count * samples.mean(), 0)
