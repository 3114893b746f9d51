"""What a job records about its caller."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

# Options that do not affect a job's outputs, and so may change when it resumes.
INCIDENTAL_OPTIONS = frozenset({"overwrite", "checkpoint_seconds", "logdir", "progress"})


@dataclasses.dataclass(frozen=True)
class Invocation:
    """How a job was started. A job that is called from Python derives this from its arguments.

    Attributes:
      command_line: The command, which an HTML report quotes.
      settings: The values that identify the run in its journal. A program passes the flags that
        differ from their defaults, which is also how release 0.4.0 identifies a run.
      input_paths: Files that the caller has read for the job, such as a model. The job does not
        overwrite them, and does not resume if they have changed.
      protected_paths: Other files that the job must not overwrite, such as flagfiles.
    """

    command_line: str
    settings: Mapping[str, object]
    input_paths: tuple[Path, ...] = ()
    protected_paths: tuple[Path, ...] = ()
