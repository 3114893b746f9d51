"""With no settings, signal that fills the frame is preserved, and enlarged noise is removed."""

import numpy as np
import pytest
import scipy.ndimage
import skimage.data

import jaxsure
from experiments.baselines import compute_best_gaussian_rmse, compute_rmse

SIZE = 128


def make_rotated_phases(period, angle):
    """Returns the phases, in radians, along the two axes of a rotated square lattice."""
    rows, columns = np.indices((SIZE, SIZE))
    phases = (columns + 1j * rows) * np.exp(1j * angle) * 2 * np.pi / period
    return phases.real, phases.imag


def make_lattice(period):
    """Three sets of lattice fringes, as in a hexagonal crystal."""
    angles = 0.3 + np.pi / 3 * np.arange(3)
    return 128 + 30 * sum(np.cos(make_rotated_phases(period, angle)[0]) for angle in angles)


def make_atoms(rng, period):
    """Atomic columns of uneven brightness, as in a dark-field STEM image."""
    along, across = make_rotated_phases(period, 0.15)
    sites = np.rint(np.stack([along, across]) / (2 * np.pi)).astype(int)
    heights = 170 * rng.lognormal(0, 0.2, (SIZE, SIZE))[*sites]
    return 20 + heights * np.exp(1.1 * (np.cos(along) + np.cos(across) - 2))


def make_spots(rng, density, width, height):
    """Gaussian spots at `density` per pixel, with peaks of 0.5 to 1.5 times `height`."""
    impulses = rng.poisson(density, (SIZE, SIZE)) * rng.uniform(0.5, 1.5, (SIZE, SIZE))
    return height * 2 * np.pi * width**2 * scipy.ndimage.gaussian_filter(impulses, width)


def make_halftone():
    """A photograph printed through a 45° dot screen, and blurred by the scanner."""
    along, across = make_rotated_phases(5.5, np.pi / 4)
    screen = 128 + 64 * (np.cos(along) + np.cos(across))
    printed = skimage.data.camera()[60:316:2, 120:376:2] > screen
    return scipy.ndimage.gaussian_filter(30 + 190.0 * printed, 0.7)


def make_rough_surface(rng):
    height = scipy.ndimage.gaussian_filter(rng.standard_normal((SIZE, SIZE)), 1.2)
    return 120 + 30 * height / height.std()


def assert_beats_gaussian_filter(noisy, clean, **filter_options):
    """Returns the RMSE of the output."""
    output_rmse = compute_rmse(jaxsure.denoise(noisy), clean)
    assert output_rmse < compute_best_gaussian_rmse(noisy, clean, **filter_options)
    return output_rmse


@pytest.mark.parametrize("period", [4.3, 6.0, 7.7])
@pytest.mark.parametrize("kind", ["lattice", "atoms"])
def test_periodic_scene_is_denoised_as_if_sigma_were_given(kind, period):
    rng = np.random.default_rng(1)
    clean = make_lattice(period) if kind == "lattice" else make_atoms(rng, period)
    noisy = rng.normal(clean, 5)
    oracle = jaxsure.denoise(noisy, noise=jaxsure.Gaussian(5.0), trust_sigma=True)
    assert assert_beats_gaussian_filter(noisy, clean) < 1.1 * compute_rmse(oracle, clean)


def test_true_sigma_is_accepted_on_a_lattice():
    clean = make_lattice(6.0)
    noisy = np.random.default_rng(2).normal(clean, 5)
    oracle = jaxsure.denoise(noisy, noise=jaxsure.Gaussian(5.0), trust_sigma=True)
    assert compute_rmse(jaxsure.denoise(noisy, sigma=5), clean) < 1.1 * compute_rmse(oracle, clean)


def test_dense_particles_are_preserved():
    rng = np.random.default_rng(3)
    clean = 10 + make_spots(rng, density=0.04, width=0.8, height=75)
    assert_beats_gaussian_filter(rng.normal(clean, 5), clean)


def test_dense_emitters_under_shot_noise_are_preserved():
    rng = np.random.default_rng(4)
    clean = 50 + make_spots(rng, density=0.06, width=1.1, height=400)
    assert_beats_gaussian_filter(rng.poisson(clean).astype(float), clean)


def test_halftone_screen_is_preserved():
    clean = make_halftone()
    assert_beats_gaussian_filter(np.random.default_rng(5).normal(clean, 4), clean)


def test_rough_surface_is_preserved():
    rng = np.random.default_rng(6)
    clean = make_rough_surface(rng)
    assert_beats_gaussian_filter(rng.normal(clean, 3), clean)


def test_static_movie_of_atoms_is_preserved():
    rng = np.random.default_rng(7)
    clean = np.broadcast_to(make_atoms(rng, 6.5)[:64, :64], (8, 64, 64))
    assert_beats_gaussian_filter(rng.normal(clean, 5.7), clean, time_axis=0)


@pytest.mark.parametrize("factor", [2, 3])
def test_noise_enlarged_by_nearest_neighbour_is_removed(factor):
    clean = skimage.data.camera()[60:316:2, 120:376:2].astype(float)
    noisy = np.random.default_rng(8).normal(clean, 20)
    source_indices = np.ix_(np.arange(SIZE) // factor, np.arange(SIZE) // factor)
    assert_beats_gaussian_filter(noisy[source_indices], clean[source_indices])
