"""Estimation of the noise in (H, W, C) frames with the bundled estimator."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Float, Real

from jaxsure.data import bands
from jaxsure.data.colour import OPPONENT_BASIS
from jaxsure.data.layout import Frame
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.noise.estimation.blocks import Blocks, sample_blocks
from jaxsure.noise.estimation.features import extract_features
from jaxsure.noise.estimation.network import NOISELESS_ENERGY_FRACTION, predict_noise
from jaxsure.noise.estimation.profile import NoiseProfile
from jaxsure.noise.estimation.rice_sigma import estimate_rice_sigmas
from jaxsure.noise.models.description import ChannelFit, NoiseFit
from jaxsure.noise.models.distributions import Gaussian, PoissonGaussian, VarianceCurve
from jaxsure.noise.models.interpolation import GRID_SIZE


class _Constraints(NamedTuple):
    """Properties that override the estimator's classification."""

    required: NoiseProperty = NoiseProperty(0)
    excluded: NoiseProperty = NoiseProperty(0)

    def require(self, properties: NoiseProperty) -> _Constraints:
        return _Constraints(self.required | properties, self.excluded & ~properties)


class _EstimatorOutput(NamedTuple):
    """The network's prediction in the data's units. The errors are as in `ChannelFit`."""

    profile: NoiseProfile
    properties: NoiseProperty
    variance_error: float
    gain_error: float


_SHOT_NOISE = NoiseProperty.WHITE | NoiseProperty.LINEAR | NoiseProperty.UNIFORM
_CONSTANT_GAUSSIAN = NoiseProperty.CONSTANT | NoiseProperty.GAUSSIAN
_KIND_CONSTRAINTS = {
    "gaussian": _Constraints(_SHOT_NOISE | _CONSTANT_GAUSSIAN),
    "poisson_gaussian": _Constraints(_SHOT_NOISE, _CONSTANT_GAUSSIAN),
    "correlated": _Constraints(NoiseProperty.NOISY, NoiseProperty.WHITE | NoiseProperty.GAUSSIAN),
    "rician": _Constraints(NoiseProperty.NOISY, _CONSTANT_GAUSSIAN | NoiseProperty.LINEAR),
}
NOISE_KINDS = tuple(_KIND_CONSTRAINTS)
_WEIGHTS_PATH = Path(__file__).parents[2] / "weights" / "estimator.safetensors"
_MAX_BLOCKS = 1024
# A channel is saturated if more than this fraction of its values equal the maximum.
_MIN_SATURATED_FRACTION = 0.01
# An autocorrelation is truncated where it falls below this, and at most at these lags: one for
# correlation along both axes, and one for correlation along a single axis.
_MIN_CORRELATION, _MAX_PLANE_LAG, _MAX_LINE_LAG = 0.04, 6, 12


def fit_frames(
    frames: Sequence[Frame],
    kind: str | None = None,
    assume_noisy: bool = False,
    colour: bool | None = None,
) -> NoiseFit:
    """Returns one estimate for all `frames` together.

    Args:
      frames: Frames with the same number of channels. NaN marks a missing value.
      kind: One of `NOISE_KINDS`, which overrides the estimator's choice of model.
      assume_noisy: Describe the most noise-like component even where no noise is detected.
      colour: Whether three channels are fitted jointly. If None, the estimator decides.
    """
    blocks = sample_blocks(frames, _MAX_BLOCKS)
    if not len(blocks.pixels):
        return NoiseFit(tuple(map(_bound_by_differences, np.moveaxis(frames[0], 2, 0))))
    constraints = _KIND_CONSTRAINTS[kind] if kind else _Constraints()
    if assume_noisy:
        constraints = constraints.require(NoiseProperty.NOISY)
    if min(frames[0].shape[:2]) < bands.BLOCK_SIZE:  # Folded blocks have no spatial structure.
        constraints = constraints.require(NoiseProperty.WHITE | NoiseProperty.UNIFORM)
    channel_count, is_rician = frames[0].shape[2], kind == "rician"
    if channel_count == 3 and colour is not False:
        joint_constraints = constraints.require(NoiseProperty.COLOUR) if colour else constraints
        joint_fit = _fit_blocks(blocks, joint_constraints, is_rician)
        if joint_fit.colour:
            return joint_fit
    fits = [
        _fit_blocks(blocks.select_channel(index), constraints, is_rician)
        for index in range(channel_count)
    ]
    return NoiseFit(tuple(fit.channels[0] for fit in fits))


def _bound_by_differences(plane: Real[np.ndarray, "height width"]) -> ChannelFit:
    """Bounds the noise of a plane that is too small for a block by its first differences."""
    pixels = plane[np.isfinite(plane)].astype(float)
    if len(pixels) < 2:
        return ChannelFit.from_bound(0.0)
    return dataclasses.replace(
        ChannelFit.from_bound(math.sqrt(np.mean(np.diff(pixels) ** 2) / 2)),
        variance_error=math.sqrt(3 / len(pixels)),
        brightness_range=(pixels.min(), pixels.mean(), pixels.max()),
    )


def _fit_blocks(blocks: Blocks, constraints: _Constraints, is_rician: bool) -> NoiseFit:
    blocks = blocks.select(blocks.find_complete())
    channel_count, is_varying = blocks.pixels.shape[1], blocks.find_varying()
    if not is_varying.any():
        return NoiseFit((ChannelFit.from_bound(0.0),) * channel_count)
    blocks = blocks.select(is_varying).fill_missing()
    output = _run_estimator(blocks, float(is_varying.mean()))
    properties = (output.properties | constraints.required) & ~constraints.excluded
    profile = _exclude_saturated_knots(output.profile, blocks)
    output = output._replace(profile=profile, properties=properties)
    channels = [_build_channel_fit(blocks, output, index) for index in range(channel_count)]
    if is_rician:
        pairs = zip(channels, estimate_rice_sigmas(blocks, profile), strict=True)
        channels = [dataclasses.replace(channel, rice_sigma=sigma) for channel, sigma in pairs]
    is_colour = channel_count == 3 and NoiseProperty.COLOUR in properties
    is_correlated = NoiseProperty.NOISY in properties and NoiseProperty.WHITE not in properties
    spectrum = profile.spectrum if is_colour and is_correlated else None
    return NoiseFit(tuple(channels), is_colour, spectrum)


def _exclude_saturated_knots(profile: NoiseProfile, blocks: Blocks) -> NoiseProfile:
    """Removes the weight of knots at which saturation clips the noise, which would bias sigma."""
    maxima = blocks.pixels.max((0, 2, 3))[:, None]
    is_saturated = np.mean(blocks.pixels == maxima[..., None], (0, 2, 3)) > _MIN_SATURATED_FRACTION
    margins = 2 * np.sqrt(profile.variances.max(axis=1, keepdims=True))
    is_clipped = is_saturated[:, None] & (profile.knots > maxima - margins)
    fractions = profile.knot_fractions * np.where(is_clipped, 1e-6, 1)
    return profile._replace(knot_fractions=fractions / fractions.sum(axis=1, keepdims=True))


def _run_estimator(blocks: Blocks, varying_fraction: float) -> _EstimatorOutput:
    features, knots, unit_variance = extract_features(blocks, varying_fraction)
    weights, channel_count = _load_weights(), len(knots)

    def apply_layer(name: str, x: np.ndarray, size: int) -> np.ndarray:
        return x @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]

    (prediction,) = predict_noise(apply_layer, features, final_only=True)
    properties = NoiseProperty(0)
    for noise_property, logit in zip(NoiseProperty, prediction.logits, strict=True):
        if logit > 0:
            properties |= noise_property
    spectrum, variances, spatial_factor = (
        np.exp(logs.astype(float))
        for logs in (prediction.spectrum, prediction.variances, prediction.spatial_factor)
    )
    spectrum = spectrum[:channel_count].reshape(channel_count, *bands.WHITE_SPECTRUM.shape)
    variances = variances[:channel_count] * unit_variance
    if NoiseProperty.WHITE in properties:
        white_level = np.mean(np.sum(spectrum * bands.FINE_BAND_WEIGHTS, axis=(1, 2)))
        variances, spectrum = variances * white_level, spectrum / white_level
    profile = NoiseProfile(
        knots,
        variances,
        features.knot_weights.mean(axis=0, dtype=float)[:channel_count],
        spatial_factor.reshape(GRID_SIZE, GRID_SIZE),
        spectrum,
    )
    # The errors are roughly Laplacian, with a standard deviation of √2 times their mean magnitude.
    return _EstimatorOutput(
        profile,
        properties,
        variance_error=math.sqrt(2) * math.exp(prediction.variance_error),
        gain_error=math.sqrt(2) * math.exp(prediction.gain_error),
    )


@functools.cache
def _load_weights() -> dict[str, np.ndarray]:
    stored = safetensors.numpy.load_file(_WEIGHTS_PATH)
    return {name: weight.astype(np.float32) for name, weight in stored.items()}


def _build_channel_fit(blocks: Blocks, output: _EstimatorOutput, index: int) -> ChannelFit:
    profile, properties = output.profile, output.properties
    sigma = math.sqrt(profile.mean_variances[index])
    if NoiseProperty.NOISY in properties:
        fit = _build_noise_model(output, index, sigma)
    else:
        fit = ChannelFit.from_bound(sigma / math.sqrt(NOISELESS_ENERGY_FRACTION))
    knots, pixels = profile.knots[index], blocks.pixels[:, index]
    return dataclasses.replace(
        fit,
        variance_error=output.variance_error,
        brightness_range=(knots[0], float(profile.knot_fractions[index] @ knots), knots[-1]),
        clipped_fraction=float(np.mean((pixels == pixels.min()) | (pixels == pixels.max()))),
    )


def _build_noise_model(output: _EstimatorOutput, index: int, sigma: float) -> ChannelFit:
    """Returns the simplest model of channel `index` that the predicted properties allow."""
    profile, properties = output.profile, output.properties
    gain, intercept = (float(coefficients[index]) for coefficients in profile.fit_lines())
    has_gain = gain > 0 and NoiseProperty.CONSTANT not in properties
    is_uniform = NoiseProperty.UNIFORM in properties
    curve = None
    if not (is_uniform and properties & (NoiseProperty.CONSTANT | NoiseProperty.LINEAR)):
        variances = np.maximum(profile.simplify(properties).variances[index], 0)
        spatial_factor = None if is_uniform else profile.spatial_factor
        curve = VarianceCurve(profile.knots[index], variances, spatial_factor)
    fit = ChannelFit(
        PoissonGaussian(gain, intercept) if has_gain else Gaussian(sigma),
        sigma,
        curve=curve,
        gain_error=output.gain_error if has_gain else 0.0,
        is_gaussian=NoiseProperty.GAUSSIAN in properties and not has_gain,
        is_mosaic=NoiseProperty.MOSAIC in properties,
    )
    if NoiseProperty.WHITE in properties:
        return fit
    spectrum = profile.spectrum[0]
    if len(profile.spectrum) == 3:
        spectrum = np.einsum("p,pij->ij", OPPONENT_BASIS[:, index] ** 2, profile.spectrum)
    spectrum = spectrum / np.sum(spectrum * bands.BAND_WEIGHTS)
    return dataclasses.replace(fit, spectrum=spectrum, correlation=_truncate_correlation(spectrum))


def _truncate_correlation(spectrum: Float[np.ndarray, "6 6"]) -> Float[np.ndarray, "rows columns"]:
    """Returns the autocorrelation of `spectrum`, up to the lags at which it becomes negligible."""
    correlation, centre = bands.convert_to_correlation(spectrum), bands.BLOCK_SIZE - 1
    axes = correlation[centre + 1 :, centre], correlation[centre, centre + 1 :]
    radii = [int(np.argmin(np.append(np.abs(axis) > _MIN_CORRELATION, False))) for axis in axes]
    rows, columns = np.minimum(radii, _MAX_PLANE_LAG if min(radii) > 1 else _MAX_LINE_LAG)
    return correlation[centre - rows : centre + rows + 1, centre - columns : centre + columns + 1]
