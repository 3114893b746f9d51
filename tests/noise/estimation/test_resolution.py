"""A noise level that the caller gives, compared with the estimate."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure import JaxsureError, JaxsureWarning
from jaxsure.noise.estimation import resolution
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.estimation.resolution import resolve_noise
from jaxsure.noise.models.description import ChannelFit, NoiseFit
from tests.helpers import SIGMA, SMALL, SMALL_FLAGS, add_white_noise, make_scene

pytestmark = pytest.mark.filterwarnings("error::jaxsure.JaxsureWarning")
NOISY = add_white_noise(make_scene(0, (128, 128)), 0)


@pytest.mark.parametrize(
    "options", [{"sigma": 15.0}, {"sigma": 5.0}, {"noise": jaxsure.Gaussian(15.0)}]
)
def test_level_below_the_estimate_is_used_with_a_warning(options):
    with pytest.warns(JaxsureWarning, match=r"below the estimated noise level, 2\d") as caught:
        assessment = jaxsure.assess(NOISY, **options)
    assert caught[0].filename == __file__
    assert assessment.level_note == str(caught[0].message)
    assert assessment.sigmas == (options.get("sigma", 15),)
    assert np.isnan(assessment.interval).all()


def test_true_or_trusted_level_gives_no_note():
    assert not jaxsure.assess(NOISY, sigma=SIGMA).level_note
    assert not jaxsure.assess(NOISY, sigma=5, trust_sigma=True).level_note


def test_training_warns_of_a_level_below_the_estimate():
    with pytest.warns(JaxsureWarning, match="below the estimated noise level"):
        model = jaxsure.train(NOISY, 10.0, steps=1, recipe=SMALL, progress=False)
    assert model.sigma == 10


def test_commands_report_a_sigma_in_the_wrong_units(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("image.npy", image := np.clip(NOISY, 0, 255).astype(np.uint8))
    flags = "image.npy", "--sigma=0.1", "--report=report.json", "--overwrite"
    for command in (
        ("denoise", "--output=out.npy"),
        ("train", "--output=model.safetensors", "--steps=1", *SMALL_FLAGS),
    ):
        status, lines = cli(*command, *flags)
        report = json.loads(Path("report.json").read_text())
        note = report.get("files", [report])[0]["level_note"]
        assert status == 0
        assert "Check its units" in note
        assert f"from {image.min()} to {image.max()}" in note
        assert note.removesuffix(".") in " ".join(lines)
        assert "no noise was found" not in " ".join(lines)


def test_high_sigma_is_rejected_for_a_clean_image_at_any_standard_error(monkeypatch):
    bound = NoiseFit((dataclasses.replace(ChannelFit.from_bound(1.0), variance_error=5.0),))
    monkeypatch.setattr(resolution, "fit_frames", lambda *_, **__: bound)
    with pytest.raises(JaxsureError, match="measures 1 at most"):
        jaxsure.denoise(make_scene(0), sigma=SIGMA)


def test_given_sigma_sets_the_level_but_not_the_shape():
    frames = [corrupt_image("shot", make_scene(0, (256, 256)))[..., None]]
    fitted, given = resolve_noise(NoiseOptions(), frames), resolve_noise(NoiseOptions(26.0), frames)
    assert given.sigma == 26
    assert given.channels[0].gain == pytest.approx(
        fitted.channels[0].gain * (26 / fitted.sigma) ** 2
    )
    assert not resolve_noise(NoiseOptions(26.0, "gaussian"), frames).departure


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "pink"}, "must be one of"),
        ({"noise": jaxsure.Gaussian(25.0), "sigma": 25}, "not both"),
        ({"noise": jaxsure.PoissonGaussian(-1.0)}, "gain"),
        ({"noise": jaxsure.PoissonGaussian(100.0)}, "measures 2"),
        ({"noise": jaxsure.Gaussian([25.0, 25.0])}, "do not fit 1 channels"),
        ({"noise": jaxsure.VarianceMap(np.full((9, 9), 625))}, "does not fit"),
    ],
)
def test_invalid_noise_model_raises(options, message):
    with pytest.raises(JaxsureError, match=message):
        jaxsure.denoise(
            add_white_noise(make_scene(0, (256, 256)), 0), jaxsure.bundled_model(), **options
        )


def test_shared_fit_is_used_only_where_the_estimate_agrees():
    frames = [NOISY[..., None]]
    similar, different = (
        NoiseFit((ChannelFit.from_model(jaxsure.Gaussian(sigma)),)) for sigma in (24.0, 10.0)
    )
    (channel,) = resolve_noise(NoiseOptions(), frames, similar).channels
    assert channel.sigma == 24
    assert channel.variance_excess == pytest.approx((SIGMA / 24) ** 2 - 1, abs=0.05)
    assert resolve_noise(NoiseOptions(), frames, different).sigma == pytest.approx(SIGMA, rel=0.03)
