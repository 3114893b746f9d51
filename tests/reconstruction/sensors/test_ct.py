"""Parallel-beam CT, from arrays and files."""

import h5py
import numpy as np
import PIL.Image
import pytest
import scipy.ndimage
import skimage.transform

import jaxsure
from jaxsure import JaxsureError
from tests.helpers import compute_mse
from tests.reconstruction.sensors.phantoms import ANGLES, ROWS, SUBJECT


def test_data_exchange_scan_is_normalised_centred_and_reconstructed(cli):
    sinogram = skimage.transform.radon(SUBJECT / 8000, ANGLES).T
    counts = 50 + 3e4 * np.exp(-scipy.ndimage.shift(sinogram, (0, 2.4)))
    with h5py.File("scan.h5", "w") as file:
        file["exchange/data"], file["exchange/theta"] = counts[:, None], np.deg2rad(ANGLES)
        file["exchange/theta"].attrs["units"] = "rad"
        file["exchange/data_white"] = np.full((2, 1, 64), 3e4 + 50)
        file["exchange/data_dark"] = np.full((2, 1, 64), 50)
    assert cli("reconstruct", "scan.h5", "--sensor=ct", "--output=x.tif")[0] == 0
    image = 8000 * np.asarray(PIL.Image.open("x.tif"))
    assert (
        compute_mse(image, SUBJECT)
        < compute_mse(8000 * skimage.transform.iradon(sinogram.T, ANGLES), SUBJECT) / 4
    )


def test_permuted_angles_raise():
    sinogram = skimage.transform.radon(SUBJECT * (ROWS < -8), ANGLES).T
    with pytest.raises(JaxsureError, match=r"does not explain.*the angles"):
        jaxsure.reconstruct(
            sinogram, sensor="ct", angles=np.random.default_rng(0).permutation(ANGLES)
        )
