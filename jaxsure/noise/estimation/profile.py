"""The general noise model of one image as arrays: the estimator's output and training target."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.data import bands
from jaxsure.data.colour import convert_to_opponent
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.noise.estimation.blocks import Blocks
from jaxsure.noise.models.interpolation import (
    GRID_SIZE,
    compute_grid_weights,
    compute_knot_weights,
)

type Curves = Float[np.ndarray, "channels 8"]
type Lines = tuple[Float[np.ndarray, " channels"], Float[np.ndarray, " channels"]]

_LIKELIHOOD_ITERATIONS = 4


class NoiseProfile(NamedTuple):
    """A pixel's variance as a curve over its brightness, times a factor for its position.

    Attributes:
      knots: The brightness values at which the curve is given.
      variances: The curve at the knots. It is linear between them, and constant beyond.
      knot_fractions: The fraction of the image that lies near each knot.
      spatial_factor: The factor from corner to corner of the image.
      spectrum: The variance in each band, relative to a pixel's. For three channels it is given
        in the opponent basis, which determines their covariance.
    """

    knots: Curves
    variances: Curves
    knot_fractions: Curves
    spatial_factor: Float[np.ndarray, "3 3"]
    spectrum: Float[np.ndarray, "channels 6 6"]

    @property
    def mean_variances(self) -> Float[np.ndarray, " channels"]:
        return np.sum(self.knot_fractions * self.variances, axis=1)

    def fit_lines(self) -> Lines:
        """Returns each channel's gain and intercept."""
        return fit_lines(self.knots, self.variances, self.knot_fractions)

    def simplify(self, properties: NoiseProperty) -> NoiseProfile:
        """Returns the closest profile that has `properties`."""
        profile = self
        if NoiseProperty.WHITE in properties:
            profile = profile._replace(spectrum=np.ones_like(self.spectrum))
        if NoiseProperty.UNIFORM in properties:
            profile = profile._replace(spatial_factor=np.ones_like(self.spatial_factor))
        if NoiseProperty.CONSTANT in properties:
            variances = self.mean_variances[:, None] * np.ones_like(self.variances)
            return profile._replace(variances=variances)
        if NoiseProperty.LINEAR in properties:
            gains, intercepts = self.fit_lines()
            return profile._replace(variances=gains[:, None] * self.knots + intercepts[:, None])
        return profile


def fit_lines(knots: Curves, variances: Curves, knot_fractions: Curves) -> Lines:
    """Returns the gains and intercepts with the least relative squared error, in NumPy or JAX.

    A curve that does not rise gets a gain of 0 and its mean variance as the intercept.
    """
    xp = variances.__array_namespace__()

    def average(curves: Curves, weights: Curves) -> Float[np.ndarray, "channels 1"]:
        return xp.sum(weights * curves, axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)

    means = average(variances, knot_fractions)
    weights = knot_fractions / (variances / means + 0.3) ** 2
    centres, heights = average(knots, weights), average(variances, weights)
    ranges = knots[:, -1:] - knots[:, :1]
    scales = xp.where(ranges > 0, ranges, 1)
    offsets = (knots - centres) / scales
    covariances = average(offsets * (variances - heights), weights)
    slopes = covariances / (average(offsets**2, weights) + 1e-12)
    is_rising = (slopes > 0) & (ranges > 0)
    gains = xp.where(is_rising, slopes / scales, 0)
    return gains[:, 0], xp.where(is_rising, heights - gains * centres, means)[:, 0]


def measure_profile(noisy: Blocks, truth: Blocks) -> NoiseProfile:
    """Returns the maximum-likelihood profile of `noisy` minus `truth`, as in a simulation."""
    noise = Blocks(noisy.pixels - truth.pixels, noisy.positions)
    knots, is_valid = noisy.compute_knots(), noisy.find_valid_cells()
    squares = np.mean(noise.cells**2, axis=3)
    epsilon = 1e-6 * np.mean(noise.pixels**2) + 1e-20
    weights = compute_knot_weights(truth.cell_means, knots) * is_valid[..., None]
    counts, grid_weights = weights.sum((0, 2)), compute_grid_weights(noisy.positions)

    variances, grid = np.full(knots.shape, squares.mean() + epsilon), np.ones(GRID_SIZE**2)
    for _ in range(_LIKELIHOOD_ITERATIONS):
        expected = np.einsum("ncsk,ck,n->ncs", weights, variances, grid_weights @ grid)
        ratios = squares / (expected + epsilon)
        variances *= (np.einsum("ncsk,ncs->ck", weights, ratios) + 1e-3) / (counts + 1e-3)
    ratios = squares / (np.einsum("ncsk,ck->ncs", weights, variances) + epsilon) * is_valid
    for _ in range(_LIKELIHOOD_ITERATIONS):
        ratio_sums = ratios.sum((1, 2)) / (grid_weights @ grid) @ grid_weights
        grid *= (ratio_sums + 16) / (is_valid.sum((1, 2)) @ grid_weights + 16)
    for curve, knot_counts in zip(variances, counts, strict=True):
        if len(supported := np.flatnonzero(knot_counts > min(2, knot_counts.max() / 2))):
            curve[:] = np.interp(np.arange(len(curve)), supported, curve[supported])

    planes = np.moveaxis(convert_to_opponent(np.moveaxis(noise.pixels, 1, -1)), -1, 1)
    spectrum = bands.compute_band_energies(planes).mean(axis=0) + epsilon
    spectrum /= np.mean(np.sum(spectrum * bands.BAND_WEIGHTS, axis=(1, 2)))
    fractions = (counts + 1e-6) / np.sum(counts + 1e-6, axis=1, keepdims=True)
    spatial_factor = grid.reshape(GRID_SIZE, GRID_SIZE)
    return NoiseProfile(knots, variances + epsilon, fractions, spatial_factor, spectrum)
