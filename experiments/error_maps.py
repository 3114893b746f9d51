"""python -m experiments.error_maps --data=DIR --test=DIR [--images=N] --output=DIR

Compares `Reconstruction.error_maps` with the true squared error, on the cases and the data of
`experiments.sensors`. Both are smoothed by a Gaussian, and compared over the scored region. Writes
error_maps.md and error_maps.png.
"""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.ndimage
from absl import flags

import jaxsure
from experiments import protocol, sensors
from experiments.runs import get_run_path, launch_experiment, run_sweep
from jaxsure.errors import require_choice
from jaxsure.program import Report

# In pixels.
SMOOTHING_SIGMAS = (2, 4, 8)


def define_flags(flag_values: flags.FlagValues) -> None:
    sensors.define_flags(flag_values)
    flag_values.set_default("output", "runs/error_maps")


def run(flag_values: flags.FlagValues) -> Report:
    tasks = []
    preview_paths: dict[str, Path] = {}
    for name in flag_values.cases:
        require_choice("case", name, sensors.DEFAULT_CASES + sensors.BLOCK_CASES)
        for index, case in enumerate(sensors.create_cases(flag_values, name)):
            settings = {"case": name, "image": index, "seed": flag_values.seed}
            settings |= {"adapt": flag_values.adapt, "weights": protocol.hash_bundled_weights()}
            path = get_run_path(flag_values, settings, ".npy")
            tasks.append((settings, functools.partial(_score_case, flag_values, case, path)))
            preview_paths.setdefault(name, path)
    rows = run_sweep(flag_values, tasks)
    table = pd.DataFrame(rows).drop(columns=["image", "seed", "adapt", "weights"])
    means = table.groupby("case", sort=False).mean().reset_index()
    protocol.publish_table(means, Path(flag_values.output, "error_maps.md"))
    previews = {name: np.load(path) for name, path in preview_paths.items()}
    grid = [
        {f"{name}, {title}": maps[index] for name, maps in previews.items()}
        for index, title in enumerate(("true", "estimated"))
    ]
    protocol.save_image_grid(grid, Path(flag_values.output, "error_maps.png"))
    return {"runs": rows}


def _score_case(flag_values: flags.FlagValues, case: sensors.Case, preview_path: Path) -> Report:
    result = jaxsure.reconstruct(
        case.data, seed=flag_values.seed, seconds=flag_values.adapt, **case.options
    )
    image = result.images.reshape(case.truth.shape)
    maps = np.stack([(image - case.truth) ** 2, result.error_maps.reshape(image.shape)])
    true_mse, estimated_mse = (error_map[case.scored_region].mean() for error_map in maps)
    scores = {"PSNR, dB": case.score_psnr(image), "estimated/true": estimated_mse / true_mse}
    for sigma in SMOOTHING_SIGMAS:
        smoothed = scipy.ndimage.gaussian_filter(maps, sigma, axes=(1, 2))
        true, estimated = (error_map[case.scored_region].ravel() for error_map in smoothed)
        scores[f"correlation, σ = {sigma}"] = np.corrcoef(true, estimated)[0, 1]
    # White is three times the true RMS error.
    local_rmse = np.sqrt(scipy.ndimage.gaussian_filter(maps, 2, axes=(1, 2)))
    np.save(preview_path, local_rmse * protocol.PEAK / (3 * np.sqrt(true_mse)))
    return {name: float(score) for name, score in scores.items()}


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
