import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsure import DnCNN, Hollow, Hourglass, InformedUNet, UNet
from jaxsure.inference.model import Model, infer_variable_shapes
from tests.helpers import compute_dense_jacobian, draw_normal, make_random_model

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize(
    "network",
    [
        DnCNN(3, 4, "silu"),
        UNet(4, levels=1),
        UNet(4),
        UNet(4, 2, 2),
        UNet(4, 1, 3),
        InformedUNet(4, 1),
    ],
)
def test_declared_radius_equals_receptive_radius(network):
    y = draw_normal((2 * network.radius + 16, 1))
    model = make_random_model(network)
    rows, columns = np.nonzero(compute_dense_jacobian(lambda y: model(y, 1.0), y))
    assert np.abs(rows - columns).max() == network.radius


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 64, 3), (67, 43, 9)])
@pytest.mark.parametrize(
    "network", [DnCNN(2, 2), UNet(4), Hollow(4), Hourglass(4)], ids=lambda n: type(n).__name__
)
def test_output_shape_equals_input_shape(network, shape):
    variables = infer_variable_shapes(network, shape[2])
    model = Model.of(network, variables, shape[2])
    assert jax.eval_shape(Model.__call__, model, draw_normal(shape)).shape == shape


def test_unet_is_equivariant_to_constant_offset():
    model, y = make_random_model(UNet(4)), draw_normal((13, 10, 1))
    apply = jax.jit(model.network.apply)
    np.testing.assert_allclose(
        apply(model.variables, y + 9) - 9, apply(model.variables, y), atol=1e-3
    )


@pytest.mark.parametrize(
    "network",
    [DnCNN(3, 4), UNet(4), UNet(4, 1, 3), InformedUNet(4, 1), Hollow(4, hole=(1, 1))],
    ids=lambda n: type(n).__name__,
)
def test_padding_outside_extent_does_not_change_output(network):
    model, padded = make_random_model(network), draw_normal((32, 40, 1))
    apply = jax.jit(model.network.apply)
    cropped = apply(model.variables, padded, extent=jnp.array([13, 22]))[:13, :22]
    np.testing.assert_allclose(cropped, apply(model.variables, padded[:13, :22]), atol=2e-3)
