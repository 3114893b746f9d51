"""FITS. Every image extension is read, apart from error, weight and quality maps."""

import dataclasses
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyUserWarning

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.conversion import Metadata
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image, Scaling

_SCALING_DEFAULTS = {"BSCALE": 1, "BZERO": 0, "BLANK": None}
_STALE_KEYWORDS = ("CHECKSUM", "DATASUM")
# Words in EXTNAME, EXTTYPE or HDUCLAS2 by which pipelines mark an array that describes the signal:
# its uncertainty, its validity, its exposure, or a calibration. Denoising would corrupt those.
_AUXILIARY_WORDS = re.compile(
    r"ERRS?|ERRORS?|SIGMA|STAT|STD(DEV)?|RMS|NOISE|UNC(ERT(AINTY)?)?|(I|INV)?VAR(IANCE)?|COV(AR)?"
    r"|WHT|WGT|WEIGHTS?|(PIXEL|GROUP)?DQ|QUAL(ITY)?|(AND|OR)?MASK|MSK|FLAGS?|BPM|SEG(MAP|MENTATION)?"
    r"|CON|CTX|CONTEXT|SAMP|TIME|EXPMAP|EXPOSURE|COVERAGE|AREA|WAVELENGTH|PSF|WCSDVARR|IMARR"
)
# The CTYPE of each axis letter, in the files that `create_file` writes.
_AXIS_TYPES = {"X": "X", "Y": "Y", "Z": "Z", "T": "TIME", "C": "CHANNEL", "S": "RGB", "N": "IMAGE"}
_AXIS_LETTERS = {name: letter for letter, name in _AXIS_TYPES.items() if letter not in "XY"}

type ImageHDU = fits.PrimaryHDU | fits.ImageHDU


class Header(NamedTuple):
    """The source file, from which the writer copies the headers and the other extensions."""

    path: Path
    hdu_index: int


def _open_file(path: Path) -> fits.HDUList:
    # Astropy warns about every non-standard card, and most real files have some.
    warnings.filterwarnings("ignore", category=AstropyUserWarning)
    return fits.open(path, mode="denywrite", do_not_scale_image_data=True)


def read_file(path: Path) -> list[Image]:
    with _open_file(path) as file:
        hdus = {index: hdu for index, hdu in enumerate(file) if hdu.is_image and len(hdu.shape) > 1}
        hdus = {index: hdu for index, hdu in hdus.items() if 0 not in hdu.shape}
        for hdu in hdus.values():
            Layout.from_shape(hdu.shape, "YX".rjust(len(hdu.shape), "Q"))
        _require_complete(file)
        # A file of nothing but auxiliary arrays was given in order to denoise those.
        selected = {i: hdu for i, hdu in hdus.items() if not _is_auxiliary(hdu)} or hdus
        other_names = [
            hdu.name or f"HDU {index}"
            for index, hdu in enumerate(file)
            if index not in selected and hdu.size
        ]
        header_only = (f"the extensions {', '.join(dict.fromkeys(other_names))}",)
        return [
            _read_image(hdu, Header(path, index), header_only if other_names else ())
            for index, hdu in selected.items()
        ]


def _require_complete(file: fits.HDUList) -> None:
    """Astropy only warns about a cut in the last extension, and drops one with a cut header."""
    last_hdu, location = file[-1], file.fileinfo(len(file) - 1)
    stream = location["file"]
    try:
        last_hdu.data  # noqa: B018  (Accessing it maps or decodes it.)
    except TypeError as error:
        raise JaxsureError("is truncated: it holds less data than its header claims") from error
    stream.seek(location["datLoc"] + location["datSpan"])
    if stream.read(8).startswith(b"XTENSION"):
        raise JaxsureError(f"is truncated, in the header of extension {len(file)}")


def _is_auxiliary(hdu: ImageHDU) -> bool:
    """An array with a single row or column is a spectrum or a table."""
    labels = " ".join(str(hdu.header.get(key, "")) for key in ("EXTNAME", "EXTTYPE", "HDUCLAS2"))
    words = re.findall("[A-Z]+", labels.upper())
    return any(map(_AUXILIARY_WORDS.fullmatch, words)) or sorted(hdu.shape)[-2] == 1


def _read_image(hdu: ImageHDU, header: Header, header_only: tuple[str, ...]) -> Image:
    cards, stored = hdu.header, hdu.data
    axis_types = [str(cards.get(f"CTYPE{number}", "")) for number in range(stored.ndim, 0, -1)]
    axes = "".join(_AXIS_LETTERS.get(name, "Q") for name in axis_types[:-2]) + "YX"
    geometry = Geometry()
    has_matrix = any(key in cards for key in ("CD1_1", "PC1_1", "PC1_2", "CROTA2"))
    if has_matrix or set(axis_types) - {"", "LINEAR", *_AXIS_TYPES.values()}:
        header_only = ("the world coordinate system", *header_only)
    else:
        geometry = _read_linear_geometry(cards, axes)
    layout = Layout.from_shape(stored.shape, axes)
    image = Image(stored, layout, header=header, geometry=geometry, header_only=header_only)
    slope, offset, blank = (cards.get(key, default) for key, default in _SCALING_DEFAULTS.items())
    # An integer slope would overflow the product.
    scaling = Scaling(
        stored.dtype, float(slope), offset, blank if stored.dtype.kind != "f" else None
    )
    if scaling.is_identity:
        return image
    # The standard stores unsigned integers, and signed bytes, with an offset of half their range.
    other_dtype = np.dtype(f"{'u' if stored.dtype.kind == 'i' else 'i'}{stored.itemsize}")
    if stored.dtype.kind != "f" and scaling == Scaling(stored.dtype, 1, _get_bzero(other_dtype)):
        pixels = stored.astype(other_dtype) + other_dtype.type(offset)
        return dataclasses.replace(image, pixels=pixels)
    return dataclasses.replace(image, pixels=scaling.decode(stored), scaling=scaling)


def _get_bzero(dtype: np.dtype) -> int:
    """Returns the offset with which FITS stores an integer `dtype`."""
    if dtype == np.int8:
        return -128
    return 2 ** (8 * dtype.itemsize - 1) if dtype.kind == "u" and dtype.itemsize > 1 else 0


def _read_linear_geometry(cards: fits.Header, axes: str) -> Geometry:
    spacing, origin = {}, {}
    for number, axis in enumerate(reversed(axes), 1):
        step, unit = cards.get(f"CDELT{number}"), cards.get(f"CUNIT{number}")
        reference = cards.get(f"CRVAL{number}", 0), cards.get(f"CRPIX{number}", 0)
        if all(isinstance(x, int | float) for x in (step, *reference)):
            first_position = reference[0] + (1 - reference[1]) * step
            spacing[axis] = convert_to_canonical_unit(step, unit, axis)
            origin[axis] = convert_to_canonical_unit(first_position, unit, axis)
    return Geometry(spacing, origin)


def rewrite_file(path: Path, images: list[Image]) -> None:
    headers = [image.header for image in images if isinstance(image.header, Header)]
    with _open_file(headers[0].path) as file:
        hdus = list(file)
        for image, header in zip(images, headers, strict=True):
            hdus[header.hdu_index] = _replace_data(hdus[header.hdu_index], image)
        fits.HDUList(hdus).writeto(path, output_verify="silentfix+ignore")


def _replace_data(source: ImageHDU, image: Image) -> ImageHDU:
    cards, scaling = source.header.copy(), image.scaling
    for key in (*_SCALING_DEFAULTS, *_STALE_KEYWORDS):
        cards.remove(key, ignore_missing=True)
    # Tile compression would quantise floats, so a compressed image is written uncompressed.
    hdu_class = fits.PrimaryHDU if isinstance(source, fits.PrimaryHDU) else fits.ImageHDU
    hdu = hdu_class(scaling.encode(image.pixels) if scaling else image.pixels, cards)
    if scaling:
        hdu.header.update({k: source.header[k] for k in _SCALING_DEFAULTS if k in source.header})
    return hdu


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    first, *others = (image.reorder_axes("YX") for image in images)
    hdus = [_create_hdu(fits.PrimaryHDU, first), *(_create_hdu(fits.ImageHDU, x) for x in others)]
    fits.HDUList(hdus).writeto(path)
    return {
        *(Metadata.PIXEL_SIZE, Metadata.SLICE_SPACING, Metadata.TIME_STEP, Metadata.ORIGIN),
        *(Metadata.AXES, Metadata.FILL),
    }


def _create_hdu(hdu_class: type[ImageHDU], image: Image) -> ImageHDU:
    """FITS marks missing floats as NaN, and missing integers by BLANK."""
    pixels, geometry = image.pixels, image.geometry
    pixels = pixels.astype(np.float32) if pixels.dtype == np.float16 else pixels
    if image.fill is not None and pixels.dtype.kind == "f":
        pixels = np.where(pixels == image.fill, np.nan, pixels)
    hdu = hdu_class(pixels)
    if image.fill is not None and pixels.dtype.kind != "f":
        hdu.header["BLANK"] = int(image.fill) - _get_bzero(pixels.dtype)
    for number, axis in enumerate(reversed(image.layout.axes), 1):
        if axis in geometry.spacing or axis in _AXIS_LETTERS.values():
            hdu.header[f"CTYPE{number}"] = _AXIS_TYPES[axis]
        if axis in geometry.spacing:
            hdu.header[f"CUNIT{number}"] = "s" if axis == "T" else "um"
            hdu.header[f"CDELT{number}"] = geometry.spacing[axis]
            hdu.header[f"CRPIX{number}"] = 1.0
            hdu.header[f"CRVAL{number}"] = geometry.origin.get(axis, 0.0)
    return hdu
