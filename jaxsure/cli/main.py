"""Dispatches to a command. JAX is not imported until one has been selected."""

import atexit
import difflib
import gc
import importlib
import sys
from types import ModuleType

from jaxsure.program import exit_with_error, run_program

_COMMANDS = {
    "demo": "Train on sample photographs and plot the result",
    "train": "Train on noisy images, or on compressive measurements",
    "denoise": "Denoise an image, a stack or a directory",
    "noise": "Fit a noise model, and print it",
    "measure": "Simulate a compressive sensor",
    "reconstruct": "Recover images from MRI, CT, blur, masks or compressive measurements",
    "ablate": "Compare estimators, losses and networks over seeds",
}
_HELP = "\n".join(
    [
        "jaxsure learns to denoise and to reconstruct images from noisy data alone.",
        "",
        *(f"  jaxsure {name:12} {summary}" for name, summary in _COMMANDS.items()),
        "",
        "jaxsure COMMAND --help lists a command's flags.",
    ]
)


def main(argv: list[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("--help", "-h", "help"):
        print(_HELP)
    elif name in _COMMANDS:
        try:
            command = _import_without_gc(f"jaxsure.cli.{name}")
        except KeyboardInterrupt:
            exit_with_error("interrupted", status=130)
        run_program(command.__doc__ or "", command.define_flags, command.run, arguments)
    elif matches := difflib.get_close_matches(name, _COMMANDS, 1):
        exit_with_error(f"unknown command {name!r}; did you mean {matches[0]}?")
    else:
        exit_with_error(f"unknown command {name!r}; the commands are {', '.join(_COMMANDS)}")


def _import_without_gc(module_name: str) -> ModuleType:
    """Imports a module, and excludes the objects that this creates from garbage collection.

    JAX's modules hold many objects that never become garbage. Traversing them during the import
    and again at exit would take most of a second.
    """
    if module_name in sys.modules:
        return importlib.import_module(module_name)
    gc.disable()
    try:
        return importlib.import_module(module_name)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
