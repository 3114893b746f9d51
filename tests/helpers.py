import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsure
from jaxsure.data.stacks import iterate_stacks
from jaxsure.inference.model import initialize_variables
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.stack import NoisyStack

SIGMA = 25.0
SMALL = jaxsure.Recipe(jaxsure.UNet(width=12, levels=1), batch_size=4, patch_size=32)
SMALL_FLAGS = ("--width=12", "--levels=1", "--batch_size=4", "--patch_size=32")
# For the bundled network, whose default step takes a tenth of a second.
BRIEF = jaxsure.Recipe(batch_size=2, patch_size=32)
KEY = jax.random.key(0)


def make_scene(seed, shape=(64, 64)):
    """Shaded discs on a ramp, well inside 0 to 255."""
    rng = np.random.default_rng([seed, 1])
    rows, columns = np.indices(shape)
    image = 100 + 40 * rows / shape[0]
    for _ in range(3 + shape[0] * shape[1] // 700):
        row, column = rng.uniform(0, shape)
        inside = np.hypot(rows - row, columns - column) < rng.uniform(4, 18)
        image = np.where(inside, rng.uniform(70, 185) + 0.3 * (columns - column), image)
    return image.astype(np.float32)


def add_white_noise(image, seed, sigma=SIGMA):
    return image + sigma * np.random.default_rng([seed, 2]).standard_normal(image.shape, np.float32)


def approx(expected, **tolerance):
    return pytest.approx(float(expected), **tolerance)


def compute_mse(a, b):
    return float(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2))


def make_random_model(network, channels=1, seed=0):
    """Perturbs every weight, because the initial network is the identity."""
    variables = jax.device_get(initialize_variables(network, channels, seed))
    rng = np.random.default_rng(seed)
    params = jax.tree.map(
        lambda w: w + 0.15 * rng.standard_normal(w.shape, np.float32), variables["params"]
    )
    seen = np.zeros(0, np.uint32)
    return jaxsure.Model({**variables, "params": params}, 1.0, 1.0, seen, network, channels)


def draw_normal(shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def compute_dense_jacobian(fn, y):
    return np.asarray(jax.jit(jax.jacrev(fn))(y), float).reshape(y.size, y.size)


def map_over_keys(fn, count):
    return jax.jit(lambda keys: jax.lax.map(fn, keys))(jax.random.split(KEY, count))


def compute_z_scores(samples, expected=0.0):
    """Returns the distance of the mean over the first axis from `expected`, in standard errors."""
    samples = np.asarray(samples, float)
    return (samples.mean(0) - expected) / (samples.std(0, ddof=1) / np.sqrt(len(samples)) + 1e-9)


def make_noisy_stacks(images, sigma=None, **options):
    noise_options = NoiseOptions(sigma, **options)
    return (NoisyStack.from_stack(stack, noise_options) for stack in iterate_stacks(images))
