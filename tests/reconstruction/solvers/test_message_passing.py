import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import jaxsure
from jaxsure import Design, Gaussian, JaxsureError
from tests.helpers import (
    KEY,
    compute_mse,
    compute_z_scores,
    draw_normal,
    make_random_model,
    make_scene,
    map_over_keys,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")

WAVELET = jaxsure.WaveletThreshold(1.3, levels=3)
EXACT = jaxsure.Exact(3)
SHAPE = (64, 64)
CLEAN = np.stack([make_scene(seed, SHAPE) for seed in range(4)])


def build_dense(change):
    return jaxsure.Dense(SHAPE, change(Design("gaussian", SHAPE, 0.3).build().matrix))


OPERATORS = {
    "gaussian": ("damp", lambda: Design("gaussian", SHAPE, 0.3).build()),
    "complex": ("damp", lambda: Design("complex_gaussian", SHAPE, 0.15).build()),
    "gain": ("damp", lambda: build_dense(lambda a: 1e3 * a)),
    "fast_jl": ("dvamp", lambda: Design("fast_jl", SHAPE, 0.3).build()),
    "hadamard": ("dvamp", lambda: Design("hadamard", SHAPE, 0.3).build()),
    "diffraction": ("dvamp", lambda: Design("coded_diffraction", SHAPE, 0.15).build()),
    "blockwise": ("dvamp", lambda: Design("blockwise", SHAPE, 0.3).build()),
    "masks": ("dvamp", lambda: build_dense(lambda a: (a > 0).astype(float))),
    "ill": ("dvamp", lambda: build_dense(lambda a: np.geomspace(1, 1e-3, len(a))[:, None] * a)),
}


@pytest.mark.parametrize(
    "name",
    [
        name
        if name in ("gaussian", "fast_jl", "masks")
        else pytest.param(name, marks=pytest.mark.slow)
        for name in OPERATORS
    ],
)
def test_default_solver_estimates_variance_of_r_without_sigma(name):
    solver, build_operator = OPERATORS[name]
    measured = dataclasses.replace(jaxsure.measure(CLEAN, build_operator(), sigma=1.0), sigma=None)
    result = jaxsure.reconstruct(measured, WAVELET, truth=CLEAN, iterations=8)
    assert result.solver == solver
    ratios = np.mean((result.info.sigma / result.info.true_sigma) ** 2, axis=0)
    np.testing.assert_allclose(ratios, 1, atol=0.1)
    assert compute_mse(result.images, CLEAN) == pytest.approx(
        result.info.true_mse[:, -1].mean(), rel=1e-3
    )
    assert compute_mse(result.images, CLEAN) < CLEAN.var((1, 2)).mean() / 2


def test_orthogonal_rows_are_calibrated_only_by_dvamp_with_sigma():
    operator = Design("fast_jl", SHAPE, 0.5).build()
    y = jaxsure.measure(CLEAN[0], operator, sigma=40.0).y[0]

    def compute_variance_ratio(name, sigma):
        state = jax.jit(lambda solver: solver.init(y))(jaxsure.make_solver(operator, name, sigma))
        return float(state.variance[0]) / compute_mse(state.r, CLEAN[0])

    assert compute_variance_ratio("dvamp", 40.0) == pytest.approx(1, abs=0.05)
    assert compute_variance_ratio("dvamp", None) < 0.8
    assert compute_variance_ratio("damp", None) > 1.15


@pytest.mark.parametrize("name", ["damp", "dit"])
def test_scan_matches_numpy_reference_iteration(name):
    operator, blur = Design("gaussian", (8, 8), 0.5).build(), jaxsure.LinearFilter.gaussian(1.0)
    solver = jaxsure.make_solver(operator, name).replace(gain=1.0)
    matrix, y = np.asarray(operator.matrix, float), np.asarray(draw_normal((32,)))
    flat = matrix.sum(axis=1)
    x = np.full(64, flat @ y / (flat @ flat))
    z = y - matrix @ x
    for _ in range(3):
        r = (x + matrix.T @ z).reshape(8, 8)
        x = np.ravel(blur(r))
        z = y - matrix @ x + (z * blur.divergence(r) / 32 if name == "damp" else 0)
    solve = jax.jit(lambda y: jaxsure.solve(KEY, solver, y, blur, iterations=3, estimator=EXACT))
    np.testing.assert_allclose(solve(y).image.ravel(), x, atol=1e-4)


@pytest.mark.parametrize("kind", ["gaussian", "fast_jl"])
@pytest.mark.slow
def test_state_evolution_predicts_the_error(kind):
    operator = Design(kind, SHAPE, 0.3).build()
    solver = jaxsure.make_solver(operator, sigma=3.0)

    def predict_and_solve(clean, key):
        y = operator(clean) + 3 * jax.random.normal(key, (operator.rows,))
        theory = jaxsure.state_evolution(key, solver, clean, WAVELET, Gaussian(3.0), iterations=6)
        return theory.mse, jaxsure.solve(key, solver, y, WAVELET, iterations=6, truth=clean).info

    theory, info = jax.jit(jax.vmap(predict_and_solve))(CLEAN, jax.random.split(KEY, len(CLEAN)))
    np.testing.assert_allclose(theory.mean(0), info.true_mse.mean(0), rtol=0.15)
    np.testing.assert_allclose(info.predicted_mse.mean(), info.true_mse.mean(), rtol=0.15)


def test_non_differentiable_denoiser_works_with_monte_carlo():
    def denoise_on_host(r, sigma):
        def blur(r):
            return scipy.ndimage.gaussian_filter(np.asarray(r), 1.5)

        return jax.pure_callback(blur, r, r, vmap_method="sequential")

    measured = jaxsure.measure(CLEAN[0], rate=0.3)
    result = jaxsure.reconstruct(measured, denoise_on_host, estimator=jaxsure.MonteCarlo())
    assert compute_mse(result.images[0], CLEAN[0]) < CLEAN[0].var() / 2


@pytest.mark.parametrize("kind", ["gaussian", "fast_jl", "blockwise"])
def test_gsure_is_unbiased_for_projected_error(kind):
    operator, clean = Design(kind, (8, 8), 0.4, block=4).build(), draw_normal((8, 8))
    matrix = np.asarray(jax.jacfwd(operator)(clean)).reshape(operator.rows, -1)
    projection, gram = np.linalg.pinv(matrix) @ matrix, jaxsure.gram_of(operator)

    def estimate_image(y):
        return jnp.tanh(0.5 * operator.adjoint(y))

    def compute_bias(key):
        noise_key, key = jax.random.split(key)
        y = operator(clean) + 0.8 * jax.random.normal(noise_key, (operator.rows,))
        true = jnp.mean((projection @ (estimate_image(y) - clean).ravel()) ** 2)
        return jaxsure.gsure(key, estimate_image, y, operator, gram, Gaussian(0.8)) - true

    assert abs(compute_z_scores(map_over_keys(compute_bias, 4000))) < 4


def test_averaging_iterations_lowers_error_as_predicted():
    result = jaxsure.reconstruct(jaxsure.measure(CLEAN, rate=0.3), WAVELET, truth=CLEAN)
    true, info = compute_mse(result.images, CLEAN), result.info
    assert true < 0.9 * info.true_mse[:, -3:].mean(axis=0).min()
    assert result.predicted_mse.mean() == pytest.approx(true, rel=0.15)
    predicted_gain = info.predicted_mse[:, -3:].mean() - result.predicted_mse.mean()
    assert predicted_gain == pytest.approx(info.true_mse[:, -3:].mean() - true, rel=1e-2)


def test_blockwise_solver_converges_with_one_textured_block():
    clean = np.full((96, 96), 100, np.float32)
    clean[32:64, 32:64] = make_scene(0, (32, 32))
    measured = jaxsure.measure(clean, "blockwise", rate=0.15, sigma=0.5)
    result = jaxsure.reconstruct(measured, WAVELET, iterations=20, truth=clean)
    assert compute_mse(result.images[0], clean) < result.info.true_mse[0, 0]


def test_divergence_raises():
    measured = jaxsure.measure(CLEAN[0], build_dense(lambda a: (a > 0).astype(float)))
    with pytest.raises(JaxsureError, match="diverged"):
        jaxsure.reconstruct(measured, WAVELET, solver="damp")


@pytest.mark.parametrize("level", [0.0, 100.0])
def test_constant_image_is_recovered(level):
    result = jaxsure.reconstruct(jaxsure.measure(np.full((16, 16), level)), WAVELET)
    np.testing.assert_allclose(result.images, level, atol=0.01)


def test_each_iteration_uses_its_own_layer():
    first, last = (make_random_model(jaxsure.DnCNN(2, 4, "silu"), seed=seed) for seed in range(2))
    variables = jax.tree.map(lambda *leaves: np.stack(leaves), first.variables, last.variables)
    layered = dataclasses.replace(first, variables=variables, layers=2)
    measurements = jaxsure.measure(CLEAN[0, :16, :16], rate=0.5)
    actual, expected = (
        jaxsure.reconstruct(measurements, model, iterations=1).images for model in (layered, first)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
