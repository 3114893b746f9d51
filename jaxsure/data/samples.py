"""Sample photographs, and the operations that turn clean images into simulated inputs."""

import zlib

import numpy as np
from jaxtyping import Float, Shaped

from jaxsure.errors import JaxsureError, require_non_negative


def load_photograph(name: str) -> Float[np.ndarray, "height width"]:
    """Returns one of scikit-image's sample photographs, as grey float32 from 0 to 255."""
    import skimage.color  # Only the demo and the experiments pay for these imports.
    import skimage.data

    image = getattr(skimage.data, name)()
    return (255 * skimage.color.rgb2gray(image) if image.ndim == 3 else image).astype(np.float32)


def add_noise(
    clean: Shaped[np.ndarray, "*shape"], sigma: float, seed: int
) -> Float[np.ndarray, "*shape"]:
    """Adds white Gaussian noise that depends only on `clean` and `seed`, not on reading order."""
    require_non_negative("the sigma of the added noise", sigma)
    clean = np.ascontiguousarray(clean, np.float32)
    rng = np.random.default_rng([seed, zlib.crc32(clean.data)])
    return clean + sigma * rng.standard_normal(clean.shape, np.float32)


def crop_center(
    stack: Shaped[np.ndarray, "frames height width channels"], shape: tuple[int, int], name: object
) -> Shaped[np.ndarray, "frames crop_height crop_width channels"]:
    """Returns the central `shape` pixels of each frame. `name` identifies `stack` in the error."""
    top, left = (stack.shape[1] - shape[0]) // 2, (stack.shape[2] - shape[1]) // 2
    if min(top, left) < 0:
        raise JaxsureError(f"{name} has shape {stack.shape[1:3]}, which is smaller than {shape}")
    return stack[:, top : top + shape[0], left : left + shape[1]]
