"""The cost and the accuracy of each divergence estimator, in each precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsure
from experiments import timing
from experiments.accelerator.options import SIGMA, Options, Rows, add_white_noise, load_image
from jaxsure import compiler
from jaxsure.networks import bind

# How each backend computes float32 products at JAX's default matmul precision.
_DEFAULT_PRECISIONS = {"gpu": ["TF32"], "tpu": ["bfloat16 products"]}
_ESTIMATORS = (jaxsure.MonteCarlo(), jaxsure.Hutchinson(), jaxsure.Probing(18))


def measure_estimators(options: Options) -> Rows:
    """Errors are relative to the exact trace of a briefly trained DnCNN."""
    noisy = add_white_noise(load_image(512), options.seed)
    recipe = options.build_dncnn_recipe()
    model = jaxsure.train(noisy, SIGMA, steps=options.steps, recipe=recipe, progress=False)
    y = jnp.asarray((noisy - noisy.mean())[: options.side, : options.side, None] / SIGMA)
    keys = list(jax.random.split(jax.random.key(options.seed), options.repeats))
    exact = _compile_estimator(model, y, jaxsure.Exact(model.radius), "float32")(keys[0])
    precisions = ["float32", "bfloat16", *_DEFAULT_PRECISIONS.get(jax.default_backend(), ())]
    for estimator in _ESTIMATORS:
        for precision in precisions:
            estimate = _compile_estimator(model, y, estimator, precision)
            errors = np.array([estimate(key) / exact - 1 for key in keys])
            yield {
                "Estimator": type(estimator).__name__,
                "Precision": precision,
                "Bias, %": 100 * errors.mean().item(),
                "Spread, %": 100 * errors.std().item(),
                "ms": 1e3 * timing.time_warm_call(functools.partial(estimate, keys[0])),
            }


def _compile_estimator(
    model: jaxsure.Model, y: jax.Array, estimator: jaxsure.Estimator, precision: str
) -> Callable[[jax.Array], jax.Array]:
    """Returns a function from a PRNG key to the estimated divergence per pixel."""

    def estimate_divergence(variables: Any, y: jax.Array, key: jax.Array) -> jax.Array:
        fn = bind(model.network, variables, "bfloat16" if precision == "bfloat16" else "float32")
        with jax.default_matmul_precision("highest" if precision == "float32" else "default"):
            return estimator(key, fn, y, sigma=1.0).value / y.size

    return functools.partial(compiler.jit(estimate_divergence), jax.device_put(model.variables), y)
