"""Denoising movies and volumes with neighbouring frames."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure.inference.multiframe import denoiser
from jaxsure.inference.multiframe.window import denoise_window
from tests.helpers import SIGMA, add_white_noise, compute_mse, make_scene
from tests.inference.multiframe.movies import STATIC_MOVIE, make_drifting_movie, make_ripple


def denoise_separately(movie):
    return jaxsure.denoise(movie, axes="NYX")


def test_flash_keeps_its_height_and_frame_and_the_interval_covers_the_error():
    rows, columns = np.indices(STATIC_MOVIE.shape[1:])
    is_cell, clean = np.hypot(rows - 20, columns - 30) < 4, STATIC_MOVIE.copy()
    clean[7, is_cell] += 4 * SIGMA
    movie = add_white_noise(clean, 0)
    assessment = jaxsure.assess(movie, sigma=SIGMA, trust_sigma=True)
    trace = (assessment.output - STATIC_MOVIE)[:, is_cell].mean(axis=1) / (4 * SIGMA)
    assert trace[7] > 0.8
    assert np.abs(trace[[6, 8]]).max() < 0.1
    true_mse = compute_mse(assessment.output, clean)
    assert true_mse < 0.5 * compute_mse(denoise_separately(movie), clean)
    assert assessment.interval[0] < true_mse < assessment.interval[1] < SIGMA**2 / 8


def test_drifting_movie_has_lower_mse_than_its_separate_frames():
    clean = make_drifting_movie(np.random.default_rng(1).integers(-4, 5, (16, 2)))
    movie = add_white_noise(clean, 0)
    assert compute_mse(jaxsure.denoise(movie), clean) < 0.6 * compute_mse(
        denoise_separately(movie), clean
    )


def test_volume_has_lower_mse_than_its_separate_slices():
    white = np.random.default_rng(0).standard_normal((16, 48, 48))
    field = scipy.ndimage.gaussian_filter(white, 2.5)
    clean = (120 + 50 * np.tanh(2 * field / field.std())).astype("f4")
    volume = add_white_noise(clean, 0)
    assert compute_mse(jaxsure.denoise(volume), clean) < 0.8 * compute_mse(
        denoise_separately(volume), clean
    )


def test_unrelated_images_are_denoised_separately():
    images = add_white_noise(np.stack([make_scene(seed, (48, 48)) for seed in range(6)]), 0)
    np.testing.assert_allclose(jaxsure.denoise(images), denoise_separately(images), atol=0.01)


def test_command_removes_and_reports_ripple(cli, tmp_path):
    movie = add_white_noise(
        STATIC_MOVIE + make_ripple(np.random.default_rng(0).uniform(0, 7, 16)), 0
    )
    np.save(tmp_path / "movie.npy", movie)
    status, lines = cli("denoise", tmp_path / "movie.npy", f"--output={tmp_path}/out.npy")
    assert status == 0
    filtered = (scipy.ndimage.gaussian_filter(movie, (width, 1, 1)) for width in (1, 4, 16))
    baseline_mse = min(compute_mse(output, STATIC_MOVIE) for output in filtered)
    assert compute_mse(np.load(tmp_path / "out.npy"), STATIC_MOVIE) < 0.8 * baseline_mse
    assert "along Q for 100%" in lines[1]
    ripple_rms = float(lines[1].split("Removed a ripple of ")[1].split()[0])
    assert ripple_rms == pytest.approx(30 / 2**0.5, rel=0.05)


def make_degenerate_stacks():
    """Returns each stack, its truth, and the largest ratio of its MSE to the separate frames'."""
    clean, movie = STATIC_MOVIE, add_white_noise(STATIC_MOVIE, 0)
    with_cut = np.concatenate([clean[:8], clean[:8].swapaxes(1, 2)])
    with_black_frame = clean * (np.arange(16) != 5)[:, None, None]
    levels = np.reshape([1, 1, 1, 3] * 4, (-1, 1, 1))
    is_missing = np.random.default_rng(0).random(movie.shape) < 0.01
    return {
        "two frames": (movie[:2], clean[:2], 0.9),
        "identical frames": (movie[[0] * 4], clean[:4], 1.001),
        "each frame twice": (np.repeat(movie[:3], 2, axis=0), clean[:6], 1.001),
        "black frame": (movie * (with_black_frame > 0), with_black_frame, 0.5),
        "scene cut": (add_white_noise(with_cut, 0), with_cut, 0.6),
        "NaNs": (np.where(is_missing, np.nan, movie), clean, 0.5),
        "varying level": (clean + (movie - clean) * levels, clean, 0.5),
    }


@pytest.mark.parametrize("name", make_degenerate_stacks())
def test_degenerate_stack_is_no_worse_than_its_separate_frames(name):
    movie, clean, max_ratio = make_degenerate_stacks()[name]
    output, is_finite = jaxsure.denoise(movie), np.isfinite(movie)
    assert np.array_equal(np.isfinite(output), is_finite)
    separate_mse = compute_mse(denoise_separately(movie)[is_finite], clean[is_finite])
    assert compute_mse(output[is_finite], clean[is_finite]) < max_ratio * separate_mse


def test_time_series_of_volumes_has_lower_mse_than_its_separate_frames():
    frames = STATIC_MOVIE[:6]
    clean = np.stack([frames, frames.swapaxes(1, 2), frames[:, ::-1]], axis=1)
    volumes = add_white_noise(clean, 0)
    separate = jaxsure.denoise(volumes, axes="NNYX")
    assert compute_mse(jaxsure.denoise(volumes, axes="TZYX"), clean) < 0.6 * compute_mse(
        separate, clean
    )


def test_windows_have_no_seam_and_an_interrupted_run_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(denoiser, "MAX_WINDOW_FRAMES", 16)
    clean, calls = np.repeat(STATIC_MOVIE[:1], 36, axis=0), []
    np.save("movie.npy", add_white_noise(clean, 0))

    def interrupt_third_window(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return denoise_window(*arguments)

    monkeypatch.setattr(denoiser, "denoise_window", interrupt_third_window)
    command = "denoise", "movie.npy", "--output=out.npy"
    assert (cli(*command)[0], cli(*command)[0], len(calls)) == (130, 0, 4)
    output = np.load("out.npy")
    frame_errors = np.mean((output - clean) ** 2, axis=(1, 2))
    assert frame_errors.max() < 1.4 * np.median(frame_errors)
    np.testing.assert_allclose(output, jaxsure.denoise(np.load("movie.npy")), atol=1e-3)
    assert sorted(path.name for path in Path().iterdir()) == ["movie.npy", "out.npy"]


def test_adapted_model_uses_neighbouring_frames_and_predicts_its_error(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("movie.npy", add_white_noise(STATIC_MOVIE, 0))
    flags = "--steps=2", "--batch_size=2", "--patch_size=32", "--sigma=25", "--report=report.json"
    assert cli("denoise", "movie.npy", "--output=out.npy", *flags)[0] == 0
    (report,) = json.loads(Path("report.json").read_text())["files"]
    low, high = report["predicted_mse_interval"]
    assert report["neighbours"] == {"axes": "Q", "share": 1}
    assert low < compute_mse(np.load("out.npy"), STATIC_MOVIE) < high
