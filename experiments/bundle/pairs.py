"""The teacher's training pairs, made from noisy images alone."""

from collections.abc import Sequence

import numpy as np

from jaxsure import devices
from jaxsure.data.symmetry import orient_image
from jaxsure.errors import JaxsureError
from jaxsure.training.added_noise import downsample_by_two
from jaxsure.training.patches import Batch

# The maximum of an image's sigma over the sigma that it is used to train for. The noise in the
# target grows without bound as this ratio approaches 1.
_MAX_SIGMA_RATIO = 0.75


class NoisierPatches:
    """Pairs whose mean squared difference is SURE, up to a constant, with no divergence to take.

    An image y with noise σ gets more noise n, of level τ. The noise in y − n·σ²/τ² is then
    independent of that in y + n, so it serves as the target (Pang et al. 2021).
    """

    def __init__(
        self,
        images: Sequence[np.ndarray],
        sigmas: Sequence[float],
        sigma_range: tuple[float, float],
        size: int,
        batch_size: int,
        seed: int,
    ) -> None:
        """Each (H, W, C) image has white Gaussian noise at its entry in `sigmas`."""
        pairs = list(zip(images, sigmas, strict=True))
        pairs += [(downsample_by_two(image), sigma / 2) for image, sigma in pairs]
        pairs = [(image - image.mean(), sigma) for image, sigma in pairs]
        pairs = [pair for pair in pairs if min(pair[0].shape[:2]) >= size]
        self._images = [image for image, _ in pairs]
        self._sigmas = np.array([sigma for _, sigma in pairs])
        self._pixel_counts = np.array([image.size for image in self._images])
        if not np.any(self._sigmas < _MAX_SIGMA_RATIO * sigma_range[0]):
            raise JaxsureError(
                f"no image with a side of at least {size} has a sigma below "
                f"{_MAX_SIGMA_RATIO} times the lowest training level, {sigma_range[0]:g}"
            )
        self._sigma_range, self._size, self._seed = sigma_range, size, seed
        self._slots = devices.get_local_batch_indices("batch_size", batch_size)

    def sample_batch(self, step: int) -> Batch:
        rngs = (np.random.default_rng([self._seed, step, slot]) for slot in self._slots)
        noisy, target = np.stack([self._sample_pair(rng) for rng in rngs], axis=1, dtype=np.float32)
        return Batch(noisy, np.ones_like(noisy), target)

    def _sample_pair(self, rng: np.random.Generator) -> np.ndarray:
        total_sigma = rng.uniform(*np.sqrt(self._sigma_range)) ** 2
        variance_ratios = (self._sigmas / total_sigma) ** 2
        weights = (
            self._pixel_counts * (1 - variance_ratios) * (variance_ratios < _MAX_SIGMA_RATIO**2)
        )
        index = rng.choice(len(weights), p=weights / weights.sum())
        row, column = rng.integers(np.array(self._images[index].shape[:2]) - self._size + 1)
        y = self._images[index][row : row + self._size, column : column + self._size]
        y = orient_image(y, int(rng.integers(8))) / total_sigma
        added_noise = np.sqrt(1 - variance_ratios[index]) * rng.standard_normal(y.shape, np.float32)
        return np.stack(
            [
                y + added_noise,
                y - added_noise * variance_ratios[index] / (1 - variance_ratios[index]),
            ]
        )
