"""A simulated capture, and the processing steps that can be applied to it."""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL.Image
import scipy.special
from jaxtyping import Float
from numpy.random import Generator

from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation.draws import (
    Response,
    apply_filter,
    compute_frequencies,
    compute_gaussian_response,
    draw_log_uniform,
    draw_smooth_field,
    draw_white_noise,
)

type Image = Float[np.ndarray, "height width channels"]

# Equiprobable quantiles of a standard normal distribution, scaled to unit variance.
_QUADRATURE_NODES = scipy.special.ndtri((np.arange(6) + 0.5) / 6)
_QUADRATURE_NODES = (_QUADRATURE_NODES / _QUADRATURE_NODES.std()).tolist()
# Clipping a smaller fraction of the pixels does not change the noise's properties.
_NEGLIGIBLE_CLIPPED_FRACTION = 0.01


class Capture(NamedTuple):
    """A simulated image.

    Attributes:
      noisy: The image with noise.
      truth: Its expectation over the noise.
      properties: The properties of that noise.
      bias: `truth` minus the noise-free picture, where a tone curve separates the two.
      gain: The slope of the variance over brightness, for shot noise with no later processing.
    """

    noisy: Image
    truth: Image
    properties: NoiseProperty
    bias: Image | None = None
    gain: float | None = None

    @property
    def noise(self) -> Image:
        return self.noisy - self.truth

    def replace_noise(self, noise: Image, invalidated: NoiseProperty) -> Capture:
        """Returns this capture with other noise, which lacks the `invalidated` properties."""
        return Capture(self.truth + noise, self.truth, self.properties & ~invalidated)


def compute_expectation(
    fn: Callable[[np.ndarray], np.ndarray], mean: np.ndarray, sigma: Image | float
) -> np.ndarray:
    """Returns the expectation of `fn` under Gaussian noise, by quadrature."""
    return np.mean([fn(mean + node * sigma) for node in _QUADRATURE_NODES], axis=0)


def clip_capture(
    capture: Capture, sigma: Image | float, low: float = 0, high: float = 1
) -> Capture:
    """Clips the noisy image. The noise level `sigma` determines the bias that this adds."""
    noisy, properties = np.clip(capture.noisy, low, high), capture.properties
    if np.mean(noisy != capture.noisy) > _NEGLIGIBLE_CLIPPED_FRACTION:
        properties &= ~(NoiseProperty.CONSTANT | NoiseProperty.LINEAR | NoiseProperty.GAUSSIAN)
    truth = compute_expectation(lambda x: np.clip(x, low, high), capture.truth, sigma)
    return Capture(noisy, truth, properties)


def quantise_capture(capture: Capture, step: float = 1 / 255) -> Capture:
    return capture._replace(noisy=np.rint(capture.noisy / step) * step)


def compress_capture(
    rng: Generator, capture: Capture, quality: float, subsampling: int | None = None
) -> Capture:
    """Encodes the noisy image as a JPEG and decodes it. `subsampling` is Pillow's option."""
    subsampling = int(rng.integers(3)) if subsampling is None else subsampling
    pixels, file = np.rint(255 * np.clip(capture.noisy, 0, 1)).astype(np.uint8), io.BytesIO()
    picture = PIL.Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    picture.save(file, "JPEG", quality=round(quality), subsampling=subsampling)
    noisy = np.asarray(PIL.Image.open(file), np.float32).reshape(pixels.shape) / 255
    invalidated = (
        NoiseProperty.WHITE | NoiseProperty.CONSTANT | NoiseProperty.LINEAR | NoiseProperty.GAUSSIAN
    )
    return Capture(noisy, capture.truth, capture.properties & ~invalidated)


def resample_capture(rng: Generator, capture: Capture) -> Capture:
    """Shifts the image by a fraction of a pixel, with bilinear interpolation."""

    def shift_image(image: Image) -> Image:
        image = np.pad(image, ((0, 1), (0, 1), (0, 0)), "reflect")
        image = (1 - vertical) * image[:-1] + vertical * image[1:]
        return (1 - horizontal) * image[:, :-1] + horizontal * image[:, 1:]

    vertical, horizontal = rng.permutation([rng.uniform(0.1, 0.5), rng.uniform(0, 0.5)]).tolist()
    return Capture(
        shift_image(capture.noisy),
        shift_image(capture.truth),
        capture.properties & ~NoiseProperty.WHITE,
    )


def compute_sharpening_response(shape: tuple[int, ...], amount: float, width: float) -> Response:
    """Returns the frequency response of an unsharp mask."""
    return 1 + amount * (1 - compute_gaussian_response(shape, width))


def draw_filter_response(rng: Generator, shape: tuple[int, ...]) -> Response:
    """Returns a Gaussian, low-pass, box, power-law or sharpening response, possibly anisotropic."""
    vertical, horizontal = compute_frequencies(shape)
    rows, columns = rng.permutation([1, rng.choice([1, 1, 1, 1, rng.random(), 0])]).tolist()
    vertical, horizontal = rows * vertical, columns * horizontal
    radius = np.hypot(vertical, horizontal)
    kinds = ["blur", "cut-off", "box", "power law", "sharpen"]
    match rng.choice(kinds, p=[0.4, 0.2, 0.1, 0.2, 0.1]):
        case "blur":
            return compute_gaussian_response(
                shape, draw_log_uniform(rng, 0.35, 1.8) * np.array([rows, columns])
            )
        case "cut-off":
            distance = radius if rng.random() < 0.5 else np.maximum(vertical, horizontal)
            cutoff, slope = rng.uniform(1, 2.8), draw_log_uniform(rng, 2, 10)
            boost = 1 + rng.choice([0, rng.uniform(0, 2)]) * radius
            return boost * scipy.special.expit(slope * (cutoff - distance))
        case "box":
            box_size = int(rng.integers(2, 5))
            return np.abs(
                scipy.special.diric(vertical, box_size) * scipy.special.diric(horizontal, box_size)
            )
        case "power law":
            return (1 + (radius / draw_log_uniform(rng, 0.15, 1.5)) ** 2) ** -rng.uniform(0.1, 0.5)
    return 1 + rng.uniform(0.3, 2) * (1 - np.exp(-(radius**2) / 2))


def shape_noise(rng: Generator, capture: Capture) -> Capture:
    """Filters the noise at constant variance and, with probability 0.5, the scene too."""
    response = draw_filter_response(rng, capture.noisy.shape)
    floor = rng.choice([0, draw_log_uniform(rng, 0.02, 0.4)]) * response.max()
    noise = apply_filter(capture.noise, np.hypot(response, floor))
    noise *= capture.noise.std() / (noise.std() or 1)
    if rng.random() < 0.5:
        capture = capture._replace(truth=apply_filter(capture.truth, response / response[0, 0]))
    return capture.replace_noise(noise, NoiseProperty.WHITE)


def add_scan_lag(rng: Generator, capture: Capture) -> Capture:
    """Leaks each pixel's noise into the following ones, as a slow amplifier does."""
    lag_weight, axis = draw_log_uniform(rng, 0.06, 0.7), int(rng.random() < 0.8)
    decay = lag_weight * rng.random()
    taps = [1, *(lag_weight * decay ** np.arange(4)).tolist()]
    noise = sum(tap * np.roll(capture.noise, lag, axis) for lag, tap in enumerate(taps))
    return capture.replace_noise(noise / np.linalg.norm(taps), NoiseProperty.WHITE)


def add_stripes(rng: Generator, capture: Capture) -> Capture:
    """Adds an offset to each row or column, which may drift along it."""
    shape, axis = capture.noisy.shape, int(rng.integers(2))
    if rng.random() < 0.6:
        offsets = draw_white_noise(rng, (shape[0], 1, 1) if axis else (1, shape[1], 1))
    else:
        offsets = draw_smooth_field(rng, shape, np.eye(2)[axis] * draw_log_uniform(rng, 5, 60))
    amount = draw_log_uniform(rng, 0.12, 0.9) * float(np.median(capture.noise.std(axis=axis)))
    return capture.replace_noise(capture.noise + amount * offsets, NoiseProperty.WHITE)


def modulate_spatially(rng: Generator, capture: Capture) -> Capture:
    """Scales the noise smoothly across the image, as coils or a flat-field correction do."""
    shape = capture.noisy.shape
    field = draw_smooth_field(rng, (*shape[:2], 1), rng.uniform(0.25, 0.6) * max(shape))
    return capture.replace_noise(
        capture.noise * np.exp(rng.uniform(0.12, 0.4) * field), NoiseProperty.UNIFORM
    )


def draw_brightness_gain(rng: Generator, truth: Image, strength: float) -> Image:
    """Returns a random smooth function of `truth`, with an RMS of 1."""
    normalised = (truth - truth.min()) / (np.ptp(truth) or 1)
    weights = strength * rng.normal(size=3) / [1, 1.5, 3]
    gain = np.exp(
        sum(w * np.cos(np.pi * (i + 1) * normalised) for i, w in enumerate(weights.tolist()))
    )
    return gain / np.sqrt(np.mean(gain**2))
