"""The geometry of the hollow network: the boxes outside its hole, and the sectors inside it."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# For each box size, the number of such boxes on a line outwards from the hole.
_BOX_COUNTS_BY_SIZE = {1: 3, 3: 2, 7: 2}
_RING_SQUARED_RADII = (1, 4, 9, 20, 40)


@dataclasses.dataclass(frozen=True)
class Taps:
    """Square boxes around a pixel: small ones near it, and large ones further away.

    Attributes:
      boxes: The size, row offset and column offset of each.
    """

    boxes: tuple[tuple[int, int, int], ...]

    @staticmethod
    @functools.cache
    def from_hole(hole: tuple[int, int]) -> Taps:
        """Returns boxes that do not overlap a hole of these radii."""
        is_wide = min(hole) > 1
        inner_radii = hole if is_wide else [min(radius, 1) for radius in hole]
        boxes = []
        for size, count in _BOX_COUNTS_BY_SIZE.items():
            if is_wide and size == 1:  # Single pixels add little under widely correlated noise.
                continue
            half = size // 2
            rows, columns = (
                _compute_box_offsets(radius + half, size, count) for radius in inner_radii
            )
            for row, column in itertools.product(rows, columns):
                if abs(row) > hole[0] + half or abs(column) > hole[1] + half:
                    boxes.append((size, row, column))
        return Taps(tuple(boxes))

    @staticmethod
    def create_for_adjacent_frame() -> Taps:
        """Returns the boxes for a neighbouring frame, which needs no hole."""
        grid = itertools.product((1, 3), (-1, 0, 1), (-1, 0, 1))
        return Taps(tuple((size, size * row, size * column) for size, row, column in grid))

    def __len__(self) -> int:
        return len(self.boxes)

    @property
    def radius(self) -> int:
        return max(max(abs(row), abs(column)) + size // 2 for size, row, column in self.boxes)

    def select_nearest(self) -> Taps:
        """Returns the boxes of size 3, which are enough for a local mean."""
        return Taps(tuple(box for box in self.boxes if box[0] == 3))

    def compute_means(
        self, planes: Float[Array, "*batch height width"]
    ) -> Float[Array, "*batch boxes height width"]:
        """Returns each box's mean at each pixel, with zeros past the border."""
        padded = jnp.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(self.radius, self.radius)] * 2)
        groups = []
        for size, boxes in itertools.groupby(self.boxes, key=lambda box: box[0]):
            corners = np.array([box[1:] for box in boxes]) + self.radius - size // 2
            corners = np.pad(corners, ((0, 0), (planes.ndim - 2, 0)))
            extract_window = functools.partial(
                jax.lax.dynamic_slice, _compute_box_means(padded, size), slice_sizes=planes.shape
            )
            groups.append(jax.vmap(extract_window)(corners))
        return jnp.moveaxis(jnp.concatenate(groups), 0, -3)

    def compute_coverage(
        self, mask: Float[Array, "height width"]
    ) -> Float[Array, "boxes height width"]:
        """Returns `compute_means(mask)` in closed form, for a rectangular mask at the top left."""
        sizes, *offsets = np.array(self.boxes).T
        fractions = []
        for line, offset in zip((mask[:, 0], mask[0]), offsets, strict=True):
            start = jnp.arange(len(line))[:, None] + offset - sizes // 2
            overlap = jnp.clip(start + sizes, 0, line.sum()) - jnp.clip(start, 0, line.sum())
            fractions.append(overlap / sizes)
        return fractions[0].T[:, :, None] * fractions[1].T[:, None]

    def average(
        self,
        means: Float[Array, "*batch boxes height width"],
        coverage: Float[Array, "boxes height width"],
    ) -> Float[Array, "*batch 1 height width"]:
        """Returns the mean over the boxes, weighted by inverse squared distance and `coverage`."""
        weights = np.array([1 / (row**2 + column**2) for _, row, column in self.boxes], np.float32)
        total, total_weight = (
            jnp.einsum("...khw,k->...hw", x, weights, precision="highest")
            for x in (means, coverage)
        )
        return (total / jnp.maximum(total_weight, 1e-9))[..., None, :, :]


def _compute_box_offsets(inner_radius: int, size: int, count: int) -> list[int]:
    """Returns box centres along one axis: those within `inner_radius`, and `count` past it."""
    outer = inner_radius + 1 + size * np.arange(count)
    inner = size * np.arange(-(inner_radius // size), inner_radius // size + 1)
    return np.concatenate([-outer[::-1], inner, outer]).tolist()


def _compute_box_means(
    planes: Float[Array, "*batch height width"], size: int
) -> Float[Array, "*batch valid_height valid_width"]:
    for axis in (-2, -1):
        length = planes.shape[axis] - size + 1
        shifted = [jax.lax.slice_in_dim(planes, i, i + length, axis=axis) for i in range(size)]
        planes = sum(shifted[1:], start=shifted[0])
    return planes / size**2


def create_sector_masks(hole: tuple[int, int]) -> Float[np.ndarray, "sectors rows columns"]:
    """Returns masks that divide a hole by distance and direction. The first is its centre pixel."""
    rows, columns = np.meshgrid(*(np.arange(-radius, radius + 1) for radius in hole), indexing="ij")
    ring = np.digitize(rows**2 + columns**2, _RING_SQUARED_RADII)
    labels = 4 * ring + np.rint(np.arctan2(rows, columns) * 4 / np.pi) % 4
    return (labels == np.unique(labels)[:, None, None]).astype(np.float32)


def correlate(
    planes: Float[Array, "*batch height width"],
    kernels: Float[Array | np.ndarray, "kernels rows columns"],
) -> Float[Array, "*batch height width kernels"]:
    """Returns the correlation of each plane with each centred kernel."""
    if kernels.shape[1:] == (1, 1):
        return planes[..., None] * kernels[:, 0, 0]
    batched = planes.reshape(-1, *planes.shape[-2:], 1)
    weights = jnp.moveaxis(jnp.asarray(kernels, planes.dtype), 0, -1)[:, :, None]
    layout = ("NHWC", "HWIO", "NHWC")
    sums = jax.lax.conv_general_dilated(
        batched, weights, (1, 1), "SAME", dimension_numbers=layout, precision="highest"
    )
    return sums.reshape(*planes.shape, -1)
