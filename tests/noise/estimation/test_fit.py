"""The noise estimate for inputs whose noise is given."""

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.stats
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure import fit_noise
from jaxsure.data.samples import load_photograph
from tests.helpers import (
    add_white_noise,
    make_scene,
)

CLEAN = make_scene(0, (256, 256))
CAMERA = skimage.data.camera()
RAMPS = np.abs(np.arange(1024) % 510 - 255).reshape(32, 32)


def fit_first_channel(image):
    return fit_noise(image).channels[0]


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "rocket"])
@pytest.mark.parametrize(("sigma", "tolerance"), [(15, 0.06), (25, 0.03), (50, 0.03)])
def test_white_noise_on_a_photograph_is_estimated_and_classified(name, sigma, tolerance):
    fit = fit_noise(add_white_noise(load_photograph(name), 0, sigma))
    assert fit.sigma == pytest.approx(sigma, rel=tolerance)
    assert not fit.departure


@given(st.floats(0.05, 30), st.floats(0, 1000), st.floats(0, 0.7))
def test_gain_is_estimated_at_any_pedestal(gain, pedestal, read_noise):
    rng, signal = np.random.default_rng(0), scipy.ndimage.gaussian_filter(CLEAN, 1) - 60
    y = gain * rng.poisson(signal / gain) + rng.normal(
        pedestal, read_noise * 8 * gain**0.5, CLEAN.shape
    )
    actual = fit_first_channel(y)
    assert actual.gain == pytest.approx(gain, rel=0.2)
    assert actual.compute_variance(pedestal + 70) == pytest.approx(
        gain * (70 + 64 * read_noise**2), rel=0.06
    )


@given(st.floats(-8, 8), st.floats(-1e3, 1e3))
def test_fit_is_equivariant_to_scale_and_offset(exponent, offset):
    y, scale = corrupt_image("shot", CLEAN[:128]), 10**exponent
    first, second = fit_first_channel(y), fit_first_channel((y + offset) * scale)
    assert (second.sigma, second.gain) == pytest.approx((scale * first.sigma, scale * first.gain))


@pytest.mark.parametrize(
    ("kind", "reach", "max_correlation"),
    [("white", (0, 0), 0), ("scan", (0, 1), 0.275), ("rows", (0, 12), 0.2)],
)
def test_correlation_along_one_axis_is_estimated(kind, reach, max_correlation):
    y = corrupt_image(kind, CLEAN)
    for actual in (fit_noise(y).reach, fit_noise(y.T).reach[::-1]):
        assert actual[1] == reach[1]
        assert actual[0] <= min(reach[1], 1)
    # Row offsets lie in the coarsest bands, where the scene hides part of them.
    assert fit_first_channel(y).max_correlation == pytest.approx(
        max_correlation, abs=0.07 if kind == "rows" else 0.04
    )


@pytest.mark.parametrize("kind", ["shot", "one photon", "blurred", "scan", "rows"])
def test_detector_noise_is_estimated_and_marked_non_white(kind):
    y = corrupt_image(kind, CLEAN)
    assert fit_noise(y).departure
    assert fit_noise(y).sigma == pytest.approx(np.std(y - CLEAN), rel=0.12)


def test_heavy_tails_are_marked_non_gaussian():
    assert (
        "not Gaussian"
        in fit_noise(CLEAN + np.random.default_rng(0).laplace(0, 15, CLEAN.shape)).departure
    )


def test_texture_is_not_classified_as_correlated_noise():
    assert fit_noise(add_white_noise(load_photograph("gravel"), 0)).reach == (0, 0)
    assert (
        min(fit_noise(corrupt_image("blurred", load_photograph("gravel")), kind="correlated").reach)
        > 1
    )


def test_one_noisy_file_does_not_make_a_clean_set_noisy():
    assert not fit_noise(
        [load_photograph("chelsea"), load_photograph("gravel"), add_white_noise(CLEAN[:64], 0)]
    ).noisy_channels


def test_borders_and_missing_values_do_not_bias_the_fit():
    y = np.pad(add_white_noise(CLEAN, 0), 61, constant_values=128)
    y[100:140, 100:140], y[::37, ::41] = np.nan, np.inf
    assert fit_noise(y).sigma == pytest.approx(25, rel=0.03)


@pytest.mark.parametrize(
    "image",
    [
        CLEAN,
        np.rint(CLEAN),
        load_photograph("chelsea"),
        np.ones((64, 64)),
        np.eye(5),
        np.eye(99) * 9,
        RAMPS,
    ],
    ids=["float", "rounded", "photograph", "constant", "tiny", "drawing", "ramps"],
)
def test_clean_image_has_no_noise_and_is_unchanged(image):
    assert not fit_noise(image).noisy_channels
    np.testing.assert_array_equal(jaxsure.denoise(image, progress=False), image)


def test_channels_are_joint_only_if_they_show_one_scene():
    same = np.dstack([CLEAN] * 3)
    assert fit_noise(add_white_noise(same, 0)).colour
    grey = np.dstack([add_white_noise(CLEAN, 0)] * 3)
    np.testing.assert_allclose(fit_noise(grey).covariance(), 625, rtol=0.1)
    assert np.ptp(jaxsure.denoise(grey), axis=2).max() < 0.5
    assert not fit_noise(
        add_white_noise(np.dstack([make_scene(i, CLEAN.shape) for i in range(3)]), 0)
    ).colour


def test_gain_intervals_cover_the_true_gain():
    rng, intervals = np.random.default_rng(0), []
    for seed in range(60):
        gain, contrast = np.exp(rng.uniform(0, 3)), rng.choice([0.15, 1])
        row, column = rng.integers(384, size=2)
        image = (
            CAMERA[row : row + 128, column : column + 128]
            if seed % 2
            else make_scene(seed, (96, 96))
        )
        counts = rng.poisson((100 + contrast * (image - 100.0)).clip(1) / gain)
        if interval := jaxsure.fit_noise(gain * counts).channels[0].gain_interval:
            intervals.append(np.array(interval) / gain)
    low, high = np.transpose(intervals)
    assert len(intervals) > 40
    # Three binomial standard errors below 95%.
    assert np.mean((low < 1) & (high > 1)) > 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(intervals))


@pytest.mark.parametrize("gain", [8, 20])
def test_gain_interval_is_narrow_for_a_large_scene_with_contrast(gain):
    noisy = gain * np.random.default_rng(1).poisson(CAMERA / gain)
    low, high = jaxsure.fit_noise(noisy).channels[0].gain_interval
    assert 0.75 * gain < low < gain < high < 1.33 * gain


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("gain", "kind"), [(8.0, None), (4.0, "poisson_gaussian")])
def test_documented_shot_noise_examples_give_the_gain(gain, kind, seed):
    y = gain * np.random.default_rng(seed).poisson(CAMERA / gain) + 100
    fit = fit_noise(y, kind=kind)
    low, high = fit.channels[0].gain_interval
    assert fit.describe().startswith("white, Poisson-Gaussian")
    assert low < gain < high
    assert fit.channels[0].gain == pytest.approx(gain, rel=0.08)
