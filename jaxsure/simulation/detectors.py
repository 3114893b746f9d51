"""Simulators of scientific detectors. Each takes a random generator and a scene from 0 to 1."""

import numpy as np
from numpy.random import Generator

from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation.capture import (
    Capture,
    Image,
    add_scan_lag,
    add_stripes,
    clip_capture,
    compress_capture,
    draw_brightness_gain,
    modulate_spatially,
    quantise_capture,
    resample_capture,
    shape_noise,
)
from jaxsure.simulation.draws import (
    apply_filter,
    compute_gaussian_response,
    draw_log_uniform,
    draw_white_noise,
)

INDEPENDENT = NoiseProperty.NOISY | NoiseProperty.WHITE | NoiseProperty.UNIFORM
WHITE_GAUSSIAN = (
    INDEPENDENT | NoiseProperty.CONSTANT | NoiseProperty.LINEAR | NoiseProperty.GAUSSIAN
)


def draw_sigma(rng: Generator, low: float = 2, high: float = 75) -> float:
    """Returns a sigma for a range of 1, uniform in √sigma. The limits are for a range of 255."""
    return float(rng.uniform(low**0.5, high**0.5) ** 2 / 255)


def simulate_noiseless(rng: Generator, scene: Image) -> Capture:
    """Leaves, quantises or compresses the scene. Any change counts as part of the truth."""
    capture, choice = Capture(scene, scene, NoiseProperty(0)), rng.random()
    if choice < 0.6:
        capture = quantise_capture(capture)
    elif choice < 0.8:
        capture = compress_capture(rng, capture, rng.uniform(60, 100))
    return capture._replace(truth=capture.noisy)


def simulate_white_noise(rng: Generator, scene: Image) -> Capture:
    sigma = draw_sigma(rng) if rng.random() < 0.8 else draw_log_uniform(rng, 1, 10) / 255
    capture = _add_gaussian_noise(rng, scene, sigma)
    return quantise_capture(clip_capture(capture, sigma)) if rng.random() < 0.25 else capture


def simulate_compressed(rng: Generator, scene: Image) -> Capture:
    """Adds white noise, and compresses the result as a JPEG."""
    sigma = draw_sigma(rng, 6, 45)
    capture = clip_capture(_add_gaussian_noise(rng, scene, sigma), sigma)
    return compress_capture(rng, capture, rng.uniform(55, 98))


def simulate_correlated(rng: Generator, scene: Image) -> Capture:
    """Adds noise of any spectrum, whose level may vary smoothly with brightness and position."""
    sigma = draw_sigma(rng, 3, 40)
    capture, choice = _add_gaussian_noise(rng, scene, sigma), rng.random()
    if choice < 0.12:  # Laplace, Student's t or uniform noise.
        tails = [rng.laplace(0, 0.7, scene.shape), 0.75 * rng.standard_t(5, scene.shape)]
        noise = [*tails, rng.uniform(-1.7, 1.7, scene.shape)][rng.integers(3)]
        capture = capture.replace_noise(sigma * noise, NoiseProperty.GAUSSIAN)
    if scene.shape[2] == 3 and rng.random() < 0.5:
        shared_fraction, gains = rng.uniform(0, 1), np.exp(0.25 * rng.normal(size=3))
        noise = (1 - shared_fraction) * capture.noise + shared_fraction * capture.noise[..., :1]
        capture = capture.replace_noise(gains * noise, NoiseProperty.WHITE)
    if choice > 0.35:
        capture = shape_noise(rng, capture)
    elif choice > 0.15:
        capture = (add_scan_lag if choice > 0.27 else add_stripes)(rng, capture)
    if rng.random() < 0.3:
        gain = draw_brightness_gain(rng, capture.truth, 0.5)
        capture = capture.replace_noise(
            gain * capture.noise, NoiseProperty.CONSTANT | NoiseProperty.LINEAR
        )
    if rng.random() < (0.15 if choice > 0.15 else 0.6):
        capture = modulate_spatially(rng, capture)
    return quantise_capture(capture) if rng.random() < 0.5 else capture


def simulate_shot_noise(rng: Generator, scene: Image) -> Capture:
    """Simulates a camera or a photomultiplier, with read noise and scanning artefacts."""
    light = scene + rng.choice([0, 1, 1]) * draw_log_uniform(rng, 0.01, 1.5) * scene.mean() + 1e-4
    photons = (
        draw_log_uniform(rng, 0.07, 2) if rng.random() < 0.25 else draw_log_uniform(rng, 1, 200)
    )
    gain = float(light.mean()) / photons
    counts, excess_noise = rng.poisson(light / gain).astype(np.float32), 0.0
    if rng.random() < 0.5:  # The pulse height varies between photons.
        excess_noise = draw_log_uniform(rng, 0.05, 1)
        counts = rng.gamma(counts / excess_noise, excess_noise).astype(np.float32)
    read_sigma = rng.choice([0, 1, 1, 1]) * gain * draw_log_uniform(rng, 0.03, 1) * photons**0.5
    noisy = gain * counts + read_sigma * draw_white_noise(rng, scene.shape)
    capture = Capture(
        noisy, light, INDEPENDENT | NoiseProperty.LINEAR, gain=gain * (1 + excess_noise)
    )

    for probability, apply_step in (
        (0.17, add_scan_lag),
        (0.1, add_stripes),
        (0.06, modulate_spatially),
    ):
        capture = apply_step(rng, capture) if rng.random() < probability else capture
    if rng.random() < 0.2:
        capture = (resample_capture if rng.random() < 0.5 else shape_noise)(rng, capture)
    if rng.random() < 0.3:
        sigma = np.sqrt(gain * (1 + excess_noise) * light + read_sigma**2)
        saturation_level = float(np.quantile(capture.noisy, 1 - draw_log_uniform(rng, 2e-4, 0.1)))
        if saturation_level > 5 * gain:
            capture = quantise_capture(
                clip_capture(capture, sigma, -np.inf, saturation_level), saturation_level / 255
            )
    if read_sigma and rng.random() < 0.15:  # A black level that is set too high.
        capture = clip_capture(capture, np.sqrt(gain * light + read_sigma**2), 0, np.inf)
    return capture


def simulate_speckle(rng: Generator, scene: Image) -> Capture:
    """Simulates multiplicative radar or ultrasound noise, in intensity, amplitude or decibels."""
    look_count, contrast = rng.choice([1, 1, 2, 4, 16]), draw_log_uniform(rng, 5, 300)
    light = contrast ** (scene - 1) if rng.random() < 0.6 else scene + 1 / contrast
    factor, choice = rng.gamma(look_count, 1 / look_count, scene.shape), rng.random()
    if choice < 0.15:
        noise = np.log(factor / factor.mean() + 1e-3) / np.log(10 * contrast)
        capture = Capture(
            scene + noise - noise.mean(), scene, WHITE_GAUSSIAN & ~NoiseProperty.GAUSSIAN
        )
    else:
        factor = np.sqrt(factor) if choice < 0.45 else factor
        capture = Capture(light * factor / factor.mean(), light, INDEPENDENT)
    return resample_capture(rng, capture) if rng.random() < 0.35 else capture


def simulate_rician(rng: Generator, scene: Image) -> Capture:
    """Simulates an MRI magnitude image. A scene with no air is first masked with a disc."""
    subject = scene if np.mean(scene == 0) > 0.1 else _mask_with_disc(rng, scene)
    sigma = draw_sigma(rng, 2, 35) if rng.random() < 0.3 else draw_log_uniform(rng, 0.002, 0.08)
    coil_count = int(
        rng.choice([1, 1, 1, 1, 2, 4])
    )  # Combined by the root of their sum of squares.
    height, width, channel_count = scene.shape
    parts = _add_gaussian_noise(
        rng, np.zeros((height, width, 2 * coil_count * channel_count), np.float32), sigma
    )
    parts = shape_noise(rng, parts) if rng.random() < 0.5 else parts
    parts = modulate_spatially(rng, parts) if rng.random() < 0.4 else parts
    noise, properties = parts.noisy, parts.properties & INDEPENDENT
    power = (
        np.mean(noise**2) if NoiseProperty.UNIFORM in properties else _compute_local_power(noise)
    )
    if rng.random() < 0.45:  # Scanners often blank the air, with a hard or a soft edge.
        response = compute_gaussian_response(
            scene.shape, rng.uniform(0.01, 0.05) * max(scene.shape)
        )
        proximity = apply_filter((subject > 0).astype(np.float32), response)
        mask = np.clip((proximity - rng.uniform(0.02, 0.2)) * rng.choice([1.5, 3, 1e3]), 0, 1)
        noise, power = noise * np.tile(mask, 2 * coil_count), power * mask**2 + 1e-20
    real, *others = np.split(noise, 2 * coil_count, axis=2)
    noisy = np.sqrt((subject + real) ** 2 + np.square(others).sum(axis=0))
    # Within 3% of the noncentral chi distribution's mean at every ratio of signal to noise.
    variance = 1 - (np.pi / 2 - 1) * np.exp(-(subject**2) / (3 * coil_count * power))
    capture = Capture(noisy, np.sqrt(subject**2 + power * (2 * coil_count - variance)), properties)
    return quantise_capture(capture, sigma / draw_log_uniform(rng, 3, 40))


def _mask_with_disc(rng: Generator, scene: Image) -> Image:
    rows, columns = np.indices(scene.shape[:2]) / np.reshape(scene.shape[:2], (2, 1, 1))
    radius = np.hypot(rows - rng.uniform(0.3, 0.7), columns - rng.uniform(0.3, 0.7))[..., None]
    return scene * np.clip(80 * (rng.uniform(0.3, 0.8) - radius), 0, 1)


def _compute_local_power(noise: Image) -> Image:
    power = np.mean(noise**2, axis=2, keepdims=True)
    return apply_filter(power, compute_gaussian_response(noise.shape, 12))


def _add_gaussian_noise(rng: Generator, scene: Image, sigma: float) -> Capture:
    return Capture(scene + sigma * draw_white_noise(rng, scene.shape), scene, WHITE_GAUSSIAN)
