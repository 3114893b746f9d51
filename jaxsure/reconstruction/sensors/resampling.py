"""Super-resolution and demosaicking."""

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np
import scipy.ndimage
from jaxtyping import Bool, Float, Real
from numpy.random import Generator
from numpy.typing import ArrayLike

from jaxsure.errors import JaxsureError, require_choice, require_count
from jaxsure.reconstruction.operators.imaging import Downsample, Mosaic
from jaxsure.reconstruction.problem import HELD_OUT_FRACTION, InverseProblem, PreparedProblem
from jaxsure.reconstruction.sensors import optics

BAYER_PATTERNS = ("RGGB", "BGGR", "GRBG", "GBRG")
MAX_FACTOR = 8


def prepare_downsample(
    image: Real[np.ndarray, "height width channels"],
    rng: Generator,
    factor: int | None = None,
    psf: ArrayLike | None = None,
    skip_corrections: Collection[str] = (),
) -> PreparedProblem:
    """Builds the problem of enlarging `image`, whose pixels are means of `factor`² finer ones.

    `psf` is on the fine grid, and blurs the scene before that averaging.
    """
    if factor is None:
        raise JaxsureError("sensor='downsample' requires factor")
    require_count("factor", factor, 2)
    if factor > MAX_FACTOR:
        raise JaxsureError(f"factor={factor} exceeds the maximum of {MAX_FACTOR}")
    fine_shape = (factor * image.shape[0], factor * image.shape[1], image.shape[2])
    kernel, corrections = optics.prepare_psf(
        np.ones((1, 1)) if psf is None else psf, fine_shape, skip_corrections
    )
    frame = optics.Frame(fine_shape, optics.get_margins(kernel))

    def enlarge(y: Float[np.ndarray, " rows"], is_used: Bool[np.ndarray, " rows"]) -> np.ndarray:
        channels = np.moveaxis(optics.fill_from_nearest(image.shape, y, is_used), 2, 0)
        enlarged = [scipy.ndimage.zoom(x, factor, mode="reflect", grid_mode=True) for x in channels]
        return frame.pad(np.stack(enlarged, axis=2))

    problem = InverseProblem.from_image(
        Downsample(frame.padded_shape, jnp.asarray(kernel, jnp.float32), factor=factor),
        image,
        rng,
        initialize=enlarge,
        error_hint="the factor and the PSF",
        corrections=corrections,
        skip_corrections=skip_corrections,
    )
    if psf is None:
        problem = _hold_out_pixels(problem, image.shape[2], rng)
    return problem, frame.crop


def prepare_mosaic(
    image: Real[np.ndarray, "height width 1"],
    rng: Generator,
    pattern: str | None = None,
    skip_corrections: Collection[str] = (),
) -> PreparedProblem:
    """Builds the problem of recovering RGB from a Bayer mosaic.

    `pattern` names the colours of the top-left 2×2 pixels, row by row.
    """
    require_choice("pattern", pattern, BAYER_PATTERNS)
    assert pattern is not None
    height, width, channel_count = image.shape
    if channel_count != 1 or min(height, width) < 2:
        raise JaxsureError(
            f"a mosaic has one channel and at least 2×2 pixels, not shape {image.shape}"
        )
    cell = np.reshape(["RGB".index(colour) for colour in pattern], (2, 2))
    filters = np.eye(3, dtype=bool)[cell[np.ix_(np.arange(height) % 2, np.arange(width) % 2)]]
    operator = Mosaic((height, width, 3), jnp.asarray(filters, jnp.float32))
    # The noise estimator would read a mosaic's colour as noise, so each cell is one pixel to it.
    padded = np.pad(
        image[..., 0].astype(np.float32), [(0, height % 2), (0, width % 2)], constant_values=np.nan
    )
    cells = Mosaic.split_cells(padded)

    def interpolate(
        y: Float[np.ndarray, " rows"], is_used: Bool[np.ndarray, " rows"]
    ) -> np.ndarray:
        """Interpolates green bilinearly, and then the other colours' differences from it."""
        filled = optics.fill_from_nearest(cells.shape, y, is_used)
        mosaic = Mosaic.join_cells(filled)[:height, :width]
        green = _interpolate_bilinearly(mosaic, filters[..., 1])
        differences = [_interpolate_bilinearly(mosaic - green, filters[..., c]) for c in range(3)]
        return green[..., None] + np.stack(differences, axis=2)

    problem = InverseProblem.from_image(
        operator,
        cells,
        rng,
        initialize=interpolate,
        error_hint="the pattern",
        skip_corrections=skip_corrections,
    )
    return _hold_out_pixels(problem, 1, rng), np.asarray


def _hold_out_pixels(problem: InverseProblem, channel_count: int, rng: Generator) -> InverseProblem:
    """Holds out single pixels, which suits an operator that cannot amplify noise.

    The default blocks would leave holes that are best filled by a far too smooth image.
    """
    groups = np.arange(len(problem.y)) // channel_count
    is_held_out = rng.random(groups[-1] + 1) < HELD_OUT_FRACTION
    return problem.replace(groups=groups, held_out=problem.measured & is_held_out[groups])


def _interpolate_bilinearly(
    plane: Float[np.ndarray, "height width"], is_sampled: Bool[np.ndarray, "height width"]
) -> Float[np.ndarray, "height width"]:
    total, weight = (
        scipy.ndimage.convolve(x, np.outer([1, 2, 1], [1, 2, 1]), mode="mirror")
        for x in (plane * is_sampled, is_sampled.astype(np.float32))
    )
    return np.where(is_sampled, plane, total / weight)
