"""The properties of a denoiser that determine how it is applied."""

import dataclasses

import flax.linen as nn

from jaxsure.networks import get_network_traits


@dataclasses.dataclass(frozen=True)
class DenoiserTraits:
    """The properties of a model, or of a black box, that inference depends on.

    Attributes:
      channel_count: The number of channels in one call. With 1, any image is taken per channel.
      assumes_white_noise: Whether the noise is taken to be white and uniform unless described.
      is_noise_conditioned: Whether the network takes the variance curve and the spectrum.
      inputs: The keyword arguments that the network takes; see `Network`.
      radius: The receptive radius in pixels, or None if it is unknown.
      stride: The denoiser commutes with shifts by multiples of this.
      blind_spot_radii: The row and column radii of a hollow network's blind spot; otherwise None.
    """

    channel_count: int
    assumes_white_noise: bool = False
    is_noise_conditioned: bool = False
    inputs: tuple[str, ...] = ()
    radius: int | None = None
    stride: int = 1
    blind_spot_radii: tuple[int, int] | None = None

    @classmethod
    def from_network(
        cls, network: nn.Module, channel_count: int, assumes_white_noise: bool
    ) -> DenoiserTraits:
        traits = get_network_traits(network)
        return cls(
            channel_count,
            assumes_white_noise,
            traits.informed,
            tuple(traits.inputs),
            traits.radius,
            traits.stride,
            traits.radii,
        )

    @property
    def is_white_only(self) -> bool:
        """Whether the denoiser assumes white, uniform noise and takes no other description."""
        return self.assumes_white_noise and not self.is_noise_conditioned

    @property
    def has_blind_spot(self) -> bool:
        return self.blind_spot_radii is not None

    @property
    def reads_neighbouring_frames(self) -> bool:
        return "context" in self.inputs
