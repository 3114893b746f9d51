"""Zarr and OME-Zarr. Pyramids are rebuilt, and the rest of the store is copied to the result."""

import base64
import dataclasses
import math
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr
from zarr.codecs import TransposeCodec

from jaxsure.data.layout import Layout
from jaxsure.errors import JaxsureError
from jaxsure.io import containers
from jaxsure.io.conversion import Metadata, can_represent
from jaxsure.io.formats import ngff
from jaxsure.io.image import Image
from jaxsure.io.pyramid import write_level

# The chunk size of a new array, and the largest size of a new pyramid's coarsest level.
_CHUNK_SIZE = 512
# xarray's dimension names in Zarr 2.
_DIMENSIONS_ATTRIBUTE = "_ARRAY_DIMENSIONS"

type Node = zarr.Array | zarr.Group


class Header(NamedTuple):
    """The source store, and the names of the image's array and of its coarser levels."""

    path: Path
    level_names: list[str]


def _list_nodes(path: Path) -> dict[str, Node]:
    for entry in path.rglob("*"):
        if entry.is_symlink():
            raise JaxsureError(f"holds the link {entry.relative_to(path)}, which is not followed")
    store = zarr.storage.LocalStore(path, read_only=True)
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        return {"": root}
    # A group's consolidated metadata may be out of date.
    root = zarr.open_group(store, mode="r", use_consolidated=False)
    return {"": root, **dict(root.members(max_depth=None))}


def read_file(path: Path, dataset: str | None = None) -> list[Image]:
    nodes = _list_nodes(path)
    arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    # Label images hold object numbers, and have no noise.
    pyramid_names = [
        name
        for name, node in nodes.items()
        if ngff.is_multiscale(node.attrs) and "labels" not in name.split("/")[:-1]
    ]
    if not pyramid_names:
        names = [name for name, array in arrays.items() if containers.is_image_array(array)]
        return [_read_plain_array(path, arrays, containers.select_dataset(names, dataset))]
    if dataset is not None:
        pyramid_names = [containers.select_dataset(pyramid_names, dataset)]
    return [_read_pyramid(path, arrays, name, nodes[name]) for name in pyramid_names]


def _get_dimension_names(array: zarr.Array) -> list[str]:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(
        _DIMENSIONS_ATTRIBUTE
    )
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def _read_attributes(array: zarr.Array) -> dict[str, object]:
    """Returns the attributes, with xarray's two encodings of `_FillValue` decoded."""
    attributes: dict[str, object] = dict(array.attrs)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and array.dtype.kind == "f":
        attributes["_FillValue"] = float(fill) if fill == "NaN" else _decode_float(fill)
    elif _stores_fill_in_metadata(array) and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)
    return attributes


def _stores_fill_in_metadata(array: zarr.Array) -> bool:
    """Only in xarray's Zarr 2 does `fill_value` mark missing data; elsewhere it defaults to 0."""
    return array.metadata.zarr_format == 2 and _DIMENSIONS_ATTRIBUTE in array.attrs


def _decode_float(text: str) -> float:
    return struct.unpack("<d", base64.standard_b64decode(text))[0]


def _encode_fill(fill: float, dtype: np.dtype) -> str | int:
    """Returns `_FillValue` as xarray writes it in Zarr 3."""
    if dtype.kind != "f":
        return int(fill)
    return base64.standard_b64encode(struct.pack("<d", fill)).decode()


def _read_plain_array(path: Path, arrays: Mapping[str, zarr.Array], name: str) -> Image:
    array, group_name = arrays[name], name.rpartition("/")[0]
    dimension_names, attributes = _get_dimension_names(array), _read_attributes(array)
    layout = Layout.from_axis_names(array.shape, dimension_names)
    coordinates = {}
    for letter, dimension_name, size in zip(
        layout.axes, dimension_names, array.shape, strict=False
    ):
        positions = arrays.get(f"{group_name}/{dimension_name}".strip("/"))
        if positions is not None and positions.shape == (size,):
            coordinates[letter] = np.asarray(positions), positions.attrs.get("units")
    geometry, header_only = containers.read_geometry(attributes, coordinates)
    image = containers.read_array(array, layout, attributes)
    header = Header(path, [name])
    return dataclasses.replace(image, header=header, geometry=geometry, header_only=header_only)


def _read_pyramid(path: Path, arrays: Mapping[str, zarr.Array], name: str, group: Node) -> Image:
    multiscale = ngff.Multiscale(group.attrs)
    level_names = [f"{name}/{level_path}".strip("/") for level_path in multiscale.level_paths]
    if missing_names := [level_name for level_name in level_names if level_name not in arrays]:
        raise JaxsureError(f"names the level {missing_names[0]}, which it does not hold")
    array = arrays[level_names[0]]
    layout = Layout.from_axis_names(array.shape, multiscale.axis_names)
    # Some OME-Zarr 0.4 writers add xarray's dimension names, without meaning 0 as a fill value.
    attributes = dict(array.attrs) if array.metadata.zarr_format == 2 else _read_attributes(array)
    image = multiscale.annotate_image(containers.read_array(array, layout, attributes))
    return dataclasses.replace(image, header=Header(path, level_names))


def rewrite_file(path: Path, images: list[Image]) -> None:
    headers = [image.header for image in images if isinstance(image.header, Header)]
    shutil.copytree(headers[0].path, path, copy_function=shutil.copyfile)
    for image, header in zip(images, headers, strict=True):
        _write_levels([_open_level(path / name, image) for name in header.level_names], image)
    root_metadata = zarr.open(path, mode="r").metadata
    if (path / ".zmetadata").exists() or getattr(root_metadata, "consolidated_metadata", None):
        zarr.consolidate_metadata(path)


def _open_level(path: Path, image: Image) -> zarr.Array:
    """Returns the array at `path`, or an unpacked replacement if `image` has another dtype."""
    source, dtype = zarr.open_array(path), image.pixels.dtype
    is_packed = containers.is_packed(source.attrs)
    if image.scaling or (source.dtype.name == dtype.name and not is_packed):
        return source
    stale_names = containers.list_stale_attributes(source.attrs)
    attributes = {name: value for name, value in source.attrs.items() if name not in stale_names}
    fill = source.fill_value
    if is_packed or (fill is not None and not can_represent(dtype, fill)):
        fill = np.nan if dtype.kind == "f" else None
    if source.metadata.zarr_format == 2:
        # A Zarr 2 filter is configured for one dtype, so filters are not copied.
        return zarr.create_array(
            path,
            shape=source.shape,
            dtype=dtype,
            chunks=source.chunks,
            compressors=source.compressors or None,
            fill_value=fill,
            order=source.order,
            zarr_format=2,
            attributes=attributes,
            chunk_key_encoding={"name": "v2", "separator": source.metadata.dimension_separator},
            overwrite=True,
        )
    if attributes.pop("_FillValue", None) is not None and image.fill is not None:
        attributes["_FillValue"] = _encode_fill(image.fill, dtype)
    return zarr.create_array(
        path,
        shape=source.shape,
        dtype=dtype,
        chunks=source.chunks,
        shards=source.shards,
        filters=[x for x in source.filters if isinstance(x, TransposeCodec)],
        compressors=source.compressors or None,
        fill_value=fill,
        attributes=attributes,
        chunk_key_encoding=source.metadata.chunk_key_encoding,
        dimension_names=source.metadata.dimension_names,
        overwrite=True,
    )


def _write_levels(levels: list[zarr.Array], image: Image) -> None:
    containers.write_array(levels[0], image.pixels, image.scaling)
    for level in levels[1:]:
        write_level(level, image, image.scaling)


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    """Writes OME-Zarr 0.5 if the axes allow it, and otherwise a plain array."""
    (image,) = images
    image = dataclasses.replace(image.reorder_axes("TCSZYX"), scaling=None)
    letters, shape, dtype = image.layout.axes, image.layout.shape, image.pixels.dtype
    is_multiscale = set(letters) <= set("TCSZYX") and not {"C", "S"} <= set(letters)
    letters = letters.replace("S", "C") if is_multiscale else letters
    fill_attributes = {} if image.fill is None else {"_FillValue": _encode_fill(image.fill, dtype)}

    def create_level(level_path: Path, level_shape: tuple[int, ...]) -> zarr.Array:
        return zarr.create_array(
            level_path,
            shape=level_shape,
            dtype=dtype,
            chunks=(1,) * (len(shape) - 2) + tuple(min(size, _CHUNK_SIZE) for size in shape[-2:]),
            dimension_names=list(letters.lower()),
            attributes=dict(fill_attributes),
        )

    stored = {Metadata.AXES, Metadata.FILL, Metadata.PIXEL_SIZE, Metadata.SLICE_SPACING}
    if not is_multiscale:
        array = create_level(path, shape)
        if image.geometry.spacing.keys() - {"T"}:
            array.attrs[containers.SPACING_ATTRIBUTE] = containers.list_element_size(image.geometry)
        _write_levels([array], image)
        return stored
    level_count = max(math.ceil(math.log2(max(shape[-2:]) / _CHUNK_SIZE)), 0) + 1
    zarr.create_group(path, attributes=ngff.build_attributes(image, letters, level_count))
    levels = [
        create_level(path / str(level), (*shape[:-2], *(max(n >> level, 1) for n in shape[-2:])))
        for level in range(level_count)
    ]
    _write_levels(levels, image)
    return stored | {
        *(Metadata.TIME_STEP, Metadata.ORIGIN, Metadata.CHANNEL_NAMES, Metadata.CHANNEL_COLOURS)
    }
