"""The state that a job keeps on disk until it succeeds, so that a second run resumes it."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import platformdirs

from jaxsure import devices
from jaxsure.errors import JaxsureError
from jaxsure.io.checkpoints import Checkpoints, compute_fingerprint
from jaxsure.io.files import path_exists, remove_stale_scratch_files
from jaxsure.jobs.context import JobContext

_MAX_NAME_LENGTH = 80


class Journal:
    """A job's checkpoints, and a log of the outputs that it has begun to write.

    Outputs are written atomically, so one that has changed since it was begun is complete.
    """

    def __init__(self, context: JobContext, directory: Path, inputs: Sequence[Path]) -> None:
        self.directory = directory
        self.checkpoints = Checkpoints(directory, context.checkpoint_seconds, context.overwrite)
        self._context, self._inputs = context, inputs
        settings = dict(context.invocation.settings)
        input_states = [
            (str(path.resolve()), _get_file_state(path))
            for path in (*inputs, *context.invocation.input_paths)
        ]
        # The fingerprint covers the settings' values only, so their names are compared separately.
        self._run_id = compute_fingerprint((settings, input_states))
        self._setting_names = sorted(settings)
        self._entries = self._read_entries()

    def is_finished(self, output: Path) -> bool:
        entry = self._entries.get(str(output))
        return entry is not None and _get_file_state(output) not in (None, entry["before"])

    def check_output_paths(
        self, outputs: Sequence[Path], replaceable: Callable[[Path], bool] = lambda path: False
    ) -> None:
        """Raises unless each output was finished by this run, or can be written without loss.

        `replaceable` returns whether an existing directory may be replaced.
        """
        pending = [path for path in outputs if not self.is_finished(path)]
        self._context.check_output_paths(pending, self._inputs, replaceable)
        devices.wait_at_barrier()
        if self.directory.exists() and devices.is_primary_process():
            for directory in {self.directory, *(path.parent for path in outputs)}:
                remove_stale_scratch_files(directory)
        devices.wait_at_barrier()

    def begin_output(self, output: Path, report: Mapping[str, object] | None = None) -> None:
        """Records that `output` is about to be written, with its report as JSON."""
        entry = {
            "run": self._run_id,
            "settings": self._setting_names,
            "output": str(output),
            "before": _get_file_state(output),
            "report": report or {},
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / f"outputs-{jax.process_index()}.jsonl").open("a") as file:
            # The leading newline terminates a line that an interruption has truncated.
            file.write("\n" + json.dumps(entry))

    def get_scratch_directory(self, output: Path) -> Path:
        """Returns the directory for this run's partial results for `output`."""
        return self.directory / f"parts-{compute_fingerprint((self._run_id, str(output)))[:16]}"

    def gather_reports(self, outputs: Sequence[Path]) -> list[dict[str, Any] | None]:
        """Waits for all hosts, and returns each output's report, or None if it is unfinished."""
        devices.wait_at_barrier()
        self._entries = self._read_entries()
        return [
            self._entries[str(path)]["report"] if self.is_finished(path) else None
            for path in outputs
        ]

    def _read_entries(self) -> dict[str, dict[str, Any]]:
        """Returns this run's latest entry for each output."""
        entries = {}
        for path in self.directory.glob("outputs-*.jsonl"):
            for line in path.read_text().splitlines():
                with contextlib.suppress(json.JSONDecodeError):
                    entry = json.loads(line)
                    # Release 0.4.0 does not store the names.
                    names = entry.get("settings", self._setting_names)
                    if entry["run"] == self._run_id and names == self._setting_names:
                        entries[entry["output"]] = entry
        return entries


@contextlib.contextmanager
def open_journal(
    context: JobContext, output: Path, inputs: Sequence[Path], is_directory: bool = False
) -> Iterator[Journal]:
    """Locks `output` and yields its journal, which is hidden in it or, for a file, beside it.

    The journal is deleted on success, and after a `JaxsureError`, which a second run would repeat.
    """
    if is_directory:
        directory = output / ".jaxsure"
    else:
        directory = output.with_name(f".{output.name[:_MAX_NAME_LENGTH]}.jaxsure")
    with lock_output(output):
        is_resumed = path_exists(directory)
        try:
            yield Journal(context, directory, inputs)
        except JaxsureError:
            # An existing journal may belong to another run, which must remain resumable.
            if not is_resumed and devices.is_primary_process():
                shutil.rmtree(directory, ignore_errors=True)
            raise
        devices.wait_at_barrier()
        if devices.is_primary_process():
            shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Raises if another process of this user holds the lock on `output`."""
    lock_name = f"{compute_fingerprint(str(output.resolve()))[:32]}.lock"
    with contextlib.ExitStack() as stack:
        try:
            if devices.is_primary_process():
                lock_path = platformdirs.user_cache_path("jaxsure") / "locks" / lock_name
                stack.enter_context(filelock.FileLock(lock_path, blocking=False))
        except filelock.Timeout as error:
            raise JaxsureError(
                f"{output}: another run is writing it; wait, or use another output"
            ) from error
        except OSError:  # With a read-only cache directory, the job runs without a lock.
            pass
        yield


def _get_file_state(path: Path) -> list[int] | None:
    """Returns the size (for a directory, the inode) and modification time, or None if absent."""
    if not path_exists(path):
        return None
    status = path.stat()
    return [status.st_size if path.is_file() else status.st_ino, status.st_mtime_ns]
