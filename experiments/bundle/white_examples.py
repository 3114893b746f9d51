"""Training examples under white Gaussian noise, drawn on the device from noisy copies alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from experiments.bundle.estimates import COPY_SIGMA, Estimate
from experiments.bundle.examples import Example
from jaxsure.data import bands
from jaxsure.noise.models.interpolation import KNOT_COUNT
from jaxsure.simulation.noise_reduction import LUMA
from jaxsure.training.added_noise import downsample_by_two

# Below this sigma the recorrupted target is too noisy, and the teacher's estimate replaces it.
_MIN_RECORRUPTED_SIGMA = 12.0
_MAX_SIGMA, _TYPICAL_SIGMAS = 100.0, (12.0, 45.0)
# The standard deviation of the log of the sigma that the network is given, about the estimator's.
_SIGMA_ERROR = 0.02


class Canvas(NamedTuple):
    """RGB images one below another, padded to one width.

    Attributes:
      pixels: The noisy copy and the teacher's estimate, minus mid-grey.
      extents: Each image's rows and columns.
      sigmas: The noise level in each copy.
    """

    pixels: Float[np.ndarray, "height width 6"]
    extents: Int[np.ndarray, "images 2"]
    sigmas: Float[np.ndarray, " images"]


def build_canvas(estimates: Sequence[Estimate], patch_size: int) -> Canvas:
    """Packs each RGB estimate at full and at half resolution, if it can hold a patch."""
    images, sigmas = [], []
    for estimate in estimates:
        pair = np.concatenate(estimate, axis=2) - 128
        pair = pair.swapaxes(0, 1) if len(pair) > pair.shape[1] else pair
        for image, sigma in ((pair, COPY_SIGMA), (downsample_by_two(pair), COPY_SIGMA / 2)):
            if len(image) >= patch_size:
                images.append(image.astype(np.float16))
                sigmas.append(sigma)
    extents = np.array([image.shape[:2] for image in images], np.int32)
    pixels = np.zeros((extents[:, 0].sum(), extents[:, 1].max(), 6), np.float16)
    for image, end in zip(images, np.cumsum(extents[:, 0]), strict=True):
        pixels[end - len(image) : end, : image.shape[1]] = image
    return Canvas(pixels, extents, np.float32(sigmas))


def sample_white_example(key: jax.Array, canvas: Canvas, size: int) -> tuple[Example, jax.Array]:
    """Returns an example whose target is the teacher's estimate, and the target for its gradient.

    A copy y with noise σ gets more noise n, of level τ. The noise in y − n·σ²/τ² is independent of
    that in y + n, so the squared error against it equals SURE up to a constant (Pang et al. 2021).
    """
    keys = jax.random.split(key, 7)
    index = jax.random.categorical(keys[0], jnp.log(canvas.extents.prod(axis=1)))
    row, column = jax.random.randint(keys[1], (2,), 0, canvas.extents[index] - size + 1)
    top = jnp.cumulative_sum(canvas.extents[:, 0], include_initial=True)[index]
    pair = jax.lax.dynamic_slice(canvas.pixels, (top + row, column, 0), (size, size, 6))
    pair = pair.astype(jnp.float32).reshape(size, size, 2, 3)
    is_grey, is_permuted = jax.random.bernoulli(keys[2], jnp.array([0.5, 0.25]))
    pair = jnp.where(is_permuted, pair[..., jax.random.permutation(keys[3], 3)], pair)
    pair = jnp.where(is_grey, jnp.sum(pair * LUMA, axis=-1, keepdims=True), pair)
    copy, estimate = pair[:, :, 0], pair[:, :, 1]

    copy_sigma = canvas.sigmas[index] * jnp.where(is_grey, float(np.linalg.norm(LUMA)), 1.0)
    sigma = _sample_sigma(keys[4], copy_sigma + 0.1)
    added_variance = sigma**2 - copy_sigma**2
    noise = jax.random.normal(keys[5], copy.shape)
    noise = jnp.where(is_grey, noise[..., :1], noise) * jnp.sqrt(added_variance)
    noisy, recorrupted = copy + noise, copy - noise * copy_sigma**2 / added_variance
    target = jnp.where(sigma > _MIN_RECORRUPTED_SIGMA, recorrupted, estimate)

    mean, scale = noisy.mean((0, 1)), sigma * jnp.exp(_SIGMA_ERROR * jax.random.normal(keys[6]))
    noisy, estimate, target = ((x - mean) / scale for x in (noisy, estimate, target))
    powers = jnp.where(is_grey, jnp.array([3.0, 0, 0]), 1.0)
    spectrum = powers[:, None, None] * jnp.ones(bands.WHITE_SPECTRUM.shape)
    curve, spatial_factor = jnp.ones((2, 3, KNOT_COUNT)), jnp.ones((size, size, 1))
    return Example(noisy, estimate, spatial_factor, curve, spectrum, jnp.ones(())), target


def _sample_sigma(key: jax.Array, min_sigma: jax.Array) -> jax.Array:
    """Samples a mixture: uniform in log σ, in √σ, and in √σ over the typical range."""
    component, position = jax.random.uniform(key, (2,))
    low, high = jnp.where(
        component < 0.55, jnp.stack([min_sigma, _MAX_SIGMA]), jnp.array(_TYPICAL_SIGMAS)
    )
    by_root = (jnp.sqrt(low) + position * (jnp.sqrt(high) - jnp.sqrt(low))) ** 2
    return jnp.where(component < 0.3, low * (high / low) ** position, by_root)
