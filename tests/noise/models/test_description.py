"""The status, text and JSON of a noise estimate, and the Rician correction."""

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.signal
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure import NoiseFit, fit_noise
from jaxsure.data.samples import load_photograph
from jaxsure.noise.models import rice
from jaxsure.noise.models.description import ChannelFit, NoiseStatus
from jaxsure.noise.models.validity import explain_invalid_sure
from tests.helpers import (
    add_white_noise,
    make_scene,
)

CLEAN = make_scene(0, (256, 256))


@pytest.mark.parametrize("kind", ["white", "shot", "blurred", "none"])
def test_fit_round_trips_through_json(kind):
    fit = fit_noise(corrupt_image(kind, CLEAN))
    restored = NoiseFit.from_json(fit.to_json())
    assert (restored, restored.describe()) == (fit, fit.describe())


def test_gain_is_printed_with_its_interval_and_significant_digits():
    channel = ChannelFit(jaxsure.PoissonGaussian(13.9412, -271.35), 40.0, gain_error=0.2)
    assert "variance 14*y-270 (95% interval of the gain: 9.1 to 21)" in channel.describe()


@given(st.floats(0, 30), st.floats(0.01, 100))
def test_rician_mean_is_inverted(signal, sigma):
    actual = rice.remove_rician_bias(np.array(scipy.stats.rice.mean(signal) * sigma), sigma)
    assert actual == pytest.approx(signal * sigma, abs=0.02 * sigma)


@pytest.mark.parametrize(
    ("image", "status"),
    [
        (add_white_noise(CLEAN, 0), NoiseStatus.ESTIMATED),
        (load_photograph("chelsea"), NoiseStatus.UPPER_BOUND),
        (np.ones((64, 64)), NoiseStatus.NO_NOISE),
    ],
)
def test_status_separates_a_level_from_an_upper_bound(image, status):
    fit = fit_noise(image)
    for (channel,) in (fit.channels, NoiseFit.from_json(fit.to_json()).channels):
        assert channel.status is status
        assert (channel.sigma > 0) == (status is NoiseStatus.ESTIMATED)
        assert (channel.sigma_bound > 0) == (status is NoiseStatus.UPPER_BOUND)
        assert channel.to_json()["sigma"] == channel.sigma + channel.sigma_bound


def test_unconfirmed_fit_is_stored_with_a_null_error_and_invalidates_sure():
    given = ChannelFit.from_model(jaxsure.Gaussian(5.0))
    assert given.status is NoiseStatus.GIVEN
    assert not explain_invalid_sure(NoiseFit((given,)))
    fields = given.mark_unconfirmed().to_json()
    assert fields["variance_error"] is None
    assert "do not confirm" in explain_invalid_sure(NoiseFit((ChannelFit.from_json(fields),)))
