"""Plug-and-play ADMM through `make_solver` and `solve`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft

import jaxsure
from jaxsure.reconstruction.likelihoods import Clipped, Likelihood, Spectral, WeightedGaussian
from tests.helpers import KEY, compute_mse, draw_normal, make_random_model, make_scene

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHAPE = (8, 8)
CLEAN = make_scene(0, SHAPE)[::-1] / 100 + np.asarray(draw_normal(SHAPE, 5)) / 10
MATRIX = draw_normal((40, 64)) / 8


def shrink(r, sigma):
    """The proximal operator of ‖x‖²/2, for which ADMM converges to ridge regression."""
    return r / (1 + sigma**2)


@pytest.mark.parametrize("name", ["white", "weighted", "spectral", "masked"])
def test_gaussian_prior_converges_to_generalised_ridge_regression(name):
    y, strength = np.asarray(MATRIX @ (5 * CLEAN.ravel())), 0.3
    amplitudes = np.exp(np.asarray(draw_normal((5, 8, 1), 1)) / 3)
    mask = np.float32(np.arange(40) % 3 > 0) if name == "masked" else np.ones(40, np.float32)
    likelihood, precision = Likelihood(), np.diag(mask)
    if name == "weighted":
        likelihood = WeightedGaussian(amplitudes.ravel() ** 2)
        precision = np.diag(amplitudes.ravel() ** -2)
    elif name == "spectral":
        likelihood = Spectral(Likelihood(), amplitudes)
        basis = scipy.fft.dctn(np.eye(40).reshape(40, 5, 8), axes=(1, 2), norm="ortho")
        precision = basis.reshape(40, 40) * amplitudes.ravel() ** -2 @ basis.reshape(40, 40).T
    matrix = np.asarray(MATRIX, float)
    hessian = matrix.T @ precision @ matrix + strength * np.eye(64)
    expected = np.linalg.solve(hessian, matrix.T @ precision @ y)

    solver = jaxsure.make_solver(jaxsure.Dense(SHAPE, MATRIX), "admm")
    solver = solver.replace(strength=strength, likelihood=likelihood, mask=mask)
    actual = jax.jit(lambda y: jaxsure.solve(KEY, solver, y, shrink, iterations=400).image)(y)
    np.testing.assert_allclose(actual.ravel(), expected, atol=0.01)


def test_clipped_measurements_are_only_bounds():
    likelihood = Clipped(Likelihood(), 0.0, 1.0)
    y = jnp.array([1.0, 1.0, 0.0, 0.0, 0.5])
    _, weights = likelihood.linearize(y, jnp.array([2.0, 0.5, -1.0, 0.5, 2.0]))
    np.testing.assert_array_equal(weights, [0, 1, 0, 1, 1])


def test_gradients_match_finite_differences():
    model = make_random_model(jaxsure.DnCNN(2, 4, "silu"))
    model = model.replace(variables=jax.tree.map(lambda w: w / 3, model.variables))

    @jax.jit
    def compute_loss(y, matrix, variables):
        solver = jaxsure.make_solver(jaxsure.Dense(SHAPE, matrix), "admm", sigma=0.1)
        solver = solver.replace(tolerance=1e-6)
        denoiser = model.replace(variables=variables)
        # The model treats its input's mean as a constant, which this makes true.
        centred = lambda r, sigma: denoiser(r - r.mean(), sigma) + r.mean()  # noqa: E731
        return jnp.mean((jaxsure.solve(KEY, solver, y, centred, iterations=3).image - CLEAN) ** 2)

    arguments = [MATRIX @ CLEAN.ravel(), MATRIX, model.variables]
    gradients = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(*arguments)
    for index, gradient in enumerate(gradients):
        norm = np.sqrt(sum(np.sum(leaf**2) for leaf in jax.tree.leaves(gradient)))
        losses = []
        for step in (-2e-3, 2e-3):
            moved = list(arguments)
            moved[index] = jax.tree.map(
                lambda x, g, scale=step / norm: x + scale * g, arguments[index], gradient
            )
            losses.append(compute_loss(*moved))
        assert (losses[1] - losses[0]) / 4e-3 == pytest.approx(norm, rel=0.02)


def test_set_up_is_traced_once_and_maps_over_operators():
    traces = []

    @jax.jit
    @jax.vmap
    def reconstruct(matrix):
        traces.append(None)
        operator = jaxsure.Dense(SHAPE, matrix)
        solver = jaxsure.make_solver(operator, "admm", sigma=0.0)
        return jaxsure.solve(KEY, solver, operator(CLEAN), shrink, iterations=4).image

    for seed in range(2):
        images = reconstruct(draw_normal((2, 96, 64), seed))
        assert compute_mse(images, CLEAN) < 1e-3 * CLEAN.var()
    assert len(traces) == 1


def test_exact_preconditioner_needs_one_conjugate_gradient_step():
    class Scaling(jaxsure.Operator):
        gains: jax.Array

        def __call__(self, x):
            return (self.gains * x).ravel()

    class PreconditionedScaling(Scaling):
        def build_preconditioner(self, weights):
            return lambda b, penalty: b / (weights.reshape(SHAPE) * self.gains**2 + penalty)

    def compute_first_input(operator_class, max_cg_steps):
        operator = operator_class(SHAPE, jnp.exp(draw_normal(SHAPE)))
        solver = jaxsure.make_solver(operator, "admm", 0.1).replace(max_cg_steps=max_cg_steps)
        return jax.jit(lambda y: solver.init(y).r)(operator(CLEAN))

    expected = compute_first_input(Scaling, 100)
    assert compute_mse(compute_first_input(PreconditionedScaling, 1), expected) < 1e-6
    assert compute_mse(compute_first_input(Scaling, 1), expected) > 1e-4


def test_zero_measurements_give_a_zero_image():
    solver = jaxsure.make_solver(jaxsure.Dense(SHAPE, MATRIX), "admm")
    image = jax.jit(lambda y: jaxsure.solve(KEY, solver, y, shrink).image)(jnp.zeros(40))
    np.testing.assert_allclose(image, 0, atol=1e-6)
