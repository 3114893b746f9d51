"""CT calibration, judged by its estimates and by filtered back-projection."""

import functools

import h5py
import numpy as np
import pytest
import scipy.ndimage
import skimage.transform

import jaxsure
from jaxsure import JaxsureError
from jaxsure.api.scan import Scan
from jaxsure.io.instruments import read_array
from jaxsure.jobs.instruments import read_instrument_file
from tests.helpers import add_white_noise, compute_mse, make_scene
from tests.reconstruction.sensors.phantoms import compute_baseline, get_corrections

ANGLES = np.arange(60) * 3.0
RADII = np.hypot(*(np.indices((64, 64)) - 32))
SEEDS = range(3)


def create_subject(seed):
    return scipy.ndimage.gaussian_filter((make_scene(seed) - 60) * (RADII < 25), 0.6) / 3000


@functools.cache
def project(seed, span=180, includes_end=False):
    angles = np.linspace(0, span, len(ANGLES), endpoint=includes_end)
    return skimage.transform.radon(create_subject(seed), angles).T


def measure(seed, **options):
    return add_white_noise(project(seed, **options), seed, 0.003)


def compute_error(sinogram, seed, **options):
    return compute_mse(compute_baseline(sinogram, "ct", **options), create_subject(seed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("sigma", [0, 0.003, 0.05])
@pytest.mark.parametrize("stride", [1, 4])
def test_calibrated_scan_is_not_corrected(seed, sigma, stride):
    assert get_corrections(add_white_noise(project(seed)[::stride], seed, sigma), "ct") == {}


def test_concentric_rings_are_not_taken_for_stripes():
    rings = 1.0 * (RADII < 27) - 0.5 * (RADII < 19) + (RADII < 8)
    assert (
        get_corrections(add_white_noise(skimage.transform.radon(rings, ANGLES).T, 0, 0.1), "ct")
        == {}
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("offset", [-0.5, 3.0, -4.3])
def test_axis_is_estimated(seed, offset):
    sinogram = add_white_noise(scipy.ndimage.shift(project(seed), (0, offset)), seed, 0.003)
    assert get_corrections(sinogram, "ct")["centre"] == pytest.approx(32 + offset, abs=0.06)
    assert compute_error(sinogram, seed) < 1.5 * compute_error(measure(seed), seed)


def test_centre_and_skip_corrections_override_the_estimate():
    sinogram = np.roll(measure(0), 3, axis=1)
    assert "centre" not in get_corrections(sinogram, "ct", centre=35)
    error = compute_error(sinogram, 0, centre=35)
    assert error == pytest.approx(compute_error(measure(0), 0), rel=0.1)
    assert compute_error(sinogram, 0, skip_corrections="centre") > 10 * error
    with pytest.raises(JaxsureError, match="centre=64"):
        get_corrections(sinogram, "ct", centre=64)
    with pytest.raises(JaxsureError, match="skip_corrections must be one of"):
        get_corrections(sinogram, "ct", skip_corrections=["psf_origin"])


def test_empty_slice_shares_the_axis_of_the_scan():
    sinograms = np.stack(
        [add_white_noise(0 * project(0), 1, 0.003), np.roll(measure(0), 2, axis=1)]
    )
    assert get_corrections(sinograms, "ct")["centre"] == pytest.approx(34, abs=0.06)


@pytest.mark.parametrize("seed", SEEDS)
def test_stripes_are_removed(seed):
    gains = add_white_noise(np.zeros(64), seed + 10, 0.01)
    gains[[14 + seed, 27, 44]] = 0.1, -0.1, 0.1
    sinogram, floor = measure(seed) + gains, compute_error(measure(seed), seed)
    uncorrected = compute_error(sinogram, seed, skip_corrections="stripes")
    assert compute_error(sinogram, seed) - floor < 0.2 * (uncorrected - floor)


@pytest.mark.parametrize("value", [np.nan, np.inf, 9.2])
def test_dead_counts_are_interpolated(value):
    is_dead = np.random.default_rng(0).random(project(0).shape) < 0.003
    is_dead[:, 20] = True
    sinogram = np.where(is_dead, value, measure(0))
    assert get_corrections(sinogram, "ct")["dead_counts"] == pytest.approx(is_dead.mean())
    assert compute_error(sinogram, 0) < 1.5 * compute_error(measure(0), 0)


def test_small_dense_object_is_not_taken_for_dead_counts():
    subject = create_subject(0)
    subject[22, 39] = 4
    assert get_corrections(skimage.transform.radon(subject, ANGLES).T, "ct") == {}


def test_only_an_unsigned_scan_is_constrained_to_be_non_negative():
    def is_constrained(sinogram, **options):
        return Scan(sinogram, "ct", 0, **options)[0][0].nonnegative

    assert is_constrained(measure(0))
    assert not is_constrained(measure(0), skip_corrections="nonnegativity")
    assert not is_constrained(measure(0) - measure(1), skip_corrections="angles")


def test_beam_drift_is_subtracted():
    sinogram = measure(0) + np.linspace(0.02, 0.15, len(ANGLES))[:, None]
    assert get_corrections(sinogram, "ct") == {"air": pytest.approx(0.085, abs=0.003)}
    assert compute_error(sinogram, 0) < 1.1 * compute_error(measure(0), 0)


@functools.cache
def project_wide_subject(seed, span=180):
    """Returns the centre of a subject of radius 44, and the 96 columns that cover all of it."""
    subject = make_scene(seed, (96, 96)) * (np.hypot(*(np.indices((96, 96)) - 48)) < 44)
    return subject[16:80, 16:80], skimage.transform.radon(subject, ANGLES * span / 180).T


@pytest.mark.parametrize("seed", SEEDS)
def test_truncated_scan_beats_edge_padding(seed):
    subject, sinogram = project_wide_subject(seed)
    padded = np.pad(sinogram[:, 16:80], [(0, 0), (32, 32)], "edge")
    edge_padded = skimage.transform.iradon(padded.T, ANGLES)[32:96, 32:96]
    image, inside = compute_baseline(sinogram[:, 16:80], "ct"), RADII < 30
    assert compute_mse(image[inside], subject[inside]) < 0.5 * compute_mse(
        edge_padded[inside], subject[inside]
    )
    corrections = get_corrections(sinogram[:, 13:77], "ct")
    assert corrections["centre"] == pytest.approx(35, abs=0.3)
    assert corrections["truncation"] > 10


def test_truncated_scan_is_solved_and_its_correction_is_reported():
    subject, sinogram = project_wide_subject(0)
    result = jaxsure.reconstruct(sinogram[::2, 16:80], sensor="ct")
    assert compute_mse(result.images[RADII < 30], subject[RADII < 30]) < 0.015 * np.mean(subject**2)
    assert "truncation" in [correction.name for correction in result.corrections[0]]


@pytest.mark.parametrize("seed", SEEDS)
def test_wrong_angular_range_raises(seed):
    for options in ({}, {"angles": ANGLES}):
        with pytest.raises(JaxsureError, match=r"span about 1[12]\d°.*--angles"):
            get_corrections(measure(seed, span=120), "ct", **options)
    with pytest.raises(JaxsureError, match="--angles"):
        get_corrections(project_wide_subject(seed, 120)[1][:, 16:80], "ct")
    assert get_corrections(measure(seed, span=120), "ct", angles=ANGLES * 2 / 3) == {}


@pytest.mark.parametrize(("span", "includes_end"), [(180, True), (360, False), (360, True)])
def test_other_usual_angles_are_recognised(span, includes_end):
    corrections = get_corrections(measure(0, span=span, includes_end=includes_end), "ct")
    assert corrections == {"angles": pytest.approx(span if includes_end else span * 59 / 60)}


def test_transposed_sinogram_raises():
    with pytest.raises(JaxsureError, match="transpose"):
        get_corrections(measure(0).T, "ct")


def save_data_exchange(path, counts, **datasets):
    with h5py.File(path, "w") as file:
        file["exchange/data"] = counts[:, None]
        file["exchange/data_white"] = np.full((2, 1, 64), 20_000)
        for name, array in datasets.items():
            file[f"exchange/{name}"] = array


def test_data_exchange_with_unitless_radians_and_dead_counts(tmp_path):
    counts = np.rint(100 + 19_900 * np.exp(-measure(0))).astype(np.uint16)
    counts[::7, 5::11], counts[3, 30] = 100, 0
    darks = np.full((2, 1, 64), 100, np.uint16)
    save_data_exchange("scan.h5", counts, theta=np.deg2rad(ANGLES), data_dark=darks)
    sinograms, options = read_instrument_file(tmp_path / "scan.h5", "ct")
    assert get_corrections(sinograms, "ct", **options).keys() == {"angle_unit", "dead_counts"}
    assert compute_error(sinograms, 0, **options) < 1.2 * compute_error(measure(0), 0)


def test_data_exchange_without_theta_or_darks_takes_an_angles_file(tmp_path):
    save_data_exchange("scan.h5", 20_000 * np.exp(-measure(0, span=120)))
    lines = ["angle (degrees)", "# stage 2", *(f"{angle * 2 / 3}  # view" for angle in ANGLES)]
    (tmp_path / "angles.csv").write_text("\n".join(lines))
    sinograms, options = read_instrument_file(tmp_path / "scan.h5", "ct")
    assert options == {"angles": None}
    image = Scan(sinograms, "ct", 0, angles=read_array(tmp_path / "angles.csv")).compute_baseline(0)
    expected = compute_baseline(measure(0, span=120), "ct", angles=ANGLES * 2 / 3)
    np.testing.assert_allclose(image, expected, atol=1e-5)


@pytest.mark.parametrize("text", ["1\n2\nthree\n", "angles\n"])
def test_text_with_a_word_among_its_numbers_raises(tmp_path, text):
    (tmp_path / "angles.txt").write_text(text)
    with pytest.raises(JaxsureError, match="list of numbers"):
        read_array(tmp_path / "angles.txt")
