"""Each contract's test passes on all its implementations, and fails on a broken one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure import testing
from jaxsure.divergence import ESTIMATORS
from jaxsure.losses import LOSSES
from jaxsure.networks import NETWORKS
from jaxsure.reconstruction.operators.designs import OPERATOR_BUILDERS
from jaxsure.reconstruction.solvers.linear import DAMP, DIT, DVAMP
from tests.helpers import draw_normal, make_random_model

pytestmark = pytest.mark.usefixtures("quick_compilation")

CORRELATION = np.outer([0.2, 1, 0.2], [0.4, 1, 0.4])
SMALL_NETWORKS = {
    "unet": jaxsure.UNet(4),
    "informed": jaxsure.InformedUNet(4, 1),
    "hollow": jaxsure.Hollow(4, 1, hole=(0, 1)),
    "dncnn": jaxsure.DnCNN(3, 4, batch_norm=True),
    "hourglass": jaxsure.Hourglass(4, 2),
    "mixture": jaxsure.Mixture(jaxsure.DnCNN(2, 2), jaxsure.Hollow(4, 1)),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimator_passes_contract(name):
    fn = make_random_model(jaxsure.Hollow(4, 1)) if name == "closed_form" else None
    testing.check_estimator(ESTIMATORS[name](), fn)


@pytest.mark.parametrize(
    "noise",
    [
        jaxsure.Gaussian(7.0),
        jaxsure.VarianceMap(np.linspace(4, 90, 16)),
        jaxsure.PoissonGaussian(2.0, -60.0),
        jaxsure.VarianceCurve([0.0, 120.0, 255.0], [4.0, 60.0, 30.0]),
        jaxsure.Correlated(jaxsure.PoissonGaussian(1.0), CORRELATION),
    ],
    ids=lambda noise: type(noise).__name__,
)
def test_noise_model_passes_contract(noise):
    testing.check_noise(noise)


@pytest.mark.parametrize("name", [*NETWORKS, "mixture"])
def test_network_passes_contract(name):
    testing.check_network(SMALL_NETWORKS[name])


@pytest.mark.parametrize("name", LOSSES)
def test_loss_passes_contract(name):
    testing.check_loss(name, unbiased=name in ("sure", "r2r", "gsure", "mse"))


class Coils(jaxsure.Operator):
    maps: jax.Array
    dtype = "complex64"

    def __call__(self, x):
        y = jnp.fft.fftn(self.maps * x).ravel()
        return jnp.concatenate([y.real, y.imag])


OPERATORS = {
    kind: lambda k=kind: jaxsure.Design(k, (8, 8), block=4).build() for kind in OPERATOR_BUILDERS
} | {
    "function": lambda: jaxsure.LinearFunction((3, 4), jnp.fft.rfft2),
    "complex volume": lambda: Coils(
        (2, 3, 4), draw_normal((2, 3, 4)) + 1j * draw_normal((2, 3, 4), 1)
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator_passes_contract(name):
    testing.check_operator(OPERATORS[name]())


@pytest.mark.parametrize("kind", [DAMP, DVAMP, DIT])
def test_solver_passes_contract(kind):
    testing.check_solver(kind, calibrated=kind is not DIT)


class DoubledEstimator(jaxsure.Hutchinson):
    def estimate(self, key, jacobian):
        return jaxsure.Divergence.of(jacobian.output, 2 * super().estimate(key, jacobian).diagonal)


class UnderstatedVariance(jaxsure.PoissonGaussian):
    def sample(self, key, x):
        return x + 1.1 * (super().sample(key, x) - x)


class UnderstatedRadius(nn.Module):
    radius = 1

    @nn.compact
    def __call__(self, y):
        return nn.Conv(1, (5, 5))(y)


class Untransposed(jaxsure.Dense):
    def adjoint(self, y):
        return (self.matrix @ y).reshape(self.shape)


class NoOnsager(DAMP):
    def step(self, y, state, x, alpha):
        return super().step(y, state, x, 0.2 * alpha)


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda: testing.check_estimator(DoubledEstimator()), "biased"),
        (lambda: testing.check_noise(UnderstatedVariance(1.0)), "variance is not"),
        (lambda: testing.check_network(UnderstatedRadius()), "past its radius"),
        (lambda: testing.check_loss("dip", unbiased=True), "gradient is not"),
        (lambda: testing.check_operator(Untransposed((2, 2), draw_normal((4, 4)))), "adjoint"),
        (lambda: testing.check_solver(NoOnsager), "variance is not|does not fall"),
    ],
    ids=["estimator", "noise", "network", "loss", "operator", "solver"],
)
def test_broken_implementation_fails_contract(check, message):
    with pytest.raises(AssertionError, match=message):
        check()
