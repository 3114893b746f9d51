"""python -m experiments.bundled --test=DIR,DIR --output=DIR

Scores the bundled model on directories of clean images from 0 to 255, under white noise: with σ
given ("plain"), with default settings ("fitted"), the same over eight flips ("flips"), and adapted
for the default number of steps ("adapted"), whose predicted error is checked. Writes bundled.md.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment, parse_number_list, run_sweep
from jaxsure.errors import require_choice
from jaxsure.program import Report, get_required_path

_METHODS = ("plain", "fitted", "flips", "adapted", "bm3d")


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "test", None, "Directories of clean grey or colour images.", flag_values=flag_values
    )
    flags.DEFINE_integer("every", 1, "The stride over the images.", flag_values=flag_values)
    flags.DEFINE_list("sigmas", ["25"], "The levels of noise to add.", flag_values=flag_values)
    flags.DEFINE_list("methods", list(_METHODS), "Which methods to run.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/bundled", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    get_required_path(flag_values, "test")
    weights, tasks = protocol.hash_bundled_weights(), []
    for directory, sigma in itertools.product(
        flag_values.test, parse_number_list(flag_values, "sigmas", float)
    ):
        pairs = list(
            zip(*protocol.load_noisy_pairs(directory, sigma, flag_values.seed), strict=True)
        )
        for method, index in itertools.product(
            flag_values.methods, range(0, len(pairs), flag_values.every)
        ):
            require_choice("method", method, _METHODS)
            settings = {"test": directory, "sigma": sigma, "method": method, "image": index}
            settings |= {"seed": flag_values.seed, "weights": None if method == "bm3d" else weights}
            clean, y = pairs[index]
            score = functools.partial(_score_method, method, clean, y, sigma, flag_values.seed)
            tasks.append((settings, score))
    rows = run_sweep(flag_values, tasks)

    table = pd.DataFrame(rows).assign(test=lambda table: [Path(p).name for p in table.test])
    columns = {"images": ("psnr", "size"), "psnr": ("psnr", "mean")}
    if "adapted" in flag_values.methods:
        columns |= {
            f"{statistic} gain": ("gain", statistic) for statistic in ("mean", "min", "max")
        }
        columns |= {"covered": ("covered", "sum")}
        columns |= {f"{statistic} ± dB": ("width", statistic) for statistic in ("median", "max")}
    summary = table.groupby(["test", "sigma", "method"], sort=False).agg(**columns)
    protocol.publish_table(summary.reset_index(), Path(flag_values.output, "bundled.md"))
    return {"runs": rows}


def _score_method(method: str, clean: np.ndarray, y: np.ndarray, sigma: float, seed: int) -> Report:
    def score_denoising(**options: Any) -> float:
        return protocol.score_psnr(jaxsure.denoise(y, **options), clean)

    if method == "bm3d":
        return {"psnr": protocol.score_psnr(protocol.run_bm3d(y, sigma), clean)}
    if method == "plain":
        return {"psnr": score_denoising(sigma=sigma)}
    if method != "adapted":
        return {"psnr": score_denoising(flips=8 if method == "flips" else 1)}
    model = jaxsure.train(y, sigma, init="auto", seed=seed, progress=False)
    assessment = jaxsure.assess(y, model, sigma)
    psnr, (low, high) = protocol.score_psnr(assessment.output, clean), assessment.interval
    return {
        "psnr": psnr,
        "gain": psnr - score_denoising(sigma=sigma),
        "covered": int(low <= np.mean((assessment.output - clean) ** 2) <= high),
        "width": 5 * np.log10(high / low) if low else np.inf,
    }


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
