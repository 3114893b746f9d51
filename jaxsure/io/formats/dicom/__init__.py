"""DICOM: a file of one or more frames, or a directory of such files."""

from jaxsure.io.formats.dicom.capture import create_file
from jaxsure.io.formats.dicom.derived import check_derived_output, rewrite_file
from jaxsure.io.formats.dicom.reader import is_non_image_object, read_file

__all__ = [
    "check_derived_output",
    "create_file",
    "is_non_image_object",
    "read_file",
    "rewrite_file",
]
