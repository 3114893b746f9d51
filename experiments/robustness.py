"""python -m experiments.robustness --test=DIR --output=DIR

On a directory of clean grey images from 0 to 255, measures the error of the estimated σ and gain
(fit.md), and the result of `denoise` with default settings under many kinds of noise (kinds.md).
Then measures how much it changes the clean images of --clean, their crops, and line art (clean.md).
"""

import functools
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags

import jaxsure
from experiments import protocol
from experiments.bundle import drawings
from experiments.bundle.scenes import draw_crop
from experiments.corruptions import CORRUPTIONS, corrupt_image
from experiments.runs import Task, launch_experiment, parse_number_list, run_sweep
from jaxsure.api.progress import compute_psnr
from jaxsure.data.samples import add_noise, crop_center
from jaxsure.program import Report, get_required_path

_PEDESTAL, _READ_NOISE = 100, 5
_LINE_ART, _CROPS_PER_IMAGE = "line art", 3


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("test", None, "A directory of clean grey images.", flag_values=flag_values)
    flags.DEFINE_list(
        "sigmas", ["15", "25", "50"], "Levels of Gaussian noise to fit.", flag_values=flag_values
    )
    flags.DEFINE_list(
        "gains",
        ["2", "8", "32"],
        "Gains of Poisson-Gaussian noise to fit.",
        flag_values=flag_values,
    )
    flags.DEFINE_list(
        "kinds",
        list(CORRUPTIONS),
        "Kinds of noise to remove, each from a different image.",
        flag_values=flag_values,
    )
    flags.DEFINE_list(
        "clean",
        [],
        "Directories of clean grey or colour images, which should not change.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "side", 256, "The size of the central crop for --kinds.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/robustness", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    clean = [
        image[..., 0]
        for image in protocol.load_clean_images(get_required_path(flag_values, "test"))
    ]
    common = {name: flag_values[name].value for name in ("test", "seed", "side")}
    common["weights"] = protocol.hash_bundled_weights()
    fits: list[Task] = [
        (
            common | {"of": name, "true": x},
            functools.partial(_score_fits, clean, name, x, flag_values.seed),
        )
        for name in ("sigma", "gain")
        for x in parse_number_list(flag_values, f"{name}s", float)
    ]
    kinds: list[Task] = []
    for index, kind in enumerate(flag_values.kinds):
        image = crop_center(
            clean[index % len(clean)][None], (flag_values.side,) * 2, flag_values.test
        )[0]
        settings = common | {"kind": kind, "image": index}
        kinds.append((settings, functools.partial(_score_denoising, image, kind, flag_values.seed)))
    clean_sets = [*flag_values.clean, _LINE_ART] if flag_values.clean else []
    clean_tasks: list[Task] = [
        (
            common | {"images": Path(name).name, "crop": crop_size},
            functools.partial(_score_clean_images, name, crop_size, flag_values.seed),
        )
        for name in clean_sets
        for crop_size in (None, 128, 64)
    ]
    parts = {"fit": fits, "kinds": kinds, "clean": clean_tasks}
    rows = run_sweep(flag_values, [task for tasks in parts.values() for task in tasks])
    remaining = iter(rows)
    for name, tasks in parts.items():
        table = pd.DataFrame(itertools.islice(remaining, len(tasks)))
        table = table.drop(columns=list(common), errors="ignore")
        protocol.publish_table(table, Path(flag_values.output, f"{name}.md"))
    return {"runs": rows}


def _score_fits(clean: list[np.ndarray], name: str, true_value: float, seed: int) -> Report:
    rng = np.random.default_rng(seed)
    if name == "sigma":
        noisy = [add_noise(x, true_value, seed) for x in clean]
    else:
        noisy = [
            true_value * rng.poisson(x / true_value) + rng.normal(_PEDESTAL, _READ_NOISE, x.shape)
            for x in clean
        ]
    fits = [jaxsure.fit_noise(images).channels[0] for images in [noisy, *([y] for y in noisy)]]
    estimates = [fit.sigma_or_bound if name == "sigma" else fit.gain for fit in fits]
    pooled, *errors = (100 * (estimate / true_value - 1) for estimate in estimates)
    return {
        "together, %": pooled,
        "median alone, %": np.median(np.abs(errors)),
        "90th percentile, %": np.quantile(np.abs(errors), 0.9),
        "worst, %": np.abs(errors).max(),
        "not taken as Gaussian": sum(bool(fit.departure) for fit in fits[1:]),
    }


def _score_denoising(clean: np.ndarray, kind: str, seed: int) -> Report:
    y = corrupt_image(kind, clean, seed)
    errors = [np.mean((x - clean) ** 2) for x in (y, jaxsure.denoise(y, seed=seed, progress=False))]
    description = jaxsure.fit_noise(y).describe()
    return {"input MSE": float(errors[0]), "output MSE": float(errors[1]), "fit": description}


def _score_clean_images(name: str, crop_size: int | None, seed: int) -> Report:
    rng = np.random.default_rng([seed, 11])
    if name == _LINE_ART:
        images = [np.rint(255 * drawings.draw_line_art(rng, 256))[..., None] for _ in range(30)]
    else:
        images = protocol.load_clean_images(name)
    if crop_size:
        images = [
            draw_crop(rng, image, crop_size) for image in images for _ in range(_CROPS_PER_IMAGE)
        ]
    errors = np.array([np.mean((jaxsure.denoise(image) - image) ** 2) for image in images], float)
    return {
        "count": len(images),
        "changed": int(np.count_nonzero(errors)),
        "under 40 dB": int(np.sum(errors > protocol.PEAK**2 / 1e4)),
        "worst, dB": compute_psnr(errors.max(), protocol.PEAK),
    }


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
