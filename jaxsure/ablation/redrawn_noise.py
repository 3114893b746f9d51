"""Training noise that is redrawn at every step, as in the paper. That needs the clean images."""

import dataclasses

import jax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxsure.divergence import Denoiser
from jaxsure.losses import Example, Loss


@dataclasses.dataclass(frozen=True)
class RedrawnNoise(Loss):
    """Applies `inner` to a new noisy copy of the clean patch, which it sees only if supervised."""

    inner: Loss

    supervised = True

    def init(self) -> PyTree:
        return self.inner.init()

    def __call__(
        self, key: PRNGKeyArray, fn: Denoiser, example: Example, state: PyTree
    ) -> tuple[Float[Array, "..."], PyTree]:
        noise_key, key = jax.random.split(key)
        noisy = example.noise.sample(noise_key, example.clean)
        clean = example.clean if self.inner.supervised else None
        return self.inner(key, fn, example._replace(noisy=noisy, clean=clean), state)
