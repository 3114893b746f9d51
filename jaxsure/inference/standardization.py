"""The affine map between the data's units and the noise units in which every network works."""

import dataclasses

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Standardization[Values: (np.ndarray, jax.Array)]:
    """z = (y − mean)/scale, in NumPy or JAX. Both fields broadcast against the image.

    The mean is subtracted first, so that a large pedestal costs no float32 precision.
    """

    mean: Values
    scale: Values

    def apply(self, pixels: Values) -> Values:
        return (pixels - self.mean) / self.scale

    def invert(self, standardized: Values) -> Values:
        return standardized * self.scale + self.mean
