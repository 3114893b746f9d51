"""The encoder and decoder of Deep Image Prior, for the paper's one-image experiment."""

import einops
import flax.linen as nn
import jax.numpy as jnp

from jaxsure.errors import require_choice, require_count
from jaxsure.networks.interface import ImageBatch

_SKIP_FEATURES = 4
# The typical image contrast, in noise levels.
_INPUT_SCALE = 4.0


class Hourglass(nn.Module):
    """An encoder and decoder with narrow skip connections and no full-resolution path.

    It fits smooth structure long before noise, which is what Deep Image Prior relies on (Ulyanov
    et al. 2018).

    Attributes:
      width: Channels at every level.
      levels: How many times the resolution is halved.
    """

    width: int = 32
    levels: int = 3

    smooth = True

    def __post_init__(self) -> None:
        require_count("width", self.width)
        require_choice("levels", self.levels, range(1, 6))
        super().__post_init__()

    @nn.compact
    def __call__(self, y: ImageBatch) -> ImageBatch:
        """Denoises `y`, given in units of the noise level."""
        height, width, channels = y.shape[-3:]
        padding = [(0, -size % 2**self.levels) for size in (height, width)]
        x = jnp.pad(y / _INPUT_SCALE, [(0, 0)] * (y.ndim - 3) + padding + [(0, 0)], "edge")
        skips = []
        for _ in range(self.levels):
            x = self._apply_layer(x, stride=2)
            skips.append(nn.Dense(_SKIP_FEATURES)(x))
        for skip in reversed(skips):
            x = self._apply_layer(jnp.concatenate([x, skip], axis=-1), stride=1)
            x = einops.repeat(x, "... h w c -> ... (h 2) (w 2) c")
        return _INPUT_SCALE * nn.Conv(channels, (3, 3))(x)[..., :height, :width, :]

    def _apply_layer(self, x: ImageBatch, stride: int) -> ImageBatch:
        kernel_init = nn.initializers.he_normal()
        return nn.silu(nn.Conv(self.width, (3, 3), stride, kernel_init=kernel_init)(x))
