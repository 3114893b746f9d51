"""Predicting the error of a denoised stack by SURE, from the noisy data alone."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jaxsure.assessment import holdout_correction
from jaxsure.assessment.holdout_correction import MIN_BLOCK_COUNT, HeldOutDifferences
from jaxsure.assessment.interval import RiskTotals
from jaxsure.assessment.result import Assessment
from jaxsure.divergence import Estimator
from jaxsure.errors import require_seed
from jaxsure.inference import capabilities
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.inference.model import Model
from jaxsure.inference.tiled import plan_tiling
from jaxsure.noise.models.description import NoiseFit


@dataclasses.dataclass(frozen=True)
class PredictionOptions:
    """How to predict the error.

    Attributes:
      load_general_model: Returns a model that was not trained on the data: the control for one
        that was. It is called only then.
      estimator: The divergence estimator; None is the denoiser's default.
      seed: Seeds the probes.
      always_probe: Whether to compute SURE's terms even if no prediction can be made from them.
    """

    load_general_model: Callable[[], Model]
    estimator: Estimator | None = None
    seed: int = 0
    always_probe: bool = False

    def __post_init__(self) -> None:
        require_seed(self.seed)


class ErrorPredictor:
    """Denoises a stack and accumulates SURE. Exhaust `iterate_tiles`, then call `predict`."""

    def __init__(self, denoiser: Denoiser, options: PredictionOptions) -> None:
        model = denoiser.model
        self._denoiser, self._options = denoiser, options
        self._estimator = capabilities.select_estimator(
            model.network if model else None, options.estimator or denoiser.default_estimator
        )
        self._is_in_sample = holdout_correction.is_in_sample(denoiser)
        channel_count = denoiser.stack.shape[2]
        self._totals = [RiskTotals() for _ in range(channel_count)]
        self._held_out = HeldOutDifferences((model and model.holdout_side) or 1, channel_count)
        self._reasons = [""] * channel_count

    def iterate_tiles(self) -> Iterator[TileResult]:
        denoiser, seed = self._denoiser, self._options.seed
        fit = denoiser.noise.fit
        reasons = zip(fit.channels, self._explain_channels(fit), strict=True)
        is_invalid = all(reason or not channel.has_noise for channel, reason in reasons)
        control = None if is_invalid else self._create_control()
        if control is None:
            # In a longer stack, single frames may have noise under which SURE holds.
            skips_probes = (
                is_invalid and len(denoiser.stack) == 1 and not self._options.always_probe
            )
            for tile in denoiser.iterate_tiles(None if skips_probes else self._estimator, seed):
                self._add_tile(tile, tile)
                yield tile
            return
        tiling = plan_tiling(denoiser.stack.shape, [denoiser.traits, control.traits])
        tiles = denoiser.iterate_tiles(self._estimator, seed, tiling)
        control_tiles = control.iterate_tiles(self._estimator, seed, tiling)
        for tile, control_tile in zip(tiles, control_tiles, strict=True):
            self._add_tile(tile, control_tile)
            yield tile

    def predict(self, channels: slice = slice(None)) -> Assessment:
        """Returns an assessment with only the fields that describe the error in `channels`."""
        missing = Assessment(in_sample=self._is_in_sample)
        totals = sum(self._totals[channels], RiskTotals())
        if self._denoiser.stack.outlier_counts.removed:
            return missing._replace(
                reason="outliers were replaced, and SURE does not hold for those"
            )
        if reason := next(filter(None, self._reasons[channels]), ""):
            return missing._replace(reason=reason)
        if not totals.count:
            if any(channel.has_noise for channel in self._denoiser.noise.fit.channels[channels]):
                return missing._replace(reason="all of it is clipped, constant or missing")
            return missing._replace(reason="no noise was found")
        correction = self._held_out.estimate_mean(channels) if self._is_in_sample else (0.0, 0.0)
        if correction is None:
            return missing._replace(
                reason=f"it was in the training set, and has fewer than {MIN_BLOCK_COUNT} blocks "
                "of held-out pixels"
            )
        estimate = totals.estimate_error(*correction)
        if estimate is None:
            return missing._replace(reason="SURE is negative, so the noise model does not hold")
        return missing._replace(mse=estimate.mse, interval=estimate.interval)

    def _create_control(self) -> Denoiser | None:
        model = self._denoiser.model
        if model is None or not self._is_in_sample or model.holdout_side is None:
            return None
        control_model = holdout_correction.select_control_model(
            model, self._estimator, self._options.load_general_model
        )
        return self._denoiser.replace_model(control_model)

    def _explain_channels(self, fit: NoiseFit) -> list[str]:
        """Returns why SURE does not hold in each channel. One without noise has no reason."""
        traits = self._denoiser.traits
        # SURE's terms in a channel depend on the noise in every channel that is denoised with it.
        is_joint = fit.colour or traits.channel_count > 1
        return [
            capabilities.explain_missing_prediction(
                fit if is_joint else NoiseFit((channel,)), traits
            )
            if channel.has_noise
            else ""
            for channel in fit.channels
        ]

    def _add_tile(self, tile: TileResult, control: TileResult) -> None:
        """Without a control denoiser, `control` is `tile`."""
        for index, reason in enumerate(self._explain_channels(tile.fit)):
            if tile.ripple_rms:
                self._reasons[index] = "a ripple was removed, and SURE does not hold for that"
            self._reasons[index] = self._reasons[index] or reason
        if tile.errors is None or control.errors is None:
            return
        is_valid = np.isfinite(tile.errors) & np.isfinite(control.errors)
        is_exact = capabilities.is_sure_exact_for_shot_noise(self._denoiser.traits)
        for index in range(len(self._totals)):
            self._totals[index] += RiskTotals.from_tile(
                tile, index, control.errors[..., index], is_valid[..., index], is_exact
            )
        if control is not tile:
            frame = self._denoiser.stack[tile.frame_index]
            self._held_out.add(frame, tile.region, tile.errors - control.errors, is_valid)
