"""Writes an ablation's CSV files, LaTeX tables, PDF figures and HTML page."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from jaxsure.ablation import figures
from jaxsure.ablation.results import build_curves, build_results, summarize_results
from jaxsure.ablation.sweep import Record, describe_environment
from jaxsure.ablation.tables import build_table, render_latex, render_latex_document
from jaxsure.io.files import write_atomically
from jaxsure.report.page import TEMPLATES

PAGE_NAME = "index.html"


def list_output_names(studies: Sequence[str]) -> list[str]:
    """Returns the names of the files that `write_outputs` may write for `studies`."""
    names = ["results.csv", "summary.csv", "tables.tex", PAGE_NAME]
    names += [f"{study}.{suffix}" for study in dict.fromkeys(studies) for suffix in ("tex", "pdf")]
    return [*names, "curves.csv", "curves.pdf"] if "training" in studies else names


def write_outputs(directory: Path, records: Sequence[Record], options: Record) -> None:
    """Writes every file for the finished `records`. The page lists `options`."""
    results = build_results(records)
    summary = summarize_results(results)
    _write_text(directory / "results.csv", results.to_csv(index=False, lineterminator="\n"))
    _write_text(directory / "summary.csv", summary.to_csv(index=False, lineterminator="\n"))
    tables = [build_table(summary, study) for study in results["study"].unique()]
    _write_text(directory / "tables.tex", render_latex_document(tables))
    images: dict[str, list[str]] = {}
    with matplotlib.rc_context(figures.STYLE):
        for table in tables:
            _write_text(directory / f"{table.study}.tex", render_latex(table))
            figure = figures.plot_summary(summary, table.study)
            images[table.study] = [_save_figure(figure, directory / f"{table.study}.pdf")]
        curves = build_curves(records)
        if (curves["steps"] > 0).any():
            _write_text(directory / "curves.csv", curves.to_csv(index=False, lineterminator="\n"))
            figure = figures.plot_curves(curves)
            images["training"].append(_save_figure(figure, directory / "curves.pdf"))
    page = TEMPLATES.get_template("ablation.html").render(
        tables=tables,
        images=images,
        failures=results[results["failure"].notna()].to_dict("records"),
        options=options,
        environment=describe_environment(),
    )
    _write_text(directory / PAGE_NAME, page)


def _save_figure(figure: Figure, path: Path) -> str:
    """Writes a PDF, and returns the figure as an SVG data URI."""
    with write_atomically(path) as scratch_path:
        figure.savefig(scratch_path, format="pdf")
    figure.savefig(buffer := io.BytesIO(), format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as scratch_path:
        scratch_path.write_text(text, encoding="utf-8")
