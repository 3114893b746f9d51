"""OME-XML: reading its geometry and channels, and pointing it at the pages of a new TIFF."""

import dataclasses
import math
from xml.etree import ElementTree

import numpy as np

from jaxsure.errors import JaxsureError
from jaxsure.io.colour import RGB
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image

_STEP_ATTRIBUTES = {axis: f"PhysicalSize{axis}" for axis in "XYZ"} | {"T": "TimeIncrement"}
_PIXEL_TYPES = {"float32": "float", "float64": "double"}


def remove_external_images(xml: str) -> str:
    """Returns `xml` without the images in other files, such as other stage positions."""
    root = ElementTree.fromstring(xml)
    for image in root.findall("{*}Image"):
        file_ids = {element.text for element in image.iterfind("{*}Pixels/{*}TiffData/{*}UUID")}
        if file_ids - {root.get("UUID")} and "UUID" in root.attrib:
            if root.get("UUID") in file_ids:
                raise JaxsureError("is one part of an OME data set; save it as a single file")
            root.remove(image)
    ElementTree.register_namespace("", root.tag.removesuffix("OME").strip("{}"))
    return ElementTree.tostring(root, "unicode")


def list_pixels_elements(xml: str) -> list[ElementTree.Element]:
    """Returns the Pixels element of each image."""
    return ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels")


def annotate_image(image: Image, pixels: ElementTree.Element) -> Image:
    """Returns `image` with the geometry, channel names and colours of its Pixels element."""
    spacing = {
        axis: convert_to_canonical_unit(
            pixels.get(name), pixels.get(f"{name}Unit", "s" if axis == "T" else "µm"), axis
        )
        for axis, name in _STEP_ATTRIBUTES.items()
    }
    plane = pixels.find("{*}Plane[@TheZ='0']")
    position = {} if plane is None else plane.attrib
    origin = {
        axis: convert_to_canonical_unit(
            position.get(f"Position{axis}"), position.get(f"Position{axis}Unit"), axis
        )
        for axis in "XYZ"
    }
    channels = pixels.findall("{*}Channel")
    colours = tuple(_decode_colour(channel.get("Color", "-1")) for channel in channels)
    return dataclasses.replace(
        image,
        geometry=Geometry(spacing, origin, orientation=image.geometry.orientation),
        colour=dataclasses.replace(image.colour, channel_colours=colours),
        channel_names=tuple(channel.get("Name", "") for channel in channels),
    )


def _decode_colour(text: str) -> RGB:
    """OME packs red, green, blue and alpha into a signed 32-bit integer."""
    red, green, blue, _ = (int(text) % 2**32).to_bytes(4)
    return red, green, blue


def build_metadata(image: Image, axes: str) -> dict[str, object]:
    """Returns the `metadata` from which tifffile generates the OME-XML of `image`."""
    spacing, origin = image.geometry.spacing, image.geometry.origin
    metadata: dict[str, object] = {
        name: spacing[axis] for axis, name in _STEP_ATTRIBUTES.items() if axis in spacing
    }
    colours = [int.from_bytes((*rgb, 255), signed=True) for rgb in image.colour.channel_colours]
    channels = {"Name": list(image.channel_names), "Color": colours}
    if "S" not in axes:
        metadata["Channel"] = {name: entries for name, entries in channels.items() if entries}
    plane_axes = [i for i, letter in enumerate(axes) if letter not in "YXS"]
    planes = []
    for index in np.ndindex(*(image.pixels.shape[i] for i in plane_axes)) if origin else ():
        plane: dict[str, object] = {}
        index_by_axis = dict(zip((axes[i] for i in plane_axes), index, strict=True))
        for axis, position in origin.items():
            plane[f"Position{axis}"] = position + index_by_axis.get(axis, 0) * spacing.get(axis, 0)
            plane[f"Position{axis}Unit"] = "µm"
        planes.append(plane)
    return metadata | {"Plane": planes} if planes else metadata


def retarget_xml(xml: str, dtypes: list[np.dtype]) -> bytes:
    """Returns `xml` for a file whose images have `dtypes`, and are stored in consecutive pages."""
    root = ElementTree.fromstring(xml)
    namespace = root.tag.removesuffix("OME")
    ElementTree.register_namespace("", namespace.strip("{}"))
    root.attrib.pop("UUID", None)
    page_index = 0
    for pixels, dtype in zip(root.iter(f"{namespace}Pixels"), dtypes, strict=True):
        pixels.set("Type", _PIXEL_TYPES.get(dtype.name, dtype.name))
        for name in ("BigEndian", "SignificantBits"):
            pixels.attrib.pop(name, None)
        for element in pixels.findall(f"{namespace}TiffData"):
            pixels.remove(element)
        channels = pixels.findall(f"{namespace}Channel")
        sample_count = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
        plane_count = math.prod(int(pixels.attrib[f"Size{x}"]) for x in "CZT") // sample_count
        attributes = {"IFD": str(page_index), "PlaneCount": str(plane_count)}
        pixels.insert(len(channels), ElementTree.Element(f"{namespace}TiffData", attributes))
        page_index += plane_count
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
