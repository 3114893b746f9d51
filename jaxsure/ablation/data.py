"""The clean images of an ablation."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxsure.data.samples import crop_center
from jaxsure.errors import JaxsureError, warn_user
from jaxsure.io.checkpoints import compute_fingerprint

PEAK = 255.0

type Image = Float[np.ndarray, "height width channels"]


@dataclasses.dataclass(frozen=True, eq=False)
class AblationData:
    """Clean float32 images from 0 to `PEAK`. Only the supervised baseline trains on them."""

    train: Sequence[Image]
    test: Sequence[Image]

    def __post_init__(self) -> None:
        for name, images in (("train", self.train), ("test", self.test)):
            if not images:
                raise JaxsureError(f"{name} holds no images")
            low = np.min([image.min() for image in images])
            high = np.max([image.max() for image in images])
            if not (low >= 0 and 1 < high <= PEAK):
                raise JaxsureError(
                    f"{name} must hold clean images on a scale from 0 to {PEAK:g}, for PSNR; "
                    f"its values are from {low:g} to {high:g}"
                )
        channel_counts = {image.shape[2] for image in (*self.train, *self.test)}
        if len(channel_counts) > 1:
            raise JaxsureError(
                f"train and test must have one number of channels, not {sorted(channel_counts)}"
            )
        train_digests = set(map(compute_fingerprint, self.train))
        if shared_count := sum(compute_fingerprint(image) in train_digests for image in self.test):
            warn_user(f"{shared_count} test image(s) are also in train, which inflates the scores")

    @property
    def channel_count(self) -> int:
        return self.train[0].shape[2]


def crop_to_limit(image: Image, size: int) -> Image:
    """Returns the centre of `image`, with at most `size` rows and columns."""
    shape = (min(size, image.shape[0]), min(size, image.shape[1]))
    return crop_center(image[None], shape, "an image")[0]


def compute_mean_psnr(outputs: Sequence[np.ndarray], clean_images: Sequence[np.ndarray]) -> float:
    """Returns the mean PSNR in dB, with each output clipped to the range from 0 to `PEAK`."""
    errors = [
        np.mean((np.clip(np.asarray(output, float), 0, PEAK) - clean) ** 2)
        for output, clean in zip(outputs, clean_images, strict=True)
    ]
    return float(np.mean(10 * np.log10(PEAK**2 / np.array(errors))))
