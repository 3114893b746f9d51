"""The contract for a divergence estimator, with its input and result types."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.signal
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsure.errors import JaxsureError, require_shape, summarize_exception

Denoiser = Callable[[Array], Array]


class Divergence(NamedTuple):
    """An estimate of tr(W J), for the Jacobian J of `fn` at `y` and some `Weights` W.

    Attributes:
      output: `fn(y)`.
      value: The estimate.
      diagonal: Each element's term of `value`, shaped like `y`: an unbiased estimate of the
        diagonal of W J.
      stderr: The standard error of `value` over the probes; NaN if there are too few of them.
      margin: Half the width of a 95% interval about `value`. With few probes it is wider than
        1.96 standard errors.
    """

    output: Float[Array, "*shape"]
    value: Float[Array, ""]
    diagonal: Float[Array, "*shape"]
    stderr: Float[Array, ""]
    margin: Float[Array, ""]

    @classmethod
    def of(
        cls,
        output: Float[Array, "*shape"],
        diagonal: Float[Array, "*shape"],
        stderr: ArrayLike = jnp.nan,
        margin: ArrayLike = jnp.nan,
    ) -> Divergence:
        """Returns the result for an unbiased estimate of the diagonal, whose error is optional."""
        errors = (jnp.asarray(error, diagonal.dtype) for error in (stderr, margin))
        return cls(output, diagonal.sum(), diagonal, *errors)


class Jacobian(NamedTuple):
    """A function's value and Jacobian-vector product at a point, in float32 or wider.

    Attributes:
      output: The function's value.
      apply: `apply(b)` is W J b, for b of that shape.
    """

    output: Float[Array, "*shape"]
    apply: Denoiser


class Weights(NamedTuple):
    """A symmetric matrix W, such as the covariance of noise.

    Attributes:
      diagonal: Shaped like the input.
      correlation: If given, W[i, j] is this, at the row and column offset of j from i, times the
        mean of the two diagonal entries. Any two further axes are the channels of i and j.
    """

    diagonal: Float[Array, "*shape"]
    correlation: Float[Array, "rows columns ..."] | None

    def apply(self, b: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if self.correlation is None:
            return self.diagonal * b
        return (
            self.diagonal * self._apply_correlation(b) + self._apply_correlation(self.diagonal * b)
        ) / 2

    def _apply_correlation(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        assert self.correlation is not None
        if self.correlation.ndim == 4:
            layout, kernel = ("NHWC", "HWOI", "NHWC"), self.correlation
            return jax.lax.conv_general_dilated(
                x[None], kernel, (1, 1), "SAME", dimension_numbers=layout, precision="highest"
            )[0]
        kernel = self.correlation.reshape(self.correlation.shape + (1,) * (x.ndim - 2))
        padded = jnp.pad(x, [(size // 2, size // 2) for size in kernel.shape])
        return jax.scipy.signal.correlate(padded, kernel, "valid", precision="highest")


class Estimator:
    """The contract for an estimator of the divergence, tr J.

    A subclass implements `estimate`, from products of the Jacobian with vectors. Instances are
    hashable, and compose with jit, vmap and grad. `jaxsure.testing.check_estimator` tests one.

    Attributes:
      sees_kinks: Whether the estimate's gradient accounts for kinks in the function, as training a
        ReLU network needs. That of a jvp does not.
    """

    sees_kinks: ClassVar[bool] = False

    def __call__(
        self,
        key: PRNGKeyArray,
        fn: Denoiser,
        y: ArrayLike,
        *,
        weights: ArrayLike = 1.0,
        sigma: ArrayLike | None = None,
        correlation: ArrayLike | None = None,
    ) -> Divergence:
        """Estimates the divergence of `fn` at one example `y`.

        Args:
          key: Seeds the probes.
          fn: A pure function whose output has its input's shape.
          y: Floats. An image is (H, W) or (H, W, C).
          weights: Per-element weights of the trace; they broadcast to `y`.
          sigma: The noise level in `y`, which sets the step of a finite difference.
          correlation: Spreads the weights over nearby pixels of an image; see `Weights`.

        Returns:
          The estimate, with `fn(y)` and each element's term.
        """
        y = jnp.asarray(y)
        if not jnp.issubdtype(y.dtype, jnp.floating):
            raise JaxsureError(f"a divergence needs real floats, not {y.dtype}: use astype(float)")
        if y.size == 0:
            raise JaxsureError(f"a divergence needs at least one element, not shape {y.shape}")
        try:
            weights = jnp.broadcast_to(weights, y.shape)
        except ValueError as error:
            raise JaxsureError(
                f"weights of shape {jnp.shape(weights)} do not fit an input of shape {y.shape}"
            ) from error
        self.check(fn)
        accumulator_dtype = jnp.promote_types(y.dtype, jnp.float32)
        if correlation is not None:
            correlation = jnp.asarray(correlation, accumulator_dtype)
        return self.measure(
            key, fn, y, Weights(weights.astype(accumulator_dtype), correlation), sigma
        )

    def estimate(self, key: PRNGKeyArray, jacobian: Jacobian) -> Divergence:
        """Returns an estimate whose mean over keys is the diagonal of `jacobian.apply`."""
        raise NotImplementedError

    def check(self, fn: object) -> None:
        """Raises JaxsureError for a function or a network that this estimator would get wrong."""

    def measure(
        self,
        key: PRNGKeyArray,
        fn: Denoiser,
        y: Float[Array, "*shape"],
        weights: Weights,
        sigma: ArrayLike | None,
    ) -> Divergence:
        """Calls `estimate`. Override this instead to use more of `fn` than its products J b."""

        def call_checked(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
            output = fn(x)
            require_shape("for a divergence, the output of fn", output, y.shape)
            return output.astype(weights.diagonal.dtype)

        output, product = self.linearize(call_checked, y, sigma)
        jacobian = Jacobian(output, lambda b: weights.apply(product(b.astype(y.dtype))))
        return self.estimate(key, jacobian)

    def linearize(
        self, fn: Denoiser, y: Float[Array, "*shape"], sigma: ArrayLike | None
    ) -> tuple[Float[Array, "*shape"], Denoiser]:
        """Returns `fn(y)`, and the function from b to J b."""
        try:
            return jax.linearize(fn, y)
        except JaxsureError:
            raise
        except Exception as error:  # A library that receives a tracer can raise anything.
            raise JaxsureError(
                f"{type(self).__name__} needs derivatives, and JAX cannot take those of this "
                f"function; use MonteCarlo, which only calls it ({summarize_exception(error)})"
            ) from error
