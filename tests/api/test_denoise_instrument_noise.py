"""Denoising the noise of real instruments, with default options."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import scipy.ndimage
import skimage.data
import tifffile

import jaxsure
from experiments.bundle import drawings
from experiments.corruptions import compress_jpeg
from jaxsure.api.progress import infer_nominal_peak
from jaxsure.data.samples import load_photograph
from tests.helpers import add_white_noise, compute_mse, make_scene

CELLS = drawings.draw_cells(np.random.default_rng(104), 128)
FACE = skimage.data.astronaut()[40:168, 160:288].astype(float)
GREY = load_photograph("astronaut")[:256, 100:356]
# The MSE at 40 dB, on a scale of 255.
NEGLIGIBLE_MSE = 255**2 / 1e4


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run_denoise(cli, tmp_path, monkeypatch):
    """Runs the command on a file, and returns the output, the report and the messages."""
    monkeypatch.chdir(tmp_path)

    def run(image, suffix, *flags):
        source, output = Path(f"in{suffix}"), Path(f"out{suffix}")
        if suffix == ".tif":
            tifffile.imwrite(source, image)
        else:
            PIL.Image.fromarray(image).save(source)
        status, lines = cli(
            "denoise", source, f"--output={output}", "--report=report.json", "--overwrite", *flags
        )
        assert status == 0, lines
        read = tifffile.imread if suffix == ".tif" else PIL.Image.open
        report = json.loads(Path("report.json").read_text())
        return np.asarray(read(output)), report, " ".join(lines)

    return run


def compute_oracle_filter_mse(image, clean):
    """Returns the lowest MSE of any Gaussian or median filter, selected with the clean image."""
    widths = 0.4, 0.7, 1, 1.5, 2, 3, 5
    outputs = [scipy.ndimage.gaussian_filter(image * 1.0, width, axes=(0, 1)) for width in widths]
    outputs += [scipy.ndimage.median_filter(image, size, axes=(0, 1)) for size in (3, 5)]
    return min(compute_mse(output, clean) for output in outputs)


@pytest.mark.parametrize(("density", "sigma"), [(0.01, 0), (0.05, 0), (0.05, 10), (0.2, 3)])
def test_impulses_are_removed_and_counted(run_denoise, rng, density, sigma):
    clean = 30 + 0.75 * GREY[:128, 64:192]
    is_impulse = rng.random(clean.shape) < density
    background = np.rint(add_white_noise(clean, 0, sigma)).clip(1, 254)
    image = np.where(is_impulse, rng.choice([0, 255], clean.shape), background).astype("u1")
    output, report, _ = run_denoise(image, ".png")
    assert compute_mse(output, clean) < compute_oracle_filter_mse(image, clean)
    assert report["outliers"]["impulses"] == pytest.approx(is_impulse.sum(), rel=0.1)
    assert "outliers" in report["no_prediction"] or not sigma
    assert run_denoise(image, ".png", "--outliers=keep")[1]["outliers"]["removed"] == 0


@pytest.mark.parametrize("look_count", [1, 4])
def test_speckle_is_reduced_and_the_mean_is_preserved(rng, look_count):
    clean = 100 ** (GREY[:128, 64:192] / 255 - 1)
    image = clean * rng.gamma(look_count, 1 / look_count, clean.shape)
    output = jaxsure.denoise(image)
    assert compute_mse(output, clean) < compute_oracle_filter_mse(image, clean)
    assert output.mean() == pytest.approx(image.mean(), rel=0.02)


@pytest.mark.parametrize(("suffix", "dtype"), [(".tif", "float32"), (".png", "uint16")])
@pytest.mark.parametrize("pedestal", [0, 100])
def test_output_below_one_count_preserves_flux(run_denoise, rng, suffix, dtype, pedestal):
    clean = 0.02 + 0.6 * np.kron(CELLS, np.ones((2, 2)))
    counts = rng.poisson(clean)
    output, _, messages = run_denoise((counts + pedestal).astype("u2"), suffix)
    assert (output.dtype, "flux" in messages) == (dtype, True)
    assert output.mean(dtype=float) - pedestal == pytest.approx(counts.mean(), rel=0.02)
    compute_baseline = compute_oracle_filter_mse if dtype == "float32" else compute_mse
    assert compute_mse(output, clean + pedestal) < compute_baseline(counts, clean)


def test_subpixel_registered_frames_are_denoised_without_a_prediction(rng):
    intensity, shifts = 100 + 400 * CELLS, rng.uniform(-1, 1, (12, 2))

    def shift_frames(frames):
        pairs = zip(frames, shifts, strict=True)
        return np.stack(
            [scipy.ndimage.shift(x, shift, order=1, mode="mirror") for x, shift in pairs]
        )

    clean = shift_frames([intensity] * 12)
    movie = shift_frames(20.0 * rng.poisson(intensity / 20, (12, 128, 128)))
    assert min(jaxsure.fit_noise(movie).reach) >= 1
    movie, clean = movie[:, :64, :64], clean[:, :64, :64]
    assessment = jaxsure.assess(movie)
    assert compute_mse(assessment.output, clean) < compute_oracle_filter_mse(movie.T, clean.T)
    assert np.isnan(assessment.mse)


def sample_bayer(image):
    rows, columns = np.indices(image.shape[:2])
    return image[rows, columns, rows % 2 + columns % 2]


def test_colour_mosaic_is_detected_and_each_colour_keeps_its_mean(rng):
    clean = 4095 * sample_bayer((FACE / 255) ** 2.2 * [0.5, 1, 0.6])
    image = np.rint(rng.poisson(clean * 150 / 4095) * 4095 / 150)
    output = jaxsure.denoise(image)
    assert "mosaic" in jaxsure.fit_noise(image).describe()
    assert compute_mse(output, clean) < 0.6 * compute_mse(image, clean)
    for row, column in np.ndindex(2, 2):
        phase = np.s_[row::2, column::2]
        assert output[phase].mean() == pytest.approx(clean[phase].mean(), rel=0.015)


def develop_raw(raw):
    """Applies bilinear demosaicking and a gamma curve."""
    masks = [sample_bayer(np.broadcast_to(colour, (*raw.shape, 3))) for colour in np.eye(3)]
    tent = np.outer([1, 2, 1], [1, 2, 1])
    planes = [
        scipy.ndimage.convolve(raw * mask, tent) / scipy.ndimage.convolve(mask, tent)
        for mask in masks
    ]
    return 255 * np.dstack(planes).clip(0, 1) ** (1 / 2.2)


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee"])
def test_low_light_photograph_is_denoised_in_every_channel(rng, name):
    raw = sample_bayer((getattr(skimage.data, name)()[40:296, 100:356] / 255) ** 2.2)
    clean, image = develop_raw(raw), compress_jpeg(develop_raw(rng.poisson(raw * 100) / 100), 90)
    output = jaxsure.denoise(image)
    for channel in range(3):
        input_mse = compute_mse(image[..., channel], clean[..., channel])
        assert compute_mse(output[..., channel], clean[..., channel]) < 0.75 * input_mse
    assert compute_mse(output, clean) < compute_oracle_filter_mse(image, clean)


def test_spikes_in_spectra_are_counted_and_removed_on_request(run_denoise, rng):
    peaks = sum(
        height * np.exp(-((np.arange(256) - centre) ** 2) / 18)
        for centre, height in ((50, 300), (170, 120))
    )
    clean = 40 + rng.uniform(0.8, 1.2, (128, 1)) * peaks
    spectra = rng.poisson(clean).astype("u2")
    spikes = np.unravel_index(rng.choice(spectra.size, 100, replace=False), spectra.shape)
    spectra[spikes] += rng.integers(300, 3000, 100, "u2")
    output, report, messages = run_denoise(spectra, ".tif")
    assert report["outliers"]["spikes"] == pytest.approx(100, abs=5)
    assert "--outliers=remove" in messages
    assert output[spikes].sum() == pytest.approx(spectra[spikes].sum(), rel=0.02)
    output = run_denoise(spectra, ".tif", "--outliers=remove")[0]
    assert compute_mse(output, clean) < compute_oracle_filter_mse(spectra, clean)


@pytest.mark.parametrize("outliers", ["auto", "remove"])
def test_stars_keep_their_flux(outliers):
    points = np.zeros((128, 128))
    points[8::16, 8::16] = np.geomspace(300, 1e5, 64).reshape(8, 8)
    image = add_white_noise(scipy.ndimage.gaussian_filter(points, 0.8) + 100, 0, 3)
    cells = (jaxsure.denoise(image, outliers=outliers) - 100).reshape(8, 16, 8, 16)
    fluxes = cells[:, 4:13, :, 4:13].sum((1, 3))
    np.testing.assert_allclose(fluxes, points[8::16, 8::16], rtol=0.01, atol=4 * 3 * 9)


@pytest.mark.parametrize("size", [64, 192])
@pytest.mark.parametrize("sigmas", [(10, 10, 10, 40), (0, 25, 25, 25)])
def test_noise_level_is_estimated_per_frame(size, sigmas):
    clean = GREY[:size, -size:]
    frames = add_white_noise(np.stack([clean] * 4), 0, np.reshape(sigmas, (4, 1, 1)))
    for output, frame, sigma in zip(jaxsure.denoise(frames), frames, sigmas, strict=True):
        max_mse = (
            1.15 * compute_mse(jaxsure.denoise(frame, sigma=sigma), clean)
            if sigma
            else NEGLIGIBLE_MSE
        )
        assert compute_mse(output, clean) < max_mse


def draw_random_lines(rng):
    page = PIL.Image.new("L", (128, 128), 255)
    for endpoints in rng.integers(128, size=(rng.integers(3, 60), 4)).tolist():
        PIL.ImageDraw.Draw(page).line(endpoints, 0)
    return np.asarray(page)


def test_clean_crops_and_line_art_are_unchanged_and_their_noisy_copies_are_denoised(rng):
    images = [np.rint(255 * drawings.draw_line_art(rng, 192)) for _ in range(30)]
    images += [draw_random_lines(rng) for _ in range(6)]
    images.append(255 - 255 * (np.indices((128, 128)).prod(0) % 8 == 0))
    for name in ("astronaut", "chelsea", "coffee", "rocket", "brick", "gravel"):
        photograph = getattr(skimage.data, name)()
        for size in (64, 64, 128, 128):
            row, column = rng.integers(np.array(photograph.shape[:2]) - size)
            images.append(photograph[row : row + size, column : column + size])
    assert max(compute_mse(jaxsure.denoise(image), image) for image in images) < NEGLIGIBLE_MSE
    for seed, image in enumerate(images[::8]):
        assert compute_mse(jaxsure.denoise(add_white_noise(image, seed, 20)), image) < 0.8 * 20**2


def test_true_sigma_of_filtered_noise_is_accepted():
    noise = scipy.ndimage.gaussian_filter(add_white_noise(0 * FACE, 0, 1), (1, 1, 0.7))
    image = np.rint(FACE + 4 * noise / noise.std())
    assert compute_mse(jaxsure.denoise(image, sigma=4), FACE) < compute_mse(image, FACE)


@pytest.mark.parametrize(
    ("shape", "max_ratio"), [((1, 1000), 0.5), ((2, 1000), 0.5), ((1000, 3), 0.5), ((2, 2), 1)]
)
@pytest.mark.parametrize("use_bundled", [True, False], ids=["bundled", "trained"])
def test_thin_array_is_denoised_and_tiny_array_is_not_degraded(
    model, shape, max_ratio, use_bundled
):
    clean = 0.5 + 0.4 * np.sin(np.indices(shape).sum(axis=0) / 50)
    image = add_white_noise(clean, 0, 0.01)
    output = jaxsure.denoise(image, None if use_bundled else model)
    assert compute_mse(output, clean) <= max_ratio * compute_mse(image, clean)


def test_progress_bar_shows_psnr_only_where_sure_is_valid(capsys):
    assert infer_nominal_peak(0, 4094, 1100) == 4095
    noise = scipy.ndimage.uniform_filter(add_white_noise(np.zeros((128, 128)), 0, 60), 3)
    recipe = jaxsure.Recipe(jaxsure.Hollow(4), batch_size=2, patch_size=16)
    jaxsure.train(make_scene(0, (128, 128)) + noise, steps=3, recipe=recipe)
    messages = capsys.readouterr().err
    assert "step 3" in messages
    assert "estimated" not in messages
    jaxsure.train(add_white_noise(make_scene(0, (512, 512)), 0), 25, steps=3, recipe=recipe)
    assert "estimated PSNR" in capsys.readouterr().err


def test_rician_bias_is_reported_and_removed_on_request(run_denoise):
    is_air = np.hypot(*np.indices((128, 128)) - 64) > 45
    clean = np.where(is_air, 0, make_scene(0, (128, 128)))
    image = np.hypot(add_white_noise(clean, 0, 18), add_white_noise(0 * clean, 1, 18)).astype("f4")
    output, _, messages = run_denoise(image, ".tif")
    assert output[is_air].mean() == pytest.approx(18 * np.sqrt(np.pi / 2), rel=0.05)
    assert "--noise=rician" in messages
    output, _, messages = run_denoise(image, ".tif", "--noise=rician")
    assert output[is_air].mean() < 5
    assert output[~is_air].mean() == pytest.approx(clean[~is_air].mean(), rel=0.005)
    assert "--noise=rician" not in messages
