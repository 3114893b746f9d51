import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsure
from jaxsure import Design, JaxsureError, Measurements
from jaxsure.reconstruction.operators.designs import OPERATOR_BUILDERS
from tests.helpers import KEY, draw_normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


def build_matrix(operator):
    units = np.eye(operator.columns, dtype=np.float32).reshape(-1, *operator.shape)
    return np.asarray(jax.jit(jax.vmap(operator))(units), float).T


@pytest.mark.parametrize("shape", [(16, 16), (12, 20)])
@pytest.mark.parametrize("kind", OPERATOR_BUILDERS)
def test_adjoint_is_transpose_and_columns_have_unit_norm(kind, shape):
    operator = Design(kind, shape, rate=0.25, block=4).build()
    matrix, y = build_matrix(operator), draw_normal((operator.rows,))
    adjoint = jax.jit(lambda operator, y: operator.adjoint(y))(operator, y)
    np.testing.assert_allclose(adjoint.ravel(), y @ matrix, atol=1e-4)
    assert np.mean(np.sum(matrix**2, axis=0)) == pytest.approx(1, rel=1e-4)
    gram = matrix @ matrix.T * len(matrix) / operator.columns
    assert operator.orthogonal == np.allclose(gram, np.eye(len(matrix)), atol=1e-4)


@settings(max_examples=8)
@given(
    st.sampled_from(list(OPERATOR_BUILDERS)),
    st.integers(1, 9),
    st.integers(1, 9),
    st.floats(0.05, 1),
)
def test_adjoint_error_is_small_at_any_size(kind, height, width, rate):
    design = Design(kind, (2 * height, 2 * width), rate, block=2)
    operator = design.build()
    assert design.rows == operator.rows
    assert jax.jit(jaxsure.adjoint_error)(KEY, operator) < 1e-5


def test_dense_matches_matrix_product():
    matrix, x, y = (np.asarray(draw_normal(shape)) for shape in ((5, 12), (3, 4), (5,)))
    operator = jaxsure.Dense(x.shape, jnp.asarray(matrix))
    np.testing.assert_allclose(operator(x), matrix @ x.ravel(), atol=1e-5)
    np.testing.assert_allclose(operator.adjoint(y).ravel(), y @ matrix, atol=1e-5)


def test_adjoint_error_detects_wrong_adjoint():
    class Wrong(jaxsure.Dense):
        def adjoint(self, y):
            return super().adjoint(y).T

    assert jaxsure.adjoint_error(KEY, Wrong((4, 4), draw_normal((5, 16)))) > 1e-2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OPERATOR_BUILDERS)
@pytest.mark.parametrize("dtype", ["u1", "f8"])
def test_operator_accepts_any_input_dtype(kind, dtype):
    operator, x = Design(kind, (8, 8), block=4).build(), np.arange(128, 192).reshape(8, 8)
    np.testing.assert_allclose(operator(x.astype(dtype)), operator(x.astype("f4")), atol=1e-3)


def test_hadamard_matches_rows_of_sylvester_matrix():
    operator = Design("hadamard", (16, 16), rate=37 / 256).build()
    explicit = scipy.linalg.hadamard(256)[np.ix_(operator.row_indices, operator.column_indices)]
    assert explicit.shape == (37, 256)
    expected = explicit * np.ravel(operator.signs) / np.sqrt(37)
    np.testing.assert_allclose(build_matrix(operator), expected, atol=1e-6)


def test_fast_jl_is_a_cosine_transform():
    operator, x = Design("fast_jl", (6, 10), rate=0.25).build(), draw_normal((6, 10))
    spectrum = scipy.fft.dctn(np.asarray(operator.signs * x), norm="ortho")
    np.testing.assert_allclose(operator(x), 2 * spectrum.ravel()[operator.row_indices], atol=1e-5)


def test_complex_valued_function_has_real_rows_and_adjoint():
    operator = jaxsure.LinearFunction((8, 8), lambda x: jnp.fft.fft2(x)[:3])
    assert operator.rows == 48
    assert jaxsure.adjoint_error(KEY, operator) < 1e-5


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_from_matrix_supports_both_orders(order, imaginary):
    image = np.asarray(draw_normal((4, 6)))
    matrix = np.asarray(draw_normal((9, 24), 1)) + imaginary * np.asarray(draw_normal((9, 24), 2))
    column = (matrix @ image.ravel(order))[:, None]
    measurements = Measurements.from_matrix(column, matrix, (4, 6), order)
    np.testing.assert_allclose(measurements.operator()(image), measurements.y[0], atol=1e-4)


def test_from_matrix_supports_blocks():
    image, matrix = np.asarray(draw_normal((6, 9))), np.asarray(draw_normal((4, 9), 1))
    y = [matrix @ image[r : r + 3, c : c + 3].ravel("F") for r in (0, 3) for c in (0, 3, 6)]
    measurements = Measurements.from_matrix(y, matrix, (6, 9), "F")
    np.testing.assert_allclose(measurements.operator()(image), measurements.y[0], atol=1e-4)


@pytest.mark.parametrize("per_image", [False, True])
def test_per_image_draws_one_operator_per_image(per_image):
    images = np.stack([draw_normal((8, 8))] * 2)
    measurements = jaxsure.measure(images, "gaussian", per_image=per_image)
    assert np.allclose(measurements.y[0], measurements.y[1]) != per_image
    np.testing.assert_allclose(measurements.operator(1)(images[1]), measurements.y[1], atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Design("gaussian", (4096, 4096)).build(), "GB of memory is free"),
        (lambda: Design("gaussian", (8, 8), rate=1.5), "rate"),
        (lambda: jaxsure.measure(np.ones((8, 8)), "fast_jl", block=4), "block applies only"),
        (lambda: Design("blockwise", (40, 40)), "do not tile"),
        (lambda: Measurements.from_matrix(np.ones((2, 5)), np.ones((4, 9))), "do not fit"),
        (lambda: Measurements.from_matrix(np.ones((2, 4)), np.ones((4, 8))), "not a square"),
        (lambda: Measurements.from_matrix(np.ones((2, 4)), np.ones((4, 9)), (2, 5)), "2,5"),
        (lambda: Measurements.from_matrix([[np.nan] * 4], np.ones((4, 9))), "NaN"),
        (lambda: Measurements.from_matrix([[1j] * 4], np.ones((4, 9))), "complex image"),
        (lambda: Measurements(np.ones(13), Design("fast_jl", (8, 8)), names=("../a",)), "relative"),
    ],
)
def test_invalid_operators_and_measurements_raise(call, message):
    with pytest.raises(JaxsureError, match=message):
        call()
