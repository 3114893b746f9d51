"""Shortcuts for reading and writing images in tests, without running a denoiser."""

from pathlib import Path

import numpy as np

from jaxsure.io.images import read_images, write_images
from tests.helpers import add_white_noise, make_scene

CLEAN = make_scene(0, (48, 48))
NOISE_SIGMA = 15
NOISY_VOLUME = np.rint(add_white_noise(np.stack([CLEAN] * 4), 0, NOISE_SIGMA)).astype("i2")
SPACING = {"X": 0.25, "Y": 0.5, "Z": 2.0}


def make_pixels(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def read_image(path, **options):
    (image,) = read_images(Path(path), **options)
    return image


def write_image(path, image):
    return write_images(Path(path), [image])


def add_one(frame):
    return frame + 1


def transform_file(source, target, transform=lambda frame: frame, dtype=None, **options):
    """Takes a file through the steps of denoising, with `transform` in place of the denoiser.

    Returns the conversion's notes, joined.
    """
    outputs = []
    for image in read_images(Path(source), **options):
        outputs.append(image.allocate_like(dtype and np.dtype(dtype)))
        for index, frame in enumerate(image.stack):
            outputs[-1].write_region(index, np.s_[:, :], transform(frame.astype(float)), image)
    return "; ".join(write_images(Path(target), outputs, Path(source)))


def truncate_file(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])
