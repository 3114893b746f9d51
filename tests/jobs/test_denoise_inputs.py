"""Input files that have broken other denoising tools."""

import json
import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import scipy.io
import tifffile
from astropy.io import fits

import jaxsure
from jaxsure import JaxsureError
from jaxsure.data.samples import add_noise
from tests.helpers import (
    BRIEF,
    SIGMA,
    SMALL_FLAGS,
    add_white_noise,
    compute_mse,
    make_scene,
)

CLEAN = make_scene(100, (128, 128))
NOISY = add_white_noise(CLEAN, 100)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adapt_and_denoise(image, steps=10, **options):
    return jaxsure.denoise(image, steps=steps, recipe=BRIEF, progress=False, **options)


def test_dim_integers_with_a_saturated_pixel_keep_their_dtype_and_range(cli):
    image = np.random.default_rng(0).integers(0, 4, (64, 64)).astype("u2")
    image[30, 30] = 65535
    np.save("a.npy", image)
    assert cli("denoise", "a.npy", "--output=b.npy")[0] == 0
    output = np.load("b.npy")
    np.testing.assert_array_equal(
        output, np.clip(np.rint(jaxsure.denoise(image.astype("f4"))), 0, 65535)
    )
    assert output[30, 30] == 65535
    assert np.sort(output, axis=None)[-2] < 12
    assert output[:16].std() < image[:16].std() / 1.5
    assert adapt_and_denoise(image)[:16].std() < image[:16].std() / 1.5


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_big_endian_tiff_is_denoised_in_the_input_and_a_requested_dtype(cli, dtype):
    tifffile.imwrite("a.tif", np.clip(NOISY, 0, 255).astype(dtype), byteorder=">")
    assert cli("denoise", "a.tif", "--output=b.tif")[0] == 0
    assert cli("denoise", "a.tif", "--output=c.tif", "--dtype=float32")[0] == 0
    rounded, exact = tifffile.imread("b.tif"), tifffile.imread("c.tif")
    assert (rounded.dtype, exact.dtype) == (dtype, "f4")
    assert compute_mse(rounded, exact) < 0.1 < compute_mse(exact, CLEAN) < 100


def test_imagej_hyperstack_keeps_its_axes_and_resolution(cli):
    clean = np.reshape([make_scene(seed, (32, 32)) for seed in range(12)], (2, 3, 2, 32, 32)) + 100
    metadata = {"resolution": (1 / 0.13,) * 2, "metadata": {"axes": "TZCYX", "unit": "um"}}
    tifffile.imwrite("a.tif", add_white_noise(clean, 0).astype("u2"), imagej=True, **metadata)
    assert cli("denoise", "a.tif", "--output=b.tif")[0] == 0
    with tifffile.TiffFile("b.tif") as file:
        assert (file.series[0].axes, file.imagej_metadata["unit"]) == ("TZCYX", "um")
        assert file.pages[0].resolution == pytest.approx((1 / 0.13,) * 2)
        assert compute_mse(file.asarray(), clean) < 625 / 4


def test_odd_and_degenerate_shapes_are_preserved(cli, model):
    Path("in").mkdir()
    shapes = [(67, 43), (1, 64), (321, 481), (481, 321)]
    for index, shape in enumerate(shapes):
        np.save(f"in/{index}.npy", add_white_noise(make_scene(index, shape), index))
    jaxsure.save_model(model, "model")
    assert cli("denoise", "in", "--output=out", "--model=model")[0] == 0
    for index, shape in enumerate(shapes):
        output = np.load(f"out/{index}.npy")
        assert output.shape == shape
        assert compute_mse(output, make_scene(index, shape)) < 625 / 1.2


@pytest.mark.parametrize(
    ("shape", "flags", "expected_axes"),
    [
        ((5, 64, 64), (), "QYX"),
        ((3, 64, 64), (), "QYX"),
        ((64, 64, 3), (), "YXC"),
        ((3, 64, 64), ("--axes=CYX",), "CYX"),
    ],
)
def test_inferred_axes_are_logged_and_can_be_overridden(cli, shape, flags, expected_axes):
    np.save("a.npy", add_white_noise(np.zeros(shape), 0))
    status, lines = cli("denoise", "a.npy", "--output=b.npy", *flags)
    assert (status, np.load("b.npy").shape) == (0, shape)
    assert f"axes as {expected_axes}" in lines[0]


def test_channels_with_different_gains_are_independent_and_alpha_is_copied(cli):
    scenes = np.dstack([make_scene(seed, (128, 128)) - 60 for seed in range(3)])
    gains = np.array([1, 10, 100])
    y = np.dstack([gains * np.random.default_rng(0).poisson(scenes / 4), np.full((128, 128), 7)])
    fit = jaxsure.fit_noise(y)
    assert [channel.gain for channel in fit.channels] == pytest.approx([1, 10, 100, 0], rel=0.15)
    output, shuffled = jaxsure.denoise(y), y.copy()
    shuffled[..., 2] = y[::-1, :, 2]
    np.testing.assert_array_equal(jaxsure.denoise(shuffled)[..., :2], output[..., :2])
    assert np.all(output[..., 3] == 7)
    assert (
        compute_mse(output[..., :3] / gains, scenes / 4)
        < compute_mse(y[..., :3] / gains, scenes / 4) / 3
    )

    rgba = np.clip(add_white_noise(np.dstack([CLEAN] * 4), 0), 0, 255).astype("u1")
    PIL.Image.fromarray(rgba).save("a.png")
    assert cli("denoise", "a.png", "--output=b.png")[0] == 0
    np.testing.assert_array_equal(np.asarray(PIL.Image.open("b.png"))[..., 3], rgba[..., 3])


def test_nans_in_a_fits_image_are_preserved(cli):
    holed = NOISY.copy()
    holed[[5, 60, 61], [9, 60, 60]] = np.nan
    fits.writeto("a.fits", holed)
    assert (
        cli(
            "denoise",
            "a.fits",
            "--output=b.fits",
            "--steps=3",
            "--batch_size=2",
            "--patch_size=32",
            "--report=r.json",
        )[0]
        == 0
    )
    output = fits.getdata("b.fits")
    np.testing.assert_array_equal(np.isnan(output), np.isnan(holed))
    assert np.nanmax(np.abs(output - adapt_and_denoise(NOISY, 3))) < SIGMA
    assert 0 < json.loads(Path("r.json").read_text())["predicted_mse"] < 625 / 4
    assert "holds NaNs" in cli("denoise", "a.fits", "--output=c.fits", "--dtype=uint8")[1][-1]


def test_added_noise_is_deterministic_and_training_needs_no_clean_file(cli):
    np.save("clean.npy", CLEAN)
    np.save("noisy.npy", add_noise(np.load("clean.npy"), SIGMA, seed=0))
    np.testing.assert_array_equal(np.load("noisy.npy"), add_noise(CLEAN, SIGMA, seed=0))
    flags = ("--sigma=25", "--steps=20", *SMALL_FLAGS)
    assert cli("train", "clean.npy", "--add_noise=25", "--output=a", *flags)[0] == 0
    Path("clean.npy").unlink()
    assert cli("train", "noisy.npy", "--output=b", *flags)[0] == 0
    first, second = (jaxsure.load_model(name)(NOISY) for name in "ab")
    np.testing.assert_array_equal(first, second)


def test_matlab_matrix_of_unknown_gain_is_reconstructed(cli):
    clean = make_scene(0, (32, 32))
    matrix = 731 * np.random.default_rng(0).standard_normal((400, 1024))
    scipy.io.savemat("a.mat", {"A": matrix, "y": matrix @ clean.ravel(order="F")[:, None]})
    assert cli("reconstruct", "a.mat", "--output=b.npy", "--seconds=0")[0] == 0
    assert compute_mse(np.load("b.npy")[0], clean) < clean.var() / 10


def test_complex_image_and_diverging_solver_are_errors(cli):
    np.save("a.npy", NOISY * 1j)
    status, lines = cli("denoise", "a.npy", "--output=b.npy")
    assert (status, len(lines), Path("b.npy").exists()) == (1, 1, False)
    assert "complex" in lines[0]
    with pytest.raises(JaxsureError, match="diverged"):
        jaxsure.reconstruct(jaxsure.measure(CLEAN[:32, :32]), lambda r, sigma: 3 * r, solver="dit")


@pytest.mark.parametrize("options", [{"compression": "lzw"}, {"tile": (16, 16)}, {}], ids=str)
def test_truncated_tiff_is_one_error_line_and_no_output(cli, options):
    tifffile.imwrite("a.tif", NOISY[:64, :64].astype("i2"), **options)
    os.truncate("a.tif", int(0.6 * Path("a.tif").stat().st_size))
    status, lines = cli("denoise", "a.tif", "--output=b.tif")
    assert (status, len(lines), Path("b.tif").exists()) == (1, 1, False)
    assert "truncated" in lines[0]


@pytest.mark.parametrize("directory", ["", "new/"])
def test_overlong_output_name_is_rejected_before_any_work(cli, monkeypatch, directory):
    monkeypatch.setattr(
        "jaxsure.jobs.denoise._run_tasks", lambda *_, **__: pytest.fail("work began")
    )
    np.save("a.npy", NOISY)
    status, lines = cli("denoise", "a.npy", f"--output={directory}{'b' * 300}.npy")
    assert (status, len(lines)) == (1, 1)
    assert "too long" in lines[0]
