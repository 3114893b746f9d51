"""A custom network, as a flax.linen module, a flax.nnx module and a plain JAX function.

Run `python -m examples.own_network`, or pass `--network=examples.own_network:NAME` to a command,
with `TwoLayers`, `Normalised` or `shrinkage` as NAME.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import jaxsure
from examples.data import NOISY, SMALL, compute_mse


class TwoLayers(nn.Module):
    """Maps (..., H, W, C) to the same shape. The noise in its input has level 1."""

    width: int = 16
    # Both are optional. They allow tiling, the fast exact trace, and training on a jvp.
    radius = 3
    smooth = True

    @nn.compact
    def __call__(self, y: jax.Array) -> jax.Array:
        hidden = nn.gelu(nn.Conv(self.width, (5, 5))(y))
        return y + nn.Conv(y.shape[-1], (3, 3), kernel_init=nn.initializers.zeros)(hidden)


class Normalised(nnx.Module):
    """For grey images. jaxsure passes `rngs`, and switches batch normalisation between modes."""

    radius = 3
    smooth = True

    def __init__(self, width: int = 16, *, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, width, (5, 5), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.last = nnx.Conv(width, 1, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, y: jax.Array) -> jax.Array:
        return y + self.last(nnx.gelu(self.norm(self.first(y))))


def shrink_detail(params: dict[str, jax.Array], y: jax.Array) -> jax.Array:
    """Soft-thresholds the high-frequency detail, with a learnt threshold."""
    blurred = jaxsure.LinearFilter.gaussian(1.0)(y)
    detail = y - blurred
    return blurred + jnp.sign(detail) * nn.relu(jnp.abs(detail) - 4 * params["threshold"])


shrinkage = jaxsure.Function(shrink_detail, lambda key: {"threshold": jnp.array(0.01)})


def main() -> float:
    errors = []
    for network in (TwoLayers(), shrinkage):
        jaxsure.testing.check_network(network)
        model = jaxsure.train(NOISY, steps=200, recipe=dataclasses.replace(SMALL, network=network))
        errors.append(compute_mse(jaxsure.denoise(NOISY, model)))
    return max(errors) / compute_mse(NOISY)


if __name__ == "__main__":
    print(f"At most {main():.0%} of the squared error is left")
