"""Measurements as instruments give them: with correlated noise, JPEG, offsets and clipping."""

import io
import itertools
import pickle
import warnings

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage
import scipy.signal
import skimage.data
import skimage.restoration
import skimage.transform

import jaxsure
from jaxsure import JaxsureError, JaxsureWarning
from jaxsure.api.scan import Scan
from jaxsure.reconstruction.noise_calibration import calibrate_noise
from jaxsure.reconstruction.validation import Residual, validate_solution
from tests.helpers import add_white_noise, compute_mse, make_scene

MARGIN = 4
PROFILE = scipy.signal.windows.gaussian(2 * MARGIN + 1, 1.3)
PSF = np.outer(PROFILE, PROFILE) / PROFILE.sum() ** 2
SCENE = skimage.data.camera()[100:172, 200:272].astype(float)
FRAME = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]


def blur(image):
    return scipy.signal.convolve2d(image, PSF, "valid")


def deblur(image, **options):
    return jaxsure.reconstruct(image, sensor="blur", psf=PSF, **options)


def get_corrections(result):
    return {correction.name: correction for correction in result.corrections[0]}


def draw_correlated_noise(shape, rng, width=0.8):
    noise = scipy.ndimage.gaussian_filter(rng.standard_normal(shape), width, axes=(-2, -1))
    return noise / noise.std()


def compress(image, quality=70):
    """Applies JPEG within the image's own range."""
    low, span = image.min(), np.ptp(image)
    file = io.BytesIO()
    pixels = np.rint(255 * (image - low) / span).astype(np.uint8)
    PIL.Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return low + np.asarray(PIL.Image.open(file)) * span / 255


@pytest.mark.parametrize("name", ["jpeg", "correlated"])
def test_deblurring_does_not_amplify_correlated_noise(name):
    y = blur(SCENE) + 4 * draw_correlated_noise((64, 64), np.random.default_rng(0))
    y = compress(add_white_noise(blur(SCENE), 0, 2)) if name == "jpeg" else y
    result = deblur(y)
    wiener = min(
        compute_mse(
            skimage.restoration.wiener(y, PSF, balance, clip=False)[FRAME], SCENE[FRAME][FRAME]
        )
        for balance in np.geomspace(1e-3, 1, 10)
    )
    assert compute_mse(result.images[FRAME], SCENE[FRAME][FRAME]) < 0.9 * wiener
    assert "correlated" in get_corrections(result)["noise"].message
    assert result.held_out_error < result.baseline_error


def test_given_level_keeps_the_estimated_spectrum_and_is_only_a_first_guess():
    y = blur(SCENE) + 4 * draw_correlated_noise((64, 64), np.random.default_rng(0))
    assert compute_mse(deblur(y, noise=1.0).images, SCENE[FRAME]) < 0.85 * compute_mse(
        y, SCENE[FRAME]
    )


def test_held_out_blocks_limit_amplification_of_noise_wrongly_declared_white(monkeypatch):
    y = blur(SCENE) + 4 * draw_correlated_noise((64, 64), np.random.default_rng(0))
    by_blocks = deblur(y, noise=jaxsure.Gaussian(1.0)).images
    monkeypatch.setattr("jaxsure.reconstruction.problem._HELD_OUT_BLOCK_SIZE", 1)
    by_pixels = deblur(y, noise=jaxsure.Gaussian(1.0)).images
    assert compute_mse(by_blocks, SCENE[FRAME]) < 0.25 * compute_mse(by_pixels, SCENE[FRAME])


def test_saturated_lights_do_not_ring():
    lights = 0.6 * SCENE
    for row, column in ((20, 20), (40, 50), (55, 25)):
        lights[row : row + 2, column : column + 2] = 5000
    y, truth = np.minimum(add_white_noise(blur(lights), 0, 2), 255), np.minimum(lights[FRAME], 255)
    result = deblur(y)
    assert compute_mse(np.minimum(result.images, 255), truth) < 0.5 * compute_mse(y, truth)
    assert result.images.max() > 1000
    assert get_corrections(result)["clipping"].value == (255,)


def test_counts_are_non_negative_and_conserve_flux():
    rng = np.random.default_rng(0)
    stars = np.zeros(SCENE.shape)
    stars[*rng.integers(10, 62, (2, 10))] = np.geomspace(3e2, 1e5, 10)
    stars = scipy.ndimage.gaussian_filter(stars, 1.0) + 20
    counts, truth = rng.poisson(blur(stars)).astype(float), stars[FRAME]
    result = deblur(counts)
    classical = min(
        compute_mse(
            skimage.restoration.richardson_lucy(counts, PSF, count, clip=False)[FRAME], truth[FRAME]
        )
        for count in (10, 20, 40, 80, 160)
    )
    assert result.images.min() > 0.25 * 20
    assert compute_mse(result.images[FRAME], truth[FRAME]) < 2 * classical
    assert result.images.sum() == pytest.approx(truth.sum(), rel=0.02)
    assert "Poisson" in get_corrections(result)["noise"].message


def test_variance_map_downweights_noisy_measurements():
    variances = np.where(np.random.default_rng(0).random((64, 64)) < 0.2, 30.0**2, 4.0**2)
    y = blur(SCENE) + np.sqrt(variances) * np.random.default_rng(1).standard_normal((64, 64))
    weighted = deblur(y, noise=jaxsure.VarianceMap(variances)).images
    assert compute_mse(weighted, SCENE[FRAME]) < 0.85 * compute_mse(deblur(y).images, SCENE[FRAME])


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (-1.0, "noise"),
        ("rician", "a number or a Noise"),
        (jaxsure.VarianceMap(np.ones((5, 5))), "does not fit"),
    ],
)
def test_invalid_noise_raises(noise, message):
    with pytest.raises(JaxsureError, match=message):
        deblur(blur(SCENE), noise=noise)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_calibration_does_not_depend_on_units(scale):
    y = np.float32(add_white_noise(blur(SCENE), 0, 3))
    expected, actual = (
        calibrate_noise(Scan(y * factor, "blur", 0, psf=PSF)[0][0], 3.0 * factor)
        for factor in (1, scale)
    )
    assert np.abs(actual.y).max() == pytest.approx(0.75, abs=0.25)
    np.testing.assert_allclose(actual.y / actual.sigma, expected.y / expected.sigma, rtol=1e-5)


def test_named_noise_kind_is_fitted_or_rejected():
    y = blur(SCENE) + 4 * draw_correlated_noise((64, 64), np.random.default_rng(0))
    problem = Scan(y, "blur", 0, psf=PSF)[0][0]
    assert "white, Gaussian" in calibrate_noise(problem, "gaussian").corrections[0].message
    with pytest.raises(JaxsureError, match="nearly complete image"):
        jaxsure.reconstruct(np.where(y > y.mean(), np.nan, y), sensor="mask", noise="correlated")


@pytest.mark.parametrize(
    ("contrast", "message"), [(0.6, "lower is better"), (0.2, "0 is perfect and 1 explains")]
)
def test_failed_check_warns_and_says_which_way_is_good(contrast, message):
    """Fitted pixels are exact, and held-out ones keep only a fraction of their contrast."""
    y = make_scene(0, (32, 32))
    problem = Scan(y, "mask", 0)[0][0]
    if contrast < 0.5:  # The baseline is then no better.
        problem = problem.replace(initialize=lambda y, used: np.zeros((32, 32, 1), np.float32))
    errors = problem.held_out * (1 - contrast) * (problem.y - y.mean())
    validation = validate_solution(problem, Residual(errors, errors))
    assert message in validation.warning
    assert validation.held_out_error == pytest.approx(1 - contrast, rel=0.1)


def test_pure_noise_is_rejected_unless_the_problem_may_be_empty():
    problem = Scan(add_white_noise(np.zeros((32, 32)), 0, 1), "mask", 0)[0][0]
    residual = Residual(-problem.y, -problem.y)
    with pytest.raises(JaxsureError, match="does not explain"):
        validate_solution(problem, residual)
    assert validate_solution(problem.replace(may_be_empty=True), residual).warning is None


def test_failed_check_is_issued_as_a_warning():
    with pytest.warns(JaxsureWarning, match="may be wrong"):
        result = jaxsure.reconstruct(
            add_white_noise(make_scene(0, (32, 32)), 0, 40), WAVELET, sensor="mask"
        )
    assert "check that the data are an image" in result.warning


def test_plain_inverse_is_returned_if_it_predicts_better():
    def flatten(image, sigma):
        return 0 * image + image.mean()

    rng = np.random.default_rng(0)
    truth, matrix = make_scene(0, (8, 8)), rng.standard_normal((400, 64))
    measurements = jaxsure.Measurements.from_matrix(matrix @ truth.ravel(), matrix)
    with pytest.warns(JaxsureWarning, match="the plain inverse is returned"):
        result = jaxsure.reconstruct(measurements, flatten, solver="admm", noise=1e5)
    assert compute_mse(result.images[0], truth) < 1e-3


def test_error_map_locates_the_error_and_matches_its_size():
    result = deblur(add_white_noise(blur(SCENE), 0, 2))
    true = scipy.ndimage.gaussian_filter((result.images - SCENE[FRAME]) ** 2, 3)
    assert np.corrcoef(true.ravel(), result.error_maps.ravel())[0, 1] > 0.7
    assert 0.5 < result.error_maps.mean() / true.mean() < 2
    assert result.diagnose(0).residual.std() == pytest.approx(2, rel=0.15)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).error_maps, result.error_maps)


WAVELET = jaxsure.WaveletThreshold(1.3, levels=3)
FAULTS = {
    "correlated": lambda y, rng: y + 0.03 * y.std() * draw_correlated_noise(y.shape, rng),
    "jpeg": lambda y, rng: compress(y),
    "offset": lambda y, rng: y + 0.3 * y.std(),
    "clipping": lambda y, rng: np.minimum(y, np.quantile(y, 0.95)),
}


def simulate(sensor, fault, rng):
    """Returns the data, the options of `reconstruct`, the plain inverse and the truth."""

    def corrupt(y):
        return FAULTS[fault](y + 0.01 * y.std() * rng.standard_normal(y.shape), rng)

    # Odd sizes, and one shape per sensor so that its programs compile once.
    top, left = rng.integers(80, 200, 2)
    image = skimage.data.camera()[top : top + 2 * 53 : 2, left : left + 2 * 55 : 2].astype(float)
    if sensor == "blur":
        y = corrupt(blur(image))
        return y, {"psf": PSF}, y, image[FRAME]
    image = image[:45, :47]
    if sensor == "mask":
        y, is_missing = corrupt(image), rng.random(image.shape) < 0.5
        plain = skimage.restoration.inpaint_biharmonic(y * ~is_missing, is_missing)
        return np.where(is_missing, np.nan, y), {}, plain, image
    image = image[:, :45] * (np.hypot(*(np.indices((45, 45)) - 22)) < 19)
    if sensor == "ct":
        angles = np.arange(20) * 9.0
        y = corrupt(skimage.transform.radon(image, angles).T)
        return y, {"angles": angles}, skimage.transform.iradon(y.T, angles), image
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image), norm="ortho"))
    if fault == "clipping":  # A receiver saturates only at the centre of k-space.
        limit = 0.7 * np.abs(kspace).max()
        kspace = kspace * limit / np.maximum(np.abs(kspace), limit)
    else:
        kspace += (FAULTS[fault](image, rng) - image) * np.exp(1j * rng.random()) / 3
    kspace *= (rng.random((45, 1)) < 0.4) | (np.abs(np.arange(45) - 22)[:, None] < 4)
    plain = np.abs(np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace), norm="ortho")))
    return kspace, {}, plain, image


@pytest.mark.parametrize(
    ("sensor", "fault"),
    [
        pair
        for pair in itertools.product(["blur", "mask", "ct", "mri"], FAULTS)
        if pair != ("mri", "jpeg")
    ],
)
def test_result_is_never_worse_than_the_plain_inverse(sensor, fault):
    rng = np.random.default_rng(list(f"{sensor} {fault}".encode()))
    data, options, plain, truth = simulate(sensor, fault, rng)
    with warnings.catch_warnings(action="ignore", category=JaxsureWarning):
        result = jaxsure.reconstruct(data, sensor=sensor, **options)
    assert compute_mse(result.images, truth) <= compute_mse(plain, truth)
