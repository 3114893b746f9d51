"""Step and time limits for training."""

import dataclasses
import math
import time
from collections.abc import Sequence

from jaxsure import devices
from jaxsure.errors import JaxsureError, require_count, require_positive


class SecondsFromFirstStep(float):
    """A time budget that excludes set-up and compilation, so that they can never exhaust it.

    Default budgets have this type. A plain float from a caller is a wall-clock limit.
    """


DEFAULT_SECONDS = SecondsFromFirstStep(60)


@dataclasses.dataclass(frozen=True)
class Budget:
    """A number of steps, or seconds counted from `started` unless `SecondsFromFirstStep`."""

    seconds: float | None = None
    steps: int | None = None
    started: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.steps is None:
            if self.seconds is None:
                object.__setattr__(self, "seconds", DEFAULT_SECONDS)
            require_positive("seconds", self.seconds or 0)
        elif self.seconds is None:
            require_count("steps", self.steps)
        else:
            raise JaxsureError("give seconds or steps, not both")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def excludes_setup(self) -> bool:
        return isinstance(self.seconds, SecondsFromFirstStep)

    @property
    def wall_clock_limit(self) -> float:
        """The value of `elapsed` by which training ends, or infinity if there is none."""
        return math.inf if self.seconds is None or self.excludes_setup else self.seconds

    def get_step_fraction(self, step: int, default: float) -> float:
        """Returns the fraction of the schedule before `step`, or `default` for a time budget."""
        return default if self.steps is None else min(step / self.steps, 1)

    def compute_schedule_fraction(
        self,
        step: int,
        setup_seconds: float,
        reserved_seconds: float,
        resumed_fraction: float = 0.0,
    ) -> float:
        """Returns the completed fraction of the schedule, by the primary host's clock.

        Args:
          step: The number of steps taken.
          setup_seconds: `elapsed` when compilation ended. The schedule spans the time after it.
          reserved_seconds: The time to leave for finishing.
          resumed_fraction: The fraction that was completed before an interruption.
        """
        if self.seconds is None:
            return self.get_step_fraction(step, 1)
        duration = self.seconds - reserved_seconds - (0 if self.excludes_setup else setup_seconds)
        fraction = 1.0
        if duration > 0:
            fraction = min(resumed_fraction + (self.elapsed - setup_seconds) / duration, 1)
        return devices.broadcast_from_primary(fraction)

    def allocate_round(
        self, round_fractions: Sequence[float], reserved_seconds: float, steps_taken: int
    ) -> Budget:
        """Returns the budget of the next round of a run, starting now.

        Args:
          round_fractions: The fractions of the whole run that the next and each later round take.
          reserved_seconds: The part of a wall-clock limit to leave for work between later rounds.
          steps_taken: The steps of the earlier rounds.
        """
        fraction = round_fractions[0] / sum(round_fractions)
        if self.steps is not None:
            return Budget(steps=max(round(fraction * (self.steps - steps_taken)), 1))
        assert self.seconds is not None
        if self.excludes_setup:
            return Budget(SecondsFromFirstStep(round_fractions[0] * self.seconds))
        return Budget(
            seconds=max(fraction * (self.seconds - self.elapsed - reserved_seconds), 1e-3)
        )

    def require_time_left(self) -> None:
        """Raises JaxsureError if set-up used the whole limit, leaving the network untrained."""
        if (
            self.seconds is not None
            and devices.broadcast_from_primary(self.elapsed) >= self.wall_clock_limit
        ):
            raise JaxsureError(
                f"{self.seconds:g} seconds leave no time to train, as set-up took "
                f"{self.elapsed:.1f}; allow more"
            )
