"""ISMRMRD files: noise scans, reference lines, geometry and slice order."""

from pathlib import Path

import ismrmrd
import numpy as np
import pytest

import jaxsure
from jaxsure import JaxsureError
from jaxsure.api.scan import Scan
from jaxsure.io.raw_mri import read_mri_scan
from jaxsure.jobs.instruments import read_instrument_file
from tests.helpers import compute_mse, draw_normal
from tests.reconstruction.sensors.ismrmrd_files import create_lines, create_space, save_ismrmrd
from tests.reconstruction.sensors.phantoms import LINES, MAPS, ROWS, SUBJECT, compute_kspace

PATH = Path("scan.h5")
FULL_KSPACE = compute_kspace(MAPS * SUBJECT)


def read_baselines():
    kspace, options = read_instrument_file(PATH, "mri")
    scan = Scan(kspace, "mri", 0, **options)
    return [scan.compute_baseline(index) for index in range(len(scan))]


def test_noise_scan_whitens_the_coils_and_readout_oversampling_is_removed(cli):
    levels = np.reshape([1, 1, 1, 12], (4, 1, 1))
    noise = levels * np.asarray(draw_normal((4, 68, 64)) + 1j * draw_normal((4, 68, 64), 1))
    kspace = (FULL_KSPACE + noise[:, :64]) * LINES
    columns = np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(kspace, 2), norm="ortho"), 2)
    columns = np.pad(columns, [(0, 0), (0, 0), (32, 32)])
    oversampled = np.fft.fftshift(np.fft.fft(np.fft.ifftshift(columns, 2), norm="ortho"), 2)
    lines = create_lines(noise[:, 64:], ismrmrd.ACQ_IS_NOISE_MEASUREMENT) + create_lines(
        oversampled
    )
    save_ismrmrd(PATH, lines, create_space((64, 128)), create_space((64, 64)))
    np.testing.assert_allclose(read_mri_scan(PATH).kspace[0], kspace, atol=0.01)
    np.save("maps.npy", MAPS)
    flags = "--sensor=mri", "--maps=maps.npy", "--dtype=complex64", "--output=x.npy"
    status, messages = cli("reconstruct", PATH, *flags)
    assert status == 0
    assert any("the noise scan" in message for message in messages)
    options = {"maps": MAPS, "phase": True, "skip_corrections": "coil_noise"}
    unwhitened = jaxsure.reconstruct(kspace, sensor="mri", **options).images
    errors = [np.mean(np.abs(x - SUBJECT) ** 2) for x in (np.load("x.npy")[0], unwhitened)]
    assert errors[0] < 0.5 * errors[1]


def test_reference_lines_with_another_contrast_only_make_the_maps(cli):
    imaging = FULL_KSPACE * (ROWS % 2 == 0)
    reference = compute_kspace(MAPS * 40j * np.sqrt(np.abs(SUBJECT))) * (np.abs(ROWS) < 10)
    lines = create_lines(reference, ismrmrd.ACQ_IS_PARALLEL_CALIBRATION) + create_lines(imaging)
    save_ismrmrd(PATH, lines, create_space((64, 64)))
    np.testing.assert_allclose(read_mri_scan(PATH).kspace[0], imaging, atol=0.01)
    assert cli("reconstruct", PATH, "--sensor=mri", "--output=x.npy")[0] == 0
    assert compute_mse(np.load("x.npy")[0], SUBJECT) < 0.002 * SUBJECT.var()


def test_imaging_lines_complete_an_interleaved_reference():
    is_central, is_even = np.abs(ROWS) < 10, ROWS % 2 == 0
    lines = create_lines(FULL_KSPACE * (is_central & ~is_even), ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
    save_ismrmrd(PATH, lines + create_lines(FULL_KSPACE * is_even), create_space((64, 64)))
    calibration = read_mri_scan(PATH).calibration[0]
    np.testing.assert_allclose(calibration * is_central, FULL_KSPACE * is_central, atol=0.01)


def test_low_phase_resolution_is_interpolated_to_the_recon_matrix():
    encoded = create_space((40, 64), (64, 64))
    save_ismrmrd(PATH, create_lines(FULL_KSPACE[:, 12:52]), encoded, create_space((64, 64)))
    assert compute_mse(read_baselines()[0], SUBJECT) < 0.003 * SUBJECT.var()


def test_phase_oversampling_is_cropped():
    save_ismrmrd(PATH, create_lines(FULL_KSPACE), create_space((64, 64)), create_space((54, 64)))
    np.testing.assert_allclose(read_baselines()[0], SUBJECT[5:59], atol=0.01)


def test_implausible_recon_matrix_raises():
    recon = create_space((60_000, 60_000), (64, 64))
    save_ismrmrd(PATH, create_lines(FULL_KSPACE)[:1], create_space((64, 64)), recon)
    with pytest.raises(JaxsureError, match="reconSpace"):
        read_mri_scan(PATH)


def test_interleaved_slices_are_sorted_by_position():
    lines = []
    for index, position in enumerate([1, 3, 2, 4]):
        lines += create_lines(position * FULL_KSPACE[:1, 30:34], None, index, position)
    save_ismrmrd(PATH, lines, create_space((4, 64)))
    sums = np.array([image.sum() for image in read_baselines()])
    np.testing.assert_allclose(sums / sums[0], [1, 2, 3, 4], rtol=1e-4)
