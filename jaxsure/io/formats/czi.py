"""Zeiss's CZI. Each scene is one image, with its tiles stitched. Read-only."""

from pathlib import Path

import czifile

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.colour import Colour, parse_hex_colour
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image, allocate_array


def read_file(path: Path) -> list[Image]:
    with czifile.CziFile(path) as file:
        # czifile would continue with whichever segments remain.
        if max(file.header.directory_position, file.header.metadata_position) >= file.filesize:
            raise JaxsureError("is truncated")
        scenes = map(_read_scene, file.scenes.values())
        return [image for scene in scenes for image in scene.split_positions()]


def _read_scene(scene: czifile.CziImage) -> Image:
    layout = Layout.from_shape(scene.shape, scene.axes)
    pixels = scene.asarray(out=allocate_array(scene.shape, scene.dtype))
    spacing = {
        axis: convert_to_canonical_unit(step, scene.coord_units.get(axis), axis)
        for axis, step in scene.coord_scales.items()
    }
    colours = tuple(parse_hex_colour(channel.get("Color")) for channel in scene.channels.values())
    return Image(
        pixels,
        layout,
        alpha=scene.axes.endswith("S") and layout.channel_count == scene.shape[-1] == 4,
        geometry=Geometry(spacing),
        colour=Colour(channel_colours=colours),
        channel_names=tuple(scene.channels),
    )
