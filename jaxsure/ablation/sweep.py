"""Sweeps of independent runs, which resume and can be split into shards."""

import dataclasses
import hashlib
import importlib.metadata
import json
import logging
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxsure.errors import JaxsureError
from jaxsure.io.files import write_atomically
from jaxsure.io.metrics import log_metrics

# A JSON object.
type Record = dict[str, Any]

_PACKAGES = ("jaxsure", "jax", "jaxlib", "flax", "optax", "numpy")
_logger = logging.getLogger(__name__)


class Task(NamedTuple):
    """One run of a sweep.

    Attributes:
      settings: Everything that the results depend on.
      run: Returns the results.
      label: Names the run in the log; by default, the settings that vary within the sweep do.
      after: The index of an earlier task whose record this one reads. Both run in one shard.
    """

    settings: Record
    run: Callable[[], Record]
    label: str = ""
    after: int | None = None


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A directory with one record for each finished run, and this process's shard of the work."""

    directory: Path
    shard_index: int = 0
    shard_count: int = 1

    @classmethod
    def create(cls, directory: Path, shard: str) -> Sweep:
        """Returns the sweep for a `shard` of the form "I/N"."""
        match = re.fullmatch(r"(\d+)/(\d+)", str(shard))
        if not match or int(match[1]) >= int(match[2]):
            raise JaxsureError(f"--shard must be I/N, with I from 0 to N-1, not {shard}")
        return cls(directory, int(match[1]), int(match[2]))

    def get_run_path(self, settings: Record, suffix: str = ".json") -> Path:
        """Returns a path that depends on every setting, so that a changed run is never skipped."""
        return self.directory / "runs" / f"{_hash_record(settings)}{suffix}"

    def load_record(self, settings: Record) -> Record:
        """Returns the settings and the results of a finished run."""
        path = self.get_run_path(settings)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise JaxsureError(f"{path} is not valid JSON; delete it to repeat that run") from error

    def record_launch(self, options: Record) -> None:
        """Writes `options` to the directory "launches", with `describe_environment()`."""
        path = self.directory / "launches" / f"{_hash_record(options)}.json"
        _save_record(path, {"flags": options, **describe_environment()})

    def run_tasks(self, tasks: Sequence[Task]) -> list[Record]:
        """Runs this shard's unfinished tasks, and returns the records of all finished ones."""
        independent_indices = [index for index, task in enumerate(tasks) if task.after is None]
        shard_indices = set(independent_indices[self.shard_index :: self.shard_count])
        for index, task in enumerate(tasks):
            path = self.get_run_path(task.settings)
            if shard_indices.isdisjoint({index, task.after}) or path.exists():
                continue
            label = task.label or _format_varying_settings(task, tasks)
            _logger.info("Running %d of %d: %s", index + 1, len(tasks), label)
            path.parent.mkdir(parents=True, exist_ok=True)
            record = task.settings | task.run()
            _save_record(path, record)
            log_metrics(self.directory / "metrics" / str(self.shard_index), index, record)
        finished = [task for task in tasks if self.get_run_path(task.settings).exists()]
        if remaining_count := len(tasks) - len(finished):
            _logger.info("This shard is done; the others have %d run(s) left", remaining_count)
        return [self.load_record(task.settings) for task in finished]


def describe_environment() -> Record:
    """Returns the versions of the numerical packages and of Python, and the kinds of device."""
    return {
        "versions": {name: importlib.metadata.version(name) for name in _PACKAGES},
        "python": platform.python_version(),
        "devices": [device.device_kind for device in jax.devices()],
    }


def _format_varying_settings(task: Task, tasks: Sequence[Task]) -> str:
    varying = {
        name: value
        for name, value in task.settings.items()
        if any(other.settings.get(name) != value for other in tasks)
    }
    return json.dumps(varying)


def _hash_record(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def _save_record(path: Path, record: Record) -> None:
    with write_atomically(path) as scratch_path:
        scratch_path.write_text(json.dumps(record, indent=1))
