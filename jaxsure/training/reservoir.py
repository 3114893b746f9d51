"""Reservoir sampling: a bounded sample of a data set of any size, taken in one pass."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real, UInt32

from jaxsure.data.holdout import Holdout
from jaxsure.data.layout import Frame, Stack
from jaxsure.data.scratch import create_mapped_array
from jaxsure.data.stacks import compute_channel_means, compute_digest
from jaxsure.data.tiling import Region, plan_tiles
from jaxsure.errors import JaxsureError
from jaxsure.noise.estimation.batch import estimate_batch
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.estimation.resolution import estimate_noise
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.stack import NoisyStack

# Values beyond this count are stored in temporary files.
MAX_VALUES_IN_MEMORY = 2**24
# Large enough that few patches touch a crop's edge, and small enough to subsample a large frame.
_CROP_SIZE = 512
_FILE_BYTES = 2**28
# After this many stacks, those that consist of one crop have their noise estimated as a batch.
_MAX_INDIVIDUAL_ESTIMATES = 32


class Crop(NamedTuple):
    """Part of a preprocessed frame, in the data's units and dtype.

    Attributes:
      stack_index: The index of its stack.
      window: Its region within the frame.
      frame_shape, mean, digest: The shape, channel means and digest of the whole frame.
      holdout_phase: The phase of the frame's held-out blocks.
      is_rgb: Whether its stack's layout declares red, green and blue channels.
      pixels: Its values.
      neighbours: The same region of the previous and next frame, if those may be used.
      clean: Its ground truth, for the supervised baseline.
    """

    stack_index: int
    window: Region
    frame_shape: tuple[int, ...]
    mean: Float[np.ndarray, " channels"]
    digest: int
    holdout_phase: int
    is_rgb: bool
    pixels: Frame
    neighbours: Real[np.ndarray, "height width channels 2"] | None
    clean: Frame | None


class ArrayStore:
    """Copies arrays into memory or, if `is_file_backed`, into memory-mapped temporary files."""

    def __init__(self, is_file_backed: bool) -> None:
        self._is_file_backed = is_file_backed
        self._free_bytes = np.empty(0, np.uint8)

    def add(self, array: np.ndarray | None) -> np.ndarray:
        """Returns a contiguous copy of `array`. None is passed through."""
        if array is None:
            return None
        if not self._is_file_backed:
            return np.array(array, order="C")
        aligned_size = array.nbytes + -array.nbytes % 16
        if aligned_size > len(self._free_bytes):
            file_size = max(aligned_size, _FILE_BYTES)
            self._free_bytes = create_mapped_array((file_size,), np.dtype(np.uint8))
        copy = np.asarray(self._free_bytes[: array.nbytes]).view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._free_bytes = self._free_bytes[aligned_size:]
        return copy


class _CropSampler:
    """Retains the crops of highest random priority, which are a uniform sample of all so far."""

    def __init__(self, max_values: int) -> None:
        self._max_values, self._value_count = max_values, 0
        self._heap: list[tuple[float, int, Crop]] = []
        self._arrival_order = itertools.count()
        self._memory_store, self._file_store = ArrayStore(False), ArrayStore(True)

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def crops(self) -> list[Crop]:
        """The retained crops, in the order of the data."""
        return [crop for _, _, crop in sorted(self._heap, key=lambda entry: entry[1])]

    @property
    def store(self) -> ArrayStore:
        """The store for arrays that are derived from the retained crops."""
        return self._file_store if self._value_count > MAX_VALUES_IN_MEMORY else self._memory_store

    def accepts(self, priority: float, value_count: int) -> bool:
        has_room = self._value_count + value_count <= self._max_values
        return has_room or not self._heap or priority >= self._heap[0][0]

    def add(self, priority: float, crop: Crop) -> None:
        """Copies the arrays of `crop`, and evicts the crops of lowest priority that do not fit."""
        is_memory_full = self._max_values > MAX_VALUES_IN_MEMORY <= self._value_count
        store = self._file_store if is_memory_full else self._memory_store
        crop = crop._replace(
            pixels=store.add(crop.pixels),
            neighbours=store.add(crop.neighbours),
            clean=store.add(crop.clean),
        )
        heapq.heappush(self._heap, (priority, next(self._arrival_order), crop))
        self._value_count += crop.pixels.size
        while self._value_count > self._max_values and len(self._heap) > 1:
            self._value_count -= heapq.heappop(self._heap)[2].pixels.size


@dataclasses.dataclass(frozen=True)
class Reservoir:
    """Crops sampled uniformly from some stacks: all of them, if they fit.

    Attributes:
      crops: The sample, in the order of the data.
      digests: The digest of every frame, sampled or not, and of any clean frame.
      estimates: The noise by stack index, except where it contradicts the caller's options.
      estimation_seconds: The time that those estimates took.
      store: The store for arrays that are derived from the crops.
    """

    crops: list[Crop]
    digests: UInt32[np.ndarray, " frames"]
    estimates: dict[int, NoiseFit]
    estimation_seconds: float
    store: ArrayStore

    @classmethod
    def from_stacks(
        cls,
        stacks: Iterable[NoisyStack],
        limit: int = MAX_VALUES_IN_MEMORY,
        seed: int = 0,
        slices: bool | None = False,
        clean: Iterable[Stack] | None = None,
    ) -> Reservoir:
        """Samples up to `limit` values.

        Args:
          stacks: The noisy data, which are iterated once.
          limit: The maximum number of values in the crops.
          seed: Seeds the sample.
          slices: Whether crops include their neighbouring frames. If None, only in Z or T stacks.
          clean: The ground truth of each stack, for the supervised baseline.
        """
        rng, sampler = np.random.default_rng([seed, 3]), _CropSampler(limit)
        clean_frames = itertools.chain.from_iterable(clean or ())
        digests, estimates, deferred_indices, seconds = [], {}, set(), 0.0
        for stack_index, stack in enumerate(stacks):
            windows = [tile.target for tile in plan_tiles(stack.shape, 0, 1, _CROP_SIZE)]
            has_neighbours = stack.layout.is_sequential if slices is None else slices
            is_sampled = False
            for frame_index, frame in enumerate(stack):
                truth = next(clean_frames, None)
                if clean is not None and np.shape(truth) != frame.shape:
                    raise _make_mismatch_error()
                mean, digest = compute_channel_means(frame), compute_digest(frame)
                digests += [digest] if truth is None else [digest, compute_digest(truth)]
                phase = Holdout.compute_phase(frame)
                for window, priority in zip(windows, rng.random(len(windows)), strict=True):
                    if not sampler.accepts(priority, frame[window].size):
                        continue
                    neighbours = None
                    if has_neighbours:
                        pair = stack.get_neighbours(frame_index)
                        neighbours = np.stack([neighbour[window] for neighbour in pair], -1)
                    crop = Crop(
                        stack_index,
                        window,
                        frame.shape,
                        mean,
                        int(digest),
                        phase,
                        stack.is_rgb,
                        frame[window],
                        neighbours,
                        None if truth is None else truth[window],
                    )
                    sampler.add(priority, crop)
                    is_sampled = True
            if stack_index >= _MAX_INDIVIDUAL_ESTIMATES and len(stack) == len(windows) == 1:
                deferred_indices.add(stack_index)
            elif is_sampled:
                start = time.monotonic()
                with contextlib.suppress(JaxsureError):  # Denoising that stack raises it again.
                    estimates[stack_index] = stack.estimate
                seconds += time.monotonic() - start
            if len(estimates) > 2 * len(sampler):  # Most belong to stacks that have been evicted.
                retained = {crop.stack_index for crop in sampler.crops}
                estimates = {index: estimates[index] for index in estimates.keys() & retained}
        if not (crops := sampler.crops):
            raise JaxsureError("there are no images")
        if next(clean_frames, None) is not None:
            raise _make_mismatch_error()
        start = time.monotonic()
        deferred_crops = [crop for crop in crops if crop.stack_index in deferred_indices]
        estimates |= _estimate_crops(deferred_crops, stack.options)
        seconds += time.monotonic() - start
        return cls(crops, np.array(digests), estimates, seconds, sampler.store)


def _estimate_crops(crops: list[Crop], options: NoiseOptions) -> dict[int, NoiseFit]:
    """Returns the estimates, by stack index, of stacks that each consist of one crop."""
    estimates: dict[int, NoiseFit] = {}
    for is_rgb in (False, True):
        group = [crop for crop in crops if crop.is_rgb == is_rgb]
        estimate = functools.partial(estimate_noise, options.bind_layout(is_rgb))
        fits = estimate_batch([crop.pixels for crop in group], estimate)
        estimates |= {crop.stack_index: fit for crop, fit in zip(group, fits, strict=True) if fit}
    return estimates


def _make_mismatch_error() -> JaxsureError:
    return JaxsureError("the clean images must match the noisy ones in number, order and shape")
