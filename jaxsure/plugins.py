"""Resolves a built-in component by its name, or a user's by MODULE:NAME."""

import contextlib
import inspect
import pkgutil
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from jaxsure.errors import JaxsureError, require_choice, summarize_exception


def find_plugin(role: str, name: str, built_in: Mapping[str, object]) -> object:
    """Returns the class or object for `name`, which must not come from a saved file."""
    if ":" not in name:
        require_choice(role, name, [*built_in, "MODULE:NAME"])
        return built_in[name]
    # Python searches the working directory for a script, but not for an installed command.
    sys.path.append("")
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # Importing a user's module can raise anything.
        raise JaxsureError(
            f"cannot import the {role} {name}: {summarize_exception(error)}"
        ) from error
    finally:
        with contextlib.suppress(ValueError):
            del sys.path[-1 - sys.path[::-1].index("")]


def get_option_names(plugin: object) -> set[str]:
    """Returns the names of a class's constructor arguments. An instance takes no options."""
    if not isinstance(plugin, type):
        return set()
    return set(inspect.signature(plugin.__init__).parameters)  # type: ignore[misc]


def check_options(name: str, plugin: object, option_names: Iterable[str]) -> None:
    """Raises JaxsureError for an option that `plugin` does not take."""
    if unsupported := set(option_names) - get_option_names(plugin):
        raise JaxsureError(f"--{min(unsupported)} does not apply to {name}")


def build_plugin(role: str, name: str, plugin: Any, base: type, **options: object) -> Any:
    """Returns an instance of `base`: `plugin` itself, or that class called with `options`."""
    is_class = isinstance(plugin, type)
    if not (issubclass(plugin, base) if is_class else isinstance(plugin, base)):
        raise JaxsureError(
            f"the {role} {name} must be a subclass or an instance of {base.__name__}"
        )
    check_options(name, plugin, options)
    try:
        instance = plugin(**options) if is_class else plugin
    except TypeError as error:
        raise JaxsureError(
            f"cannot make the {role} {name}: {summarize_exception(error)}"
        ) from error
    if not isinstance(instance, Hashable):
        raise JaxsureError(f"the {role} {name} must be hashable, as a frozen dataclass is")
    return instance
