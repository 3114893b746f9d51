"""Listing and reading a job's input images, and logging how they were interpreted."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from jaxsure.data.layout import Stack
from jaxsure.data.samples import add_noise
from jaxsure.errors import JaxsureError
from jaxsure.io import datasets
from jaxsure.io.image import Image
from jaxsure.io.images import find_images, get_format, read_images

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ImageSource:
    """An image file, a directory or "tfds:NAME[:SPLIT]", which is read lazily on iteration.

    Attributes:
      paths: Its image files; empty for a TensorFlow data set.
      axes, dataset: As for `read_images`.
    """

    source: str
    axes: str | None
    paths: list[Path]
    dataset: str | None = None

    @classmethod
    def from_path(
        cls, source: str | os.PathLike[str], axes: str | None = None, dataset: str | None = None
    ) -> ImageSource:
        if not os.fspath(source).startswith(datasets.PREFIX):
            return cls(os.fspath(source), axes, list_images(Path(source), dataset), dataset)
        if dataset is not None:
            raise JaxsureError(f"dataset={dataset} is for HDF5 and Zarr files, not for {source}")
        return cls(Path(source).as_posix(), axes, [])

    def __iter__(self) -> Iterator[Image]:
        if not self.paths:
            for array in datasets.read_dataset(self.source):
                yield Image.from_array(array, self.axes)
        for path in self.paths:
            yield from load_images(path, self.axes, self.dataset)

    def iterate_stacks(self) -> Iterator[Stack]:
        return (image.stack for image in self)

    def iterate_noisy_stacks(self, sigma: float, seed: int) -> Iterator[Stack]:
        """Yields each stack with white Gaussian noise added."""
        for image in self:
            yield Stack(add_noise(image.pixels, sigma, seed), image.layout, image.alpha)


def list_images(path: Path, dataset: str | None = None) -> list[Path]:
    """Returns `path` if it is an image, or else the images below it.

    Raises if `dataset` is given and none of them has a format with named arrays.
    """
    image_paths, other_paths = find_images(path)
    if dataset is not None and not any(get_format(file).is_container for file in image_paths):
        raise JaxsureError(f"dataset={dataset} is for HDF5 and Zarr files, not for {path}")
    if other_paths:
        _logger.info(
            "Skipping %d file(s) that are not images, such as %s", len(other_paths), other_paths[0]
        )
    return image_paths


def load_images(path: Path, axes: str | None, dataset: str | None = None) -> list[Image]:
    """Reads a file's images, and logs the axes of those with more than two."""
    images = read_images(path, axes, dataset)
    for image in images:
        if image.pixels.ndim > 2:
            _logger.info(
                "Reading axes as %s, with %d channel(s)%s; --axes overrides that",
                image.layout.axes,
                image.stack.shape[2],
                ", and alpha, which is copied unchanged" if image.alpha else "",
                extra={"once": True},
            )
    return images
