"""Adapts a per-example loss to the training loop: a function of variables and a batch."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxsure.divergence import Estimator, MonteCarlo
from jaxsure.errors import JaxsureError, require_shape
from jaxsure.losses import Example, Loss
from jaxsure.networks import Variables, bind
from jaxsure.training.patches import Batch
from jaxsure.training.step import LOSS_STATE


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean of a loss over a batch's mask.

    Attributes:
      precision: The dtype in which the network computes. Sums are always float32. So is the whole
        network under a finite difference, whose step bfloat16 would lose to rounding.
    """

    network: nn.Module
    loss: Loss
    estimator: Estimator = MonteCarlo()  # noqa: RUF009
    precision: str = "float32"

    def __call__(
        self, variables: Variables, key: PRNGKeyArray, batch: Batch
    ) -> tuple[Float[Array, ""], Variables]:
        """Returns the mean loss, and the collections with its next state and batch statistics."""
        variables = dict(variables)
        statistics: Variables = {}
        state = variables.pop(LOSS_STATE, self.loss.init())
        if "batch_stats" in variables:
            # The statistics are computed first and then fixed, so that probes cannot change them.
            # Otherwise one example's divergence would include its effect on the whole batch.
            _, updated = self.network.apply(variables, batch.noisy, mutable=["batch_stats"])
            statistics = dict(updated)
        total, state = self.compute_total({**variables, **statistics}, key, batch, state)
        return total / jnp.maximum(batch.mask.sum(), 1), {**statistics, LOSS_STATE: state}

    def compute_total(
        self, variables: Variables, key: PRNGKeyArray, batch: Batch, state: PyTree = None
    ) -> tuple[Float[Array, ""], PyTree]:
        """Returns the loss summed over the batch's mask, and its next state."""
        uses_finite_difference = self.loss.uses_estimator and self.estimator.sees_kinks
        precision = "float32" if uses_finite_difference else self.precision
        loss_name = type(self.loss).__name__

        def compute_patch_loss(key: PRNGKeyArray, patch: Batch) -> tuple[Float[Array, ""], PyTree]:
            fn = bind(self.network, variables, precision, **patch.inputs)
            target = {"clean" if self.loss.supervised else "original": patch.target}
            example = Example(patch.noisy, patch.noise, self.estimator, patch.mask, **target)
            result = self.loss(key, fn, example, state)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise JaxsureError(f"the loss {loss_name} must return (value, state)")
            value, next_state = result
            if jnp.ndim(value):
                require_shape(f"the value of the loss {loss_name}", value, patch.noisy.shape)
            return jnp.sum(patch.mask * value), next_state

        keys = jax.random.split(key, len(batch.noisy))
        totals, states = jax.vmap(compute_patch_loss)(keys, batch)
        return totals.sum(), average_states(states)


def average_states(states: PyTree) -> PyTree:
    """Returns a loss's next state: the mean of the per-example states along their first axis."""
    return jax.tree.map(lambda leaf: leaf.mean(axis=0).astype(leaf.dtype), states)
