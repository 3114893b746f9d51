"""Correcting SURE on an image that trained the model, with the pixels that training held out.

SURE is optimistic on training pixels, and the held-out pixels are too few for an estimate of their
own. So a control denoiser, which was not trained on the data, is scored on all pixels. The held-out
pixels then only estimate the difference between the two, which has a much lower variance.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxsure.data.holdout import Holdout
from jaxsure.data.stacks import compute_digest
from jaxsure.data.tiling import Region
from jaxsure.divergence import Estimator, Probing
from jaxsure.inference.denoiser import Denoiser
from jaxsure.inference.model import Model

# The least number of held-out blocks from which to estimate the standard error of their mean.
MIN_BLOCK_COUNT = 8


def is_in_sample(denoiser: Denoiser) -> bool:
    """Returns whether any frame of the denoiser's stack was in its model's training set."""
    model = denoiser.model
    if model is None or not len(model.seen):
        return False
    return bool(np.isin([compute_digest(frame) for frame in denoiser.stack], model.seen).any())


def select_control_model(
    model: Model, estimator: Estimator, load_general_model: Callable[[], Model]
) -> Model:
    """Returns the general model if its errors resemble those of `model`; otherwise zero weights."""
    if model.white and isinstance(estimator, Probing):
        return load_general_model()
    return dataclasses.replace(model, variables=jax.tree.map(np.zeros_like, model.variables))


class HeldOutDifferences:
    """Accumulates a per-pixel difference over each held-out block of `block_size`² pixels."""

    def __init__(self, block_size: int, channel_count: int) -> None:
        self._block_size = block_size
        # For each tile, the sums of the differences and the numbers of values: (2, blocks, C).
        self._totals = [np.empty((2, 0, channel_count))]

    def add(
        self,
        frame: np.ndarray,
        region: Region,
        differences: Float[np.ndarray, "height width channels"],
        is_valid: Bool[np.ndarray, "height width channels"],
    ) -> None:
        """Adds `region` of `frame`, whose content determines the positions of the blocks."""
        size, top, left = self._block_size, region[0].start, region[1].start
        holdout = Holdout(size, Holdout.compute_phase(frame), (top, left))
        is_selected = is_valid & holdout.build_mask(is_valid.shape)[..., None]
        rows, columns, channels = np.nonzero(is_selected)
        block_keys = (rows + top) // size * 2**31 + (columns + left) // size
        unique_keys, blocks = np.unique(block_keys, return_inverse=True)
        totals = np.zeros((2, len(unique_keys), is_valid.shape[2]))
        np.add.at(totals[0], (blocks, channels), differences[is_selected])
        np.add.at(totals[1], (blocks, channels), 1)
        self._totals.append(totals)

    def estimate_mean(self, channels: slice) -> tuple[float, float] | None:
        """Returns the mean difference in `channels` and its variance; None with too few blocks."""
        sums, counts = np.concatenate(self._totals, axis=1)[..., channels].sum(axis=2)
        block_count = np.count_nonzero(counts)
        if block_count < MIN_BLOCK_COUNT:
            return None
        mean = sums.sum() / counts.sum()
        # The factor is that of a sample variance times the variance of Student's t.
        scatter = np.sum((sums - mean * counts) ** 2) * block_count / (block_count - 3)
        return float(mean), float(scatter / counts.sum() ** 2)
