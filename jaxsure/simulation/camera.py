"""A colour camera: its raw mosaic, and the image signal processing that develops it."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
from jaxtyping import Bool, Float
from numpy.random import Generator

from jaxsure.data.colour import mix_channels
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation.capture import (
    Capture,
    Image,
    compress_capture,
    compute_expectation,
    compute_sharpening_response,
    draw_brightness_gain,
    quantise_capture,
)
from jaxsure.simulation.detectors import INDEPENDENT, draw_sigma
from jaxsure.simulation.draws import (
    apply_filter,
    compute_gaussian_response,
    draw_log_uniform,
    draw_white_noise,
)
from jaxsure.simulation.noise_reduction import LUMA, filter_adaptively, filter_linearly

_TENT = np.outer([1, 2, 1], [1, 2, 1]) / 4
_CROSS = np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
_PROPERTIES = NoiseProperty.NOISY | NoiseProperty.UNIFORM


class ToneCurve(NamedTuple):
    """A power law with an offset `toe`, mixed with an S-curve of weight `contrast`."""

    gamma: float
    toe: float
    contrast: float = 0.0

    def encode(self, light: np.ndarray) -> np.ndarray:
        black, output_range = self._compute_range()
        value = ((np.clip(light, 0, 1) + self.toe) ** (1 / self.gamma) - black) / output_range
        return value + self.contrast * value * (1 - value) * (2 * value - 1)

    def linearise(self, picture: Image) -> np.ndarray:
        """Inverts the power law, ignoring the S-curve."""
        black, output_range = self._compute_range()
        return np.maximum((picture * output_range + black) ** self.gamma - self.toe, 0)

    def compute_slope(self, light: np.ndarray) -> np.ndarray:
        """Returns the derivative of the power law, ignoring the S-curve."""
        return (light + self.toe) ** (1 / self.gamma - 1) / (self.gamma * self._compute_range()[1])

    def _compute_range(self) -> tuple[float, float]:
        black = self.toe ** (1 / self.gamma)
        return black, (1 + self.toe) ** (1 / self.gamma) - black


class Sensor(NamedTuple):
    """A Bayer sensor, and the linear steps from its mosaic to RGB.

    Attributes:
      bayer: True for the one colour that each pixel measures.
      white_balance: Each colour's gain.
      correction: The matrix from the sensor's colours to the picture's.
      guide_weight: 0 demosaicks bilinearly. At 1 each colour takes its detail from the others.
    """

    bayer: Bool[np.ndarray, "height width 3"]
    white_balance: Float[np.ndarray, "3"]
    correction: Float[np.ndarray, "3 3"]
    guide_weight: float

    def measure_light(self, light: np.ndarray) -> np.ndarray:
        return np.maximum(mix_channels(light, np.linalg.inv(self.correction)), 0)

    def sample_mosaic(self, image: Image) -> np.ndarray:
        return np.sum(image * self.bayer, axis=2)

    def develop_mosaic(self, mosaic: np.ndarray) -> np.ndarray:
        def interpolate(plane: np.ndarray, kernel: np.ndarray) -> np.ndarray:
            return scipy.ndimage.correlate(plane, kernel, mode="mirror")

        bayer = self.bayer
        detail = mosaic - interpolate(mosaic, np.kron(_CROSS, [[1, 0], [0, 0]])[:5, :5] / 2)
        green = interpolate(mosaic * bayer[..., 1], _CROSS)
        green += self.guide_weight * detail * ~bayer[..., 1]
        guide = self.guide_weight * green
        red, blue = (guide + interpolate((mosaic - guide) * bayer[..., c], _TENT) for c in (0, 2))
        return mix_channels(np.stack([red, green, blue], axis=-1), self.correction)


def simulate_mosaic(rng: Generator, scene: Image) -> Capture:
    """Simulates one plane of photon counts behind a Bayer pattern."""
    sensor = _draw_sensor(rng, scene.shape)
    light = _broadcast_to_rgb(scene) ** rng.uniform(1, 2.2) / sensor.white_balance + 0.002
    truth = sensor.sample_mosaic(light)[..., None]
    gain = float(truth.mean()) / draw_log_uniform(rng, 3, 500)
    noisy = gain * (
        rng.poisson(truth / gain) + rng.uniform(0, 3) * draw_white_noise(rng, truth.shape)
    )
    return Capture(noisy, truth, INDEPENDENT | NoiseProperty.LINEAR | NoiseProperty.MOSAIC)


def simulate_camera(rng: Generator, scene: Image) -> Capture:
    """Simulates a camera's output: noise reduction, sharpening, gamma, and often a JPEG."""
    capture = _match_channels(rng, _develop_picture(rng, scene, 0.2, 18), scene)
    if rng.random() < 0.65:
        return compress_capture(rng, capture, 100 - draw_log_uniform(rng, 1, 25))
    return quantise_capture(capture)


def simulate_recompressed(rng: Generator, scene: Image) -> Capture:
    """Simulates a camera's output that was saved again at JPEG quality 70 to 98."""
    capture = _match_channels(rng, _develop_picture(rng, scene, 0.55, 10), scene)
    if rng.random() < 0.4:
        capture = compress_capture(rng, capture, rng.uniform(90, 99))
    quality = rng.choice([rng.uniform(70, 80), rng.uniform(70, 98)])
    return compress_capture(rng, capture, quality, int(rng.choice([2, 2, 2, 1, 0])))


def simulate_phone(rng: Generator, scene: Image) -> Capture:
    """Simulates a small sensor with no noise reduction, up to sigma 45 of 255.

    The tone curve and clipping shift the mean of many captures from the noise-free picture, by
    `Capture.bias`.
    """
    tone = ToneCurve(
        float(rng.choice([2.4, 2.2, rng.uniform(1.8, 2.6)])),
        draw_log_uniform(rng, 0.001, 0.012),
        float(rng.choice([0, rng.uniform(0, 0.8)])),
    )
    sensor = _draw_sensor(rng, scene.shape)
    lens = compute_gaussian_response(scene.shape, rng.choice([0, 1, 1]) * rng.uniform(0.3, 1.3))
    light = tone.linearise(np.clip(apply_filter(_broadcast_to_rgb(scene), lens), 0, 1))
    sensed, balance = sensor.measure_light(light), sensor.white_balance

    # Variances are first computed for a gain of 1, and then scaled to the target sigma.
    read_variance = draw_log_uniform(rng, 0.001, 0.08) * balance**2
    variance = sensed * balance + read_variance
    unit_noise = sensor.develop_mosaic(
        np.sqrt(sensor.sample_mosaic(variance)) * draw_white_noise(rng, scene.shape[:2])
    )
    gain = float((draw_sigma(rng, 2.5, 48) / np.std(tone.compute_slope(light) * unit_noise)) ** 2)
    photon_size = gain * sensor.sample_mosaic(balance)
    mosaic = photon_size * rng.poisson(sensor.sample_mosaic(sensed) / photon_size)
    mosaic += np.sqrt(gain * sensor.sample_mosaic(read_variance)) * draw_white_noise(
        rng, mosaic.shape
    )
    mean = sensed
    if rng.random() < 0.5:  # The black level is subtracted, and negative values are clipped.
        mosaic = np.maximum(mosaic, 0)
        mean = compute_expectation(lambda x: np.maximum(x, 0), sensed, np.sqrt(gain * variance))
    noise = sensor.develop_mosaic(np.float32(mosaic - sensor.sample_mosaic(mean)))
    mean = light + mix_channels(mean - sensed, sensor.correction)
    truth = compute_expectation(
        tone.encode, mean, _fit_sigma(noise, mix_channels(variance, sensor.correction**2))
    )

    capture = _match_channels(rng, Capture(tone.encode(mean + noise), truth, _PROPERTIES), scene)
    if rng.random() < 0.2:
        capture = compress_capture(rng, capture, 100 - draw_log_uniform(rng, 1, 20))
    # One channel cannot be distinguished from a detector's counts, whose mean must be preserved.
    bias = truth - tone.encode(light) if scene.shape[2] == 3 else None
    return quantise_capture(capture)._replace(bias=bias)


def _develop_picture(
    rng: Generator, scene: Image, adaptive_probability: float, max_sigma: float
) -> Capture:
    """Returns an RGB capture before quantisation, with luma noise of up to `max_sigma` of 255.

    The steps before the tone curve are linear, so they are applied to the noise separately.
    """
    gamma = float(rng.choice([1, 2.2, 2.2, 2.2, 2.2, rng.uniform(1.5, 2.6)]))
    tone, sensor = (
        ToneCurve(gamma, draw_log_uniform(rng, 0.002, 0.05)),
        _draw_sensor(rng, scene.shape),
    )
    sharpen = compute_sharpening_response(
        scene.shape, rng.choice([0, rng.uniform(0, 1.5)]), rng.uniform(0.6, 2)
    )
    lens = compute_gaussian_response(scene.shape, rng.choice([0, 1, 1]) * rng.uniform(0.3, 1.3))
    picture = np.clip(apply_filter(_broadcast_to_rgb(scene), lens * sharpen), 0, 1)
    light, balance = tone.linearise(picture), sensor.white_balance

    variance = (
        sensor.measure_light(light) * balance + draw_log_uniform(rng, 0.001, 0.1) * balance**2
    )
    noise = sensor.develop_mosaic(
        np.sqrt(sensor.sample_mosaic(variance)) * draw_white_noise(rng, scene.shape[:2])
    )
    is_adaptive = rng.random() < adaptive_probability
    if rng.random() < (0.4 if is_adaptive else 0.9):
        noise = filter_linearly(rng, noise, picture)
    gain = draw_brightness_gain(rng, picture @ LUMA, 0.2)[..., None]
    noise = gain * apply_filter(noise, sharpen)
    sigma = draw_log_uniform(rng, 1.8, max_sigma) * (1.4 if is_adaptive else 1) / 255
    noise *= sigma / np.std((tone.compute_slope(light) * noise) @ LUMA)
    sigmas = _fit_sigma(noise, gain**2 * mix_channels(variance, sensor.correction**2))
    capture = Capture(
        tone.encode(light + noise),
        compute_expectation(tone.encode, light, sigmas),
        _PROPERTIES,
    )
    return filter_adaptively(rng, capture) if is_adaptive else capture


def _fit_sigma(noise: Image, variance: Image) -> np.ndarray:
    """Returns each value's standard deviation, from `variance` up to a factor for each channel."""
    return np.sqrt(variance * np.mean(noise**2 / variance, axis=(0, 1)))


def _match_channels(rng: Generator, capture: Capture, scene: Image) -> Capture:
    """For a grey scene, reduces RGB to its luma or to one channel."""
    if scene.shape[2] == 3:
        return capture
    weights = LUMA if rng.random() < 0.6 else np.eye(3)[rng.integers(3)]
    noisy, truth = ((image @ weights)[..., None] for image in capture[:2])
    return Capture(noisy, truth, capture.properties)


def _broadcast_to_rgb(scene: Image) -> np.ndarray:
    return np.broadcast_to(scene, (*scene.shape[:2], 3))


def _draw_sensor(rng: Generator, shape: tuple[int, ...]) -> Sensor:
    rows, columns = ((np.arange(size) + rng.integers(2)) % 2 for size in shape[:2])
    crosstalk = rng.uniform(0.3, 1, (3, 3)) * [[0, 1, 0.3], [0.6, 0, 1], [0.2, 1, 0]]
    crosstalk *= rng.choice([0, 1, 1, 1]) * rng.uniform(0.2, 0.9)
    return Sensor(
        np.add.outer(rows, columns)[..., None] == np.arange(3),
        np.array([rng.uniform(1.2, 2.5), 1, rng.uniform(1.2, 2.5)], np.float32),
        np.diag(1 + crosstalk.sum(axis=1)) - crosstalk,
        float(rng.choice([0, 1, 1, rng.uniform(0.5, 1), rng.random()])),
    )
