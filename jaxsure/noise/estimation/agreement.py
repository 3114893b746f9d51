"""The test of whether a noise estimate from other data also describes these data."""

import dataclasses
import math

import numpy as np

from jaxsure.noise.models.description import ChannelFit, NoiseFit, NoiseStatus


@dataclasses.dataclass(frozen=True)
class _Tolerances:
    """Limits on the difference between two estimates.

    Attributes:
      log_variance: An error in the log variance that hardly affects a denoiser.
      standard_errors: The number of standard errors by which that tolerance is widened.
      correlation: The limit for neighbour correlation, which is estimated far more precisely than
        this, however uncertain the level is.
      log_texture_excess: The amount by which texture can raise the log of an upper bound on the
        variance.
      max_bound_error: The standard error of that log, which is the level of the quiet blocks. The
        estimator's own figure is trained only on images with noise.
    """

    log_variance: float = math.log(1.25)
    standard_errors: float = 2.5
    correlation: float = 0.35
    log_texture_excess: float = math.log(12)
    max_bound_error: float = 0.5


_TOLERANCES = _Tolerances()


def reconcile_fits(shared: NoiseFit, local: NoiseFit) -> NoiseFit:
    """Returns `shared` for each channel in which `local` agrees with it, and otherwise `local`."""
    if len(shared.channels) != len(local.channels):
        return local
    matches = list(map(_reconcile_channel, shared.channels, local.channels, strict=True))
    channels = tuple(
        match or channel for match, channel in zip(matches, local.channels, strict=True)
    )
    if all(matches) and shared.colour == local.colour:
        return shared.replace_channels(channels)
    if local.spectrum is not None and not all(matches):
        return local
    return NoiseFit(channels, local.colour)


def get_level_error(channel: ChannelFit) -> float:
    """Returns the standard error of the log variance, or of its bound if no noise was detected."""
    if channel.has_noise:
        return channel.variance_error
    return min(channel.variance_error, _TOLERANCES.max_bound_error)


def _reconcile_channel(shared: ChannelFit, local: ChannelFit) -> ChannelFit | None:
    """Returns `shared` with the uncertainty of `local`, or None if they disagree."""
    if not shared.has_noise or local.status is NoiseStatus.NO_NOISE:
        return None
    ratios = _compute_variance_ratios(shared, local)
    mean_ratio = float(ratios[len(ratios) // 2])
    local_fine, shared_fine = (fit.spectrum[3:, 3:].mean() + 0.3 for fit in (local, shared))
    log_ratios = np.log([*ratios, mean_ratio * local_fine / shared_fine])
    tolerance = _TOLERANCES.log_variance + _TOLERANCES.standard_errors * get_level_error(local)
    if not local.has_noise:
        is_within_bound = (
            -tolerance < log_ratios.min() and log_ratios.max() < _TOLERANCES.log_texture_excess
        )
        return shared.mark_unconfirmed() if is_within_bound else None
    correlation_gap = abs(local.max_correlation - shared.max_correlation)
    if np.abs(log_ratios).max() > tolerance or correlation_gap > _TOLERANCES.correlation:
        return None
    fit = dataclasses.replace(
        shared,
        is_confirmed=local.is_confirmed,
        variance_error=local.variance_error,
        variance_excess=mean_ratio - 1,
        rice_sigma=local.rice_sigma,
    )
    # A model of another type can be close enough for denoising, but not for SURE.
    return fit.mark_unconfirmed() if local.departure and not shared.departure else fit


def _compute_variance_ratios(shared: ChannelFit, local: ChannelFit) -> np.ndarray:
    """Returns the variance of `local` over that of `shared`, at one or three brightnesses.

    They are the mean and, unless `local` is a bound, the points half-way to either end of the
    range, where a difference in slope is visible and still well determined.
    """
    mean = local.brightness_range[1]
    brightness = (np.array(local.brightness_range) + mean) / 2
    if not local.has_noise:
        brightness = np.array([mean])
    local_variance, shared_variance = (
        np.maximum(
            np.mean(fit.compute_variance(0.0)) + fit.gain * brightness, 0.3 * fit.sigma_or_bound**2
        )
        for fit in (local, shared)
    )
    return local_variance / shared_variance
