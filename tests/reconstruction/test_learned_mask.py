"""The example that learns an MRI mask through the solver."""

import jax
import numpy as np
import pytest

from examples import learned_mask
from tests.helpers import KEY

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_gradient_in_the_mask_matches_finite_differences():
    slices = learned_mask.load_slices(None)[:1]
    weights = np.random.default_rng(0).uniform(0.2, 0.8, learned_mask.SIZE).astype(np.float32)
    compute = jax.jit(jax.value_and_grad(lambda w: learned_mask.compute_loss(w, slices, 0.05, KEY)))
    gradient = compute(weights)[1]
    step = 0.01 * gradient / np.linalg.norm(gradient)
    difference = compute(weights + step)[0] - compute(weights - step)[0]
    assert difference / 0.02 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


def test_learned_mask_beats_random_masks_on_other_slices():
    psnr = learned_mask.main(step_count=20)
    assert psnr["learned"] > psnr["uniformly random"] + 1
    assert psnr["learned"] > psnr["variable-density random"]
