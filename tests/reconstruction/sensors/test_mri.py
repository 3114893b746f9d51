"""Cartesian MRI, from arrays and files."""

import json
from pathlib import Path

import h5py
import numpy as np

import jaxsure
from tests.helpers import compute_mse
from tests.reconstruction.sensors.phantoms import (
    COLUMNS,
    KSPACE,
    LINES,
    MAPS,
    SUBJECT,
    compute_kspace,
)


def test_estimated_maps_beat_zero_filling_and_no_mse_is_predicted(cli):
    with h5py.File("k.h5", "w") as file:
        file["kspace"] = KSPACE[None]
    assert cli("reconstruct", "k.h5", "--sensor=mri", "--output=x.npy", "--report=r.json")[0] == 0
    zero_filled = np.linalg.norm(np.fft.ifft2(KSPACE, norm="ortho"), axis=0)
    assert (
        compute_mse(np.load("x.npy")[0], SUBJECT)
        < compute_mse(np.fft.fftshift(zero_filled), SUBJECT) / 10
    )
    report = json.loads(Path("r.json").read_text())
    assert (report["solver"], report.get("predicted_mse")) == ("admm", None)
    assert 0 < report["held_out_error"] < 0.5


def test_given_maps_recover_the_complex_image():
    phase = np.exp(1j * COLUMNS / 20)
    kspace = compute_kspace(MAPS * SUBJECT * phase) * LINES
    image = jaxsure.reconstruct(kspace, sensor="mri", maps=MAPS, phase=True).images
    assert np.mean(np.abs(image - SUBJECT * phase) ** 2) < 0.005 * SUBJECT.var()


def test_external_hdf5_link_is_not_followed(cli):
    with h5py.File("other.h5", "w") as other, h5py.File("k.h5", "w") as file:
        other["kspace"], file["kspace"] = KSPACE[None], h5py.ExternalLink("other.h5", "kspace")
    assert "not followed" in cli("reconstruct", "k.h5", "--sensor=mri", "--output=x.npy")[1][-1]
