"""Consecutive frames and their noise."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage
from jaxtyping import Float
from numpy.random import Generator

from jaxsure.data import bands
from jaxsure.data.colour import convert_to_rgb

type Frames = Float[np.ndarray, "frames height width channels"]


class Block(NamedTuple):
    """Frames whose noise is independent between frames.

    Attributes:
      pixels: The noisy frames, with one channel or three colours.
      variances: The noise variance of each value.
      spectrum: The noise spectrum within a frame, as in `NoiseProfile`.
    """

    pixels: Frames
    variances: Frames
    spectrum: Float[np.ndarray, "channels 6 6"]

    def crop(self, index: slice | tuple[slice, ...]) -> Block:
        return Block(self.pixels[index], self.variances[index], self.spectrum)

    def draw_noise(self, rng: Generator) -> Frames:
        """Returns Gaussian noise with the block's variances and spectrum."""
        noise = rng.standard_normal(self.pixels.shape, np.float32)
        if np.any(self.spectrum != 1):
            rows, columns = map(bands.get_band_indices, noise.shape[1:3])
            gains = np.sqrt(self.spectrum.T[columns, rows[:, None]], dtype=np.float32)
            noise = convert_to_rgb(scipy.fft.idctn(noise * gains, axes=(1, 2), norm="ortho"))
        return noise * np.sqrt(self.variances)


# Denoises each frame of a block independently.
type BlockDenoiser = Callable[[Block], Frames]


def smooth_frames(frames: np.ndarray, width: float) -> np.ndarray:
    """Applies a Gaussian filter along axes 1 and 2. Zero padding keeps border noise no stronger."""
    return scipy.ndimage.gaussian_filter(frames, width, mode="constant", truncate=3, axes=(1, 2))


def subtract_frame_means(frames: np.ndarray) -> np.ndarray:
    return frames - frames.mean((1, 2), keepdims=True)
