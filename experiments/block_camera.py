"""python -m experiments.block_camera --data=DIR [--output=DIR]

Reconstructs the real block-camera measurements that were published with ReconNet (Kulkarni et al.
2016), learning from them alone, or adapting the bundled model to them. There is no ground truth, so
a tenth of the matrix's rows are held_out, and each method is scored by how well it predicts them.
Writes block_camera.md and block_camera.png.
"""

import functools
from pathlib import Path

import einops
import numpy as np
import pandas as pd
import scipy.io
from absl import flags
from matplotlib.figure import Figure

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment
from jaxsure.program import Report, get_required_path
from jaxsure.report import plots

_BLOCK_SIZE = 33
# The scene covers 8×8 blocks of the mosaic, from this block row and column.
_FIRST_BLOCK = (9, 22)
_SCENE_BLOCKS = 8


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "data", None, "The directory of the camera's .mat files.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/block_camera", "The output directory.", flag_values=flag_values
    )
    flags.DEFINE_float("seconds", 60.0, "Training time.", flag_values=flag_values)


def run(flag_values: flags.FlagValues) -> Report:
    phi, y = _read_measurements(get_required_path(flag_values, "data"))
    held_out = np.random.default_rng(flag_values.seed).permutation(len(phi)) < round(len(phi) / 10)
    shape = (_SCENE_BLOCKS * _BLOCK_SIZE,) * 2
    measured = jaxsure.Measurements.from_matrix(y[:, ~held_out], phi[~held_out], shape, "F")
    inverse = y[:, ~held_out] @ np.linalg.pinv(phi[~held_out]).T
    axis_sizes = {"i": _SCENE_BLOCKS, "j": _SCENE_BLOCKS, "h": _BLOCK_SIZE}
    learn = functools.partial(
        jaxsure.reconstruct, measured, seconds=flag_values.seconds, seed=flag_values.seed
    )
    images = {
        "Pseudo-inverse": einops.rearrange(inverse, "(n i j) (w h) -> n (i h) (j w)", **axis_sizes),
        "Wavelet AMP": jaxsure.reconstruct(
            measured, jaxsure.WaveletThreshold(), iterations=30
        ).images,
        "LDAMP, SURE": learn(init="random").images,
        "Bundled, adapted": learn(init="bundled").images,
    }
    rows = []
    for name, stack in images.items():
        blocks = einops.rearrange(stack, "n (i h) (j w) -> (n i j) (w h)", **axis_sizes)
        error = np.sum((blocks @ phi[held_out].T - y[:, held_out]) ** 2)
        rows.append([name, 10 * np.log10(np.sum(y[:, held_out] ** 2) / error)])
    directory = Path(flag_values.output)
    table = pd.DataFrame(rows, columns=["Method", "Withheld signal over error, dB"])
    protocol.publish_table(table, directory / "block_camera.md")
    plots.save_figure(_draw_figure(images, len(measured)), directory / "block_camera.png", dpi=90)
    return {"withheld_db": dict(rows)}


def _draw_figure(images: dict[str, np.ndarray], scenes: int) -> Figure:
    figure = Figure((2 * scenes, 2.2 * len(images)), layout="constrained")
    grid = figure.subplots(len(images), scenes, squeeze=False)
    for row, (name, stack) in zip(grid, images.items(), strict=True):
        for axes, image in zip(row, stack, strict=True):
            low, high = np.percentile(image, (0.5, 99.5))
            plots.draw_image(axes, np.rot90(image), name, (low, high))
    return figure


def _read_measurements(directory: Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix, and the illuminated blocks' measurements by scene and block row."""

    def read_variable(path: Path) -> np.ndarray:
        return next(v for name, v in scipy.io.loadmat(path).items() if not name.startswith("_"))

    rows = 24 - read_variable(directory / "y_blk_ind.mat").ravel() - _FIRST_BLOCK[0]
    columns = read_variable(directory / "x_blk_ind.mat").ravel() - 1 - _FIRST_BLOCK[1]
    block_indices = np.flatnonzero(
        (rows >= 0) & (rows < _SCENE_BLOCKS) & (columns >= 0) & (columns < _SCENE_BLOCKS)
    )
    block_indices = block_indices[
        np.argsort(rows[block_indices] * _SCENE_BLOCKS + columns[block_indices])
    ]
    scenes = [
        read_variable(path)[block_indices] for path in sorted(directory.glob("*_cs_meas_0_10.mat"))
    ]
    return read_variable(directory / "phi_0_10_1089.mat"), np.concatenate(scenes)


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
