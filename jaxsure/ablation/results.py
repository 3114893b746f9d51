"""An ablation's records as data frames, and their statistics over seeds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.stats

from jaxsure.ablation.grid import Condition, Method
from jaxsure.ablation.labels import format_condition, format_method
from jaxsure.ablation.sweep import Record

METRICS = {
    "value": ("squared_error", "bias", "variance", "coverage", "seconds"),
    "gradient": ("squared_bias", "variance", "probe_variance"),
    "training": ("psnr", "steps", "seconds"),
    "ldamp": ("psnr", "steps", "seconds"),
}
CONFIDENCE = 0.95
# "condition" and "method" are labels for the fields of `Condition` and `Method`.
_SETTING_COLUMNS = ["study", "condition", "method", *Condition._fields, *Method._fields, "budget"]


def build_results(records: Sequence[Record]) -> pd.DataFrame:
    """Returns one row for each run: its settings, its seed, its metrics and any failure."""
    metrics = dict.fromkeys(name for record in records for name in METRICS[record["study"]])
    rows = [record | _get_labels(record) for record in records]
    results = pd.DataFrame(rows, columns=[*_SETTING_COLUMNS, "seed", *metrics, "failure"])
    return results.astype(dict.fromkeys(metrics, float) | {"probes": "Int64"})


def build_curves(records: Sequence[Record]) -> pd.DataFrame:
    """Returns one row for each point of each training curve."""
    rows = [
        record | _get_labels(record) | point
        for record in records
        for point in record.get("curve", ())
    ]
    return pd.DataFrame(rows, columns=[*_SETTING_COLUMNS, "seed", *METRICS["training"]])


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """Returns one row for each metric of each method, under each condition and budget.

    Its columns are the settings, and:
      metric, mean, sem: The metric's name, its mean over seeds and the standard error of that.
      seed_count, failure_count: The runs that have the metric, and those that failed.
      baseline: The first method of the group.
      difference, ci_low, ci_high: The mean difference from the baseline, paired by seed, and its
        Student interval at `CONFIDENCE`. The interval is NaN for a single seed.
    """
    rows = []
    for _, group in results.groupby(["study", "condition", "budget"], sort=False, dropna=False):
        baseline_name = group["method"].iloc[0]
        baseline = group[group["method"] == baseline_name].set_index("seed")
        for method_name, runs in group.groupby("method", sort=False):
            settings = runs.iloc[0][_SETTING_COLUMNS].to_dict()
            for metric in METRICS[settings["study"]]:
                samples = runs.set_index("seed")[metric]
                row = settings | {
                    "metric": metric,
                    "mean": samples.mean(),
                    "sem": samples.sem(),
                    "seed_count": samples.count(),
                    "failure_count": runs["failure"].count(),
                    "baseline": baseline_name,
                }
                differences = samples - baseline[metric]
                if method_name == baseline_name:
                    differences = differences.iloc[:0]
                rows.append(row | _compute_interval(differences))
    return pd.DataFrame(rows)


def _compute_interval(differences: pd.Series) -> dict[str, float]:
    mean, margin = differences.mean(), np.nan
    if differences.count() > 1:
        quantile = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, differences.count() - 1)
        margin = quantile * differences.sem()
    return {"difference": mean, "ci_low": mean - margin, "ci_high": mean + margin}


def _get_labels(record: Record) -> dict[str, str]:
    return {
        "condition": format_condition(Condition(*map(record.__getitem__, Condition._fields))),
        "method": format_method(Method(*map(record.__getitem__, Method._fields))),
    }
