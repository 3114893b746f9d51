"""Detection and filling of the regions of an image in which a noise model does not hold."""

import numpy as np
import scipy.ndimage
from jaxtyping import Bool, Float, Real, Shaped

# A pixel counts as clipped if this fraction of the window around it is.
_CLIPPING_WINDOW_SIZE, _MAX_CLIPPED_FRACTION = 7, 0.1
# A missing value is filled from the smallest of these windows that contains a finite value.
_FILL_WINDOW_SIZES = (5, 25)


def find_noisy_pixels(
    plane: Real[np.ndarray, "height width"], is_photon_count: bool
) -> Bool[np.ndarray, "height width"]:
    """Returns False where clipping, constant padding or a missing value has removed the noise.

    Only a pixel's neighbours decide whether it counts as clipped, since selecting by its own value
    would bias the remaining pixels. If `is_photon_count`, the minimum is zero photons, which is
    not clipping.
    """
    is_missing = ~np.isfinite(plane)
    if is_missing.all():
        return ~is_missing
    finite = plane[~is_missing] if is_missing.any() else plane
    is_minimum, is_clipped = plane == finite.min(), plane == finite.max()
    is_flat_row = (plane[:, 1:-1] == plane[:, :-2]) & (plane[:, 1:-1] == plane[:, 2:])
    is_flat_column = (plane[1:-1] == plane[:-2]) & (plane[1:-1] == plane[2:])
    is_clipped[1:-1, 1:-1] |= (
        is_flat_row[:-2] & is_flat_row[1:-1] & is_flat_row[2:] & is_flat_column[:, 1:-1]
    )
    is_clipped = is_clipped & ~is_minimum if is_photon_count else is_clipped | is_minimum
    if is_missing.any():
        is_missing = scipy.ndimage.maximum_filter(is_missing, _FILL_WINDOW_SIZES[0])
    if is_clipped.sum() <= 2:
        return ~is_missing
    clipped_fraction = compute_local_mean(is_clipped, _CLIPPING_WINDOW_SIZE)
    clipped_fraction -= is_clipped / np.float32(_CLIPPING_WINDOW_SIZE**2)
    return ~is_missing & (clipped_fraction < _MAX_CLIPPED_FRACTION)


def fill_missing(
    image: Float[np.ndarray, "height width ..."],
) -> Float[np.ndarray, "height width ..."]:
    """Replaces each NaN or infinity in a zero-mean `image` with its local mean, or else with 0."""
    is_finite = np.isfinite(image)
    if is_finite.all():
        return image
    filled = zero_filled = np.where(is_finite, image, 0)
    for window_size in reversed(_FILL_WINDOW_SIZES):
        finite_fraction = compute_local_mean(is_finite, window_size)
        is_fillable = ~is_finite & (finite_fraction > 0.5 / window_size**2)
        means = compute_local_mean(zero_filled, window_size)
        filled = np.where(is_fillable, means / np.where(is_fillable, finite_fraction, 1), filled)
    return filled


def compute_local_mean(
    image: Shaped[np.ndarray, "height width ..."], window_size: int
) -> Float[np.ndarray, "height width ..."]:
    return scipy.ndimage.uniform_filter(image, window_size, output=np.float32, axes=(0, 1))
