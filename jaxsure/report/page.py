"""The self-contained HTML report. Jinja escapes every name and message."""

import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from typing import cast

import jinja2

from jaxsure.report.summaries import HistoryEntry, Summary
from jaxsure.report.verdicts import get_status, judge_image, judge_report, rank_severity
from jaxsure.report.viewer import Preview

_VERSIONED_PACKAGES = ("jaxsure", "jax", "jaxlib", "flax", "numpy")
_MAX_TABLE_ROWS = 5000
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxsure.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def render_page(command: str, report: Mapping[str, object], previews: Sequence[Preview]) -> str:
    """Returns the page for a job, given the command that ran it and its JSON report."""
    summary = cast(Summary, report)
    files = sorted(summary.get("files", []), key=rank_severity, reverse=True)
    rows = [(file, judge_image(file), get_status(file)) for file in files[:_MAX_TABLE_ROWS]]
    history = summary.get("history")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in _VERSIONED_PACKAGES]
    return TEMPLATES.get_template("page.html").render(
        verdict=judge_report(report),
        previews=[(preview, _render_plots(preview)) for preview in previews],
        rows=rows if len(rows) > 1 else [],
        failed=summary.get("failed", []),
        corrections=summary.get("corrections"),
        training_curve=history and _render_training_curve(history),
        command=command,
        versions=", ".join([*versions, f"Python {platform.python_version()}"]),
    )


def _render_plots(preview: Preview) -> Mapping[str, str]:
    if preview.fit is None or not preview.fit.noisy_channels:
        return preview.plots
    from jaxsure.report import plots  # Matplotlib takes half a second to import.

    noise_plot = plots.encode_figure(plots.plot_noise_overview(preview.fit))
    return {"The noise level against brightness, and its spectrum": noise_plot, **preview.plots}


def _render_training_curve(history: list[HistoryEntry]) -> str:
    from jaxsure.report import plots

    steps = [entry["step"] for entry in history]
    errors = [entry["held_out_mse"] for entry in history]
    return plots.encode_figure(plots.plot_training_curve(steps, errors))
