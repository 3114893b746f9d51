"""Verifying the residual of a pass over a stack, and falling back if it contains signal."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxsure.assessment import residual_checks
from jaxsure.assessment.residual_checks import CHECKS, TOLERANCES, CropStatistics
from jaxsure.data.stacks import compute_digest
from jaxsure.errors import warn_user
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.inference.fallback import Fallback
from jaxsure.noise.estimation import white_floor
from jaxsure.noise.models.description import NoiseFit

# From the best to the worst.
STATUSES = ("passed", "unverified", "fallback", "failed")
# Frames are compared at this distance, beyond the reach of interpolation between slices.
FRAME_LAG = 4
# A fallback that leaves white noise at over this fraction of its level would change too little.
_MAX_FALLBACK_RATIO = 0.9
# The quantisation step is read from about this many values.
_STEP_SAMPLE_COUNT = 1024

# The indices of channels that are denoised jointly, and so verified by their mean.
type ChannelGroup = tuple[int, ...]


class Verification(NamedTuple):
    """The outcome of testing the residual, without the estimate of the noise.

    Attributes:
      status: "passed"; "unverified" if the checks cannot decide; "fallback" if one failed and the
        result was made again for white noise; or "failed" if the result itself fails a check.
      failed_checks: The names of the checks that failed in either pass.
      message: What failed and what was done about it. Or why the checks cannot decide.
    """

    status: str = "unverified"
    failed_checks: tuple[str, ...] = ()
    message: str = ""

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"failed_checks": list(self.failed_checks)}


def select_worst(verifications: Iterable[Verification]) -> Verification:
    return max(verifications, key=lambda verification: STATUSES.index(verification.status))


def warn_if_failed(verification: Verification) -> None:
    if verification.failed_checks:
        warn_user(verification.message)


class _Evidence:
    """The statistics of one pass. It retains only one crop of the last few frames."""

    def __init__(self, denoiser: Denoiser, frame_lag: int) -> None:
        self._stack, self._frame_lag = denoiser.stack, frame_lag
        self._has_ripple = False
        # Bonferroni's correction keeps the rate of false alarms for a stack that of one frame.
        rate = TOLERANCES.false_alarm_rate / len(self._stack)
        self._tolerances = dataclasses.replace(TOLERANCES, false_alarm_rate=rate)
        self._crops = collections.defaultdict[tuple[int, ChannelGroup], list[CropStatistics]](list)
        self._recent = collections.defaultdict[ChannelGroup, list[tuple[np.ndarray, ...]]](list)
        self._pairs = collections.defaultdict[ChannelGroup, list[float | None]](list)

    def explain_inconclusive(self) -> str:
        """Returns why passing the checks would not verify this pass, or "" if it would."""
        if self._has_ripple:
            return "The checks cannot tell a ripple from periodic signal."
        if not self._crops:
            return "There are too few noisy pixels to test."
        if 2 * sum(map(residual_checks.may_be_texture, self._crops.values())) > len(self._crops):
            return "It lies over a much weaker white floor, so it may be a random texture."
        return ""

    def add(self, tile: TileResult) -> None:
        self._has_ripple |= tile.ripple_rms > 0
        pixels = self._stack[tile.frame_index][tile.region]
        contains_centre = all(
            span.start <= size // 2 < span.stop
            for span, size in zip(tile.region, self._stack.shape, strict=False)
        )
        for index, region in enumerate(white_floor.select_crops(pixels.shape)):
            for group in _get_channel_groups(tile.fit):
                noisy, output = (
                    _average_channels(image[region], group) for image in (pixels, tile.output)
                )
                residual = np.nan_to_num(noisy - output)
                if not residual.any() or (filled := white_floor.fill_crop(noisy)) is None:
                    continue
                # A ripple is periodic. Its removal is deliberate, and is reported by itself.
                if not tile.ripple_rms:
                    step = _estimate_quantisation_step(pixels[region][..., group[0]])
                    statistics = residual_checks.measure_crop(
                        filled, residual, tile.fit.reach, step, self._tolerances
                    )
                    self._crops[tile.frame_index, group].append(statistics)
                if self._frame_lag and contains_centre and index == 0:
                    self._compare_frames(group, filled, residual)

    def _compare_frames(self, group: ChannelGroup, noisy: np.ndarray, residual: np.ndarray) -> None:
        recent = self._recent[group]
        recent.append((noisy, residual))
        if len(recent) > self._frame_lag:
            earlier, earlier_residual = recent.pop(0)
            self._pairs[group].append(
                residual_checks.measure_repetition((earlier, noisy), (earlier_residual, residual))
            )

    def find_frame_failures(self) -> dict[tuple[int, ChannelGroup], list[str]]:
        """Returns the spatial checks that each tested frame and group fails, if any."""
        return {key: residual_checks.find_failed_checks(x) for key, x in self._crops.items()}

    def find_repeating_groups(self) -> dict[ChannelGroup, float]:
        """Returns the groups whose residual repeats in most pairs, each with its floor's scale."""
        failed = {
            group: [x for x in pairs if x is not None] for group, pairs in self._pairs.items()
        }
        return {
            group: min(float(np.median(scales)), 1.0)
            for group, scales in failed.items()
            if 2 * len(scales) > len(self._pairs[group])
        }


class Verifier:
    """Verifies the tiles of a pass as they are produced, so a good result needs no second pass.

    `run.verify_pass` drives it.

    Attributes:
      result: The outcome, once `iterate_attempts` is exhausted.
    """

    def __init__(self, denoiser: Denoiser, is_sample: bool = False) -> None:
        """With `is_sample`, a few frames, `FRAME_LAG` apart, decide for the whole stack."""
        self._denoiser, self.result = denoiser, Verification()
        layout = denoiser.stack.layout
        self._frame_lag, self._shares_outcome = 0, is_sample or bool(layout.linked_axes)
        if layout.linked_axes:
            run_length = len(layout.list_frame_sequences(layout.linked_axes[-1])[0])
            self._frame_lag = 1 if is_sample else min(FRAME_LAG, run_length - 1)
        self._evidence = _Evidence(denoiser, self._frame_lag)

    def add(self, tile: TileResult) -> None:
        self._evidence.add(tile)

    def iterate_attempts(self) -> Iterator[Denoiser]:
        """Yields the denoiser, and then its fallback if the tiles that were added fail a check."""
        yield self._denoiser
        if not (failed_checks := self._find_failed_checks()):
            reason = self._evidence.explain_inconclusive()
            self.result = Verification("unverified" if reason else "passed", (), reason)
            return
        fallback, frame_index = self._plan_fallback()
        frame = self._denoiser.stack[frame_index]
        noise = self._denoiser.noise
        estimate = noise.estimate_frame_noise(frame)
        white_fit = fallback.apply(estimate, frame)
        if not (self._allows_fallback() and _differs_materially(estimate, white_fit)):
            message = f"What was removed {_describe_checks(failed_checks)}, so it includes signal."
            if self._denoiser.stack.options.is_specified:
                message += " The noise that was given is used all the same; check it."
            self.result = Verification("failed", failed_checks, message)
            return
        self._denoiser = self._denoiser.replace_noise(noise.apply_fallback(fallback, frame))
        self._evidence = _Evidence(self._denoiser, self._frame_lag)
        yield self._denoiser
        message = self._describe_fallback(failed_checks, fallback, estimate, white_fit)
        if remaining := self._find_failed_checks():
            message += f" What was removed then still {_describe_checks(remaining)}."
        failed_checks = tuple(dict.fromkeys(failed_checks + remaining))
        self.result = Verification("failed" if remaining else "fallback", failed_checks, message)

    def _find_failed_checks(self) -> tuple[str, ...]:
        names = {name for names in self._evidence.find_frame_failures().values() for name in names}
        names |= {"repeats"} if self._evidence.find_repeating_groups() else set()
        return tuple(name for name in CHECKS if name in names)

    def _allows_fallback(self) -> bool:
        """A model or a kind of noise that the caller gave is never replaced."""
        options = self._denoiser.stack.options
        return not options.trust_sigma and (options.noise is None or options.kind == "gaussian")

    def _plan_fallback(self) -> tuple[Fallback, int]:
        """Returns the fallback for the evidence, and the index of a frame that it applies to."""
        stack, failures = self._denoiser.stack, self._evidence.find_frame_failures()
        repeating = self._evidence.find_repeating_groups()
        failed = [key for key, names in failures.items() if names]
        tested_counts = collections.Counter(group for _, group in failures)
        stack_channels = {channel for group in repeating for channel in group}
        for group, count in collections.Counter(group for _, group in failed).items():
            if count == len(stack) or (self._shares_outcome and 2 * count > tested_counts[group]):
                stack_channels.update(group)
        frame_channels = collections.defaultdict[int, frozenset[int]](frozenset)
        for frame, group in failed:
            if not stack_channels.issuperset(group):
                frame_channels[int(compute_digest(stack[frame]))] |= frozenset(group)
        scales = {channel: scale for group, scale in repeating.items() for channel in group}
        fallback = Fallback(
            frozenset(stack_channels), dict(frame_channels), scales, stack.options.sigma
        )
        return fallback, failed[len(failed) // 2][0] if failed else len(stack) // 2

    def _describe_fallback(
        self, checks: tuple[str, ...], fallback: Fallback, estimate: NoiseFit, white_fit: NoiseFit
    ) -> str:
        pairs = zip(estimate.channels, white_fit.channels, strict=True)
        replaced = {index: (old, new) for index, (old, new) in enumerate(pairs) if new is not old}
        old_sigma, new_sigma = (
            math.sqrt(np.mean([channel.sigma**2 for channel in channels]))
            for channels in zip(*replaced.values(), strict=True)
        )
        scope = ""
        if len(replaced) < len(estimate.channels):
            scope += f" in channel {', '.join(map(str, replaced))}"
        if not fallback.stack_channels:
            scope += f" in {len(fallback.frame_channels)} of {len(self._denoiser.stack)} frames"
        action = f"Fell back to the white floor, sigma {new_sigma:.3g}, from {old_sigma:.3g}"
        if fallback.sigma is not None:
            action = f"Fell back to white noise of the given sigma, {fallback.sigma:.4g}"
        return (
            f"The noise estimate failed verification{scope}: what it would remove "
            f"{_describe_checks(checks)}. {action}, so any correlated noise remains."
        )


def _differs_materially(estimate: NoiseFit, white_fit: NoiseFit) -> bool:
    return any(
        new is not old and (not old.is_white or new.sigma < _MAX_FALLBACK_RATIO * old.sigma)
        for old, new in zip(estimate.channels, white_fit.channels, strict=True)
    )


def _describe_checks(names: tuple[str, ...]) -> str:
    """Describes the first two failures, which suffice for a message."""
    return " and ".join(CHECKS[name] for name in names[:2])


def _get_channel_groups(fit: NoiseFit) -> list[ChannelGroup]:
    indices = tuple(range(len(fit.channels)))
    return [indices] if fit.colour else [(index,) for index in indices]


def _average_channels(image: np.ndarray, group: ChannelGroup) -> np.ndarray:
    """Returns the mean of the channels in `group`, in float64, with NaN where it is not finite."""
    with np.errstate(invalid="ignore"):
        mean = sum(image[..., index].astype(float) for index in group) / len(group)
    return np.where(np.isfinite(mean), mean, np.nan)


def _estimate_quantisation_step(plane: np.ndarray) -> float:
    stride = math.isqrt(plane.size // _STEP_SAMPLE_COUNT) or 1
    sample = plane[::stride, ::stride].astype(float)
    steps = np.diff(np.unique(sample[np.isfinite(sample)]))
    return float(steps.min()) if steps.size else 0.0
