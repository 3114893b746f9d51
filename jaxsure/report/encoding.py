"""Arrays and PNG files as text that can be embedded in a page."""

import base64
import zlib
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Real

# The 16-bit code of NaN. `viewer.js` has the same constant.
_MISSING_CODE = 2**16 - 1
# Quantisation steps per median absolute difference. Rounding then adds under 2% of the noise.
_STEPS_PER_DIFFERENCE = 16


class EncodedArray(TypedDict):
    """A channel-last array, whose values are `offsets[channel] + code * steps[channel]`.

    `data` is the base64 of the zlib stream of all low bytes, followed by all high bytes.
    """

    shape: list[int]
    offsets: list[float]
    steps: list[float]
    data: str


def encode_array(
    array: Real[np.ndarray, "*pixels channels"],
    resolution: Float[np.ndarray, " channels"] | float = 0.0,
) -> EncodedArray:
    """Quantises each channel to 16 bits, or in steps of `resolution` if those are larger."""
    pixels = _replace_infinities(array).reshape(-1, array.shape[-1])
    offsets = np.nan_to_num(np.fmin.reduce(pixels))
    spans = np.nan_to_num(np.fmax.reduce(pixels)) - offsets
    steps = np.maximum(spans / (_MISSING_CODE - 1), resolution)
    codes = np.rint((pixels - offsets) / np.where(steps > 0, steps, 1))
    codes = np.nan_to_num(codes, nan=_MISSING_CODE).astype("<u2")
    byte_planes = codes.reshape(-1, 1).view(np.uint8).T.tobytes()
    return {
        "shape": list(array.shape),
        "offsets": offsets.tolist(),
        "steps": steps.tolist(),
        "data": base64.b64encode(zlib.compress(byte_planes, 3)).decode(),
    }


def encode_pair(
    before: Real[np.ndarray, "*pixels channels"], after: Real[np.ndarray, "*pixels channels"]
) -> tuple[EncodedArray, EncodedArray]:
    """Encodes two arrays just finely enough to show their difference."""
    difference = _replace_infinities(before) - _replace_infinities(after)
    # The median is not raised by a few replaced outliers.
    magnitudes = np.abs(np.nan_to_num(difference)).reshape(-1, before.shape[-1])
    resolution = np.median(magnitudes, axis=0) / _STEPS_PER_DIFFERENCE
    return encode_array(before, resolution), encode_array(after, resolution)


def encode_data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _replace_infinities(array: Real[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Returns a C-contiguous float64 copy in which infinities are NaN."""
    return np.ascontiguousarray(np.where(np.isfinite(array), array, np.nan), float)
