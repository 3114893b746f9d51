"""The features that detect JPEG compression."""

import io

import numpy as np
import PIL.Image
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.stats
import skimage.data
from hypothesis import given
from hypothesis import strategies as st

import jaxsure
from jaxsure.noise.estimation.blocks import sample_blocks
from jaxsure.noise.estimation.quantisation import estimate_table, measure_quantisation
from tests.helpers import compute_mse

CAMERA = skimage.data.camera()


def encode_jpeg(image, quality):
    file = io.BytesIO()
    PIL.Image.fromarray(np.uint8(np.rint(image).clip(0, 255))).save(file, "JPEG", quality=quality)
    return PIL.Image.open(file)


@pytest.mark.parametrize("quality", [60, 75, 85])
def test_quantisation_table_is_recovered_from_decoded_pixels(quality):
    picture = encode_jpeg(CAMERA, quality)
    blocks = np.float32(picture).reshape(64, 8, 64, 8).swapaxes(1, 2)
    magnitudes = np.abs(scipy.fft.dctn(blocks, axes=(2, 3), norm="ortho")).reshape(-1, 64)
    steps, confidences = estimate_table(magnitudes)
    low_frequencies = [1, 2, 3, 8, 9, 10, 16, 17, 24]
    expected = np.array(picture.quantization[0])
    np.testing.assert_array_equal(steps[low_frequencies], expected[low_frequencies])
    assert confidences[low_frequencies].min() > 0.7


@given(st.integers(0, 7), st.integers(0, 7), st.floats(1e-3, 1e3))
def test_jpeg_is_detected_at_any_crop_offset_and_scale(row, column, scale):
    def measure_confidence(image):
        blocks = sample_blocks([scale * np.float64(image)[row:200, column:200, None]], 128)
        return measure_quantisation(blocks.pixels, scale)[1][-3] / 2

    photograph = CAMERA[100:, 150:]
    assert measure_confidence(encode_jpeg(photograph, 75)) > 0.7
    assert measure_confidence(photograph) < 0.35


@pytest.mark.parametrize("seed", range(3))
def test_camera_noise_is_removed_after_recompression(seed):
    rng = np.random.default_rng(seed)
    crop = skimage.data.coffee()[40 + 60 * seed :, 150:][:64, :64]
    clean = scipy.ndimage.zoom(np.float32(crop), (3, 3, 1), order=3).clip(0, 255)
    luma = 10 * scipy.ndimage.gaussian_filter(rng.normal(size=(192, 192, 1)), 0.6)
    chroma = 15 * scipy.ndimage.gaussian_filter(rng.normal(size=clean.shape), 2, axes=(0, 1))
    noisy = np.float32(encode_jpeg(np.float32(encode_jpeg(clean + luma + chroma, 95)), 75))
    assert 10 * np.log10(compute_mse(noisy, clean) / compute_mse(jaxsure.denoise(noisy), clean)) > 2
