"""Noise estimates for many small images, from running the estimator on only a few."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jaxsure.data.layout import Frame
from jaxsure.errors import JaxsureError
from jaxsure.noise.estimation.agreement import reconcile_fits
from jaxsure.noise.models.description import NoiseFit

# This many evenly spaced images are always estimated, to detect several noise types at one level.
_ANCHOR_COUNT = 16


def estimate_batch(
    images: Sequence[Frame], estimate: Callable[[list[Frame]], NoiseFit]
) -> list[NoiseFit | None]:
    """Returns a fit for each image, or None where `estimate` raises JaxsureError.

    The images are sorted by the amplitude of their finest detail. An interval whose end points
    agree takes the fit of its first image, and any other interval is bisected. The cost therefore
    grows with the number of noise types, and an outlier image is still estimated individually.
    """
    if not images:
        return []
    order = sorted(range(len(images)), key=lambda index: _compute_sort_key(images[index]))

    @functools.cache
    def estimate_at(rank: int) -> NoiseFit | None:
        with contextlib.suppress(JaxsureError):
            return estimate([images[order[rank]]])
        return None

    def estimate_interval(start: int, stop: int) -> list[NoiseFit | None]:
        if stop - start == 1 or _are_equivalent(estimate_at(start), estimate_at(stop)):
            return [estimate_at(start)] * (stop - start)
        middle = (start + stop) // 2
        return estimate_interval(start, middle) + estimate_interval(middle, stop)

    anchors = np.unique(np.linspace(0, len(images) - 1, _ANCHOR_COUNT).astype(int)).tolist()
    fits = [fit for ends in itertools.pairwise(anchors) for fit in estimate_interval(*ends)]
    fits.append(estimate_at(anchors[-1]))
    return [fits[rank] for rank in np.argsort(order)]


def _compute_sort_key(image: Frame) -> tuple[int, str, float]:
    with np.errstate(invalid="ignore"):
        detail = np.abs(np.diff(np.diff(image.astype(float), axis=0), axis=1))
    detail = detail[np.isfinite(detail)]
    return image.shape[2], image.dtype.str, float(np.median(detail)) if len(detail) else 0.0


def _are_equivalent(first: NoiseFit | None, second: NoiseFit | None) -> bool:
    if first is None or second is None:
        return first is second
    has_noise = bool(first.noisy_channels)
    if has_noise != bool(second.noisy_channels) or len(first.channels) != len(second.channels):
        return False
    return not has_noise or reconcile_fits(first, second).has_same_models(first)
