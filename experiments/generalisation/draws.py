"""Seeded pairs of a scene and a noise, and the score of blind denoising on each."""

from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage

from experiments.baselines import compute_best_gaussian_rmse, compute_rmse
from experiments.generalisation.noises import INDEPENDENT_NOISES, NOISES
from experiments.generalisation.scenes import RANDOM_FIELD_SCENES, SCENES

# The two properties: no draw loses more than this, and this fraction beats the Gaussian filter.
MAX_LOSS_DB = 0.2
MIN_WIN_FRACTION = 0.95

# The noise level is log-uniform over this range, in grey levels of a scene that spans about 175.
_SIGMA_RANGE = (4.0, 40.0)
_SCENE_RANGE = (40.0, 215.0)
# Noise is identifiable if this fraction of its energy lies where its spectrum exceeds the scene's.
_MIN_EXPOSED_FRACTION = 0.25


class Draw(NamedTuple):
    scene: str
    noise: str
    clean: np.ndarray
    noisy: np.ndarray


class Score(NamedTuple):
    """The input's RMSE, and the output's PSNR minus that of the input and of the best filter."""

    input_rmse: float
    gain_db: float
    lead_db: float


def generate_draw(seed: int, index: int, size: int) -> Draw:
    """Scene kinds cycle with `index`. Draws whose noise the scene hides are rejected."""
    rng = np.random.default_rng([seed, index])
    scene = list(SCENES)[index % len(SCENES)]
    noise = str(rng.choice(list(INDEPENDENT_NOISES if scene in RANDOM_FIELD_SCENES else NOISES)))
    while True:
        clean = SCENES[scene](rng, size)
        clean = np.interp(clean, (clean.min(), clean.max()), _SCENE_RANGE)
        noisy = NOISES[noise](rng, clean, float(np.exp(rng.uniform(*np.log(_SIGMA_RANGE)))))
        if compute_exposed_fraction(clean, noisy - clean) >= _MIN_EXPOSED_FRACTION:
            break
    factor = rng.choice([2, 3]) if noise == "replicated" else 1
    source_indices = np.ix_(np.arange(size) // factor, np.arange(size) // factor)
    return Draw(scene, noise, *(x[source_indices].astype(np.float32) for x in (clean, noisy)))


def compute_exposed_fraction(clean: np.ndarray, noise: np.ndarray) -> float:
    """Returns the fraction of the noise's energy at frequencies where it exceeds the scene."""
    scene_power, noise_power = (
        scipy.ndimage.uniform_filter(scipy.fft.dctn(image, axes=(0, 1)) ** 2, 7, axes=(0, 1))
        for image in (clean - clean.mean((0, 1)), noise)
    )
    return float(noise_power[noise_power > scene_power].sum() / noise_power.sum())


def score_output(draw: Draw, output: np.ndarray) -> Score:
    input_rmse, output_rmse = (compute_rmse(image, draw.clean) for image in (draw.noisy, output))
    filter_rmse = compute_best_gaussian_rmse(draw.noisy, draw.clean, spatial_axes=(0, 1))
    gain_db, lead_db = 20 * np.log10(np.array([input_rmse, filter_rmse]) / output_rmse)
    return Score(input_rmse, float(gain_db), float(lead_db))
