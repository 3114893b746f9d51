"""Detects kinks that make the gradient of a jvp divergence wrong."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

# A smooth network measures under 0.01, and one with a ReLU over 0.5.
MAX_MISSED_FRACTION = 0.2
# Parameters are perturbed relative to their RMS, or to this if they are smaller, as zeros are.
_MIN_PARAMETER_SCALE = 0.1
_OFFSET = 0.3
_PATH_LENGTH = 0.05
_QUADRATURE_NODES = 8
# A change in J b below this fraction of its norm is rounding.
_ROUNDING_TOLERANCE = 1e-4


def measure_missed_gradient(
    key: PRNGKeyArray,
    fn: Callable[[PyTree, Array], Array],
    params: PyTree,
    y: Float[Array, "*shape"],
) -> Float[Array, ""]:
    """Returns the fraction of the change in J b that its gradient in `params` does not explain.

    J is the Jacobian of `fn(params, y)` in y, and b a random probe. Along a short random path in
    `params`, the change in J b equals the integral of its derivative if `fn` is smooth. At a kink
    J b jumps, and automatic differentiation omits the jump. Kinks whose positions do not depend on
    `params`, such as a clip of the input, are harmless and do not count.

    The path lies at a random offset, because a last layer of zeros would hide every kink. Both
    signs of the offset are tried, because one may leave a parameter's useful range.
    """
    offset_key, direction_key, probe_key = jax.random.split(key, 3)
    offset = _sample_perturbation(offset_key, params)
    direction = _sample_perturbation(direction_key, params)
    probe = jax.random.rademacher(probe_key, y.shape, y.dtype)

    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODES)
    positions = jnp.asarray([-1, *nodes, 1], jnp.float32) * _PATH_LENGTH / 2

    def measure_path(offset_scale: Float[Array, ""]) -> Float[Array, ""]:
        def compute_product(position: Float[Array, ""]) -> Float[Array, "*shape"]:
            moved_params = jax.tree.map(
                lambda leaf, start, step: leaf + offset_scale * start + position * step,
                params,
                offset,
                direction,
            )
            return jax.jvp(lambda y: fn(moved_params, y), (y,), (probe,))[1]

        products, derivatives = jax.vmap(
            lambda position: jax.jvp(compute_product, (position,), (jnp.ones_like(position),))
        )(positions)
        integral = jnp.tensordot(weights * _PATH_LENGTH / 2, derivatives[1:-1], 1)
        change = products[-1] - products[0]
        floor = _ROUNDING_TOLERANCE * jnp.linalg.norm(products[0]) + jnp.finfo(jnp.float32).tiny
        return jnp.linalg.norm(change - integral) / (jnp.linalg.norm(change) + floor)

    with jax.default_matmul_precision("highest"):
        return jnp.nanmax(jax.vmap(measure_path)(jnp.array([-_OFFSET, _OFFSET])))


def _sample_perturbation(key: PRNGKeyArray, params: PyTree) -> PyTree:
    """Returns random signs shaped like `params`, scaled by each leaf's RMS."""
    leaves, structure = jax.tree.flatten(params)
    sizes = [jnp.size(leaf) for leaf in leaves]
    signs = jnp.split(jax.random.rademacher(key, (sum(sizes),), jnp.float32), np.cumsum(sizes)[:-1])
    scaled_signs = [
        jnp.maximum(jnp.sqrt(jnp.mean(jnp.square(leaf))), _MIN_PARAMETER_SCALE)
        * leaf_signs.reshape(jnp.shape(leaf))
        for leaf, leaf_signs in zip(leaves, signs, strict=True)
    ]
    return jax.tree.unflatten(structure, scaled_signs)
