"""The caller's options for the noise and for preprocessing."""

import dataclasses

from jaxsure.errors import JaxsureError, require_choice, require_positive
from jaxsure.noise.estimation.fit import NOISE_KINDS
from jaxsure.noise.models.distributions import Gaussian, Noise
from jaxsure.noise.preprocessing.outliers import OUTLIER_MODES

CHANNEL_MODES = ("auto", "separate", "rgb")


@dataclasses.dataclass(frozen=True, eq=False)
class NoiseOptions:
    """A level, a kind or a complete model of noise. `resolve_noise` estimates the rest.

    Attributes:
      sigma: The RMS level.
      noise: One of `NOISE_KINDS`, or a model whose parameters broadcast to an (H, W, C) frame.
      trust_sigma: Use `sigma` or `noise` without checking it against the data.
      outliers: One of `OUTLIER_MODES`: which single-pixel outliers are replaced.
      channels: One of `CHANNEL_MODES`: whether three channels are denoised jointly.
      is_rgb_layout: Whether the data's layout declares red, green and blue; see `bind_layout`.
    """

    sigma: float | None = None
    noise: str | Noise | None = None
    trust_sigma: bool = False
    outliers: str = "auto"
    channels: str = "auto"
    is_rgb_layout: bool = True

    def __post_init__(self) -> None:
        require_choice("outliers", self.outliers, OUTLIER_MODES)
        require_choice("channels", self.channels, CHANNEL_MODES)
        if self.sigma is not None:
            require_positive("sigma", self.sigma)
        if not isinstance(self.noise, Noise | None):
            require_choice("noise", self.noise, NOISE_KINDS)
        elif self.noise is not None and self.sigma is not None:
            raise JaxsureError("give sigma or a noise model, not both")

    @property
    def kind(self) -> str | None:
        return self.noise if isinstance(self.noise, str) else None

    @property
    def is_specified(self) -> bool:
        return self.sigma is not None or self.noise is not None

    @property
    def is_level_given(self) -> bool:
        """Whether the level is given, and so is the same for every frame."""
        return self.sigma is not None or isinstance(self.noise, Noise)

    @property
    def complete_model(self) -> Noise | None:
        """The noise model, if the options leave nothing to estimate."""
        if self.trust_sigma and self.sigma is not None and self.kind in (None, "gaussian"):
            return Gaussian(self.sigma)
        return self.noise if isinstance(self.noise, Noise) else None

    @property
    def colour(self) -> bool | None:
        """Whether three channels are denoised jointly, or None if the estimator decides."""
        if self.channels != "auto":
            return self.channels == "rgb"
        return None if self.is_rgb_layout else False

    def bind_layout(self, is_rgb: bool) -> NoiseOptions:
        """Returns these options for data whose layout does or does not declare RGB channels."""
        return dataclasses.replace(self, is_rgb_layout=is_rgb)

    def get_checkpoint_settings(self) -> dict[str, object]:
        """Returns the options that identify a training run, under their stored keys.

        `channels` is omitted at its default, so that checkpoints which predate it still match.
        """
        settings: dict[str, object] = {
            "sigma": self.sigma,
            "noise": self.noise,
            "outliers": self.outliers,
            "trust": None,
        }
        return settings if self.channels == "auto" else settings | {"channels": self.channels}
