"""The noise estimator's training set: its features of simulated images, and their targets."""

import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Float
from numpy.random import Generator

from experiments.bundle.estimator_captures import simulate_capture
from experiments.bundle.scenes import Scenes
from experiments.bundle.workers import Workers
from jaxsure.data import bands
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.io import tensors
from jaxsure.io.files import write_atomically
from jaxsure.noise.estimation.blocks import Blocks, sample_blocks
from jaxsure.noise.estimation.features import MAX_TRAINING_BLOCKS, Features, extract_features
from jaxsure.noise.estimation.network import NOISELESS_ENERGY_FRACTION
from jaxsure.noise.estimation.profile import measure_profile
from jaxsure.simulation import Capture
from jaxsure.simulation.draws import draw_log_uniform

# For each number of blocks that the estimator is shown, the range of the images' side lengths.
SIZE_RANGES = {32: (28, 97), MAX_TRAINING_BLOCKS: (97, 256)}
_CROP_SIZE = 48
_SHARD_SIZE = 250
# The RMS change to a clean image, from 0 to 1, that costs as much as leaving the noise: 40 dB.
_CLEAN_TOLERANCE = 0.01
_PER_BLOCK_FIELDS = ("energies", "statistics", "knot_weights", "grid_weights")


class Target(NamedTuple):
    """The ground truth of a simulated image, in the features' unit and padded to three channels.

    Attributes:
      spectrum, variances, spatial_factor: Logarithms, as in `NoisePrediction`.
      knots, knot_fractions: As in `NoiseProfile`, with the knots relative to the crop's mean.
      properties: 1 for each `NoiseProperty` that holds.
      gain: The gain of shot noise, or 0 if the simulator does not give it.
      log_reference: The log of the MSE that has a cost of 1: the noise's, or a clean image's
        tolerance.
      crop_truth, crop_noise: A random crop. Grey is stored as three equal channels.
      crop_position: The crop's centre, from 0 to 1 across the image.
    """

    spectrum: Float[np.ndarray, "3 36"]
    variances: Float[np.ndarray, "3 8"]
    spatial_factor: Float[np.ndarray, "9"]
    knots: Float[np.ndarray, "3 8"]
    knot_fractions: Float[np.ndarray, "3 8"]
    properties: Float[np.ndarray, " properties"]
    gain: Float[np.ndarray, ""]
    log_reference: Float[np.ndarray, ""]
    crop_truth: Float[np.ndarray, "48 48 3"]
    crop_noise: Float[np.ndarray, "48 48 3"]
    crop_position: Float[np.ndarray, "2"]


type Examples = tuple[Features, Target]


class DatasetBuilder:
    """Simulates images in shards, which are cached in `directory`."""

    def __init__(
        self,
        originals: Scenes,
        estimates: Scenes,
        directory: Path,
        worker_count: int,
        hard_fraction: float,
    ) -> None:
        self._originals, self._estimates = originals, estimates
        self._directory = directory / f"hard-{hard_fraction:g}"
        self._worker_count, self._hard_fraction = worker_count, hard_fraction

    def build_examples(self, count: int, block_count: int, seed: int) -> Examples:
        """Returns at least `count` examples along the first axis, in float16."""
        size = min(count, _SHARD_SIZE)
        keys = [(seed, block_count, size, index) for index in range(-(-count // size))]
        with Workers(self._write_shard, self._worker_count) as workers:
            paths = [job.result() for job in list(map(workers.submit_call, keys))]
        example = self._simulate_example(np.random.default_rng(0), block_count)
        examples = jax.tree.map(lambda x: np.empty((len(keys) * size, *x.shape), x.dtype), example)
        for start, path in zip(itertools.count(0, size), paths):
            shard = safetensors.numpy.load_file(path)
            for name, array in tensors.flatten_by_path(examples).items():
                array[start : start + size] = shard[name]
        return examples

    def _write_shard(self, key: tuple[int, int, int, int]) -> Path:
        path = self._directory / f"{'-'.join(map(str, key))}.safetensors"
        if not path.exists():
            rng, (_, block_count, size, _) = np.random.default_rng(key), key
            examples = [self._simulate_example(rng, block_count) for _ in range(size)]
            shard = jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
            with write_atomically(path) as temporary_path:
                safetensors.numpy.save_file(tensors.flatten_by_path(shard), temporary_path)
        return path

    def _simulate_example(self, rng: Generator, block_count: int) -> Examples:
        while True:
            size = int(draw_log_uniform(rng, *SIZE_RANGES[block_count]))
            capture = simulate_capture(
                rng, self._originals, self._estimates, size, self._hard_fraction
            )
            noisy, truth = (sample_blocks([image], MAX_TRAINING_BLOCKS) for image in capture[:2])
            if not (is_varying := noisy.find_varying()).any():
                continue
            noisy, truth = noisy.select(is_varying), truth.select(is_varying)
            features, _, unit_variance = extract_features(noisy, is_varying.mean())
            target = _build_target(rng, capture, noisy, truth, features, unit_variance)
            indices = np.resize(rng.permutation(len(noisy.pixels)), block_count)
            features = features._replace(
                **{name: getattr(features, name)[indices] for name in _PER_BLOCK_FIELDS}
            )
            example = jax.tree.map(lambda x: np.float16(np.clip(x, -6e4, 6e4)), (features, target))
            if all(np.isfinite(array).all() for array in jax.tree.leaves(example)):
                return example


def _build_target(
    rng: Generator,
    capture: Capture,
    noisy: Blocks,
    truth: Blocks,
    features: Features,
    unit_variance: float,
) -> Target:
    profile, properties = (
        measure_profile(noisy, truth).simplify(capture.properties),
        capture.properties,
    )
    knots, variances = profile.knots, profile.variances
    if capture.gain:  # The measured slope is meaningless where the scene has little contrast.
        centres = np.sum(profile.knot_fractions * knots, axis=1, keepdims=True)
        variances = profile.mean_variances[:, None] + capture.gain * (knots - centres)
    spectrum = profile.spectrum.reshape(len(knots), -1)
    variances = np.maximum(variances, 0.01 * profile.mean_variances[:, None]) / unit_variance
    reference = np.mean(capture.noise**2)
    if (
        NoiseProperty.NOISY not in properties
        or profile.mean_variances.mean() < 1e-6 * unit_variance
    ):
        spectrum = NOISELESS_ENERGY_FRACTION * np.exp(features.quiet_energies[: len(spectrum)])
        power = np.mean(spectrum @ bands.BAND_WEIGHTS.ravel())
        spectrum, variances = spectrum / power, np.full_like(variances, power)
        properties, reference = properties & NoiseProperty.COLOUR, _CLEAN_TOLERANCE**2

    size, crop_shape = len(capture.noisy), (_CROP_SIZE, _CROP_SIZE, 3)
    corner = rng.integers(max(size - _CROP_SIZE, 0) + 1, size=2)
    crops = np.stack([capture.truth, capture.noise])[
        :, corner[0] : corner[0] + _CROP_SIZE, corner[1] : corner[1] + _CROP_SIZE
    ]
    padding = (0, _CROP_SIZE - crops.shape[1])
    crop_truth, crop_noise = np.pad(crops, ((0, 0), padding, padding, (0, 0)), "symmetric")
    mean, scale = crop_truth.mean(axis=(0, 1)), unit_variance**-0.5
    channel_padding = ((0, 3 - len(knots)), (0, 0))
    return Target(
        np.pad(np.log(spectrum), channel_padding),
        np.pad(np.log(np.maximum(variances, 1e-9)), channel_padding),
        np.log(profile.spatial_factor.ravel()),
        np.pad((knots - mean[:, None]) * scale, channel_padding),
        np.pad(profile.knot_fractions, channel_padding),
        np.array([noise_property in properties for noise_property in NoiseProperty]),
        (capture.gain or 0) * scale,
        np.log(reference / unit_variance),
        np.broadcast_to((crop_truth - mean) * scale, crop_shape),
        np.broadcast_to(crop_noise * scale, crop_shape),
        (corner + crops.shape[1] / 2) / size,
    )
