"""Shared by experiments: a record of each launch, and sweeps that resume and split into shards."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from absl import flags

from jaxsure.ablation import sweep
from jaxsure.errors import JaxsureError
from jaxsure.program import Report, run_program

# A run's settings, and the function that computes its results.
Task = tuple[Report, Callable[[], Report]]


class _SweepIncompleteError(Exception):
    """Other shards have unfinished runs, so the results cannot be merged yet."""


def launch_experiment(
    usage: str | None,
    define_flags: Callable[[flags.FlagValues], None],
    run: Callable[[flags.FlagValues], Report],
    arguments: Sequence[str] | None = None,
    cpu_only: bool = False,
) -> None:
    """Runs an experiment as a program, with the flag --shard.

    Args:
      usage, run: As for `run_program`.
      define_flags: Must define --output, the work directory.
      arguments: By default, those of this process.
      cpu_only: Keep this process on the CPU, so that its subprocesses can use the accelerators.
    """
    if cpu_only:
        jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def define_all_flags(flag_values: flags.FlagValues) -> None:
        flags.DEFINE_string(
            "shard",
            "0/1",
            "I/N: take every Nth run of a sweep, from the Ith. The last shard merges them.",
            flag_values=flag_values,
        )
        define_flags(flag_values)

    def record_and_run(flag_values: flags.FlagValues) -> Report:
        settings = {name: flag_values[name].value for name in sorted(flag_values)}
        _create_sweep(flag_values).record_launch(settings)
        try:
            return run(flag_values)
        except _SweepIncompleteError:
            return {}

    arguments = sys.argv[1:] if arguments is None else arguments
    run_program(usage or "", define_all_flags, record_and_run, arguments)


def parse_number_list[T](
    flag_values: flags.FlagValues, name: str, parse_number: Callable[[str], T]
) -> list[T]:
    try:
        return [parse_number(text) for text in getattr(flag_values, name)]
    except ValueError as error:
        raise JaxsureError(f"--{name} must be a list of numbers: {error}") from error


def get_run_path(flag_values: flags.FlagValues, settings: Report, suffix: str) -> Path:
    """Returns a path that is a hash of `settings`, so that a changed run is never skipped."""
    return _create_sweep(flag_values).get_run_path(settings, suffix)


def run_sweep(flag_values: flags.FlagValues, tasks: Sequence[Task]) -> list[Report]:
    """Runs this shard's unfinished tasks, and returns every task's settings and results."""
    records = _create_sweep(flag_values).run_tasks([sweep.Task(*task) for task in tasks])
    if len(records) < len(tasks):
        raise _SweepIncompleteError
    return records


def _create_sweep(flag_values: flags.FlagValues) -> sweep.Sweep:
    return sweep.Sweep.create(Path(flag_values.output), flag_values.shard)
