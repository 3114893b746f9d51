"""Running a program: its common flags, its process set-up, its report and its exit status."""

import contextvars
import inspect
import logging
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from jaxsure.errors import JaxsureError, require_seed
from jaxsure.io.files import check_outputs
from jaxsure.jobs import hosts
from jaxsure.jobs.invocation import INCIDENTAL_OPTIONS, Invocation
from jaxsure.program.host_flags import HOST_FLAGS, parse_host_config
from jaxsure.program.messages import exit_with_error, print_library_messages
from jaxsure.program.parsing import format_help, parse_arguments

# A JSON object.
Report = dict[str, Any]

_INCIDENTAL_FLAGS = INCIDENTAL_OPTIONS.union(HOST_FLAGS)
_INVOCATION = contextvars.ContextVar[Invocation]("invocation")


def run_program(
    usage: str,
    define_flags: Callable[[flags.FlagValues], None],
    run: Callable[..., Report | None],
    arguments: Sequence[str],
) -> None:
    """Parses `arguments` and calls `run(flag_values, *paths)`.

    Args:
      usage: The start of the help. Its first words name the program.
      define_flags: Defines the program's flags. --seed, --report and --overwrite already exist.
      run: Its parameters after the first are the positional arguments, as paths. It returns the
        content of --report, or None if it has written that file itself. The exit status is 1 if
        the report's "failed" is not empty.
      arguments: The command line after the program's name.
    """
    flag_values = flags.FlagValues()
    _define_common_flags(flag_values)
    define_flags(flag_values)
    if {"--help", "-h"} & set(arguments):
        print(format_help(usage, flag_values))
        return
    program_name = usage.split()[: 3 if usage.startswith("python") else 2]
    try:
        positional_names = list(inspect.signature(run).parameters)[1:]
        paths, flagfiles = parse_arguments(flag_values, arguments, positional_names)
        require_seed(flag_values.seed)
        invocation = Invocation(
            shlex.join([*program_name, *arguments]),
            _get_changed_flags(flag_values),
            protected_paths=tuple(flagfiles),
        )
        with _INVOCATION.set(invocation), print_library_messages():
            report = _run_with_jax(run, flag_values, paths)
    except (JaxsureError, flags.Error, OSError) as error:
        exit_with_error(error)
    except MemoryError as error:
        exit_with_error(f"out of memory: {error}")
    except KeyboardInterrupt:
        exit_with_error("interrupted", status=130)
    if report and report.get("failed"):
        sys.exit(1)


def get_invocation() -> Invocation:
    """Returns the command line of the program that is running."""
    return _INVOCATION.get()


def check_output_paths(
    flag_values: flags.FlagValues, outputs: Sequence[Path], inputs: Sequence[Path] = ()
) -> None:
    """Raises unless `outputs` and --report can be written without replacing an input."""
    report_paths = [Path(flag_values.report)] if flag_values.report else []
    protected_paths = [*inputs, *get_invocation().protected_paths]
    check_outputs([*outputs, *report_paths], protected_paths, flag_values.overwrite)


def _define_common_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_integer("seed", 0, "Seeds all random choices.", flag_values=flag_values)
    flags.DEFINE_string(
        "report",
        None,
        "Write the figures to this .json file, or a page with previews to this .html file.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean("overwrite", False, "Replace existing outputs.", flag_values=flag_values)


def _get_changed_flags(flag_values: flags.FlagValues) -> dict[str, object]:
    return {
        name: flag_values[name].value
        for name in flag_values
        if flag_values[name].value != flag_values[name].default and name not in _INCIDENTAL_FLAGS
    }


def _run_with_jax(
    run: Callable[..., Report | None], flag_values: flags.FlagValues, paths: Sequence[Path]
) -> Report | None:
    import jax  # Importing JAX takes a second, which the help and usage errors do not need.

    from jaxsure.jobs.report_files import check_report_path, write_report
    from jaxsure.program import compilation_cache

    # These log anomalies that they then either handle or raise an exception for.
    for library in ("tifffile", "imagecodecs"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    if host_config := parse_host_config(flag_values):
        # No default cache here: only process 0 writes entries, so with per-host caches the others
        # could wait indefinitely to compile a program jointly that process 0 has cached.
        hosts.join_hosts(host_config)
    else:
        compilation_cache.enable_compilation_cache()
    if flag_values.report:
        check_outputs([Path(flag_values.report)], get_invocation().protected_paths, overwrite=True)
        check_report_path(Path(flag_values.report))
    try:
        with compilation_cache.evict_corrupt_cache_entries():
            report = run(flag_values, *paths)
    except jax.errors.JaxRuntimeError as error:
        raise JaxsureError(f"a device or another host failed: {error}") from error
    if report is not None and flag_values.report:
        write_report(Path(flag_values.report), report, get_invocation().command_line)
    return report
