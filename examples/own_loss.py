"""A custom loss: Noisier2Noise's target (Moran et al. 2020), which needs no divergence.

Run `python -m examples.own_loss`, or pass `--loss=examples.own_loss:Noisier` to a command.
"""

from collections.abc import Callable

import jax

import jaxsure
from examples.data import NOISY, SMALL, compute_mse


class Noisier(jaxsure.Loss):
    """With noise n added to y, the mean of y − n given y + n is the clean image."""

    uses_estimator = False

    def __call__(
        self, key: jax.Array, fn: Callable[..., jax.Array], example: jaxsure.Example, state: None
    ) -> tuple[jax.Array, None]:
        y = example.noisy
        total_sigma = 2**0.5  # A network's input must have a sigma of 1.
        n = example.noise.sample(key, y) - y
        return (total_sigma * fn((y + n) / total_sigma) - (y - n)) ** 2, state


def main() -> float:
    jaxsure.testing.check_loss(Noisier())
    model = jaxsure.train(NOISY, loss=Noisier(), steps=200, recipe=SMALL)
    return compute_mse(jaxsure.denoise(NOISY, model)) / compute_mse(NOISY)


if __name__ == "__main__":
    print(f"{main():.0%} of the squared error is left")
