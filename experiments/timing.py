"""Timing calls and whole processes, and running peers in a separate environment."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsure.errors import JaxsureError

_ROOT = Path(__file__).parents[1]
# A child inherits its parent's peak RSS, so a small intermediate process launches the command.
_MEMORY_MONITOR_SCRIPT = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class ProcessCost(NamedTuple):
    """A process's wall time and peak memory."""

    seconds: float
    gigabytes: float


def time_warm_call(call: Callable[[], object], repeats: int = 5) -> float:
    """Returns the median duration of `call` in seconds, after one untimed warm-up call."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def run_process(*command: object, **environment: object) -> ProcessCost:
    arguments = [sys.executable, "-S", "-c", _MEMORY_MONITOR_SCRIPT, *map(str, command)]
    overrides = {name: str(value) for name, value in environment.items()} | {
        "PYTHONPATH": str(_ROOT)
    }
    start = time.perf_counter()
    process = subprocess.run(arguments, env=os.environ | overrides, capture_output=True, text=True)
    if process.returncode:
        raise JaxsureError(f"{' '.join(arguments[4:])} failed: {process.stderr[-600:]}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return ProcessCost(time.perf_counter() - start, int(process.stdout) * bytes_per_unit / 1e9)


def run_command(cache: Path, *arguments: object) -> ProcessCost:
    """Runs `jaxsure`, with `cache` as its compilation cache directory."""
    environment = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0.2,
    }
    return run_process(sys.executable, "-m", "jaxsure", *arguments, **environment)


def run_peer(python: str, name: str, **arguments: ArrayLike) -> dict[str, np.ndarray]:
    """Runs `experiments.peers.NAME` under the interpreter `python`, and returns its arrays."""
    with tempfile.TemporaryDirectory() as directory:
        request_path, response_path = (
            Path(directory, "request.npz"),
            Path(directory, "response.npz"),
        )
        np.savez(request_path, **arguments)
        run_process(python, "-m", f"experiments.peers.{name}", request_path, response_path)
        with np.load(response_path) as arrays:
            return dict(arrays)
