"""Converting a noise description to the arrays that a network takes, in noise units."""

import numpy as np
from jaxtyping import Float

from jaxsure.data import bands
from jaxsure.data.colour import OPPONENT_BASIS
from jaxsure.data.tiling import Region
from jaxsure.errors import JaxsureError
from jaxsure.noise.models.description import ChannelFit, NoiseFit
from jaxsure.noise.models.interpolation import KNOT_COUNT, interpolate_spatial_factor

# The knots that represent a linear variance, in noise levels from the mean.
_LINE_KNOTS = np.array([-1e6, -1e3, -30, -3, 3, 30, 1e3, 1e6])


def compute_variance_curve(
    channel: ChannelFit, mean: float, sigma: float
) -> Float[np.ndarray, "2 knots"]:
    """Returns brightnesses relative to `mean` and the variance at each, in units of `sigma`."""
    if channel.curve is not None:
        brightness = np.asarray(channel.curve.brightness, float)
        positions = np.linspace(0, len(brightness) - 1, KNOT_COUNT)
        knots = np.interp(positions, np.arange(len(brightness)), brightness)
        variances = channel.curve.replace(place=None).variance(knots)
        return np.stack([(knots - mean) / sigma, variances / sigma**2])
    slope = channel.gain / sigma
    intercept = 1 if channel.has_variance_map else channel.compute_variance(mean) / sigma**2
    # Clipping the line at zero variance also avoids cancellation of large numbers in float32.
    knots = np.maximum(_LINE_KNOTS, -intercept / slope) if slope else _LINE_KNOTS
    return np.stack([knots, slope * knots + intercept])


def compute_spatial_factor(
    channel: ChannelFit, sigma: float, frame_shape: tuple[int, ...], window: Region
) -> Float[np.ndarray, "height width"]:
    """Returns the factor on the variance curve at each pixel in `window` of a frame."""
    if channel.curve is not None and channel.curve.place is not None:
        return interpolate_spatial_factor(np.asarray(channel.curve.place), frame_shape, window)
    if not channel.has_variance_map:
        return np.broadcast_to(np.float32(1), frame_shape[:2])[window]
    variances = np.broadcast_to(channel.compute_variance(None), frame_shape[:2])[window]
    return (variances / sigma**2).astype(np.float32)


def resize_correlation(
    correlation: Float[np.ndarray, "_ _"], radii: tuple[int, int]
) -> Float[np.ndarray, "rows columns"]:
    """Crops or zero-pads a centred correlation to these row and column radii."""
    row_radius, column_radius = radii
    top, left = np.array(correlation.shape) // 2
    padded = np.pad(correlation, ((row_radius,) * 2, (column_radius,) * 2))
    cropped = padded[top : top + 2 * row_radius + 1, left : left + 2 * column_radius + 1]
    return cropped.astype(np.float32)


def compute_colour_correlation(
    spectrum: Float[np.ndarray, "3 6 6"], radii: tuple[int, int]
) -> Float[np.ndarray, "rows columns 3 3"]:
    """Returns the correlation by offset and pair of channels, from the opponent planes' spectra."""
    planes = [resize_correlation(plane, radii) for plane in bands.convert_to_correlation(spectrum)]
    covariance = np.einsum("pab,pc,pd->abcd", planes, OPPONENT_BASIS, OPPONENT_BASIS)
    variances = np.diagonal(covariance[*radii])
    return (2 * covariance / np.add.outer(variances, variances)).astype(np.float32)


def check_variance_map(fit: NoiseFit, frame_shape: tuple[int, ...]) -> None:
    """Raises JaxsureError if a variance map in `fit` does not broadcast to `frame_shape`."""
    for channel in fit.noisy_channels:
        if not channel.has_variance_map:
            continue
        map_shape = np.shape(channel.compute_variance(None))
        sizes = zip(map_shape, frame_shape, strict=False)
        if any(size not in (1, expected) for size, expected in sizes):
            raise JaxsureError(
                f"a variance map of shape {map_shape} does not fit frames of {frame_shape[:2]}"
            )
