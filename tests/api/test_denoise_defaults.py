"""`denoise` with the bundled model and no training."""

import numpy as np
import pytest

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure.data.samples import load_photograph
from tests.helpers import add_white_noise, compute_mse, make_scene

CLEAN = make_scene(0, (128, 128))


@pytest.mark.parametrize(
    ("kind", "max_disc_ratio", "max_fur_ratio"),
    [
        ("clipped", 0.2, 0.2),
        # Noise of 1.5 grey levels is below the fur's own texture, so that image is left unchanged.
        ("quantised", 0.4, 1),
        ("white 10", 0.2, 0.5),
        ("shot", 0.3, 0.3),
        ("one photon", 0.1, 0.1),
        ("rician", 0.3, 0.4),
        ("scan", 0.2, 0.4),
        ("rows", 0.3, 0.4),
        ("jpeg", 0.2, 0.3),
        ("hot pixels", 0.01, 0.05),
    ],
)
def test_mse_falls_for_each_kind_of_noise(kind, max_disc_ratio, max_fur_ratio):
    # Any blur improves smooth discs, but would not improve fur.
    fur = load_photograph("chelsea")[60:188, 120:248]
    for clean, max_ratio in ((CLEAN, max_disc_ratio), (fur, max_fur_ratio)):
        image = corrupt_image(kind, clean)
        assert compute_mse(jaxsure.denoise(image), clean) <= max_ratio * compute_mse(image, clean)


@pytest.mark.parametrize(("sigma", "min_reduction"), [(5, 1.5), (25, 6), (75, 20)])
def test_bundled_model_reduces_mse_at_every_level(sigma, min_reduction):
    clean = load_photograph("astronaut")[:128, 160:288]
    output = jaxsure.denoise(
        add_white_noise(clean, 0, sigma), sigma=sigma, seconds=0, progress=False
    )
    assert compute_mse(output, clean) < sigma**2 / min_reduction


def test_bundled_model_has_the_default_informed_architecture(tmp_path):
    jaxsure.save_model(jaxsure.bundled_model(), tmp_path / "model")
    assert jaxsure.load_model(tmp_path / "model").network == jaxsure.InformedUNet()


def test_joint_colour_denoising_beats_separate_channels():
    clean = np.dstack([CLEAN, 0.9 * CLEAN, CLEAN + 20])
    image = add_white_noise(clean, 0)
    separate = jaxsure.denoise(image, axes="YXN")
    assert compute_mse(jaxsure.denoise(image), clean) < 0.9 * compute_mse(separate, clean)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"second": 5}, "denoise has no option 'second'"),
        ({"callback": print}, "callback.* is for training"),
        ({"model": np.negative, "init": "bundled"}, "cannot be combined with model"),
    ],
)
def test_option_that_would_be_ignored_is_rejected(options, message):
    with pytest.raises(jaxsure.JaxsureError, match=message):
        jaxsure.denoise(CLEAN, **options)
