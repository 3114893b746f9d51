"""Writing a report as JSON or as an HTML page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxsure import devices
from jaxsure.io.files import write_atomically
from jaxsure.io.metrics import drop_non_finite
from jaxsure.jobs.output_types import check_suffix

if TYPE_CHECKING:
    from jaxsure.report.page import Preview


_HTML_SUFFIXES = (".html", ".htm")


def check_report_path(path: Path) -> None:
    check_suffix("report", path, (".json", *_HTML_SUFFIXES))


def is_html_path(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in _HTML_SUFFIXES


def write_report(
    path: Path, figures: dict[str, object], command_line: str, previews: Sequence[Preview] = ()
) -> None:
    """Writes `figures` on the primary process. Only a page holds `command_line` and `previews`."""
    if not devices.is_primary_process():
        return
    if is_html_path(path):
        from jaxsure.report.page import render_page  # Other runs need not import Jinja.

        text = render_page(command_line, figures, previews)
    else:
        text = json.dumps(drop_non_finite(figures), indent=2) + "\n"
    with write_atomically(path) as scratch_path:
        scratch_path.write_text(text, encoding="utf-8", errors="replace")
