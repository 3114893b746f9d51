"""The noise estimator's input features, which are invariant to an image's units and offset."""

from typing import NamedTuple

import einops
import numpy as np
import scipy.fft
from jaxtyping import Float

from jaxsure.data import bands
from jaxsure.data.bands import BLOCK_SIZE
from jaxsure.data.colour import convert_to_opponent
from jaxsure.noise.estimation.blocks import Blocks
from jaxsure.noise.estimation.quantisation import measure_quantisation
from jaxsure.noise.estimation.reductions import average_pixels, compute_quantiles
from jaxsure.noise.models.interpolation import (
    KNOT_COUNT,
    compute_grid_weights,
    compute_knot_weights,
)

type Planes = Float[np.ndarray, "blocks channels 16 16"]
type PlaneFeature = Float[np.ndarray, "blocks channels"]

# The largest number of blocks in a training example. More do not lower the predicted uncertainty.
MAX_TRAINING_BLOCKS = 128
# Relative to the unit variance. It keeps logarithms finite where a block has no detail.
_EPSILON = 1e-5
_KNOT_RANKS = np.linspace(-1, 1, KNOT_COUNT)
_SIGNS = np.float32(-1) ** np.arange(BLOCK_SIZE, dtype=np.float32)
# Alternating columns, rows and both, by the band that contains each pattern.
_MOSAIC_PATTERNS = {(0, -1): _SIGNS, (-1, 0): _SIGNS[:, None], (-1, -1): np.outer(_SIGNS, _SIGNS)}
_HANN = np.sin(np.pi * (np.arange(BLOCK_SIZE, dtype=np.float32) + 0.5) / BLOCK_SIZE) ** 2
_WINDOW = np.outer(_HANN, _HANN) / np.sum(_HANN**2)
# Each frequency of a block's real FFT, in cycles per block, and (frequencies, 4) ring averages.
_RADII = np.hypot(np.fft.fftfreq(BLOCK_SIZE)[:, None], np.fft.rfftfreq(BLOCK_SIZE)) * BLOCK_SIZE
_RINGS = np.float32(np.digitize(_RADII.ravel(), (1.2, 3.2, 5.5, 8))[:, None] == np.arange(1, 5))
_RINGS /= _RINGS.sum(axis=0)


class Features(NamedTuple):
    """The features of one image. A grey image has zeros in its second and third channel.

    Attributes:
      energies: The log energy in each band of each opponent plane.
      statistics: Measures of how each block differs from stationary Gaussian noise.
      knot_weights: Each block's interpolation weights on the brightness knots.
      grid_weights: Each block's interpolation weights on the spatial grid.
      quiet_energies: The log of the 20th percentile of the energies, which is the initial estimate.
      summary: Features of the whole image.
      channel_mask: 1 for each channel that the image has.
    """

    energies: Float[np.ndarray, "blocks 3 36"]
    statistics: Float[np.ndarray, "blocks statistics"]
    knot_weights: Float[np.ndarray, "blocks 3 8"]
    grid_weights: Float[np.ndarray, "blocks 9"]
    quiet_energies: Float[np.ndarray, "3 36"]
    summary: Float[np.ndarray, " summary"]
    channel_mask: Float[np.ndarray, "3"]


def extract_features(
    blocks: Blocks, varying_fraction: float
) -> tuple[Features, Float[np.ndarray, "channels 8"], float]:
    """Returns the features, the brightness knots, and the features' unit of variance.

    That unit is the 25th percentile of the variance within a block.

    Args:
      blocks: Blocks of one or three channels, none of which is constant or has missing values.
      varying_fraction: The fraction of the image's blocks that are not constant.
    """
    means, knots = average_pixels(blocks.pixels), blocks.compute_knots()
    block_count, channel_count = means.shape
    is_valid = blocks.find_valid_cells()
    detail = blocks.pixels - means[..., None, None]
    peak = np.abs(detail).max()
    detail /= peak
    block_variances = average_pixels(detail**2).sum(axis=1) / channel_count
    relative_variance = float(compute_quantiles(block_variances, 0.25) + 1e-16)
    detail = (detail / relative_variance**0.5).astype(np.float32)
    unit_variance = relative_variance * peak**2
    unit_sigma = unit_variance**0.5
    planes = convert_to_opponent(detail.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    planes = np.ascontiguousarray(planes)  # Reductions over strided pixels are much slower.

    energies = bands.compute_band_energies(planes)
    # A block's mean carries no information on the noise, so the adjacent bands replace it.
    energies[..., 0, 0] = energies[..., :2, :2].sum((-2, -1)) / 3
    log_energies = np.log(energies + _EPSILON).reshape(*means.shape, -1)
    weights = compute_knot_weights(blocks.cell_means, knots) * is_valid[..., None]
    weights = (weights.sum(axis=2) + 1e-3 / KNOT_COUNT) / (is_valid.sum(axis=2)[..., None] + 1e-3)

    plane_features = [
        *_measure_distribution(planes),
        *_measure_repeats(blocks),
        *_measure_mosaic_patterns(planes, energies),
        weights @ _KNOT_RANKS,
        np.arcsinh((means - knots[:, 0]) / unit_sigma) / 3,
        is_valid.mean(axis=2),
    ]
    plane_statistics = np.array(plane_features).transpose(1, 2, 0)
    zero_fractions, quantisation = measure_quantisation(blocks.pixels, unit_sigma)
    statistics = [
        _pad_to_three_channels(plane_statistics, axis=1).reshape(block_count, -1),
        _measure_periodicity(planes[:, 0], energies[:, 0]),
        zero_fractions,
    ]
    knot_offsets = (knots - knots[:, :1]) / unit_sigma
    channel_features = [
        knot_offsets / (knot_offsets[:, -1:] + 1e-3),
        np.arcsinh(knot_offsets) / 3,
        weights.mean(axis=0) * 4,
        np.log(compute_quantiles(average_pixels(detail**2), 0.25) + _EPSILON)[:, None] / 4,
    ]
    image_features = [
        np.log(min(block_count, MAX_TRAINING_BLOCKS) / MAX_TRAINING_BLOCKS) / 2,
        varying_fraction,
        channel_count == 3,
        *_measure_channel_correlation(blocks),
        *quantisation,
    ]
    features = Features(
        _pad_to_three_channels(log_energies, axis=1),
        np.column_stack(statistics),
        _pad_to_three_channels(weights, axis=1),
        compute_grid_weights(blocks.positions),
        _pad_to_three_channels(np.log(compute_quantiles(np.exp(log_energies), 0.2))),
        np.append(_pad_to_three_channels(np.concatenate(channel_features, axis=1)), image_features),
        _pad_to_three_channels(np.ones(channel_count)),
    )
    return Features(*(field.astype(np.float32) for field in features)), knots, unit_variance


def _measure_distribution(planes: Planes) -> list[PlaneFeature]:
    """Returns six statistics of the Laplacian, at full and at half resolution.

    They are its skewness, kurtosis, mean magnitude, stationarity, diagonal orientation, and
    correlation with the adjacent plane.
    """
    features = []
    halved: np.ndarray = sum(planes[..., i::2, j::2] for i in range(2) for j in range(2)) / 2
    for x in (planes, halved):
        above, below = x[..., :-2, 1:-1], x[..., 2:, 1:-1]
        left, right = x[..., 1:-1, :-2], x[..., 1:-1, 2:]
        laplacian = x[..., 1:-1, 1:-1] - (above + below + left + right) / 4
        laplacian /= np.sqrt(average_pixels(laplacian * laplacian) + _EPSILON)[..., None, None]
        squares = laplacian * laplacian
        half = squares.shape[2] // 2
        quadrants = squares.reshape(*x.shape[:2], 2, half, 2, half).sum((3, 5)) / half**2
        vertical, horizontal = below - above, right - left
        gradient_energy = average_pixels(vertical * vertical + horizontal * horizontal)
        features += [
            np.arcsinh(2 * average_pixels(squares * laplacian)),
            np.log(average_pixels(squares * squares) / 3 + 0.1),
            5 * np.maximum(average_pixels(np.abs(laplacian)) - 0.8, -0.4),
            np.log(quadrants.min((2, 3)) + 0.02) + 0.5,
            4 * np.abs(average_pixels(vertical * horizontal)) / (gradient_energy + _EPSILON),
            2 * _correlate_planes(laplacian),
        ]
    return features


def _correlate_planes(planes: Float[np.ndarray, "blocks channels height width"]) -> PlaneFeature:
    """Returns the mean product of each plane with the previous one, or 0 for a single plane."""
    if planes.shape[1] == 1:
        return np.zeros(planes.shape[:2], planes.dtype)
    return average_pixels(planes * planes[:, [2, 0, 1]])


def _measure_periodicity(
    planes: Float[np.ndarray, "blocks 16 16"], energies: Float[np.ndarray, "blocks 6 6"]
) -> Float[np.ndarray, "blocks 12"]:
    """Returns features that distinguish a lattice or particles from noise.

    They are the flatness of the windowed spectrum in four rings, its floor in each relative to the
    finest band's energy, the height of its peak, and three moments of the values.
    """
    power = np.abs(scipy.fft.rfft2(planes * _WINDOW)).reshape(len(planes), -1) ** 2 + _EPSILON
    # The mean log of an exponential variable is below the log of its mean by Euler's constant.
    floors = np.log(power) @ _RINGS + np.euler_gamma
    flatness = floors - np.log(power @ _RINGS)
    depths = (floors - np.log(energies[:, -1, -1:] + _EPSILON)) / [4, 3, 2, 1]
    peaks = np.log(power[:, _RADII.ravel() > 1.2].max(axis=1) / power.mean(axis=1)) - 2
    standardised = planes / np.sqrt(average_pixels(planes * planes) + _EPSILON)[:, None, None]
    squares = standardised * standardised
    moments = [
        np.arcsinh(2 * average_pixels(squares * standardised)),
        2 * np.log(average_pixels(squares * squares) / 3 + 0.1),
        5 * np.maximum(average_pixels(np.abs(standardised)) - 0.8, -0.4),
    ]
    return np.column_stack([flatness.clip(-4), depths.clip(-4, 4), peaks.clip(-3), *moments])


def _measure_repeats(blocks: Blocks) -> list[PlaneFeature]:
    """Returns how often a value equals the minimum, the maximum, and each of two neighbours."""
    pixels = blocks.pixels
    masks = [
        pixels == pixels.min((0, 2, 3), keepdims=True),
        pixels == pixels.max((0, 2, 3), keepdims=True),
        pixels[:, :, 1:] == pixels[:, :, :-1],
        pixels[..., 1:] == pixels[..., :-1],
    ]
    return [2 * np.sqrt(average_pixels(mask)) for mask in masks]


def _measure_mosaic_patterns(
    planes: Planes, energies: Float[np.ndarray, "blocks channels 6 6"]
) -> list[PlaneFeature]:
    """Returns the power of alternating columns, rows and both, relative to their bands' energy."""
    features = []
    for band, pattern in _MOSAIC_PATTERNS.items():
        power = (BLOCK_SIZE * average_pixels(planes * pattern)) ** 2
        features.append(np.log1p(power / (energies[..., *band] + _EPSILON)) / 2)
    return features


def _measure_channel_correlation(blocks: Blocks) -> Float[np.ndarray, "3"]:
    """Returns the correlation of the coarse structure within blocks, for each pair of channels."""
    cells = blocks.cell_means
    cells = einops.rearrange(cells - cells.mean(axis=2, keepdims=True), "n c s -> c (n s)")
    cells /= np.linalg.norm(cells, axis=1, keepdims=True) + np.finfo(float).tiny
    return _pad_to_three_channels(np.sum(cells * cells[np.arange(len(cells)) - 1], axis=1))


def _pad_to_three_channels(array: np.ndarray, axis: int = 0) -> np.ndarray:
    if array.shape[axis] == 3:
        return array
    zeros = np.zeros(array.shape, array.dtype)
    return np.concatenate([array, zeros, zeros], axis)
