"""Which channels are denoised jointly."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import tifffile

import jaxsure
from jaxsure import JaxsureError
from jaxsure.data.stacks import convert_to_stack
from jaxsure.noise.estimation.options import NoiseOptions
from tests.helpers import SIGMA, SMALL, add_white_noise, make_random_model, make_scene

PHOTOGRAPH = add_white_noise(
    np.dstack([make_scene(0), 0.9 * make_scene(0), 0.8 * make_scene(0)]), 0, 10
)
PLANES = np.moveaxis(PHOTOGRAPH, 2, 0)


def test_puncta_in_one_stain_do_not_leak_into_the_others():
    centres = np.zeros((128, 128), bool)
    centres[8::16, 8::16] = True
    puncta = scipy.ndimage.gaussian_filter(centres.astype(float), 1.5)
    background = np.stack([make_scene(0, centres.shape)] * 3)
    stains = add_white_noise(background, 0, 6)
    stains[1] += 20 * puncta / puncta.max()
    heights = (jaxsure.denoise(stains, axes="CYX") - background)[:, centres].mean(axis=1)
    assert heights[1] > 12
    np.testing.assert_allclose(heights[::2], 0, atol=1.5)


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((9, 9, 3), None, True),
        ((2, 9, 9, 3), "TYXC", True),
        ((3, 9, 9), "SYX", True),
        ((3, 9, 9), "CYX", False),
        ((3, 9, 9, 1), "CYXS", False),
        ((9, 9, 2, 2, 3), "XYZTC", False),
        ((9, 9, 2), "YXS", False),
    ],
)
def test_layout_declares_rgb(shape, axes, expected):
    assert convert_to_stack(np.zeros(shape), axes).is_rgb == expected


@pytest.mark.parametrize("options", [{}, {"sigma": 10}, {"sigma": 10, "trust_sigma": True}])
def test_channels_overrides_the_layout(options):
    def denoise_planes(**overrides):
        return np.moveaxis(jaxsure.denoise(PLANES, axes="CYX", **options, **overrides), 0, 2)

    joint = jaxsure.denoise(PHOTOGRAPH, **options)
    separate = jaxsure.denoise(PHOTOGRAPH, channels="separate", **options)
    assert np.abs(joint - separate).max() > 1
    np.testing.assert_allclose(denoise_planes(), separate, atol=1e-3)
    np.testing.assert_allclose(denoise_planes(channels="rgb"), joint, atol=1e-3)


def test_rgb_overrides_the_estimator():
    unrelated = add_white_noise(
        np.dstack([make_scene(seed) * 10**seed for seed in range(3)]), 0, [5, 50, 500]
    )
    assert not jaxsure.fit_noise(unrelated).colour
    assert jaxsure.fit_noise(unrelated, channels="rgb").colour


def test_list_of_stains_is_fitted_separately():
    assert jaxsure.fit_noise([PHOTOGRAPH] * 40).colour
    assert not jaxsure.fit_noise([PLANES] * 40, axes="CYX").colour


def test_separate_calls_a_function_on_each_channel():
    shapes = set()

    def subtract_one(image):
        shapes.add(image.shape)
        return image - 1

    assessment = jaxsure.assess(PHOTOGRAPH, subtract_one, channels="separate")
    assert shapes == {PHOTOGRAPH.shape[:2]}
    np.testing.assert_allclose(assessment.output, PHOTOGRAPH - 1, atol=1e-3)


def test_separate_trains_a_network_of_one_channel():
    model = jaxsure.train(PHOTOGRAPH, steps=1, recipe=SMALL, channels="separate", progress=False)
    assert model.channels == 1


def test_mode_that_cannot_be_honoured_is_rejected():
    joint_model = make_random_model(jaxsure.DnCNN(2, 4, "silu"), channels=3)
    with pytest.raises(JaxsureError, match="must be one of auto, separate, rgb"):
        jaxsure.denoise(PHOTOGRAPH, channels="joint")
    with pytest.raises(JaxsureError, match="needs 3 channels"):
        jaxsure.denoise(PLANES, channels="rgb")
    with pytest.raises(JaxsureError, match="takes 3 channels jointly"):
        jaxsure.denoise(PHOTOGRAPH, joint_model, channels="separate")
    with pytest.raises(JaxsureError, match="hollow network"):
        jaxsure.train(PHOTOGRAPH, recipe=jaxsure.Recipe(jaxsure.Hollow(8)), channels="rgb")
    with pytest.raises(JaxsureError, match="does not apply to a sensor"):
        jaxsure.train(PHOTOGRAPH, sensor="blur", channels="separate")


def test_command_separates_ome_channels_unless_channels_is_rgb(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("stains.ome.tif", PLANES, photometric="minisblack", metadata={"axes": "CYX"})
    for mode, expected in (("auto", False), ("rgb", True)):
        flags = f"--channels={mode}", "--overwrite"
        assert cli("noise", "stains.ome.tif", "--report=report.json", *flags)[0] == 0
        assert json.loads(Path("report.json").read_text())["noise"]["colour"] == expected
        assert cli("denoise", "stains.ome.tif", "--output=out.ome.tif", *flags)[0] == 0
        output = jaxsure.denoise(PLANES, axes="CYX", channels=mode)
        np.testing.assert_allclose(tifffile.imread("out.ome.tif"), output, atol=1e-3)


def test_default_channels_leaves_the_checkpoint_plan_of_release_0_4_0_unchanged():
    expected = {"sigma": SIGMA, "noise": None, "trust": None, "outliers": "auto"}
    assert NoiseOptions(SIGMA).get_checkpoint_settings() == expected
    assert NoiseOptions(SIGMA, channels="separate").get_checkpoint_settings() != expected
