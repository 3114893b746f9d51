"""A custom divergence estimator, with probes drawn from a sphere.

Run `python -m examples.own_estimator`, or pass `--divergence=examples.own_estimator:Sphere`.
"""

import dataclasses

import jax
import jax.numpy as jnp

import jaxsure
from examples.data import NOISY, SMALL, compute_mse


class Sphere(jaxsure.Estimator):
    """bᵀ J b for a direction b of fixed length, which has less variance than a Gaussian one."""

    def estimate(self, key: jax.Array, jacobian: jaxsure.Jacobian) -> jaxsure.Divergence:
        b = jax.random.normal(key, jacobian.output.shape)
        b /= jnp.sqrt(jnp.mean(b**2))
        return jaxsure.Divergence.of(jacobian.output, b * jacobian.apply(b))


def main() -> float:
    jaxsure.testing.check_estimator(Sphere())
    model = jaxsure.train(NOISY, steps=200, recipe=dataclasses.replace(SMALL, estimator=Sphere()))
    return compute_mse(jaxsure.denoise(NOISY, model)) / compute_mse(NOISY)


if __name__ == "__main__":
    print(f"{main():.0%} of the squared error is left")
