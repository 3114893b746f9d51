"""Denoising with an estimated noise model, on inputs that can mislead the estimator."""

import numpy as np
import pytest
import skimage.data
import xarray

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure.data.samples import load_photograph
from tests.helpers import (
    add_white_noise,
    compute_mse,
    make_scene,
)

CAMERA = skimage.data.camera()


@pytest.mark.parametrize(("first_row", "ceiling"), [(0, 4095), (37, 4095), (60, 320)])
def test_saturated_rows_do_not_change_the_error_elsewhere(first_row, ceiling):
    clean = np.repeat(make_scene(3, (96, 96))[None], 10, axis=0)
    movie = 4.0 * np.random.default_rng(0).poisson(clean / 4)
    saturated, is_valid = movie.copy(), np.ones(movie.shape, bool)
    is_valid[::5, first_row : first_row + 12] = False
    is_valid[::5, first_row + 12, :40] = False
    saturated[~is_valid] = ceiling
    expected, actual = (
        compute_mse(jaxsure.denoise(y, axes="TYX")[is_valid], clean[is_valid])
        for y in (movie, saturated)
    )
    fits = [jaxsure.fit_noise(y, axes="TYX").channels[0] for y in (movie, saturated)]
    assert fits[1].sigma == pytest.approx(fits[0].sigma, rel=0.02)
    assert fits[1].gain == pytest.approx(fits[0].gain, rel=0.15)
    assert actual < 1.2 * expected


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "rocket", "camera", "brick"])
def test_crops_of_clean_photographs_change_by_less_than_40_db(name):
    photograph, rng = getattr(skimage.data, name)(), np.random.default_rng(0)
    for row, column in rng.integers(np.array(photograph.shape[:2]) - 128, size=(4, 2)):
        crop = photograph[row : row + 128, column : column + 128]
        assert compute_mse(jaxsure.denoise(crop), crop) < 255**2 / 1e4


@pytest.mark.parametrize("kind", ["clipped", "jpeg", "blurred", "scan"])
def test_no_interval_is_given_where_sure_does_not_apply(kind):
    result = jaxsure.assess(corrupt_image(kind, np.float64(CAMERA[64:192, 192:320])))
    assert result.reason
    assert np.isnan(result.interval).all()


def test_small_clean_frame_among_noisy_ones_is_unchanged():
    clean = np.stack(
        [load_photograph("camera")[top : top + 96, 100:196] for top in range(0, 160, 40)]
    )
    frames = add_white_noise(clean, 0, 20)
    frames[1] = clean[1]
    changed = (jaxsure.denoise(frames, axes="NYX") != frames).any(axis=(1, 2))
    assert changed.tolist() == [True, False, True, True]


@pytest.mark.parametrize("attribute", ["_FillValue", "missing_value"])
def test_fill_value_of_an_unmasked_xarray_is_preserved(attribute):
    clean = make_scene(0)
    pixels = np.rint(add_white_noise(clean, 0, 10)).astype(np.int16)
    is_missing = np.random.default_rng(0).random(clean.shape) < 0.02
    pixels[is_missing] = 250
    image = xarray.DataArray(pixels, dims=("y", "x"), attrs={attribute: np.int16(250)})
    output = jaxsure.denoise(image).to_numpy()
    assert (output[is_missing] == 250).all()
    assert compute_mse(output[~is_missing], clean[~is_missing]) < 30
