"""Features of rounding and of JPEG compression, recovered from the pixels.

The quantisation table is estimated from the decoded image, and not read from a file's header, so
an array or a PNG made from a JPEG gives the same result as the JPEG itself.
"""

import functools

import numpy as np
import scipy.fft
from jaxtyping import Float, Int

from jaxsure.noise.estimation.reductions import average_pixels, compute_quantiles

JPEG_BLOCK_SIZE = 8
_JPEG_LUMA = np.array([0.299, 0.587, 0.114])
_MAX_SAMPLED_VALUES, _MAX_JPEG_BLOCKS = 8192, 512
_STEPS = np.arange(2, 49)
# Coefficient magnitudes are counted in bins of this width, in grey levels.
_BIN_WIDTH, _BIN_COUNT = 0.25, 640
_ORDERS = np.add.outer(np.arange(JPEG_BLOCK_SIZE), np.arange(JPEG_BLOCK_SIZE)).ravel()
# (4, 64): the coefficients in each group of rising frequency.
_GROUPS = np.array(
    [(low <= _ORDERS) & (high > _ORDERS) for low, high in ((1, 2), (2, 4), (4, 8), (8, 15))]
)


def measure_quantisation(
    pixels: Float[np.ndarray, "blocks channels 16 16"], sigma: float
) -> tuple[Float[np.ndarray, "blocks 3"], Float[np.ndarray, "11"]]:
    """Measures blocks whose corners lie at multiples of 8, relative to `sigma`.

    Returns:
      For each block, the fraction of JPEG coefficients that are zero, in three frequency groups.
      For the image, the step between grey levels, the strength of an 8×8 grid, and each group's
      quantisation step and confidence.
    """
    level_step = _estimate_level_step(pixels)
    if not level_step:
        return np.zeros((len(pixels), 3)), np.zeros(11)
    luma = np.einsum("ncij,c->nij", pixels, _JPEG_LUMA) if pixels.shape[1] == 3 else pixels[:, 0]
    luma = ((luma - average_pixels(luma)[:, None, None]) / level_step).astype(np.float32)
    (row, row_strength), (column, column_strength) = map(_find_grid, (luma, luma.mT))
    windows = np.lib.stride_tricks.sliding_window_view(luma, (JPEG_BLOCK_SIZE,) * 2, (1, 2))
    coefficients = scipy.fft.dctn(
        windows[:, row::JPEG_BLOCK_SIZE, column::JPEG_BLOCK_SIZE], axes=(3, 4), norm="ortho"
    )
    magnitudes = np.abs(coefficients).reshape(len(luma), -1, JPEG_BLOCK_SIZE**2)
    zero_fractions = (magnitudes < 1).mean(axis=1) @ (_GROUPS.T / _GROUPS.sum(axis=1))

    stride = -(-magnitudes[..., 0].size // _MAX_JPEG_BLOCKS)
    steps, confidences = estimate_table(magnitudes[::stride].reshape(-1, JPEG_BLOCK_SIZE**2))
    weights = _GROUPS[:3] * confidences**4
    log_steps = weights @ np.log1p(steps * level_step / sigma) / (weights.sum(axis=1) + 0.1)
    summary = [
        1,
        np.log(max(level_step / sigma, 0.003)) / 2 + 1,
        np.log1p(np.ptp(pixels) / level_step) / 2 - 2.5,
        3 * row_strength,
        3 * column_strength,
        *log_steps,
        *(2 * _GROUPS[:3] @ confidences / _GROUPS[:3].sum(axis=1)),
    ]
    return 2 * zero_fractions[:, 1:], np.array(summary)


def estimate_table(
    magnitudes: Float[np.ndarray, "blocks 64"],
) -> tuple[Int[np.ndarray, "64"], Float[np.ndarray, "64"]]:
    """Returns the quantisation step of each column of `magnitudes`, and a confidence from 0 to 1.

    The confidence is the mean of cos(2π·magnitude/step) over the coefficients that are not zero.
    """
    bins = np.minimum(magnitudes / _BIN_WIDTH, _BIN_COUNT - 1).astype(int)
    column_count = magnitudes.shape[1]
    histograms = np.bincount(
        (bins + _BIN_COUNT * np.arange(column_count)).ravel(), minlength=_BIN_COUNT * column_count
    ).reshape(column_count, -1)
    combs, supports = _build_combs()
    histograms = histograms.astype(np.float32)
    scores = (histograms @ combs) / (histograms @ supports + 6)
    return _STEPS[scores.argmax(axis=1)], scores.max(axis=1).clip(0)


@functools.cache
def _build_combs() -> tuple[Float[np.ndarray, "bins steps"], Float[np.ndarray, "bins steps"]]:
    """Returns each step's cosine, and 1 for the bins that it does not round to zero."""
    centres = (np.arange(_BIN_COUNT)[:, None] + 0.5) * _BIN_WIDTH
    supports = (centres > _STEPS / 2) & (centres < centres.max())
    return np.float32(supports * np.cos(2 * np.pi * centres / _STEPS)), np.float32(supports)


def _estimate_level_step(pixels: Float[np.ndarray, "blocks channels 16 16"]) -> float:
    """Returns the spacing of the values, or 0 if they do not lie on a grid."""
    gaps = np.diff(np.unique(pixels.ravel()[:: pixels.size // _MAX_SAMPLED_VALUES | 1]))
    if len(gaps) < 4:
        return 0.0
    step = float(compute_quantiles(gaps, 0.5))
    return step if np.mean(np.abs(gaps - step) < 0.02 * step) > 0.5 else 0.0


def _find_grid(luma: Float[np.ndarray, "blocks 16 16"]) -> tuple[int, float]:
    """Returns the row, modulo 8, with the largest step from the previous one, and its excess."""
    changes = np.abs(luma[:, 1:] - luma[:, :-1]).mean(axis=2)
    changes = np.mean(changes / (changes.mean(axis=1, keepdims=True) + 0.1), axis=0)
    phases = np.arange(1, len(changes) + 1) % JPEG_BLOCK_SIZE
    profile = np.bincount(phases, changes) / np.bincount(phases)
    return int(profile.argmax()), float(profile.max() - compute_quantiles(profile, 0.5))
