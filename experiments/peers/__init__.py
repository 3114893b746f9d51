"""Peer tools. They run in a separate environment, and do not import jaxsure."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def serve_request(run: Callable[..., dict[str, Any]]) -> None:
    """Calls `run` on the arrays of one .npz file, and saves its results in another."""
    request_path, response_path = sys.argv[1:]
    with np.load(request_path) as arrays:
        arguments = {name: a.item() if a.ndim == 0 else a for name, a in arrays.items()}
    np.savez(response_path, **run(**arguments))
