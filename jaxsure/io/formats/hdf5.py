"""HDF5. One dataset is read, and the rest of the file is copied to the result."""

import contextlib
import dataclasses
import io
import posixpath
import shutil
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import hdf5plugin
import numpy as np

from jaxsure.data.layout import Layout
from jaxsure.io import containers
from jaxsure.io.conversion import Metadata, can_represent
from jaxsure.io.hdf5 import DatasetGetter, open_datasets
from jaxsure.io.image import Image


class Header(NamedTuple):
    """The source file, and every hard link to the dataset."""

    path: Path
    names: list[str]


def read_file(path: Path, dataset: str | None = None) -> list[Image]:
    with h5py.File(path) as file, open_datasets(path, "HDF5", wrap_errors=False) as get_dataset:
        names = _select_links(file, get_dataset, dataset)
        array = get_dataset(names[0])
        labels = [axis.label or _get_scale_name(axis) for axis in array.dims]
        layout = Layout.from_axis_names(array.shape, labels)
        coordinates = {
            letter: (get_dataset(axis[0].name.strip("/"))[()], _get_unit(axis[0]))
            for letter, axis, size in zip(layout.axes, array.dims, array.shape, strict=True)
            if _get_scale_name(axis) and axis[0].shape == (size,) and axis[0].id.get_storage_size()
        }
        geometry, header_only = containers.read_geometry(array.attrs, coordinates)
        image = containers.read_array(array, layout, array.attrs)
    header = Header(path, names)
    return [dataclasses.replace(image, header=header, geometry=geometry, header_only=header_only)]


def _get_scale_name(axis: h5py._hl.dims.DimensionProxy) -> str:
    """NetCDF names an axis by its dimension scale."""
    return posixpath.basename(axis[0].name or "") if len(axis) else ""


def _get_unit(scale: h5py.Dataset) -> object:
    unit = scale.attrs.get("units")
    return unit.decode(errors="replace") if isinstance(unit, bytes) else unit


def _select_links(file: h5py.File, get_dataset: DatasetGetter, dataset: str | None) -> list[str]:
    """Returns every hard link to the selected image. NeXus gives one dataset several names."""
    names_by_id: dict[h5py.h5d.DatasetID, list[str]] = {}
    soft_targets = {}

    def record_link(name: str, link: object) -> None:
        if isinstance(link, h5py.SoftLink):
            target = posixpath.join("/", posixpath.dirname(name), link.path)
            soft_targets[name] = posixpath.normpath(target).strip("/")
        elif isinstance(link, h5py.HardLink) and containers.is_image_array(file[name]):
            names_by_id.setdefault(file[name].id, []).append(name)

    file.visititems_links(record_link)  # It does not follow soft or external links.
    if dataset is not None:
        name = dataset.strip("/")
        node = get_dataset(soft_targets.get(name, name), optional=True)
        if node is not None and node.id in names_by_id:
            return names_by_id[node.id]
    links_by_first_name = {names[0]: names for names in names_by_id.values()}
    return links_by_first_name[containers.select_dataset(list(links_by_first_name), dataset)]


class _DeferredErrorFile(io.FileIO):
    """Records the first write error and discards later writes.

    After a failed write the HDF5 library cannot close its file, and crashes the process at exit.
    """

    error: OSError | None = None

    def write(self, buffer: Buffer) -> int:
        remaining = memoryview(buffer).cast("B")
        size = len(remaining)
        while remaining and self.error is None:
            try:
                remaining = remaining[super().write(remaining) :]
            except OSError as error:
                self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return self.tell()


@contextlib.contextmanager
def _open_for_writing(path: Path, is_new: bool) -> Iterator[h5py.File]:
    with _DeferredErrorFile(path, "w+" if is_new else "r+") as stream:
        try:
            with h5py.File(stream, "w" if is_new else "r+") as file:
                yield file
        finally:
            if stream.error:
                raise stream.error


def rewrite_file(path: Path, images: list[Image]) -> None:
    (image,) = images
    assert isinstance(image.header, Header)
    shutil.copyfile(image.header.path, path)
    with _open_for_writing(path, is_new=False) as file:
        array = file[image.header.names[0]]
        if not image.scaling and (
            array.dtype.name != image.pixels.dtype.name or containers.is_packed(array.attrs)
        ):
            array = _replace_dataset(file, image.header.names, image.pixels.dtype)
        containers.write_array(array, image.pixels, image.scaling)


def _replace_dataset(file: h5py.File, names: list[str], dtype: np.dtype) -> h5py.Dataset:
    """Returns an empty, unpacked dataset of `dtype` that takes over the hard links `names`."""
    source = file[names[0]]
    options = {"compression": source.compression, "compression_opts": source.compression_opts}
    properties = source.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        filter_id, _, filter_options, _ = properties.get_filter(index)
        if filter_id in hdf5plugin.FILTERS.values():
            options = dict(hdf5plugin.from_filter_options(filter_id, filter_options))
    for name in names:
        del file[name]
    array = file.create_dataset(
        names[0],
        source.shape,
        dtype,
        chunks=source.chunks,
        maxshape=source.maxshape if source.chunks else None,
        shuffle=source.shuffle,
        fletcher32=source.fletcher32,
        **options,
    )
    for name in names[1:]:
        file[name] = array
    stale_names = {"DIMENSION_LIST", *containers.list_stale_attributes(source.attrs)}
    for name in source.attrs.keys() - stale_names:
        value, attribute_dtype = source.attrs[name], source.attrs.get_id(name).dtype
        if name in containers.FILL_ATTRIBUTES and attribute_dtype == source.dtype:
            if not all(can_represent(dtype, fill) for fill in np.ravel(value).tolist()):
                continue
            attribute_dtype = dtype
        array.attrs.create(name, value, dtype=attribute_dtype)
    for source_axis, axis in zip(source.dims, array.dims, strict=True):
        for scale in source_axis.values():
            source_axis.detach_scale(scale)
            axis.attach_scale(scale)
    return array


def create_file(path: Path, images: list[Image]) -> set[Metadata]:
    (image,) = images
    geometry = image.geometry
    with _open_for_writing(path, is_new=True) as file:
        array = file.create_dataset("data", image.pixels.shape, image.pixels.dtype)
        for axis, letter, size in zip(array.dims, image.layout.axes, array.shape, strict=True):
            axis.label = letter.lower()
            if letter in geometry.spacing:
                positions = geometry.origin.get(letter, 0) + geometry.spacing[letter] * np.arange(
                    size
                )
                scale = file.create_dataset(letter.lower(), data=positions)
                scale.attrs["units"] = "s" if letter == "T" else "um"
                scale.make_scale(letter.lower())
                axis.attach_scale(scale)
        if geometry.spacing.keys() - {"T"}:
            array.attrs[containers.SPACING_ATTRIBUTE] = containers.list_element_size(geometry)
        if image.fill is not None:
            array.attrs["_FillValue"] = image.pixels.dtype.type(image.fill)
        containers.write_array(array, image.pixels)
    return {
        *(Metadata.PIXEL_SIZE, Metadata.SLICE_SPACING, Metadata.TIME_STEP, Metadata.ORIGIN),
        *(Metadata.AXES, Metadata.FILL),
    }
