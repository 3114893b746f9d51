import numpy as np
import pytest
import skimage.restoration

import jaxsure
from jaxsure import Gaussian, JaxsureError
from jaxsure.data.samples import load_photograph
from tests.helpers import KEY, SIGMA, add_white_noise, compute_mse, make_scene

CLEAN = make_scene(100, (96, 96))
NOISY = add_white_noise(CLEAN, 100)


def denoise_total_variation(y):
    return skimage.restoration.denoise_tv_chambolle(y, weight=20)


@pytest.mark.parametrize("probes", [1, 5])
def test_sure_and_assess_score_numpy_black_box(probes):
    clean = load_photograph("camera")
    y, estimator = add_white_noise(clean, 0), jaxsure.MonteCarlo(probes)
    risk = jaxsure.sure(KEY, denoise_total_variation, y, Gaussian(SIGMA), estimator=estimator)
    assessment = jaxsure.assess(y, denoise_total_variation, SIGMA, estimator=estimator)
    true = compute_mse(denoise_total_variation(y), clean)
    assert compute_mse(assessment.output, clean) == pytest.approx(true, rel=1e-3)
    assert [float(risk.value), assessment.mse] == pytest.approx([true, true], rel=0.1)
    assert assessment.interval[0] < true < assessment.interval[1]
    assert np.isfinite(risk.stderr) == (probes > 1)


def test_black_box_receives_estimated_sigma():
    levels = []
    assessment = jaxsure.assess(NOISY, lambda y, sigma: levels.append(sigma) or np.array(y))
    assert levels[-1] == pytest.approx(SIGMA, rel=0.05)
    assert assessment.mse == pytest.approx(levels[-1] ** 2, rel=1e-3)


@pytest.mark.parametrize("estimator", [jaxsure.Hutchinson(), jaxsure.Probing(), jaxsure.Exact(1)])
def test_jvp_estimator_rejects_black_box(estimator):
    with pytest.raises(JaxsureError, match=r"^\w+ needs derivatives.* use MonteCarlo.*\Z"):
        jaxsure.assess(NOISY, denoise_total_variation, estimator=estimator)
