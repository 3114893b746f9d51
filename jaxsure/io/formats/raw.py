"""Camera raw files, developed by LibRaw to 16-bit sRGB. Read-only."""

import dataclasses
from pathlib import Path

import imagecodecs
import rawpy
from PIL.ExifTags import Base

from jaxsure.data.layout import Layout
from jaxsure.io.colour import Colour
from jaxsure.io.exif import summarize_exif
from jaxsure.io.image import Image

# The exponent and toe slope of sRGB's transfer function. LibRaw's default is BT.709's.
_SRGB_GAMMA = (2.4, 12.92)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")


def read_file(path: Path) -> list[Image]:
    with rawpy.imread(str(path)) as file:
        Layout.from_shape((file.sizes.height, file.sizes.width, 3), "YXS")
        # Both options stop LibRaw from scaling by the image's content, which hides the exposure.
        pixels = file.postprocess(
            use_camera_wb=True,
            no_auto_bright=True,
            adjust_maximum_thr=0,
            gamma=_SRGB_GAMMA,
            output_bps=16,
        )
        exposure = _read_exposure_tags(file)
    # Most raw formats have TIFF's structure, with complete EXIF data. LibRaw decodes a few tags
    # from all of them.
    with path.open("rb") as raw_file:
        is_tiff = raw_file.read(4) in _TIFF_SIGNATURES
    exif = summarize_exif(path if is_tiff else b"", exposure)
    colour = Colour(icc_profile=imagecodecs.cms_profile("srgb"))
    image = Image.from_array(pixels, "YXS")
    return [dataclasses.replace(image, colour=colour, exif=exif.portable_block)]


def _read_exposure_tags(file: rawpy.RawPy) -> dict[int, object]:
    """LibRaw reports 0, or an empty string, for a value that the file lacks."""
    shot = file.other
    has_time = shot.timestamp and shot.timestamp.timestamp() > 0
    tags: dict[int, object] = {
        Base.ExposureTime: shot.shutter_speed,
        Base.FNumber: shot.aperture,
        Base.FocalLength: shot.focal_length,
        Base.ISOSpeedRatings: round(shot.iso_speed),
        Base.DateTimeOriginal: has_time and f"{shot.timestamp:%Y:%m:%d %H:%M:%S}",
        Base.LensModel: file.lens.model,
    }
    return {tag: value for tag, value in tags.items() if value}
