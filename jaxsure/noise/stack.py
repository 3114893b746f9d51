"""A stack of preprocessed frames, with the estimate of their noise."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool

from jaxsure.data.layout import Frame, Stack
from jaxsure.data.tiling import Region
from jaxsure.errors import JaxsureError
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.estimation.resolution import describe_low_level, estimate_noise, resolve_noise
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.preprocessing.frame import PreprocessingCache
from jaxsure.noise.preprocessing.outliers import OutlierCounts


@dataclasses.dataclass(frozen=True, eq=False)
class NoisyStack(Stack):
    """A stack whose frames pass through `preprocess_frame`, and whose noise is estimated once."""

    options: NoiseOptions = dataclasses.field(default_factory=NoiseOptions)

    @classmethod
    def from_stack(cls, stack: Stack, options: NoiseOptions) -> NoisyStack:
        if options.channels == "rgb" and stack.shape[2] != 3:
            raise JaxsureError(
                f"channels=rgb needs 3 channels, but axes {stack.layout.axes} of shape "
                f"{stack.layout.shape} give {stack.shape[2]}; set axes, or leave channels out"
            )
        return cls(
            stack.pixels,
            stack.layout,
            stack.has_alpha,
            stack.release_pages,
            stack.fill_value,
            options.bind_layout(stack.is_rgb),
        )

    @functools.cached_property
    def estimate(self) -> NoiseFit:
        """The result of `estimate_noise` on all frames together."""
        return estimate_noise(self.options, self)

    def resolve_noise(self, shared: NoiseFit | None = None) -> NoiseFit:
        """Returns the noise to remove. `shared` is another fit, which is used where it agrees."""
        return resolve_noise(self.options, self, shared, self.estimate)

    def get_level_note(self) -> str:
        """Returns the message for a given level below the estimate, or "" for any other level."""
        if self.options.trust_sigma or not self.options.is_level_given:
            return ""
        return describe_low_level(self.options, self.estimate, self)

    def read_raw_frame(self, index: int) -> Frame:
        """Returns a frame as it is stored, without preprocessing."""
        return super().__getitem__(index)

    def __getitem__(self, index: int) -> Frame:  # type: ignore[override]
        return self._cache.get_pixels(index, self.read_raw_frame(index))

    def find_unmeasured(
        self, index: int, region: Region
    ) -> Bool[np.ndarray, "height width channels"]:
        """Returns the values in `region` of a frame that denoising must leave unchanged."""
        return self._cache.get_frame(index, self.read_raw_frame(index)).find_unmeasured(region)

    @property
    def outlier_counts(self) -> OutlierCounts:
        """The totals over the frames that have been accessed."""
        return self._cache.outlier_counts

    @functools.cached_property
    def _cache(self) -> PreprocessingCache:
        return PreprocessingCache(self.fill_value, self.options.outliers)
