"""The opponent colour basis, in which noise is described and removed."""

import jax
import numpy as np
from jaxtyping import Float

# Luminance and two colour differences. The basis is orthonormal, so white noise stays white.
OPPONENT_BASIS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])


def convert_to_opponent[Image: (np.ndarray, jax.Array)](image: Image) -> Image:
    """Converts a (..., 3) RGB image. An image with another channel count is returned unchanged."""
    return mix_channels(image, OPPONENT_BASIS) if image.shape[-1] == 3 else image


def convert_to_rgb[Image: (np.ndarray, jax.Array)](image: Image) -> Image:
    """Inverts `convert_to_opponent`."""
    return mix_channels(image, OPPONENT_BASIS.T) if image.shape[-1] == 3 else image


def mix_channels[Image: (np.ndarray, jax.Array)](
    image: Image, matrix: Float[np.ndarray, "outputs channels"]
) -> Image:
    """Applies `matrix` to the last axis of `image`.

    It avoids a matrix product: an accelerator would compute that at reduced precision, and BLAS
    threads busy-wait after one, which slows the network that follows.
    """
    planes = [
        sum(weight * image[..., index] for index, weight in enumerate(row))
        for row in matrix.tolist()
    ]
    return image.__array_namespace__().stack(planes, axis=-1)
