"""Denoising a movie or a volume in overlapping windows of neighbouring frames."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, PyTree

from jaxsure.data.stacks import compute_channel_means
from jaxsure.data.tiling import Tile
from jaxsure.divergence import Estimator
from jaxsure.inference.batching import map_plane_groups
from jaxsure.inference.denoiser import TileResult
from jaxsure.inference.model import Model
from jaxsure.inference.multiframe.block import Block, Frames
from jaxsure.inference.multiframe.window import (
    WindowResult,
    denoise_window,
    measure_central_gain,
    split_into_spans,
)
from jaxsure.inference.network_input import NetworkInput, NetworkOutput
from jaxsure.inference.normalization import Normalizer, create_normalizer
from jaxsure.inference.stack_noise import StackNoise
from jaxsure.inference.standardization import Standardization
from jaxsure.inference.tiled import TiledDenoiser, plan_tiling
from jaxsure.inference.traits import DenoiserTraits
from jaxsure.noise.models.description import NoiseFit
from jaxsure.noise.preprocessing.regions import compute_local_mean
from jaxsure.noise.stack import NoisyStack

# A window has up to this many frames, and fewer if it would exceed the number of values.
MAX_WINDOW_FRAMES = 128
_MAX_WINDOW_VALUES = 24_000_000
_OVERLAP_FRAMES = 6
# A brightness-dependent variance is averaged over a window of this size, in pixels.
_VARIANCE_WINDOW_SIZE = 5
# The lower limit on a variance, as a fraction of the frame's mean.
_MIN_VARIANCE = 0.01


class WindowCache(Protocol):
    """Persistent storage for the results of windows."""

    def load_or_compute(
        self, identity: PyTree, compute: Callable[[], WindowResult]
    ) -> WindowResult:
        """Returns the result stored for `identity`, or calls `compute` and stores its result."""

    def create_namespace(self, name: str) -> WindowCache:
        """Returns a cache that shares no entry with this one."""


class FrameWindow(NamedTuple):
    """One tile of a window of frames.

    Attributes:
      frame_indices: The frames, in the order in which they are neighbours.
      weights: This window's weight in each frame's result.
      final_count: The number of leading frames that no later window contains.
      seed: The run's seed, followed by the indices that identify this window.
    """

    tile: Tile
    frame_indices: list[int]
    weights: Float[np.ndarray, " frames"]
    final_count: int
    seed: list[int]

    def extract_overlap(self, result: WindowResult) -> WindowResult:
        """Returns a copy of the frames of `result` that the next window adds to its own."""
        frames = slice(self.final_count, None)
        return result._replace(
            maps=result.maps[:, frames].copy(),
            single_frame_weight=result.single_frame_weight[frames].copy(),
        )


@dataclasses.dataclass(frozen=True)
class MultiFrameDenoiser:
    """The `Denoiser` that combines neighbouring frames, by means of a single-frame denoiser.

    SURE across frames always uses a finite difference. The estimator applies only where a frame is
    denoised alone.
    """

    single_frame: TiledDenoiser
    cache: WindowCache | None = None

    @property
    def stack(self) -> NoisyStack:
        return self.single_frame.stack

    @property
    def noise(self) -> StackNoise:
        return self.single_frame.noise

    @property
    def model(self) -> Model:
        return self.single_frame.model

    @property
    def traits(self) -> DenoiserTraits:
        return self.single_frame.traits

    @property
    def default_estimator(self) -> Estimator:
        return self.single_frame.default_estimator

    def replace_noise(self, noise: StackNoise) -> MultiFrameDenoiser:
        """Windows that were cached for the previous noise are not reused."""
        cache = self.cache and self.cache.create_namespace("fallback")
        return MultiFrameDenoiser(self.single_frame.replace_noise(noise), cache)

    def replace_stack(self, stack: NoisyStack) -> MultiFrameDenoiser:
        return MultiFrameDenoiser(self.single_frame.replace_stack(stack))

    def replace_model(self, model: Model) -> MultiFrameDenoiser:
        return MultiFrameDenoiser(self.single_frame.replace_model(model), self.cache)

    def iterate_tiles(
        self, estimator: Estimator | None = None, seed: int = 0, tiling: list[Tile] | None = None
    ) -> Iterator[TileResult]:
        """Yields tile after tile, and within a tile the frames in the order of their windows."""
        windows = self.plan_windows(tiling or plan_tiling(self.stack.shape, [self.traits]), seed)
        with_risk, overlap = estimator is not None, None
        for window in windows:
            compute = functools.partial(self.compute_window, window, with_risk)
            if self.cache and len(windows) > 1:
                result = self.cache.load_or_compute(self._identify(window, with_risk), compute)
            else:
                result = compute()
            yield from self.finalize_window(window, result, overlap, estimator)
            overlap = window.extract_overlap(result)
            del result  # Frees its memory before the next window is computed.

    def plan_windows(self, tiling: list[Tile], seed: int) -> list[FrameWindow]:
        """Returns the windows that cover the stack, grouped by tile."""
        rows, columns = tiling[0].window
        tile_shape = rows.stop - rows.start, columns.stop - columns.start, self.stack.shape[2]
        max_length = max(_MAX_WINDOW_VALUES // math.prod(tile_shape), 3 * _OVERLAP_FRAMES)
        max_length = min(max_length, MAX_WINDOW_FRAMES)
        sequences = self._select_sequences(tiling[len(tiling) // 2])
        windows = []
        for (tile_index, tile), sequence in itertools.product(enumerate(tiling), sequences):
            spans = split_into_spans(len(sequence), max_length, _OVERLAP_FRAMES)
            next_starts = [span.start for span, _ in spans[1:]] + [len(sequence)]
            for (span, weights), next_start in zip(spans, next_starts, strict=True):
                window_seed = [seed, tile_index, sequence[span.start]]
                final_count = next_start - span.start
                windows.append(FrameWindow(tile, sequence[span], weights, final_count, window_seed))
        return windows

    def compute_window(self, window: FrameWindow, with_risk: bool) -> WindowResult:
        """Returns the result times `window.weights`, in units of the stack's noise level.

        Frames and channels without noise get a zero update.
        """
        normalizers = [self._normalize_tile(index, window.tile) for index in window.frame_indices]
        shape = len(normalizers), *normalizers[0].pixels.shape
        zero_level = -normalizers[0].mean / self.noise.fit.sigma
        blocks = list(self._iterate_blocks(normalizers))
        del normalizers
        maps = np.zeros((2 if with_risk else 1, *shape), np.float32)
        single_frame_weight, ripple_rms = np.ones(shape, np.float32), 0.0
        remove_ripple = self.stack.options.outliers != "keep"
        for frames, group, block in blocks:
            result = denoise_window(
                block, self._denoise_block, window.seed, with_risk, remove_ripple, zero_level[group]
            )
            maps[:, frames, ..., group] = result.maps
            single_frame_weight[frames, ..., group] = result.single_frame_weight
            ripple_rms = max(ripple_rms, result.ripple_rms)
        maps *= window.weights.reshape(-1, 1, 1, 1)
        single_frame_weight *= window.weights.reshape(-1, 1, 1, 1)
        return WindowResult(maps, single_frame_weight, ripple_rms)

    def finalize_window(
        self,
        window: FrameWindow,
        result: WindowResult,
        overlap: WindowResult | None,
        estimator: Estimator | None,
    ) -> Iterator[TileResult]:
        """Yields the frames that `window` completes. `overlap` is from the previous window."""
        frames = self._iterate_final_frames(window, result, overlap, estimator is not None)
        seed = window.seed[0] + window.frame_indices[0]
        results = map_plane_groups(self.single_frame.plane_function, frames, estimator, seed)
        for (frame_index, normalizer, frame_result), outputs in results:
            yield self._blend_frame(frame_index, window.tile, normalizer, frame_result, outputs)

    @functools.cached_property
    def _frame_fits(self) -> dict[int, NoiseFit]:
        """The noise of the frames that have been read, each of which is read several times."""
        return {}

    def _identify(self, window: FrameWindow, with_risk: bool) -> PyTree:
        """Returns everything that a cached window depends on. It is part of the stored format."""
        first_frame = self.stack.read_raw_frame(window.frame_indices[0])[window.tile.window]
        identity = [window.seed, with_risk, self.model.variables, np.array(first_frame)]
        if not self.stack.options.is_level_given:
            # The maps are in units of `fit.sigma`. That and the order of the frames depend on the
            # bundled noise estimator. Rounding tolerates nondeterministic device arithmetic.
            identity += [f"{self.noise.fit.sigma:.4g}", window.frame_indices]
        return identity

    def _select_sequences(self, tile: Tile) -> list[list[int]]:
        """Returns the frame sequences, which follow the linked axis of largest gain first."""
        layout, trial_length = self.stack.layout, MAX_WINDOW_FRAMES // 4

        def measure_gain(sequences: list[list[int]]) -> float:
            sequence = sequences[len(sequences) // 2]
            indices = sequence[max(len(sequence) - trial_length, 0) // 2 :][:trial_length]
            blocks = self._iterate_blocks([self._normalize_tile(index, tile) for index in indices])
            return sum(
                measure_central_gain(block, self._denoise_block, [0]) for *_, block in blocks
            )

        candidates = [layout.list_frame_sequences(axis) for axis in layout.linked_axes]
        return max(candidates, key=measure_gain) if len(candidates) > 1 else candidates[0]

    def _normalize_tile(self, frame_index: int, tile: Tile) -> Normalizer:
        frame = self.stack[frame_index]
        if frame_index not in self._frame_fits:
            self._frame_fits[frame_index] = self.noise.estimate_frame_noise(frame)
        fit, mean = self._frame_fits[frame_index], compute_channel_means(frame)
        return create_normalizer(
            self.traits, fit, frame[tile.window], mean, frame.shape, tile.window
        )

    def _iterate_blocks(
        self, normalizers: Sequence[Normalizer]
    ) -> Iterator[tuple[list[int], slice, Block]]:
        """Yields the positions of the noisy frames, the channels, and the block of each plane.

        All frames of a block are relative to the first one's mean, in units of the stack's level.
        """
        stack_fit = self.noise.fit
        reference = dataclasses.replace(normalizers[0], fit=stack_fit)
        for group in reference.channel_groups:
            positions = [
                position
                for position, normalizer in enumerate(normalizers)
                if all(channel.has_noise for channel in normalizer.fit.channels[group])
            ]
            if len(positions) < 2:
                continue
            shape = len(positions), *reference.pixels[..., group].shape
            pixels, variances = np.empty((2, *shape), np.float32)
            for index, position in enumerate(positions):
                normalizer = normalizers[position]
                variance = normalizer.compute_variance(normalizer.standardized)[..., group]
                if not stack_fit.channels[group.start].has_variance_map:
                    variance = compute_local_mean(variance, _VARIANCE_WINDOW_SIZE)
                scale = self._get_relative_scale(normalizer)[group]
                offset = (normalizer.mean - reference.mean)[group] / stack_fit.sigma
                pixels[index] = normalizer.standardized[..., group] * scale + offset
                variances[index] = np.maximum(variance, _MIN_VARIANCE) * scale**2
            spectrum = reference.get_spectrum(group).astype(np.float32)
            yield positions, group, Block(pixels, variances, spectrum)

    def _get_relative_scale(self, normalizer: Normalizer) -> Float[np.ndarray, " channels"]:
        """Returns the factor from a frame's noise units to the stack's."""
        return (normalizer.scale / self.noise.fit.sigma).astype(np.float32)

    def _denoise_block(self, block: Block) -> Frames:
        sigmas = np.sqrt(block.variances.mean((1, 2, 3), keepdims=True))
        standardization = Standardization(block.pixels.mean((1, 2), keepdims=True), sigmas)
        pairs = zip(standardization.apply(block.pixels), block.variances / sigmas**2, strict=True)
        planes = (
            NetworkInput(noisy, variance=variance, place=variance, spectrum=block.spectrum)
            for noisy, variance in pairs
        )
        outputs = [plane.output for plane in self.single_frame.plane_function(planes, None, 0)]
        return standardization.invert(np.reshape(np.float32(outputs), block.pixels.shape))

    def _iterate_final_frames(
        self,
        window: FrameWindow,
        result: WindowResult,
        overlap: WindowResult | None,
        with_risk: bool,
    ) -> Iterator[tuple[tuple[int, Normalizer, WindowResult], list[NetworkInput]]]:
        """Yields each frame's part of `result`, with its planes if they must be denoised alone."""
        for position, frame_index in enumerate(window.frame_indices[: window.final_count]):
            maps, weight = result.maps[:, position], result.single_frame_weight[position]
            ripple_rms = result.ripple_rms
            if overlap is not None and position < len(overlap.single_frame_weight):
                maps = maps + overlap.maps[:, position]
                weight = weight + overlap.single_frame_weight[position]
                ripple_rms = max(ripple_rms, overlap.ripple_rms)
            normalizer, planes = self._normalize_tile(frame_index, window.tile), []
            if weight[..., [channel.has_noise for channel in normalizer.fit.channels]].any():
                planes = normalizer.create_inputs(with_risk=with_risk)
            yield (frame_index, normalizer, WindowResult(maps, weight, ripple_rms)), planes

    def _blend_frame(
        self,
        frame_index: int,
        tile: Tile,
        normalizer: Normalizer,
        result: WindowResult,
        outputs: list[NetworkOutput],
    ) -> TileResult:
        """Adds any single-frame `outputs`, with their weight, to one frame of a window's result."""
        if not normalizer.fit.noisy_channels:
            return self.single_frame.create_result(frame_index, tile, normalizer, None)
        scale, weight = self._get_relative_scale(normalizer), result.single_frame_weight
        output = normalizer.standardized + result.maps[0] / scale
        diagonal = result.maps[1] / scale**2 if len(result.maps) > 1 else None
        has_noise = [channel.has_noise for channel in normalizer.fit.channels]
        if outputs:
            single_frame = normalizer.merge_outputs(outputs)
            output += weight * (single_frame.output - normalizer.standardized)
            if diagonal is not None:
                diagonal = diagonal + weight * single_frame.diagonal
        merged = NetworkOutput(output, diagonal)
        return self.single_frame.create_result(frame_index, tile, normalizer, merged)._replace(
            multiframe_fraction=1 - float(weight[tile.inner][..., has_noise].mean()),
            ripple_rms=result.ripple_rms * self.noise.fit.sigma,
        )
