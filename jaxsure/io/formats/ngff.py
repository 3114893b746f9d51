"""The metadata of OME-Zarr images (OME-NGFF)."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxsure.io.colour import RGB_PRIMARIES, WHITE, Colour, parse_hex_colour
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image

_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
_UNITS = {"time": "second", "space": "micrometer"}
# Versions before 0.3 have these axes, and do not list them.
_DEFAULT_AXES = "tczyx"


def is_multiscale(attributes: Mapping[str, object]) -> bool:
    return bool(Multiscale(attributes).ome.get("multiscales"))


class Multiscale:
    """The first multi-resolution image that a group's attributes describe."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        # Version 0.5 moved the metadata under the key "ome".
        self.ome = attributes.get("ome") or attributes

    @property
    def level_paths(self) -> list[str]:
        return [level["path"] for level in self.ome["multiscales"][0]["datasets"]]

    @property
    def axis_names(self) -> list[str]:
        return [axis["name"] for axis in self._axes]

    @property
    def _axes(self) -> list[dict[str, str]]:
        multiscale = self.ome["multiscales"][0]
        axes = multiscale.get("axes") or multiscale.get("coordinateSystems", [{}])[0].get("axes")
        return [x if isinstance(x, dict) else {"name": x} for x in axes or _DEFAULT_AXES]

    def annotate_image(self, image: Image) -> Image:
        """Returns the finest level's `image` with its geometry, channel names and colours."""
        multiscale = self.ome["multiscales"][0]
        scale, translation = np.ones(image.pixels.ndim), np.zeros(image.pixels.ndim)
        header_only = []
        # The transformations of the level apply first, and then those of the whole image.
        for owner in (multiscale["datasets"][0], multiscale):
            for kind, vector in _flatten_transformations(owner.get("coordinateTransformations")):
                if kind == "scale" and len(vector) == len(scale):
                    scale, translation = scale * vector, translation * vector
                elif kind == "translation" and len(vector) == len(scale):
                    translation = translation + vector
                elif kind != "identity":
                    header_only.append(f"the coordinate transformation of type {kind}")
        units = [axis.get("unit") for axis in self._axes]
        spacing, origin = (
            {
                letter: convert_to_canonical_unit(value, unit, letter)
                for letter, value, unit in zip(image.layout.axes, vector, units, strict=False)
            }
            for vector in (scale, translation)
        )
        channels = self.ome.get("omero", {}).get("channels", [])
        return dataclasses.replace(
            image,
            geometry=Geometry(spacing, origin),
            colour=Colour(
                channel_colours=tuple(parse_hex_colour(x.get("color")) for x in channels)
            ),
            channel_names=tuple(channel.get("label", "") for channel in channels),
            header_only=tuple(header_only),
        )


def _flatten_transformations(
    transformations: list[Any] | None,
) -> Iterator[tuple[str, list[float]]]:
    """Yields each transformation's type and vector, in order of application."""
    for transformation in transformations or []:
        kind = transformation.get("type")
        if kind == "sequence":
            yield from _flatten_transformations(transformation.get("transformations"))
        else:
            yield kind, transformation.get(kind, [])


def build_attributes(image: Image, letters: str, level_count: int) -> dict[str, Any]:
    """Returns version 0.5's group attributes, for levels that each halve Y and X.

    An axis with an unknown step gets a scale of 1 and no unit, as the specification requires.
    """
    spacing, origin = image.geometry.spacing, image.geometry.origin
    axes = [{"name": letter.lower(), "type": _AXIS_TYPES[letter]} for letter in letters]
    for letter, axis in zip(letters, axes, strict=True):
        if letter in spacing:
            axis["unit"] = _UNITS[axis["type"]]
    steps = np.array([spacing.get(letter, 1.0) for letter in letters])
    first_position = [origin.get(letter, 0.0) if letter in spacing else 0.0 for letter in letters]
    levels = []
    for level in range(level_count):
        scale = steps * [2**level if letter in "YX" else 1 for letter in letters]
        # A coarse pixel is centred on the block that it averages.
        translation = first_position + (scale - steps) / 2
        transformations = [
            {"type": "scale", "scale": scale.tolist()},
            {"type": "translation", "translation": translation.tolist()},
        ]
        levels.append({"path": str(level), "coordinateTransformations": transformations})
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}
    channels = _build_channels(image)
    return {"ome": ome | {"omero": {"channels": channels}} if channels else ome}


def _build_channels(image: Image) -> list[dict[str, object]]:
    colours = image.colour.channel_colours
    if "S" in image.layout.axes and image.layout.channel_count == 3:
        colours = RGB_PRIMARIES
    if not (colours or image.channel_names):
        return []
    dtype = image.pixels.dtype
    maximum = 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)
    window = {"min": 0.0, "max": maximum, "start": 0.0, "end": maximum}
    channels: list[dict[str, object]] = [
        {"color": bytes(colour).hex().upper(), "window": window}
        for colour in colours or [WHITE] * len(image.channel_names)
    ]
    for channel, name in zip(channels, image.channel_names, strict=False):
        channel["label"] = name
    return channels
