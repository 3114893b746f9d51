"""NumPy's .npy format."""

from pathlib import Path

import numpy as np

from jaxsure.data.layout import Layout
from jaxsure.io.conversion import Metadata
from jaxsure.io.image import MAX_IN_MEMORY_BYTES, Image


def read_file(path: Path) -> list[Image]:
    mapped_pixels = np.lib.format.open_memmap(path, "r")
    image = Image.from_array(mapped_pixels)
    if mapped_pixels.nbytes > MAX_IN_MEMORY_BYTES:
        return [image]
    return [Image.from_array(np.array(mapped_pixels))]


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    header = np.lib.format.header_data_from_array_1_0(image.pixels) | {"fortran_order": False}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for plane in image.iter_planes(max(image.pixels.ndim - 1, 2)):
            file.write(np.ascontiguousarray(plane).data)
    # The file has no labels, so a reader infers them from the shape.
    is_inferable = image.layout.axes.replace("S", "C") == Layout.from_shape(image.pixels.shape).axes
    return {Metadata.AXES} if is_inferable else set()
