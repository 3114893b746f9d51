"""Reading and editing the headers of stored files without the package's own readers."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy


def read_header(path: Path) -> dict[str, Any]:
    """Returns the JSON header of a model or a checkpoint."""
    with safetensors.safe_open(path, "numpy") as file:
        (text,) = file.metadata().values()
    return json.loads(text)


def write_checkpoint_header(path: Path, header: dict[str, Any]) -> None:
    metadata = {"jaxsure checkpoint": json.dumps(header)}
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load(path.read_bytes()), metadata))


def read_tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in safetensors.numpy.load_file(path).items()}
