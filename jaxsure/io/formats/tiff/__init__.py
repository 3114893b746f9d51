"""TIFF, with its tags, pyramid levels, masks, and ImageJ and OME metadata."""

from jaxsure.io.formats.tiff.reader import read_file
from jaxsure.io.formats.tiff.writer import (
    check_ome_dtype,
    create_file,
    requires_conversion_to_ome,
    rewrite_file,
)

__all__ = [
    "check_ome_dtype",
    "create_file",
    "read_file",
    "requires_conversion_to_ome",
    "rewrite_file",
]
