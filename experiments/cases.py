"""python -m experiments.cases --cases=DIR [--output=DIR]

Denoises the array `noisy` of each .npz file in DIR with default settings and the file's `axes`.
Files without that array are skipped. The truth is the array `truth`, or else `background` plus
the other arrays shaped like `noisy`. A case passes if its RMSE is below the file's `max_rmse`,
or without one, below that of the best Gaussian filter. Writes cases.md, and exits with status 1
if a case fails.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol
from experiments.baselines import compute_best_gaussian_rmse, compute_rmse
from experiments.runs import launch_experiment
from jaxsure.errors import JaxsureError, prefix_errors
from jaxsure.program import Report, get_required_path


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("cases", None, "A directory of .npz files.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/cases", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    directory, rows = get_required_path(flag_values, "cases"), []
    for path in sorted(directory.glob("*.npz")):
        with np.load(path) as arrays, prefix_errors(str(path)):
            if "noisy" in arrays:
                rows.append({"Case": path.stem} | _score_case(arrays))
    if not rows:
        raise JaxsureError(f"--cases={directory} has no .npz file with an array named noisy")
    protocol.publish_table(pd.DataFrame(rows), Path(flag_values.output, "cases.md"))
    return {"runs": rows, "failed": [row["Case"] for row in rows if not row["Passed"]]}


def _score_case(arrays: Mapping[str, np.ndarray]) -> Report:
    noisy, truth = arrays["noisy"], _assemble_truth(arrays)
    axes = str(arrays["axes"]) if "axes" in arrays else None
    output_rmse = compute_rmse(jaxsure.denoise(noisy, axes=axes), truth)
    spatial_axes = (axes.index("Y"), axes.index("X")) if axes else (-2, -1)
    time_axis = axes.index("T") if axes and "T" in axes else None
    filter_rmse = compute_best_gaussian_rmse(noisy, truth, spatial_axes, time_axis)
    max_rmse = float(arrays["max_rmse"]) if "max_rmse" in arrays else filter_rmse
    return {
        "Input RMSE": compute_rmse(noisy, truth),
        "Gaussian filter": filter_rmse,
        "jaxsure": output_rmse,
        "Limit": max_rmse,
        "Passed": output_rmse < max_rmse,
    }


def _assemble_truth(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    if "truth" in arrays:
        return arrays["truth"]
    if "background" not in arrays:
        raise JaxsureError("the file needs an array named truth or background")
    names = [name for name in arrays if name not in ("noisy", "background")]
    components = [arrays[name] for name in names if arrays[name].shape == arrays["noisy"].shape]
    return sum(components, start=arrays["background"])


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
