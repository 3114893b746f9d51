"""The names of a job's outputs select their formats, or are rejected."""

from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import tifffile

import jaxsure
from tests import small_model
from tests.helpers import add_white_noise, compute_mse, make_scene

CLEAN = make_scene(100)
PIXELS = np.clip(np.rint(add_white_noise(CLEAN, 0)), 0, 255).astype(np.uint8)
MODEL_FLAG = f"--model={small_model.PATH}"


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/nested").mkdir(parents=True)
    PIL.Image.fromarray(PIXELS).save("in/a.1.png")
    tifffile.imwrite("in/nested/b.ome.tif", PIXELS)


def list_files(directory):
    return sorted(path.as_posix() for path in Path(directory).rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("suffix", "read"),
    [("tif", tifffile.imread), (".nii.gz", lambda path: nibabel.load(path).get_fdata().T)],
    ids=["tif", "nifti"],
)
def test_format_replaces_the_suffix_of_every_file_in_a_directory(cli, suffix, read):
    assert cli("denoise", "in", "--output=out", f"--format={suffix}", MODEL_FLAG)[0] == 0
    ending = suffix.removeprefix(".")
    assert list_files("out") == [f"out/a.1.{ending}", f"out/nested/b.{ending}"]
    for path in list_files("out"):
        assert compute_mse(np.squeeze(read(path)), CLEAN) < compute_mse(PIXELS, CLEAN) / 4


def test_format_applies_to_a_directory_of_reconstructions():
    jaxsure.measure_files("in", "y.npz", rate=0.5, shape=(16, 16))
    denoiser = jaxsure.WaveletThreshold(1.0, levels=1)
    jaxsure.reconstruct_files("y.npz", "out", denoiser, format="npy")
    assert list_files("out") == ["out/a.1.npy", "out/nested/b.npy"]
    expected = jaxsure.reconstruct(jaxsure.load_measurements("y.npz"), denoiser).images
    np.testing.assert_array_equal(np.load("out/nested/b.npy"), expected[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("denoise", "in", "--output=out", "--format=gif"), "must be one of"),
        (("denoise", "in", "--output=out", "--format=nd2"), "read"),
        (("denoise", "in", "--output=out", "--format=tif"), "two outputs"),
        (("denoise", "in", "--output=out", "--report=report.pdf"), "must end in .json or .html"),
        (("train", "in", "--output=model.onnx"), "must end in .safetensors"),
        (("train", "in", "--output=model.PT"), "must end in .safetensors"),
    ],
)
def test_unusable_output_name_is_rejected_before_any_work(cli, arguments, message):
    np.save("in/a.1.npy", PIXELS)
    status, lines = cli(*arguments)
    assert (status, len(lines)) == (1, 1)
    assert message in lines[0]
    assert [path.name for path in Path().iterdir()] == ["in"]
