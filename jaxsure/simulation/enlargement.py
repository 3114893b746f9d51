"""Images that were enlarged after capture, so that adjacent pixels have correlated noise."""

import numpy as np
import PIL.Image
from numpy.random import Generator

from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation import detectors
from jaxsure.simulation.capture import Capture, Image, quantise_capture
from jaxsure.simulation.draws import draw_log_uniform

Resampling = PIL.Image.Resampling


def simulate_enlarged(rng: Generator, scene: Image) -> Capture:
    """Adds white or shot noise at a lower resolution, and replicates or interpolates the pixels."""
    shape = np.array(scene.shape[:2])
    if rng.random() < 0.65:
        method, factor = Resampling.NEAREST, rng.choice([2, 2, 2, 3, 4, rng.uniform(1.3, 3)])
    else:
        method = Resampling(rng.choice([Resampling.BILINEAR, Resampling.BICUBIC]))
        factor = rng.choice([2, draw_log_uniform(rng, 1.3, 3)])
    factors = np.array([factor, factor]) if rng.random() < 0.85 else rng.permutation([1, factor])
    small_shape = np.ceil(shape / factors).astype(int) + 1
    small_scene = _resize_image(scene, small_shape, Resampling.BOX)
    simulate_detector = (
        detectors.simulate_white_noise if rng.random() < 0.6 else detectors.simulate_shot_noise
    )
    capture = simulate_detector(rng, small_scene)

    row, column = rng.integers(np.floor(factors).astype(int)) * rng.integers(2)
    window = np.s_[row : row + shape[0], column : column + shape[1]]
    large_shape = np.rint(small_shape * factors).astype(int)
    noisy, truth = (_resize_image(image, large_shape, method)[window] for image in capture[:2])
    capture = Capture(noisy, truth, capture.properties & ~NoiseProperty.WHITE)
    return quantise_capture(capture) if rng.random() < 0.3 else capture


def _resize_image(image: Image, shape: np.ndarray, method: Resampling) -> Image:
    planes = map(PIL.Image.fromarray, np.moveaxis(image, 2, 0).astype(np.float32))
    return np.stack([plane.resize(shape[::-1].tolist(), method) for plane in planes], axis=2)
