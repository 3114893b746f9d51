"""The pixel types and the file suffixes that a job can write."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxsure.errors import JaxsureError, require_choice

REAL_DTYPES = ("uint8", "uint16", "int16", "int32", "float32", "float64")
RECONSTRUCTION_DTYPES = (*REAL_DTYPES, "complex64")


def check_suffix(option: str, path: Path, suffixes: tuple[str, ...]) -> None:
    """Raises if `path` is named as a file of another format than `suffixes` stand for.

    A name without a suffix is accepted, as is one that ends in a number, such as "rate0.5".
    """
    suffix = path.suffix.lower()
    if suffix not in suffixes and re.fullmatch(r"\.[a-z][a-z0-9]*", suffix):
        raise JaxsureError(f"{option}={path} must end in {' or '.join(suffixes)}, not {suffix}")


def resolve_dtype(
    dtype: DTypeLike | None, choices: tuple[str, ...] = REAL_DTYPES
) -> np.dtype | None:
    """Returns `dtype` as a NumPy type, or None for the default. Raises unless it is a choice."""
    if dtype is None:
        return None
    try:
        name = np.dtype(dtype).name
    except TypeError as error:
        raise JaxsureError(f"dtype={dtype!r} is not a NumPy type") from error
    require_choice("dtype", name, choices)
    return np.dtype(name)
