"""The noise estimator's loss: the error of its description, and the cost of acting on it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.bundle.estimator_dataset import Target
from jaxsure.data import bands
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.noise.estimation.features import Features
from jaxsure.noise.estimation.network import NoisePrediction
from jaxsure.noise.estimation.profile import fit_lines
from jaxsure.noise.models.interpolation import GRID_SIZE, compute_hat_weights

# (noisy, curve, place, spectrum) to the output, as `InformedUNet` takes them.
type Denoiser = Callable[..., jax.Array]

_INDEX = {noise_property: index for index, noise_property in enumerate(NoiseProperty)}
# The cost of missing each property, where wrongly reporting it costs 1. A model that is wrongly
# simple differs little from the right one, while one that is wrongly general has no error estimate.
_MISS_COSTS = np.float32(
    [
        2
        if noise_property in NoiseProperty.CONSTANT | NoiseProperty.LINEAR | NoiseProperty.UNIFORM
        else 1
        for noise_property in NoiseProperty
    ]
)
# The cost of an error is linear in its MSE up to about this multiple of the reference.
_COST_KNEE = 8.0
# Until a denoiser measures it, denoising is assumed to remove this fraction of the variance.
_ASSUMED_REMOVED = 0.6
_DENOISING_WEIGHT = 2.0


def compute_loss(
    predictions: list[NoisePrediction],
    features: Features,
    target: Target,
    denoiser: Denoiser | None,
    clean_weight: float,
) -> jax.Array:
    """Returns the loss for one image, from the estimator's prediction at each iteration.

    The logit of `NoiseProperty.NOISY` decides whether to denoise. Its cross-entropy is weighted by
    the difference between the two actions' costs, so at the optimum it is positive exactly where
    denoising has the lower expected cost. With a `denoiser`, that cost is measured on a crop, and
    its gradient also trains the description. A clean image's costs are scaled by `clean_weight`.
    """
    *early, last = (_compute_description_loss(item, features, target) for item in predictions)
    prediction, is_noisy = predictions[-1], target.properties[_INDEX[NoiseProperty.NOISY]]
    logit, log_variance = (
        prediction.logits[_INDEX[NoiseProperty.NOISY]],
        _compute_log_variance(prediction, target),
    )
    denoising_loss = jnp.zeros(())
    if denoiser is None:
        removed = _ASSUMED_REMOVED * jnp.exp(log_variance - target.log_reference)
        regret = jnp.where(is_noisy, -_ASSUMED_REMOVED, _compute_cost(removed) + 0.1)
    else:
        output_cost, input_cost = _measure_costs(denoiser, prediction, features, target)
        # The constant keeps a clean image that denoising would hardly change reported as clean.
        regret = output_cost - input_cost + 0.1 * (1 - is_noisy)
        denoising_loss = jax.lax.stop_gradient(jax.nn.sigmoid(logit)) * output_cost
    regret = jax.lax.stop_gradient(regret)
    decision_loss = jnp.abs(regret) * optax.sigmoid_binary_cross_entropy(logit, regret < 0)
    action_loss = 1.5 * decision_loss + _DENOISING_WEIGHT * denoising_loss
    action_loss *= jnp.where(is_noisy, 1, clean_weight)
    return last + 0.15 * sum(early) + _is_joint(features, target) * action_loss


def _compute_description_loss(
    prediction: NoisePrediction, features: Features, target: Target
) -> jax.Array:
    """Sums absolute log errors, their negative log-likelihood, and classification losses."""

    def compute_gap(first: jax.Array, second: jax.Array, floor: jax.Array) -> jax.Array:
        """Errors far below `floor` do not matter to a denoiser."""
        return jnp.abs(jnp.logaddexp(first, floor) - jnp.logaddexp(second, floor))

    def compute_laplace_loss(error: jax.Array, log_scale: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(error) * jnp.exp(-log_scale) + log_scale

    channel_mask, is_noisy = features.channel_mask, target.properties[_INDEX[NoiseProperty.NOISY]]
    level, true_level = (_compute_log_variance(item, target) for item in (prediction, target))
    plane_weights = channel_mask * np.array([2, 1, 1])
    knot_weights = jnp.sqrt(
        target.knot_fractions / channel_mask.sum() + features.knot_weights.mean(axis=0) / 6
    )
    spectrum_gap = compute_gap(
        prediction.spectrum + level, target.spectrum + true_level, true_level - 5
    )
    curve_gap = compute_gap(prediction.variances, target.variances, true_level - 4)
    level_error = jnp.abs(level - true_level)
    description_loss = (
        spectrum_gap.mean(axis=1) @ plane_weights / plane_weights.sum()
        + 0.7 * jnp.sum(knot_weights * curve_gap) / knot_weights.sum()
        # Few images have a level that varies with position, so each of them has more weight.
        + (4 - 3.5 * target.properties[_INDEX[NoiseProperty.UNIFORM]])
        * jnp.abs(prediction.spatial_factor - target.spatial_factor).mean()
        # Steep near zero, as a predicted error needs the variance to a few percent.
        + 0.15 * jnp.log1p(level_error / 0.02)
    )

    knot_fractions = features.knot_weights.mean(axis=0) + 1e-6
    gains = fit_lines(target.knots, jnp.exp(prediction.variances), knot_fractions)[0]
    ratios = jnp.clip(gains / (target.gain + 1e-12), 0.02, 50)
    gain_error = jnp.abs(jnp.log(ratios)) @ channel_mask / channel_mask.sum()
    uncertainty_loss = compute_laplace_loss(level_error, prediction.variance_error)
    uncertainty_loss += (target.gain > 0) * compute_laplace_loss(gain_error, prediction.gain_error)

    entropy = optax.sigmoid_binary_cross_entropy(prediction.logits, target.properties)
    is_joint = _is_joint(features, target)
    property_weights = 0.3 * is_noisy * is_joint * jnp.where(target.properties, _MISS_COSTS, 1)
    property_weights = property_weights.at[_INDEX[NoiseProperty.NOISY]].set(0)
    property_weights = property_weights.at[_INDEX[NoiseProperty.COLOUR]].set(channel_mask[1])
    noise_loss = description_loss * (0.1 + 0.9 * is_noisy) + 0.1 * is_noisy * uncertainty_loss
    return is_joint * noise_loss + entropy @ property_weights


def _measure_costs(
    denoiser: Denoiser, prediction: NoisePrediction, features: Features, target: Target
) -> tuple[jax.Array, jax.Array]:
    """Returns the costs of denoising the crop under `prediction`, and of leaving it unchanged."""
    is_colour, log_variance = (
        features.channel_mask[1] > 0,
        _compute_log_variance(prediction, target),
    )
    spectrum = jnp.exp(prediction.spectrum).reshape(3, *bands.WHITE_SPECTRUM.shape)
    spectrum *= features.channel_mask[:, None, None]
    white_level = jnp.sum(spectrum * bands.FINE_BAND_WEIGHTS) / features.channel_mask.sum()
    is_white = prediction.logits[_INDEX[NoiseProperty.WHITE]] > 0
    spectrum = jnp.where(is_white, features.channel_mask[:, None, None], spectrum)
    sigma = jnp.sqrt(jnp.exp(log_variance) * jnp.where(is_white, white_level, 1))
    # A crop's knots may coincide in float16, where the curve's slope would be undefined.
    knots = target.knots / sigma + 1e-2 * np.arange(target.knots.shape[1])
    curve = jnp.stack([knots, jnp.exp(prediction.variances - log_variance)])
    row_weights, column_weights = compute_hat_weights(
        target.crop_position * (GRID_SIZE - 1), GRID_SIZE
    )
    factor = (
        row_weights
        @ jnp.exp(prediction.spatial_factor).reshape(GRID_SIZE, GRID_SIZE)
        @ column_weights
    )
    noisy = (target.crop_truth + target.crop_noise) / sigma
    output = sigma * denoiser(
        noisy,
        jnp.where(is_colour, curve, curve[:, :1]),
        jnp.full_like(noisy, factor),
        spectrum * jnp.where(is_colour, 1, 3),
    )
    errors = jnp.stack([output - target.crop_truth, target.crop_noise])
    costs = _compute_cost(jnp.mean(errors**2, (1, 2, 3)) * jnp.exp(-target.log_reference))
    return costs[0], costs[1]


def _compute_cost(relative_mse: jax.Array) -> jax.Array:
    return _COST_KNEE * jnp.log1p(relative_mse / _COST_KNEE)


def _compute_log_variance(description: NoisePrediction | Target, target: Target) -> jax.Array:
    """Returns the log of the mean variance over the image."""
    return jnp.log(
        jnp.sum(target.knot_fractions * jnp.exp(description.variances))
        / target.knot_fractions.sum()
    )


def _is_joint(features: Features, target: Target) -> jax.Array:
    """Returns 1 for a grey or an RGB image, and 0 for three channels that are fitted separately."""
    return jnp.maximum(
        target.properties[_INDEX[NoiseProperty.COLOUR]], 1 - features.channel_mask[1]
    )
