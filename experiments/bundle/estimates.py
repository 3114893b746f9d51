"""Scene estimates for the bundled denoiser's training, computed from noisy copies alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxsure
from jaxsure import compiler
from jaxsure.data.samples import add_noise
from jaxsure.io.checkpoints import compute_fingerprint
from jaxsure.io.files import write_atomically

# The noise in the one copy of each image, from 0 to 255. It is the lowest that the teacher handles.
COPY_SIGMA = 5.0
# Images are padded to multiples of this, so that a few compiled programs serve all sizes.
_PADDING_MULTIPLE = 256


class Estimate(NamedTuple):
    """An (H, W, C) image's one noisy copy, and the teacher's estimate of the scene from it."""

    noisy: np.ndarray
    scene: np.ndarray


class Teacher:
    """Adds noise to images and removes it with `model`. Results are cached in `directory`."""

    def __init__(self, model: jaxsure.Model, directory: Path, seed: int) -> None:
        self._directory, self._seed = directory / compute_fingerprint(model.variables)[:16], seed
        self._model = jax.device_put(jax.tree.map(np.float32, model))
        self._denoise = compiler.jit(lambda model, noisy: model(noisy, COPY_SIGMA))

    def estimate_scenes(self, images: Sequence[np.ndarray]) -> list[Estimate]:
        return [self._estimate_scene(add_noise(x, COPY_SIGMA, self._seed)) for x in images]

    def _estimate_scene(self, noisy: np.ndarray) -> Estimate:
        path = self._directory / f"{compute_fingerprint(noisy)[:16]}.npy"
        if not path.exists():
            padding = [(0, -size % _PADDING_MULTIPLE) for size in noisy.shape[:2]]
            padded = np.pad(noisy, [*padding, (0, 0)], "symmetric")
            scene = np.asarray(self._denoise(self._model, padded))
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, scene[: noisy.shape[0], : noisy.shape[1]])
        return Estimate(noisy, np.load(path))
