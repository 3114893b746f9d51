"""The figures of each study, at the width of a page."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import LogFormatterSciNotation

from jaxsure.ablation.labels import BUDGET_LABELS
from jaxsure.ablation.results import CONFIDENCE

# Font type 42 embeds TrueType fonts, because publishers reject Type 3.
STYLE: dict[Any, object] = {
    "font.size": 9,
    "axes.titlesize": 9,
    "pdf.fonttype": 42,
    "axes.axisbelow": True,
}
_WIDTH_INCHES = 6.5
_MAX_LABEL_LENGTH = 36
# The Okabe-Ito colours, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = "os^vD"


class _Panel(NamedTuple):
    """One column of a dot plot. `is_paired` plots the difference from the baseline."""

    label: str
    metric: str
    budget: str | None = None
    is_paired: bool = False
    is_logarithmic: bool = False


def plot_summary(summary: pd.DataFrame, study: str) -> Figure:
    """Returns a dot plot with a block for each condition and a row for each method."""
    summary = summary[summary["study"] == study]
    panels = _select_panels(summary, study)
    conditions = list(summary.groupby("condition", sort=False))
    heights = [0.9 + 0.3 * group["method"].nunique() for _, group in conditions]
    figure, blocks = _create_blocks(heights, [condition for condition, _ in conditions])
    for block, (_, group) in zip(blocks, conditions, strict=True):
        methods = list(group["method"].unique())
        row_of_axes = block.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, panel in zip(row_of_axes, panels, strict=True):
            rows = group[group["metric"] == panel.metric]
            if panel.budget:
                rows = rows[rows["budget"] == panel.budget]
            _draw_dots(axes, rows.set_index("method").loc[methods], panel)
        labels = [textwrap.fill(method, _MAX_LABEL_LENGTH) for method in methods]
        row_of_axes[0].set_yticks(range(len(methods)), labels, parse_math=False)
        row_of_axes[0].set_ylim(len(methods) - 0.5, -0.5)
    return figure


def _select_panels(summary: pd.DataFrame, study: str) -> list[_Panel]:
    if study == "value":
        return [
            _Panel("Squared error of tr J / n", "squared_error", is_logarithmic=True),
            _Panel("Time per estimate (s)", "seconds", is_logarithmic=True),
        ]
    if study == "gradient":
        return [
            _Panel("Squared bias", "squared_bias"),
            _Panel("Variance", "variance", is_logarithmic=True),
        ]
    budgets = summary["budget"].unique()
    if summary["method"].nunique() == 1:
        return [_Panel(f"PSNR at {BUDGET_LABELS[name]} (dB)", "psnr", name) for name in budgets]
    interval = f",\nwith {CONFIDENCE:.0%} interval" if summary["ci_low"].notna().any() else ""
    return [
        _Panel(f"ΔPSNR at {BUDGET_LABELS[name]} (dB){interval}", "psnr", name, is_paired=True)
        for name in budgets
    ]


def _draw_dots(axes: Axes, rows: pd.DataFrame, panel: _Panel) -> None:
    positions = np.arange(len(rows))
    centres, margins = rows["mean"].to_numpy(), rows["sem"].to_numpy()
    notes = np.where(np.isnan(centres), "failed", "").astype(object)
    if panel.is_paired:
        centres = rows["difference"].to_numpy()
        margins = (rows["ci_high"] - rows["difference"]).to_numpy()
        axes.axvline(0, color="0.4", linewidth=0.8)
        if not notes[0]:
            notes[0] = f"baseline: {rows['mean'].iloc[0]:.2f} dB"
    if panel.is_logarithmic:
        notes[centres == 0] = "zero"
        centres = np.where(centres > 0, centres, np.nan)
    axes.locator_params(axis="x", nbins=4)
    axes.errorbar(centres, positions, xerr=margins, fmt="o", color=_COLOURS[0], ms=4, capsize=2)
    if panel.is_logarithmic and np.isfinite(centres).any():
        axes.set_xscale("log")
        # Whole decades always give at least two labelled ticks.
        axes.set_xlim(
            10 ** np.floor(np.log10(np.nanmin(centres) / 1.2)),
            10 ** np.ceil(np.log10(np.nanmax(centres) * 1.2)),
        )
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    for position in np.flatnonzero(notes):
        axes.text(
            0.03,
            position,
            notes[position],
            transform=axes.get_yaxis_transform(),
            verticalalignment="center",
            color="0.35",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
        )
    axes.set_xlabel(panel.label)
    axes.grid(color="0.9")


def plot_curves(curves: pd.DataFrame) -> Figure:
    """Returns the mean test PSNR of the equal-step runs against steps and time, ± its error."""
    curves = curves[(curves["budget"] == "steps") & (curves["steps"] > 0)]
    methods = curves["method"].unique()
    styles = dict(zip(methods, itertools.cycle(itertools.product(_LINE_STYLES, _COLOURS))))
    markers = dict(zip(methods, itertools.cycle(_MARKERS)))
    conditions = list(curves.groupby("condition", sort=False))
    heights = [2.6 + 0.1 * group["method"].nunique() for _, group in conditions]
    figure, blocks = _create_blocks(heights, [condition for condition, _ in conditions])
    for block, (_, group) in zip(blocks, conditions, strict=True):
        step_axes, time_axes = block.subplots(1, 2, sharey=True)
        for method, runs in group.groupby("method", sort=False):
            points = runs.groupby("steps")
            means, errors = points["psnr"].mean(), points["psnr"].sem()
            line_style, colour = styles[method]
            for axes, x in ((step_axes, means.index), (time_axes, points["seconds"].mean())):
                axes.plot(x, means, line_style, color=colour, marker=markers[method], ms=3)
                axes.fill_between(x, means - errors, means + errors, color=colour, alpha=0.2, lw=0)
        step_axes.set(xlabel="Training steps", ylabel="Test PSNR (dB)")
        time_axes.set(xlabel="Training time (s)", xscale="log")
        time_axes.xaxis.set_major_formatter(_PlainLogFormatter())
        time_axes.xaxis.set_minor_formatter(_PlainLogFormatter(minor_thresholds=(1, 0.4)))
        for axes in (step_axes, time_axes):
            axes.grid(color="0.9")
        labels = group["method"].unique()
        legend = block.legend(
            step_axes.lines, labels, loc="outside lower center", ncols=2, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


class _PlainLogFormatter(LogFormatterSciNotation):
    """Labels the same ticks as its base class, with plain decimals."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return super().__call__(x, pos) and f"{x:g}"


def _create_blocks(
    heights: Sequence[float], titles: Sequence[str]
) -> tuple[Figure, list[FigureBase]]:
    """Returns a figure and its titled subfigures, whose `heights` are in inches."""
    figure = Figure((_WIDTH_INCHES, sum(heights)), layout="constrained")
    blocks = list(figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0])
    for block, title in zip(blocks, titles, strict=True):
        block.suptitle(title, fontsize="medium", fontweight="bold", parse_math=False)
    return figure, blocks
