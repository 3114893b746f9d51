"""Operators on signals, colour images, volumes and complex arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import skimage.data

import jaxsure
from jaxsure import JaxsureError, LinearFunction, Measurements
from jaxsure.reconstruction.sensors.matrices import is_incoherent
from tests.helpers import compute_mse, draw_normal, make_scene

pytestmark = pytest.mark.usefixtures("quick_compilation")

WAVELET = jaxsure.WaveletThreshold(1.3, levels=2)
IMAGE = make_scene(3, (24, 24))
BALL = 100 + 60.0 * (np.linalg.norm(np.indices((12, 12, 12)) - 5.5, axis=0) < 4.5)
ARRAYS = {
    "signal": np.repeat(np.float32([100, 160, 120, 60]), 128),
    "colour": np.stack([IMAGE, 0.8 * IMAGE + 20, 250 - IMAGE], axis=-1),
    "volume": BALL.astype(np.float32),
    "complex": (IMAGE * np.exp(1j * np.arange(24) / 24)).astype(np.complex64),
}


def compute_error(actual, expected):
    return np.mean(np.abs(actual - expected) ** 2)


@pytest.mark.parametrize("name", ARRAYS)
def test_bundled_model_denoises_and_fills_any_array_in_admm(name):
    truth = ARRAYS[name]
    is_sampled = np.random.default_rng(0).random(truth.shape) < 0.7
    indices = np.flatnonzero(is_sampled)
    operator = LinearFunction(truth.shape, lambda x: x.ravel()[indices], dtype=truth.dtype)
    result = jaxsure.reconstruct(jaxsure.measure(truth, operator, sigma=5.0), iterations=12)
    assert result.solver == "admm"
    assert result.images.shape == (1, *truth.shape)
    part_count = 2 if name == "complex" else 1
    assert compute_error(result.images[0], truth) < 0.25 * np.var(truth)
    assert compute_error(result.images[0][is_sampled], truth[is_sampled]) < part_count * 0.7 * 5**2
    assert result.error_maps.shape == result.images.shape


@pytest.mark.parametrize("name", ARRAYS)
def test_message_passing_recovers_any_array_and_predicts_its_error(name):
    truth = ARRAYS[name]
    shape = (truth.size // 2, truth.size)
    matrix = (
        draw_normal(shape) + 1j * draw_normal(shape, 1) if name == "complex" else draw_normal(shape)
    )
    matrix /= shape[0] ** 0.5
    operator = LinearFunction(truth.shape, lambda x: matrix @ x.ravel(), dtype=truth.dtype)
    assert is_incoherent(operator)
    measurements = jaxsure.measure(truth, operator, sigma=2.0)
    result = jaxsure.reconstruct(measurements, WAVELET, solver="damp", truth=truth)
    error = compute_error(result.images[0], truth)
    assert error < 0.3 * np.var(truth)
    assert result.predicted_mse[0] == pytest.approx(error, rel=0.5)
    assert result.error_maps.shape == (1, *truth.shape)
    assert result.error_maps.mean() == pytest.approx(result.predicted_mse[0], rel=1e-3)


@pytest.mark.parametrize("kind", ["fast_jl", "hadamard", "coded_diffraction", "blockwise"])
def test_colour_measurements_round_trip(kind, tmp_path):
    image = ARRAYS["colour"][:10, :12]
    measurements = jaxsure.measure(image, kind, **({"block": 4} if kind == "blockwise" else {}))
    jaxsure.save_measurements(measurements, tmp_path / "y.npz")
    loaded = jaxsure.load_measurements(tmp_path / "y.npz")
    assert (loaded.frame or loaded.shape) == image.shape
    np.testing.assert_array_equal(loaded.y, measurements.y)
    assert jaxsure.adjoint_error(jax.random.key(0), loaded.operator()) < 1e-5


def test_colour_sensing_beats_sensing_each_channel_alone():
    image = skimage.data.astronaut()[80:176:3, 180:276:3].astype(np.float32)
    joint = jaxsure.reconstruct(jaxsure.measure(image, rate=0.25, sigma=1), seconds=0).images[0]
    planes = np.moveaxis(image, -1, 0)
    separate = jaxsure.reconstruct(jaxsure.measure(planes, rate=0.25, sigma=1), seconds=0).images
    assert compute_mse(joint, image) < 0.6 * compute_mse(separate, planes)


def test_colour_measurements_train_a_denoiser():
    recipe = jaxsure.Recipe(jaxsure.DnCNN(3, 8, "silu"), batch_size=4, patch_size=16)
    measurements = jaxsure.measure(ARRAYS["colour"], rate=0.5, sigma=1)
    options = {"plan": jaxsure.LDAMP(2), "recipe": recipe, "progress": False}
    model = jaxsure.train_ldamp(measurements, steps=100, **options)
    info = jaxsure.reconstruct(measurements, model, iterations=2, truth=ARRAYS["colour"]).info
    assert info.true_mse[0, 0] < 0.7 * info.true_sigma[0, 0] ** 2


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(24,), (2, 4, 3), (2, 2, 6)])
def test_from_matrix_takes_any_rank(shape, order):
    array, matrix = np.asarray(draw_normal(shape)), np.asarray(draw_normal((9, 24), 1))
    measurements = Measurements.from_matrix(matrix @ array.ravel(order), matrix, shape, order)
    np.testing.assert_allclose(measurements.operator()(array), measurements.y[0], atol=1e-4)


def test_fourier_subsampling_is_not_incoherent():
    mask = np.random.default_rng(0).random(IMAGE.shape) < 0.4
    operator = LinearFunction(IMAGE.shape, lambda x: jnp.fft.fft2(x)[mask], "complex64")
    assert not is_incoherent(operator)


def test_channels_that_are_measured_separately_are_solved_by_admm():
    truth, matrix = ARRAYS["complex"], draw_normal((288, 576)) / 288**0.5
    operator = LinearFunction(truth.shape, lambda x: matrix @ x.ravel(), "complex64")
    result = jaxsure.reconstruct(jaxsure.measure(truth, operator, sigma=2.0))
    assert result.solver == "admm"
    assert compute_error(result.images[0], truth) < 0.02 * np.var(truth)


def test_numpy_function_is_a_denoiser_in_admm():
    def denoise(image, sigma):
        return scipy.ndimage.gaussian_filter(image, 0.7)

    masked = np.where(np.random.default_rng(0).random(IMAGE.shape) < 0.3, np.nan, IMAGE)
    assert (
        compute_mse(jaxsure.reconstruct(masked, denoise, sensor="mask").images, IMAGE)
        < IMAGE.var() / 5
    )


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 2, 2, 2, 2), {}, "1 to 3 axes"),
        ((8, 8), {"dtype": "int32"}, "dtype"),
        ((32,), {"steps": 5}, "not 1-D signals"),
    ],
)
def test_unsupported_arrays_raise(shape, options, message):
    matrix = draw_normal((16, np.prod(shape)))
    operator = LinearFunction(shape, lambda x: matrix @ x.ravel(), options.get("dtype", "float32"))
    with pytest.raises(JaxsureError, match=message):
        measurements = Measurements(np.arange(16.0), operator, sigma=1.0)
        jaxsure.reconstruct(measurements, solver="damp", steps=options.get("steps"))


def test_equivariant_loss_takes_a_volume_with_channels():
    volume = jnp.asarray(ARRAYS["volume"])[..., None]
    operator = LinearFunction(volume.shape, jnp.ravel)
    example = jaxsure.Example(volume.ravel(), None, mask=jnp.ones(volume.size), operator=operator)

    @jax.jit
    def compute_loss(gain):
        def reconstruct(y, mask):
            return gain * y.reshape(volume.shape)

        return jaxsure.Equivariant()(jax.random.key(0), reconstruct, example, None)[0]

    assert compute_loss(1.0) < 1e-6 * compute_loss(0.5)
