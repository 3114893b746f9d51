"""Reading parsed flags."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from absl import flags

from jaxsure.errors import JaxsureError


def get_explicit_flags(flag_values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of those flags among `names` that the command line sets."""
    return {name: flag_values[name].value for name in names if flag_values[name].present}


def reject_flags(flag_values: flags.FlagValues, names: Iterable[str], reason: str) -> None:
    """Raises "--NAME `reason`" if the command line sets one of `names`."""
    for name in get_explicit_flags(flag_values, names):
        raise JaxsureError(f"--{name} {reason}")


def get_required_path(flag_values: flags.FlagValues, name: str) -> Path:
    if not flag_values[name].value:
        raise JaxsureError(f"--{name} is required")
    return Path(str(flag_values[name].value))


def parse_integer_pair(name: str, text: str, minimum: int) -> tuple[int, int]:
    """Parses `text`, the value "A,B" of the flag `name`."""
    parts = [part.strip() for part in text.split(",")]
    if len(parts) != 2 or not all(part.isdecimal() and int(part) >= minimum for part in parts):
        raise JaxsureError(f"--{name} must be two integers A,B of at least {minimum}, not {text}")
    return int(parts[0]), int(parts[1])
