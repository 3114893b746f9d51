"""Properties of a user's components that an ablation determines by tracing or running them."""

import functools
import hashlib
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsure.divergence import ESTIMATORS
from jaxsure.inference.model import initialize_variables
from jaxsure.losses import LOSSES
from jaxsure.networks import NETWORKS, bind, get_network_traits
from jaxsure.training.objective import Objective
from jaxsure.training.patches import Batch

_BUILT_IN_CLASSES = {*NETWORKS.values(), *ESTIMATORS.values(), *LOSSES.values()}
_MAX_MEASURED_RADIUS = 32
# The positions at which the radius is measured, which cover every phase of a stride up to this.
_POSITION_COUNT = 8
_TRACED_SIZE = 16


@functools.cache
def find_receptive_radius(network: nn.Module, channels: int) -> int | None:
    """Returns the declared radius, or else how far a NaN spreads; None if that is unbounded.

    A NaN also passes through weights of zero. `Exact` detects a radius that is too small.
    """
    if (radius := get_network_traits(network).radius) is not None:
        return radius
    size = 2 * _MAX_MEASURED_RADIUS + 2 * _POSITION_COUNT
    positions = _MAX_MEASURED_RADIUS + _POSITION_COUNT // 2 + np.arange(_POSITION_COUNT)
    images = np.zeros((_POSITION_COUNT, size, size, channels), np.float32)
    images[np.arange(_POSITION_COUNT), positions, positions] = np.nan
    outputs = jax.jit(bind(network, initialize_variables(network, channels, 0)))(images)
    image_indices, rows, columns, _ = np.nonzero(np.isnan(outputs))
    offsets = np.abs(np.stack([rows, columns]) - positions[image_indices])
    return int(offsets.max()) if offsets.size and offsets.max() <= _MAX_MEASURED_RADIUS else None


@functools.cache
def hash_custom_code(objective: Objective, channels: int) -> str | None:
    """Returns a hash of the traced computation, or None if every component is built in.

    A run is then repeated after its network, loss or estimator is edited, even under the same name.
    """
    network = objective.network
    if {type(network), type(objective.loss), type(objective.estimator)} <= _BUILT_IN_CLASSES:
        return None

    def compute_initial_loss(key: PRNGKeyArray, images: Array) -> Array:
        batch = Batch(images, jnp.ones_like(images), images)
        return objective(dict(network.init(key, images[0])), key, batch)[0]

    images = np.zeros((1, _TRACED_SIZE, _TRACED_SIZE, channels), np.float32)
    jaxpr = jax.make_jaxpr(compute_initial_loss)(jax.random.key(0), images)
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(jaxpr)).encode())
    for constant in jaxpr.consts:
        if jnp.issubdtype(constant.dtype, jnp.number):
            digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()[:16]
