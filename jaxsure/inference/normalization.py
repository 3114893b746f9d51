"""Converting a tile to the planes that a denoiser takes, and its outputs back."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float, Real

from jaxsure.data.colour import (
    OPPONENT_BASIS,
    convert_to_opponent,
    convert_to_rgb,
    mix_channels,
)
from jaxsure.data.tiling import Region
from jaxsure.inference import conditioning, postprocessing
from jaxsure.inference.network_input import NetworkInput, NetworkOutput
from jaxsure.inference.standardization import Standardization
from jaxsure.inference.traits import DenoiserTraits
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.models.distributions import Normaliser as StabilizingTransform
from jaxsure.noise.preprocessing.regions import compute_local_mean, fill_missing, find_noisy_pixels
from jaxsure.risk import compute_sure_map

type Pixels = Float[np.ndarray, "height width channels"]

# A variance curve is evaluated at the mean of a window of this size: one noisy value would bias it.
_CURVE_WINDOW_SIZE = 5


def create_normalizer(
    traits: DenoiserTraits,
    fit: NoiseFit,
    pixels: Real[np.ndarray, "height width channels"],
    mean: Float[np.ndarray, " channels"],
    frame_shape: tuple[int, ...],
    window: Region,
    correlation_radii: tuple[int, int] | None = None,
) -> Normalizer:
    """Returns the normaliser that suits `traits`. The arguments are as in `Normalizer`."""
    normalizer_type = Normalizer
    if traits.is_noise_conditioned:
        normalizer_type = ConditioningNormalizer
    elif traits.is_white_only:
        normalizer_type = WhiteningNormalizer
    return normalizer_type(traits, fit, pixels, mean, frame_shape, window, correlation_radii)


@dataclasses.dataclass(frozen=True)
class Normalizer:
    """Standardises one tile, for a denoiser that was trained on this kind of noise.

    Attributes:
      traits: Those of the denoiser.
      fit: The noise in the frame.
      pixels: The tile, in the data's units, with NaN for missing values.
      mean: The mean of each channel over the whole frame.
      frame_shape: The shape of the frame.
      window: The position of `pixels` in the frame.
      correlation_radii: The row and column radii of the correlation to keep; by default all of it.
    """

    traits: DenoiserTraits
    fit: NoiseFit
    pixels: Real[np.ndarray, "height width channels"]
    mean: Float[np.ndarray, " channels"]
    frame_shape: tuple[int, ...]
    window: Region
    correlation_radii: tuple[int, int] | None = None

    @functools.cached_property
    def scale(self) -> Float[np.ndarray, " channels"]:
        """The noise level by which each channel is divided."""
        sigmas = [channel.sigma if channel.has_noise else 0 for channel in self.fit.channels]
        return np.where(sigmas, sigmas, self.fit.sigma)

    @property
    def standardization(self) -> Standardization[np.ndarray]:
        return Standardization(self.mean, self.scale)

    @functools.cached_property
    def standardized(self) -> Pixels:
        """`pixels` in noise units, with each missing value filled from its neighbours."""
        return self._standardize(self.pixels)

    @functools.cached_property
    def variance(self) -> Pixels:
        """The noise variance of `standardized`."""
        return self.compute_variance(self.standardized)

    @property
    def channel_groups(self) -> list[slice]:
        """The channels of each plane. A channel without noise has no plane of its own."""
        channels = self.fit.channels
        if self.traits.channel_count > 1:
            return [slice(0, len(channels))]
        return [slice(i, i + 1) for i, channel in enumerate(channels) if channel.has_noise]

    def compute_variance(self, standardized: Pixels) -> Pixels:
        """Returns the noise variance at these standardised values."""
        variance = np.ones_like(standardized)
        for index, channel in enumerate(self.fit.channels):
            if channel.has_variance_map:
                variance[..., index] = self._compute_spatial_factor(index)
            elif channel.has_noise:
                variance[..., index] = self._compute_channel_variance(standardized, index)
        return variance

    def find_valid_pixels(self) -> Bool[np.ndarray, "height width channels"]:
        """Returns where the noise model holds: not at clipped, constant or missing values."""
        is_valid = np.zeros(self.pixels.shape, bool)
        for index, channel in enumerate(self.fit.channels):
            if channel.has_noise:
                is_photon_count = channel.gain > 0 or channel.curve is not None
                is_valid[..., index] = find_noisy_pixels(self.pixels[..., index], is_photon_count)
        return is_valid

    def get_spectrum(self, group: slice) -> Float[np.ndarray, "channels 6 6"]:
        return np.stack([channel.spectrum for channel in self.fit.channels[group]])

    def split_channels(self, image: np.ndarray) -> list[np.ndarray]:
        """Returns the channels of `image` that belong to each plane."""
        return [image[:, :, group] for group in self.channel_groups]

    def create_inputs(
        self,
        neighbours: Real[np.ndarray, "height width channels 2"] | None = None,
        with_risk: bool = True,
    ) -> list[NetworkInput]:
        """Returns one input for each of `channel_groups`.

        Args:
          neighbours: The same window of the previous and the next frame, in the data's units.
          with_risk: Whether to include the fields that only SURE needs.
        """
        images = {"noisy": self.standardized}
        if with_risk or "variance" in self.traits.inputs:
            images["variance"] = self.variance
        if neighbours is not None and self.traits.reads_neighbouring_frames:
            frames = [self._standardize(neighbours[..., index]) for index in range(2)]
            images["context"] = np.stack(frames, axis=-1)
        return [
            NetworkInput(
                **{name: image[:, :, group] for name, image in images.items()},
                **self._describe_noise(group),
                correlation=self._compute_correlation(group) if with_risk else None,
            )
            for group in self.channel_groups
        ]

    def merge_outputs(self, outputs: Sequence[NetworkOutput]) -> NetworkOutput:
        """Inverts `create_inputs`, in noise units. A channel without noise keeps its values."""
        image = self._merge_channels([plane.output for plane in outputs], self.standardized)
        diagonals = [plane.diagonal for plane in outputs if plane.diagonal is not None]
        if not diagonals:
            return NetworkOutput(image, None)
        return NetworkOutput(image, self._merge_channels(diagonals, np.zeros_like(image)))

    def compute_update(self, output: Pixels) -> tuple[Pixels, Pixels | float]:
        """Returns the change to make to `standardized`, and the weight that the input keeps."""
        variance = np.maximum(self.variance, self.compute_variance(output))
        input_weight = postprocessing.compute_input_weight(
            self.standardized, output, variance, self.fit
        )
        return (1 - input_weight) * (output - self.standardized), input_weight

    def compute_risk(self, update: Pixels, diagonal: Pixels) -> tuple[Pixels, Pixels]:
        """Returns the `errors` and `error_slopes` of a `TileResult`, in the data's units squared.

        Args:
          update: The change made to `standardized`.
          diagonal: That of C J, in noise units.
        """
        unit = np.where(self.find_valid_pixels(), self.scale**2, np.nan)
        errors = compute_sure_map(0, update, self.variance, diagonal)
        return errors * unit, (2 * diagonal - self.variance) * unit

    @property
    def _is_colour(self) -> bool:
        return self.fit.colour and len(self.fit.noisy_channels) == 3

    @property
    def _radii(self) -> tuple[int, int]:
        """All planes use one size of correlation, so that they share a compiled program."""
        return self.traits.blind_spot_radii or self.correlation_radii or self.fit.reach

    def _standardize(self, pixels: Real[np.ndarray, "height width channels"]) -> Pixels:
        return fill_missing(self.standardization.apply(pixels).astype(np.float32))

    def _convert_to_data_units(self, standardized: Pixels, index: int) -> np.ndarray:
        """Returns one channel in float64."""
        return standardized[..., index].astype(float) * self.scale[index] + self.mean[index]

    def _compute_channel_variance(self, standardized: Pixels, index: int) -> np.ndarray:
        brightness = self._convert_to_data_units(standardized, index)
        return self.fit.channels[index].compute_variance(brightness) / self.scale[index] ** 2

    def _compute_spatial_factor(self, index: int) -> Float[np.ndarray, "height width"]:
        return conditioning.compute_spatial_factor(
            self.fit.channels[index], self.scale[index], self.frame_shape, self.window
        )

    def _compute_correlation(self, group: slice) -> np.ndarray | None:
        if not any(self._radii):
            return None
        correlation = self.fit.channels[group.start].correlation
        return conditioning.resize_correlation(correlation, self._radii)

    def _describe_noise(self, group: slice) -> dict[str, np.ndarray]:
        """Returns further fields of a plane's `NetworkInput`."""
        return {}

    def _merge_channels(self, planes: Sequence[np.ndarray], background: Pixels) -> Pixels:
        image = background.copy()
        for group, plane in zip(self.channel_groups, planes, strict=True):
            image[:, :, group] = plane
        return image


class ConditioningNormalizer(Normalizer):
    """For a noise-conditioned network. Colour is one plane, in units of the common noise level."""

    @functools.cached_property
    def scale(self) -> Float[np.ndarray, " channels"]:
        return np.full(3, self.fit.sigma) if self._is_colour else super().scale

    @property
    def channel_groups(self) -> list[slice]:
        return [slice(0, 3)] if self._is_colour else super().channel_groups

    def get_spectrum(self, group: slice) -> Float[np.ndarray, "channels 6 6"]:
        if self._is_colour and self.fit.spectrum is not None:
            return self.fit.spectrum
        return super().get_spectrum(group)

    def compute_update(self, output: Pixels) -> tuple[Pixels, float]:
        """This network was trained on stars, labels and borders, so the input keeps no weight."""
        # Noise that colours share comes from a camera. Its tone curve darkens the mean, and the
        # network is trained to correct that, so the flux is not restored.
        if self.fit.spectrum is None:
            for index, channel in enumerate(self.fit.channels):
                noisy, plane = self.standardized[..., index], output[..., index]
                if channel.has_variance_map:
                    postprocessing.limit_update(noisy, plane, self._compute_spatial_factor(index))
                postprocessing.restore_local_flux(noisy, plane, channel.is_mosaic)
        return output - self.standardized, 0.0

    def _compute_channel_variance(self, standardized: Pixels, index: int) -> np.ndarray:
        channel = self.fit.channels[index]
        if not channel.curve or channel.is_custom_model:
            return super()._compute_channel_variance(standardized, index)
        brightness = compute_local_mean(standardized[..., index], _CURVE_WINDOW_SIZE)
        variance = np.interp(brightness, *self._compute_curve(index))
        return variance * self._compute_spatial_factor(index)

    def _compute_correlation(self, group: slice) -> np.ndarray | None:
        if self._is_colour and (self.fit.spectrum is not None or any(self._radii)):
            return conditioning.compute_colour_correlation(self.get_spectrum(group), self._radii)
        return super()._compute_correlation(group)

    def _describe_noise(self, group: slice) -> dict[str, np.ndarray]:
        indices = range(group.start, group.stop)
        return {
            "curve": np.stack([self._compute_curve(i) for i in indices], 1, dtype=np.float32),
            "place": np.stack([self._compute_spatial_factor(i) for i in indices], 2),
            "spectrum": self.get_spectrum(group).astype(np.float32),
        }

    def _compute_curve(self, index: int) -> Float[np.ndarray, "2 knots"]:
        channel = self.fit.channels[index]
        return conditioning.compute_variance_curve(channel, self.mean[index], self.scale[index])


class WhiteningNormalizer(Normalizer):
    """For a network that assumes white noise: stabilises the variance and decorrelates colours."""

    def find_valid_pixels(self) -> Bool[np.ndarray, "height width channels"]:
        is_valid = super().find_valid_pixels()
        if self._uses_opponent_planes:
            is_valid &= is_valid.all(axis=2, keepdims=True)
        return is_valid

    def create_inputs(
        self,
        neighbours: Real[np.ndarray, "height width channels 2"] | None = None,
        with_risk: bool = True,
    ) -> list[NetworkInput]:
        image = self.standardized.copy()
        for index, (forward, _) in self._iterate_transforms():
            plane = self._convert_to_data_units(self.standardized, index)
            image[..., index] = forward(plane) - forward(self.mean[index])
        if self._uses_opponent_planes:
            image = convert_to_opponent(image)
        return [NetworkInput(plane) for plane in self.split_channels(image)]

    def merge_outputs(self, outputs: Sequence[NetworkOutput]) -> NetworkOutput:
        image, diagonal = super().merge_outputs(outputs)
        if self._uses_opponent_planes:
            image = convert_to_rgb(image)
            if diagonal is not None:
                diagonal = mix_channels(diagonal, OPPONENT_BASIS.T**2)
        for index, (forward, inverse) in self._iterate_transforms():
            plane = inverse(image[..., index].astype(float) + forward(self.mean[index]))
            # This term makes the inverse of the Anscombe transform asymptotically unbiased.
            plane += self.fit.channels[index].gain / 4
            image[..., index] = (plane - self.mean[index]) / self.scale[index]
        return NetworkOutput(image, diagonal)

    @property
    def _uses_opponent_planes(self) -> bool:
        """The opponent transform keeps noise white only if the channels' noise is independent."""
        return self.traits.channel_count == 1 and self._is_colour and self.fit.spectrum is None

    def _iterate_transforms(self) -> Iterator[tuple[int, StabilizingTransform]]:
        """Yields the variance-stabilising transform of each channel that needs one."""
        for index, channel in enumerate(self.fit.channels):
            if channel.marginal and (channel.gain or channel.is_custom_model):
                plane = self._convert_to_data_units(self.standardized, index)
                yield index, channel.marginal.normaliser(plane)
