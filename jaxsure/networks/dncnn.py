"""DnCNN, the network of Metzler et al."""

from collections.abc import Callable

import flax.linen as nn
import jax

from jaxsure.errors import require_choice, require_count
from jaxsure.networks.extent import Extent, zero_padding
from jaxsure.networks.interface import ImageBatch

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "silu": nn.silu,
    "gelu": nn.gelu,
    "softplus": nn.softplus,
}


class DnCNN(nn.Module):
    """A stack of 3×3 convolutions that predicts the noise (Zhang et al. 2017).

    Attributes:
      depth: The number of convolutions.
      width: The number of hidden channels.
      activation: "relu", or the smooth "silu", "gelu" or "softplus".
      batch_norm: Whether to normalise after each inner convolution.
    """

    depth: int = 17
    width: int = 64
    activation: str = "relu"
    batch_norm: bool = False

    stride = 1
    inputs = ("extent",)

    def __post_init__(self) -> None:
        require_count("depth", self.depth, minimum=2)
        require_count("width", self.width)
        require_choice("activation", self.activation, ACTIVATIONS)
        super().__post_init__()

    @property
    def radius(self) -> int:
        return self.depth

    @property
    def smooth(self) -> bool:
        return self.activation != "relu"

    @nn.compact
    def __call__(self, y: ImageBatch, extent: Extent | None = None) -> ImageBatch:
        """Denoises `y`, given in units of the noise level."""
        activation = ACTIVATIONS[self.activation]
        hidden_init = nn.initializers.he_normal()
        is_training = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        x = activation(nn.Conv(self.width, (3, 3))(zero_padding(y, extent)))
        for _ in range(self.depth - 2):
            x = zero_padding(x, extent)
            x = nn.Conv(self.width, (3, 3), use_bias=not self.batch_norm, kernel_init=hidden_init)(
                x
            )
            if self.batch_norm:
                # With no momentum this stores the batch's statistics, which training averages.
                x = nn.BatchNorm(use_running_average=not is_training, momentum=0.0)(x)
            x = activation(x)
        output_init = nn.initializers.variance_scaling(1e-4, "fan_in", "normal")
        return y - nn.Conv(y.shape[-1], (3, 3), kernel_init=output_init)(zero_padding(x, extent))
