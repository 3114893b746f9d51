"""Piecewise-linear interpolation of a variance over brightness knots and over a spatial grid."""

import jax
import numpy as np
from jaxtyping import Float

from jaxsure.data.tiling import Region

# The number of brightness values at which a variance curve is given.
KNOT_COUNT = 8
# The spatial factor is given on a square grid with this many points along each axis.
GRID_SIZE = 3


def compute_hat_weights[Array: (np.ndarray, jax.Array)](position: Array, count: int) -> Array:
    """Returns the (..., count) weights of linear interpolation at positions from 0 to count − 1."""
    xp = position.__array_namespace__()
    return xp.maximum(1 - xp.abs(position[..., None] - xp.arange(count, dtype=position.dtype)), 0)


def compute_knot_weights(
    brightness: Float[np.ndarray, "blocks channels cells"], knots: Float[np.ndarray, "channels 8"]
) -> Float[np.ndarray, "blocks channels cells 8"]:
    positions = [
        np.interp(brightness[:, channel], channel_knots, np.arange(KNOT_COUNT))
        for channel, channel_knots in enumerate(knots)
    ]
    return compute_hat_weights(np.stack(positions, axis=1).astype(np.float32), KNOT_COUNT)


def compute_grid_weights(positions: Float[np.ndarray, "blocks 2"]) -> Float[np.ndarray, "blocks 9"]:
    """Returns the bilinear weights of (row, column) `positions` from 0 to 1."""
    rows, columns = compute_hat_weights(positions.T.astype(np.float32) * (GRID_SIZE - 1), GRID_SIZE)
    return (rows[:, :, None] * columns[:, None]).reshape(-1, GRID_SIZE**2)


def interpolate_spatial_factor(
    grid: Float[np.ndarray, "3 3"], shape: tuple[int, ...], window: Region
) -> Float[np.ndarray, "height width"]:
    """Returns the factor at each pixel of `window`, where `grid` spans an image of `shape`."""
    row_weights, column_weights = (
        compute_hat_weights(
            (np.arange(size, dtype=np.float32)[span] + 0.5) / size * (GRID_SIZE - 1), GRID_SIZE
        )
        for size, span in zip(shape, window, strict=False)
    )
    grid_rows = np.einsum("ij,wj->iw", grid.astype(np.float32), column_weights)
    return np.einsum("hi,iw->hw", row_weights, grid_rows)
