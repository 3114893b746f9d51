"""The EXIF data that remains valid when a photograph is written in another format."""

import struct
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import PIL.Image
from PIL.ExifTags import IFD, Base, Interop

PREFIX = b"Exif\0\0"
TEXT_TAGS = (Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright)
SUB_DIRECTORIES = (IFD.Exif, IFD.GPSInfo)
# TIFF/EP, on which DNG is based, allows these in the first directory instead of the Exif one.
_TIFF_EP_TAGS = (Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.FocalLength)
# These hold offsets into the source file, or describe its encoding.
_SOURCE_ONLY_TAGS = {
    Base.MakerNote,
    Base.ExifInteroperabilityOffset,
    Base.ExifImageWidth,
    Base.ExifImageHeight,
    Base.ComponentsConfiguration,
    Base.CompressedBitsPerPixel,
    Base.CFAPattern,
}
# The interoperability index by which a camera declares Adobe RGB without embedding a profile.
_ADOBE_RGB_INDEX = "R03"


class ExifSummary(NamedTuple):
    """The parts of a file's EXIF data.

    Attributes:
      portable_block: The camera, exposure, authorship and GPS tags, serialised; or None.
      orientation: The code of the flip and rotation that display the image upright.
      is_adobe_rgb: Whether the camera declared that colour space.
    """

    portable_block: bytes | None = None
    orientation: int = 1
    is_adobe_rgb: bool = False


def parse_exif(block: bytes) -> PIL.Image.Exif:
    exif = PIL.Image.Exif()
    exif.load(block)
    return exif


def summarize_exif(
    source: bytes | Path, exposure_defaults: Mapping[int, object] | None = None
) -> ExifSummary:
    """Returns the summary of an EXIF block or of a TIFF file. Malformed data gives an empty one.

    Args:
      source: A block, which may be empty, or the path of a file with TIFF's structure.
      exposure_defaults: Tags of the Exif directory to add where `source` lacks them.
    """
    # A photograph with malformed EXIF data is still a valid image.
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, bytes):
                return _summarize_tags(parse_exif(source), exposure_defaults or {})
            with source.open("rb") as file:
                exif = PIL.Image.Exif()
                exif.load_from_fp(file)
                return _summarize_tags(exif, exposure_defaults or {})
    except SyntaxError, ValueError, TypeError, KeyError, struct.error:
        return ExifSummary()


def _summarize_tags(exif: PIL.Image.Exif, exposure_defaults: Mapping[int, object]) -> ExifSummary:
    portable = PIL.Image.Exif()
    portable.update({tag: exif[tag] for tag in TEXT_TAGS if isinstance(exif.get(tag), str)})
    tiff_ep_tags: dict[int, object] = {tag: exif[tag] for tag in _TIFF_EP_TAGS if tag in exif}
    exposure = {**exposure_defaults, **tiff_ep_tags, **exif.get_ifd(IFD.Exif)}
    directories = {
        IFD.Exif: {tag: value for tag, value in exposure.items() if tag not in _SOURCE_ONLY_TAGS},
        IFD.GPSInfo: exif.get_ifd(IFD.GPSInfo),
    }
    portable.update({tag: directory for tag, directory in directories.items() if directory})
    interoperability = exif.get_ifd(IFD.Interop) if IFD.Interop in exposure else {}
    return ExifSummary(
        portable.tobytes() if portable else None,
        exif.get(Base.Orientation, 1),
        interoperability.get(Interop.InteropIndex) == _ADOBE_RGB_INDEX,
    )
