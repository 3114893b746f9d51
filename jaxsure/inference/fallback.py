"""Replacing a noise description that failed verification with the white floor."""

import dataclasses
import math
from collections.abc import Mapping

from jaxsure.data.layout import Frame
from jaxsure.data.stacks import compute_digest
from jaxsure.noise.estimation.white_floor import estimate_floor_variance
from jaxsure.noise.models.description import ChannelFit, NoiseFit
from jaxsure.noise.models.distributions import Gaussian


@dataclasses.dataclass(frozen=True)
class Fallback:
    """The channels and frames that are denoised as white noise, and its level.

    Attributes:
      stack_channels: The channels that fall back in every frame.
      frame_channels: Further channels that fall back in single frames, by the frame's digest.
      floor_scales: For a channel whose frames show that part of the floor is signal, the fraction
        of the floor's variance that is noise.
      sigma: A level that the caller gave, which is used instead of the floor.
    """

    stack_channels: frozenset[int] = frozenset()
    frame_channels: Mapping[int, frozenset[int]] = dataclasses.field(default_factory=dict)
    floor_scales: Mapping[int, float] = dataclasses.field(default_factory=dict)
    sigma: float | None = None

    def apply(self, fit: NoiseFit, frame: Frame) -> NoiseFit:
        """Returns the noise to remove from a frame whose estimated noise is `fit`."""
        indices = self.stack_channels
        if self.frame_channels:
            indices = indices.union(self.frame_channels.get(int(compute_digest(frame)), ()))
        if not indices:
            return fit
        channels = [
            self._get_white_fit(frame, index) if index in indices and channel.has_noise else channel
            for index, channel in enumerate(fit.channels)
        ]
        return NoiseFit(tuple(channels), fit.colour)

    def _get_white_fit(self, frame: Frame, index: int) -> ChannelFit:
        if self.sigma is not None:
            return ChannelFit.from_model(Gaussian(self.sigma))
        variance = estimate_floor_variance(frame[..., index]) * self.floor_scales.get(index, 1.0)
        if not variance > 0:
            return ChannelFit.from_bound(0.0)
        # The floor only bounds the noise. An unconfirmed level withholds SURE.
        return ChannelFit(Gaussian(math.sqrt(variance)), math.sqrt(variance), is_confirmed=False)
