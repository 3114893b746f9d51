"""A custom noise model: the speckle of radar, averaged over several looks.

Run `python -m examples.own_noise`. `noise=` takes it in `denoise`, `train` and `assess`.
"""

import jax
import numpy as np

import jaxsure
from examples.data import CLEAN, compute_mse


class Speckle(jaxsure.Noise):
    """y = x·g, where g is a gamma variable of mean 1, so that y has variance x²/looks."""

    looks: float

    def variance[T: (jax.Array, np.ndarray)](self, y: T) -> T:
        return y**2 / (self.looks + 1)  # The mean of y² is x²·(1 + 1/looks).

    def sample(self, key: jax.Array, x: jax.Array) -> jax.Array:
        return x * jax.random.gamma(key, self.looks, x.shape) / self.looks


def main() -> float:
    noise = Speckle(looks=16.0)
    jaxsure.testing.check_noise(noise)
    noisy = np.asarray(noise.sample(jax.random.key(0), CLEAN))
    return compute_mse(jaxsure.denoise(noisy, noise=noise)) / compute_mse(noisy)


if __name__ == "__main__":
    print(f"{main():.0%} of the squared error is left")
