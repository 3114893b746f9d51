"""The statistics behind verification, on residuals that are pure noise or contain signal."""

import io

import numpy as np
import PIL.Image
import pytest

from jaxsure.assessment import residual_checks
from jaxsure.noise.estimation import white_floor
from tests.signals import make_lattice, make_particles, make_smooth_field


def make_white(seed, size):
    return np.random.default_rng(seed).standard_normal((size, size))


def make_jpeg_noise(seed, size):
    pixels = np.clip(128 + 6 * make_white(seed, size), 0, 255).astype(np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=60)
    return np.asarray(PIL.Image.open(file), float) - 128


# For each kind of noise: a function of a seed and a size, and the radii of its correlation.
NOISES = {
    "white": (make_white, (0, 0)),
    "sparse counts": (lambda seed, n: np.random.default_rng(seed).poisson(0.1, (n, n)), (0, 0)),
    "blurred": (lambda seed, n: make_smooth_field(seed, 1.5, n), (5, 5)),
    "blurred and rounded": (lambda seed, n: np.rint(4 * make_smooth_field(seed, 1.5, n)), (5, 5)),
    "row stripes": (
        lambda seed, n: make_white(seed, n) + 2 * make_white(seed + 99, n)[:, :1],
        (0, 12),
    ),
    "replicated": (lambda seed, n: np.kron(make_white(seed, n // 4), np.ones((4, 4))), (3, 3)),
    "mosaic": (
        lambda seed, n: make_white(seed, n) * np.tile([[1, 2], [2, 4]], (n // 2,) * 2),
        (0, 0),
    ),
    "jpeg": (make_jpeg_noise, (2, 2)),
}


@pytest.mark.parametrize("size", [64, 192])
@pytest.mark.parametrize("kind", NOISES)
def test_noise_on_a_flat_field_fails_no_check(kind, size):
    make_noise, radii = NOISES[kind]
    for seed in range(20):
        noise = make_noise(seed, size).astype(float)
        step = float(np.array_equal(noise, np.rint(noise)))
        statistics = residual_checks.measure_crop(noise, noise, radii, step)
        assert residual_checks.find_failed_checks([statistics]) == []


@pytest.mark.parametrize(
    "measure",
    [
        residual_checks.measure_peak_fraction,
        lambda residual, rate: residual_checks.measure_distant_correlation(residual, (0, 0), rate),
    ],
    ids=["peaks", "correlation"],
)
def test_false_alarms_do_not_exceed_their_nominal_rate(measure):
    rate, trial_count = 0.1, 300
    alarms = [measure(make_white(seed, 160), rate) > 0 for seed in range(trial_count)]
    assert 0 < np.mean(alarms) < rate + 3 * np.sqrt(rate * (1 - rate) / trial_count)


def test_peak_fraction_is_the_periodic_fraction_of_the_variance():
    lattice = make_lattice(5.3, 0.4)
    residual = lattice + lattice.std() * make_white(0, len(lattice))
    assert residual_checks.measure_peak_fraction(residual, 1e-3) == pytest.approx(0.5, abs=0.05)


def test_texture_with_an_echo_is_predictable_unless_the_claimed_radii_cover_it():
    field = make_smooth_field(0, 0.7)
    residual = field + np.roll(field, (7, 9), (0, 1))
    for radii, expected in (((2, 2), ["predictable"]), ((10, 12), [])):
        statistics = residual_checks.measure_crop(residual, residual, radii)
        assert residual_checks.find_failed_checks([statistics]) == expected


def test_significant_but_faint_peaks_fail_no_check():
    residual = make_white(0, 256) + make_lattice(5.3, 0.4, 256) / 150
    statistics = residual_checks.measure_crop(residual, residual, (0, 0))
    assert statistics.peak_variance > 0
    assert residual_checks.find_failed_checks([statistics]) == []


def test_texture_over_a_scene_is_inconclusive():
    residual = 25 * make_smooth_field(0, 1.4) + 4 * make_white(0, 128)
    crops = [residual_checks.measure_crop(residual + np.arange(128), residual, (5, 5))]
    assert residual_checks.find_failed_checks(crops) == []
    assert residual_checks.may_be_texture(crops)


def test_fixed_column_offsets_do_not_count_as_repetition():
    frames = tuple(make_white(seed, 96) + 3 * make_white(9, 96)[:1] for seed in range(2))
    assert residual_checks.measure_repetition(frames, frames) is None


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("signal", [np.zeros((128, 128)), make_lattice(4.5, 1), make_particles(0)])
def test_white_floor_is_the_noise_variance_beneath_a_signal(signal, scale):
    images = (scale * (signal + 5 * make_white(seed, 128)) for seed in range(10))
    variances = [white_floor.estimate_floor_variance(image) / scale**2 for image in images]
    assert np.mean(variances) == pytest.approx(25, rel=0.06)
