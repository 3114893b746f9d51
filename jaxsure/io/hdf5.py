"""Access to HDF5 datasets that follows no link, so that reading stays inside one file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from jaxsure.errors import JaxsureError
from jaxsure.io.files import wrap_read_errors

if TYPE_CHECKING:
    import h5py

SUFFIXES = (".h5", ".hdf5", ".hdf")


class DatasetGetter(Protocol):
    def __call__(self, name: str, optional: bool = False) -> h5py.Dataset:
        """Returns the dataset or group `name`, or None if it is absent and `optional`."""


@contextlib.contextmanager
def open_datasets(
    path: Path, format_name: str, wrap_errors: bool = True
) -> Iterator[DatasetGetter]:
    """Yields a function that looks up datasets by name.

    Args:
      path: An HDF5 file.
      format_name: The expected kind of file, for error messages.
      wrap_errors: False if the caller is already inside `wrap_read_errors`.
    """
    import h5py
    import hdf5plugin  # noqa: F401  (It registers Blosc, bitshuffle and other filters.)

    def get_dataset(name: str, optional: bool = False) -> h5py.Dataset:
        node = file
        for component in name.split("/"):
            link = node.get(component, getlink=True)
            if link is None and optional:
                return None
            if link is None:
                raise JaxsureError(f"has no {name}, which {format_name} requires")
            if not isinstance(link, h5py.HardLink):
                raise JaxsureError(f"its {name} is a link, which is not followed")
            node = node[component]
        if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
            raise JaxsureError(f"its {name} is stored in other files, which are not read")
        return node

    errors = wrap_read_errors(path, format_name) if wrap_errors else contextlib.nullcontext()
    with errors, h5py.File(path, "r") as file:
        yield get_dataset
