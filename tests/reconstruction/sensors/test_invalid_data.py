"""Invalid sensor data and flags."""

from pathlib import Path

import numpy as np
import pytest

from tests.reconstruction.sensors.phantoms import ANGLES, CLEAN, KSPACE, PSF, ROWS


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (CLEAN[:5, :5], ["--sensor=blur", "--psf=psf.npy"], "does not fit in an image"),
        (CLEAN, ["--sensor=blur"], "requires psf"),
        (CLEAN, ["--sensor=ct", "--angles=angles.txt"], "needs 64 finite angles"),
        (CLEAN, ["--sensor=ct", "--psf=psf.npy"], "psf does not apply"),
        (CLEAN, ["--sensor=mri"], "must be complex"),
        (KSPACE, ["--sensor=mri", "--maps=psf.npy"], "to fit k-space"),
        (0 * KSPACE, ["--sensor=mri"], "empty"),
        (np.nan * KSPACE, ["--sensor=mri"], "NaN"),
        (KSPACE * (ROWS % 2), ["--sensor=mri"], "or pass maps"),
        (np.nan * CLEAN, ["--sensor=mask"], "no finite value"),
        (CLEAN, ["--sensor=mask", "--steps=5", "--loss=sure"], "cannot train"),
        (CLEAN, ["--psf=psf.npy"], "needs --sensor"),
    ],
)
def test_invalid_data_print_one_error_line_and_write_no_file(cli, data, flags, message):
    np.save("y.npy", data)
    np.save("psf.npy", PSF)
    np.savetxt("angles.txt", ANGLES)
    status, lines = cli("reconstruct", "y.npy", "--output=x.npy", *flags)
    assert (status, len(lines), Path("x.npy").exists()) == (1, 1, False)
    assert message in lines[0]
