"""The options that every job takes: its report, overwriting and its identity for resuming."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxsure.inference.model import Model
from jaxsure.io.checkpoints import Checkpoints, compute_fingerprint, encode_setting
from jaxsure.io.files import check_outputs
from jaxsure.jobs.invocation import INCIDENTAL_OPTIONS, Invocation
from jaxsure.jobs.report_files import check_report_path, is_html_path, write_report
from jaxsure.jobs.reports import JobReport
from jaxsure.report.previews import PreviewCollector

type PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class JobContext:
    invocation: Invocation
    report_path: Path | None
    overwrite: bool
    checkpoint_seconds: float

    @classmethod
    def create(
        cls,
        invocation: Invocation,
        report: PathLike | None,
        overwrite: bool,
        checkpoint_seconds: float | None = None,
    ) -> JobContext:
        if report:
            check_report_path(Path(report))
        interval = Checkpoints.seconds if checkpoint_seconds is None else checkpoint_seconds
        return cls(invocation, Path(report) if report else None, overwrite, interval)

    def check_output_paths(
        self,
        outputs: Sequence[Path],
        inputs: Sequence[Path],
        replaceable: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        """Raises unless `outputs` and the report can be written without loss."""
        report_paths = [self.report_path] if self.report_path else []
        protected = [*inputs, *self.invocation.input_paths, *self.invocation.protected_paths]
        check_outputs([*outputs, *report_paths], protected, self.overwrite, replaceable)

    def create_preview_collector(self, input_count: int = 1) -> PreviewCollector:
        """Returns a collector that is enabled only for an HTML report."""
        return PreviewCollector(is_html_path(self.report_path), input_count)

    def write_report(self, report: JobReport, collector: PreviewCollector | None = None) -> None:
        if self.report_path:
            previews = collector.previews if collector else []
            write_report(self.report_path, report.to_json(), self.invocation.command_line, previews)


def describe_call(function_name: str, arguments: Mapping[str, object]) -> Invocation:
    """Returns the invocation of a job that is called from Python with `arguments`."""
    settings = {
        name: _encode_argument(value)
        for name, value in arguments.items()
        if value is not None and name not in INCIDENTAL_OPTIONS
    }
    listed = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value != {})
    return Invocation(f"jaxsure.{function_name}({listed})", settings)


def _encode_argument(value: object) -> object:
    match value:
        case os.PathLike():
            return os.fspath(value)
        case Model():
            return compute_fingerprint(value.variables)
        case Mapping():
            return {name: _encode_argument(item) for name, item in value.items()}
    return encode_setting(value)
