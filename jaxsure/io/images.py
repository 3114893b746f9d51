"""Finding, reading and writing image files of any format."""

import dataclasses
import importlib
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError, prefix_errors
from jaxsure.io.conversion import can_represent, describe_losses, prepare_for_conversion
from jaxsure.io.files import (
    is_dicom,
    list_visible_entries,
    path_exists,
    wrap_read_errors,
    write_atomically,
)
from jaxsure.io.image import Image

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ImageFormat:
    """A file format and its limits.

    Attributes:
      name: Its name in messages.
      module_name: Its module in `jaxsure.io.formats`.
      suffixes: Its file name endings, the usual one first.
      multiple_images: When a file can hold separate images; "native" if they were read from it.
      dtypes: The dtypes that it can store; empty for any.
      channel_counts: The numbers of channels that it can store; empty for any.
      supports_stacks: Whether an image can have more than one frame.
      is_container: Whether it holds named arrays, of which `dataset` selects one.
      extra: For a read-only format, the package extra that installs its library.
      output_suffix: For a read-only format, the suffix of its results.
    """

    name: str
    module_name: str
    suffixes: tuple[str, ...]
    multiple_images: Literal["never", "native", "always"] = "never"
    dtypes: tuple[str, ...] = ()
    channel_counts: tuple[int, ...] = ()
    supports_stacks: bool = True
    is_container: bool = False
    extra: str = ""
    output_suffix: str = ""

    def import_codec(self) -> ModuleType:
        try:
            return importlib.import_module(f"jaxsure.io.formats.{self.module_name}")
        except ModuleNotFoundError as error:
            if not self.extra:
                raise
            message = f"{self.name} needs {error.name}: pip install 'jaxsure[{self.extra}]'"
            raise JaxsureError(message) from error

    def is_source_of(self, image: Image) -> bool:
        """Returns whether `image` has a header of this format."""
        module_path = type(image.header).__module__.split(".")
        return module_path[:4] == ["jaxsure", "io", "formats", self.module_name]


_SMALL_INTEGERS = ("uint8", "int8", "uint16", "int16")
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef")
_FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fits.gz", ".fits.fz")
_MRC_SUFFIXES = (".mrc", ".mrcs", ".map", ".st", ".rec")
_JPEG = ImageFormat("JPEG", "jpeg", (".jpg", ".jpeg"), "never", ("uint8",), (1, 3, 4), False)
_DICOM = ImageFormat(
    "DICOM", "dicom", (".dcm", ".dicom", ".ima"), "native", _SMALL_INTEGERS, (1, 3)
)
_TIFF = ImageFormat("TIFF", "tiff", (".tif", ".tiff"), "always")
_ZARR = ImageFormat("Zarr", "zarr", (".zarr",), "native", is_container=True)
FORMATS = (
    ImageFormat("PNG", "png", (".png",), "never", ("uint8", "uint16"), (1, 2, 3, 4), False),
    _JPEG,
    _TIFF,
    ImageFormat("FITS", "fits", _FITS_SUFFIXES, "always"),
    ImageFormat("NIfTI", "nifti", (".nii", ".nii.gz")),
    ImageFormat("a NumPy array", "npy", (".npy",)),
    ImageFormat("MRC", "mrc", _MRC_SUFFIXES, dtypes=(*_SMALL_INTEGERS, "float16", "float32")),
    ImageFormat("HDF5", "hdf5", (".h5", ".hdf5", ".hdf"), is_container=True),
    _DICOM,
    _ZARR,
    ImageFormat("ND2", "nd2", (".nd2",), extra="microscopes", output_suffix=".ome.tif"),
    ImageFormat("CZI", "czi", (".czi",), extra="microscopes", output_suffix=".ome.tif"),
    ImageFormat("LIF", "lif", (".lif",), extra="microscopes", output_suffix=".ome.tif"),
    ImageFormat("camera raw", "raw", _RAW_SUFFIXES, extra="raw", output_suffix=".tif"),
)
SUFFIXES = ", ".join(image_format.suffixes[0] for image_format in FORMATS)


def _find_format_by_name(path: Path) -> ImageFormat | None:
    name = path.name.lower()
    return next((candidate for candidate in FORMATS if name.endswith(candidate.suffixes)), None)


def _is_dicom_image(path: Path) -> bool:
    return is_dicom(path) and not _DICOM.import_codec().is_non_image_object(path)


def _find_format(path: Path) -> ImageFormat | None:
    """A Zarr store is one image, and so is a directory of DICOM files, which may lack suffixes."""
    named_format = _find_format_by_name(path)
    if not path.is_dir():
        if named_format in (None, _DICOM) and is_dicom(path):
            return _DICOM if _is_dicom_image(path) else None
        return named_format
    if named_format is _ZARR:
        return _ZARR
    entries = list_visible_entries(path)
    if any(
        entry.is_dir() or _find_format_by_name(entry) not in (None, _DICOM) for entry in entries
    ):
        return None
    return _DICOM if any(map(_is_dicom_image, entries)) else None


def is_image(path: Path) -> bool:
    return _find_format(path) is not None


def is_image_collection(path: Path) -> bool:
    """Returns whether `path` is a directory that is not itself one image."""
    return path.is_dir() and not is_image(path)


def is_replaceable(path: Path) -> bool:
    """Returns whether a directory is one image and nothing else, so an output may replace it."""
    if _find_format_by_name(path) is _ZARR:
        return any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))
    return all(map(_is_dicom_image, path.iterdir()))


def get_format(path: Path, source: Path | None = None) -> ImageFormat:
    """Returns the format of `path`. An output without a suffix is DICOM if its `source` is."""
    if named_format := _find_format_by_name(path):
        return named_format
    if _find_format(source or path) is _DICOM:
        return _DICOM
    raise JaxsureError(f"{path}: an image's name must end in one of {SUFFIXES}")


def get_output_name(source: Path, suffix: str | None = None) -> str:
    """Returns the file name for the result of `source` in an output directory.

    Args:
      source: An input image.
      suffix: Replaces the suffix of the source's format, such as ".nii.gz" or "tif".
    """
    source_format = get_format(source)
    if suffix is None:
        return source.name + source_format.output_suffix
    suffix = "." + suffix.removeprefix(".")
    if _find_format_by_name(Path(f"image{suffix}")) is None:
        raise JaxsureError(f"format={suffix!r} must be one of {SUFFIXES}")
    if source.is_dir() and source_format is _DICOM and suffix.lower() in _DICOM.suffixes:
        return source.name  # A series remains a directory.
    endings = [prefix + ending for ending in source_format.suffixes for prefix in (".ome", "")]
    ending = next((ending for ending in endings if source.name.lower().endswith(ending)), "")
    return source.name[: len(source.name) - len(ending)] + suffix


def find_images(path: Path) -> tuple[list[Path], list[Path]]:
    """Returns (images, other files) at or below `path`. Hidden files are in neither list."""
    if not path_exists(path):
        raise JaxsureError(f"{path}: no such file or directory")
    images, other_files = [path], []
    if is_image_collection(path):
        is_image_by_path = {entry: is_image(entry) for entry in _walk_tree(path, (path.resolve(),))}
        images = [entry for entry, is_match in is_image_by_path.items() if is_match]
        other_files = [entry for entry, is_match in is_image_by_path.items() if not is_match]
    if not images:
        raise JaxsureError(f"{path}: the directory holds no images ({SUFFIXES})")
    for series in images:
        if series.is_dir() and _find_format_by_name(series) is not _ZARR:
            other_files += [x for x in list_visible_entries(series) if not _is_dicom_image(x)]
    return images, other_files


def _walk_tree(directory: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Follows symbolic links to directories, except those that lead to one of `ancestors`."""
    for path in list_visible_entries(directory):
        if not is_image_collection(path) or path.resolve() in ancestors:
            yield path
        else:
            yield from _walk_tree(path, (*ancestors, path.resolve()))


def read_images(path: Path, axes: str | None = None, dataset: str | None = None) -> list[Image]:
    """Returns the images or stacks in a file; most files hold one.

    Args:
      path: An image file, a Zarr store or a directory of DICOM files.
      axes: Overrides the file's axis letters. Without an S axis, no channel is alpha.
      dataset: The array to read, if the format is a container.
    """
    image_format = get_format(path)
    with wrap_read_errors(path, image_format.name, image_format in (_DICOM, _ZARR)):
        codec = image_format.import_codec()
        images = (
            codec.read_file(path, dataset) if image_format.is_container else codec.read_file(path)
        )
        if not images:
            raise JaxsureError("holds no image")
        images = [image if axes is None else _override_axes(image, axes) for image in images]
        # Building a stack rejects a dtype that is not real.
        return [image for image in images if image.stack]


def _override_axes(image: Image, axes: str) -> Image:
    layout = Layout.from_shape(image.pixels.shape, axes)
    geometry = image.geometry.relabel_axes(dict(zip(image.layout.axes, layout.axes, strict=True)))
    header_only = image.header_only
    if image.geometry.patient_affine is not None and geometry.patient_affine is None:
        header_only += (f"the position in the patient, which axes={layout.axes} contradicts",)
    return dataclasses.replace(
        image,
        layout=layout,
        alpha=image.alpha and "S" in layout.axes,
        geometry=geometry,
        header_only=header_only,
    )


def supports_floats(path: Path, source: Path | None = None) -> bool:
    dtypes = get_format(path, source).dtypes
    return not dtypes or "float32" in dtypes


def check_storable(
    path: Path,
    layout: Layout | None = None,
    dtype: np.dtype | None = None,
    source: Path | None = None,
) -> None:
    """Raises JaxsureError if the format of `path` cannot store an image of `layout` and `dtype`."""
    image_format = get_format(path, source)
    name, channel_counts = image_format.name, image_format.channel_counts
    with prefix_errors(path):
        if image_format.output_suffix:
            raise JaxsureError(f"{name} is only read; end the name in {image_format.output_suffix}")
        if dtype is not None and image_format.dtypes and dtype.name not in image_format.dtypes:
            raise JaxsureError(f"{name} cannot hold {dtype}; write TIFF")
        if dtype is not None and image_format is _TIFF:
            image_format.import_codec().check_ome_dtype(path, dtype)
        if layout and (
            (layout.frame_count > 1 and not image_format.supports_stacks)
            or (channel_counts and layout.channel_count not in channel_counts)
        ):
            raise JaxsureError(f"{name} cannot hold shape {layout.shape}; write TIFF or .npy")


def check_writable(
    path: Path, images: list[Image], dtype: np.dtype | None = None, source: Path | None = None
) -> None:
    """Raises JaxsureError if `path` cannot store `images`, in `dtype` or else their own dtypes."""
    image_format = get_format(path, source)
    is_native = image_format.is_source_of(images[0])
    with prefix_errors(path):
        multiple_images = image_format.multiple_images
        if len(images) > 1 and multiple_images not in ("always", is_native and "native"):
            raise JaxsureError(f"cannot hold {len(images)} separate images; write TIFF or FITS")
        if image_format is _DICOM and is_native:
            is_file_name = _find_format_by_name(path) is not None
            _DICOM.import_codec().check_derived_output(images[0].header, dtype, is_file_name)
            return
        for image in images:
            has_fourth_channel = image.layout.channel_count > 3 and not is_native
            if image_format is _JPEG and (image.alpha or has_fourth_channel):
                raise JaxsureError("JPEG cannot hold alpha or a fourth channel; write PNG or TIFF")
            if dtype is not None:
                _check_fill_survives(image, dtype)
    for image in images:
        stored_dtype = dtype or image.pixels.dtype
        if dtype is None and image.scaling:
            # Scaled integers are stored as such in DICOM, and as float32 in MRC.
            stored_dtype = image.scaling.dtype if image_format is _DICOM else np.dtype(np.float32)
        check_storable(path, image.layout, stored_dtype, source)


def _check_fill_survives(image: Image, dtype: np.dtype) -> None:
    if image.fill is None or not np.isfinite(image.fill) or can_represent(dtype, image.fill):
        return
    if any(np.any(plane == image.fill) for plane in image.iter_planes(2)):
        raise JaxsureError(f"dtype={dtype} cannot hold the fill value {image.fill:g}; omit --dtype")


def write_images(path: Path, images: list[Image], source: Path | None = None) -> list[str]:
    """Writes `images` atomically, in the format that `get_format(path, source)` selects.

    Returns:
      A phrase for each piece of metadata that the format cannot store. They are also logged as
      one warning.
    """
    image_format = get_format(path, source)
    is_native = all(map(image_format.is_source_of, images))
    if is_native and image_format is _TIFF:
        is_native = not image_format.import_codec().requires_conversion_to_ome(path, images[0])
    if not is_native:
        images = list(map(prepare_for_conversion, images))
    check_writable(path, images, None, source)
    codec = image_format.import_codec()
    with write_atomically(path) as scratch_path:
        try:
            if is_native:
                codec.rewrite_file(scratch_path, images)
                return []
            stored = codec.create_file(scratch_path, images)
        except OSError as error:
            error.filename = error.filename or str(path)
            raise
        except Exception as error:
            message = f"{path}: cannot be written as {image_format.name}: {error}"
            raise JaxsureError(message) from error
    losses = list(dict.fromkeys(x for image in images for x in describe_losses(image, stored)))
    if losses:
        _logger.warning("%s: written as %s, without %s", path, image_format.name, "; ".join(losses))
    return losses
