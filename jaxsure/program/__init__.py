"""The public interface for programs that take flags: the commands and the experiments.

A program defines its flags with absl's `DEFINE_*` on the `FlagValues` that it is given, and
`run_program` parses them, runs it, writes its report and turns errors into one line:

    def define_flags(flag_values: flags.FlagValues) -> None:
        flags.DEFINE_float("sigma", 25.0, "The noise level.", flag_values=flag_values)

    def run(flag_values: flags.FlagValues, image: Path) -> Report:
        return {"sigma": flag_values.sigma}

    run_program(__doc__, define_flags, run, sys.argv[1:])

`jaxsure.program.recipe_flags` adds the flags of a `Recipe`. This module does not import JAX.
"""

from jaxsure.program.flag_access import (
    get_explicit_flags,
    get_required_path,
    parse_integer_pair,
    reject_flags,
)
from jaxsure.program.messages import exit_with_error, log_message
from jaxsure.program.runner import Report, check_output_paths, get_invocation, run_program

__all__ = [
    "Report",
    "check_output_paths",
    "exit_with_error",
    "get_explicit_flags",
    "get_invocation",
    "get_required_path",
    "log_message",
    "parse_integer_pair",
    "reject_flags",
    "run_program",
]
