"""Nikon's ND2. Read-only."""

from pathlib import Path

import nd2
import numpy as np

from jaxsure.data.layout import Layout
from jaxsure.io.colour import Colour
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image, allocate_array, release_pages


def read_file(path: Path) -> list[Image]:
    with nd2.ND2File(path) as file:
        layout = Layout.from_shape(file.shape, "".join(file.sizes))
        pixels = allocate_array(file.shape, file.dtype)
        loop_shape = [size for axis, size in file.sizes.items() if axis not in "CYXS"]
        for frame_index, index in enumerate(np.ndindex(*loop_shape)):
            frame = file.read_frame(frame_index).reshape(file.shape[len(loop_shape) :])
            # The library returns colour samples in their stored order, which is blue first.
            release_pages(pixels)[index] = frame[..., ::-1] if "S" in file.sizes else frame
        channels = [channel.channel for channel in file.metadata.channels or []]
        image = Image(
            pixels,
            layout,
            geometry=Geometry(_read_spacing(file)),
            colour=Colour(channel_colours=tuple(channel.color[:3] for channel in channels)),
            channel_names=tuple(channel.name for channel in channels),
        )
    return image.split_positions()


def _read_spacing(file: nd2.ND2File) -> dict[str, float]:
    """The library reports 1 µm for an axis that is not calibrated, so those are left out."""
    spacing = {}
    for channel in (file.metadata.channels or [])[:1]:
        calibration = zip(
            channel.volume.axesCalibration, channel.volume.axesCalibrated, strict=True
        )
        for axis, (step, is_calibrated) in zip("XYZ", calibration, strict=True):
            if is_calibrated:
                spacing[axis] = step
    for loop in file.experiment:
        if loop.type == "TimeLoop":
            spacing["T"] = loop.parameters.periodMs / 1000
    return spacing
