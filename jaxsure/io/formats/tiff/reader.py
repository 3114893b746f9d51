"""Reading TIFF."""

import dataclasses
import math
import struct
from pathlib import Path

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.colour import Colour, ColourModel
from jaxsure.io.formats.tiff import ome
from jaxsure.io.formats.tiff.header import NO_DATA_TAG, Companion, Header
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import MAX_IN_MEMORY_BYTES, Image

_COLOUR_MODELS: dict[PHOTOMETRIC | None, ColourModel] = {
    None: ColourModel.DIRECT,
    PHOTOMETRIC.MINISBLACK: ColourModel.DIRECT,
    PHOTOMETRIC.RGB: ColourModel.DIRECT,
    PHOTOMETRIC.MINISWHITE: ColourModel.INVERTED,
    PHOTOMETRIC.SEPARATED: ColourModel.CMYK,
    PHOTOMETRIC.YCBCR: ColourModel.YCBCR,
}
# tifffile decodes these to RGB.
_JPEG_COMPRESSIONS = {COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY}
_ALPHA_SAMPLES = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}
# tifffile derives these ImageJ fields from the array.
_IMAGEJ_SHAPE_FIELDS = {"ImageJ", "images", "channels", "slices", "frames", "hyperstack"}
_ORIENTATION_TAG = 274
_EXIF_TAGS = {271, 272, 315, 33432, 34665, 34853}
_GEOTIFF_TAGS = {33550, 33922, 34264, 34735, 34736, 34737}
# Tags that remain valid when the pixels change: names, dates, position, XMP, GDAL's metadata, and
# the text that Zeiss's electron microscopes store as bytes. Private ASCII tags are copied too;
# other tags may hold offsets into the source file.
_COPIED_TAGS = {269, 271, 272, 285, 286, 287, 306, 315, 316, 700, 33432, 42112, 34118, 34119}
_COPIED_TAGS |= {_ORIENTATION_TAG, NO_DATA_TAG, *_GEOTIFF_TAGS}
_FIRST_PRIVATE_TAG = 32768
# Readers that find this tag expect an index map, which the output lacks.
_MICRO_MANAGER_TAG = 51123
_TILE_SIZE_MULTIPLE = 16


def _open_file(path: Path, ome_xml: str | None = None) -> TiffFile:
    """The options stop tifffile from opening the file's siblings."""
    return TiffFile(path, omexml=ome_xml, _multifile=False, is_mmstack=False, is_ndtiff=False)


def read_file(path: Path) -> list[Image]:
    with _open_file(path) as file:
        ome_xml = ome.remove_external_images(file.ome_metadata or "") if file.is_ome else None
    with _open_file(path, ome_xml) as file:
        _require_complete_directories(file)
        all_series = [level for series in file.series for level in series.levels]
        for series in all_series:
            Layout.from_shape(series.shape, series.axes)
            _require_complete_pixels(file, series)
        image_series = [series for series in all_series if _is_image(file, series)] or all_series
        companions: list[list[Companion]] = [[] for _ in image_series]
        for series in all_series:
            if not any(series is other for other in image_series):
                index = _find_parent_index(series, image_series)
                companions[index].append(_read_companion(file, series, image_series[index]))
        elements = ome.list_pixels_elements(ome_xml) if ome_xml else []
        if len(elements) != len(image_series) or any(x.kind != "ome" for x in image_series):
            ome_xml = None
        images = [
            _read_image(path, file, series, tuple(attached), ome_xml)
            for series, attached in zip(image_series, companions, strict=True)
        ]
    return list(map(ome.annotate_image, images, elements, strict=True)) if ome_xml else images


def _require_complete_directories(file: TiffFile) -> None:
    """tifffile would continue with the pages and tags that precede the end of a truncated file."""
    tiff = file.tiff

    def read_integer(offset: int, size: int, struct_format: str) -> int:
        file.filehandle.seek(offset)
        return int(struct.unpack(struct_format, file.filehandle.read(size))[0])

    if not file.pages or read_integer(
        file.pages.next_page_offset or 0, tiff.offsetsize, tiff.offsetformat
    ):
        raise JaxsureError("cannot be read as TIFF: it is truncated")
    first = file.pages.first
    # OME's description is written last, so truncation drops that tag.
    has_dropped_tags = len(first.tags) < read_integer(
        first.offset, tiff.tagnosize, tiff.tagnoformat
    )
    plane_count = sum(series.size // series.keyframe.size for series in file.series)
    expected_plane_count = (file.imagej_metadata or {}).get("images", 0)
    if (has_dropped_tags and not first.description) or plane_count < expected_plane_count:
        raise JaxsureError("cannot be read as TIFF: it is truncated")


def _require_complete_pixels(file: TiffFile, series: TiffPageSeries) -> None:
    if series.kind == "ome" and any(page is None for page in series):
        raise JaxsureError("is truncated, or one part of an OME data set; save it as a single file")
    for page in filter(None, series):
        # tifffile would pad a truncated strip or tile, and skip a missing SubIFD.
        data_end = np.add(page.dataoffsets, page.databytecounts).max(initial=0)
        lacks_subifds = page.subifds and len(page.aspage().pages or ()) < len(page.subifds)
        if lacks_subifds or data_end > file.filehandle.size:
            raise JaxsureError("cannot be read as TIFF: it is truncated")


def _is_image(file: TiffFile, series: TiffPageSeries) -> bool:
    """Returns whether `series` is an image to denoise, and not an overview or a mask."""
    is_finest_level = any(series is other for other in file.series)
    if series.kind == "ome":
        return is_finest_level
    is_flagged = series.keyframe.is_reduced or series.keyframe.is_mask
    # In a generic file, tifffile also takes any smaller page for a level.
    return not is_flagged and (is_finest_level or series.kind == "generic")


def _find_parent_index(series: TiffPageSeries, image_series: list[TiffPageSeries]) -> int:
    """Returns the index of the image that has `series` as a level, or else that precedes it."""
    parent_index = 0
    for index, candidate in enumerate(image_series):
        if candidate.kind != "generic" and any(series is level for level in candidate.levels):
            return index
        if candidate.keyframe.treeindex < series.keyframe.treeindex:
            parent_index = index
    return parent_index


def _read_companion(file: TiffFile, series: TiffPageSeries, parent: TiffPageSeries) -> Companion:
    page, header = series.keyframe, _read_header(file, series)
    is_subifd = page.is_subifd and len(series) == len(parent)
    if not page.is_mask and _is_reduction(series, parent):
        return Companion(header, series.shape, is_subifd, None)
    if page.is_mask:
        content = Image.from_array(series.asarray() != 0, series.axes)
        header = dataclasses.replace(
            header, photometric=PHOTOMETRIC.MASK, dtype_name="bool", bitspersample=None
        )
    else:
        pixels, header = _read_pixels(file, series, header)
        content = Image.from_array(pixels, header.axes)
    return Companion(header, series.shape, is_subifd, content)


def _is_reduction(series: TiffPageSeries, parent: TiffPageSeries) -> bool:
    """Returns whether `series` shows the whole of `parent`, with the same samples."""
    if (series.ndim, series.dtype) != (parent.ndim, parent.dtype):
        return False
    sizes = list(zip(parent.axes, parent.shape, series.shape, strict=True))
    if any(size > full or (size < full and axis not in "ZYX") for axis, full, size in sizes):
        return False
    (height, coarse_height), (width, coarse_width) = (
        (full, size) for axis, full, size in sizes if axis in "YX"
    )
    # The aspect ratios agree if each size was rounded by at most one pixel.
    return abs(coarse_height * width - coarse_width * height) <= height + width


def _read_header(file: TiffFile, series: TiffPageSeries) -> Header:
    page = series.keyframe
    is_decoded_to_rgb = (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS
    )
    is_packed = page.bitspersample not in (1, 8 * series.dtype.itemsize)
    tile = (page.tilelength, page.tilewidth)
    has_valid_tile = page.is_tiled and not any(size % _TILE_SIZE_MULTIPLE for size in tile)
    header = Header(
        axes=series.axes,
        dtype_name=series.dtype.name,
        tree_index=page.treeindex,
        byteorder=file.byteorder,
        extratags=tuple(tag.astuple() for tag in page.tags if _should_copy(tag)),
        subfiletype=int(page.subfiletype),
        resolution=page.resolution,
        resolutionunit=page.resolutionunit,
        compression=None if page.compression == COMPRESSION.NONE else "zlib",
        tile=tile if has_valid_tile else None,
        photometric=None if is_decoded_to_rgb else PHOTOMETRIC(page.photometric),
        extrasamples=tuple(page.extrasamples),
        bitspersample=page.bitspersample if is_packed else None,
    )
    if file.is_ome:
        return dataclasses.replace(header, flavour="ome")
    if file.is_imagej:
        metadata = {
            name: value if name == "Info" else _escape_for_imagej(value)
            for name, value in (file.imagej_metadata or {}).items()
            if name not in _IMAGEJ_SHAPE_FIELDS
        }
        return dataclasses.replace(header, flavour="imagej", metadata=metadata)
    if series.kind == "shaped":
        description = page.shaped_description
        metadata = tifffile.tifffile.shaped_description_metadata(description) if description else {}
        metadata.pop("shape", None)
        return dataclasses.replace(header, flavour="shaped", metadata=metadata)
    return dataclasses.replace(header, description=page.description.encode() or None)


def _should_copy(tag: tifffile.TiffTag) -> bool:
    is_private_text = tag.dtype == tifffile.DATATYPE.ASCII and tag.code >= _FIRST_PRIVATE_TAG
    return (is_private_text and tag.code != _MICRO_MANAGER_TAG) or tag.code in _COPIED_TAGS


def _escape_for_imagej(value: object) -> object:
    if not isinstance(value, str):
        return value
    return "".join(letter if letter.isascii() else f"\\u{ord(letter):04X}" for letter in value)


def _read_pixels(
    file: TiffFile, series: TiffPageSeries, header: Header
) -> tuple[np.ndarray, Header]:
    """Returns the pixels with bilevel data and colour palettes expanded, and a matching header."""
    page = series.keyframe
    pixels = series.asarray(out="memmap" if series.nbytes > MAX_IN_MEMORY_BYTES else None)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    if page.photometric == PHOTOMETRIC.PALETTE:
        header = dataclasses.replace(header, photometric=None, bitspersample=None)
        palette = np.asarray(page.colormap).T
        # A monotonic palette, or ImageJ's, is a look-up table over values that are the signal.
        if file.is_imagej or np.all(np.diff(palette.astype(int), axis=0) >= 0):
            header = dataclasses.replace(header, colormap=page.colormap)
        else:
            pixels = (palette >> 8).astype(np.uint8)[pixels]
            header = dataclasses.replace(header, axes=header.axes + "S")
    return pixels, dataclasses.replace(header, dtype_name=pixels.dtype.name)


def _read_image(
    path: Path,
    file: TiffFile,
    series: TiffPageSeries,
    companions: tuple[Companion, ...],
    ome_xml: str | None,
) -> Image:
    page = series.keyframe
    pixels, header = _read_pixels(file, series, _read_header(file, series))
    header = dataclasses.replace(header, companions=companions, ome_xml=ome_xml)
    # For a bare array that tifffile saved, the axes are tifffile's guess and not the author's.
    has_guessed_axes = (
        file.is_shaped
        and "axes" not in header.metadata
        and ("Q" in header.axes or not header.axes.endswith(("X", "XS")))
    )
    last_sample = header.extrasamples[-1] if header.extrasamples else None
    has_alpha = last_sample in _ALPHA_SAMPLES and not has_guessed_axes
    bit_count = header.bitspersample or 8 * pixels.itemsize
    colour = Colour(
        _COLOUR_MODELS.get(header.photometric, ColourModel.DIRECT),
        full_scale=1 if pixels.dtype.kind == "f" else 2**bit_count - 1,
        is_premultiplied=has_alpha and last_sample == EXTRASAMPLE.ASSOCALPHA,
        icc_profile=page.iccprofile,
    )
    exif = None
    if page.index == 0 and any(code in page.tags for code in _EXIF_TAGS):
        from jaxsure.io.exif import summarize_exif  # It imports Pillow.

        exif = summarize_exif(path).portable_block
    return Image(
        pixels,
        Layout.from_shape(pixels.shape, None if has_guessed_axes else header.axes),
        has_alpha,
        header,
        geometry=dataclasses.replace(
            Geometry() if ome_xml else _read_geometry(file, page),
            orientation=page.tags.valueof(_ORIENTATION_TAG, 1),
        ),
        colour=colour,
        fill=float(page.tags.valueof(NO_DATA_TAG)) if NO_DATA_TAG in page.tags else None,
        exif=exif,
        header_only=_describe_header_only(page, header),
    )


def _read_geometry(file: TiffFile, page: TiffPage) -> Geometry:
    """A resolution per inch is a print setting, and says nothing about the scene."""
    fields = file.imagej_metadata or {}
    tag_unit = "cm" if page.resolutionunit == tifffile.RESUNIT.CENTIMETER else None
    x_step, y_step = (1 / x if x else None for x in page.resolution)
    steps = {"X": x_step, "Y": y_step, "Z": fields.get("spacing"), "T": fields.get("finterval")}
    spacing, origin = {}, {}
    for axis, step in steps.items():
        default_unit = "s" if axis == "T" else fields.get("unit", tag_unit)
        unit = fields.get(f"{axis.lower()}unit", default_unit)
        unit = unit.replace("\\u00B5", "µ") if isinstance(unit, str) else None
        spacing[axis] = convert_to_canonical_unit(step, unit, axis)
        # ImageJ stores the index of the pixel at coordinate 0.
        origin[axis] = -fields.get(f"{axis.lower()}origin", math.nan) * spacing[axis]
    return Geometry(spacing, origin)


def _describe_header_only(page: TiffPage, header: Header) -> tuple[str, ...]:
    has_colour_table = header.colormap is not None and bool(np.ptp(header.colormap, axis=0).any())
    is_present_by_description = {
        "the GeoTIFF coordinates": any(code in page.tags for code in _GEOTIFF_TAGS),
        "the colour look-up table": has_colour_table or "LUTs" in header.metadata,
        "the pyramid levels": any(x.content is None for x in header.companions),
        "the mask": any(x.header.photometric == PHOTOMETRIC.MASK for x in header.companions),
        f"the colour space {getattr(header.photometric, 'name', '')}": (
            header.photometric not in _COLOUR_MODELS
        ),
    }
    return tuple(text for text, is_present in is_present_by_description.items() if is_present)
