"""MRI on an arbitrary k-space trajectory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Inexact

from jaxsure.reconstruction.operators.interface import Operator, stack_real_imaginary

# The relative accuracy of the non-uniform FFT.
_TOLERANCE = 1e-5


class NonCartesianCoils(Operator):
    """Maps a complex (H, W) image to each coil's weighted samples, by a non-uniform FFT.

    A sample at k is Σ x[r, c]·exp(−2πi(k₀(r − H/2)/H + k₁(c − W/2)/W))/√(HW), times its weight.

    Attributes:
      maps: The coil sensitivities.
      trajectory: In cycles per field of view, for rows and columns.
      sample_weights: The square roots of a density compensation, which conditions AᴴA.
    """

    maps: Complex[Array, "coils height width"]
    trajectory: Float[Array, "samples 2"]
    sample_weights: Float[Array, " samples"]
    dtype = "complex64"

    def __call__(self, x: Inexact[Array, "height width"]) -> Float[Array, " rows"]:
        import nufftax

        rows, columns = self._radians.T
        samples = nufftax.nufft2d2(columns, rows, self.maps * x, eps=_TOLERANCE, isign=-1)
        return stack_real_imaginary((samples * self._factors).ravel())

    def adjoint(self, y: Float[Array, " rows"]) -> Complex[Array, "height width"]:
        real, imaginary = y.reshape(2, len(self.maps), -1)
        images = self._grid((real + 1j * imaginary) * self._factors.conj(), self.shape)
        return jnp.sum(self.maps.conj() * images, axis=0)

    def normal(self, weights: Float[Array, " rows"]) -> Callable[[Array], Array]:
        """Returns x ↦ AᴴWA x as a convolution, for `weights` that are equal across coils."""
        strengths = weights[: len(self.trajectory)] * self.sample_weights**2 / self.columns
        kernel = self._grid(strengths + 0j, (2 * self.shape[0], 2 * self.shape[1]))
        response = jnp.fft.fft2(jnp.fft.ifftshift(kernel)).real
        return jax.tree_util.Partial(_convolve_coil_images, self.maps, response)

    @property
    def _radians(self) -> Float[Array, "samples 2"]:
        return 2 * math.pi * self.trajectory / jnp.array(self.shape)

    @property
    def _factors(self) -> Complex[Array, " samples"]:
        """The weights and the scale, and the half-pixel shift of an odd size's origin."""
        shifts = jnp.sum(self._radians * (jnp.array(self.shape) % 2 / 2), axis=1)
        return self.sample_weights * jnp.exp(1j * shifts) / self.columns**0.5

    def _grid(self, samples: Complex[Array, "*coils samples"], shape: tuple[int, ...]) -> Array:
        import nufftax

        rows, columns = self._radians.T
        return nufftax.nufft2d1(
            columns, rows, samples, (shape[1], shape[0]), eps=_TOLERANCE, isign=1
        )


def _convolve_coil_images(
    maps: Complex[Array, "coils height width"],
    response: Float[Array, "padded_height padded_width"],
    x: Complex[Array, "height width"],
) -> Complex[Array, "height width"]:
    """Transforms one axis at a time, which skips the rows that are only padding."""
    height, width = x.shape

    def add_coil(total: Array, coil_map: Array) -> tuple[Array, None]:
        spectrum = jnp.fft.fft(jnp.fft.fft(coil_map * x, 2 * width).T, 2 * height)
        image = jnp.fft.ifft(jnp.fft.ifft(spectrum * response.T)[:, :height].T)[:, :width]
        return total + coil_map.conj() * image, None

    return jax.lax.scan(add_coil, jnp.zeros_like(maps[0] * x), maps)[0]
