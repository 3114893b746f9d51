"""The estimate of an image's noise, with its status and uncertainty, as text and as JSON."""

import dataclasses
import enum
import functools
import json
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxsure.data import bands
from jaxsure.data.colour import OPPONENT_BASIS
from jaxsure.errors import JaxsureError
from jaxsure.noise.models.distributions import (
    Correlated,
    Gaussian,
    Noise,
    PoissonGaussian,
    VarianceCurve,
    VarianceMap,
    get_correlation,
    get_marginal,
)

_NO_CORRELATION = np.ones((1, 1))
# The half-width of a Laplace distribution's 95% interval, in standard deviations.
_LAPLACE_95 = math.log(20) / math.sqrt(2)
_BuiltInMarginal = Gaussian | VarianceMap | PoissonGaussian | VarianceCurve


class NoiseStatus(enum.Enum):
    """The origin of a `ChannelFit`, and whether it has noise to remove."""

    GIVEN = enum.auto()  # The caller gave the whole model.
    ESTIMATED = enum.auto()  # The model, or all of it but the level, was estimated from data.
    UPPER_BOUND = enum.auto()  # No noise was detected; any there is lies below `sigma_bound`.
    NO_NOISE = enum.auto()  # The channel is constant or missing.


@dataclasses.dataclass(frozen=True, eq=False)
class ChannelFit:
    """The noise in one channel.

    Attributes:
      marginal: The noise of one pixel, or None if there is none to remove. If there is a `curve`,
        this is its constant or linear approximation, or the custom model that it tabulates.
      sigma: The RMS level of `marginal`, or 0 if that is None.
      status: The origin of the model.
      sigma_bound: Under `NoiseStatus.UPPER_BOUND`, the highest level that the data allow.
      is_confirmed: False if the model is good enough to denoise with, but the data do not confirm
        it. SURE is then withheld, and `variance_error` is 0.
      variance_error: The relative standard error of the variance; 0 if the level was given.
      gain_error: The standard error of the log of an estimated gain; otherwise 0.
      variance_excess: If the model was estimated on other data, this data's variance over the
        model's, minus 1.
      curve: The variance by brightness and position, where `marginal` cannot represent it.
      spectrum: The variance in each band of a 16×16 DCT, relative to a pixel's.
      correlation: The autocorrelation by row and column lag, truncated; [[1]] for white noise.
      is_gaussian: Whether the distribution is Gaussian.
      is_mosaic: Whether the channel is a Bayer mosaic, whose pattern is part of the signal.
      rice_sigma: For a magnitude image whose bias is to be removed, the standard deviation of the
        real and imaginary parts; otherwise 0.
      brightness_range: The minimum, mean and maximum brightness of the data that were measured.
      clipped_fraction: The fraction of those data that equal their minimum or maximum.
    """

    marginal: Noise | None
    sigma: float
    _: dataclasses.KW_ONLY
    status: NoiseStatus = NoiseStatus.ESTIMATED
    sigma_bound: float = 0.0
    is_confirmed: bool = True
    variance_error: float = 0.0
    gain_error: float = 0.0
    variance_excess: float = 0.0
    curve: VarianceCurve | None = None
    spectrum: Float[np.ndarray, "6 6"] = dataclasses.field(
        default_factory=bands.WHITE_SPECTRUM.copy
    )
    correlation: Float[np.ndarray, "rows columns"] = dataclasses.field(
        default_factory=_NO_CORRELATION.copy
    )
    is_gaussian: bool = True
    is_mosaic: bool = False
    rice_sigma: float = 0.0
    brightness_range: tuple[float, float, float] = (math.nan,) * 3
    clipped_fraction: float = 0.0

    def __post_init__(self) -> None:
        if self.has_noise != (self.marginal is not None):
            raise ValueError(f"status={self.status.name} contradicts marginal={self.marginal}")

    @classmethod
    def from_model(cls, noise: Noise, pixels: np.ndarray | float = 0.0) -> ChannelFit:
        """Describes a given model. `pixels` is a sample of the channel's finite values."""
        marginal, correlation = get_marginal(noise), get_correlation(noise)
        is_custom = not isinstance(marginal, _BuiltInMarginal)
        variance = noise.variance(pixels if is_custom else np.mean(pixels))
        sigma = math.sqrt(max(np.mean(variance), 0))
        if not sigma > 0:
            raise JaxsureError("the noise model gives no positive variance at the data's mean")
        curve = VarianceCurve.from_model(marginal, pixels) if is_custom else None
        if isinstance(marginal, VarianceCurve):
            curve = marginal
            marginal = Gaussian(sigma)
        is_gaussian = isinstance(noise, Gaussian)
        fit = cls(marginal, sigma, status=NoiseStatus.GIVEN, curve=curve, is_gaussian=is_gaussian)
        if correlation is None:
            return fit
        spectrum = bands.convert_to_spectrum(correlation)
        return dataclasses.replace(fit, spectrum=spectrum, correlation=correlation)

    @classmethod
    def from_bound(cls, sigma_bound: float) -> ChannelFit:
        """Describes a channel in which no noise was detected. A bound of 0 means it is constant."""
        status = NoiseStatus.UPPER_BOUND if sigma_bound > 0 else NoiseStatus.NO_NOISE
        return cls(None, 0.0, status=status, sigma_bound=sigma_bound)

    @property
    def has_noise(self) -> bool:
        """Whether there is noise to remove."""
        return self.status in (NoiseStatus.GIVEN, NoiseStatus.ESTIMATED)

    @property
    def is_given(self) -> bool:
        return self.status is NoiseStatus.GIVEN

    @property
    def sigma_or_bound(self) -> float:
        return self.sigma if self.has_noise else self.sigma_bound

    @property
    def is_custom_model(self) -> bool:
        """Whether `marginal` is a user-defined subclass of `Noise`."""
        return not isinstance(self.marginal, _BuiltInMarginal | None)

    @property
    def has_variance_map(self) -> bool:
        return isinstance(self.marginal, VarianceMap)

    @property
    def noise(self) -> Noise | None:
        """The complete model, as `sure` takes it."""
        marginal = self.marginal if self.is_custom_model else self.curve or self.marginal
        if marginal is None or self.is_white:
            return marginal
        return Correlated(marginal, self.correlation)

    @property
    def is_white(self) -> bool:
        return self.correlation.size == 1

    @property
    def max_correlation(self) -> float:
        """The largest absolute correlation between two different pixels."""
        return float(np.sort(np.abs(self.correlation), axis=None)[:-1].max(initial=0))

    @property
    def gain(self) -> float:
        """The slope of the variance over brightness under shot noise; otherwise 0."""
        if isinstance(self.marginal, PoissonGaussian):
            return float(np.asarray(self.marginal.gain))
        return 0.0

    @property
    def gain_interval(self) -> tuple[float, float] | None:
        """The 95% interval of an estimated gain."""
        factor = math.exp(_LAPLACE_95 * self.gain_error)
        return (self.gain / factor, self.gain * factor) if self.gain and self.gain_error else None

    @property
    def departure(self) -> str:
        """How the noise differs from white Gaussian noise of constant level; "" if it does not."""
        if not self.is_white:
            return "it is correlated between pixels"
        if self.gain > 0:
            return "it grows with brightness"
        if self.curve is not None or self.has_variance_map:
            return "its level varies"
        return "" if self.is_gaussian else "its distribution is not Gaussian"

    def compute_variance(self, y: np.ndarray | float) -> np.ndarray:
        """Returns the variance of `marginal` at noisy values `y`, or the bound if it is None."""
        return self.sigma_bound**2 if self.marginal is None else self.marginal.variance(y)

    def rescale(self, sigma: float) -> ChannelFit:
        """Returns noise of the same shape at the given RMS level. The channel must have noise."""
        ratio = (sigma / self.sigma) ** 2
        marginal: Noise = Gaussian(sigma)
        if self.gain:
            marginal = PoissonGaussian(self.gain * ratio, self.compute_variance(0.0) * ratio)
        curve = self.curve
        if curve is not None:
            curve = curve.replace(variances=np.asarray(curve.variances) * ratio)
        fit = dataclasses.replace(
            self, marginal=marginal, sigma=sigma, curve=curve, variance_excess=0.0
        )
        # A given level fixes a constant variance completely, but not a slope or a curve.
        if self.gain or curve:
            return fit
        return dataclasses.replace(fit, variance_error=0.0, is_confirmed=True)

    def mark_unconfirmed(self) -> ChannelFit:
        """Returns this fit with SURE withheld, as SURE holds only under the true noise."""
        return dataclasses.replace(self, is_confirmed=False, variance_error=0.0)

    @property
    def distribution(self) -> str:
        """The noise of one pixel, in words."""
        if self.has_variance_map:
            return "with a variance map"
        if self.rice_sigma:
            return f"Rician from parts of sigma {self.rice_sigma:.4g}"
        if self.curve is not None:
            if self.curve.place is None:
                return "varying with brightness"
            return "varying with brightness and position"
        if not self.gain:
            return "Gaussian" if self.is_gaussian else "of constant variance"
        intercept = float(self.compute_variance(0.0))
        if self.gain_interval is None:
            return f"Poisson-Gaussian, variance {self.gain:.4g}*y{intercept:+.4g}"
        # The last significant digit is the first digit of the standard error.
        digit_count = max(1 - math.floor(math.log10(self.gain_error)), 2)
        gain, intercept, low, high = (
            float(f"{x:.{digit_count}g}") for x in (self.gain, intercept, *self.gain_interval)
        )
        return (
            f"Poisson-Gaussian, variance {gain:g}*y{intercept:+g} "
            f"(95% interval of the gain: {low:g} to {high:g})"
        )

    def describe(self, sigma_text: str | None = None) -> str:
        """Returns a one-line description. `sigma_text` replaces the formatted `sigma`."""
        if not self.has_noise:
            return "none"
        rows, columns = self.correlation.shape
        correlated = f"correlated by {self.max_correlation:.2f} over {rows}x{columns} pixels"
        parts = [
            "white" if self.is_white else correlated,
            self.distribution,
            f"sigma {sigma_text or f'{self.sigma:.4g}'}",
        ]
        if self.is_mosaic:
            parts.append("on a colour mosaic")
        return ", ".join(parts)

    def to_json(self) -> dict[str, Any]:
        """Returns the stored format, in which a variance map is reduced to its RMS level.

        "sigma" holds the bound if "found" is false, and "variance_error" is null if unconfirmed.
        """
        has_error = self.is_confirmed and not self.has_variance_map
        return {
            "found": self.has_noise,
            "sigma": self.sigma_or_bound if math.isfinite(self.sigma_or_bound) else None,
            "gain": self.gain,
            "gain_error": self.gain_error,
            "gain_interval": self.gain_interval and list(self.gain_interval),
            "intercept": float(self.compute_variance(0.0)) if self.gain else None,
            "curve": self.curve and _encode_curve(self.curve),
            "spectrum": self.spectrum.tolist(),
            "correlation": self.correlation.tolist(),
            "gaussian": self.is_gaussian,
            "mosaic": self.is_mosaic,
            "variance_error": self.variance_error if has_error else None,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ChannelFit:
        sigma = math.inf if fields["sigma"] is None else fields["sigma"]
        if fields["gain"]:
            fit = cls(PoissonGaussian(fields["gain"], fields["intercept"]), sigma)
        else:
            fit = cls(Gaussian(sigma), sigma) if fields["found"] else cls.from_bound(sigma)
        curve = fields["curve"]
        return dataclasses.replace(
            fit,
            is_confirmed=fields["variance_error"] is not None,
            variance_error=fields["variance_error"] or 0.0,
            gain_error=fields.get("gain_error", 0.0),
            curve=curve and VarianceCurve(curve["brightness"], curve["variances"], curve["place"]),
            spectrum=np.array(fields["spectrum"], float),
            correlation=np.array(fields["correlation"], float),
            is_gaussian=fields["gaussian"],
            is_mosaic=fields["mosaic"],
        )


@dataclasses.dataclass(frozen=True, eq=False)
class NoiseFit:
    """The noise in one or more images.

    Attributes:
      channels: The noise in each channel, with its status and uncertainty.
      colour: Whether three channels show one scene, and so are denoised jointly.
      spectrum: If the noise is correlated between colour channels, the (3, 6, 6) spectra of
        luminance and the two colour differences, relative to the channels' mean variance. Those
        three components are independent.
    """

    channels: tuple[ChannelFit, ...]
    colour: bool = False
    spectrum: Float[np.ndarray, "3 6 6"] | None = None

    @property
    def noisy_channels(self) -> list[ChannelFit]:
        return [channel for channel in self.channels if channel.has_noise]

    @property
    def sigma(self) -> float:
        """The RMS level over the channels that have noise, or 0 if none has."""
        return float(np.sqrt(np.mean([channel.sigma**2 for channel in self.noisy_channels] or [0])))

    @property
    def departure(self) -> str:
        """How the noise differs from white Gaussian noise; "" if it does not."""
        between_channels = "" if self.spectrum is None else "it is correlated between channels"
        departures = (channel.departure for channel in self.noisy_channels)
        return next(filter(None, departures), between_channels)

    @property
    def reach(self) -> tuple[int, int]:
        """The largest row and column lags at which any channel's noise is correlated."""
        rows, columns = np.max([channel.correlation.shape for channel in self.channels], 0) // 2
        return int(rows), int(columns)

    def covariance(self) -> Float[np.ndarray, "channels channels"]:
        """Returns the covariance between the channels at one pixel."""
        if self.spectrum is None:
            return np.diag([channel.sigma**2 for channel in self.channels])
        powers = np.sum(self.spectrum * bands.BAND_WEIGHTS, axis=(1, 2))
        return self.sigma**2 * np.einsum("p,pc,pd->cd", powers, OPPONENT_BASIS, OPPONENT_BASIS)

    def replace_channels(self, channels: Iterable[ChannelFit]) -> NoiseFit:
        return dataclasses.replace(self, channels=tuple(channels))

    def has_same_models(self, other: NoiseFit) -> bool:
        """Returns whether the channels are equal apart from their uncertainty."""
        return self._channel_models == other._channel_models

    @functools.cached_property
    def _channel_models(self) -> list[dict[str, object]]:
        return [
            dataclasses.replace(c, variance_error=0, gain_error=0, is_confirmed=True).to_json()
            for c in self.channels
        ]

    def describe(self) -> str:
        """Returns a one-line description."""
        texts = [channel.describe() for channel in self.channels]
        if len(set(texts)) == 1:
            return texts[0]
        kinds = {(channel.is_white, channel.distribution) for channel in self.channels}
        if self.colour and len(self.noisy_channels) == len(texts) and len(kinds) == 1:
            sigmas = ", ".join(f"{channel.sigma:.4g}" for channel in self.channels)
            return self.channels[1].describe(f"{sigmas} in the three colours")
        return "; ".join(f"channel {index}: {text}" for index, text in enumerate(texts))

    def to_json(self) -> dict[str, Any]:
        return {
            "channels": [channel.to_json() for channel in self.channels],
            "colour": self.colour,
            "spectrum": _convert_to_list(self.spectrum),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> NoiseFit:
        spectrum = None if fields["spectrum"] is None else np.array(fields["spectrum"], float)
        return cls(tuple(map(ChannelFit.from_json, fields["channels"])), fields["colour"], spectrum)

    # A model carries its fit as static data, which JAX compares and hashes.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, NoiseFit) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_json()))


def _encode_curve(curve: VarianceCurve) -> dict[str, list | None]:
    return {
        "brightness": _convert_to_list(curve.brightness),
        "variances": _convert_to_list(curve.variances),
        "place": _convert_to_list(curve.place),
    }


def _convert_to_list(array: ArrayLike | None) -> list | None:
    return None if array is None else np.asarray(array).tolist()
