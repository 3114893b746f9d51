"""A sensor of your own: random convolution (Romberg 2009). Its adjoint is derived.

Run `python -m examples.own_operator`.
"""

import jax
import jax.numpy as jnp

import jaxsure
from examples.data import CLEAN, compute_mse


class RandomConvolution(jaxsure.Operator):
    """A mask of random signs, a pupil of random phases, and a sensor with every other row."""

    signs: jax.Array
    phases: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        field = jnp.fft.ifft2(jnp.exp(1j * self.phases) * jnp.fft.fft2(self.signs * x))
        return field.real[::2].ravel()


def main() -> float:
    first, second = jax.random.uniform(jax.random.key(0), (2, *CLEAN.shape), minval=-1)
    sensor = RandomConvolution(CLEAN.shape, jnp.sign(first), jnp.pi * second)
    jaxsure.testing.check_operator(sensor)
    measured = jaxsure.measure(CLEAN, sensor, sigma=1.0)
    result = jaxsure.reconstruct(measured, jaxsure.WaveletThreshold())
    return compute_mse(result.images[0]) / compute_mse(CLEAN.mean())


if __name__ == "__main__":
    print(f"{main():.1%} of the squared error is left")
