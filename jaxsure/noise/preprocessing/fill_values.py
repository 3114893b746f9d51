"""Detection of values that are not measurements: markers, saturated lines, blank backgrounds."""

import numpy as np
import scipy.ndimage
from jaxtyping import Bool, Real

from jaxsure.data.bands import BLOCK_SIZE
from jaxsure.data.layout import Frame

# An extreme value is a marker if it lies this many times the range of the other values beyond them.
_MARKER_GAP_RATIO = 30.0
# The number of distinct values, at each end of the range, that can be markers.
_MAX_MARKER_VALUES = 3
# A blank background has the minimum over squares of this size, and over this fraction of the frame.
_MIN_MASK_SIZE, _MIN_MASK_FRACTION = 7, 0.01
# Clipped values and zero counts are scattered: they make up this fraction of the other pixels, or
# are adjacent to that fraction of them.
_MAX_SCATTERED_FRACTION, _MAX_BORDERING_FRACTION = 0.005, 0.5


def mask_with_nan(frame: Frame, mask: Bool[np.ndarray, "height width channels"]) -> Frame:
    """Returns `frame` with NaN at `mask`, in a dtype that holds the other values exactly."""
    if not mask.any():
        return frame
    masked = frame.astype(np.result_type(frame.dtype.newbyteorder("="), np.float32))
    masked[mask] = np.nan
    return masked


def find_markers(frame: Frame) -> Bool[np.ndarray, "height width channels"]:
    """Returns where a value is too far from all others in its channel to be a measurement."""
    return np.stack([_find_plane_markers(plane) for plane in np.moveaxis(frame, 2, 0)], axis=2)


def _find_plane_markers(
    plane: Real[np.ndarray, "height width"],
) -> Bool[np.ndarray, "height width"]:
    is_finite = np.isfinite(plane)
    interior = plane.ravel() if is_finite.all() else plane[is_finite]
    extremes = []
    for _ in range(_MAX_MARKER_VALUES):
        if not interior.size or (low := interior.min()) == (high := interior.max()):
            break
        extremes += [low, high]
        interior = interior[(interior > low) & (interior < high)]
    if not interior.size or (low := float(interior.min())) == (high := float(interior.max())):
        return np.zeros(plane.shape, bool)
    gap = _MARKER_GAP_RATIO * (high - low)
    markers = [value for value in extremes if not low - gap < float(value) < high + gap]
    return np.isin(plane, markers) if markers else np.zeros(plane.shape, bool)


def find_saturated_lines(frame: Frame) -> Bool[np.ndarray, "height width channels"]:
    """Returns where whole rows or columns are at a channel's maximum.

    A flash or a stimulation pulse causes that, and may start or end within the adjacent line. If
    other pixels reach the maximum too, it is part of the scene, as white paper is.
    """
    is_saturated = np.zeros(frame.shape, bool)
    if min(frame.shape[:2]) < BLOCK_SIZE:
        return is_saturated
    for index in range(frame.shape[2]):
        is_maximum = frame[..., index] == np.fmax.reduce(frame[..., index], axis=None)
        rows, columns = is_maximum.all(axis=1), is_maximum.all(axis=0)
        if rows.any() or columns.any():
            is_near = np.logical_or.outer(*map(scipy.ndimage.binary_dilation, (rows, columns)))
            if np.sum(is_maximum & ~is_near) < _MAX_SCATTERED_FRACTION * np.sum(~is_near):
                is_saturated[..., index] = is_maximum & is_near
    return is_saturated


def find_blank_background(frame: Frame) -> Bool[np.ndarray, "height width"]:
    """Returns the solid regions that have been set to the frame's minimum in every channel."""
    is_minimum = np.all(frame == np.fmin.reduce(frame, axis=None), axis=2)
    if not _MIN_MASK_FRACTION < is_minimum.mean() < 1:
        return np.zeros_like(is_minimum)
    labels, label_count = scipy.ndimage.label(is_minimum)
    is_solid = np.zeros(label_count + 1, bool)
    is_solid[labels[scipy.ndimage.minimum_filter(is_minimum, _MIN_MASK_SIZE)]] = True
    is_background = is_solid[labels]
    bordering_fraction = scipy.ndimage.maximum_filter(is_minimum, 3)[~is_minimum].mean()
    scattered_fraction = is_minimum[~is_background].mean()
    return is_background & (
        scattered_fraction < _MAX_SCATTERED_FRACTION
        and bordering_fraction < _MAX_BORDERING_FRACTION
    )
