"""The container for models and checkpoints: safetensors, with a JSON header in its metadata."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import PyTree

from jaxsure.errors import JaxsureError
from jaxsure.io.files import check_version, wrap_read_errors, write_atomically

type Tensors = dict[str, np.ndarray]
_METADATA_KEYS = {"model": "jaxsure", "checkpoint": "jaxsure checkpoint"}


def flatten_by_path(tree: PyTree) -> Tensors:
    """Returns the leaves of `tree`, keyed by their slash-separated paths."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def unflatten_like(
    template: PyTree, tensors: Tensors, leading_shape: tuple[int, ...] = ()
) -> PyTree:
    """Returns `tensors` in the structure of `template`.

    Raises JaxsureError unless each has the shape `leading_shape` + that of its template leaf.
    """
    expected = {name: leading_shape + x.shape for name, x in flatten_by_path(template).items()}
    actual = {name: tensor.shape for name, tensor in tensors.items()}
    if mismatches := expected.items() ^ actual.items():
        name, _ = min(mismatches)
        raise JaxsureError(
            f"its weights do not fit the network: {name} has shape {actual.get(name)}, "
            f"expected {expected.get(name)}"
        )
    return jax.tree.unflatten(jax.tree.structure(template), [tensors[name] for name in expected])


def save_tensor_file(path: Path, kind: str, header: Mapping[str, object], tensors: Tensors) -> None:
    """Writes a file of `kind` "model" or "checkpoint" atomically."""
    # safetensors writes an array's buffer and ignores its strides.
    tensors = {name: np.array(tensor, order="C") for name, tensor in tensors.items()}
    with write_atomically(path) as scratch_path:
        metadata = {_METADATA_KEYS[kind]: json.dumps(header)}
        scratch_path.write_bytes(safetensors.numpy.save(tensors, metadata))


@contextlib.contextmanager
def open_tensor_file(
    path: Path, kind: str, max_version: int
) -> Iterator[tuple[dict[str, Any], Tensors]]:
    """Yields a file's header and tensors. Errors raised in the block are prefixed with `path`."""
    with wrap_read_errors(path, f"a {kind}"):
        try:
            file = safetensors.safe_open(path, "numpy")
        except safetensors.SafetensorError as error:
            with path.open("rb") as raw_file:
                # A safetensors file starts with an 8-byte length, followed by JSON.
                has_valid_start = raw_file.read(9)[8:] in (b"{", b"")
            cause = "truncated or damaged" if has_valid_start else f"not a jaxsure {kind}"
            raise JaxsureError(f"cannot be read as a {kind}: it is {cause}") from error
        with file:
            header_text = (file.metadata() or {}).get(_METADATA_KEYS[kind])
            if header_text is None:
                raise JaxsureError(f"is a safetensors file, but not a jaxsure {kind}")
            header = json.loads(header_text)
            check_version(kind, header["format_version"], max_version)
            yield header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
