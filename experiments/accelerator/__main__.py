"""python -m experiments.accelerator [--parts=NAMES] [--peer_python=PYTHON] [--output=DIR]

Qualifies a GPU or TPU, with no data and no network: numerical checks against the CPU backend, each
task's warm speed, and a comparison with PyTorch if --peer_python has it. Each result is printed as
soon as it is known. A part that fails does not stop the others, and makes the exit status 1.
The flagfile accelerator_cpu.flags scales the sizes down. Writes one Markdown table per part.
"""

import concurrent.futures
import dataclasses
import os
import time
from pathlib import Path
from typing import Any

import pandas as pd
from absl import flags

from experiments import protocol
from experiments.accelerator.checks import CHECKS, compare_rows
from experiments.accelerator.options import Options, Rows
from experiments.accelerator.worker import WorkerError, stream_rows
from experiments.runs import launch_experiment
from jaxsure.errors import JaxsureError, require_choice, require_count, require_positive
from jaxsure.program import Report

_PEER_PARTS = ("torch_eager", "torch_compile")
_DEFAULT_PARTS = ("checks", "dncnn", *_PEER_PARTS, "movie", "photograph", "training", "solve")
_PARTS = (*_DEFAULT_PARTS, "estimators", "networks")


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "output", "runs/accelerator", "The directory for results.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "peer_python", None, "An interpreter that has PyTorch.", flag_values=flag_values
    )
    flags.DEFINE_list(
        "parts",
        None,
        f"The parts to run, in order, from {', '.join(_PARTS)}. By default all but the last two.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "timeout", 300, "Seconds allowed for each subprocess.", flag_values=flag_values
    )
    integer_flags: dict[str, tuple[int | None, str]] = {
        "jobs": (None, "Concurrent checks. By default one per two cores, or 1 on a TPU."),
        "depth": (17, "DnCNN's layers."),
        "width": (64, "DnCNN's channels."),
        "batch": (64, "Patches per DnCNN step."),
        "patch": (64, "Their side in pixels."),
        "side": (128, "The image side for D-AMP and the estimators. The checks scale with it."),
        "photograph_side": (1024, "The side of the timed photograph."),
        "movie_side": (512, "The side of the timed movie."),
        "frames": (64, "The frame count of the timed movie."),
        "repeats": (32, "Timed repeats, and draws of each estimator."),
        "steps": (300, "Training steps of the network whose divergence is estimated."),
    }
    for name, (default, description) in integer_flags.items():
        flags.DEFINE_integer(name, default, description, lower_bound=1, flag_values=flag_values)


def run(flag_values: flags.FlagValues) -> Report:
    parts = _select_parts(flag_values)
    require_positive("timeout", flag_values.timeout)
    require_count("side", flag_values.side, minimum=64)
    options = Options(*(getattr(flag_values, field.name) for field in dataclasses.fields(Options)))
    tables: dict[str, list[dict[str, Any]]] = {}
    failed_parts = []
    for part in ("devices", *parts):
        start, rows = time.perf_counter(), tables.setdefault(part, [])
        if part == "checks":
            results = _run_checks(
                options, flag_values.timeout, flag_values.jobs or _count_jobs(tables)
            )
        else:
            results = stream_rows(part, options, flag_values.timeout)
        try:
            for row in results:
                print(f"{part}: {_format_row(row)}", flush=True)
                rows.append(row)
            passed = all(row.get("Passed", True) for row in rows)
        except WorkerError as error:
            print(f"{part}: {error}", flush=True)
            passed = False
        if rows:
            protocol.write_table(pd.DataFrame(rows), Path(flag_values.output, f"{part}.md"))
        if not passed:
            failed_parts.append(part)
        seconds = time.perf_counter() - start
        print(f"{part}: {'done' if passed else 'FAILED'} in {seconds:.0f} s", flush=True)
    if failed_parts:
        print(f"Failed parts: {', '.join(failed_parts)}", flush=True)
    return {"tables": tables, "failed": failed_parts}


def _select_parts(flag_values: flags.FlagValues) -> list[str]:
    if flag_values.parts is None:
        return [
            part for part in _DEFAULT_PARTS if flag_values.peer_python or part not in _PEER_PARTS
        ]
    for part in flag_values.parts:
        require_choice("parts", part, _PARTS)
        if part in _PEER_PARTS and not flag_values.peer_python:
            raise JaxsureError(f"--parts={part} requires --peer_python")
    return list(dict.fromkeys(flag_values.parts))


def _count_jobs(tables: dict[str, list[dict[str, Any]]]) -> int:
    """Only one process at a time can open a TPU."""
    if any(device["Backend"] == "tpu" for device in tables["devices"]):
        return 1
    return max(1, (os.process_cpu_count() or 1) // 2)


def _run_checks(options: Options, timeout: float, job_count: int) -> Rows:
    """Checks are not timed, so they compile and run concurrently."""

    def collect_rows(name: str, on_cpu: bool) -> list[dict[str, Any]]:
        return list(stream_rows(f"check_{name}", options, timeout, on_cpu=on_cpu))

    def run_check(name: str) -> list[dict[str, Any]]:
        try:
            with concurrent.futures.ThreadPoolExecutor(min(job_count, 2)) as executor:
                rows, cpu_rows = executor.map(collect_rows, [name, name], [False, True])
        except WorkerError as error:
            return [{"Check": name, "Passed": False, "Error": str(error)}]
        return [{"Check": name} | row for row in compare_rows(rows, cpu_rows)]

    with concurrent.futures.ThreadPoolExecutor(job_count) as executor:
        futures = [executor.submit(run_check, name) for name in CHECKS]
        try:
            for future in concurrent.futures.as_completed(futures):
                yield from future.result()
        finally:
            executor.shutdown(cancel_futures=True)


def _format_row(row: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in row.items()
    )


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run, cpu_only=True)
