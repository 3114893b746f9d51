"""The confidence interval of SURE, from sums over the tiles of a stack."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxsure.divergence.probes import NORMAL_95
from jaxsure.inference.denoiser import TileResult


@dataclasses.dataclass(frozen=True)
class IntervalParameters:
    """The allowances for errors of SURE other than sampling error.

    Attributes:
      clipped_error_fraction: The largest error in clipped pixels, where SURE cannot measure it, as
        a fraction of the noise variance.
      second_order_fraction: Under shot noise, SURE is exact only to first order unless the network
        has a blind spot. The remainder is about this fraction of the squared gain.
      level_error_factor, gain_error_factor: The noise estimator reports the standard error of the
        mean variance over its training distribution. Where SURE holds, the noise is simpler, and
        the error is this multiple of that: for one level, and when a gain is estimated too.
        `experiments.intervals` checks them, which is necessary after retraining the estimator.
    """

    clipped_error_fraction: float = 0.5
    second_order_fraction: float = 0.05
    level_error_factor: float = 0.7
    gain_error_factor: float = 0.8


PARAMETERS = IntervalParameters()


class ErrorEstimate(NamedTuple):
    """A mean squared error and its 95% interval, in the data's units squared."""

    mse: float
    interval: tuple[float, float]


@dataclasses.dataclass
class RiskTotals:
    """Sums over the values of one channel, or of several.

    Attributes:
      count, error_sum, squared_error_sum: The moments of SURE's terms where they are valid.
      excess_sum: The change in `error_sum` if the noise had the level that these data show, instead
        of the level of the model's training data.
      uncertainty_sum: The standard error of `error_sum` that is due to the noise description.
      clipped_count, clipped_error_sum: The values without a term, and a bound on their error.
    """

    count: float = 0.0
    error_sum: float = 0.0
    squared_error_sum: float = 0.0
    excess_sum: float = 0.0
    uncertainty_sum: float = 0.0
    clipped_count: float = 0.0
    clipped_error_sum: float = 0.0

    def __add__(self, other: RiskTotals) -> RiskTotals:
        return RiskTotals(*np.add(dataclasses.astuple(self), dataclasses.astuple(other)).tolist())

    @classmethod
    def from_tile(
        cls,
        tile: TileResult,
        channel_index: int,
        errors: Float[np.ndarray, "height width"],
        is_valid: Bool[np.ndarray, "height width"],
        is_exact_for_shot_noise: bool,
    ) -> RiskTotals:
        """Sums one channel's `errors`, which are those of `tile` or of its control."""
        channel = tile.fit.channels[channel_index]
        if not channel.has_noise or tile.error_slopes is None:
            return cls()
        errors = errors[is_valid]
        slope = tile.error_slopes[..., channel_index][is_valid].sum(dtype=float)
        factor = PARAMETERS.gain_error_factor if channel.gain > 0 else PARAMETERS.level_error_factor
        second_order_error = 0.0
        if not is_exact_for_shot_noise:
            second_order_error = PARAMETERS.second_order_fraction * channel.gain**2 * len(errors)
        clipped_count = np.count_nonzero(np.isfinite(tile.output[..., channel_index]) & ~is_valid)
        return cls(
            count=len(errors),
            error_sum=errors.sum(),
            squared_error_sum=np.square(errors).sum(),
            excess_sum=channel.variance_excess * slope,
            uncertainty_sum=math.hypot(factor * channel.variance_error * slope, second_order_error),
            clipped_count=clipped_count,
            clipped_error_sum=clipped_count * PARAMETERS.clipped_error_fraction * channel.sigma**2,
        )

    def estimate_error(self, offset: float = 0, offset_variance: float = 0) -> ErrorEstimate | None:
        """Returns the mean term plus `offset`, or None if that is significantly negative."""
        mse = self.error_sum / self.count
        variance = (self.squared_error_sum / self.count - mse**2) / self.count
        variance += (self.uncertainty_sum / self.count) ** 2 + offset_variance
        margin = NORMAL_95 * math.sqrt(max(variance, 0))
        mse += offset
        # The model's training level is used unless these data differ from it significantly.
        shifted_mse = mse + self.excess_sum / self.count
        if abs(self.excess_sum) > NORMAL_95 * self.uncertainty_sum:
            mse = shifted_mse
        low, high = min(mse, shifted_mse) - margin, max(mse, shifted_mse) + margin
        if high <= 0:
            return None
        total_count = self.count + self.clipped_count
        low = max(low, 0) * self.count / total_count
        high = max(high, (high * self.count + self.clipped_error_sum) / total_count)
        return ErrorEstimate(float(mse), (float(low), float(high)))
