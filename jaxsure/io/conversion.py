"""Preparing an image for a format other than its source's, and reporting what that format drops."""

import dataclasses
import enum
from collections.abc import Set

import numpy as np

from jaxsure.io.colour import RGB_PRIMARIES, WHITE, Colour, ColourModel
from jaxsure.io.geometry import SLICE_TOLERANCE_MM
from jaxsure.io.image import Image, allocate_array, saturate_cast

# By EXIF orientation, the axes to flip. Orientations above 4 then swap Y and X.
_FLIPPED_AXES = {2: "X", 3: "YX", 4: "Y", 5: "", 6: "Y", 7: "YX", 8: "X"}


class Metadata(enum.Enum):
    """The kinds of metadata that a writer may store. Each value describes one to the user."""

    AXES = "the meaning of the axes"
    PIXEL_SIZE = "the pixel size"
    SLICE_SPACING = "the slice spacing"
    TIME_STEP = "the time step"
    ORIGIN = "the origin"
    PATIENT_AFFINE = "the orientation and position in the patient"
    SLICE_POSITIONS = "the uneven slice spacing"
    ALPHA = "the marking of the last channel as alpha"
    ICC_PROFILE = "the colour profile"
    CHANNEL_COLOURS = "the channel colours"
    CHANNEL_NAMES = "the channel names"
    FILL = "the declaration of the fill value"
    EXIF = "the EXIF data"


def prepare_for_conversion(image: Image) -> Image:
    """Returns `image` upright, in the direct colour model, and without its source's header."""
    image = _apply_orientation(_convert_to_direct_colour(image))
    # A file may state a step for an axis that its image lacks.
    sizes = dict(zip(image.layout.axes, image.layout.shape, strict=True))
    spacing = {
        axis: step
        for axis, step in image.geometry.spacing.items()
        if axis in "YX" or sizes.get(axis, 1) > 1
    }
    origin = {axis: position for axis, position in image.geometry.origin.items() if axis in sizes}
    geometry = dataclasses.replace(image.geometry, spacing=spacing, origin=origin)
    fill = (
        image.fill if image.fill is None or can_represent(image.pixels.dtype, image.fill) else None
    )
    return dataclasses.replace(image, header=None, geometry=geometry, fill=fill)


def can_represent(dtype: np.dtype, value: float) -> bool:
    """Returns whether `value` is finite, and is neither saturated nor rounded to an integer."""
    if dtype.kind == "f":
        return bool(abs(value) <= float(np.finfo(dtype).max))
    return bool(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value))


def _convert_to_direct_colour(image: Image) -> Image:
    colour = image.colour
    if colour.model is ColourModel.DIRECT and not colour.is_premultiplied:
        return image
    axes, shape = image.layout.axes, list(image.layout.shape)
    if colour.model is ColourModel.CMYK:
        shape[max(axes.find("S"), axes.find("C"))] = 3 + image.alpha
    result = image.with_pixels(allocate_array(tuple(shape), image.pixels.dtype), axes)
    for index in range(image.layout.frame_count):
        frame = image.layout.view_frame(image.pixels, index).reshape(*image.layout.plane_shape, -1)
        direct = saturate_cast(colour.convert_to_direct(frame, image.alpha), frame.dtype)
        if image.fill is not None and direct.shape == frame.shape:
            # Filled pixels stay marked, and no measurement becomes the fill value.
            nearest = image.fill + (-1 if image.fill > 0 else 1)
            direct = np.where(
                frame == image.fill, frame, np.where(direct == image.fill, nearest, direct)
            )
        target = result.layout.view_frame(result.pixels, index)
        target[...] = direct.reshape(target.shape)
        image.release_pages()
        result.release_pages()
    icc_profile = None if colour.model is ColourModel.CMYK else colour.icc_profile
    direct_colour = Colour(icc_profile=icc_profile, channel_colours=colour.channel_colours)
    return dataclasses.replace(result, colour=direct_colour)


def _apply_orientation(image: Image) -> Image:
    geometry, axes = image.geometry, image.layout.axes
    if geometry.orientation not in _FLIPPED_AXES:
        return image
    pixels = np.flip(
        image.pixels, [axes.index(axis) for axis in _FLIPPED_AXES[geometry.orientation]]
    )
    if geometry.orientation > 4:
        pixels = pixels.swapaxes(axes.index("Y"), axes.index("X"))
        geometry = geometry.relabel_axes({"X": "Y", "Y": "X"})
    geometry = dataclasses.replace(geometry, orientation=1)
    return dataclasses.replace(image.with_pixels(pixels, axes), geometry=geometry)


def list_picture_metadata(image: Image) -> set[Metadata]:
    """Returns what a format of grey or RGB pictures expresses through its channels alone."""
    stored = {Metadata.ALPHA}
    if image.layout.channel_count - image.alpha in (1, 3):
        stored.add(Metadata.AXES)
    if image.colour.channel_colours == RGB_PRIMARIES:
        stored.add(Metadata.CHANNEL_COLOURS)
    return stored


def describe_losses(image: Image, stored: Set[Metadata]) -> list[str]:
    """Returns a phrase for each piece of the metadata of `image` that is not in `stored`."""
    geometry, layout = image.geometry, image.layout
    is_present = {
        Metadata.AXES: layout.axes.lstrip("Q") != "YX",
        Metadata.PIXEL_SIZE: "X" in geometry.spacing or "Y" in geometry.spacing,
        Metadata.SLICE_SPACING: "Z" in geometry.spacing,
        Metadata.TIME_STEP: "T" in geometry.spacing,
        Metadata.ORIGIN: bool(geometry.origin),
        Metadata.PATIENT_AFFINE: geometry.patient_affine is not None,
        Metadata.SLICE_POSITIONS: geometry.slice_positions is not None,
        Metadata.ALPHA: image.alpha,
        Metadata.ICC_PROFILE: image.colour.icc_profile is not None,
        Metadata.CHANNEL_COLOURS: bool(set(image.colour.channel_colours) - {WHITE}),
        Metadata.CHANNEL_NAMES: bool(image.channel_names),
        Metadata.FILL: image.fill is not None,
        Metadata.EXIF: image.exif is not None,
    }
    losses = [
        kind.value + _describe_value(image, kind, stored)
        for kind in Metadata
        if is_present[kind] and kind not in stored
    ]
    return [*losses, *image.header_only]


def _describe_value(image: Image, kind: Metadata, stored: Set[Metadata]) -> str:
    """Returns the dropped value in parentheses, where the user needs it to read the output."""
    if kind is Metadata.AXES:
        return f" ({image.layout.axes})"
    if kind is Metadata.FILL:
        return f" ({image.fill:g})"
    if kind is not Metadata.SLICE_POSITIONS:
        return ""
    steps = np.linalg.norm(np.diff(image.geometry.slice_positions, axis=0), axis=1)
    text = f"steps of {steps.min():.3g} to {steps.max():.3g} mm"
    if Metadata.PATIENT_AFFINE in stored:
        errors = image.geometry.measure_slice_errors()
        misplaced = np.flatnonzero(errors > SLICE_TOLERANCE_MM)
        text += (
            f"; {len(misplaced)} of {len(errors)} slices, from index {misplaced[0]}, "
            f"are misplaced by up to {errors.max():.3g} mm"
        )
    return f" ({text})"
