"""The contract for the linear step of a solver."""

from typing import ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Inexact

from jaxsure.reconstruction.operators import Operator, RealParts, apply_batched


class State(NamedTuple):
    """What a solver carries from one iteration to the next.

    Attributes:
      r: The denoiser's next input.
      variance: The variance of the noise in r, for each block. Most operators have one block.
      z: The residual, or any other array that the solver needs.
    """

    r: Inexact[Array, "*shape"]
    variance: Float[Array, " blocks"]
    z: Array


class Solver(struct.PyTreeNode):
    """The contract for the linear step of a solver, which alternates with a denoiser.

    A subclass implements `init` and `step`. Each returns a `State`: the denoiser's next input r,
    and the variance of the noise in it. `jaxsure.testing.check_solver` tests one.

    Attributes:
      operator: A.
      flat: A·1, or zeros if constant images are in the null space of A.
      default_iterations: The number of iterations if the caller gives none.
      uses_divergence: Whether `step` needs `alpha`. If not, there is no SURE either.
      supports_complex: Whether r may be complex. Otherwise a complex x is presented as real
        channels.
      orientation_count: The number of orientations of r that the iterations cycle through.
    """

    operator: Operator
    flat: Float[Array, "blocks block_rows"]

    default_iterations: ClassVar[int] = 10
    uses_divergence: ClassVar[bool] = True
    supports_complex: ClassVar[bool] = False
    orientation_count: ClassVar[int] = 1

    @classmethod
    def prepare(cls, operator: Operator, sigma: float | None = None) -> Solver:
        """Returns the solver, after its one-time set-up. `sigma` is the noise level or None."""
        return cls(operator, compute_flat_response(operator))

    @staticmethod
    def count_averaged(iterations: int) -> int:
        """Returns how many final iterations are averaged by default."""
        return 1

    def bind(self, y: Array, iterations: ArrayLike) -> Self:
        """Returns the solver after any set-up that depends on `y` or on the run's length."""
        return self

    def decode(self, x: Array) -> Array:
        """Returns the image that the denoiser's output `x` represents."""
        return self.operator.join_parts(x) if isinstance(self.operator, RealParts) else x

    def encode(self, image: Array) -> Array:
        """The inverse of `decode`."""
        return self.operator.split_parts(image) if isinstance(self.operator, RealParts) else image

    def init(self, y: Array) -> State:
        """Returns the first state, from the (m,) measurements."""
        raise NotImplementedError

    def step(self, y: Array, state: State, x: Array, alpha: Array) -> State:
        """Returns the state after x = D(r), whose divergence per pixel in each block is `alpha`."""
        raise NotImplementedError

    def predict_variance(self, error: Array, noise: ArrayLike) -> Array:
        """State evolution: returns σ̂² from the step's input error and the noise variance."""
        raise NotImplementedError

    def predict_input_error(self, mse: Array, alpha: Array, variance: Array) -> Array:
        """State evolution: returns the linear step's input error from the denoiser's `mse`."""
        return mse

    def _fit_means(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Returns `x` with each block's mean fitted to `y` by least squares, and its residual.

        Denoisers preserve the mean. If the operator's gain for it is high, as with 0/1 masks, its
        error would grow at every iteration.
        """
        z = (y - self.operator(x)).reshape(self.flat.shape)
        flat_energy = jnp.sum(self.flat**2, axis=1)
        shift = jnp.sum(self.flat * z, axis=1) / jnp.where(flat_energy > 0, flat_energy, 1)
        return x + self.operator.broadcast_blocks(shift), z - shift[:, None] * self.flat


def compute_flat_response(operator: Operator) -> Array:
    images = np.ones((2, *operator.shape), np.float32)
    images[1] = np.random.default_rng(0).standard_normal(operator.shape)
    flat, typical = np.asarray(apply_batched(operator, images), float)
    # If the rows sum to zero, A·1 is only rounding error.
    is_nonzero = np.linalg.norm(flat) > 1e-3 * np.linalg.norm(typical)
    return jnp.asarray((flat * is_nonzero).reshape(operator.block_count, -1), jnp.float32)
