"""Types of detector noise, most of which a white Gaussian model describes incorrectly."""

import io
from collections.abc import Callable

import numpy as np
import PIL.Image
import scipy.ndimage

# Each takes a clean image x from 0 to 255, white noise images a and b, and a random generator.
CORRUPTIONS: dict[
    str, Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], np.ndarray]
]
CORRUPTIONS = {
    "white": lambda x, a, b, rng: x + 25 * a,
    "white 10": lambda x, a, b, rng: x + 10 * a,
    "white 50": lambda x, a, b, rng: x + 50 * a,
    "8-bit": lambda x, a, b, rng: _convert_to_uint8(x + 25 * a),
    "jpeg": lambda x, a, b, rng: compress_jpeg(x + 25 * a, 85),
    "clipped": lambda x, a, b, rng: 1.0 * _convert_to_uint8(x + 50 * a),
    "quantised": lambda x, a, b, rng: _convert_to_uint8(x + 1.5 * a),
    "shot": lambda x, a, b, rng: 8 * rng.poisson((x - x.min()) / 8) + x.min() + 3 * a,
    "faint shot": lambda x, a, b, rng: 2.0 * rng.poisson(x / 2),
    "one photon": lambda x, a, b, rng: 200.0 * rng.poisson(x / 200),
    "rician": lambda x, a, b, rng: np.hypot(x + 60 * a, 60 * b),
    "blurred": lambda x, a, b, rng: x + 60 * scipy.ndimage.uniform_filter(a, 3, axes=(0, 1)),
    "scan": lambda x, a, b, rng: x + 20 * (a + 0.3 * np.roll(a, 1, axis=1)),
    "rows": lambda x, a, b, rng: x + 20 * a + 10 * b[:, :1],
    "hot pixels": lambda x, a, b, rng: np.where(rng.random(x.shape) < 0.005, 1000, x + 10 * a),
    "none": lambda x, a, b, rng: x,
}


def corrupt_image(kind: str, clean: np.ndarray, seed: int = 0) -> np.ndarray:
    """Applies one of `CORRUPTIONS` to an (H, W) or (H, W, C) image."""
    rng = np.random.default_rng([seed, 3])
    first, second = rng.standard_normal((2, *clean.shape))
    return CORRUPTIONS[kind](clean, first, second, rng)


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    """Encodes an image from 0 to 255 as a JPEG, and decodes it."""
    file = io.BytesIO()
    PIL.Image.fromarray(_convert_to_uint8(image).squeeze()).save(file, "JPEG", quality=quality)
    return np.asarray(PIL.Image.open(file)).reshape(image.shape)


def _convert_to_uint8(image: np.ndarray) -> np.ndarray:
    return np.rint(image).clip(0, 255).astype(np.uint8)
