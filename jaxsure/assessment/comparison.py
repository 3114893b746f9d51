"""The gain of a model over a general one, on the pixels that were held out from its training."""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from jaxsure.assessment.holdout_correction import HeldOutDifferences, is_in_sample
from jaxsure.assessment.interval import ErrorEstimate, RiskTotals
from jaxsure.assessment.sampling import draw_samples
from jaxsure.divergence.probes import NORMAL_95
from jaxsure.errors import require_seed
from jaxsure.inference.capabilities import explain_missing_prediction, is_sure_exact_for_shot_noise
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.inference.factory import create_denoiser
from jaxsure.inference.model import Model
from jaxsure.inference.tiled import TILE_SIZE

# The limit on the values that each model denoises. About 6% of them were held out.
_MAX_VALUE_COUNT = 2**20
# The interval in decibels is computed on a grid of this many quantiles of each estimate.
_QUANTILE_COUNT = 200


class ModelGain(NamedTuple):
    """The improvement of a model over a general one. It is negative if the model is worse.

    Attributes:
      mse_reduction: The general model's MSE minus the model's, in the data's units squared.
      interval: Its 95% confidence interval.
      decibels: The gain in PSNR; None if either estimated MSE is not positive.
      interval_decibels: Its 95% interval, which includes the uncertainty of the MSE itself.
    """

    mse_reduction: float
    interval: tuple[float, float]
    decibels: float | None
    interval_decibels: tuple[float, float] | None

    @property
    def is_better(self) -> bool:
        """Whether the model is significantly better."""
        return self.interval[0] > 0

    @property
    def is_worse(self) -> bool:
        """Whether the model is significantly worse."""
        return self.interval[1] < 0

    def to_json(self) -> dict[str, object]:
        return {
            "mse_reduction": self.mse_reduction,
            "interval": list(self.interval),
            "decibels": self.decibels,
            "interval_decibels": self.interval_decibels and list(self.interval_decibels),
            "is_better": self.is_better,
            "is_worse": self.is_worse,
        }


def measure_gain(denoiser: Denoiser, general_model: Model, seed: int = 0) -> ModelGain | None:
    """Compares SURE for `denoiser` and for `general_model`, on a bounded sample of the stack.

    The general model is applied as `denoise` applies it, with neighbouring frames if there are any.

    Returns:
      None if the denoiser's model was not trained on this stack, if SURE does not hold for both
      models, or if the sample has too few held-out blocks.
    """
    require_seed(seed)
    model, stack = denoiser.model, denoiser.stack
    if model is None or model.holdout_side is None or not is_in_sample(denoiser):
        return None
    if stack.outlier_counts.removed:
        return None
    differences = HeldOutDifferences(model.holdout_side, stack.shape[2])
    general_totals, difference_totals = RiskTotals(), RiskTotals()
    is_exact = is_sure_exact_for_shot_noise(general_model.traits)
    for sample in draw_samples(denoiser, _MAX_VALUE_COUNT, TILE_SIZE, np.random.default_rng(seed)):
        noise = sample.denoiser.noise
        if any(explain_missing_prediction(noise.fit, each) for each in (model, general_model)):
            return None
        general = create_denoiser(general_model, sample.denoiser.stack, noise=noise)
        pairs = zip(_score_frames(general, seed), _score_frames(sample.denoiser, seed), strict=True)
        for general_tile, tile in pairs:
            if general_tile.errors is None or general_tile.error_slopes is None:
                return None
            if general_tile.ripple_rms or tile.ripple_rms:
                return None
            difference = general_tile.errors - tile.errors
            is_valid = np.isfinite(difference)
            frame = stack[sample.frame_indices[tile.frame_index]]
            differences.add(frame, sample.region, difference, is_valid)
            # An error in the noise level shifts both estimates, so only the difference remains.
            relative = tile._replace(error_slopes=general_tile.error_slopes - tile.error_slopes)
            for index in range(stack.shape[2]):
                mask = is_valid[..., index]
                general_totals += RiskTotals.from_tile(
                    general_tile, index, general_tile.errors[..., index], mask, is_exact
                )
                difference_totals += RiskTotals.from_tile(
                    relative, index, difference[..., index], mask, is_exact
                )
    estimate = differences.estimate_mean(slice(None))
    if estimate is None:
        return None
    reduction, variance = estimate
    level_error = difference_totals.uncertainty_sum / difference_totals.count
    standard_error = math.sqrt(variance + level_error**2)
    interval = reduction - NORMAL_95 * standard_error, reduction + NORMAL_95 * standard_error
    decibels = _convert_to_decibels(reduction, standard_error, general_totals.estimate_error())
    return ModelGain(reduction, interval, *decibels)


def _score_frames(denoiser: Denoiser, seed: int) -> list[TileResult]:
    """Returns one result per frame, since a sample is no larger than a tile."""
    tiles = denoiser.iterate_tiles(denoiser.default_estimator, seed)
    return sorted(tiles, key=lambda tile: tile.frame_index)


def _convert_to_decibels(
    reduction: float, standard_error: float, general_error: ErrorEstimate | None
) -> tuple[float | None, tuple[float, float] | None]:
    """Returns the gain and its interval, for normal errors and given that each MSE is positive."""
    if general_error is None or general_error.mse <= max(reduction, 0):
        return None, None
    mse = general_error.mse
    z_scores = scipy.special.ndtri((np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)
    general_mses, reductions = np.meshgrid(
        mse + z_scores * (general_error.interval[1] - mse) / NORMAL_95,
        reduction + z_scores * standard_error,
    )
    is_feasible = general_mses > np.maximum(reductions, 0)
    gains = -10 * np.log10(1 - reductions[is_feasible] / general_mses[is_feasible])
    low, high = np.quantile(gains, (0.025, 0.975)).tolist()
    return -10 * math.log10(1 - reduction / mse), (low, high)
