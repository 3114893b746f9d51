"""The choice of the noise to remove, from the caller's options and the estimate from the data."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxsure.data.layout import Frame
from jaxsure.errors import JaxsureError
from jaxsure.noise.estimation.agreement import get_level_error, reconcile_fits
from jaxsure.noise.estimation.fit import fit_frames
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.models.description import ChannelFit, NoiseFit, NoiseStatus
from jaxsure.noise.models.distributions import (
    Correlated,
    Gaussian,
    Noise,
    PoissonGaussian,
    VarianceMap,
    get_marginal,
)

# The sample from which a given model's mean variance and range of brightness are computed.
_SAMPLED_FRAMES, _SAMPLED_PIXELS = 16, 2**16


@dataclasses.dataclass(frozen=True)
class _LevelLimits:
    """Limits on a given level, as multiples of the estimate. Its standard error widens them.

    Attributes:
      max_ratio: A higher level is rejected, since it would remove signal.
      note_ratio: A lower level is accepted with a note.
      white_ratio: Below this, the estimate describes something other than the noise that the
        caller means, so its spectrum is discarded.
      unit_mismatch_factor: An estimate this many times the given level suggests different units.
      max_clipped_fraction: With more clipping, the level before it may be twice the estimate.
    """

    max_ratio: float = 1.4
    note_ratio: float = 0.8
    white_ratio: float = 0.5
    unit_mismatch_factor: float = 10
    max_clipped_fraction: float = 0.05


_LIMITS = _LevelLimits()


def estimate_noise(options: NoiseOptions, frames: Sequence[Frame]) -> NoiseFit:
    """Returns the estimate from `frames`, or the description of a complete model in `options`.

    Raises:
      JaxsureError: The given level is above the estimate, and `options.trust_sigma` is not set.
    """
    if options.complete_model is not None:
        return _describe_given_model(options, options.complete_model, frames)
    estimate = fit_frames(frames, options.kind, colour=options.colour)
    if options.sigma is not None:
        for channel in estimate.channels:
            _reject_high_level(
                options, options.sigma * _get_level_ratio(estimate, channel), channel
            )
    return estimate


def resolve_noise(
    options: NoiseOptions,
    frames: Sequence[Frame],
    shared: NoiseFit | None = None,
    estimate: NoiseFit | None = None,
) -> NoiseFit:
    """Returns the noise to remove from `frames`.

    A complete model in `options` is used as given. Otherwise each channel takes `shared` if the
    estimate agrees with it, or else the estimate, and is then scaled to any given sigma.

    Args:
      options: The caller's options.
      frames: The preprocessed frames.
      shared: The noise of related data, such as the whole stack or a model's training set.
      estimate: The result of `estimate_noise(options, frames)`, if it is already computed.
    """
    estimate = estimate or estimate_noise(options, frames)
    if options.complete_model is not None:
        return estimate
    fit = reconcile_fits(shared, estimate) if shared else estimate
    if (sigma := options.sigma) is None:
        return fit
    if not shared and any(channel.status is NoiseStatus.UPPER_BOUND for channel in fit.channels):
        fit = fit_frames(frames, options.kind, assume_noisy=True, colour=options.colour)
    fit = fit.replace_channels(
        _apply_given_level(channel, sigma * _get_level_ratio(fit, channel))
        for channel in fit.channels
    )
    if not is_level_below_estimate(options, estimate):
        return fit
    if options.kind is None and is_level_below_estimate(options, estimate, _LIMITS.white_ratio):
        white = ChannelFit.from_model(Gaussian(sigma))
        channels = tuple(white if channel.has_noise else channel for channel in fit.channels)
        fit = NoiseFit(channels, fit.colour)
    return fit.replace_channels(channel.mark_unconfirmed() for channel in fit.channels)


def is_level_below_estimate(
    options: NoiseOptions, estimate: NoiseFit, ratio: float = _LIMITS.note_ratio
) -> bool:
    """Returns whether the given level is below `ratio` times the result of `estimate_noise`."""
    if options.trust_sigma or not options.is_level_given:
        return False
    if options.sigma is None:
        return not all(channel.is_confirmed for channel in estimate.channels)
    return any(
        _is_below(options.sigma * _get_level_ratio(estimate, channel), channel, ratio)
        for channel in estimate.channels
    )


def describe_low_level(options: NoiseOptions, estimate: NoiseFit, frames: Sequence[Frame]) -> str:
    """Returns the message for a given level below the estimate, or "" for any other level."""
    if not is_level_below_estimate(options, estimate):
        return ""
    if options.sigma is None:
        subject = "The given noise model's sigma"
        given_levels = [channel.sigma for channel in estimate.channels]
        estimate = fit_frames(frames, colour=False)
    else:
        subject = "The given sigma"
        given_levels = [options.sigma] * len(estimate.channels)
    pairs = zip(given_levels, map(_get_estimated_level, estimate.channels), strict=True)
    given, estimated = max(pairs, key=lambda pair: pair[1] / pair[0])
    note = f"{subject}, {given:.4g}, is below the estimated noise level, {estimated:.3g}"
    if estimated < _LIMITS.unit_mismatch_factor * given:
        return f"{note}. It is used as given, so some noise may remain."
    pixels = np.concatenate([_sample_pixels(frames, index) for index in range(len(given_levels))])
    return (
        f"{note}, by a factor of {estimated / given:,.0f}. It is used as given, so almost no "
        "noise is removed. Check its units: it must be in those of the data, whose values "
        f"range from {pixels.min():.5g} to {pixels.max():.5g}."
    )


def _describe_given_model(options: NoiseOptions, noise: Noise, frames: Sequence[Frame]) -> NoiseFit:
    """Splits `noise` into channels, and checks the level of each against the estimate."""
    shape = frames[0].shape
    needs_estimate = not options.trust_sigma or (shape[2] == 3 and options.colour is None)
    estimate = fit_frames(frames, colour=options.colour) if needs_estimate else None
    channels = []
    for index in range(shape[2]):
        model = _select_channel_model(noise, index, shape[2])
        channel = ChannelFit.from_model(model, _sample_pixels(frames, index))
        if estimate and not options.trust_sigma:
            _reject_high_level(options, channel.sigma, estimate.channels[index])
            if _is_below(channel.sigma, estimate.channels[index], _LIMITS.note_ratio):
                channel = channel.mark_unconfirmed()
        channels.append(channel)
    return NoiseFit(tuple(channels), bool(options.colour or (estimate and estimate.colour)))


def _reject_high_level(options: NoiseOptions, sigma: float, estimate: ChannelFit) -> None:
    """Raises JaxsureError if one channel's given `sigma` is above its estimate."""
    level = _get_estimated_level(estimate)
    limit = _LIMITS.max_ratio * level * math.exp(get_level_error(estimate))
    if estimate.clipped_fraction > _LIMITS.max_clipped_fraction:
        limit *= 2
    if level > 0 and sigma > limit and not options.trust_sigma:
        raise JaxsureError(
            f"sigma is {options.sigma or sigma:.4g}, but the noise in the data measures "
            f"{level:.3g}{'' if estimate.has_noise else ' at most'}; give sigma in the data's "
            "units, omit it, or set trust_sigma to skip this check"
        )


def _is_below(sigma: float, estimate: ChannelFit, ratio: float) -> bool:
    limit = ratio * _get_estimated_level(estimate) / math.exp(get_level_error(estimate))
    return estimate.has_noise and sigma < limit


def _get_estimated_level(estimate: ChannelFit) -> float:
    """Returns the quantity that a given sigma is compared with."""
    return estimate.rice_sigma or estimate.sigma_or_bound


def _get_level_ratio(fit: NoiseFit, channel: ChannelFit) -> float:
    """Returns a channel's level over the given sigma. Correlated colours keep their ratios."""
    return 1.0 if fit.spectrum is None else channel.sigma / fit.sigma


def _apply_given_level(channel: ChannelFit, sigma: float) -> ChannelFit:
    if channel.status is NoiseStatus.NO_NOISE:
        return channel
    if channel.status is NoiseStatus.UPPER_BOUND:
        return ChannelFit.from_model(Gaussian(sigma))
    if channel.rice_sigma:
        return dataclasses.replace(channel, rice_sigma=sigma)
    # Under heavy clipping, sigma is the level before it, and the curve describes the level after.
    if (channel.gain or channel.curve) and channel.clipped_fraction > _LIMITS.max_clipped_fraction:
        return channel
    return channel.rescale(sigma)


def _sample_pixels(frames: Sequence[Frame], channel: int) -> Float[np.ndarray, " pixels"]:
    """Returns finite values of one channel, evenly spread over `frames`."""
    indices = range(0, len(frames), len(frames) // _SAMPLED_FRAMES + 1)
    step = math.isqrt(frames[0][..., 0].size // _SAMPLED_PIXELS) | 1
    pixels = np.concatenate([frames[index][::step, ::step, channel].ravel() for index in indices])
    return pixels[np.isfinite(pixels)].astype(float)


def _select_channel_model(noise: Noise, index: int, channel_count: int) -> Noise:
    """Returns the model of one channel, whose parameters are scalars or an (H, W) map."""

    def select_parameter(parameter: ArrayLike) -> np.ndarray | float:
        array = np.asarray(parameter, float)
        if array.ndim >= 2:
            return array if array.ndim == 2 else array[..., index % array.shape[2]]
        if array.size not in (1, channel_count):
            raise JaxsureError(f"{array.size} noise parameters do not fit {channel_count} channels")
        return float(array.ravel()[index % array.size])

    if np.ndim(noise.correlation) > 2:
        raise JaxsureError("a correlation between channels is fitted, and cannot be given")
    marginal = get_marginal(noise)
    if not isinstance(marginal, Gaussian | VarianceMap | PoissonGaussian):
        return noise
    parameters = [select_parameter(parameter) for parameter in vars(marginal).values()]
    marginal = type(marginal)(*parameters)
    if any(map(np.ndim, parameters)):
        if isinstance(marginal, PoissonGaussian):
            raise JaxsureError("gain and intercept take a number, or one for each channel")
        marginal = VarianceMap(marginal.variance(None))
    elif isinstance(marginal, VarianceMap):
        marginal = Gaussian(np.sqrt(marginal.variance(None)))
    return Correlated(marginal, noise.correlation) if isinstance(noise, Correlated) else marginal
