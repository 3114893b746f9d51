"""Training metrics, written as TensorBoard events and as JSON Lines."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def drop_non_finite(value: object) -> Any:
    """Returns `value` without dictionary entries that are None or, as JSON requires, non-finite."""
    if isinstance(value, Mapping):
        return {
            name: drop_non_finite(item)
            for name, item in value.items()
            if not (item is None or (isinstance(item, float) and not math.isfinite(item)))
        }
    return [drop_non_finite(item) for item in value] if isinstance(value, list) else value


def log_metrics(directory: Path, step: int, metrics: Mapping[str, object]) -> None:
    """Appends `metrics` to metrics.jsonl, and the numeric ones to TensorBoard's event files."""
    from tensorboardX import SummaryWriter

    finite_metrics = drop_non_finite(metrics)
    with SummaryWriter(str(directory), filename_suffix=f".{step}") as writer:
        for name, value in finite_metrics.items():
            if isinstance(value, int | float):
                writer.add_scalar(name, value, step)
    with (directory / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps({"step": step} | finite_metrics) + "\n")
