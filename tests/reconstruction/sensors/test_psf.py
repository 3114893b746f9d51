"""The origin and the pedestal of a PSF."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import jaxsure
from jaxsure.reconstruction.sensors.magnetic_resonance import resize_centred
from jaxsure.reconstruction.sensors.psf import calibrate_psf
from tests.helpers import add_white_noise, compute_mse
from tests.reconstruction.sensors.phantoms import CLEAN, PSF, get_corrections

RADII = np.hypot(*(np.indices((21, 21)) - 10)) + 1e-9
GAUSSIAN = np.exp(-(RADII**2) / 4.5)
COMPACT_PSFS = {
    "gaussian": GAUSSIAN,
    "even": GAUSSIAN[2:-3, 2:-3],
    "disc": 1.0 * (RADII < 3),
    "ring": 1.0 * (np.abs(RADII - 4) < 1),
    "streak": np.pad(PSF, 8),
    "volume": GAUSSIAN * GAUSSIAN[10, 4:-4, None, None],
}
OTHER_PSFS = {
    "box": np.ones((9, 9)),
    "diagonal": np.eye(7),
    "delta": np.ones((1, 1)),
    "truncated": np.exp(-(RADII**2) / 32)[6:-6, 6:-6],
    "airy": (scipy.special.j1(RADII) / RADII) ** 2,
    "moffat": (1 + RADII**2 / 4) ** -1.5,
    "halo": GAUSSIAN + 0.01 * np.exp(-(RADII**2) / 128),
    "two spots": np.roll(GAUSSIAN, 6, 0) + np.roll(GAUSSIAN, -6, 0),
    "shifted": np.roll(GAUSSIAN, 3, 0),
    "noisy": add_white_noise(GAUSSIAN, 0, 0.003),
}


def calibrate(psf, expected):
    """Returns the corrections' names, and the ℓ1 distance from the normalised `expected`."""
    calibrated, corrections = calibrate_psf(psf[..., None])
    difference = resize_centred(calibrated[..., 0], expected.shape) - expected / expected.sum()
    return [correction.name for correction in corrections], np.abs(difference).sum()


@pytest.mark.parametrize("name", COMPACT_PSFS | OTHER_PSFS)
def test_valid_psf_is_only_normalised(name):
    psf = (COMPACT_PSFS | OTHER_PSFS)[name]
    assert calibrate(psf, psf) == ([], pytest.approx(0, abs=1e-5))


@pytest.mark.parametrize("name", COMPACT_PSFS)
@pytest.mark.parametrize("pedestal", [0.003, 0.3])
def test_pedestal_and_fft_order_are_corrected(name, pedestal):
    psf = COMPACT_PSFS[name]
    offset = psf + pedestal * psf.max()
    assert calibrate(offset, psf) == (["psf_pedestal"], pytest.approx(0, abs=1e-3))
    names = ["psf_origin", "psf_pedestal"]
    assert calibrate(np.fft.ifftshift(offset), psf) == (names, pytest.approx(0, abs=1e-3))


def test_pedestal_of_a_noisy_bead_image_is_removed():
    counts = np.random.default_rng(0).poisson(100 + 5000 * GAUSSIAN)
    assert calibrate(counts, GAUSSIAN) == (["psf_pedestal"], pytest.approx(0, abs=0.06))


def test_psf_in_the_corner_of_a_padded_array_is_centred():
    psf = GAUSSIAN[6:-6, 6:-6]
    assert calibrate(np.pad(psf, (0, 55)), psf) == (["psf_origin"], pytest.approx(0, abs=1e-5))


def test_corrected_psf_deblurs_and_is_reported():
    blurred = add_white_noise(scipy.ndimage.convolve(CLEAN, GAUSSIAN / GAUSSIAN.sum()), 0, 1)
    psf = np.fft.ifftshift(resize_centred(GAUSSIAN, CLEAN.shape)) + 0.05
    result = jaxsure.reconstruct(blurred, sensor="blur", psf=psf)
    assert compute_mse(result.images, CLEAN) < 0.7 * compute_mse(blurred, CLEAN)
    assert {"psf_origin", "psf_pedestal"} <= {each.name for each in result.corrections[0]}
    assert get_corrections(blurred, "blur", psf=psf, skip_corrections="all") == {}
