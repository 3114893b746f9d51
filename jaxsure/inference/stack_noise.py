"""The noise description with which each frame of a stack is denoised."""

import dataclasses

from jaxsure.data import bands
from jaxsure.data.layout import Frame
from jaxsure.inference.capabilities import check_channel_mode, check_noise_supported
from jaxsure.inference.conditioning import check_variance_map
from jaxsure.inference.fallback import Fallback
from jaxsure.inference.model import Model
from jaxsure.noise.estimation.features import MAX_TRAINING_BLOCKS
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.estimation.resolution import resolve_noise
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.stack import NoisyStack


@dataclasses.dataclass(frozen=True)
class StackNoise:
    """The noise of a whole stack, and the rule that gives the noise of each frame.

    Attributes:
      fit: The noise of all frames together.
      options: What the caller specified.
      is_uniform: Whether `fit` is known to describe every frame, as it does if there is only one.
      is_for_conditioned_model: Whether the denoiser takes a description of any noise.
      fallback: Overrides the noise of the frames that failed verification.
    """

    fit: NoiseFit
    options: NoiseOptions
    is_uniform: bool
    is_for_conditioned_model: bool = False
    fallback: Fallback = dataclasses.field(default_factory=Fallback)

    @classmethod
    def from_stack(cls, stack: NoisyStack) -> StackNoise:
        """Describes the noise for a denoiser that has no record of training."""
        return cls(stack.resolve_noise(), stack.options, len(stack) == 1)

    @classmethod
    def from_model(cls, model: Model, stack: NoisyStack) -> StackNoise:
        """Describes the noise for `model`, and raises JaxsureError if it is unsupported.

        A model that is not noise-conditioned keeps its training noise if the stack agrees with it.
        """
        options, is_conditioned = stack.options, model.traits.is_noise_conditioned
        check_channel_mode(model, options.channels)
        fit = model.get_training_noise(stack.shape[2])
        if options.colour is not None:
            fit = NoiseFit(fit.channels, options.colour, fit.spectrum if options.colour else None)
        if options.sigma is not None:
            fit = fit.replace_channels(
                channel.rescale(options.sigma) if channel.has_noise else channel
                for channel in fit.channels
            )
        if options.is_specified or is_conditioned or not options.trust_sigma:
            fit = stack.resolve_noise(None if is_conditioned else fit)
        check_variance_map(fit, stack.shape)
        if not options.trust_sigma:
            check_noise_supported(model, fit)
        return cls(fit, options, len(stack) == 1, is_conditioned)

    def estimate_frame_noise(self, frame: Frame) -> NoiseFit:
        """Returns the noise to remove from one frame, after any fallback."""
        return self.fallback.apply(self._fit_frame(frame), frame)

    def apply_fallback(self, fallback: Fallback, frame: Frame) -> StackNoise:
        """Returns this noise under `fallback`. The stack's white floor is measured in `frame`."""
        fit = dataclasses.replace(fallback, frame_channels={}).apply(self.fit, frame)
        return dataclasses.replace(self, fit=fit, fallback=fallback)

    def _fit_frame(self, frame: Frame) -> NoiseFit:
        """A frame that is too small for a reliable estimate keeps `fit` if it agrees with it."""
        uses_training_noise = self.options.trust_sigma and not self.is_for_conditioned_model
        if self.options.is_level_given or uses_training_noise or self.is_uniform:
            return self.fit
        is_large = frame[..., 0].size >= MAX_TRAINING_BLOCKS * bands.BLOCK_SIZE**2
        shared_fit = None if is_large and self.is_for_conditioned_model else self.fit
        return resolve_noise(self.options, [frame], shared_fit)
