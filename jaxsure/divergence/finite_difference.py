"""The finite-difference approximation to a Jacobian-vector product."""

from collections.abc import Callable

import jax
import numpy as np


def linearize_by_difference[Values: (np.ndarray, jax.Array)](
    fn: Callable[[Values], Values], y: Values, step: float | Values
) -> tuple[Values, Callable[[Values], Values]]:
    """Returns `fn(y)` and the function b ↦ (fn(y + step·b) − fn(y))/step, which approximates J b.

    `fn` is only called, so it may be NumPy code that JAX cannot trace.
    """
    output = fn(y)
    return output, lambda direction: (fn(y + step * direction) - output) / step
