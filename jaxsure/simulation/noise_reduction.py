"""In-camera noise reduction, which smooths chroma far more than luma."""

import numpy as np
import scipy.ndimage
from numpy.random import Generator

from jaxsure.data.colour import convert_to_opponent, convert_to_rgb
from jaxsure.simulation.capture import Capture, Image
from jaxsure.simulation.draws import apply_filter, compute_frequencies, draw_log_uniform

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def filter_linearly(rng: Generator, noise: Image, picture: Image) -> Image:
    """Low-pass filters (H, W, 3) `noise`. The edges of `picture` may weaken the luma filter."""

    def apply_low_pass(planes: np.ndarray, width: float, min_gain: float) -> np.ndarray:
        # A filter with several scales has a longer tail than a Gaussian's, which is the limit.
        response = (1 + (width * radius) ** 2 / (2 * order)) ** -order
        return apply_filter(planes, min_gain + (1 - min_gain) * response)

    radius, order = np.hypot(*compute_frequencies(noise.shape)), draw_log_uniform(rng, 0.7, 8)
    luma = (noise @ LUMA)[..., None]
    chroma = apply_low_pass(
        convert_to_opponent(noise - luma),
        draw_log_uniform(rng, 0.6, 5),
        draw_log_uniform(rng, 0.005, 0.2),
    )
    chroma = convert_to_rgb(chroma) * draw_log_uniform(rng, 0.25, 1.3)
    residual = apply_low_pass(luma, rng.uniform(0.2, 1.2), draw_log_uniform(rng, 0.02, 0.6))
    if rng.random() < 0.35:  # An adaptive filter passes strong noise, and any near an edge.
        edges = np.hypot(*np.gradient(scipy.ndimage.gaussian_filter(picture @ LUMA, 1)))[..., None]
        fine = apply_low_pass(luma, 0.6, 0) - residual
        activity = (fine / fine.std()) ** 2 / 8 + edges / draw_log_uniform(rng, 0.01, 0.1)
        residual += (apply_low_pass(luma, 0.5, 0) - residual) * activity / (1 + activity)
    return residual + chroma


def filter_adaptively(rng: Generator, capture: Capture) -> Capture:
    """Applies a multi-scale Wiener filter, which leaves the noise near edges and in outliers.

    `truth` is filtered with the gains of the expected local energy, so it does not depend on the
    noise that was drawn.
    """
    planes = convert_to_opponent(np.stack([capture.truth, capture.noise]).astype(np.float32))
    output = np.zeros_like(planes)
    strength = np.float32([draw_log_uniform(rng, 0.4, 5), *[draw_log_uniform(rng, 2, 20)] * 2])
    min_gain = np.float32(
        [draw_log_uniform(rng, 0.1, 0.8), *[draw_log_uniform(rng, 0.02, 0.4)] * 2]
    )
    decay, window = np.float32([rng.uniform(0.3, 0.8), 0.9, 0.9]), rng.uniform(0.5, 1.5)
    for level, width in enumerate(rng.uniform(0.7, 1.1) * np.array([1, 2, 4])):
        smoothed = scipy.ndimage.gaussian_filter(planes, width, truncate=2.5, axes=(1, 2))
        signal, noise = planes - smoothed
        detail, planes = np.stack([signal, signal + noise]), smoothed
        energy = scipy.ndimage.gaussian_filter(
            detail**2, window * (1 + width), truncate=2, axes=(1, 2)
        )
        variance = np.mean(noise**2, (0, 1)) + 1e-12
        energy[0] += variance
        attenuation = np.maximum(1 - strength * decay**level * variance / (energy + 1e-12), 0)
        floor = min_gain ** (decay**level)
        output += detail * (floor + (1 - floor) * attenuation)
    truth, noisy = convert_to_rgb(output + np.stack([planes[0], planes.sum(axis=0)]))
    return Capture(noisy, truth, capture.properties)
