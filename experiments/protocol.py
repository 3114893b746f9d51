"""The scoring protocol: noise is drawn once per image, and PSNR is of the clipped output."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import jaxsure
from jaxsure.api.progress import compute_psnr
from jaxsure.data.samples import add_noise
from jaxsure.io.checkpoints import compute_fingerprint
from jaxsure.io.files import write_atomically
from jaxsure.jobs.inputs import ImageSource
from jaxsure.report import plots

PEAK = 255.0


class ImagePairs(NamedTuple):
    clean: list[np.ndarray]
    noisy: list[np.ndarray]


def load_clean_images(directory: str | Path) -> list[np.ndarray]:
    """Returns the (H, W, C) images of a directory or of tfds:NAME[:SPLIT], from 0 to 255."""
    return [
        frame.astype(np.float32)
        for stack in ImageSource.from_path(directory).iterate_stacks()
        for frame in stack
    ]


def load_noisy_pairs(directory: str | Path, sigma: float, seed: int) -> ImagePairs:
    """Each image's noise depends on that image and the seed alone, and is not clipped."""
    clean = load_clean_images(directory)
    return ImagePairs(clean, [add_noise(image, sigma, seed) for image in clean])


def measure_without_sigma(
    images: list[np.ndarray], operator: str, rate: float, sigma: float, seed: int
) -> jaxsure.Measurements:
    """Returns measurements with `sigma` removed, so that a method must estimate it."""
    measurements = jaxsure.measure(images, operator, rate=rate, sigma=sigma, seed=seed)
    return dataclasses.replace(measurements, sigma=None)


def score_psnr(output: np.ndarray, clean: np.ndarray) -> float:
    return compute_psnr(float(np.mean((np.clip(output.astype(float), 0, PEAK) - clean) ** 2)), PEAK)


def hash_bundled_weights() -> str:
    """Returns a hash of the bundled weights, which invalidates a sweep when they change."""
    directory = Path(jaxsure.__file__).parent / "weights"
    return compute_fingerprint(
        [np.fromfile(path, np.uint8) for path in sorted(directory.iterdir())]
    )


def save_images(images: Sequence[np.ndarray], directory: Path) -> Path:
    directory.mkdir()
    for index, image in enumerate(images):
        np.save(directory / f"{index:06}.npy", image)
    return directory


def label_with_psnr(images: Mapping[str, np.ndarray], clean: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{name}\n{score_psnr(image, clean):.2f} dB": image for name, image in images.items()}


def save_image_grid(rows: Sequence[Mapping[str, np.ndarray]], path: Path) -> None:
    figure = Figure((2.3 * len(rows[0]), 2.9 * len(rows) + 0.1), layout="constrained")
    for subfigure, images in zip(
        figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True
    ):
        plots.draw_image_row(subfigure, images)
    plots.save_figure(figure, path)


def publish_table(table: pd.DataFrame, path: Path) -> None:
    """Prints a table, and saves it as Markdown."""
    print(write_table(table, path))


def write_table(table: pd.DataFrame, path: Path) -> str:
    """Saves a table as Markdown, and returns that text."""
    text = table.astype(object).where(table.notna(), None).to_markdown(index=False, floatfmt=".3f")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n", encoding="utf-8")
    return text


def run_bm3d(image: np.ndarray, sigma: float, power: np.ndarray | None = None) -> np.ndarray:
    """Runs PyPI's BM3D, which is for non-commercial use, on an (H, W, C) image.

    `power` is the (H, W) spectrum of the noise, with a mean of 1, if it is not white.
    """
    import bm3d as peer

    vars(np).setdefault("trapz", np.trapezoid)  # For a spectrum, it calls this by its old name.
    denoise = peer.bm3d_rgb if image.shape[2] == 3 else peer.bm3d
    level = sigma / PEAK if power is None else power * power.size * (sigma / PEAK) ** 2
    return np.reshape(denoise(image / PEAK, level), image.shape) * PEAK


def get_bm3d_solver_arguments(solver: str) -> dict[str, Any]:
    """Returns the arguments of `reconstruct` that use BM3D as the solver's denoiser."""

    def denoise_on_host(r: jax.Array, sigma: jax.Array) -> np.ndarray:
        return run_bm3d(np.asarray(r)[..., None], float(sigma))[..., 0].astype(np.float32)

    def denoise(r: jax.Array, sigma: jax.Array) -> jax.Array:
        return jax.pure_callback(denoise_on_host, r, r, sigma, vmap_method="sequential")

    return {"model": denoise, "solver": solver, "estimator": jaxsure.MonteCarlo()}
