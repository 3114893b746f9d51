"""Colourings of an image in which pixels of one colour lie far apart."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

_MAX_CANDIDATES = 4096


def _count_spatial_axes(shape: tuple[int, ...]) -> int:
    """Signals and (H, W) images have no channel axis; beyond that, the last axis is one."""
    return len(shape) - (len(shape) > 2)


def assign_block_colours(
    shape: tuple[int, ...], radius: int | None
) -> tuple[Int[Array, "*shape"], int]:
    """Colours elements so that no two of one colour lie within `radius` pixels.

    Returns:
      Each element's colour, and the number of colours. Without a radius, all differ.
    """
    periods = [
        size if radius is None or axis >= _count_spatial_axes(shape) else min(size, radius + 1)
        for axis, size in enumerate(shape)
    ]
    colours = jnp.zeros(shape, jnp.int32)
    for index, period in zip(jnp.indices(shape, sparse=True), periods, strict=True):
        colours = colours * period + index % period
    return colours, math.prod(periods)


def assign_lattice_colours(shape: tuple[int, ...], count: int) -> tuple[Int[Array, "*shape"], int]:
    """Colours elements by (a·row + column + c·channel) mod `count`, on the best such lattice."""
    if count >= math.prod(shape):
        return assign_block_colours(shape, None)
    colours = jnp.zeros(shape, jnp.int32)
    for size, index, step in zip(
        shape, jnp.indices(shape, sparse=True), find_best_lattice(shape, count), strict=True
    ):
        colours += jnp.asarray(np.arange(size) * step % count, jnp.int32)[index]
    return colours % count, count


@functools.cache
def find_best_lattice(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Returns the colour step along each axis that minimises the coupling within a colour.

    A denoiser's squared Jacobian falls off with distance, about as 1/(1 + d²)³, and couples
    the channels of a pixel as strongly as its nearest neighbours.
    """
    spatial_count = _count_spatial_axes(shape)
    longest_axis = int(np.argmax(shape[:spatial_count]))  # Its step is 1.
    other_axes = [axis for axis in range(len(shape)) if axis != longest_axis]
    if not other_axes:
        return (1,)
    if count ** len(other_axes) <= _MAX_CANDIDATES:
        candidates = np.indices([count] * len(other_axes)).reshape(len(other_axes), -1).T
    else:
        candidates = np.random.default_rng(0).integers(
            count, size=(_MAX_CANDIDATES, len(other_axes))
        )

    max_offsets = np.minimum(
        [shape[axis] - 1 for axis in other_axes], int(count ** (1 / spatial_count)) * 2
    )
    offsets = (
        np.indices((2 * max_offsets + 1).tolist()).reshape(len(other_axes), -1).T - max_offsets
    )
    offsets = offsets[offsets.any(axis=1)]
    squared_distances = (offsets[:, np.array(other_axes) < spatial_count] ** 2).sum(axis=1)
    # At each offset, the colour recurs this far along the longest axis, and `count` before that.
    recurrence = (-candidates @ offsets.T % count).astype(float)
    coupling = (1 + squared_distances + recurrence**2) ** -3
    coupling += (1 + squared_distances + (count - recurrence) ** 2) ** -3
    steps = candidates[coupling.sum(axis=1).argmin()]
    return tuple(np.insert(steps, longest_axis, 1).tolist())
