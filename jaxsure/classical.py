"""Classical denoisers whose divergence is known: oracles for the estimators, and baselines.

Each is a pytree and a pure function of an (H, W) or (H, W, C) image and its noise level.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float

from jaxsure.errors import JaxsureError

# Daubechies' orthonormal filters with two vanishing moments.
_LOW_PASS = [
    (a + band * math.sqrt(3)) / math.sqrt(32) for a, band in ((1, 1), (3, 1), (3, -1), (1, -1))
]
_HIGH_PASS = [(-1) ** k * tap for k, tap in enumerate(reversed(_LOW_PASS))]
_THRESHOLD_CANDIDATE_COUNT = 32

type _Image = Float[Array, "height width *channels"]


@struct.dataclass
class LinearFilter:
    """Convolution of each channel with a 2-D kernel of odd size, with zeros past the border."""

    kernel: Float[Array, "rows columns"]

    @classmethod
    def gaussian(cls, width: float) -> LinearFilter:
        """Returns a normalised Gaussian filter whose standard deviation is `width` pixels."""
        radius = math.ceil(3 * width)
        taps = jnp.exp(-0.5 * (jnp.arange(-radius, radius + 1) / width) ** 2)
        return cls(jnp.outer(taps, taps) / taps.sum() ** 2)

    @property
    def radius(self) -> int:
        return max(self.kernel.shape) // 2

    def __call__(self, y: _Image, sigma: ArrayLike | None = None) -> _Image:
        rows, columns = self._get_centre()
        kernel = self.kernel.reshape(self.kernel.shape + (1,) * (y.ndim - 2))
        padding = [(rows, rows), (columns, columns)] + [(0, 0)] * (y.ndim - 2)
        return jax.scipy.signal.convolve(jnp.pad(y, padding), kernel, "valid", precision="highest")

    def divergence(self, y: _Image, sigma: ArrayLike | None = None) -> Float[Array, ""]:
        """Returns the central tap times the number of elements."""
        return y.size * self.kernel[self._get_centre()]

    def _get_centre(self) -> tuple[int, int]:
        shape = self.kernel.shape
        if len(shape) != 2 or not all(size % 2 for size in shape):
            raise JaxsureError(
                f"a kernel must be 2-D with an odd height and width, not of shape {shape}"
            )
        return shape[0] // 2, shape[1] // 2


@struct.dataclass
class WaveletThreshold:
    """Soft thresholding in an orthonormal, periodic Daubechies-2 basis, at any image size.

    It has kinks, so a gradient through its divergence needs `MonteCarlo`.

    Attributes:
      threshold: In units of σ. None gives each band the threshold with the lowest SURE
        (Donoho and Johnstone 1995), which then counts as a constant in derivatives.
      levels: The number of scales. The coarsest approximation is not thresholded.
    """

    threshold: float | None = None
    levels: int = struct.field(pytree_node=False, default=4)

    def __call__(self, y: _Image, sigma: ArrayLike) -> _Image:
        bands, transpose = jax.vjp(self.transform, y / sigma)
        *details, coarse = bands
        shrunk = [
            jnp.sign(band) * jax.nn.relu(jnp.abs(band) - self._select_threshold(band))
            for band in details
        ]
        return transpose([*shrunk, coarse])[0] * sigma

    def divergence(self, y: _Image, sigma: ArrayLike) -> Float[Array, ""]:
        """Returns the number of coefficients that thresholding leaves non-zero."""
        *details, coarse = self.transform(y / sigma)
        nonzero_counts = [jnp.sum(jnp.abs(band) > self._select_threshold(band)) for band in details]
        return jnp.asarray(coarse.size + sum(nonzero_counts), y.dtype)

    def transform(self, y: _Image) -> list[_Image]:
        """Returns the detail bands from fine to coarse, and then the approximation."""
        bands = []
        for _ in range(self.levels):
            halves = (_split_bands(half.swapaxes(0, 1)) for half in _split_bands(y))
            y, *details = (band.swapaxes(0, 1) for pair in halves for band in pair)
            bands += [band for band in details if band.size]
        return [*bands, y]

    def _select_threshold(self, band: _Image) -> ArrayLike:
        if self.threshold is not None:
            return self.threshold
        magnitudes = jnp.abs(jax.lax.stop_gradient(band))
        candidates = jnp.linspace(
            0, math.sqrt(2 * math.log(band.size + 1)), _THRESHOLD_CANDIDATE_COUNT
        )
        risks = jax.lax.map(
            lambda threshold: jnp.sum(
                jnp.minimum(magnitudes, threshold) ** 2 + 2 * (magnitudes > threshold)
            ),
            candidates,
        )
        return candidates[risks.argmin()]


def _split_bands(x: _Image) -> tuple[_Image, _Image]:
    """Returns the low and high bands along axis 0. An odd last row joins the low one unfiltered."""
    even_length = len(x) // 2 * 2
    windows = x[(np.arange(0, even_length, 2)[:, None] + np.arange(-1, 3)) % max(even_length, 1)]
    taps = jnp.asarray([_LOW_PASS, _HIGH_PASS], x.dtype)
    low, high = jnp.tensordot(taps, windows, (1, 1), precision="highest")
    return jnp.concatenate([low, x[even_length:]]), high
