"""Spectra, profiles and covariances, against noise whose statistics are given."""

import jax
import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxsure
from jaxsure.data import bands
from jaxsure.divergence.interface import Weights
from jaxsure.inference.normalization import create_normalizer
from jaxsure.noise.estimation.blocks import sample_blocks
from jaxsure.noise.estimation.profile import fit_lines, measure_profile
from tests.helpers import (
    KEY,
    add_white_noise,
    compute_dense_jacobian,
    compute_z_scores,
    draw_normal,
    make_random_model,
    make_scene,
)

CLEAN = make_scene(0, (256, 256))[..., None]
COLOUR = CLEAN * [1, 0.9, 0.7]


def draw_white(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def measure_image_profile(y, clean):
    return measure_profile(sample_blocks([y], 1024), sample_blocks([clean], 1024))


@pytest.mark.parametrize("kernel", [[[1]], [[1, 0.4]], np.ones((3, 3)), [[1, 2], [-1, 1]]], ids=str)
def test_spectrum_and_correlation_convert_to_each_other(kernel):
    kernel = kernel / np.linalg.norm(kernel)
    # The bands cannot distinguish the two diagonals, so they hold the mean of the two.
    exact = scipy.signal.correlate2d(kernel, kernel)
    exact = (exact + exact[::-1]) / 2
    blocks = sample_blocks(
        [scipy.signal.convolve2d(draw_white((1024, 1024)), kernel, "same")[..., None]], 4096
    )
    energies = bands.compute_band_energies(blocks.pixels[:, 0])
    assert np.abs(compute_z_scores(energies, bands.convert_to_spectrum(exact))).max() < 4.5
    restored, (rows, columns) = (
        bands.convert_to_correlation(energies.mean(0)),
        np.array(exact.shape) // 2,
    )
    np.testing.assert_allclose(
        restored[15 - rows : 16 + rows, 15 - columns : 16 + columns], exact, atol=0.08
    )


def test_measured_profile_recovers_gain_and_spatial_factor():
    shot = measure_image_profile(3.0 * np.random.default_rng(0).poisson(CLEAN / 3) + 50, CLEAN + 50)
    assert np.ravel(shot.fit_lines()) == pytest.approx([3, -150], rel=0.08)
    level = np.linspace(1, 3, 256)[:, None]
    flat = 0 * CLEAN + np.arange(256)[:, None, None] % 64
    spatial_factor = measure_image_profile(
        flat + np.sqrt(level) * draw_white(CLEAN.shape), flat
    ).spatial_factor
    assert spatial_factor[:, 2].mean() / spatial_factor[:, 0].mean() == pytest.approx(3, rel=0.2)


@given(st.integers(0, 2**31))
def test_fitted_line_equals_weighted_least_squares(seed):
    rng = np.random.default_rng(seed)
    knots, fractions = np.sort(rng.uniform(0, 100, 8)), rng.dirichlet(np.ones(8))
    variances = (5 + knots) * rng.uniform(0.99, 1.01, 8)
    weights = np.sqrt(fractions) / (variances / (fractions @ variances) + 0.3)
    actual = np.ravel(fit_lines(knots[None], variances[None], fractions[None]))
    np.testing.assert_allclose(actual, np.polyfit(knots, variances, 1, w=weights), rtol=1e-5)


def test_channel_covariance_is_estimated():
    mixing = np.array([[8, 8, 8], [4, 0, -4], [2, -4, 2]])
    actual = jaxsure.fit_noise(COLOUR + draw_white(COLOUR.shape) @ mixing)
    np.testing.assert_allclose(actual.covariance(), mixing.T @ mixing, atol=12)


def test_spatially_varying_level_is_estimated():
    sigmas = np.linspace(8, 24, 256)[:, None]
    y = add_white_noise(CLEAN, 0, sigmas)
    actual = np.sqrt(jaxsure.fit_noise(y).channels[0].noise.variance(y))
    np.testing.assert_allclose(actual.mean(axis=0)[16:-16], sigmas[16:-16], rtol=0.2)


def test_colour_correlation_for_sure_matches_the_noise():
    noise = scipy.ndimage.gaussian_filter(draw_white(COLOUR.shape), (0.7, 0.7, 0.6)) * 40
    y, model = COLOUR + noise, jaxsure.bundled_model()
    normalizer = create_normalizer(
        model.traits, jaxsure.fit_noise(y), y, y.mean((0, 1)), y.shape, np.s_[:, :]
    )
    (plane,) = normalizer.create_inputs()
    # Both are E[bᵀ C b], for a probe b that is smooth across pixels and channels.
    probe = np.ones((4, 4, 3)) * [1, 1, 0.5]
    expected = np.var(scipy.signal.correlate(noise, probe, "valid"))
    padded = np.pad(probe, ((100, 152), (100, 152), (0, 0)))
    spread = Weights(plane.variance * 0 + plane.variance.mean((0, 1)), plane.correlation).apply(
        padded
    )
    assert np.sum(padded * spread) * normalizer.fit.sigma**2 == pytest.approx(expected, rel=0.3)


def test_trace_under_channel_correlation_equals_dense_trace():
    model, y = make_random_model(jaxsure.DnCNN(2, 3, "silu"), channels=2), draw_normal((3, 4, 2))
    kernel = draw_white((3, 1, 2, 2)).astype("f4")
    kernel = kernel + kernel[::-1].swapaxes(2, 3)
    matrix = np.zeros((3, 4, 2) * 2)
    for row, other, column in np.ndindex(3, 3, 4):
        if abs(other - row) <= 1:
            matrix[row, column, :, other, column, :] = kernel[other - row + 1, 0]
    expected = np.trace(matrix.reshape(24, 24) @ compute_dense_jacobian(model, y))
    actual = jax.jit(lambda y: jaxsure.Exact()(KEY, model, y, correlation=kernel).value)(y)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_grey_input_equals_three_equal_channels():
    model, y = jaxsure.bundled_model(), draw_normal((24, 24, 1)) + CLEAN[:24, :24] / 25
    spectrum = np.ones((3, 6, 6)) * np.reshape([3, 0, 0], (3, 1, 1))
    apply = jax.jit(model.network.apply)
    colour = apply(model.variables, np.repeat(y, 3, axis=2), spectrum=spectrum)
    np.testing.assert_allclose(colour, np.repeat(apply(model.variables, y), 3, axis=2), atol=0.02)
