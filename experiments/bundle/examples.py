"""The bundled denoiser's simulated training examples. No clean image reaches this module."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

from experiments.bundle.scenes import Scenes, draw_kind
from jaxsure.data import bands
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.noise.estimation.blocks import sample_blocks
from jaxsure.noise.estimation.profile import measure_profile
from jaxsure.noise.models.interpolation import KNOT_COUNT, interpolate_spatial_factor
from jaxsure.simulation import Capture
from jaxsure.simulation.detectors import WHITE_GAUSSIAN, draw_sigma
from jaxsure.simulation.draws import (
    apply_filter,
    compute_frequencies,
    draw_log_uniform,
    draw_white_noise,
)

# "mapped" has a known variance at each pixel, and "aliased" resembles a solver's error. The other
# kinds are the simulator's.
_KIND_WEIGHTS = {
    "aliased": 7,
    "mapped": 1.5,
    "white": 11,
    "compressed": 2.5,
    "shot": 25,
    "correlated": 9,
    "enlarged": 3,
    "speckle": 2.5,
    "rician": 2,
    "ct": 1.5,
    "camera": 14,
    "recompressed": 13,
    "phone": 15,
    "mosaic": 2.5,
}
# The standard deviation of the error in a log variance that the network is trained to expect.
_WHITE_ERROR, _CORRELATED_ERROR = 0.06, 0.25


class Example(NamedTuple):
    """The arguments of `InformedUNet` and its target. Grey is stored as three equal channels.

    Attributes:
      noisy, target: In units of the noise level.
      spatial_factor: The network's `place` input.
      curve, spectrum: As the network takes them.
      flux_weight: 1 if the output must keep the input's mean, and otherwise 0.
    """

    noisy: Float[np.ndarray, "height width 3"]
    target: Float[np.ndarray, "height width 3"]
    spatial_factor: Float[np.ndarray, "height width 1"]
    curve: Float[np.ndarray, "2 3 8"]
    spectrum: Float[np.ndarray, "3 6 6"]
    flux_weight: Float[np.ndarray, ""]


def simulate_example(scenes: Scenes, size: int, rng: Generator) -> Example:
    while True:
        kind = draw_kind(rng, _KIND_WEIGHTS)
        if kind == "mapped":
            example: Example | None = _simulate_mapped(rng, scenes, size)
        elif kind == "aliased":
            example = _describe_capture(rng, _simulate_aliased(rng, scenes, size))
        else:
            example = _describe_capture(rng, scenes.simulate_capture(rng, size, kind))
        if example and all(np.isfinite(field).all() for field in example):
            return Example(*(np.asarray(field, np.float32) for field in _convert_to_rgb(example)))


def _simulate_aliased(rng: Generator, scenes: Scenes, size: int) -> Capture:
    """Adds noise that is strongest in the bands that a scanner samples sparsely."""
    scene = scenes.draw_view(rng, size, 1, rng.random() < 0.4)
    vertical, horizontal = compute_frequencies(scene.shape)
    rows, columns = rng.permutation([1, rng.choice([1, 1, 0])]).tolist()
    radius = np.hypot(rows * vertical, columns * horizontal) / draw_log_uniform(rng, 0.1, 1.5)
    decay = (1 + np.hypot(vertical, horizontal) / 0.4) ** -rng.uniform(0, 1.5)
    response = (1 - np.exp(-(radius**2)) + draw_log_uniform(rng, 0.01, 0.5)) * decay
    noise = apply_filter(draw_white_noise(rng, scene.shape), response)
    noise *= draw_sigma(rng, 1.5, 45) / noise.std()
    return Capture(scene + noise, scene, WHITE_GAUSSIAN & ~NoiseProperty.WHITE)


def _simulate_mapped(rng: Generator, scenes: Scenes, size: int) -> Example:
    scene = scenes.draw_view(rng, size, 1, rng.random() < 0.5)
    levels = np.exp(rng.uniform(0.1, 1) * draw_white_noise(rng, scene.shape))
    levels[rng.random(scene.shape) < draw_log_uniform(rng, 0.001, 0.5)] *= draw_log_uniform(
        rng, 1, 20
    )
    levels /= np.sqrt(np.mean(levels**2))
    target = (scene - scene.mean()) / draw_sigma(rng, 4, 50)
    noisy = target + levels * draw_white_noise(rng, scene.shape)
    return Example(
        noisy, target, levels**2, np.ones((2, 1, KNOT_COUNT)), bands.WHITE_SPECTRUM[None], 1
    )


def _describe_capture(rng: Generator, capture: Capture) -> Example | None:
    """Adds a noise description with errors like the estimator's. Returns None without noise."""
    noisy, truth = (sample_blocks([image], 4096) for image in capture[:2])
    if (is_varying := noisy.find_varying()).mean() < 0.25:
        return None
    profile = measure_profile(noisy.select(is_varying), truth.select(is_varying))
    mean_variance = profile.mean_variances.mean()
    if mean_variance < 1e-10:
        return None
    properties = (
        capture.properties if rng.random() < 0.8 else capture.properties & NoiseProperty.UNIFORM
    )
    error = _WHITE_ERROR if NoiseProperty.WHITE in properties else _CORRELATED_ERROR
    profile = profile.simplify(properties)
    spectrum, variances = profile.spectrum, profile.variances
    if NoiseProperty.WHITE not in properties:
        coarseness = 1 - np.add.outer(*[np.linspace(0, 0.5, bands.BAND_COUNT)] * 2)
        offsets, tilts = error * rng.normal(size=(2, len(spectrum), 1, 1))
        spectrum = spectrum * np.exp(offsets / 2 + tilts * coarseness)
    if NoiseProperty.CONSTANT not in properties:
        variances = variances * np.exp(error * rng.normal() * np.linspace(-0.5, 0.5, KNOT_COUNT))
    power = np.mean(np.sum(spectrum * bands.BAND_WEIGHTS, axis=(1, 2)))
    sigma = np.sqrt(mean_variance * power * np.exp(error * rng.normal() / 2))
    mean = capture.noisy.mean(axis=(0, 1))
    target = capture.truth if capture.bias is None else capture.truth - capture.bias
    return Example(
        (capture.noisy - mean) / sigma,
        (target - mean) / sigma,
        interpolate_spatial_factor(profile.spatial_factor, target.shape, np.s_[:, :])[..., None],
        np.stack([(profile.knots - mean[:, None]) / sigma, variances / mean_variance]),
        spectrum / power,
        capture.bias is None,
    )


def _convert_to_rgb(example: Example) -> Example:
    if example.noisy.shape[2] == 3:
        return example
    return example._replace(
        noisy=np.repeat(example.noisy, 3, axis=2),
        target=np.repeat(example.target, 3, axis=2),
        curve=np.repeat(example.curve, 3, axis=1),
        spectrum=example.spectrum * np.reshape([3, 0, 0], (3, 1, 1)),
    )
