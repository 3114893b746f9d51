"""The problem sizes and the test image that all parts of the qualification share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import skimage.color
import skimage.data

import jaxsure

SIGMA = 25.0
SAMPLING_RATE = 0.2

# A part yields each result as soon as it is known, as a JSON-serialisable dict.
type Rows = Iterator[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Options:
    """The values of the flags of the same names."""

    depth: int
    width: int
    batch: int
    patch: int
    side: int
    photograph_side: int
    movie_side: int
    frames: int
    repeats: int
    steps: int
    seed: int
    peer_python: str | None

    def build_dncnn_recipe(self, precision: str = "float32") -> jaxsure.Recipe:
        """The network, optimiser and batch that the PyTorch peer also uses."""
        return jaxsure.Recipe(
            jaxsure.DnCNN(self.depth, self.width, "silu"),
            optimizer="adam",
            batch_size=self.batch,
            patch_size=self.patch,
            precision=precision,
        )


def load_image(side: int, *, rgb: bool = False) -> np.ndarray:
    """scikit-image's astronaut in [0, 255], cropped or mirror-padded to `side` × `side`."""
    image = skimage.data.astronaut()
    if side < len(image):
        start = min(64, len(image) - side)
        image = image[start : start + side, start : start + side]
    padding = side - len(image)
    image = np.pad(image, [(0, padding), (0, padding), (0, 0)], "symmetric")
    return (image if rgb else 255 * skimage.color.rgb2gray(image)).astype(np.float32)


def add_white_noise(image: np.ndarray, seed: int, sigma: float = SIGMA) -> np.ndarray:
    return image + sigma * np.random.default_rng(seed).standard_normal(image.shape, np.float32)
