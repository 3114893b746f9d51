"""The training step and the solver lower for CUDA and TPU, at the required precision."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure.inference.capabilities import select_estimator
from jaxsure.training.objective import Objective
from jaxsure.training.optimizers import make_optimizer
from jaxsure.training.patches import Batch
from jaxsure.training.step import StepInputs, TrainState, take_steps
from tests.helpers import (
    KEY,
    make_random_model,
    make_scene,
)


def export_convolutions(fn, platform, *arguments):
    text = jax.export.export(jax.jit(fn), platforms=[platform])(*arguments).mlir_module()
    assert "callback" not in text
    return re.findall(r"stablehlo\.convolution.*", text)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "network",
    [jaxsure.UNet(8), jaxsure.DnCNN(2, 4), jaxsure.Hollow(8, hole=(0, 1))],
    ids=["jvp", "finite", "closed"],
)
def test_training_step_lowers_for_accelerators(platform, network):
    estimator, optimizer = select_estimator(network), make_optimizer("muon", None)
    variables, y = make_random_model(network).variables, np.zeros((2, 2, 8, 8, 1), "f4")
    state = TrainState(variables, jax.eval_shape(optimizer.init, variables["params"]))
    step = functools.partial(
        take_steps, Objective(network, jaxsure.SURE(), estimator, "bfloat16"), optimizer
    )
    steps = StepInputs(Batch(y, y), np.arange(2), np.ones(2, "f4"))
    convolutions = export_convolutions(
        lambda *inputs: step(*inputs, None, 0)[1], platform, state, steps
    )
    assert convolutions
    if isinstance(estimator, jaxsure.MonteCarlo):
        assert all("HIGHEST" in line and "bf16" not in line for line in convolutions)
    elif isinstance(estimator, jaxsure.Hutchinson):
        assert all("bf16" in line for line in convolutions)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_solver_lowers_for_accelerators(platform):
    measured = jaxsure.measure(make_scene(0, (16, 16)), "gaussian")
    solver, model = jaxsure.make_solver(measured.operator()), make_random_model(jaxsure.DnCNN(2, 4))

    def solve(y):
        return jaxsure.solve(KEY, solver, y, model, estimator=jaxsure.MonteCarlo()).image

    convolutions = export_convolutions(solve, platform, measured.y[0])
    assert convolutions
    assert all("HIGHEST" in line for line in convolutions)


def test_linear_filter_uses_the_highest_precision():
    program = (
        jax.jit(lambda y: jaxsure.LinearFilter.gaussian(1.0)(y)).lower(jnp.ones((8, 8))).as_text()
    )
    assert "HIGHEST" in program
    assert "precision DEFAULT" not in program
