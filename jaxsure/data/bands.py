"""Power spectra as variances in 6×6 bands of a 16×16 discrete cosine transform (DCT)."""

import numpy as np
import scipy.fft
from jaxtyping import Float, Int

BLOCK_SIZE = 16
_BAND_EDGES = (0, 1, 2, 4, 7, 11, 16)
BAND_COUNT = len(_BAND_EDGES) - 1
_BAND_WIDTHS = np.diff(_BAND_EDGES)
_BAND_CENTRES = _BAND_EDGES[:-1] + (_BAND_WIDTHS - 1) / 2
# Each band's fraction of a block's coefficients, which is its weight in a pixel's variance.
BAND_WEIGHTS = np.outer(_BAND_WIDTHS, _BAND_WIDTHS) / BLOCK_SIZE**2
# The same weights times squared frequency, normalised. Every band measures white noise, but the
# fine bands contain the least signal.
FINE_BAND_WEIGHTS = BAND_WEIGHTS * np.add.outer(_BAND_CENTRES**2, _BAND_CENTRES**2)
FINE_BAND_WEIGHTS /= FINE_BAND_WEIGHTS.sum()
WHITE_SPECTRUM = np.ones((BAND_COUNT, BAND_COUNT))
_DCT_BASIS = scipy.fft.dct(np.eye(BLOCK_SIZE), axis=0, norm="ortho")
_LAGS = np.arange(1 - BLOCK_SIZE, BLOCK_SIZE)


def compute_band_energies(blocks: Float[np.ndarray, "... 16 16"]) -> Float[np.ndarray, "... 6 6"]:
    """Returns the mean squared DCT coefficient in each band."""
    squares = scipy.fft.dctn(blocks, axes=(-2, -1), norm="ortho") ** 2
    for axis in (-2, -1):
        squares = np.add.reduceat(squares, _BAND_EDGES[:-1], axis=axis)
    return squares / (BAND_WEIGHTS * BLOCK_SIZE**2).astype(squares.dtype)


def get_band_indices(length: int) -> Int[np.ndarray, " length"]:
    """Returns the band of each DCT coefficient along an axis of `length` pixels."""
    return np.searchsorted(_BAND_EDGES, np.arange(length) * BLOCK_SIZE / length, "right") - 1


def convert_to_correlation(
    spectrum: Float[np.ndarray, "... 6 6"],
) -> Float[np.ndarray, "... 31 31"]:
    """Returns the autocovariance of `spectrum`, by row and column lag."""
    by_lag = _compute_band_autocorrelations() / (BLOCK_SIZE - np.abs(_LAGS)) * _BAND_WIDTHS[:, None]
    return np.einsum("...ij,ia,jb->...ab", spectrum, by_lag, by_lag)


def convert_to_spectrum(correlation: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "6 6"]:
    """Returns the spectrum of noise whose autocorrelation has lag 0 at its centre."""
    padded = np.pad(correlation, BLOCK_SIZE)
    row, column = np.array(correlation.shape) // 2 + BLOCK_SIZE
    by_lag = _compute_band_autocorrelations()
    cropped = padded[np.ix_(row + _LAGS, column + _LAGS)]
    return np.maximum(np.einsum("ab,ia,jb->ij", cropped, by_lag, by_lag), 0)


def _compute_band_autocorrelations() -> Float[np.ndarray, "6 31"]:
    """Returns the mean autocorrelation of each band's basis functions along one axis."""
    products = np.array([np.correlate(cosine, cosine, "full") for cosine in _DCT_BASIS])
    return np.add.reduceat(products, _BAND_EDGES[:-1]) / _BAND_WIDTHS[:, None]
