"""The finished windows of a movie or a volume on disk, from which an interrupted run resumes."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import PyTree

from jaxsure.inference.multiframe.window import WindowResult
from jaxsure.io.checkpoints import compute_fingerprint
from jaxsure.io.files import path_exists, write_atomically
from jaxsure.io.schemas import Schema

_WINDOW_SCHEMA = Schema("Window", "maps", alone="single_frame_weight", ripple="ripple_rms")


@dataclasses.dataclass(frozen=True)
class DirectoryCache:
    """The `WindowCache` that stores each window as a safetensors file, named by its fingerprint."""

    directory: Path

    def load_or_compute(
        self, identity: PyTree, compute: Callable[[], WindowResult]
    ) -> WindowResult:
        path = self.directory / f"{compute_fingerprint(identity)}.safetensors"
        if path_exists(path):
            arrays = safetensors.numpy.load_file(path)
            fields = arrays | {"ripple": arrays["ripple"].item()}
            return WindowResult(**_WINDOW_SCHEMA.get_arguments(fields))
        result = compute()
        fields = _WINDOW_SCHEMA.get_fields(result)
        arrays = {key: np.ascontiguousarray(field, np.float32) for key, field in fields.items()}
        with write_atomically(path) as scratch_path:
            safetensors.numpy.save_file(arrays, scratch_path)
        return result

    def create_namespace(self, name: str) -> DirectoryCache:
        return DirectoryCache(self.directory / name)
