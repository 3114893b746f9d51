"""The progress bar of a long run."""

import math
import sys
import threading
from typing import Self

import tqdm

from jaxsure import devices
from jaxsure.training.budget import Budget

_NOMINAL_PEAKS = (1.0, 255.0, 4095.0, 65535.0)
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 10


def compute_psnr(mse: float, peak: float) -> float:
    """Returns the PSNR in dB, or NaN if `mse`, which may be an estimate, is not positive."""
    return 10 * math.log10(peak**2 / mse) if mse > 0 else math.nan


def infer_nominal_peak(low: float, high: float, sigma: float) -> float:
    """Returns the likely white level of noisy data from `low` to `high`, or else their range."""
    signal_maximum = max(high - 6 * sigma, high / 2)
    return next(
        (peak for peak in _NOMINAL_PEAKS if signal_maximum <= peak <= 16 * high), high - low
    )


class _SingleProcessBar(tqdm.tqdm):
    # tqdm's default lock is a multiprocessing one, whose tracker process outlives an abrupt exit.
    _lock = threading.RLock()


class ProgressBar:
    """Shows the completed fraction, the remaining time and the estimated error.

    Args:
      budget: The run's clock and its time limit.
      peak: The peak for showing the error as a PSNR; None shows it as an RMS value.
      enabled: Whether to show anything. Only the primary process ever does.
      title: A line to print above the bar.
      delay_seconds: The time from the first `update` until the bar appears. A run that fails in
        its first steps then prints only its error.
    """

    def __init__(
        self,
        budget: Budget,
        peak: float | None,
        enabled: bool,
        title: str = "",
        delay_seconds: float = 0.5,
    ) -> None:
        self._budget, self._peak = budget, peak
        self._enabled = enabled and devices.is_primary_process()
        self._title, self._delay_seconds = title, delay_seconds
        self._first_update_seconds: float | None = None
        self._bar: tqdm.tqdm | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            if error_type is None:
                self._bar.update(100 - self._bar.n)
            self._bar.close()

    def update(self, step: int | None, fraction: float, mse: float) -> None:
        """`step` is None outside training. An `mse` that is not positive is not shown."""
        elapsed = self._budget.elapsed
        if self._first_update_seconds is None:
            self._first_update_seconds = elapsed
        active_seconds = elapsed - self._first_update_seconds
        is_delayed = active_seconds < self._delay_seconds and fraction < 1
        if not self._enabled or fraction < 1e-6 or is_delayed:
            return
        remaining_seconds = active_seconds * (1 - fraction) / fraction
        if step is not None:
            remaining_seconds = min(
                remaining_seconds, max(self._budget.wall_clock_limit - elapsed, 0)
            )
        status = self._format_status(step, remaining_seconds, mse)
        if self._bar is None:
            self._bar = self._open_bar(status)
        self._bar.set_description_str(status, refresh=False)
        self._bar.update(int(100 * fraction) - self._bar.n)

    def _format_status(self, step: int | None, remaining_seconds: float, mse: float) -> str:
        parts = [] if step is None else [f"step {step}"]
        parts.append(f"{tqdm.tqdm.format_interval(remaining_seconds)} left")
        if mse > 0 and self._peak:
            psnr = compute_psnr(mse, self._peak)
            parts.append(f"estimated PSNR {psnr:.2f} dB (peak {self._peak:.5g})")
        elif mse > 0:
            parts.append(f"estimated RMS error {mse**0.5:.4g}")
        return ", ".join(parts)

    def _open_bar(self, status: str) -> tqdm.tqdm:
        if self._title:
            print(self._title, file=sys.stderr)
        return _SingleProcessBar(
            desc=status,
            total=100,
            bar_format="{percentage:3.0f}%|{bar:20}| {desc}",
            mininterval=_TERMINAL_REFRESH_SECONDS
            if sys.stderr.isatty()
            else _LOG_FILE_REFRESH_SECONDS,
            miniters=0,
        )
