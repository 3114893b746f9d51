"""Shared by the examples: a photograph, a noisy copy of it, and a recipe that trains quickly."""

import numpy as np
import skimage.data
from jaxtyping import ArrayLike

import jaxsure

CLEAN = skimage.data.camera()[100:228, 200:328].astype(np.float32)
NOISY = CLEAN + 25 * np.random.default_rng(0).standard_normal(CLEAN.shape, np.float32)
SMALL = jaxsure.Recipe(jaxsure.UNet(width=12, levels=1), batch_size=4, patch_size=32)


def compute_mse(image: ArrayLike) -> float:
    """Returns the mean squared error against the clean photograph."""
    return float(np.mean((image - CLEAN) ** 2))
