"""Muon for long runs on an accelerator."""

import collections

import jax
import jax.numpy as jnp
import optax

type Stacks = dict[str, jax.Array]


def make_stacked_muon(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Returns Muon, applied to one stack for each shape of weight.

    Orthogonalising each kernel separately launches about a thousand small GPU kernels a step,
    which take longer than the network does. Non-finite gradients are replaced with zeros.
    """
    matrices = optax.contrib.MuonDimensionNumbers(1, 2)
    muon = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.zero_nans(),
        optax.contrib.muon(
            learning_rate,
            weight_decay=weight_decay,
            adam_learning_rate=learning_rate / 3,
            adam_b2=0.99,
            muon_weight_dimension_numbers=lambda stacks: jax.tree.map(
                lambda stack: matrices if stack.ndim == 3 else None, stacks
            ),
        ),
    )

    def update(
        gradient: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = muon.update(_stack_leaves(gradient), state, _stack_leaves(params))
        rows = {name: iter(stack) for name, stack in updates.items()}
        return jax.tree.map(lambda x: next(rows[_get_group(x)]).reshape(x.shape), params), state

    return optax.GradientTransformation(lambda params: muon.init(_stack_leaves(params)), update)


def _stack_leaves(tree: optax.Params) -> Stacks:
    """Kernels become (count, inputs, outputs), and biases (count, outputs)."""
    groups = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        groups[_get_group(leaf)].append(leaf.reshape(-1, leaf.shape[-1]) if leaf.ndim > 1 else leaf)
    return {name: jnp.stack(leaves) for name, leaves in groups.items()}


def _get_group(leaf: jax.Array) -> str:
    return "x".join(map(str, leaf.shape))
