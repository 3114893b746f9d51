"""The contract for a noise model, and the built-in models."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray

from jaxsure.errors import JaxsureError, require_non_negative
from jaxsure.noise.models.interpolation import KNOT_COUNT, interpolate_spatial_factor

# A transform of NumPy arrays, and its inverse.
type Normaliser = tuple[Callable[[np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]

# A floor on the variance, relative to its mean. A variance-stabilising transform is infinitely
# steep where the variance is zero.
_MIN_VARIANCE_FRACTION = 0.01
_INTEGRATION_POINTS = 1024
# This many samples give a variance with a standard error of about 2%.
_TABULATION_DRAWS = 4096


class Noise(struct.PyTreeNode):
    """The contract for a model of zero-mean noise.

    A subclass is a frozen dataclass and a pytree. It implements `variance`, and `sample` unless
    the noise is Gaussian. `jaxsure.testing.check_noise` tests one.

    Attributes:
      correlation: None if pixels are independent; otherwise as in `Correlated`.
    """

    correlation = None

    def variance(self, y: Any) -> Any:
        """Returns an unbiased estimate of each pixel's variance from `y`, in NumPy or JAX."""
        raise NotImplementedError

    def sample(self, key: PRNGKeyArray, x: jax.Array) -> jax.Array:
        """Returns a noisy image whose mean is `x`."""
        correlation = get_correlation(self)
        if correlation is None:
            unit_noise = jax.random.normal(key, x.shape)
        else:
            unit_noise = _sample_correlated_normal(key, x.shape, jnp.asarray(correlation))
        return x + jnp.sqrt(jnp.maximum(self.variance(x), 0)) * unit_noise

    def normaliser(self, y: np.ndarray) -> Normaliser:
        """Returns a transform that gives images like `y` unit noise variance, and its inverse.

        By default it is the variance-stabilising transform, ∫ dy/√variance(y).
        """
        margin = np.ptp(y) + np.sqrt(np.abs(np.mean(self.variance(y))))
        inputs = np.linspace(y.min() - margin, y.max() + margin, _INTEGRATION_POINTS)
        min_variance = _MIN_VARIANCE_FRACTION * np.mean(self.variance(y))
        slopes = np.fmax(self.variance(inputs) + np.zeros_like(inputs), min_variance) ** -0.5
        outputs = (np.cumsum(slopes) - slopes / 2) * (inputs[1] - inputs[0])
        return lambda y: np.interp(y, inputs, outputs), lambda z: np.interp(z, outputs, inputs)


class Gaussian(Noise):
    """Independent Gaussian noise.

    Attributes:
      sigma: The standard deviation: a number, or an array that broadcasts to the image, for a
        level per channel or per pixel.
    """

    sigma: ArrayLike

    def get_sigma(self) -> jax.Array:
        """Returns `sigma` as a float array. It is validated unless it is being traced."""
        return jnp.asarray(_require_non_negative("sigma", self.sigma))

    def variance(self, y: object) -> np.ndarray:
        return _require_non_negative("sigma", self.sigma) ** 2

    def normaliser(self, y: np.ndarray) -> Normaliser:
        return _make_scaling_normaliser(self.variance(y))


class VarianceMap(Noise):
    """Independent noise with a given variance at each pixel, as from an sCMOS calibration.

    Attributes:
      values: The variances, which broadcast to the image.
    """

    values: ArrayLike

    def variance(self, y: object) -> np.ndarray:
        return _require_non_negative("a variance", self.values)

    def normaliser(self, y: np.ndarray) -> Normaliser:
        return _make_scaling_normaliser(self.variance(y))


class PoissonGaussian(Noise):
    """Shot noise and read noise: a pixel of mean x has variance gain·x + intercept.

    Attributes:
      gain: Data units per photon; a number, or one for each channel.
      intercept: The read variance minus gain times the pedestal, so it is often negative.
    """

    gain: ArrayLike
    intercept: ArrayLike = 0.0

    def variance(self, y: ArrayLike) -> np.ndarray:
        """It is unbiased because it is linear in `y`, so it is not clipped at zero."""
        return _require_non_negative("gain", self.gain) * y + _convert_to_float(self.intercept)

    def sample(self, key: PRNGKeyArray, x: jax.Array) -> jax.Array:
        """The model cannot separate read noise from a pedestal, so all noise is drawn as counts."""
        gain = _convert_to_float(self.gain)
        counts = jnp.maximum(self.variance(x), 0) / gain**2
        return x + gain * (jax.random.poisson(key, counts) - counts)

    def normaliser(self, y: np.ndarray) -> Normaliser:
        """The generalised Anscombe transform, extended as an odd function below its domain."""
        gain = _convert_to_float(self.gain)
        offset = _convert_to_float(self.intercept) + 3 / 8 * gain**2

        def apply_anscombe(y: np.ndarray) -> np.ndarray:
            radicand = gain * y + offset
            return 2 / gain * np.sign(radicand) * np.sqrt(np.abs(radicand))

        return apply_anscombe, lambda z: (gain**2 / 4 * z * np.abs(z) - offset) / gain


class VarianceCurve(Noise):
    """Noise whose variance is any function of brightness, times a smooth spatial factor.

    Attributes:
      brightness: The knots, in ascending order.
      variances: The variance at each knot. It is linear between knots, and constant beyond them.
      place: A (3, 3) spatial factor, interpolated from corner to corner of the image, or None.
    """

    brightness: ArrayLike
    variances: ArrayLike
    place: ArrayLike | None = None

    @classmethod
    def from_model(cls, noise: Noise, pixels: ArrayLike) -> VarianceCurve:
        """Tabulates `noise` over the range of `pixels`, by sampling from it."""
        knots = np.quantile(pixels, np.linspace(0.002, 0.998, KNOT_COUNT))
        means = jnp.asarray(np.tile(knots, (_TABULATION_DRAWS, 1)))
        samples = np.asarray(noise.sample(jax.random.key(0), means), float)
        return cls(knots, np.nan_to_num(samples.var(axis=0)))

    def variance(self, y: np.ndarray) -> np.ndarray:
        """It is biased where the curve is not linear, unless `y` has been smoothed."""
        interpolate = jnp.interp if isinstance(y, jax.Array) else np.interp
        variances = _require_non_negative("a variance", self.variances)
        variance = interpolate(y, _convert_to_float(self.brightness), variances)
        if self.place is None or np.ndim(y) < 2:
            return variance
        factor = interpolate_spatial_factor(np.asarray(self.place), y.shape, np.s_[:, :])
        return variance * factor.reshape(factor.shape + (1,) * (y.ndim - 2))


class Correlated(Noise):
    """Noise that is correlated between nearby pixels.

    The covariance of two pixels is their correlation times the mean of their variances.

    Attributes:
      marginal: The noise of one pixel.
      correlation: By row and column lag: a matrix with odd dimensions and 1 at its centre. If
        channels are correlated too, two more axes give it for each pair of channels.
    """

    marginal: Noise
    correlation: ArrayLike = struct.field()  # type: ignore[assignment]

    def variance(self, y: ArrayLike) -> np.ndarray:
        return self.marginal.variance(y)

    def normaliser(self, y: np.ndarray) -> Normaliser:
        return self.marginal.normaliser(y)


class EstimatedVariance(VarianceMap):
    """Unbiased estimates of the variances, which may be negative."""

    def variance(self, y: object) -> np.ndarray:
        return self.values


def get_marginal(noise: Noise) -> Noise:
    return noise.marginal if isinstance(noise, Correlated) else noise


def get_correlation(noise: Noise) -> np.ndarray | None:
    """Returns the validated correlation, or None for independent noise."""
    if noise.correlation is None:
        return None
    correlation = _convert_to_float(noise.correlation)
    if correlation.ndim not in (2, 4) or not all(size % 2 for size in correlation.shape[:2]):
        raise JaxsureError(
            f"correlation must be a matrix with odd dimensions, not of shape {correlation.shape}"
        )
    return correlation


def _sample_correlated_normal(
    key: PRNGKeyArray, shape: tuple[int, ...], kernel: jax.Array
) -> jax.Array:
    """Filters white noise by the root of the power spectrum, padded so that it does not wrap."""
    padded_shape = [a + b for a, b in zip(shape[:2], kernel.shape[:2], strict=True)]
    padding = [(0, size) for size in shape[:2]] + [(0, 0)] * (kernel.ndim - 2)
    shifts = [-(size // 2) for size in kernel.shape[:2]]
    power = jnp.fft.fft2(jnp.roll(jnp.pad(kernel, padding), shifts, (0, 1)), axes=(0, 1)).real
    white = jnp.fft.fft2(jax.random.normal(key, (*padded_shape, *shape[2:])), axes=(0, 1))
    if kernel.ndim == 4:
        eigenvalues, vectors = jnp.linalg.eigh(power)
        amplitudes = jnp.sqrt(eigenvalues.clip(0))
        root = jnp.einsum("...ik,...k,...jk->...ij", vectors, amplitudes, vectors)
        spectrum = jnp.einsum("...ij,...j->...i", root, white)
    else:
        spectrum = jnp.sqrt(power.clip(0)).reshape(padded_shape + [1] * (len(shape) - 2)) * white
    return jnp.fft.ifft2(spectrum, axes=(0, 1)).real[: shape[0], : shape[1]]


def _make_scaling_normaliser(variance: np.ndarray) -> Normaliser:
    sigma = np.sqrt(np.where(variance > 0, variance, 1))
    return lambda y: y / sigma, lambda z: z * sigma


def _convert_to_float(parameter: ArrayLike) -> np.ndarray:
    """Avoids overflow when a small integer type is squared. A JAX array stays one."""
    is_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(parameter))
    return jnp.asarray(parameter) * 1.0 if is_jax else np.asarray(parameter, float)


def _require_non_negative(name: str, parameter: ArrayLike) -> np.ndarray:
    """Returns `parameter` as floats. It is validated unless it is being traced."""
    if isinstance(parameter, float):
        require_non_negative(name, parameter)
    elif not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(parameter)):
        for extreme in (np.min(parameter), np.max(parameter)):
            require_non_negative(name, float(extreme))
    return _convert_to_float(parameter)
