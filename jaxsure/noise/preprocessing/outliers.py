"""Detection and replacement of single pixels far outside the noise: impulses and spikes.

An impulse is one of many isolated pixels that are stuck at the minimum or the maximum, which no
scene produces. Any other isolated outlier is a spike: a hot pixel, but possibly a star or a bead.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.ndimage
from jaxtyping import Float, Int, Real

from jaxsure.data.layout import Frame

type Plane = Real[np.ndarray, "height width"]
type FlatIndices = Int[np.ndarray, " count"]

OUTLIER_MODES = ("auto", "keep", "remove")
_ROW_OFFSETS, _COLUMN_OFFSETS = np.delete(np.indices((3, 3)).reshape(2, -1) - 1, 4, axis=1)
_NEIGHBOUR_WEIGHTS = 1 / (_ROW_OFFSETS**2 + _COLUMN_OFFSETS**2) ** 2
_SAMPLED_ROWS = 64
_STRIP_VALUES = 2**20


@dataclasses.dataclass(frozen=True)
class _Thresholds:
    """Heights are in interquartile ranges of the neighbours, each about 1.2 sigma.

    Attributes:
      spike_height: The minimum height of a spike.
      evidence_height: The minimum height of a pixel that is evidence of impulse noise.
      impulse_height: The minimum height of an impulse, once impulse noise is established.
      max_neighbour_fraction: The maximum height of a neighbour, relative to the outlier's. Optics
        spread a point further than this, unless it is under 0.6 pixels wide.
      min_impulse_count: The minimum number of evident impulses at one extreme.
      near_extreme_fraction: A pixel nearly reaches the extreme if it covers this fraction of the
        distance from its neighbours' median.
      min_isolated_fraction: The fraction of the pixels at an extreme that must be evident impulses.
    """

    spike_height: float = 6.0
    evidence_height: float = 3.0
    impulse_height: float = 1.5
    max_neighbour_fraction: float = 0.25
    min_impulse_count: int = 8
    near_extreme_fraction: float = 0.6
    min_isolated_fraction: float = 0.1


_THRESHOLDS = _Thresholds()


class OutlierCounts(NamedTuple):
    """The number of impulses and spikes that were detected, and the total that was replaced."""

    impulses: int = 0
    spikes: int = 0
    removed: int = 0


class _Extreme(NamedTuple):
    """A plane's maximum or minimum, the evident impulses at it, and the spikes towards it."""

    value: float
    impulse_count: int
    spikes: FlatIndices


class _Peaks(NamedTuple):
    """Local maxima of `sign * plane`, with statistics of their eight neighbours in that sign."""

    indices: FlatIndices
    pixels: Float[np.ndarray, " count"]
    median: Float[np.ndarray, " count"]
    second_highest: Float[np.ndarray, " count"]
    spread: Float[np.ndarray, " count"]


def repair_outliers(frame: Frame, mode: str) -> tuple[Frame, OutlierCounts]:
    """Replaces outliers with the weighted mean of their neighbours, in a copy if there are any.

    `mode` "auto" replaces impulses, "remove" spikes too, and "keep" neither.
    """
    if min(frame.shape[:2]) <= 2:
        return frame, OutlierCounts()
    repaired, counts = frame, np.zeros(3, int)
    for channel in range(frame.shape[2]):
        plane = frame[..., channel]
        impulses, spikes = _find_outliers(plane)
        by_mode = {"keep": spikes[:0], "auto": impulses, "remove": np.append(impulses, spikes)}
        removed = by_mode[mode]
        counts += len(impulses), len(spikes), len(removed)
        if len(removed):
            repaired = np.array(frame) if repaired is frame else repaired
            rows, columns = np.divmod(removed, plane.shape[1])
            repaired[rows, columns, channel] = _interpolate_pixels(plane, removed)
    return repaired, OutlierCounts(*counts.tolist())


def _find_outliers(plane: Plane) -> tuple[FlatIndices, FlatIndices]:
    """Returns the impulses and the spikes."""
    min_spread = _estimate_min_spread(plane)
    extremes = [_analyse_extreme(plane, sign, min_spread) for sign in (1, -1) if min_spread > 0]
    # In a scanned page, gaps between strokes are isolated and white, but most white is paper.
    has_impulses = any(
        count and count > _THRESHOLDS.min_isolated_fraction * np.sum(plane == value)
        for value, count, _ in extremes
    )
    all_impulses, all_spikes = [np.empty(0, int)], [np.empty(0, int)]
    for value, impulse_count, spikes in extremes:
        if has_impulses and impulse_count:
            density = impulse_count / plane.size
            all_impulses.append(_find_impulses(plane, value, density, min_spread))
            spikes = spikes[_gather_neighbourhoods(plane, spikes)[0] != value]
        all_spikes.append(spikes)
    return np.concatenate(all_impulses), np.concatenate(all_spikes)


def _analyse_extreme(plane: Plane, sign: int, min_spread: float) -> _Extreme:
    """Analyses the maximum if `sign` is 1, and the minimum if it is -1."""
    peaks = _measure_peaks(plane, sign, _THRESHOLDS.evidence_height * min_spread, min_spread)
    height, neighbour_height = peaks.pixels - peaks.median, peaks.second_highest - peaks.median
    is_sharp = neighbour_height < _THRESHOLDS.max_neighbour_fraction * height
    is_sharp &= height > _THRESHOLDS.evidence_height * peaks.spread
    min_spike_height = _THRESHOLDS.spike_height * np.maximum(peaks.spread, neighbour_height)
    is_spike = is_sharp & (peaks.pixels - peaks.second_highest > min_spike_height)

    extreme = (np.fmax if sign > 0 else np.fmin).reduce(plane, axis=None)
    is_extreme = sign * peaks.pixels == extreme
    impulse_count = int(np.sum(is_sharp & is_extreme))
    # The tail of the noise or of a scene has many more values short of the extreme than at it.
    is_impulse_noise = (
        impulse_count >= _THRESHOLDS.min_impulse_count
        and impulse_count > 2 * np.sum(is_sharp & ~is_extreme)
        and impulse_count > _count_near_extremes(plane, sign, float(extreme), min_spread)
    )
    return _Extreme(extreme, impulse_count if is_impulse_noise else 0, peaks.indices[is_spike])


def _estimate_min_spread(plane: Plane) -> float:
    """Returns the typical interquartile range of neighbours, or the quantisation step if larger."""
    rows = plane[:: len(plane) // _SAMPLED_ROWS + 1, :: plane.shape[1] // 2**16 + 1].astype(float)
    steps = np.abs(np.diff(np.where(np.isinf(rows), np.nan, rows), axis=1))
    steps = steps[~np.isnan(steps)]
    if not steps.any():
        return 0.0
    return max(1.25 * float(np.median(steps)), float(steps[steps > 0].min()))


def _measure_peaks(plane: Plane, sign: int, min_height: float, min_spread: float) -> _Peaks:
    indices = _find_peaks(plane, sign, min_height)
    pixels, neighbours = _gather_neighbourhoods(plane, indices)
    ranked = np.sort(sign * neighbours, axis=1)
    spread = np.maximum(ranked[:, 5] - ranked[:, 2], min_spread)
    return _Peaks(indices, sign * pixels, ranked[:, 3:5].mean(axis=1), ranked[:, -2], spread)


def _find_peaks(plane: Plane, sign: int, min_height: float) -> FlatIndices:
    """Returns where `sign * plane` exceeds both row, or both column, neighbours by `min_height`."""
    height, width = plane.shape
    strip_height = max(_STRIP_VALUES // width, 1)
    indices = []
    for top in range(0, height, strip_height):
        bottom = min(top + strip_height, height)
        strip = plane[_reflect_indices(np.arange(top - 1, bottom + 1), height)]
        strip = sign * strip.astype(np.result_type(strip.dtype, np.float32))
        strip = np.concatenate([strip[:, 1:2], strip, strip[:, -2:-1]], axis=1)
        horizontal = np.maximum(strip[1:-1, :-2], strip[1:-1, 2:])
        vertical = np.maximum(strip[:-2, 1:-1], strip[2:, 1:-1])
        centre = strip[1:-1, 1:-1]
        is_peak = (centre > np.minimum(horizontal, vertical) + min_height) & np.isfinite(centre)
        indices.append(np.flatnonzero(is_peak) + top * width)
    return np.concatenate(indices)


def _count_near_extremes(plane: Plane, sign: int, extreme: float, min_spread: float) -> int:
    """Counts the pixels that nearly reach `extreme`, where reaching it would be evidence.

    Photon counts end at zero, so their whole lower tail is stuck there. But ones then outnumber
    zeros, which this count detects.
    """
    fraction, evidence_height = _THRESHOLDS.near_extreme_fraction, _THRESHOLDS.evidence_height
    peaks = _measure_peaks(plane, sign, fraction * evidence_height * min_spread, min_spread)
    distance = sign * extreme - peaks.median
    is_isolated = distance > evidence_height * peaks.spread
    is_isolated &= (
        peaks.second_highest - peaks.median < _THRESHOLDS.max_neighbour_fraction * distance
    )
    is_near = (peaks.pixels - peaks.median > fraction * distance) & (peaks.pixels != sign * extreme)
    return int(np.sum(is_isolated & is_near))


def _find_impulses(plane: Plane, extreme: float, density: float, min_spread: float) -> FlatIndices:
    """Returns the pixels equal to `extreme` that differ from their neighbours' mean.

    Connected components that are too large for random impulses at `density` are excluded.
    """
    labels = scipy.ndimage.label(plane == extreme, np.ones((3, 3)))[0].ravel()
    indices = np.flatnonzero(labels)
    # A component grows by one pixel with a probability of about 8 * density.
    max_component_size = 2 + np.log(density * plane.size) / -np.log(min(8 * density, 0.8))
    indices = indices[np.bincount(labels[indices])[labels[indices]] <= max_component_size]
    heights = np.abs(_interpolate_pixels(plane, indices).astype(float) - float(extreme))
    return indices[heights > _THRESHOLDS.impulse_height * min_spread]


def _interpolate_pixels(plane: Plane, indices: FlatIndices) -> Real[np.ndarray, " count"]:
    """Returns each pixel's weighted mean over its finite neighbours that are not in `indices`."""
    pixels, neighbours = _gather_neighbourhoods(plane, indices)
    rows, columns = _get_neighbour_indices(plane, indices)
    is_valid = np.isfinite(neighbours) & ~np.isin(rows * plane.shape[1] + columns, indices)
    weights = is_valid * _NEIGHBOUR_WEIGHTS
    totals = np.sum(weights * np.where(is_valid, neighbours, 0), axis=1)
    means = np.divide(totals, weights.sum(axis=1), out=pixels, where=is_valid.any(axis=1))
    return (means if plane.dtype.kind == "f" else np.rint(means)).astype(plane.dtype)


def _gather_neighbourhoods(
    plane: Plane, indices: FlatIndices
) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, "count 8"]]:
    """Returns the pixels at `indices` and their neighbours."""
    pixels = plane[*np.divmod(indices, plane.shape[1])]
    return pixels.astype(float), plane[*_get_neighbour_indices(plane, indices)].astype(float)


def _get_neighbour_indices(
    plane: Plane, indices: FlatIndices
) -> tuple[Int[np.ndarray, "count 8"], Int[np.ndarray, "count 8"]]:
    height, width = plane.shape
    rows, columns = np.divmod(indices[:, None], width)
    return (
        _reflect_indices(rows + _ROW_OFFSETS, height),
        _reflect_indices(columns + _COLUMN_OFFSETS, width),
    )


def _reflect_indices(indices: Int[np.ndarray, "*shape"], size: int) -> Int[np.ndarray, "*shape"]:
    return size - 1 - np.abs(size - 1 - np.abs(indices))
