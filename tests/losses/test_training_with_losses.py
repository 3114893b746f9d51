import jax
import numpy as np
import pytest

import jaxsure
from examples.own_noise import Speckle
from jaxsure import JaxsureError
from tests.helpers import KEY, SIGMA, SMALL, add_white_noise, compute_mse, make_scene

CLEAN = make_scene(100, (96, 96))
NOISY = add_white_noise(CLEAN, 100)


@pytest.mark.parametrize(("loss", "sigma"), [("r2r", SIGMA), ("unsure", None)])
@pytest.mark.slow
def test_r2r_and_unsure_train_nearly_as_well_as_sure(model, training_images, loss, sigma):
    other = jaxsure.train(
        training_images, sigma, steps=400, recipe=SMALL, loss=loss, progress=False
    )
    errors = [compute_mse(jaxsure.denoise(NOISY, each), CLEAN) for each in (other, model)]
    assert errors[0] < 1.4 * errors[1]


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda x: x, r"\(value, state\)"), (lambda x: (x[0], None), "must have shape")],
)
def test_loss_that_breaks_contract_is_named_in_error(result, message):
    class Broken(jaxsure.Loss):
        def __call__(self, key, fn, example, state):
            return result(fn(example.noisy))

    with pytest.raises(JaxsureError, match=message):
        jaxsure.train(NOISY, steps=1, recipe=SMALL, loss=Broken(), progress=False)


def test_custom_noise_model_trains_and_predicts_error(model):
    clean, noise = make_scene(1, (128, 128)), Speckle(20.0)
    y, unseen = (np.asarray(noise.sample(key, clean)) for key in jax.random.split(KEY))
    trained = jaxsure.train(y, noise=noise, steps=150, progress=False)
    assessment = jaxsure.assess(unseen, trained, noise=noise)
    assert (
        assessment.interval[0]
        < compute_mse(assessment.output, clean)
        < assessment.interval[1]
        < compute_mse(y, clean) / 3
    )
    assert compute_mse(jaxsure.denoise(y, model, noise=noise), clean) < compute_mse(y, clean) / 5
