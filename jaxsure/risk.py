"""Unbiased estimates of a denoiser's error that need no clean image."""

import numbers
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsure.divergence import Denoiser, Estimator, MonteCarlo
from jaxsure.errors import JaxsureError
from jaxsure.noise import Gaussian, Noise, get_correlation

# The only estimator whose gradient is correct whether or not `fn` has kinks.
_DEFAULT_ESTIMATOR = MonteCarlo()


class Risk(NamedTuple):
    """An estimate of mean squared error.

    Attributes:
      value: The error per element.
      map: Each element's term, whose mean is `value`. It is unbiased but very noisy, and
        often negative: average it over a region before reading it.
      output: `fn(y)`.
      stderr: The part of the standard error of `value` that comes from the probes.
    """

    value: Float[Array, ""]
    map: Float[Array, "*shape"]
    output: Float[Array, "*shape"]
    stderr: Float[Array, ""]


def sure(
    key: PRNGKeyArray,
    fn: Denoiser,
    y: ArrayLike,
    noise: Noise | ArrayLike,
    *,
    estimator: Estimator = _DEFAULT_ESTIMATOR,
    target: ArrayLike | None = None,
) -> Risk:
    """Computes Stein's Unbiased Risk Estimate for one example.

    For y = x + w, with w ~ N(0, C) and J the Jacobian of f at y,

        SURE = ‖y − f(y)‖² − tr C + 2 tr(C J)

    has the mean of ‖x − f(y)‖². That needs the correct C, a continuous f (no hard threshold),
    and an f that was not itself fitted to this y: on the pixels that trained a network, SURE
    is optimistic. For noise that is not Gaussian it is exact if f is linear wherever C is not
    zero, as a hollow network is, and otherwise a first-order approximation. See Stein (1981),
    and Metzler et al., arXiv 1805.10531.

    Args:
      key: Seeds the estimator's probes.
      fn: The denoiser f, whose output has its input's shape. With `MonteCarlo` it may be a NumPy
        black box, such as BM3D.
      y: The noisy example, in floats.
      noise: The noise in `y`: a model, or the σ of white Gaussian noise, as a scalar or a map.
      estimator: Estimates tr J.
      target: If `y` was made by adding noise to a less noisy image, that image. It replaces y
        in the first term, which lowers the variance, and `noise` is then the noise in it.

    Returns:
      The estimate per element, each element's term, f(y), and the probes' standard error.

    Example:
      Halving pure noise of level 1 leaves an error of 1/4.

      >>> y = np.random.default_rng(0).standard_normal((200, 200))
      >>> risk = jaxsure.sure(jax.random.key(0), lambda y: y / 2, y, 1.0)
      >>> round(float(risk.value), 2)
      0.25
    """
    noise = convert_to_noise(noise)
    if target is not None and jnp.shape(target) != jnp.shape(y):
        raise JaxsureError(f"target has shape {jnp.shape(target)}, and y has {jnp.shape(y)}")
    target = jnp.asarray(y if target is None else target)
    variance = jnp.asarray(noise.variance(target))
    sigma = jnp.sqrt(jnp.maximum(variance.mean(), 0))
    divergence = estimator(
        key, fn, y, weights=variance, sigma=sigma, correlation=get_correlation(noise)
    )
    errors = compute_sure_map(target, divergence.output, variance, divergence.diagonal)
    return Risk(errors.mean(), errors, divergence.output, 2 * divergence.stderr / errors.size)


def convert_to_noise(noise: Noise | ArrayLike) -> Noise:
    """Returns a noise model unchanged, or `Gaussian` noise for a number or an array of σ."""
    if isinstance(noise, Noise):
        return noise
    if not isinstance(noise, numbers.Real | np.ndarray | Array):
        raise JaxsureError(f"noise must be a Noise or a sigma, not {noise!r:.60}")
    return Gaussian(noise)


def compute_sure_map[T: (Array, np.ndarray)](
    y: T, output: T, variance: T | float, weighted: T
) -> T:
    """Returns SURE's per-element terms, in NumPy or JAX. `weighted` is the diagonal of C J."""
    return (y - output) ** 2 - variance + 2 * weighted
