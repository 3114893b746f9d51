"""python -m experiments.denoising --flagfile=F --train=DIR --test=DIR,DIR --output=DIR

The paper's denoising comparison: DnCNN trained by MSE and by SURE for the same number of steps,
the default network, and BM3D. The directories hold clean images from 0 to 255. The training flags
describe DnCNN. Writes denoising.md and denoising.png.
"""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol, timing
from experiments.runs import get_run_path, launch_experiment, run_sweep
from jaxsure.api.progress import compute_psnr
from jaxsure.errors import require_choice
from jaxsure.program import Report, get_required_path
from jaxsure.program.recipe_flags import define_training_flags, parse_recipe

_METHODS = {
    "dncnn_mse": "DnCNN, MSE",
    "dncnn_sure": "DnCNN, SURE",
    "default": "Default, SURE",
    "bm3d": "BM3D",
}
_TIMED_SIZE = 512


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "train", None, "A directory of clean training images.", flag_values=flag_values
    )
    flags.DEFINE_list("test", None, "Directories of clean test images.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/denoising", "The directory for results.", flag_values=flag_values
    )
    flags.DEFINE_float("sigma", 25.0, "The noise to add.", flag_values=flag_values)
    flags.DEFINE_list("methods", list(_METHODS), "Which methods to run.", flag_values=flag_values)
    flags.DEFINE_float(
        "default_seconds", 300.0, "Training time of the default network.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "bm3d_sets",
        None,
        "Score BM3D, which is slow, on only this many test sets.",
        flag_values=flag_values,
    )
    define_training_flags(flag_values)


def run(flag_values: flags.FlagValues) -> Report:
    directory = Path(flag_values.output)
    for name in ("train", "test"):
        get_required_path(flag_values, name)
    tasks, example_paths = [], {}
    for method in flag_values.methods:
        require_choice("method", method, _METHODS)
        settings = {
            "method": method,
            "sigma": flag_values.sigma,
            "seed": flag_values.seed,
            "test": flag_values.test,
        }
        settings |= _get_budget(flag_values, method) | {"train": flag_values.train}
        if method.startswith("dncnn"):
            settings["recipe"] = " ".join(repr(parse_recipe(flag_values)).split())
        example_path = example_paths[_METHODS[method]] = get_run_path(flag_values, settings, ".npy")
        tasks.append(
            (settings, functools.partial(_evaluate_method, flag_values, method, example_path))
        )
    rows = run_sweep(flag_values, tasks)

    table = pd.DataFrame([{"Method": _METHODS[row["method"]], **row["table"]} for row in rows])
    protocol.publish_table(table, directory / "denoising.md")
    first_set = protocol.load_noisy_pairs(flag_values.test[0], flag_values.sigma, flag_values.seed)
    panels = {"Noisy": first_set.noisy[0]} | {
        name: np.load(path) for name, path in example_paths.items()
    }
    protocol.save_image_grid(
        [protocol.label_with_psnr(panels, first_set.clean[0])], directory / "denoising.png"
    )
    return {"sigma": flag_values.sigma, "runs": rows}


def _get_budget(flag_values: flags.FlagValues, method: str) -> Report:
    if method == "bm3d":
        return {"sets": flag_values.bm3d_sets}
    if method == "default":
        return {"seconds": flag_values.default_seconds}
    return {"seconds": flag_values.seconds, "steps": flag_values.steps}


def _evaluate_method(flag_values: flags.FlagValues, method: str, example_path: Path) -> Report:
    table: Report = {}
    model = None
    denoise: Callable[[np.ndarray], np.ndarray] = functools.partial(
        protocol.run_bm3d, sigma=flag_values.sigma
    )
    if method != "bm3d":
        pairs = protocol.load_noisy_pairs(flag_values.train, flag_values.sigma, flag_values.seed)
        model_path = example_path.with_suffix(".safetensors")
        start = time.monotonic()
        if method == "default":
            table["Peak memory, GB"] = _train_by_command(flag_values, pairs.noisy, model_path)
            model = jaxsure.load_model(model_path)
        else:
            model = jaxsure.train(
                pairs.noisy,
                flag_values.sigma,
                seed=flag_values.seed,
                recipe=parse_recipe(flag_values),
                clean=pairs.clean if method == "dncnn_mse" else None,
                **_get_budget(flag_values, method),
            )
            jaxsure.save_model(model, model_path)
        table["Training, s"] = time.monotonic() - start
        denoise = functools.partial(jaxsure.denoise, model=model)

    for directory in flag_values.test[: None if model else flag_values.bm3d_sets]:
        clean, noisy = protocol.load_noisy_pairs(directory, flag_values.sigma, flag_values.seed)
        outputs = [denoise(image) for image in noisy]
        name = Path(directory).name
        table[f"{name}, dB"] = np.mean(list(map(protocol.score_psnr, outputs, clean, strict=True)))
        if model and method == "default":
            predicted_mse = np.mean([jaxsure.assess(image, model).mse for image in noisy])
            true_mse = np.mean([np.mean((a - b) ** 2) for a, b in zip(outputs, clean, strict=True)])
            table[f"{name}, predicted − true, dB"] = compute_psnr(
                float(predicted_mse / true_mse), peak=1
            )
        if directory == flag_values.test[0]:
            np.save(example_path, outputs[0])
            timed_image = np.pad(noisy[-1], [(0, _TIMED_SIZE)] * 2 + [(0, 0)], "wrap")
    timed_image = timed_image[:_TIMED_SIZE, :_TIMED_SIZE]
    table["512×512, s"] = timing.time_warm_call(
        lambda: denoise(timed_image), repeats=9 if model else 1
    )
    return {"table": table}


def _train_by_command(
    flag_values: flags.FlagValues, noisy: list[np.ndarray], output: Path
) -> float:
    """Runs `jaxsure train` on the noisy files alone, and returns its peak memory in GB."""
    with tempfile.TemporaryDirectory() as directory:
        noisy_directory = protocol.save_images(noisy, Path(directory, "noisy"))
        options = {
            "sigma": flag_values.sigma,
            "seconds": flag_values.default_seconds,
            "seed": flag_values.seed,
        }
        arguments = [f"--{name}={value}" for name, value in (options | {"output": output}).items()]
        return timing.run_command(
            Path(directory, "cache"), "train", noisy_directory, "--overwrite", *arguments
        ).gigabytes


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
