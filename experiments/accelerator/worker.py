"""Runs one task in a subprocess, so that a crash, a hang or a device error affects no other."""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

import jax
import psutil

from experiments.accelerator import benchmarks, checks, estimators
from experiments.accelerator.options import Options, Rows

_ERROR_TAIL_CHARACTERS = 2000


class WorkerError(Exception):
    """A task's subprocess timed out or exited with a non-zero status."""


def list_devices(_: Options) -> Rows:
    for device in jax.devices():
        yield {"Device": device.device_kind, "Backend": device.platform, "JAX": jax.__version__}


TASKS: dict[str, Callable[[Options], Rows]] = {
    "devices": list_devices,
    **{f"check_{name}": check for name, check in checks.CHECKS.items()},
    "photograph": benchmarks.time_photograph,
    "movie": benchmarks.time_movie,
    "training": benchmarks.time_training,
    "solve": benchmarks.time_solve,
    "dncnn": benchmarks.time_dncnn,
    "torch_eager": functools.partial(benchmarks.time_pytorch, compiled=False),
    "torch_compile": functools.partial(benchmarks.time_pytorch, compiled=True),
    "networks": benchmarks.time_networks,
    "estimators": estimators.measure_estimators,
}


def stream_rows(task: str, options: Options, timeout: float, *, on_cpu: bool = False) -> Rows:
    """Yields the rows of `TASKS[task]` as its subprocess produces them.

    Raises:
      WorkerError: If the subprocess fails, or runs for more than `timeout` seconds.
    """
    command = [sys.executable, "-m", __name__, task, json.dumps(dataclasses.asdict(options))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if on_cpu:
        environment["JAX_PLATFORMS"] = "cpu"
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout is not None
        timed_out = threading.Event()

        def handle_timeout() -> None:
            timed_out.set()
            _kill_process_tree(process.pid)

        timer = threading.Timer(timeout, handle_timeout)
        timer.start()
        try:
            yield from (json.loads(line) for line in process.stdout if line.endswith(b"\n"))
            process.wait()
        finally:
            timer.cancel()
            if process.poll() is None:
                _kill_process_tree(process.pid)
        if timed_out.is_set():
            raise WorkerError(f"{task} exceeded timeout={timeout:g} seconds")
        if process.returncode:
            log.seek(0)
            log_tail = log.read()[-_ERROR_TAIL_CHARACTERS:]
            raise WorkerError(f"{task} exited with status {process.returncode}:\n{log_tail}")


def _kill_process_tree(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _run_task(task: str, options_json: str) -> None:
    """Writes JSON Lines to stdout, and redirects all other output, native code's too, to stderr."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for row in TASKS[task](Options(**json.loads(options_json))):
            print(json.dumps(row), file=results, flush=True)


if __name__ == "__main__":
    _run_task(*sys.argv[1:])
