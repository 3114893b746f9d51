"""The preprocessing of one frame, and a cache for the frames of a stack."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool

from jaxsure.data.layout import Frame
from jaxsure.data.tiling import Region
from jaxsure.noise.preprocessing.fill_values import (
    find_blank_background,
    find_markers,
    find_saturated_lines,
    mask_with_nan,
)
from jaxsure.noise.preprocessing.outliers import OutlierCounts, repair_outliers


@dataclasses.dataclass(frozen=True, eq=False)
class PreprocessedFrame:
    """The result of `preprocess_frame`.

    Attributes:
      raw: The input frame.
      pixels: The frame with outliers replaced and NaN for missing measurements. It is `raw`
        itself if nothing changed.
      outlier_counts: The outliers that were detected and replaced.
    """

    raw: Frame
    pixels: Frame
    outlier_counts: OutlierCounts

    @functools.cached_property
    def blank_background(self) -> Bool[np.ndarray, "height width"]:
        """It is not NaN in `pixels`, since it tells the noise estimator the type of image."""
        return find_blank_background(self.raw)

    def find_unmeasured(self, region: Region) -> Bool[np.ndarray, "height width channels"]:
        """Returns where `region` is missing or is a blank background."""
        return np.isnan(self.pixels[region]) | self.blank_background[region][..., None]


def preprocess_frame(
    frame: Frame, fill_value: float | None = None, outlier_mode: str = "auto"
) -> PreprocessedFrame:
    """Masks fill values, saturated lines and markers, and replaces outliers.

    `frame` is not modified. `outlier_mode` is one of `OUTLIER_MODES`.
    """
    pixels = frame if fill_value is None else mask_with_nan(frame, frame == fill_value)
    pixels = mask_with_nan(pixels, find_saturated_lines(pixels))
    pixels, outlier_counts = repair_outliers(pixels, outlier_mode)
    return PreprocessedFrame(frame, mask_with_nan(pixels, find_markers(pixels)), outlier_counts)


class PreprocessingCache:
    """Memoises `preprocess_frame` by frame index, and holds the pixels of at most one frame.

    A frame that preprocessing leaves unchanged, as most are, is never analysed twice.
    """

    def __init__(self, fill_value: float | None, outlier_mode: str) -> None:
        self._fill_value, self._outlier_mode = fill_value, outlier_mode
        self._outlier_counts: dict[int, OutlierCounts] = {}
        self._unchanged_indices: set[int] = set()
        self._latest: tuple[int, PreprocessedFrame] | None = None

    @property
    def outlier_counts(self) -> OutlierCounts:
        """The totals over the frames that have been preprocessed."""
        rows = zip(OutlierCounts(), *self._outlier_counts.values(), strict=True)
        return OutlierCounts(*map(sum, rows))

    def get_pixels(self, index: int, raw: Frame) -> Frame:
        """Returns the preprocessed pixels. An unchanged frame does not evict the cached one."""
        return raw if index in self._unchanged_indices else self.get_frame(index, raw).pixels

    def get_frame(self, index: int, raw: Frame) -> PreprocessedFrame:
        if (latest := self._latest) and latest[0] == index:
            return latest[1]
        latest = self._latest = None  # Frees one frame before the next is allocated.
        if index in self._unchanged_indices:
            frame = PreprocessedFrame(raw, raw, self._outlier_counts[index])
        else:
            frame = preprocess_frame(raw, self._fill_value, self._outlier_mode)
            self._outlier_counts[index] = frame.outlier_counts
            if frame.pixels is raw:
                self._unchanged_indices.add(index)
        self._latest = index, frame
        return frame
