"""The 2-D slices of a DICOM file: its frames, or the tiles of a Siemens mosaic."""

import dataclasses
import math
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from jaxtyping import Float, Real

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.formats.dicom import codecs

FRAME_TYPE_MACROS = ("MRImageFrameTypeSequence", "CTImageFrameTypeSequence")
# The standard macros of the functional groups. Private macros hold copies of the same attributes,
# which may disagree, and so are never searched.
_MACROS = (
    *("PixelMeasuresSequence", "PlanePositionSequence", "PlaneOrientationSequence"),
    *("PixelValueTransformationSequence", "FrameContentSequence", "MREchoSequence"),
    *FRAME_TYPE_MACROS,
)
# Slices that differ in one of these attributes belong to separate images.
_SERIES_KEYWORDS = (
    *("SeriesInstanceUID", "Rows", "Columns", "PhotometricInterpretation", "BitsAllocated"),
    *(
        "PixelRepresentation",
        "EchoNumbers",
        "EffectiveEchoTime",
        "ComplexImageComponent",
        "StackID",
    ),
)
_COMPLEX_COMPONENTS = {"M", "P", "R", "I", "MAGNITUDE", "PHASE", "REAL", "IMAGINARY"}
# Siemens's private NumberOfImagesInMosaic, which often survives the removal of the CSA header.
_MOSAIC_COUNT_TAG = 0x0019100A

codecs.register_plugin()


@dataclasses.dataclass(frozen=True, eq=False)
class Plane:
    """One slice. Lengths are in millimetres, in DICOM's patient coordinates (LPS).

    Attributes:
      path, frame_index, region: Where its pixels are stored.
      series_key: Equal for the slices of one image.
      stack_coordinate: Increases along the stack.
      time_key: Orders the slices at one stack coordinate.
      position: That of the first pixel.
      directions: The unit vectors along X, which is a row, and along Y.
      pixel_spacing: The steps along X and Y.
      slice_spacing: The nominal distance between slices.
      thickness: The nominal slice thickness.
      slope, intercept: Convert the stored values to physical ones.
    """

    path: Path
    frame_index: int
    region: tuple[slice, slice]
    series_key: Hashable
    stack_coordinate: float
    time_key: tuple[int, ...]
    position: Float[np.ndarray, " 3"] | None
    directions: Float[np.ndarray, "2 3"] | None
    pixel_spacing: Float[np.ndarray, " 2"] | None
    slice_spacing: float | None
    thickness: float | None
    slope: float
    intercept: float

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.region
        return rows.stop - rows.start, columns.stop - columns.start


def open_dataset(path: Path, with_pixels: bool) -> pydicom.Dataset:
    # pydicom warns about every non-conforming value, and most real files have some.
    warnings.filterwarnings("ignore", module="pydicom")
    return pydicom.dcmread(path, stop_before_pixels=not with_pixels)


def count_frames(dataset: pydicom.Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def is_palette_colour(dataset: pydicom.Dataset) -> bool:
    return dataset.PhotometricInterpretation == "PALETTE COLOR"


def get_stored_dtype(dataset: pydicom.Dataset) -> np.dtype:
    """Returns the dtype of `decode_frames(dataset)`."""
    if is_palette_colour(dataset):
        return np.dtype(np.uint8)
    is_float = "PixelRepresentation" not in dataset
    return pydicom.pixels.utils.pixel_dtype(dataset, as_float=is_float).newbyteorder("<")


def decode_frames(dataset: pydicom.Dataset) -> Real[np.ndarray, "frames rows columns samples"]:
    """Returns the stored values, with colour as RGB."""
    pixels = pydicom.pixels.pixel_array(dataset, allow_excess_frames=False)
    if is_palette_colour(dataset):
        pixels = pydicom.pixels.apply_color_lut(pixels, dataset)[..., :3]
        pixels = pixels >> 8 * (pixels.itemsize - 1)
    pixels = pixels.astype(get_stored_dtype(dataset), copy=False)
    return pixels.reshape(count_frames(dataset), dataset.Rows, dataset.Columns, -1)


def list_planes(path: Path, dataset: pydicom.Dataset) -> list[Plane]:
    """Returns the slices that the header `dataset` describes, in storage order."""
    frame_count = count_frames(dataset)
    Layout.from_shape((frame_count, dataset.Rows, dataset.Columns), "QYX")
    if frame_count > path.stat().st_size:
        raise JaxsureError(f"is truncated: it cannot hold NumberOfFrames={frame_count}")
    planes = [_read_plane(path, dataset, index) for index in range(frame_count)]
    return _split_mosaic(planes[0], dataset) if is_mosaic(dataset) else planes


def _read_plane(path: Path, dataset: pydicom.Dataset, frame_index: int) -> Plane:
    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1],
        *dataset.get("SharedFunctionalGroupsSequence", []),
    ]
    # In order of precedence: the frame's macros, the shared ones, and the top level.
    scopes = [item for group in groups for name in _MACROS for item in group.get(name) or []]
    scopes.append(dataset)

    def get_value(keyword: str) -> Any:
        candidates = (scope.get(keyword) for scope in scopes)
        return next((value for value in candidates if value not in (None, "")), None)

    def get_vector(keyword: str, shape: tuple[int, ...]) -> np.ndarray | None:
        vector = np.array(get_value(keyword) or [], float)
        return vector.reshape(shape) if vector.size == math.prod(shape) else None

    position = get_vector("ImagePositionPatient", (3,))
    directions = get_vector("ImageOrientationPatient", (2, 3))
    row_and_column_spacing = get_vector("PixelSpacing", (2,))
    normal = np.cross(*(np.eye(2, 3) if directions is None else directions))
    offsets = get_vector("GridFrameOffsetVector", (count_frames(dataset),))  # RT Dose.
    if position is not None and offsets is not None:
        position = position + normal * (offsets[frame_index] - offsets[0])
    # Values after the third, such as GE's ADD, can vary within one volume.
    image_type = np.atleast_1d(get_value("FrameType") or get_value("ImageType") or []).tolist()
    # The frames of a clip have no positions of their own, so each clip is a separate image.
    is_clip = count_frames(dataset) > 1 and not (groups and position is not None)
    series_key = (
        *(str(get_value(keyword)) for keyword in _SERIES_KEYWORDS),
        *(
            None if x is None else tuple(x.round(2).flat)
            for x in (directions, row_and_column_spacing)
        ),
        tuple(image_type[0:3:2]),
        frozenset(_COMPLEX_COMPONENTS.intersection(image_type)),
        path if is_clip else None,
    )
    stack_index = get_value("InStackPositionNumber") or 0
    time_keywords = ("TemporalPositionIndex", "InstanceNumber")
    return Plane(
        path,
        frame_index,
        (slice(0, dataset.Rows), slice(0, dataset.Columns)),
        series_key,
        stack_coordinate=float(stack_index if position is None else normal @ position),
        time_key=(*(int(get_value(keyword) or 0) for keyword in time_keywords), frame_index),
        position=position,
        directions=directions,
        pixel_spacing=None if row_and_column_spacing is None else row_and_column_spacing[::-1],
        slice_spacing=abs(float(get_value("SpacingBetweenSlices") or 0)) or None,
        thickness=float(get_value("SliceThickness") or 0) or None,
        slope=float(get_value("RescaleSlope") or get_value("DoseGridScaling") or 1),
        intercept=float(get_value("RescaleIntercept") or 0),
    )


def is_mosaic(dataset: pydicom.Dataset) -> bool:
    return "MOSAIC" in np.atleast_1d(dataset.get("ImageType") or []).tolist()


def _split_mosaic(frame: Plane, dataset: pydicom.Dataset) -> list[Plane]:
    """Returns the tiles of a square grid, row by row; or `frame`, if their number is not stored."""
    with warnings.catch_warnings(action="ignore"):  # The package warns that it is experimental.
        from nibabel.nicom import csareader

    csa_header = csareader.get_csa_header(dataset) or {"tags": {}}
    tile_count = csareader.get_n_mosaic(csa_header)
    if not tile_count and _MOSAIC_COUNT_TAG in dataset:
        value = dataset[_MOSAIC_COUNT_TAG].value
        tile_count = int.from_bytes(value, "little") if isinstance(value, bytes) else value
    if not tile_count:
        return [dataclasses.replace(frame, position=None, stack_coordinate=0)]
    grid_size = math.ceil(math.sqrt(tile_count))
    height, width = (size // grid_size for size in frame.shape)
    Layout.from_shape((tile_count, height, width), "ZYX")
    # Only the CSA header says whether the tiles ascend or descend along the normal.
    normal, step = csareader.get_slice_normal(csa_header), frame.slice_spacing or frame.thickness
    positions: list[np.ndarray | None] = [None] * tile_count
    if not any(
        x is None for x in (normal, step, frame.position, frame.directions, frame.pixel_spacing)
    ):
        # The stored position is that of a mosaic-sized image centred on the first slice.
        margins = (np.array(frame.shape[::-1]) - (width, height)) / 2 * frame.pixel_spacing
        first_position = frame.position + margins @ frame.directions
        positions = list(first_position + np.outer(np.arange(tile_count), normal) * step)
    tiles = []
    for index, position in enumerate(positions):
        top, left = index // grid_size * height, index % grid_size * width
        region = slice(top, top + height), slice(left, left + width)
        tiles.append(
            dataclasses.replace(frame, region=region, stack_coordinate=index, position=position)
        )
    return tiles
