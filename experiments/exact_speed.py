"""python -m experiments.exact_speed [--depth=17] [--side=256]

Times the exact trace of a DnCNN by colouring, against the time that one jvp per pixel would take,
which is scaled up from a sample of the pixels.
"""

import time

import jax
import numpy as np
from absl import flags

import jaxsure
from experiments.runs import launch_experiment, run_sweep
from experiments.timing import time_warm_call
from jaxsure.inference.model import initialize_variables
from jaxsure.program import Report


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_integer("depth", 17, "DnCNN's layers.", flag_values=flag_values)
    flags.DEFINE_integer("width", 64, "DnCNN's channels.", flag_values=flag_values)
    flags.DEFINE_integer("side", 256, "The image's height and width.", flag_values=flag_values)
    flags.DEFINE_integer(
        "sample", 16, "How many pixels to time one by one.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/exact_speed", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    settings = {
        name: flag_values[name].value for name in ("depth", "width", "side", "sample", "seed")
    }
    (report,) = run_sweep(flag_values, [(settings, lambda: _time_exact_trace(flag_values))])
    print(report)
    return report


def _time_exact_trace(flag_values: flags.FlagValues) -> Report:
    network = jaxsure.DnCNN(flag_values.depth, flag_values.width)
    model = jaxsure.Model(
        initialize_variables(network, 1, flag_values.seed), 1.0, 1.0, (), network, 1
    )
    key = jax.random.key(flag_values.seed)
    y = jax.random.normal(key, (flag_values.side, flag_values.side))
    pixels = np.random.default_rng(flag_values.seed).choice(
        y.size, flag_values.sample, replace=False
    )

    @jax.jit
    def probe_pixels(model: jaxsure.Model, y: jax.Array) -> jax.Array:
        _, product = jax.linearize(model, y)
        return jax.lax.map(
            lambda i: product(jax.nn.one_hot(i, y.size).reshape(y.shape)).ravel()[i], pixels
        )

    # The forward pass is paid once either way, and is counted as one more jvp.
    pixel_by_pixel_seconds = (
        time_warm_call(lambda: probe_pixels(model, y), 1) / (flag_values.sample + 1) * (y.size + 1)
    )
    exact = jax.jit(jaxsure.Exact(network.radius)).lower(key, model, y).compile()
    start = time.perf_counter()
    diagonal = np.asarray(exact(key, model, y).diagonal)
    coloured_seconds = time.perf_counter() - start
    return {
        "coloured_seconds": coloured_seconds,
        "pixel_by_pixel_seconds": pixel_by_pixel_seconds,
        "times_faster": pixel_by_pixel_seconds / coloured_seconds,
        "largest_difference": float(
            np.abs(diagonal.ravel()[pixels] - probe_pixels(model, y)).max()
        ),
    }


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
