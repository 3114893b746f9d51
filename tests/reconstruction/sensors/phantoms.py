"""Small simulated subjects and instruments."""

import numpy as np
import scipy.ndimage

from jaxsure.api.scan import Scan
from tests.helpers import draw_normal, make_scene

CLEAN = make_scene(3)
ROWS, COLUMNS = np.indices(CLEAN.shape) - 32
SUBJECT = scipy.ndimage.gaussian_filter(CLEAN * (np.hypot(ROWS, COLUMNS) < 26), 0.6)
PSF = np.pad(np.eye(6), ((0, 0), (0, 1))) + np.pad([[3.0]], ((1, 4), (5, 1)))
PSF /= PSF.sum()
ANGLES = np.arange(15) * 12.0
CORNERS = np.reshape([[-1, -1], [-1, 1], [1, -1], [1, 1]], (4, 2, 1, 1)) * 30
MAPS = np.exp(
    -np.hypot(ROWS - CORNERS[:, 0], COLUMNS - CORNERS[:, 1]) / 30
    + 1j * (ROWS * CORNERS[:, 1] + COLUMNS * CORNERS[:, 0]) / 900
)
MAPS /= np.linalg.norm(MAPS, axis=0)
LINES = (np.random.default_rng(0).random((64, 1)) < 0.25) | (np.abs(ROWS) < 7)


def compute_kspace(images):
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2))


KSPACE = (compute_kspace(MAPS * SUBJECT) + draw_normal((4, 64, 64))) * LINES


def create_coil_maps(coil_count, shape=(64, 64)):
    """Returns the unit-norm sensitivities of a ring of coils."""
    rows, columns = np.indices(shape) - np.reshape(shape, (2, 1, 1)) // 2
    positions = 50 * np.exp(2j * np.pi * np.arange(coil_count) / coil_count)[:, None, None]
    maps = 1 / (rows + 1j * columns - positions)
    return maps / np.linalg.norm(maps, axis=0)


def get_corrections(data, sensor, **options):
    """Returns the value of each of the first slice's corrections but "nonnegativity", by name."""
    problem, _ = Scan(data, sensor, 0, **options)[0]
    return {
        correction.name: correction.value
        for correction in problem.corrections
        if correction.name != "nonnegativity"
    }


def compute_baseline(data, sensor, **options):
    return Scan(data, sensor, 0, **options).compute_baseline(0)
