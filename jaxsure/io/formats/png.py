"""PNG, with its text, pixel size, colour space and EXIF data."""

import contextlib
import dataclasses
import struct
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import png

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.colour import Colour
from jaxsure.io.conversion import Metadata, list_picture_metadata
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image

# The chunks that remain valid when the pixels change.
_COPIED_CHUNK_TYPES = {
    *(b"pHYs", b"sCAL", b"oFFs", b"eXIf", b"tIME", b"tEXt", b"zTXt", b"iTXt"),
    *(b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP"),
}
# gAMA and cHRM store multiples of this. The values below are PNG's equivalents of sRGB.
_FIXED_POINT_UNIT = 1e-5
_SRGB_GAMMA = 0.45455
_SRGB_CHROMATICITIES = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_MAX_PROFILE_BYTES = 2**24
# sCAL gives the size of a pixel in the scene, whereas pHYs gives it in print.
_SCAL_METRE = b"\1"
_MICROMETRES_PER_METRE = 1e6

type Chunk = tuple[bytes, bytes]


class Header(NamedTuple):
    chunks: list[Chunk]


def read_file(path: Path) -> list[Image]:
    content = path.read_bytes()
    reader = png.Reader(bytes=content)
    reader.preamble()
    Layout.from_shape((reader.height, reader.width, reader.planes), "YXS")
    chunks = list(png.Reader(bytes=content).chunks())
    chunk_by_type = dict(chunks)
    if b"acTL" in chunk_by_type:
        raise JaxsureError("is an animated PNG; save its frames as a TIFF stack")
    pixels = imagecodecs.png_decode(content)
    layout = Layout.from_shape(pixels.shape, "YXS"[: pixels.ndim])
    image = Image(
        pixels,
        layout,
        alpha=layout.channel_count in (2, 4),
        header=Header([chunk for chunk in chunks if chunk[0] in _COPIED_CHUNK_TYPES]),
        header_only=("the cICP colour space",) if b"cICP" in chunk_by_type else (),
    )
    # Decoders ignore a malformed ancillary chunk.
    with contextlib.suppress(ValueError, struct.error, zlib.error, imagecodecs.CmsError):
        profile = _read_profile(chunk_by_type, is_grey=layout.channel_count < 3)
        image = dataclasses.replace(image, colour=Colour(icc_profile=profile))
    with contextlib.suppress(ValueError):
        if (scale := chunk_by_type.get(b"sCAL", b"")).startswith(_SCAL_METRE):
            sizes = [float(size) * _MICROMETRES_PER_METRE for size in scale[1:].split(b"\0")]
            image = dataclasses.replace(
                image, geometry=Geometry(dict(zip("XY", sizes, strict=True)))
            )
    if b"eXIf" in chunk_by_type:
        from jaxsure.io.exif import summarize_exif  # It imports Pillow.

        exif = summarize_exif(chunk_by_type[b"eXIf"])
        geometry = dataclasses.replace(image.geometry, orientation=exif.orientation)
        image = dataclasses.replace(image, geometry=geometry, exif=exif.portable_block)
    return [image]


def _read_profile(chunks: Mapping[bytes, bytes], is_grey: bool) -> bytes | None:
    """Returns the embedded ICC profile, or one built from gAMA and cHRM, or None for sRGB."""
    if b"iCCP" in chunks:
        _, method_and_profile = chunks[b"iCCP"].split(b"\0", 1)
        return zlib.decompressobj().decompress(method_and_profile[1:], _MAX_PROFILE_BYTES)
    if b"sRGB" in chunks:
        return None
    gamma, chromaticities = _SRGB_GAMMA, _SRGB_CHROMATICITIES
    if b"gAMA" in chunks:
        gamma = int.from_bytes(chunks[b"gAMA"]) * _FIXED_POINT_UNIT or gamma
    if b"cHRM" in chunks:
        chromaticities = tuple(x * _FIXED_POINT_UNIT for x in struct.unpack(">8I", chunks[b"cHRM"]))
    if np.allclose((gamma, *chromaticities), (_SRGB_GAMMA, *_SRGB_CHROMATICITIES), atol=5e-3):
        return None
    return imagecodecs.cms_profile(
        "gray" if is_grey else "rgb",
        whitepoint=chromaticities[:2],
        primaries=None if is_grey else chromaticities[2:],
        gamma=1 / gamma,
    )


def rewrite_file(path: Path, images: list[Image]) -> None:
    (image,) = images
    assert isinstance(image.header, Header)
    _write_png(path, image, image.header.chunks)


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    stored = list_picture_metadata(image) | {Metadata.ICC_PROFILE, Metadata.EXIF}
    chunks, spacing = [], image.geometry.spacing
    if image.colour.icc_profile:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(image.colour.icc_profile)))
    if image.exif:
        from jaxsure.io.exif import PREFIX

        chunks.append((b"eXIf", image.exif.removeprefix(PREFIX)))
    if {"X", "Y"} <= spacing.keys():
        sizes = [b"%.10e" % (spacing[axis] / _MICROMETRES_PER_METRE) for axis in "XY"]
        chunks.append((b"sCAL", _SCAL_METRE + b"\0".join(sizes)))
        stored.add(Metadata.PIXEL_SIZE)
    _write_png(path, image, chunks)
    return stored


def _write_png(path: Path, image: Image, ancillary_chunks: Iterable[Chunk]) -> None:
    pixels = image.layout.split_frames(image.pixels)[0]
    native_pixels = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
    first_chunk, *other_chunks = png.Reader(bytes=imagecodecs.png_encode(native_pixels)).chunks()
    with path.open("wb") as file:
        png.write_chunks(file, [first_chunk, *ancillary_chunks, *other_chunks])
