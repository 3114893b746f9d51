"""python -m experiments.intervals --test=DIR,DIR --output=DIR

Adds each kind of noise to clean images on a scale of 0 to 255. Counts how often `assess`, with
default options, returns an interval, and how often that covers the true error. Writes intervals.md.
"""

import functools
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol
from experiments.corruptions import CORRUPTIONS, corrupt_image
from experiments.runs import Task, launch_experiment, run_sweep
from jaxsure.errors import require_choice
from jaxsure.program import Report, get_required_path

_KINDS = ("white 10", "white", "white 50", "8-bit", "faint shot", "shot", "blurred", "scan", "jpeg")


def define_flags(flag_values: flags.FlagValues) -> None:
    define_list = functools.partial(flags.DEFINE_list, flag_values=flag_values)
    define_list("test", None, "Directories of clean grey or colour images.")
    define_list("kinds", list(_KINDS), f"Kinds of noise, from {', '.join(CORRUPTIONS)}.")
    flags.DEFINE_integer("every", 1, "The stride over the images.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/intervals", "The output directory.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    get_required_path(flag_values, "test")
    tasks: list[Task] = []
    stride = flag_values.every
    shared_setup = {"seed": flag_values.seed, "weights": protocol.hash_bundled_weights()}
    images = {name: protocol.load_clean_images(name)[::stride] for name in flag_values.test}
    for kind, directory in itertools.product(flag_values.kinds, images):
        require_choice("kind", kind, CORRUPTIONS)
        for index, clean in enumerate(images[directory]):
            setup = shared_setup | {"kind": kind, "test": directory, "image": index * stride}
            seed = flag_values.seed + len(tasks)
            tasks.append((setup, functools.partial(_score_interval, clean, kind, seed)))
    rows = run_sweep(flag_values, tasks)
    columns = {
        "images": ("has_interval", "size"),
        "intervals": ("has_interval", "sum"),
        "covered": ("is_covered", "sum"),
        "median ± dB": ("half_width_db", "median"),
    }
    summary = pd.DataFrame(rows).groupby("kind", sort=False).agg(**columns)
    protocol.publish_table(summary.reset_index(), Path(flag_values.output, "intervals.md"))
    return {"runs": rows}


def _score_interval(clean: np.ndarray, kind: str, seed: int) -> Report:
    assessment = jaxsure.assess(corrupt_image(kind, clean, seed))
    low, high = assessment.interval
    true_mse = float(np.mean((assessment.output - clean) ** 2))
    return {
        "has_interval": int(not assessment.reason),
        "is_covered": int(low <= true_mse <= high),
        "half_width_db": 5 * np.log10(high / low) if low else np.inf,
        "true": true_mse,
        "predicted": assessment.mse,
        "reason": assessment.reason,
    }


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
