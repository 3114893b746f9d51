"""The noise estimator's network. It trains in JAX, and runs in NumPy with nothing to compile.

The functions take NumPy or JAX arrays. The layer names are the tensor names in the weights file.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.data import bands
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.noise.estimation.features import Features

# `layer(name, x, size)` applies the affine layer of that name, which has `size` outputs.
type Layer = Callable[[str, np.ndarray, int], np.ndarray]

# For an image without noise, the training target is this fraction of the quiet blocks' energy.
NOISELESS_ENERGY_FRACTION = 0.3
# The factor on the last layer's outputs.
LOGIT_SCALE = 2
_ITERATION_COUNT = 3
_BLOCK_WIDTH, _CONTEXT_WIDTH = 80, 160
_HEAD_COUNT, _HEAD_WIDTH, _KNOT_WIDTH = 4, 20, 3


class NoisePrediction(NamedTuple):
    """The network's outputs. All but `logits` are logarithms, in the features' unit of variance.

    Attributes:
      spectrum: Each band's variance relative to a pixel's.
      variances: The variance at each brightness knot.
      spatial_factor: The factor at each point of the spatial grid.
      logits: One for each `NoiseProperty`, which is taken to hold if its logit is positive.
      variance_error: The mean absolute error of the log of the mean variance.
      gain_error: The mean absolute error of the log of the gain, under shot noise.
    """

    spectrum: Float[np.ndarray, "3 36"]
    variances: Float[np.ndarray, "3 8"]
    spatial_factor: Float[np.ndarray, "9"]
    logits: Float[np.ndarray, " properties"]
    variance_error: Float[np.ndarray, ""]
    gain_error: Float[np.ndarray, ""]


def predict_noise(
    layer: Layer, features: Features, final_only: bool = False
) -> list[NoisePrediction]:
    """Returns the prediction after each iteration, or if `final_only` after the last one.

    An iteration compares every block with the noise that the current estimate predicts there.
    Attention selects the blocks that contain only noise, and their excess corrects the estimate.
    """
    xp, mask = features.energies.__array_namespace__(), features.channel_mask[:, None]
    block_count = len(features.energies)
    band_weights = xp.asarray(bands.BAND_WEIGHTS.ravel(), dtype=xp.float32)

    def apply_hidden(name: str, x: np.ndarray, size: int) -> np.ndarray:
        x = layer(name, x, size)
        return x * (1 + x / xp.sqrt(1 + x * x)) / 2

    def flatten(*arrays: np.ndarray) -> np.ndarray:
        return xp.concatenate([array.ravel() for array in arrays])

    def compute_softmax(logits: np.ndarray) -> np.ndarray:
        weights = xp.exp(logits - logits.max(axis=0))
        return weights / weights.sum(axis=0)

    def pool_blocks(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Returns the mean of (..., N, V) inputs, and the log mass, under (..., N, K) weights."""
        mass = weights.sum(axis=-2)[..., None] + 1e-3
        return xp.concatenate([weights.swapaxes(-1, -2) @ inputs / mass, xp.log(mass) / 3], -1)

    def compute_block_variances(curve: np.ndarray, grid: np.ndarray) -> np.ndarray:
        by_brightness = xp.sum(features.knot_weights * xp.exp(curve), axis=(1, 2)) / mask.sum()
        return by_brightness * (features.grid_weights @ xp.exp(grid))

    spectrum = features.quiet_energies
    curve, grid = xp.zeros_like(features.knot_weights[0]), xp.zeros_like(features.grid_weights[0])
    context = apply_hidden("summary", flatten(features.summary, spectrum / 4), _CONTEXT_WIDTH)
    hidden = layer("statistics", features.statistics, _BLOCK_WIDTH)
    predictions = []
    for iteration in range(_ITERATION_COUNT):
        levels = xp.log(compute_block_variances(curve, grid))
        excess = xp.clip(features.energies - spectrum - levels[:, None, None], -8, 12) * mask
        inputs = xp.concatenate([excess.reshape(block_count, -1) / 2, levels[:, None], hidden], 1)
        hidden = apply_hidden("block", inputs, _BLOCK_WIDTH)
        hidden = hidden * (1 + layer("context", context, _BLOCK_WIDTH))
        hidden = hidden + apply_hidden("mix", hidden, _BLOCK_WIDTH)

        ratios = xp.exp(excess)
        band_logits = layer("by_band", hidden, excess[0].size).reshape(excess.shape)
        shift = xp.log(xp.sum(compute_softmax(band_logits - xp.log1p(ratios)) * ratios, axis=0))
        attention = compute_softmax(layer("focus", hidden, _HEAD_COUNT))
        head_inputs = hidden.reshape(block_count, _HEAD_COUNT, _HEAD_WIDTH)
        heads = xp.sum(attention[..., None] * head_inputs, axis=0)
        knot_inputs = layer("by_knot", hidden, 4 * _KNOT_WIDTH)
        knot_inputs = knot_inputs.reshape(block_count, 4, -1).swapaxes(0, 1)
        block_weights = compute_softmax(layer("trust", hidden, 1)) * block_count
        by_knot = pool_blocks(features.knot_weights.swapaxes(0, 1) * block_weights, knot_inputs[:3])
        by_knot = by_knot * mask[..., None]
        by_position = pool_blocks(features.grid_weights * block_weights, knot_inputs[3])

        pooled = by_knot, by_position, heads, hidden.mean(0)
        state = flatten(spectrum / 4, shift, curve, grid, *pooled, context)
        state = apply_hidden("gather", state, _CONTEXT_WIDTH)
        context = context + apply_hidden("think", state, _CONTEXT_WIDTH)
        spectrum_update = layer("spectrum", context, spectrum.size).reshape(3, -1)
        spectrum = (spectrum + shift + spectrum_update) * mask
        curve = curve + by_knot[..., 0] + layer("curve", context, curve.size).reshape(3, -1)
        curve = xp.clip(curve, -12, 12) * mask
        grid = xp.clip(grid + by_position[:, 0] / 4 + layer("place", context, grid.size), -3, 3)
        grid = grid - xp.log(xp.mean(features.grid_weights @ xp.exp(grid)))
        curve = (curve - xp.log(compute_block_variances(curve, grid).mean())) * mask

        spectrum = xp.clip(spectrum, -20, 20)
        if final_only and iteration < _ITERATION_COUNT - 1:
            continue
        log_variance = xp.log(xp.sum(xp.exp(spectrum) * band_weights * mask) / mask.sum())
        spectrum_shape = xp.clip(spectrum - log_variance, -2, 2) * mask
        summary = flatten(context, 2 * spectrum_shape, 2 * xp.clip(curve, -2, 2), 3 * grid)
        summary = apply_hidden("judge", summary, _CONTEXT_WIDTH)
        outputs = LOGIT_SCALE * layer("verdict", summary, len(NoiseProperty) + 2)
        logits, errors = outputs[:-2], outputs[-2:] - 2
        predictions.append(
            NoisePrediction(spectrum - log_variance, curve + log_variance, grid, logits, *errors)
        )
    return predictions
