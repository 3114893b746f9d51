"""python -m experiments.stacks --data=DIR [--real=DIR] [--peer_python=PYTHON] --output=DIR

Scores and times the default command, with an empty compilation cache, on a volume and two movies,
and compares it with BM4D. --data contains t1.nii.gz, neurons.tif and drift.tif, each with a _clean
copy, and neurons_masks.npz. --real contains calcium.tif, two_photon.tif, dwi.nii.gz and dwi.bval,
which have no reference and are plotted with their residuals. Writes stacks.md and real.png.
"""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags
from jaxtyping import Float

import jaxsure
from experiments import protocol, timing
from experiments.runs import Task, launch_experiment, run_sweep
from jaxsure.io.images import read_images
from jaxsure.program import Report, get_required_path

# The true noise, which only BM4D receives. The movies are 100 + 20·Poisson + Gaussian(σ = 4).
_SHOT_NOISE = jaxsure.PoissonGaussian(20.0, 4.0**2 - 20 * 100)
_STACK_NOISES = {
    "t1.nii.gz": jaxsure.Gaussian(18.0),
    "neurons.tif": _SHOT_NOISE,
    "drift.tif": _SHOT_NOISE,
}


def define_flags(flag_values: flags.FlagValues) -> None:
    define_string = functools.partial(flags.DEFINE_string, flag_values=flag_values)
    define_string("data", None, "The directory of stacks with a reference.")
    define_string("real", None, "The directory of stacks without one.")
    define_string("peer_python", None, "An interpreter that has bm4d and dipy.")
    define_string("output", "runs/stacks", "The output directory.")


def run(flag_values: flags.FlagValues) -> Report:
    output_directory, peer_python = Path(flag_values.output), flag_values.peer_python
    if flag_values.real:
        _plot_real_stacks(Path(flag_values.real), peer_python, output_directory / "real.png")
        if not flag_values.data:
            return {}
    directory, weights = get_required_path(flag_values, "data"), protocol.hash_bundled_weights()
    tasks: list[Task] = [
        (
            {"weights": weights, "stack": name},
            functools.partial(_score_stack, directory / name, peer_python),
        )
        for name in _STACK_NOISES
    ]
    rows = run_sweep(flag_values, tasks)
    table = pd.DataFrame(rows).drop(columns="weights")
    protocol.publish_table(table, output_directory / "stacks.md")
    return {"runs": rows}


def _read_pixels(path: Path) -> np.ndarray:
    return read_images(path)[0].pixels.astype(np.float32)


def _score_stack(path: Path, peer_python: str | None) -> Report:
    noisy = _read_pixels(path)
    clean = _read_pixels(path.with_name(path.name.replace(".", "_clean.", 1)))

    def compute_rmse(output: np.ndarray) -> float:
        return float(np.sqrt(np.mean((output - clean) ** 2)))

    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, path.name)
        cost = timing.run_command(
            Path(directory, "cache"), "denoise", path, f"--output={output_path}"
        )
        output = _read_pixels(output_path)
    row: Report = {
        "input": compute_rmse(noisy),
        "jaxsure": compute_rmse(output),
        "jaxsure, s": cost.seconds,
    }
    if peer_python:
        noise, start = _STACK_NOISES[path.name], time.monotonic()
        forward, inverse = noise.normaliser(noisy)
        response = timing.run_peer(
            peer_python, "volumes", method="bm4d", noisy=forward(noisy), sigma=1.0
        )
        restored = inverse(response["output"]) + getattr(noise, "gain", 0) / 4
        row |= {"BM4D": compute_rmse(restored), "BM4D, s": time.monotonic() - start}
    if path.stem == "neurons":
        masks = np.load(path.with_name("neurons_masks.npz"))["masks"][1::2]
        row |= _measure_flashes(output, clean, masks)
    return row


def _measure_flashes(
    output: Float[np.ndarray, "frames height width"],
    clean: Float[np.ndarray, "frames height width"],
    masks: Float[np.ndarray, "cells height width"],
) -> Report:
    """Returns the fraction of each flash that is retained, and that leaks to adjacent frames."""
    retained, leaked = [], []
    for mask in masks > 0.5:
        traces = [movie[:, mask].mean(axis=1) for movie in (output, clean)]
        trace, true_trace = (series - np.median(series) for series in traces)
        for frame in np.flatnonzero(true_trace > true_trace.max() / 2):
            retained.append(trace[frame] / true_trace[frame])
            adjacent_errors = np.delete(trace - true_trace, frame)[max(frame - 1, 0) : frame + 1]
            leaked.extend(adjacent_errors / true_trace[frame])
    return {
        "flash retained, mean": float(np.mean(retained)),
        "flash retained, min": float(min(retained)),
        "flash leaked, mean": float(np.mean(leaked)),
        "flash leaked, max": float(max(leaked)),
    }


def _plot_real_stacks(directory: Path, peer_python: str | None, path: Path) -> None:
    rows = []
    for name in ("calcium.tif", "two_photon.tif"):
        noisy = _read_pixels(directory / name)
        middle = len(noisy) // 2
        rows.append(_create_panels(name, noisy[middle], jaxsure.denoise(noisy)[middle]))
    noisy, plane = _read_pixels(directory / "dwi.nii.gz"), np.s_[:, :, 16, 6]
    rows.append(_create_panels("dwi", noisy[plane], jaxsure.denoise(noisy, axes="XYZT")[plane]))
    if peer_python:
        b_values = np.loadtxt(directory / "dwi.bval")
        for method in ("mppca", "patch2self"):
            response = timing.run_peer(
                peer_python, "volumes", method=method, noisy=noisy, b_values=b_values
            )
            rows.append(_create_panels(f"dwi, {method}", noisy[plane], response["output"][plane]))
    protocol.save_image_grid(rows, path)


def _create_panels(name: str, noisy: np.ndarray, output: np.ndarray) -> dict[str, np.ndarray]:
    low, high = np.quantile(noisy, (0.002, 0.995))
    gain, residual = protocol.PEAK / (high - low), noisy - output
    return {
        name: gain * (noisy - low),
        "Denoised": gain * (output - low),
        f"Removed: {residual.std():.3g} RMS": protocol.PEAK * (0.5 + residual / residual.std() / 8),
    }


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run, cpu_only=True)
