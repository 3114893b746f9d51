"""Signals that fill the frame, and so resemble correlated noise."""

import numpy as np
import scipy.ndimage

SIDE = 128


def make_lattice(period, angle, size=SIDE):
    rows, columns = np.indices((size, size))
    phase = 2 * np.pi / period * (rows + 1j * columns) * np.exp(1j * angle)
    return 120 + 30 * (np.cos(phase.real) + np.cos(phase.imag))


def make_smooth_field(seed, blur, size=SIDE):
    """A Gaussian random field of unit variance."""
    white = np.random.default_rng([seed, 3]).standard_normal((size, size))
    field = scipy.ndimage.gaussian_filter(white, blur, mode="wrap")
    return field / field.std()


def make_particles(seed, size=SIDE):
    points = np.random.default_rng([seed, 4]).random((size, size)) < 0.04
    return 30 + 500 * scipy.ndimage.gaussian_filter(points.astype(float), 1.2)
