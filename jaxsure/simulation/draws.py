"""Random numbers, random fields and DCT-domain filters for the simulator."""

import numpy as np
import scipy.fft
from jaxtyping import Float
from numpy.random import Generator
from numpy.typing import ArrayLike

type Response = Float[np.ndarray, "height width"]


def draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_white_noise(rng: Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def compute_frequencies(
    shape: tuple[int, ...],
) -> tuple[Float[np.ndarray, "height 1"], Float[np.ndarray, "1 width"]]:
    """Returns the vertical and horizontal frequency of each DCT coefficient, in radians/pixel."""
    vertical, horizontal = (np.pi * np.arange(size, dtype=np.float32) / size for size in shape[:2])
    return vertical[:, None], horizontal[None, :]


def apply_filter(
    image: Float[np.ndarray, "height width ..."], response: Response
) -> Float[np.ndarray, "height width ..."]:
    """Applies a symmetric filter, whose `response` is given at `compute_frequencies`."""
    coefficients = scipy.fft.dctn(image, axes=(0, 1), norm="ortho")
    coefficients *= response.reshape(response.shape + (1,) * (image.ndim - response.ndim))
    return scipy.fft.idctn(coefficients, axes=(0, 1), norm="ortho")


def compute_gaussian_response(shape: tuple[int, ...], width: ArrayLike) -> Response:
    """Returns the response of a Gaussian blur. `width` is a scalar or (rows, columns)."""
    vertical, horizontal = compute_frequencies(shape)
    row_width, column_width = np.broadcast_to(width, 2).tolist()
    # The bound avoids subnormal numbers, which are slow.
    exponent = ((row_width * vertical) ** 2 + (column_width * horizontal) ** 2) / 2
    return np.exp(-np.minimum(exponent, 20))


def draw_smooth_field(rng: Generator, shape: tuple[int, ...], width: ArrayLike) -> np.ndarray:
    """Returns blurred white noise with zero mean and unit variance."""
    field = apply_filter(draw_white_noise(rng, shape), compute_gaussian_response(shape, width))
    return (field - field.mean()) / field.std()
