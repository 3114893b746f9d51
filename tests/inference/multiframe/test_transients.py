"""Combining frames preserves the flux of events that only a few frames contain."""

import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure.inference.multiframe.transients import TransientRestorer, compute_running_median
from tests.helpers import compute_mse, make_scene
from tests.inference.multiframe.movies import make_block

ROWS, COLUMNS = np.indices((64, 64))
PHOTON_NOISE = {"noise": jaxsure.PoissonGaussian(1.0, 0.0), "trust_sigma": True}


def make_particles(rng, frame_count, particle_count, width):
    """Gaussian spots of 400 photons, at new positions in each frame."""
    rows, columns = rng.uniform(5, 59, (2, frame_count, particle_count, 1, 1))
    squared_distances = (ROWS - rows) ** 2 + (COLUMNS - columns) ** 2
    return 400 * np.exp(-squared_distances / (2 * width**2)).sum(axis=1) / (2 * np.pi * width**2)


def make_background(rng):
    texture = scipy.ndimage.gaussian_filter(rng.standard_normal((64, 64)), 1.2)
    return make_scene(0) / 3 + 30 * texture


def compute_flux_ratio(output, background, events, mask):
    return (output - background)[mask].sum() / events[mask].sum()


@pytest.mark.parametrize(
    ("frame_count", "particle_count", "width"), [(24, 4, 1.0), (32, 1, 1.3), (6, 10, 1.5)]
)
def test_moving_particles_keep_their_flux(frame_count, particle_count, width):
    rng = np.random.default_rng(frame_count)
    background, spots = (
        make_background(rng),
        make_particles(rng, frame_count, particle_count, width),
    )
    clean = background + spots
    noisy = rng.poisson(clean).astype("f4")
    output, separate = (jaxsure.denoise(noisy, axes=x, **PHOTON_NOISE) for x in ("TYX", "NYX"))
    aperture = spots > 0.5
    measured = compute_flux_ratio(noisy, background, spots, aperture)
    assert 0.98 < compute_flux_ratio(output, background, spots, aperture) / measured < 1.06
    assert compute_mse(output, clean) < 0.7 * compute_mse(separate, clean)


def test_particles_keep_their_flux_if_the_noise_is_overestimated():
    rng = np.random.default_rng(0)
    background, spots = make_background(rng), make_particles(rng, 24, 3, 1.2)
    block = make_block(rng.poisson(background + spots), 4 * background)
    estimate = (background + spots / 2)[..., None]
    output = TransientRestorer(block, rng).restore_flux(block, estimate)[..., 0]
    assert compute_flux_ratio(output, background, spots, spots > 0.5) > 0.98


@pytest.mark.parametrize(("radius", "spike_height"), [(6, 0.1), (4, 0.15)])
def test_one_frame_spikes_of_cells_keep_their_height(radius, spike_height):
    rng = np.random.default_rng(radius)
    centres = 11 + 21 * np.indices((3, 3)).reshape(2, -1, 1, 1)
    cells = np.hypot(ROWS - centres[0], COLUMNS - centres[1]) <= radius
    background = np.where(cells.any(axis=0), 200, 100)
    spikes = 200 * spike_height * np.tensordot(1.0 * (rng.random((40, 9)) < 0.06), cells, 1)
    noisy = rng.poisson(background + spikes).astype("f4")
    output = jaxsure.denoise(noisy, axes="TYX", **PHOTON_NOISE)
    assert 0.9 < compute_flux_ratio(output, background, spikes, spikes > 0) < 1.05
    assert compute_mse(output, background + spikes) < 0.05 * compute_mse(noisy, background + spikes)


@pytest.mark.parametrize("sign", [1, -1])
def test_restorer_recovers_bright_and_dark_events_that_the_estimate_halved(sign):
    rng = np.random.default_rng(0)
    spots = sign * make_particles(rng, 16, 3, 1.2)
    block = make_block(spots + 6 * rng.standard_normal(spots.shape), 36)
    output = TransientRestorer(block, rng).restore_flux(block, spots[..., None] / 2)[..., 0]
    restored, measured = (
        compute_flux_ratio(x, 0, spots, np.abs(spots) > 0.5) for x in (output, block.pixels[..., 0])
    )
    # The templates are wider than the spots, so the flux in a tight aperture overshoots slightly.
    assert 0.98 < restored / measured < 1.08
    assert compute_mse(output, spots) < 0.3 * compute_mse(spots / 2, spots)


@pytest.mark.parametrize(("amplitude", "max_error"), [(0, 1e-4), (8, 0.01)])
def test_restorer_adds_little_noise_to_an_exact_estimate(amplitude, max_error):
    rng = np.random.default_rng(0)
    clean = amplitude * np.cos(0.4 * COLUMNS + np.pi / 2 * np.arange(12)[:, None, None])
    block = make_block(clean + rng.standard_normal(clean.shape), 1)
    output = TransientRestorer(block, rng).restore_flux(block, clean[..., None])
    assert compute_mse(output[..., 0], clean) < max_error


def test_running_median_uses_the_nearest_frames_without_padding():
    frames = np.array([9.0, 0, 1, 2, 7, 3])
    np.testing.assert_array_equal(compute_running_median(frames, 3), [1, 1, 1, 2, 3, 3])
    np.testing.assert_array_equal(compute_running_median(frames, 9), np.full(6, 2.5))
