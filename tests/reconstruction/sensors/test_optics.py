"""Deblurring and inpainting."""

import numpy as np
import PIL.Image
import scipy.ndimage
import skimage.restoration
import tifffile

import jaxsure
from tests.helpers import add_white_noise, compute_mse
from tests.reconstruction.sensors.phantoms import CLEAN, PSF, SUBJECT


def test_real_boundary_does_not_ring(cli):
    y = add_white_noise(scipy.ndimage.convolve(CLEAN, PSF), 0, 2)[4:-4, 4:-4]
    PIL.Image.fromarray(np.rint(y).astype("u1")).save("y.png")
    np.save("psf.npy", 100 * PSF)
    assert cli("reconstruct", "y.png", "--sensor=blur", "--psf=psf.npy", "--output=x.png")[0] == 0
    errors = (np.asarray(PIL.Image.open("x.png")) - CLEAN[4:-4, 4:-4]) ** 2
    assert errors.mean() < compute_mse(y, CLEAN[4:-4, 4:-4]) / 5
    assert np.mean([errors[:3], errors[-3:]]) < 4 * errors.mean()


def test_inpainting_beats_biharmonic_and_preserves_a_zero_frame():
    is_missing = np.random.default_rng(0).random(CLEAN.shape) < 0.6
    frames = np.where(is_missing, np.nan, np.stack([SUBJECT, 0 * SUBJECT]))
    images = jaxsure.reconstruct(frames, sensor="mask", progress=False).images
    classical = skimage.restoration.inpaint_biharmonic(SUBJECT * ~is_missing, is_missing)
    assert compute_mse(images[0], SUBJECT) < 0.7 * compute_mse(classical, SUBJECT)
    assert not images[1].any()


def test_declared_fill_value_is_inpainted(cli):
    image = CLEAN.copy()
    image[20:26, 30:37] = -9999
    tifffile.imwrite("y.tif", image, extratags=[(42113, "s", 0, "-9999", True)])
    status, messages = cli("reconstruct", "y.tif", "--sensor=mask", "--output=x.tif")
    assert status == 0
    assert any("fill value -9999" in message for message in messages)
    assert np.abs(tifffile.imread("x.tif") - CLEAN).max() < 60
