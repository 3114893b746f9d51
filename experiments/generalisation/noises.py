"""Generators of noise.

Each takes a random generator, a clean (H, W) or (H, W, 3) image within [0, 255] and a nominal RMS
level `sigma`, and returns the noisy image. The bundled weights must not train on them.
"""

import io
from collections.abc import Callable

import numpy as np
import PIL.Image
import scipy.ndimage
import scipy.signal
from numpy.random import Generator

type NoiseGenerator = Callable[[Generator, np.ndarray, float], np.ndarray]


def add_white_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    return rng.normal(clean, sigma)


def add_shot_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    gain = sigma**2 / clean.mean()
    return rng.normal(gain * rng.poisson(clean / gain), sigma * rng.uniform(0, 0.3))


def add_uniform_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    return clean + sigma * np.sqrt(3) * rng.uniform(-1, 1, clean.shape)


def add_heavy_tailed_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    return clean + _scale_to_sigma(rng.standard_t(rng.uniform(4, 8), clean.shape), sigma)


def add_multiplicative_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    """Gamma-distributed, as in multi-look radar."""
    look_count = np.mean(clean**2) / sigma**2
    return clean * rng.gamma(look_count, 1 / look_count, clean.shape)


def add_vignetted_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    """White noise that a flat-field correction has amplified towards the corners."""
    rows, columns = np.indices(clean.shape)[:2] / len(clean) - 0.5
    amplification = 1 + rng.uniform(1, 3) * (rows**2 + columns**2)
    return clean + _scale_to_sigma(amplification * rng.standard_normal(clean.shape), sigma)


def add_row_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    """White noise plus a random offset for each row."""
    offsets = rng.normal(0, rng.uniform(0.2, 0.6), (len(clean),) + (1,) * (clean.ndim - 1))
    return clean + _scale_to_sigma(rng.standard_normal(clean.shape) + offsets, sigma)


def add_correlated_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    """Noise that a scintillator has blurred, over a floor of white read noise."""
    widths = rng.uniform(0.5, 1.1, 2)
    blurred = scipy.ndimage.gaussian_filter(rng.standard_normal(clean.shape), widths, axes=(0, 1))
    read_noise = rng.normal(0, rng.uniform(0, 0.4) * blurred.std(), clean.shape)
    return clean + _scale_to_sigma(blurred + read_noise, sigma)


def add_scan_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    """Noise through the first-order low-pass of a scanning microscope's amplifier."""
    pole = rng.uniform(0.3, 0.7)
    filtered = scipy.signal.lfilter([1], [1, -pole], rng.standard_normal(clean.shape), axis=1)
    return clean + _scale_to_sigma(filtered, sigma)


def add_jpeg_noise(rng: Generator, clean: np.ndarray, sigma: float) -> np.ndarray:
    """White noise, then 8-bit quantisation and JPEG compression at quality 75 to 95."""
    pixels = np.clip(np.rint(rng.normal(clean, sigma)), 0, 255).astype(np.uint8)
    encoded = io.BytesIO()
    PIL.Image.fromarray(pixels).save(encoded, "JPEG", quality=int(rng.integers(75, 96)))
    with PIL.Image.open(encoded) as decoded:
        return np.asarray(decoded, float)


# The noise at one pixel is independent of that at any other.
INDEPENDENT_NOISES: dict[str, NoiseGenerator] = {
    "white": add_white_noise,
    "shot": add_shot_noise,
    "uniform": add_uniform_noise,
    "heavy_tailed": add_heavy_tailed_noise,
    "multiplicative": add_multiplicative_noise,
    "vignetted": add_vignetted_noise,
}
NOISES: dict[str, NoiseGenerator] = INDEPENDENT_NOISES | {
    "row": add_row_noise,
    "correlated": add_correlated_noise,
    "scan": add_scan_noise,
    "jpeg": add_jpeg_noise,
    # `generate_draw` then enlarges the image by nearest neighbour.
    "replicated": add_white_noise,
}


def _scale_to_sigma(noise: np.ndarray, sigma: float) -> np.ndarray:
    return noise * (sigma / noise.std())
