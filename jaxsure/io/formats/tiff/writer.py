"""Writing TIFF."""

import dataclasses
import os
import re
import struct
from pathlib import Path

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from jaxsure.errors import JaxsureError
from jaxsure.io.conversion import Metadata
from jaxsure.io.formats.tiff import ome
from jaxsure.io.formats.tiff.header import NO_DATA_TAG, Companion, Header, Tag
from jaxsure.io.image import MAX_IN_MEMORY_BYTES, Image, allocate_array
from jaxsure.io.pyramid import write_level

_OME_AXES = "TZCYXS"
_OME_SUFFIXES = (".ome.tif", ".ome.tiff")
_NON_OME_DTYPES = {"float16", "int64", "uint64"}
_IMAGEJ_DTYPES = {"uint8", "uint16", "int16", "float32"}
# Classic TIFF has 32-bit offsets. The margin is for the metadata.
_MAX_CLASSIC_BYTES = 2**32 - 2**25
_MICROMETRES_PER_CENTIMETRE = 1e4
_MAX_RATIONAL = 2**32


def check_ome_dtype(path: Path, dtype: np.dtype) -> None:
    """Raises JaxsureError if `path` names an OME-TIFF, and OME has no pixel type for `dtype`."""
    if path.name.lower().endswith(_OME_SUFFIXES) and dtype.name in _NON_OME_DTYPES:
        raise JaxsureError(f"OME-TIFF cannot hold {dtype}; pass --dtype, or write plain TIFF")


def requires_conversion_to_ome(path: Path, image: Image) -> bool:
    """Returns whether `path` names an OME-TIFF, and `image` is not from one."""
    is_from_ome = isinstance(image.header, Header) and image.header.flavour == "ome"
    return path.name.lower().endswith(_OME_SUFFIXES) and not is_from_ome


def rewrite_file(path: Path, images: list[Image]) -> None:
    _write_tiff(
        path, images, [image.header for image in images if isinstance(image.header, Header)]
    )


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    """Writes OME-TIFF if the name asks for it, or if there is metadata that only OME can store."""
    fits_ome = all(
        set(image.layout.axes) <= set(_OME_AXES) and image.pixels.dtype.name not in _NON_OME_DTYPES
        for image in images
    )
    has_ome_metadata = any(
        image.geometry.spacing or image.channel_names or image.colour.channel_colours
        for image in images
    )
    is_ome = path.name.lower().endswith(_OME_SUFFIXES) or (fits_ome and has_ome_metadata)
    stored = {Metadata.ALPHA, Metadata.ICC_PROFILE, Metadata.FILL}
    if all(set(image.layout.axes) <= set(_OME_AXES + "Q") for image in images):
        stored.add(Metadata.AXES)
    images = [_relabel_for_tiff(image, is_ome) for image in images]
    headers = [_create_header(image, is_ome) for image in images]
    if _write_tiff(path, images, headers):
        stored.add(Metadata.EXIF)
    if is_ome or all(header.resolution for header in headers):
        stored.add(Metadata.PIXEL_SIZE)
    if is_ome:
        stored |= {Metadata.SLICE_SPACING, Metadata.TIME_STEP, Metadata.ORIGIN}
        stored |= {Metadata.CHANNEL_NAMES, Metadata.CHANNEL_COLOURS}
    return stored


def _relabel_for_tiff(image: Image, is_ome: bool) -> Image:
    """Returns `image` in TIFF's axis order. In OME, an unnamed axis must become T or Z."""
    axes = image.layout.axes
    if axes.endswith("XC") and not (is_ome or image.channel_names):
        axes = axes[:-1] + "S"
    for letter in "TZ" if is_ome else "":
        if letter not in axes:
            axes = re.sub(f"[^{_OME_AXES}]", letter, axes, count=1)
    return image.with_pixels(image.pixels, axes).reorder_axes(_OME_AXES)


def _create_header(image: Image, is_ome: bool) -> Header:
    tags: list[Tag] = []
    if image.fill is not None:
        fill = image.fill if image.pixels.dtype.kind == "f" else int(image.fill)
        tags.append((NO_DATA_TAG, "s", 0, str(fill), False))
    if image.exif:
        from jaxsure.io.exif import TEXT_TAGS, parse_exif  # It imports Pillow.

        exif = parse_exif(image.exif)
        tags += [(tag, "s", 0, exif[tag].encode(), True) for tag in TEXT_TAGS if tag in exif]
    header = Header("ome" if is_ome else "shaped", extratags=tuple(tags))
    if not {"X", "Y"} <= image.geometry.spacing.keys():
        return header
    x, y = (_MICROMETRES_PER_CENTIMETRE / image.geometry.spacing[axis] for axis in "XY")
    if max(x, y, 1 / x, 1 / y) >= _MAX_RATIONAL:
        return header
    return dataclasses.replace(
        header, resolution=(x, y), resolutionunit=tifffile.RESUNIT.CENTIMETER
    )


def _write_tiff(path: Path, images: list[Image], headers: list[Header]) -> bool:
    """Writes the images and their companions. Returns whether their EXIF data was all stored."""
    first = headers[0]
    is_imagej = (
        first.flavour == "imagej"
        and images[0].pixels.dtype.name in _IMAGEJ_DTYPES
        and set(images[0].layout.axes) <= set(_OME_AXES)
    )
    has_same_axes = all(x.layout.axes == y.axes for x, y in zip(images, headers, strict=True))
    ome_xml = first.ome_xml if has_same_axes else None
    # A pyramid adds at most the image's own size.
    byte_count = sum(
        x.pixels.nbytes * (2 if y.companions else 1) for x, y in zip(images, headers, strict=True)
    )
    is_classic = byte_count <= _MAX_CLASSIC_BYTES
    exif_tags = _list_exif_directories(images[0]) if is_classic else []
    placeholders = tuple((tag - 1, "I", 1, 0, True) for tag in exif_tags)
    headers = [dataclasses.replace(first, extratags=first.extratags + placeholders), *headers[1:]]
    if ome_xml:
        description = ome.retarget_xml(ome_xml, [image.pixels.dtype for image in images])
        headers[0] = dataclasses.replace(headers[0], description=description)
    # Each entry is (series, header, number of SubIFDs, whether tifffile describes it).
    entries = []
    for image, header in zip(images, headers, strict=True):
        companions = () if is_imagej else header.companions
        # A description from tifffile would replace the source's, or hide the companions.
        is_bare = header.flavour == "plain" and bool(header.description or companions)
        has_metadata = not ome_xml and not (is_bare and image.layout.axes == header.axes)
        entries.append((image, header, sum(x.is_subifd for x in companions), has_metadata))
        for companion in companions:
            content, content_header = _build_companion(companion, image, header)
            is_described = has_metadata and header.flavour != "ome"
            entries.append((content, content_header, 0, is_described))
    with tifffile.TiffWriter(
        path,
        bigtiff=not (is_classic or is_imagej),
        byteorder=first.byteorder,
        imagej=is_imagej,
        ome=first.flavour == "ome" and not ome_xml,
    ) as file:
        for entry in sorted(entries, key=lambda entry: entry[1].tree_index):
            _write_series(file, *entry)
    if exif_tags:
        _append_exif_directories(path, images[0], exif_tags)
    return is_classic and not any(image.exif for image in images[1:])


def _build_companion(companion: Companion, image: Image, header: Header) -> tuple[Image, Header]:
    if companion.content is not None:
        return companion.content, companion.header
    # An expanded palette has added an axis to the image.
    shape = companion.shape + image.pixels.shape[len(companion.shape) :]
    pixels = allocate_array(shape, image.pixels.dtype)
    write_level(pixels, image)
    level_header = dataclasses.replace(
        companion.header,
        axes=header.axes,
        dtype_name=header.dtype_name,
        photometric=header.photometric,
        extrasamples=header.extrasamples,
        colormap=header.colormap,
        bitspersample=header.bitspersample,
    )
    return image.with_pixels(pixels, image.layout.axes), level_header


def _write_series(
    file: tifffile.TiffWriter, image: Image, header: Header, subifd_count: int, has_metadata: bool
) -> None:
    pixels, axes = image.pixels, image.layout.axes.replace("N", "Q")
    axes = axes[:-1] + "S" if axes.endswith("XC") else axes
    if pixels.dtype.name != header.dtype_name:
        header = dataclasses.replace(header, bitspersample=None, colormap=None)
    if axes != header.axes:
        header = dataclasses.replace(header, photometric=None, extrasamples=())
    if header.bitspersample:  # Packed integers can be neither compressed nor tiled.
        pixels = np.minimum(pixels, 2**header.bitspersample - 1)
        header = dataclasses.replace(header, compression=None, tile=None)
    sample_count = pixels.shape[axes.index("S")] if "S" in axes else 1
    photometric = header.photometric
    if photometric is None and header.colormap is None:
        photometric = PHOTOMETRIC.RGB if sample_count - image.alpha == 3 else PHOTOMETRIC.MINISBLACK
    planar_configuration = None
    if sample_count > 1:
        planar_configuration = "contig" if axes.endswith("S") else "separate"
    is_streamed = (
        pixels.nbytes > MAX_IN_MEMORY_BYTES
        and pixels.ndim > 2
        and not (header.bitspersample or header.tile or planar_configuration)
    )
    metadata = None
    if has_metadata:
        fields = ome.build_metadata(image, axes) if header.flavour == "ome" else header.metadata
        metadata = {**fields, "axes": axes}
    file.write(
        image.iter_planes(2) if is_streamed else pixels,
        shape=pixels.shape,
        dtype=pixels.dtype.newbyteorder(header.byteorder),
        photometric=photometric,
        planarconfig=planar_configuration,
        extrasamples=header.extrasamples or ((EXTRASAMPLE.UNASSALPHA,) if image.alpha else None),
        bitspersample=header.bitspersample,
        colormap=header.colormap,
        iccprofile=image.colour.icc_profile,
        compression=header.compression,
        tile=header.tile,
        resolution=header.resolution,
        resolutionunit=header.resolutionunit,
        subfiletype=header.subfiletype or None,
        subifds=subifd_count or None,
        description=header.description,
        metadata=metadata,
        extratags=header.extratags,
    )


def _list_exif_directories(image: Image) -> list[int]:
    if not image.exif:
        return []
    from jaxsure.io.exif import SUB_DIRECTORIES, parse_exif  # It imports Pillow.

    return [tag for tag in SUB_DIRECTORIES if tag in parse_exif(image.exif)]


def _append_exif_directories(path: Path, image: Image, tags: list[int]) -> None:
    """Appends the Exif and GPS directories, which tifffile cannot write, to a classic TIFF.

    The first page must have a placeholder numbered `tag - 1` for each, which becomes its pointer
    without changing the order of the entries.
    """
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    from jaxsure.io.exif import parse_exif

    exif = parse_exif(image.exif or b"")
    with tifffile.TiffFile(path) as tiff:
        entry_offsets = [tiff.pages.first.tags[tag - 1].offset for tag in tags]
        entry_format = tiff.byteorder + "HHII"
    with path.open("r+b") as file:
        file_header = file.read(8)
        for tag, entry_offset in zip(tags, entry_offsets, strict=True):
            directory = ImageFileDirectory_v2(file_header, group=tag)
            directory.update(exif.get_ifd(tag))
            # A directory starts on a word boundary.
            offset = file.seek(file.seek(0, os.SEEK_END) % 2, os.SEEK_END)
            file.write(directory.tobytes(offset))
            file.seek(entry_offset)
            file.write(struct.pack(entry_format, tag, tifffile.DATATYPE.LONG, 1, offset))
