"""Small movies for the tests of multi-frame denoising."""

import numpy as np
import scipy.ndimage

from jaxsure.inference.multiframe.block import Block
from tests.helpers import make_scene

_TEXTURE = scipy.ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((96, 96)), 1.2)
TEXTURED_SCENE = (make_scene(0, (96, 96)) + 60 * _TEXTURE).astype("f4")
STATIC_MOVIE = np.repeat(TEXTURED_SCENE[None, :48, :48], 16, axis=0)


def make_block(frames, variances):
    """Returns (T, H, W) frames as a block with white noise."""
    arrays = (array[..., None].astype("f4") for array in np.broadcast_arrays(frames, variances))
    return Block(*arrays, np.ones((1, 6, 6)))


def make_drifting_movie(shifts):
    return np.stack([np.roll(TEXTURED_SCENE, shift, (0, 1))[20:68, 20:68] for shift in shifts])


def make_ripple(phases):
    rows, columns = np.indices(STATIC_MOVIE.shape[1:])
    return 30 * np.sin(0.93 * rows + 0.41 * columns + np.reshape(phases, (-1, 1, 1)))
