"""Arrays that are backed by temporary files."""

import math
import shutil
import tempfile
from pathlib import Path

import numpy as np

from jaxsure.errors import JaxsureError

_WRITE_CHUNK_BYTES = 2**24


def create_mapped_array(
    shape: tuple[int, ...], dtype: np.dtype, directory: Path | None = None
) -> np.ndarray:
    """Returns zeros in a temporary file, which is deleted when the array is garbage-collected.

    The file is in `directory`, or by default in the system's temporary directory.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    location = directory or tempfile.gettempdir()
    if byte_count > (free_bytes := shutil.disk_usage(location).free):
        hint = "; set TMPDIR to another directory" if directory is None else ""
        raise JaxsureError(
            f"{byte_count / 1e9:.3g} GB of temporary space are needed in {location}, which has "
            f"{free_bytes / 1e9:.3g}{hint}"
        )
    with tempfile.TemporaryFile(dir=location) as file:
        # The zeros are written, since a full disk under a sparse mapping raises SIGBUS.
        for start in range(0, byte_count, _WRITE_CHUNK_BYTES):
            file.write(bytes(min(_WRITE_CHUNK_BYTES, byte_count - start)))
        return np.memmap(file, dtype, "r+", shape=shape)
