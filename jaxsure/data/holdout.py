"""The pixels that training excludes from its loss, so that SURE on them stays unbiased."""

import zlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Real

# Block (i, j) is held out where 4i + j is a multiple of 17: a square lattice that covers 6%.
_ROW_STEP, _PERIOD = 4, 17
HOLDOUT_FRACTION = 1 / _PERIOD


class Holdout(NamedTuple):
    """A lattice of square blocks over a frame.

    Attributes:
      block_size: The side length of a block, in pixels.
      phase: The shift of the lattice, in blocks.
      origin: The row and column, within the frame, of the crop that the methods refer to.
    """

    block_size: int
    phase: int
    origin: tuple[int, int] = (0, 0)

    @staticmethod
    def select_block_size(pixel_count: int) -> int:
        """Returns the largest size that still leaves enough blocks for a standard error."""
        return max(size for size in (2, 4, 8, 16, 32) if size == 2 or size**3 * 64 <= pixel_count)

    @staticmethod
    def compute_phase(frame: Real[np.ndarray, "height width channels"]) -> int:
        """Returns a hash of `frame` that is invariant to its units and offset."""
        sample = frame[:: len(frame) // 16 + 1, :: frame.shape[1] // 16 + 1].ravel()
        return zlib.crc32((sample[1:] > sample[:-1]).data)

    def build_mask(self, shape: tuple[int, ...]) -> Bool[np.ndarray, "height width"]:
        """Returns a mask that is true on the held-out blocks."""
        rows, columns = (
            (np.arange(length) + offset) // self.block_size
            for length, offset in zip(shape, self.origin, strict=False)
        )
        return ((-_ROW_STEP * rows - self.phase) % _PERIOD)[:, None] == columns % _PERIOD

    def find_corners(
        self, is_usable: Bool[np.ndarray, "height width channels"]
    ) -> Int[np.ndarray, "blocks 2"]:
        """Returns the top-left pixel of each held-out block where that pixel is usable."""
        first = np.negative(self.origin) % self.block_size
        grid = np.s_[first[0] :: self.block_size, first[1] :: self.block_size]
        is_selected = self.build_mask(is_usable.shape)[grid] & is_usable[grid].any(axis=2)
        return np.argwhere(is_selected) * self.block_size + first
