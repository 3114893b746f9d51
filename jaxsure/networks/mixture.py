"""A general denoiser, mixed with a hollow one that was trained on the user's data."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxsure.networks.interface import ImageBatch, get_network_traits

# In noise levels. The hollow network cannot detect a star in its hole, and must not erase one.
_MAX_CORRECTION = 2.0


class Mixture(nn.Module):
    """(1 − s)·general + s·hollow where the noise is white, and `general` alone otherwise.

    The errors of the two differ, so their weighted mean is often better than either.

    Attributes:
      general: A network that is conditioned on the noise.
      hollow: A hollow network for independent noise.
    """

    general: nn.Module
    hollow: nn.Module

    inputs = ("extent", "variance", "curve", "place", "spectrum")

    @property
    def radius(self) -> int | None:
        general_radius = get_network_traits(self.general).radius
        return general_radius and max(general_radius, get_network_traits(self.hollow).radius or 0)

    @property
    def smooth(self) -> bool | None:
        return get_network_traits(self.general).smooth and get_network_traits(self.hollow).smooth

    @property
    def stride(self) -> int:
        return get_network_traits(self.general).stride

    @nn.compact
    def __call__(self, y: ImageBatch, **inputs: jax.Array | None) -> ImageBatch:
        """Denoises `y`, given in units of the RMS noise level."""

        def apply_component(network: nn.Module) -> ImageBatch:
            names = get_network_traits(network).inputs
            return network(y, **{name: value for name, value in inputs.items() if name in names})

        general = apply_component(self.general)
        hollow = apply_component(self.hollow)
        weight = self.param("share", nn.initializers.zeros, ())
        if (spectrum := inputs.get("spectrum")) is not None:
            weight *= jnp.all(spectrum == 1, axis=(-3, -2, -1), keepdims=True)
        return general + weight * _MAX_CORRECTION * jnp.tanh((hollow - general) / _MAX_CORRECTION)
