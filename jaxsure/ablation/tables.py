"""The table of each study, as plain text and as LaTeX."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd
from pylatexenc import latexencode

from jaxsure.ablation.labels import BUDGET_LABELS
from jaxsure.ablation.results import CONFIDENCE

_COMPARISON_NOTE = (
    f"Differences are from the first row of each group, paired by seed, with {CONFIDENCE:.0%} "
    "intervals."
)
_TITLES = {
    "value": "Divergence estimates",
    "gradient": "Gradients",
    "training": "Denoising",
    "ldamp": "LDAMP",
}
_CAPTIONS = {
    "value": "The error of the divergence per pixel against the exact trace, for a trained "
    "network on a test image.",
    "gradient": "The gradient of the loss against that of the true error, for a trained network "
    "on a test patch. The estimate of a zero squared bias can be negative.",
    "training": f"Test PSNR after training. Times exclude compilation. {_COMPARISON_NOTE}",
    "ldamp": "Test PSNR after training on measurements. Times include compilation and the "
    f"solver. {_COMPARISON_NOTE}",
}
_MISSING = "–"
_LATEX_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[
        # The defaults for these use a font that a minimal LaTeX has only as bitmaps.
        latexencode.UnicodeToLatexConversionRule(
            latexencode.RULE_DICT, {ord("×"): r"$\times$", ord("³"): "$^3$", ord("⁶"): "$^6$"}
        ),
        "defaults",
    ],
    unknown_char_policy="replace",
    unknown_char_warning=False,
)
# A tabular cannot break across pages.
_MAX_ROWS_PER_PAGE = 40


class Table(NamedTuple):
    """Formatted cells in Unicode. `sections` holds the rows under each heading."""

    study: str
    title: str
    caption: str
    header: list[str]
    sections: dict[str, list[list[str]]]


class _Column(NamedTuple):
    """`format_cell` takes the row of the summary for `metric`."""

    header: str
    metric: str
    format_cell: Callable[[pd.Series], str]


def build_table(summary: pd.DataFrame, study: str) -> Table:
    """Returns the table of one study, from the result of `summarize_results`."""
    summary = summary[summary["study"] == study]
    columns = _select_columns(study)
    sections: dict[str, list[list[str]]] = {}
    groups = summary.groupby(["condition", "budget", "method"], sort=False, dropna=False)
    for (condition, budget, method), group in groups:
        heading = condition if pd.isna(budget) else f"{condition}; {BUDGET_LABELS[budget]}"
        by_metric = group.set_index("metric")
        failure_count = group["failure_count"].iloc[0]
        label = f"{method} ({failure_count} failed)" if failure_count else method
        cells = [column.format_cell(by_metric.loc[column.metric]) for column in columns]
        sections.setdefault(heading, []).append([label, *cells])
    seed_count = summary["seed_count"].max()
    note = f"Means ± standard errors over {seed_count} seeds." if seed_count > 1 else "One seed."
    header = ["Method", *(column.header for column in columns)]
    return Table(study, _TITLES[study], f"{_CAPTIONS[study]} {note}", header, sections)


def _select_columns(study: str) -> list[_Column]:
    if study == "value":
        return [
            _Column("Squared error × 10⁶", "squared_error", lambda row: _format_mean(row, 1e6)),
            _Column("Bias × 10³", "bias", lambda row: _format_mean(row, 1e3)),
            _Column("Coverage (%)", "coverage", lambda row: _format_number(100 * row["mean"], 0)),
            _Column("Time (ms)", "seconds", lambda row: _format_number(1e3 * row["mean"], 1)),
        ]
    if study == "gradient":
        return [
            _Column("Squared bias", "squared_bias", _format_mean),
            _Column("Variance", "variance", _format_mean),
            _Column("Variance from probes", "probe_variance", _format_mean),
        ]
    return [
        _Column("PSNR (dB)", "psnr", lambda row: _format_mean(row, decimals=2)),
        _Column("Difference (dB)", "psnr", _format_difference),
        _Column("Steps", "steps", lambda row: _format_number(row["mean"], 0)),
        _Column("Time (s)", "seconds", lambda row: _format_number(row["mean"], 1)),
    ]


def _format_mean(row: pd.Series, scale: float = 1.0, decimals: int | None = None) -> str:
    """Returns "mean ± sem". By default the larger of the two has three significant digits."""
    mean, sem = scale * row["mean"], scale * row["sem"]
    if decimals is None:
        magnitude = max(abs(mean), sem)
        is_positive = 0 < magnitude < math.inf
        decimals = min(max(2 - math.floor(math.log10(magnitude)), 0), 6) if is_positive else 0
    text = _format_number(mean, decimals)
    return text if math.isnan(sem) else f"{text} ± {_format_number(sem, decimals)}"


def _format_difference(row: pd.Series) -> str:
    mean, low, high = (
        _format_number(row[name], 2, sign="+") for name in ("difference", "ci_low", "ci_high")
    )
    return mean if low == _MISSING else f"{mean} [{low}, {high}]"


def _format_number(number: float, decimals: int, sign: str = "z") -> str:
    """With `sign="+"`, a number that rounds to zero keeps its sign, as an interval's end should."""
    return _MISSING if math.isnan(number) else f"{number:{sign}.{decimals}f}".replace("-", "−")


def render_text(table: Table) -> str:
    """Returns the table with aligned columns, for a terminal."""
    rows = [table.header, *(row for rows in table.sections.values() for row in rows)]
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))

    def render_row(row: list[str]) -> str:
        return "  ".join(
            ["", row[0].ljust(label_width), *map(str.rjust, row[1:], widths, strict=True)]
        )

    lines = []
    for heading, section_rows in table.sections.items():
        lines += [f"{table.title}: {heading}", *map(render_row, [table.header, *section_rows]), ""]
    return "\n".join(lines)


def render_latex(table: Table) -> str:
    """Returns a `tabular` to input into a paper. It uses booktabs only if that is loaded."""
    column_count = len(table.header)
    lines = [
        f"% {_escape_latex(table.caption)}",
        *(
            rf"\providecommand{{\{rule}}}{{\hline}}%"
            for rule in ("toprule", "midrule", "bottomrule")
        ),
        rf"\begin{{tabular}}{{l{'r' * (column_count - 1)}}}",
        r"\toprule",
        _render_latex_row(table.header),
    ]
    for heading, rows in table.sections.items():
        lines.append(r"\midrule")
        lines.append(
            rf"\multicolumn{{{column_count}}}{{l}}{{\emph{{{_escape_latex(heading)}}}}} \\"
        )
        lines += map(_render_latex_row, rows)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def render_latex_document(tables: Sequence[Table]) -> str:
    """Returns a document that holds the tables, and needs no package."""
    lines = [r"\documentclass{article}", r"\begin{document}"]
    for table in tables:
        lines += [rf"\section*{{{table.title}}}", _escape_latex(table.caption)]
        parts = [table]
        if sum(len(rows) + 1 for rows in table.sections.values()) > _MAX_ROWS_PER_PAGE:
            parts = [table._replace(sections=dict([item])) for item in table.sections.items()]
        for part in parts:
            lines += [r"\par\medskip\noindent\makebox[\textwidth]{\small", render_latex(part) + "}"]
    return "\n".join([*lines, r"\end{document}", ""])


def _render_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    return _LATEX_ENCODER.unicode_to_latex(text)
