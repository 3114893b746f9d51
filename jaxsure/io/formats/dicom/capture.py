"""Writing an image from another format as a DICOM secondary capture, with no patient data."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from jaxsure.io.conversion import Metadata, list_picture_metadata
from jaxsure.io.formats.dicom.derived import set_pixels
from jaxsure.io.formats.dicom.geometry import LPS_TO_RAS
from jaxsure.io.geometry import MICROMETRES_PER_MILLIMETRE, Geometry
from jaxsure.io.image import Image

# Rows and columns are orthogonal, as DICOM requires, if their cosine is below this.
_MAX_COSINE = 1e-4
_DIMENSION_KEYWORDS = ("TemporalPositionIndex", "InStackPositionNumber")


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    image = image.reorder_axes("TZYXCS")
    sizes = dict(zip(image.layout.axes, image.layout.shape, strict=True))
    frames, scaling = image.get_frames(), image.scaling
    frames = scaling.encode(frames) if scaling else frames
    dataset = _create_item(
        SOPClassUID=_select_sop_class(frames),
        StudyInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        ImageType=["DERIVED", "SECONDARY"],
        Modality="OT",
        ConversionType="WSD",
        PatientName="",
        PatientID="",
        PhotometricInterpretation="MONOCHROME2",
    )
    set_pixels(dataset, frames, 8 * frames.itemsize)
    stored = list_picture_metadata(image) - {Metadata.ALPHA}
    if not sizes.keys() <= set("TZYXCS"):
        stored.discard(Metadata.AXES)
    if scaling:
        dataset.RescaleSlope, dataset.RescaleIntercept = _format_decimals(scaling[1:3])
        dataset.RescaleType = "US"  # Unspecified.
    padding = scaling.blank if scaling else None
    if image.fill is not None:
        padding = scaling.encode(np.array([image.fill]))[0] if scaling else image.fill
    if frames.shape[3] == 1 and padding is not None:
        dataset.add_new(
            "PixelPaddingValue", "SS" if frames.dtype.kind == "i" else "US", int(padding)
        )
        stored.add(Metadata.FILL)
    if frames.shape[3] == 3 and image.colour.icc_profile:
        dataset.ICCProfile = image.colour.icc_profile
        stored.add(Metadata.ICC_PROFILE)
    slice_count = sizes.get("Z", 1)
    if len(frames) > 1:
        dataset.NumberOfFrames = len(frames)
        # FrameTime separates consecutive frames, so it cannot describe a series of volumes.
        if slice_count == 1 and "T" in image.geometry.spacing:
            (dataset.FrameTime,) = _format_decimals([1000 * image.geometry.spacing["T"]])
            dataset.FrameIncrementPointer = pydicom.tag.Tag("FrameTime")
            stored.add(Metadata.TIME_STEP)
        else:
            dataset.PageNumberVector = list(range(1, len(frames) + 1))
            dataset.FrameIncrementPointer = pydicom.tag.Tag("PageNumberVector")
    stored |= _write_geometry(dataset, image.geometry, slice_count, "T" in sizes)
    dataset.save_as(path, enforce_file_format=True)
    return stored


def _select_sop_class(frames: np.ndarray) -> uid.UID:
    if len(frames) == 1:
        return uid.SecondaryCaptureImageStorage
    if frames.shape[3] == 3:
        return uid.MultiFrameTrueColorSecondaryCaptureImageStorage
    if frames.itemsize == 1:
        return uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage
    return uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage


def _create_item(**attributes: object) -> pydicom.Dataset:
    item = pydicom.Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def _format_decimals(numbers: Iterable[float]) -> list[str]:
    """A decimal string has at most 16 characters."""
    return [f"{number:.10g}" for number in numbers]


def _write_geometry(
    dataset: pydicom.Dataset, geometry: Geometry, slice_count: int, has_time_axis: bool
) -> set[Metadata]:
    """Stores the geometry at the top level of a single frame, or else in functional groups."""
    steps = {axis: step / MICROMETRES_PER_MILLIMETRE for axis, step in geometry.spacing.items()}
    measures, orientation = pydicom.Dataset(), pydicom.Dataset()
    positions, stored = [], set()
    if geometry.patient_affine is not None:
        *in_plane_steps, slice_step, origin = geometry.patient_affine[:3].T * LPS_TO_RAS
        steps |= dict(zip("XY", np.linalg.norm(in_plane_steps, axis=1), strict=True))
        directions = in_plane_steps / np.array([[steps["X"]], [steps["Y"]]])
        if abs(directions[0] @ directions[1]) < _MAX_COSINE:
            dataset.FrameOfReferenceUID = uid.generate_uid()
            orientation.ImageOrientationPatient = _format_decimals(directions.flat)
            positions = [
                _create_item(ImagePositionPatient=_format_decimals(origin + index * slice_step))
                for index in range(slice_count)
            ]
            stored |= {Metadata.PATIENT_AFFINE, Metadata.SLICE_SPACING}
    if {"X", "Y"} <= steps.keys():
        measures.PixelSpacing = _format_decimals([steps["Y"], steps["X"]])
        dataset.PixelSpacing = measures.PixelSpacing
        stored |= {Metadata.PIXEL_SIZE, Metadata.SLICE_SPACING}
        if "Z" in steps and not positions:
            (measures.SpacingBetweenSlices,) = _format_decimals([steps["Z"]])
    frame_count = dataset.get("NumberOfFrames", 1)
    if frame_count == 1:
        for item in (orientation, *positions):
            dataset.update(item)
    elif slice_count > 1 or has_time_axis or positions:
        shared = {"PixelMeasuresSequence": measures, "PlaneOrientationSequence": orientation}
        dataset.SharedFunctionalGroupsSequence = [
            _create_item(**{keyword: [item] for keyword, item in shared.items() if item})
        ]
        _write_frame_groups(dataset, slice_count, positions)
    return stored


def _write_frame_groups(
    dataset: pydicom.Dataset, slice_count: int, positions: list[pydicom.Dataset]
) -> None:
    """Stores the time index, slice index and any position of each frame. Slices vary fastest."""
    organization = uid.generate_uid()
    dataset.DimensionOrganizationSequence = [_create_item(DimensionOrganizationUID=organization)]
    dataset.DimensionIndexSequence = [
        _create_item(
            DimensionOrganizationUID=organization,
            DimensionIndexPointer=pydicom.tag.Tag(keyword),
            FunctionalGroupPointer=pydicom.tag.Tag("FrameContentSequence"),
        )
        for keyword in _DIMENSION_KEYWORDS
    ]
    groups = []
    for frame_index in range(dataset.NumberOfFrames):
        time_index, slice_index = divmod(frame_index, slice_count)
        numbers = [time_index + 1, slice_index + 1]
        content = _create_item(StackID="1", DimensionIndexValues=numbers)
        content.TemporalPositionIndex, content.InStackPositionNumber = numbers
        groups.append(_create_item(FrameContentSequence=[content]))
        if positions:
            groups[-1].PlanePositionSequence = [positions[slice_index]]
    dataset.PerFrameFunctionalGroupsSequence = groups
