"""Leica's LIF. Read-only."""

from pathlib import Path

import liffile

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io.geometry import Geometry, convert_to_canonical_unit
from jaxsure.io.image import Image, allocate_array

_MAGIC = b"\x70\0\0\0"


def read_file(path: Path) -> list[Image]:
    with path.open("rb") as raw_file:
        # liffile reads Leica's other formats under any name, and those refer to further files.
        if raw_file.read(len(_MAGIC)) != _MAGIC:
            raise JaxsureError("is not a LIF file")
    with liffile.LifFile(path) as file:
        return [
            image
            for series in file.images
            if {"X", "Y"} <= set(series.dims) and not series.is_flim
            for image in _read_series(series).split_positions()
        ]


def _read_series(series: liffile.LifImageABC) -> Image:
    axes = "".join(name if name in "TZCYXS" else "Q" for name in series.dims)
    layout = Layout.from_shape(series.shape, axes)
    pixels = series.asarray(out=allocate_array(series.shape, series.dtype))
    spacing = {
        axis: convert_to_canonical_unit(abs(x[1] - x[0]), "s" if axis == "T" else "m", axis)
        for axis, x in series.coords.items()
        if axis in "TZYX" and len(x) > 1
    }
    channel_names = tuple(map(str, series.coords.get("C", ())))
    return Image(pixels, layout, geometry=Geometry(spacing), channel_names=channel_names)
