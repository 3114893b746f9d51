"""Scenes, units and sizes that have broken other denoising tools."""

import tracemalloc

import numpy as np
import pytest

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure import JaxsureError
from jaxsure.inference import tiled
from jaxsure.training.patches import Batch, PatchSampler
from jaxsure.training.reservoir import Reservoir
from tests.helpers import (
    BRIEF,
    KEY,
    SIGMA,
    add_white_noise,
    compute_mse,
    make_noisy_stacks,
    make_random_model,
    make_scene,
)

CLEAN = make_scene(100, (128, 128))
NOISY = add_white_noise(CLEAN, 100)


def adapt_and_denoise(image, steps=10, **options):
    return jaxsure.denoise(image, steps=steps, recipe=BRIEF, progress=False, **options)


def test_adaptation_is_equivariant_to_units():
    image = np.clip(np.rint(NOISY), 0, 255).astype("u1")
    expected = adapt_and_denoise(image, 3)
    np.testing.assert_allclose(
        (adapt_and_denoise(image.astype("u2") * 16 + 100, 3) - 100) / 16, expected, atol=0.05
    )
    np.testing.assert_allclose(
        adapt_and_denoise(image * np.float32(1e-6), 3) * 1e6, expected, atol=0.05
    )


@pytest.mark.parametrize(
    "network", [jaxsure.UNet(4), jaxsure.Hollow(4), None], ids=["unet", "hollow", "bundled"]
)
def test_tiled_output_equals_untiled_output(monkeypatch, network):
    model, y = (
        network and make_random_model(network),
        add_white_noise(np.add.outer(*[np.linspace(0, 9, 300)] * 2), 0, 1),
    )
    outputs = []
    for tile_size in (300, 64):
        monkeypatch.setattr(tiled, "TILE_SIZE", tile_size)
        outputs.append(jaxsure.denoise(y, model, flips=2 if model else 1))
    np.testing.assert_allclose(*outputs, atol=2e-3 if model else 1e-2)


def measure_peak_bytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_large_image_allocates_little_beyond_its_output(model):
    """`experiments.speed` measures the whole process, at 24 megapixels."""
    small, large = (add_white_noise(np.full((n, 2048), 1000), 0).astype("u2") for n in (1024, 3072))
    jaxsure.denoise(small, model)
    peaks = [measure_peak_bytes(lambda y=y: jaxsure.denoise(y, model)) for y in (small, large)]
    assert (peaks[1] - peaks[0]) / (large.size - small.size) < 6


@pytest.mark.parametrize("network", [None, jaxsure.Hollow(16)], ids=["bundled", "hollow"])
@pytest.mark.parametrize("width", [0.1, 1.5], ids=["point", "spread"])
def test_bright_star_keeps_its_flux_on_a_faint_sky(network, width):
    star = np.exp(-np.add.outer(*[(np.arange(128) - 64.0) ** 2] * 2) / (2 * width**2))
    training = {"steps": 30, "recipe": jaxsure.Recipe(network)} if network else {}
    output = jaxsure.denoise(add_white_noise(star, 0, 1e-4).astype("f4"), **training)
    assert np.isfinite(output).all()
    assert output[54:75, 54:75].sum() == pytest.approx(star.sum(), rel=0.01)
    assert output[:32].std() < 0.5e-4


@pytest.mark.parametrize("sigma", [None, 25])
def test_clipped_and_saturated_images_are_denoised_and_fitted(sigma):
    dark = np.maximum(CLEAN - 110, 0)
    y = np.clip(np.rint(add_white_noise(dark, 0)), 0, 255)
    assert compute_mse(jaxsure.denoise(y, sigma=sigma), dark) < compute_mse(y, dark) / 1.5
    bright = np.minimum(add_white_noise(make_scene(0, (256, 256)) * 30, 0, 100), 4095).astype("u2")
    assert np.mean(bright == 4095) > 0.2
    assert jaxsure.fit_noise(bright).sigma == pytest.approx(100, rel=0.04)


def test_blurred_noise_is_fitted_as_correlated():
    y = corrupt_image("blurred", CLEAN)
    fit = jaxsure.fit_noise(y)
    assert min(fit.reach) >= 2
    assert fit.channels[0].max_correlation == pytest.approx(2 / 3, abs=0.07)
    fitted_mse, white_mse = (
        compute_mse(jaxsure.denoise(y, **options), CLEAN)
        for options in ({}, {"sigma": 20, "trust_sigma": True})
    )
    assert fitted_mse < min(compute_mse(y, CLEAN) / 3, white_mse / 2)


def test_flat_region_stays_flat_beside_texture():
    clean = np.full((128, 128), 128.0)
    clean[:, 64:] += 50 * np.sin(np.arange(64) * 0.9) * np.sin(np.arange(128) * 0.7)[:, None]
    output = jaxsure.denoise(add_white_noise(clean, 0))
    assert output[:, :56].std() < SIGMA / 8
    assert compute_mse(output, clean) < SIGMA**2 / 4


@pytest.mark.parametrize(("offset", "sigma"), [(900, SIGMA), (0, 3 * SIGMA)])
def test_model_generalizes_to_another_mean_and_noise_level(model, offset, sigma):
    output = jaxsure.denoise(add_white_noise(CLEAN + offset, 0, sigma), model)
    assert output.mean() == pytest.approx(CLEAN.mean() + offset, abs=2)
    assert compute_mse(output, CLEAN + offset) < sigma**2 / 6


@pytest.mark.parametrize(
    ("image", "measured"),
    [(add_white_noise(CLEAN, 0, 10), r"(9\.[5-9]|10)"), (NOISY / 255, r"0\.(09|1)")],
)
def test_sigma_that_the_data_contradict_is_rejected(model, image, measured):
    for call in (jaxsure.denoise, lambda y, **options: jaxsure.assess(y, model, **options)):
        with pytest.raises(JaxsureError, match=f"measures {measured}"):
            call(image, sigma=25)
    assessment = jaxsure.assess(image, model, 25, trust_sigma=True)
    assert np.isnan(assessment.mse)
    assert "negative" in assessment.reason


def test_assessment_is_deterministic(model):
    first, second = (jaxsure.assess(NOISY, model) for _ in range(2))
    assert first.mse == second.mse > 0
    np.testing.assert_array_equal(first.output, second.output)


def test_dark_subtracted_counts_train_with_a_bounded_loss():
    rng, clean = np.random.default_rng(0), np.maximum(CLEAN - 110, 0) / 4
    y = 2.0 * rng.poisson(clean / 2) + rng.normal(0, 0.9, clean.shape)
    assert y.min() < -3
    history = []
    model = jaxsure.train(y, steps=100, progress=False, callback=history.append)
    assert all(abs(snapshot.model.held_out_mse) < 2 * compute_mse(y, clean) for snapshot in history)
    assert compute_mse(jaxsure.denoise(y, model), clean) < compute_mse(y, clean) / 4


def test_reservoir_memory_does_not_grow_with_the_file_count():
    def gather(count):
        stacks = make_noisy_stacks(
            (NOISY + index for index in range(count)), SIGMA, trust_sigma=True
        )
        reservoir = Reservoir.from_stacks(stacks, limit=50 * NOISY.size)
        assert (len(reservoir.crops), len(reservoir.digests)) == (50, count)
        assert (
            reservoir.crops[0].stack_index
            < count / 4
            < 3 * count / 4
            < reservoir.crops[-1].stack_index
        )

    assert measure_peak_bytes(lambda: gather(700)) < 1.2 * measure_peak_bytes(lambda: gather(70))


@pytest.mark.parametrize("size", [32, 64, 128])
def test_patches_cover_the_last_row_and_column(size):
    image = np.arange(1.0, 64 * 64 + 1).reshape(64, 64, 1)
    patches = PatchSampler([Batch(image, np.ones(image.shape, bool))], size, batch_size=8, seed=0)
    sampled = np.unique([patches.sample_batch(step).noisy for step in range(600)])
    assert np.isin(image[-1], sampled).all()
    assert np.isin(image[:, -1], sampled).all()


def test_hadamard_operator_with_37_rows_is_orthogonal():
    operator = jaxsure.Design("hadamard", (16, 16), rate=37 / 256).build()
    matrix = np.stack([operator(image) for image in np.eye(256).reshape(-1, 16, 16)], axis=1)
    assert matrix.shape == (37, 256)
    np.testing.assert_allclose(np.abs(matrix), 37**-0.5, rtol=1e-5)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(37) * 256 / 37, atol=1e-4)
    assert jaxsure.adjoint_error(KEY, operator) < 1e-5
