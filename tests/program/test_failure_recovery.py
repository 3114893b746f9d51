"""Faults in a command's environment give one error line, or are repaired."""

import importlib
import shutil
import types
import uuid
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxsure import JaxsureError
from jaxsure.data.scratch import create_mapped_array
from jaxsure.jobs.journal import lock_output
from jaxsure.program.compilation_cache import evict_corrupt_cache_entries
from tests.helpers import add_white_noise, make_scene


def test_second_run_to_a_locked_output_is_rejected(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", add_white_noise(make_scene(0), 0))
    with lock_output(Path("b.npy")):
        status, lines = cli("denoise", "a.npy", "--output=./b.npy")
    assert (status, "another run is writing it" in lines[0]) == (1, True)
    assert cli("denoise", "a.npy", "--output=b.npy")[0] == 0


def test_full_temporary_directory_error_names_tmpdir(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10))
    with pytest.raises(JaxsureError, match="TMPDIR"):
        create_mapped_array((100,), np.dtype("u1"))


def test_corrupt_compilation_cache_entry_is_evicted(recwarn):
    name = f"scale_{uuid.uuid4().hex}"  # The cache outlives the test run.

    def compile_function():
        def scale(x):
            return x * 1.2345

        scale.__name__ = name
        jax.jit(scale).lower(1.0).compile()

    compile_function()
    (path,) = Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"jit_{name}*cache")
    path.write_bytes(path.read_bytes()[:50])
    with evict_corrupt_cache_entries():
        compile_function()
    assert not path.exists() or path.stat().st_size > 50
    assert not recwarn
    path.unlink(missing_ok=True)


def test_interruption_during_imports_prints_one_line(cli, monkeypatch):
    def interrupt_import(name):
        raise KeyboardInterrupt

    monkeypatch.setattr(importlib, "import_module", interrupt_import)
    assert cli("denoise") == (130, ["jaxsure: error: interrupted"])
