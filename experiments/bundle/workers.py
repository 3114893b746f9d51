"""Simulation in several processes, since one core cannot keep an accelerator busy.

The processes are forks, so they share the training images. They must not call JAX.
"""

import mmap
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import numpy as np

_inherited: dict[str, Callable[..., Any]] = {}


class Workers(ProcessPoolExecutor):
    """Processes that each call `function`, which need not be picklable."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        context = multiprocessing.get_context("fork")
        super().__init__(count, context, _inherited.update, ({"function": function},))

    def submit_call(self, *arguments: Any) -> Future:
        return self.submit(_call_inherited, *arguments)


def _call_inherited(*arguments: Any) -> Any:
    return _inherited["function"](*arguments)


def allocate_shared(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an array in memory that is shared with processes forked later."""
    return np.ndarray(shape, dtype, mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize))
