"""JPEG, with its EXIF data, print size and colour profile."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image

from jaxsure.data.layout import Layout
from jaxsure.io.colour import Colour, ColourModel
from jaxsure.io.conversion import Metadata, list_picture_metadata
from jaxsure.io.exif import summarize_exif
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image

_COPIED_OPTIONS = ("exif", "icc_profile", "dpi", "xmp", "comment")
_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "CMYK"}


class Header(NamedTuple):
    """Keyword arguments for Pillow's encoder."""

    options: Mapping[str, object]


def read_file(path: Path) -> list[Image]:
    # Pillow's pixel limit is below a modern camera's resolution, and `Layout` has its own.
    pixel_limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
    try:
        file = PIL.Image.open(path, formats=("JPEG", "PNG", "WEBP"))
    finally:
        PIL.Image.MAX_IMAGE_PIXELS = pixel_limit
    with file:
        Layout.from_shape((file.height, file.width, len(file.getbands())), "YXS")
        pixels = np.asarray(file.convert() if file.mode == "P" else file)
        options = {name: file.info[name] for name in _COPIED_OPTIONS if file.info.get(name)}
        model = ColourModel.CMYK if file.mode == "CMYK" else ColourModel.DIRECT
    layout = Layout.from_shape(pixels.shape, "YXS"[: pixels.ndim])
    exif, profile = summarize_exif(options.get("exif", b"")), options.get("icc_profile")
    if profile is None and exif.is_adobe_rgb and layout.channel_count == 3:
        import imagecodecs

        profile = imagecodecs.cms_profile("adobergb")
    image = Image(
        pixels,
        layout,
        alpha=layout.channel_count in (2, 4) and model is ColourModel.DIRECT,
        header=Header(options),
        geometry=Geometry(orientation=exif.orientation),
        colour=Colour(model, icc_profile=profile),
        exif=exif.portable_block,
    )
    return [image]


def rewrite_file(path: Path, images: list[Image]) -> None:
    (image,) = images
    assert isinstance(image.header, Header)
    _write_jpeg(path, image, image.header.options)


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    _write_jpeg(path, image, {"icc_profile": image.colour.icc_profile, "exif": image.exif or b""})
    return list_picture_metadata(image) | {Metadata.ICC_PROFILE, Metadata.EXIF}


def _write_jpeg(path: Path, image: Image, options: Mapping[str, object]) -> None:
    pixels = image.layout.split_frames(image.pixels)[0]
    height, width, channel_count = pixels.shape
    mode = _MODE_BY_CHANNEL_COUNT[channel_count]
    picture = PIL.Image.frombytes(mode, (width, height), pixels.tobytes())
    picture.save(path, "JPEG", quality=98, subsampling=0, **options)
