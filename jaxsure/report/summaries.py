"""The keys of a job's JSON report that the page and the verdicts read.

Every key of `Summary` is optional: each command writes a subset, and a resumed job includes
entries from the journal of an earlier release.
"""

from typing import TypedDict


class VerificationSummary(TypedDict, total=False):
    status: str
    message: str


class CorrectionSummary(TypedDict):
    message: str


class HistoryEntry(TypedDict):
    step: int
    held_out_mse: float


class RetentionSummary(TypedDict):
    """See `assessment.retention.RetentionCurve`. `biased_below` is None for no upper bound."""

    kind: str
    channel: int
    spot_sigma: float
    gain: float
    fluxes: list[float]
    retained: list[float]
    standard_errors: list[float]
    biased_below: float | None
    biased_below_photons: float | None


class GainSummary(TypedDict):
    """See `assessment.comparison.ModelGain`."""

    mse_reduction: float
    interval: list[float]
    decibels: float | None
    interval_decibels: list[float] | None
    is_better: bool
    is_worse: bool


class Summary(TypedDict, total=False):
    """The report of a whole job, of one file in it, or of one channel of that file."""

    sigma: float
    predicted_mse: float | None
    predicted_mse_interval: list[float] | None
    no_prediction: str | None
    level_note: str | None
    gain_over_bundled: GainSummary | None
    # One denoised file.
    input: str
    removed_rms: float
    lost_detail: float
    verification: VerificationSummary
    noise: str
    channels: list[Summary]
    retention: list[RetentionSummary]
    # A denoising job.
    files: list[Summary]
    failed: list[str]
    # A reconstruction.
    solver: str
    held_out_error: float | None
    baseline_error: float | None
    warning: str | None
    corrections: list[CorrectionSummary]
    # A training run.
    steps: int
    history: list[HistoryEntry]
