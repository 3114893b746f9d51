"""Parsing a command line, and formatting its help."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags

from jaxsure.errors import JaxsureError

# The help lists these first, and the other flags in definition order, which groups them by topic.
_COMMON_FLAGS = (
    *("output", "report", "overwrite", "sensor", "psf", "angles", "maps", "model", "seconds"),
    *("steps", "sigma", "noise", "outliers", "channels", "axes", "dataset", "dtype", "format"),
)


def parse_arguments(
    flag_values: flags.FlagValues, arguments: Sequence[str], positional_names: Sequence[str]
) -> tuple[list[Path], list[Path]]:
    """Sets `flag_values`. Returns the positional arguments, and the flagfiles that were read."""
    flagfiles: list[Path] = []
    _, *positional = flag_values(["jaxsure", *expand_flagfiles(arguments, flagfiles)])
    if len(positional) > len(positional_names):
        raise JaxsureError(f"unexpected argument {positional[-1]!r}; write flags as --name=value")
    if len(positional) < len(positional_names):
        missing_name = positional_names[len(positional)]
        raise JaxsureError(f"the argument {missing_name.upper()} is missing; see --help")
    return [Path(argument) for argument in positional], flagfiles


def expand_flagfiles(
    arguments: Sequence[str], flagfiles: list[Path], ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yields `arguments` with each --flagfile replaced by its lines, and appends it to `flagfiles`.

    absl's own expansion decodes the file with the locale's encoding instead of UTF-8.
    """
    remaining = iter(arguments)
    for argument in remaining:
        name, _, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(value or next(remaining, "")).expanduser()
        if path.resolve() in ancestors:
            raise JaxsureError(f"{path}: the flagfile includes itself")
        try:
            lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
        except UnicodeError as error:
            raise JaxsureError(f"{path}: the flagfile is not UTF-8 text: {error}") from error
        flagfiles.append(path)
        flag_lines = [line for line in lines if line and not line.startswith(("#", "//"))]
        yield from expand_flagfiles(flag_lines, flagfiles, (*ancestors, path.resolve()))


def format_help(usage: str, flag_values: flags.FlagValues) -> str:
    def format_flag(name: str) -> str:
        flag = flag_values[name]
        default = "" if flag.default in (None, False) else f" (default: {flag.default_unparsed})"
        return flags.text_wrap(f"--{name}: {flag.help}{default}", 100, " " * 6, "  ")

    common = [format_flag(name) for name in _COMMON_FLAGS if name in flag_values]
    others = [format_flag(name) for name in flag_values if name not in _COMMON_FLAGS]
    flagfile = "  --flagfile: Read more flags from this file, one per line."
    return "\n".join([usage.strip(), "", *common, "", "Other flags:", *others, flagfile])
