"""Fill values, declared or detected, pass through denoising unchanged."""

import numpy as np
import pytest
import tifffile

from jaxsure.noise.preprocessing.fill_values import find_blank_background, find_markers
from tests.helpers import SIGMA, add_white_noise, compute_mse, make_scene

CLEAN = make_scene(0) + 100


def make_cases():
    """Returns (pixels, mask of the fill values, GDAL_NODATA) by name."""
    gap, single_pixel = np.zeros((2, 64, 64), bool)
    gap[:, 30:33] = single_pixel[9, 9] = True
    outside = np.hypot(*(np.indices((64, 64)) - 32)) > 29
    pixels = add_white_noise(CLEAN, 0)
    counts = np.rint(pixels, dtype=float)
    return {
        "detector_gap": (np.where(gap, 2**32 - 1, counts).astype("u4"), gap, None),
        "huge_value": (np.where(single_pixel, 1e20, pixels).astype("f4"), single_pixel, None),
        "declared": (np.where(gap, -9, counts).astype("i2"), gap, "-9"),
        "background": (np.where(outside, 0, counts).astype("u2"), outside, None),
    }


@pytest.mark.parametrize("name", make_cases())
def test_fill_values_are_unchanged_and_the_other_pixels_are_denoised(cli, name):
    pixels, is_fill, no_data = make_cases()[name]
    tifffile.imwrite("a.tif", pixels, extratags=[(42113, "s", 0, no_data)] if no_data else [])
    assert cli("denoise", "a.tif", "--output=b.tif")[0] == 0
    output = tifffile.imread("b.tif")
    np.testing.assert_array_equal(output[is_fill], pixels[is_fill])
    # A blanked background is read as a dark region without noise, so its edge is denoised less.
    min_gain = 4.5 if name == "background" else 6
    assert compute_mse(output[~is_fill], CLEAN[~is_fill]) < SIGMA**2 / min_gain


@pytest.mark.parametrize("photon_count", [0.01, 0.3, 3])
def test_zero_photon_counts_are_not_fill_values(photon_count):
    rate = photon_count * (make_scene(0) > 130) * make_scene(0) / 150
    counts = np.random.default_rng(0).poisson(rate)
    assert not find_blank_background(counts[..., None]).any()
    assert not find_markers(counts[..., None]).any()
