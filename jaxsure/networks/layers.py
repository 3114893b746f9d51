"""Layers and array operations that the networks share."""

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsure.networks.extent import Extent, zero_padding
from jaxsure.networks.interface import ImageBatch

LOCAL_MEAN_RADIUS = 4
# Image contrast is a few times the noise level; this brings the input near unit magnitude.
INPUT_SCALE = 0.25
# For a first layer, so that the gates are outside their linear range from the first step.
LARGE_KERNEL_INIT = nn.initializers.variance_scaling(10, "fan_in", "normal")
SMALL_KERNEL_INIT = nn.initializers.variance_scaling(0.1, "fan_in", "normal")
# In noise levels. A star or a hot pixel far above this would dominate its whole receptive field.
_MAX_CONTRAST = 64.0


class GatedBlock(nn.Module):
    """A residual pair of 2×2 convolutions, padded on opposite sides to span 3×3 pixels.

    The gate between them makes the filter weights depend on the image, as in a bilateral filter.
    It learns in fewer steps than a pointwise activation.
    """

    @nn.compact
    def __call__(
        self,
        x: ImageBatch,
        extent: Extent | None,
        condition: Float[Array, "*batch features"] | None = None,
    ) -> ImageBatch:
        """A `condition` vector scales and shifts the features (FiLM, Perez et al. 2018)."""
        features = x.shape[-1]
        # Model files store the value and gate filters separately. One fused convolution compiles
        # and runs faster.
        halves = [_ConvParameters(name=f"Conv_{index}")(features) for index in range(2)]
        kernel, bias = (jnp.concatenate(pair, axis=-1) for pair in zip(*halves, strict=True))
        fused = nn.Conv(2 * features, (2, 2), padding=[(1, 0)] * 2, parent=None)
        value, gate = jnp.split(fused.apply({"params": {"kernel": kernel, "bias": bias}}, x), 2, -1)
        if condition is not None:
            modulation = nn.Dense(3 * features, kernel_init=nn.initializers.zeros)(condition)
            value_gain, gate_gain, shift = jnp.split(modulation[..., None, None, :], 3, axis=-1)
            value, gate = value * (1 + value_gain), gate * (1 + gate_gain) + shift
        gated = zero_padding(apply_gate(value, gate), extent)
        projection = nn.Conv(
            features, (2, 2), padding=[(0, 1)] * 2, kernel_init=SMALL_KERNEL_INIT, name="Conv_2"
        )
        return x + projection(gated)


class _ConvParameters(nn.Module):
    """The kernel and the bias of a 2×2 convolution that preserves the number of features."""

    @nn.compact
    def __call__(
        self, features: int
    ) -> tuple[Float[Array, "2 2 features features"], Float[Array, " features"]]:
        return (
            self.param("kernel", nn.initializers.lecun_normal(), (2, 2, features, features)),
            self.param("bias", nn.initializers.zeros, (features,)),
        )


def apply_gate(value: Float[Array, "*shape"], gate: Float[Array, "*shape"]) -> Array:
    """Returns `value` times a smooth function of `gate` that lies between −1 and 1."""
    return value * gate * jax.lax.rsqrt(1 + gate**2)


def compute_contrast_limiter(detail: ImageBatch) -> ImageBatch:
    """Returns the factor, at most 1, that limits the magnitude of `detail` to `_MAX_CONTRAST`."""
    return _MAX_CONTRAST / jnp.maximum(jnp.abs(detail), _MAX_CONTRAST)


def compute_local_mean(
    y: ImageBatch, extent: Extent | None, radius: int = LOCAL_MEAN_RADIUS
) -> ImageBatch:
    """Returns the mean over the part of each pixel's square window that lies inside `extent`."""
    y = zero_padding(y, extent)
    for axis in (-3, -2):
        size = y.shape[axis]
        padding = [(0, 0)] * y.ndim
        padding[axis] = (radius, radius)
        padded = jnp.pad(y, padding)
        shifts = range(2 * radius + 1)
        total = sum(jax.lax.slice_in_dim(padded, i, i + size, axis=axis) for i in shifts)
        index = jnp.arange(size)
        end = size if extent is None else extent[axis + 3]
        counts = jnp.minimum(index + radius + 1, end) - jnp.maximum(index - radius, 0)
        y = total / jnp.maximum(counts, 1).reshape(size, *[1] * (-axis - 1)).astype(y.dtype)
    return y


def pad_to_multiple(x: ImageBatch, stride: int) -> ImageBatch:
    """Returns `x` with zeros appended to its rows and columns, up to multiples of `stride`."""
    padding = [(0, -size % stride) for size in x.shape[-3:-1]]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 3) + padding + [(0, 0)])


def fold_space_to_depth(x: ImageBatch) -> ImageBatch:
    """Returns (..., H/2, W/2, 4C), with each 2×2 block moved into the channels."""
    return einops.rearrange(x, "... (h i) (w j) c -> ... h w (i j c)", i=2, j=2)


def unfold_depth_to_space(x: ImageBatch) -> ImageBatch:
    """Inverts `fold_space_to_depth`."""
    return einops.rearrange(x, "... h w (i j c) -> ... (h i) (w j) c", i=2, j=2)
