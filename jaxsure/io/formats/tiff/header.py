"""The encoding and the tags of a TIFF series, which the reader records for the writer."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import tifffile

from jaxsure.io.image import Image

NO_DATA_TAG = 42113

type Tag = tuple[int | str, int | str, int | None, object, bool]


@dataclasses.dataclass(frozen=True)
class Header:
    """How one series is stored. Fields without a comment are arguments of `TiffWriter.write`."""

    flavour: Literal["plain", "shaped", "imagej", "ome"] = "plain"
    # The axes and dtype as read. Some other fields are invalid once these change.
    axes: str = ""
    dtype_name: str = ""
    # The position of the first page among the file's directories, which orders the output.
    tree_index: tuple[int, ...] = ()
    # The file's OME-XML, if it describes every series.
    ome_xml: str | None = None
    # Copied tags are raw bytes, so the output needs the source's byte order.
    byteorder: Literal["<", ">"] = "<"
    companions: tuple[Companion, ...] = ()
    metadata: Mapping[str, object] = dataclasses.field(default_factory=dict)
    description: bytes | None = None
    extratags: tuple[Tag, ...] = ()
    subfiletype: int = 0
    resolution: tuple[float, float] | None = None
    resolutionunit: int | None = None
    compression: str | None = None
    tile: tuple[int, int] | None = None
    photometric: tifffile.PHOTOMETRIC | None = None
    extrasamples: tuple[int, ...] = ()
    colormap: np.ndarray | None = None
    bitspersample: int | None = None


class Companion(NamedTuple):
    """A series that accompanies an image, and is not denoised.

    Attributes:
      header: How it is stored.
      shape: Its shape.
      is_subifd: Whether its pages are SubIFDs of the image's pages.
      content: A mask, label or thumbnail to copy; or None for a pyramid level, which is rebuilt.
    """

    header: Header
    shape: tuple[int, ...]
    is_subifd: bool
    content: Image | None
