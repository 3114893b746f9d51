"""Verification of the residual. Wrong estimates are injected instead of the estimator's."""

import dataclasses
import json
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure.inference.batching import NetworkRunner
from jaxsure.noise.estimation import resolution
from jaxsure.noise.models.description import ChannelFit, NoiseFit, NoiseStatus
from jaxsure.report.verdicts import judge_image
from tests.helpers import add_white_noise, compute_mse, make_scene
from tests.signals import SIDE, make_lattice, make_particles, make_smooth_field

pytestmark = pytest.mark.filterwarnings("error::jaxsure.JaxsureWarning")
SIGMA = 5.0


def fit_variation_as_noise(frame):
    """Describes all of a frame's variation as noise, with its measured autocorrelation."""
    channels = []
    for plane in np.moveaxis(frame, 2, 0):
        power = np.abs(np.fft.fft2(np.nan_to_num(plane - np.nanmean(plane)))) ** 2
        covariance = np.fft.ifft2(power).real[np.ix_(range(-4, 5), range(-4, 5))]
        noise = jaxsure.Correlated(
            jaxsure.Gaussian(np.nanstd(plane)), covariance / covariance[4, 4]
        )
        channels.append(
            dataclasses.replace(
                ChannelFit.from_model(noise), status=NoiseStatus.ESTIMATED, variance_error=0.05
            )
        )
    return NoiseFit(tuple(channels))


@pytest.fixture
def faulty_estimator(monkeypatch):
    monkeypatch.setattr(
        resolution, "fit_frames", lambda frames, *_, **__: fit_variation_as_noise(frames[0])
    )


@pytest.mark.usefixtures("faulty_estimator")
@pytest.mark.parametrize(
    ("clean", "check"),
    [
        (make_lattice(4.3, 0.4), "spectral_peaks"),
        (make_lattice(7.0, 0.0), "spectral_peaks"),
        (make_particles(1), "one_sided"),
        (100 + 25 * make_smooth_field(2, 1.3), "no_scene_left"),
    ],
    ids=["fine lattice", "coarse lattice", "particles", "rough surface"],
)
def test_signal_estimated_as_noise_falls_back_to_the_white_floor(clean, check):
    image = add_white_noise(clean, 0, SIGMA)
    with pytest.warns(jaxsure.JaxsureWarning, match="Fell back to the white floor"):
        output = jaxsure.denoise(image)
    assert compute_mse(output, clean) < 0.6 * SIGMA**2
    with pytest.warns(jaxsure.JaxsureWarning, match="Fell back to the white floor"):
        assessment = jaxsure.assess(image)
    np.testing.assert_allclose(assessment.output, output, atol=0.01)
    assert assessment.verification.status == "fallback"
    assert check in assessment.verification.failed_checks
    assert assessment.sigmas[0] == pytest.approx(SIGMA, rel=0.15)
    assert np.isnan(assessment.interval).all()
    assert judge_image(assessment.to_json()).is_warning


@pytest.mark.usefixtures("faulty_estimator")
@pytest.mark.parametrize("as_array", [np.asarray, da.from_array], ids=["numpy", "dask"])
def test_static_white_texture_is_detected_by_its_repetition(as_array):
    clean = np.stack([add_white_noise(np.full((64, 64), 100.0), 7, 20)] * 6)
    with pytest.warns(jaxsure.JaxsureWarning, match="repeats between frames"):
        output = np.asarray(jaxsure.denoise(as_array(add_white_noise(clean, 0, SIGMA))))
    assert compute_mse(output, clean) < 0.5 * SIGMA**2


@pytest.mark.usefixtures("faulty_estimator")
@pytest.mark.parametrize("as_array", [np.asarray, da.from_array], ids=["numpy", "dask"])
def test_only_the_frame_that_fails_falls_back(as_array):
    flat = 100 + 20 * make_smooth_field(0, 0.8)
    frames = np.stack([flat, add_white_noise(make_lattice(5.0, 0.2), 0, SIGMA), flat.T])
    with pytest.warns(jaxsure.JaxsureWarning, match="in 1 of 3 frames"):
        output = np.asarray(jaxsure.denoise(as_array(frames), axes="NYX"))
    assert compute_mse(output[1], make_lattice(5.0, 0.2)) < 0.6 * SIGMA**2
    assert compute_mse(output[::2], 100) < 20**2 / 4


@pytest.mark.usefixtures("faulty_estimator")
def test_only_the_channel_that_fails_falls_back():
    channels = np.stack(
        [100 + 20 * make_smooth_field(0, 0.8), add_white_noise(make_lattice(5, 1), 0, SIGMA)]
    )
    with pytest.warns(jaxsure.JaxsureWarning, match="in channel 1"):
        output = jaxsure.denoise(channels, axes="CYX")
    assert compute_mse(output[0], 100) < 20**2 / 4
    assert compute_mse(output[1], make_lattice(5, 1)) < 0.6 * SIGMA**2


@pytest.mark.usefixtures("faulty_estimator")
@pytest.mark.parametrize("as_array", [np.asarray, da.from_array], ids=["numpy", "dask"])
def test_tiled_image_with_missing_values_falls_back(as_array, monkeypatch):
    monkeypatch.setattr("jaxsure.inference.tiled.TILE_SIZE", 32)
    clean = make_lattice(5.0, 0.7)
    image = add_white_noise(clean, 0, SIGMA)
    image[10:30, 20:70] = np.nan
    with pytest.warns(jaxsure.JaxsureWarning, match="white floor"):
        output = np.asarray(jaxsure.denoise(as_array(image)))
    np.testing.assert_array_equal(np.isnan(output), np.isnan(image))
    assert np.nanmean((output - clean) ** 2) < 0.6 * SIGMA**2


@pytest.mark.usefixtures("faulty_estimator")
def test_command_reports_the_fallback_and_discards_saved_windows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxsure.inference.multiframe.denoiser.MAX_WINDOW_FRAMES", 14)
    clean = np.stack([make_lattice(5.0, 0.3)[:48, :48]] * 20)
    np.save("movie.npy", add_white_noise(clean, 0, SIGMA))
    status, lines = cli("denoise", "movie.npy", "--output=out.npy", "--report=report.json")
    assert status == 0
    assert "Fell back to the white floor" in " ".join(lines)
    assert compute_mse(np.load("out.npy"), clean) < 0.4 * SIGMA**2
    report = json.loads(Path("report.json").read_text())
    assert report["verification"]["fallback"] == 1
    assert "spectral_peaks" in report["files"][0]["verification"]["failed_checks"]
    assert report["files"][0]["noise"].startswith("white")


@pytest.mark.usefixtures("faulty_estimator")
def test_page_shows_the_fallback_as_a_warning(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("lattice.npy", add_white_noise(make_lattice(5.0, 0.3), 0, SIGMA))
    assert cli("denoise", "lattice.npy", "--output=out.npy", "--report=report.html")[0] == 0
    page = Path("report.html").read_text(encoding="utf-8")
    assert '<h1 class="warning">The noise estimate failed verification' in page
    Path("directory").mkdir()
    for name in ("first.npy", "second.npy"):
        np.save(f"directory/{name}", np.load("lattice.npy"))
    assert cli("denoise", "directory", "--output=out", "--report=directory.html")[0] == 0
    page = Path("directory.html").read_text(encoding="utf-8")
    assert '<h1 class="warning">Of 2 files, 2 fell back to white noise.' in page
    assert page.count("<p>The noise estimate failed verification") == 2


@pytest.mark.usefixtures("faulty_estimator")
def test_true_sigma_is_used_as_white_noise_despite_a_faulty_estimate():
    image = add_white_noise(make_lattice(5.0, 0.3), 0, SIGMA)
    with pytest.warns(jaxsure.JaxsureWarning, match="below the estimated noise level"):
        output = jaxsure.denoise(image, sigma=SIGMA)
    np.testing.assert_allclose(output, jaxsure.denoise(image, sigma=SIGMA, trust_sigma=True))


def test_given_noise_model_is_verified_but_not_replaced():
    image = add_white_noise(make_lattice(5.0, 0.3), 0, SIGMA)
    noise = fit_variation_as_noise(image[..., None]).channels[0].noise
    with pytest.warns(jaxsure.JaxsureWarning, match="used all the same"):
        assessment = jaxsure.assess(image, noise=noise, trust_sigma=True)
    assert assessment.verification.status == "failed"
    assert assessment.sigmas[0] == pytest.approx(image.std())


def test_function_that_erases_a_lattice_fails_verification():
    image = add_white_noise(make_lattice(5.0, 0.3), 0, SIGMA)
    with pytest.warns(jaxsure.JaxsureWarning, match="sharp spectral peaks"):
        assessment = jaxsure.assess(
            image, lambda y: scipy.ndimage.gaussian_filter(y, 3), SIGMA, trust_sigma=True
        )
    assert assessment.verification.status == "failed"


def test_good_result_passes_in_a_single_pass(monkeypatch):
    calls, run_network = [], NetworkRunner.__call__
    monkeypatch.setattr(
        NetworkRunner, "__call__", lambda *arguments: calls.append(1) or run_network(*arguments)
    )
    assessment = jaxsure.assess(add_white_noise(make_scene(0, (SIDE, SIDE)), 0))
    assert (assessment.verification.status, len(calls)) == ("passed", 1)
    assert judge_image(assessment.to_json())[1:] == (False, False)


def test_duplicated_frames_do_not_fail_the_repetition_check():
    frames = np.stack([add_white_noise(make_scene(0), 0)] * 3)
    assert jaxsure.assess(frames).verification.status == "passed"


@pytest.mark.usefixtures("faulty_estimator")
def test_verdict_on_an_image_too_small_to_test_is_not_favourable():
    assessment = jaxsure.assess(add_white_noise(np.zeros((20, 20)), 0))
    assert assessment.verification.status == "unverified"
    assert judge_image(assessment.to_json()).is_unverified
