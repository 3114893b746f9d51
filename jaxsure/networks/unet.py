"""The network that is trained from random weights on white noise."""

import itertools
from collections.abc import Iterator

import flax.linen as nn

from jaxsure.errors import require_choice, require_count
from jaxsure.networks import layers
from jaxsure.networks.extent import Extent, zero_padding
from jaxsure.networks.interface import ImageBatch
from jaxsure.networks.layers import GatedBlock, fold_space_to_depth, unfold_depth_to_space


class UNet(nn.Module):
    """A small residual U-Net that works at half resolution and below.

    Its layers receive each pixel minus the local mean, so adding a constant to the input adds
    that constant to the output.

    Attributes:
      width: Channels at the first level. Each further level doubles them.
      depth: Blocks on each side of a level; the lowest level has twice as many in a row.
      levels: The number of resolutions.
    """

    width: int = 32
    depth: int = 1
    levels: int = 2

    smooth = True
    inputs = ("extent",)

    def __post_init__(self) -> None:
        require_count("width", self.width)
        require_count("depth", self.depth)
        require_choice("levels", self.levels, range(1, 6))
        super().__post_init__()

    @property
    def title(self) -> str:
        return f"a U-Net of width {self.width}"

    @property
    def radius(self) -> int:
        radius = 2 * self.depth
        for _ in range(self.levels - 1):
            radius = 2 * self.depth + 2 * radius + 1
        return 2 * (radius + 2) + 1 + layers.LOCAL_MEAN_RADIUS

    @property
    def stride(self) -> int:
        return 2**self.levels

    @nn.compact
    def __call__(self, y: ImageBatch, extent: Extent | None = None) -> ImageBatch:
        """Denoises `y`, given in units of the noise level."""
        height, width, channels = y.shape[-3:]
        detail = zero_padding(y - layers.compute_local_mean(y, extent), extent)
        limiter = layers.compute_contrast_limiter(detail)
        detail *= limiter * layers.INPUT_SCALE
        x = fold_space_to_depth(layers.pad_to_multiple(detail, self.stride))
        extent = None if extent is None else -(-extent // self.stride) * (self.stride // 2)
        x = nn.Conv(max(self.width, 4 * channels), (3, 3), kernel_init=layers.LARGE_KERNEL_INIT)(x)
        # Model files store the blocks under these names.
        block_names = map("_GatedBlock_{}".format, itertools.count())
        x = self._apply_level(x, self.levels, extent, block_names)
        x = zero_padding(x, extent)
        x = nn.Conv(4 * channels, (3, 3), kernel_init=nn.initializers.normal(1e-3))(x)
        return y + limiter * unfold_depth_to_space(x)[..., :height, :width, :]

    def _apply_level(
        self, x: ImageBatch, levels: int, extent: Extent | None, block_names: Iterator[str]
    ) -> ImageBatch:
        features = x.shape[-1]
        for _ in range(self.depth):
            x = GatedBlock(name=next(block_names))(x, extent)
        if levels > 1:
            coarse_extent = None if extent is None else extent // 2
            coarse = self._apply_level(
                nn.Dense(2 * features)(fold_space_to_depth(x)),
                levels - 1,
                coarse_extent,
                block_names,
            )
            x += unfold_depth_to_space(
                nn.Dense(4 * features, kernel_init=layers.SMALL_KERNEL_INIT)(coarse)
            )
        for _ in range(self.depth):
            x = GatedBlock(name=next(block_names))(x, extent)
        return x
