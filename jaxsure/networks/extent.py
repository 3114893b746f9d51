"""Masks for images that are padded to a common shape, so that many sizes share one program."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# The numbers of rows and columns, from the top left, that are image and not padding.
type Extent = Int[Array, " 2"]


def create_extent_mask(
    shape: tuple[int, ...], extent: Extent | None
) -> Bool[Array, "height width 1"]:
    """Returns a mask of the pixels inside `extent`, for an array whose shape starts with (H, W)."""
    rows, columns = shape[:2] if extent is None else extent
    return ((jnp.arange(shape[0]) < rows)[:, None] & (jnp.arange(shape[1]) < columns))[..., None]


def zero_padding(
    x: Float[Array, "*batch height width channels"], extent: Extent | None
) -> Float[Array, "*batch height width channels"]:
    """Returns `x` with zeros outside `extent`, as a convolution reads past an unpadded border."""
    return x if extent is None else jnp.where(create_extent_mask(x.shape[-3:], extent), x, 0)
