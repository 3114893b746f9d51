"""Writing a result as a derived copy of its DICOM source."""

import collections
import copy
import uuid
from pathlib import Path

import numpy as np
import pydicom
from jaxtyping import Real
from pydicom import uid

from jaxsure.errors import JaxsureError
from jaxsure.io.formats.dicom import planes as dicom_planes
from jaxsure.io.formats.dicom.reader import Header
from jaxsure.io.image import Image, release_pages, saturate_cast

# These describe the source's pixels or their encoding.
_STALE_KEYWORDS = {
    *("SmallestImagePixelValue", "LargestImagePixelValue", "IconImageSequence"),
    *("ExtendedOffsetTable", "ExtendedOffsetTableLengths"),
    *("PixelData", "FloatPixelData", "DoubleFloatPixelData"),
}
_PALETTE_TAGS = slice(0x00281101, 0x00281225)
_MAX_DESCRIPTION_LENGTH = 64
# Seeds the new series UIDs, so that files of one series that are written one by one share theirs.
_RUN_ID = uuid.uuid4().hex


def check_derived_output(header: Header, dtype: np.dtype | None, is_file_name: bool) -> None:
    """Raises JaxsureError if the output's `dtype` or name does not suit a copy of the source."""
    if dtype is not None:
        raise JaxsureError("a DICOM result keeps its type; omit --dtype, or write NIfTI")
    if header.is_directory and is_file_name:
        raise JaxsureError("a DICOM series is written as a directory; omit the suffix")


def rewrite_file(path: Path, images: list[Image]) -> None:
    headers = [image.header for image in images if isinstance(image.header, Header)]
    # One file can contribute planes to several images.
    planes_by_path = collections.defaultdict(list)
    for image, header in zip(images, headers, strict=True):
        results = image.pixels.reshape(len(header.planes), *header.planes[0].shape, -1)
        for plane, result in zip(header.planes, results, strict=True):
            planes_by_path[plane.path].append((plane, result))
    if headers[0].is_directory:
        path.mkdir()
    for source_path, planes in planes_by_path.items():
        source = dicom_planes.open_dataset(source_path, with_pixels=True)
        frames = np.array(dicom_planes.decode_frames(source))
        is_palette = dicom_planes.is_palette_colour(source)
        bit_count = 8 if is_palette else source.get("BitsStored") or source.BitsAllocated
        for plane, result in planes:
            stored = (release_pages(result).astype(float) - plane.intercept) / plane.slope
            if frames.dtype.kind != "f":
                minimum = -(2 ** (bit_count - 1)) if frames.dtype.kind == "i" else 0
                stored = stored.clip(minimum, minimum + 2**bit_count - 1)
            # A NaN is padding, or was a NaN in the source.
            target = frames[plane.frame_index][plane.region]
            np.copyto(target, saturate_cast(stored, frames.dtype), where=~np.isnan(stored))
        output_path = path / source_path.name if headers[0].is_directory else path
        _derive_dataset(source, frames, bit_count).save_as(output_path, enforce_file_format=True)


def _derive_dataset(
    source: pydicom.Dataset, frames: Real[np.ndarray, "frames rows columns samples"], bit_count: int
) -> pydicom.Dataset:
    dataset = pydicom.Dataset(
        {x.tag: copy.deepcopy(x) for x in source if x.keyword not in _STALE_KEYWORDS}
    )
    if dicom_planes.is_palette_colour(source):
        del dataset[_PALETTE_TAGS]
    set_pixels(dataset, frames, bit_count)
    source_series = source.get("SeriesInstanceUID") or ""
    dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=[_RUN_ID, source_series])
    image_type = np.atleast_1d(source.get("ImageType") or []).tolist()
    dataset.ImageType = ["DERIVED", "SECONDARY", *image_type[2:]]
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(keyword, []):
            for item in (x for name in dicom_planes.FRAME_TYPE_MACROS for x in group.get(name, [])):
                item.FrameType = [
                    "DERIVED",
                    *np.atleast_1d(item.get("FrameType") or []).tolist()[1:],
                ]
    dataset.DerivationDescription = "Denoised by jaxsure"
    description, ending = source.get("SeriesDescription") or "", " denoised"
    dataset.SeriesDescription = str(description)[: _MAX_DESCRIPTION_LENGTH - len(ending)] + ending
    reference = pydicom.Dataset()
    reference.ReferencedSOPClassUID = source.SOPClassUID
    reference.ReferencedSOPInstanceUID = source.SOPInstanceUID
    dataset.SourceImageSequence = [reference]
    return dataset


def set_pixels(
    dataset: pydicom.Dataset,
    frames: Real[np.ndarray, "frames rows columns samples"],
    bit_count: int,
) -> None:
    """Stores uncompressed `frames` under a new instance UID. pydicom's setter stops at 16 bits."""
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPInstanceUID = uid.generate_uid()
    _, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel = frames.shape
    dataset.BitsAllocated = 8 * frames.itemsize
    if dataset.SamplesPerPixel > 1:
        dataset.PhotometricInterpretation, dataset.PlanarConfiguration = "RGB", 0
    content = frames.astype(frames.dtype.newbyteorder("<"), copy=False).tobytes()
    if frames.dtype.kind == "f":
        setattr(
            dataset, "FloatPixelData" if frames.itemsize == 4 else "DoubleFloatPixelData", content
        )
        return
    dataset.BitsStored, dataset.HighBit = bit_count, bit_count - 1
    dataset.PixelRepresentation = int(frames.dtype.kind == "i")
    dataset.add_new("PixelData", "OB" if frames.itemsize == 1 else "OW", content)
