"""The training set: the sampled crops of each stack, their noise, and the noise they share."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsure.noise.estimation.blocks import sample_blocks
from jaxsure.noise.estimation.frame_correlation import is_scene_shared
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.estimation.resolution import (
    describe_low_level,
    is_level_below_estimate,
    resolve_noise,
)
from jaxsure.noise.models.description import NoiseFit
from jaxsure.training.reservoir import Crop, Reservoir

# The noise counts as white and Gaussian if this fraction of the pixels have such noise, since the
# estimator misclassifies a few images in any set.
_MIN_WHITE_FRACTION = 0.7


class StackSample(NamedTuple):
    """The crops of one stack, and their noise."""

    crops: list[Crop]
    fit: NoiseFit

    @property
    def pixel_count(self) -> int:
        return sum(crop.pixels[..., 0].size for crop in self.crops)


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """The crops that have noise to train on, and that noise.

    Attributes:
      fit: The noise of most of the data, estimated jointly.
      stacks: The stacks that have noise. One that disagrees with `fit`, as in a directory of mixed
        images, has a separate fit.
      excluded_count: The number of stacks that have no noise, or contradict the caller's options.
      level_note: The message for a given level that is below the estimate for most of the data.
    """

    fit: NoiseFit
    stacks: list[StackSample]
    excluded_count: int
    level_note: str = ""

    @classmethod
    def from_reservoir(cls, reservoir: Reservoir, options: NoiseOptions) -> TrainingSet:
        crops_by_stack = collections.defaultdict(list)
        for crop in reservoir.crops:
            crops_by_stack[crop.stack_index].append(crop)
        estimates, level_note = _select_estimates(reservoir.estimates, crops_by_stack, options)
        samples = [
            StackSample(crops, estimates[index])
            for index, crops in crops_by_stack.items()
            if index in estimates
        ]
        if len(crops_by_stack) == 1 and samples:
            stacks = _resolve_stacks(samples, options, None)
            fit = stacks[0].fit
        else:
            fit = _fit_jointly(_select_majority_format(reservoir.crops), options)
            stacks = _resolve_stacks(samples, options, fit)
            if median_fit := _find_replacement_fit(fit, stacks):
                fit, stacks = median_fit, _resolve_stacks(samples, options, median_fit)
        noisy_stacks = [stack for stack in stacks if stack.fit.noisy_channels]
        return cls(fit, noisy_stacks, len(crops_by_stack) - len(noisy_stacks), level_note)

    @property
    def crops(self) -> list[Crop]:
        return [crop for stack in self.stacks for crop in stack.crops]

    @property
    def pixel_count(self) -> int:
        return _count_pixels(self.stacks)

    @property
    def mismatched_count(self) -> int:
        """The number of stacks that have a separate fit."""
        return sum(not stack.fit.has_same_models(self.fit) for stack in self.stacks)

    @property
    def non_white_reason(self) -> str:
        """How the noise differs from white Gaussian noise; "" if most of it does not."""
        non_white = [stack for stack in self.stacks if stack.fit.departure]
        if _count_pixels(non_white) <= (1 - _MIN_WHITE_FRACTION) * self.pixel_count:
            return ""
        return self.fit.departure or non_white[0].fit.departure

    @property
    def correlation_radii(self) -> tuple[int, int]:
        """The row and column lags that cover the correlation in 90% of the stacks."""
        radii = [stack.fit.reach for stack in self.stacks] or [(0, 0)]
        rows, columns = np.quantile(radii, 0.9, axis=0, method="higher")
        return int(rows), int(columns)

    def describe(self) -> str:
        parts = [self.fit.describe()]
        if mismatched_count := self.mismatched_count:
            parts.append(f"{mismatched_count} file(s) have different noise")
        if self.excluded_count and self.stacks:
            parts.append(f"{self.excluded_count} excluded from training")
        return "; ".join(parts)

    def filter_stacks(self, predicate: Callable[[NoiseFit], bool]) -> TrainingSet:
        """Returns the subset of stacks whose noise satisfies `predicate`."""
        stacks = [stack for stack in self.stacks if predicate(stack.fit)]
        return TrainingSet(self.fit, stacks, self.excluded_count + len(self.stacks) - len(stacks))

    def has_redundant_frames(self) -> bool:
        """Returns whether adjacent frames show the same scene under independent noise."""
        if any(crop.neighbours is None for crop in self.crops):
            return False
        crops, fit = max(self.stacks, key=lambda stack: stack.pixel_count)
        index = fit.channels.index(fit.noisy_channels[0])
        pairs = [
            np.stack([crop.pixels[..., index], crop.neighbours[..., index, 1]], -1)
            for crop in crops[:: len(crops) // 32 + 1]
            if crop.neighbours is not None
        ]
        return is_scene_shared(sample_blocks(pairs, 1024), fit.channels[index])


def _count_pixels(stacks: list[StackSample]) -> int:
    return sum(stack.pixel_count for stack in stacks)


def _select_estimates(
    estimates: dict[int, NoiseFit], crops_by_stack: dict[int, list[Crop]], options: NoiseOptions
) -> tuple[dict[int, NoiseFit], str]:
    """Returns the estimates of the stacks to train on, and any note on the given level.

    Stacks whose noise exceeds the given level are dropped if they are a minority. Otherwise the
    level is taken as intended.
    """
    estimates = {index: estimates[index] for index in crops_by_stack if index in estimates}
    noisier = [index for index, fit in estimates.items() if is_level_below_estimate(options, fit)]
    if 2 * len(noisier) <= len(estimates):
        return {index: estimates[index] for index in estimates.keys() - noisier}, ""
    frames = [crop.pixels for crop in crops_by_stack[noisier[0]]]
    return estimates, describe_low_level(options, estimates[noisier[0]], frames)


def _resolve_stacks(
    samples: list[StackSample], options: NoiseOptions, shared: NoiseFit | None
) -> list[StackSample]:
    """Replaces each stack's estimate with the result of `resolve_noise`."""
    resolved: dict[int, NoiseFit] = {}  # By identity, since many small stacks share one estimate.
    for crops, estimate in samples:
        if id(estimate) not in resolved:
            frames = [crop.pixels for crop in crops]
            stack_options = options.bind_layout(crops[0].is_rgb)
            resolved[id(estimate)] = resolve_noise(stack_options, frames, shared, estimate)
    return [StackSample(crops, resolved[id(estimate)]) for crops, estimate in samples]


def _select_majority_format(crops: list[Crop]) -> list[Crop]:
    """Returns the crops whose channel count, dtype and RGB layout have the most values."""
    groups = collections.defaultdict(list)
    for crop in crops:
        groups[crop.pixels.shape[2], crop.pixels.dtype.name, crop.is_rgb].append(crop)
    return max(groups.values(), key=lambda group: sum(crop.pixels.size for crop in group))


def _fit_jointly(crops: list[Crop], options: NoiseOptions) -> NoiseFit:
    fit = resolve_noise(options.bind_layout(crops[0].is_rgb), [crop.pixels for crop in crops])
    if all(crop.pixels.shape == crop.frame_shape for crop in crops):
        return fit
    # The spatial factor refers to positions within the crops, and not within their frames.
    return fit.replace_channels(
        dataclasses.replace(channel, curve=channel.curve and channel.curve.replace(place=None))
        for channel in fit.channels
    )


def _find_replacement_fit(joint_fit: NoiseFit, stacks: list[StackSample]) -> NoiseFit | None:
    """Returns the fit of median level if most noisy pixels disagree with `joint_fit`.

    It returns None if most pixels are clean, so that a few noisy files do not define their noise.
    """
    noisy_stacks = [stack for stack in stacks if stack.fit.noisy_channels]
    agreeing_stacks = [stack for stack in stacks if stack.fit.has_same_models(joint_fit)]
    noisy_count = _count_pixels(noisy_stacks)
    if 2 * _count_pixels(agreeing_stacks) < noisy_count and 2 * noisy_count > _count_pixels(stacks):
        return sorted(noisy_stacks, key=lambda stack: stack.fit.sigma)[len(noisy_stacks) // 2].fit
    return None
