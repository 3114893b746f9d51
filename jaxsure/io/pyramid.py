"""The coarser levels of a multi-resolution image, computed as block means."""

import math

import numpy as np
from jaxtyping import Int

from jaxsure.io.containers import MAX_BLOCK_VALUES, ChunkedArray, iter_blocks
from jaxsure.io.image import Image, Scaling, release_pages, saturate_cast


def write_level(level: ChunkedArray, image: Image, scaling: Scaling | None = None) -> None:
    """Sets each element of `level` to the mean of the pixels of `image` that it covers.

    NaNs and fill values are left out of a mean, and remain where they cover a whole block.
    """
    reduction = math.ceil(image.pixels.size / math.prod(level.shape))
    edges = list(map(_compute_block_edges, image.pixels.shape, level.shape, strict=True))
    for block in iter_blocks(level, MAX_BLOCK_VALUES // reduction):
        block_edges = [x[part.start : part.stop + 1] for x, part in zip(edges, block, strict=True)]
        means = _average_blocks(image, block_edges)
        level[block] = scaling.encode(means) if scaling else means
        release_pages(image.pixels)


def _compute_block_edges(fine_size: int, coarse_size: int) -> Int[np.ndarray, " edges"]:
    """Writers reduce by an integer factor and round the size either way, or else resize."""
    indices, factor = np.arange(coarse_size + 1), max(round(fine_size / coarse_size), 1)
    if coarse_size in (fine_size // factor, math.ceil(fine_size / factor)):
        return np.minimum(indices * factor, fine_size)
    return indices * fine_size // coarse_size


def _average_blocks(image: Image, edges: list[Int[np.ndarray, " edges"]]) -> np.ndarray:
    pixels = image.pixels[tuple(slice(axis_edges[0], axis_edges[-1]) for axis_edges in edges)]
    fill = np.nan if image.fill is None else image.fill
    counts = ~np.isnan(pixels) & (pixels != fill)
    sums = np.where(counts, pixels, 0)
    for axis, axis_edges in enumerate(edges):
        if pixels.shape[axis] != len(axis_edges) - 1:
            starts = axis_edges[:-1] - axis_edges[0]
            sums = np.add.reduceat(sums, starts, axis, float)
            counts = np.add.reduceat(counts, starts, axis, int)
    return saturate_cast(np.where(counts, sums / np.maximum(counts, 1), fill), pixels.dtype)
