"""Denoising a dask array, in the same tiles and windows as a NumPy array."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from jaxtyping import Float

from jaxsure.assessment.run import Pass, exhaust_generator, verify_pass
from jaxsure.assessment.verification import FRAME_LAG, warn_if_failed
from jaxsure.data.tiling import Region, Tile
from jaxsure.inference.capabilities import reads_neighbouring_frames
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.inference.multiframe.denoiser import FrameWindow, MultiFrameDenoiser
from jaxsure.inference.multiframe.window import WindowResult
from jaxsure.inference.tiled import TiledDenoiser, plan_tiling
from jaxsure.noise.stack import NoisyStack

# The verified sample has up to this many tiles of each frame, and this many central frames.
_SAMPLE_TILE_COUNT, _CENTRAL_FRAME_COUNT = 3, 5


@dataclasses.dataclass(frozen=True, eq=False)
class _PartialStack(NoisyStack):
    """A stack that has only the frames that one task needs."""

    frames: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_frames(cls, stack: NoisyStack, frames: dict[int, np.ndarray]) -> _PartialStack:
        pixels = np.empty(0, stack.pixels.dtype)
        return cls(
            pixels, stack.layout, fill_value=stack.fill_value, options=stack.options, frames=frames
        )

    def read_raw_frame(self, index: int) -> np.ndarray:
        return self.frames[index]


class _GraphBuilder:
    """Creates the tasks for a denoiser whose stack is a dask array."""

    def __init__(self, denoiser: Denoiser) -> None:
        stack = denoiser.stack
        self._channel_count = stack.shape[2]
        self._dtype = np.result_type(stack.pixels.dtype, np.float32)
        frames = stack.layout.split_frames(stack.pixels).rechunk((1, -1, -1, -1))
        self._frames = frames.to_delayed().ravel()
        unbound = denoiser.replace_stack(_PartialStack.from_frames(stack, {}))
        self._denoiser = dask.delayed(unbound, traverse=False)

    def bind_frames(self, indices: Iterable[int]) -> Delayed:
        """Returns the denoiser, with a stack that has only these frames."""
        return dask.delayed(_bind_frames)(self._denoiser, {i: self._frames[i] for i in indices})

    def convert_to_array(self, task: Delayed, frame_count: int, region: Region) -> da.Array:
        """Wraps a task that returns `region` of `frame_count` frames."""
        height, width = (span.stop - span.start for span in region)
        return da.from_delayed(task, (frame_count, height, width, self._channel_count), self._dtype)


def denoise_lazily(denoiser: Denoiser) -> da.Array:
    """Returns the lazy output, chunked like the input. `denoiser` must apply a model."""
    stack = denoiser.stack
    if not _has_one_task_per_frame(denoiser):
        denoiser = _verify_sample(denoiser)
    if isinstance(denoiser, MultiFrameDenoiser):
        output = _build_window_graph(denoiser)
    else:
        output = _build_frame_graph(_get_single_frame_denoiser(denoiser))
    return stack.layout.join_frames(output).rechunk(stack.pixels.chunks)


def _get_single_frame_denoiser(denoiser: Denoiser) -> TiledDenoiser:
    if isinstance(denoiser, MultiFrameDenoiser):
        return denoiser.single_frame
    assert isinstance(denoiser, TiledDenoiser)
    return denoiser


def _plan_tile_rows(denoiser: Denoiser) -> list[list[Tile]]:
    allow_large_tiles = not isinstance(denoiser, MultiFrameDenoiser)
    tiling = plan_tiling(denoiser.stack.shape, [denoiser.traits], allow_large_tiles)
    return [list(row) for _, row in itertools.groupby(tiling, lambda tile: tile.target[0])]


def _has_one_task_per_frame(denoiser: Denoiser) -> bool:
    """Returns whether each task has a whole, independent frame, which it can verify by itself."""
    return not denoiser.stack.layout.linked_axes and len(_plan_tile_rows(denoiser)) == 1


def _collect_tiles(
    denoiser: Denoiser, tiling: list[Tile], frame_indices: Sequence[int]
) -> Pass[list[TileResult]]:
    """Denoises each frame alone, and returns all the results."""
    single_frame = _get_single_frame_denoiser(denoiser)
    tiles = list(single_frame.iterate_tiles(tiling=tiling, frame_indices=frame_indices))
    yield from tiles
    return tiles


def _verify_sample(denoiser: Denoiser) -> Denoiser:
    """Denoises a few tiles of a few frames eagerly, and returns the denoiser that they support.

    Each frame is denoised alone, since a window of neighbouring frames would cost many times more.
    """
    frame_count = len(denoiser.stack)
    candidates = range(0, frame_count, max(min(FRAME_LAG, frame_count - 1), 1))
    first_central = max(len(candidates) // 2 - _CENTRAL_FRAME_COUNT // 2, 0)
    central_indices = candidates[first_central:][:_CENTRAL_FRAME_COUNT]
    frame_indices = sorted({candidates[0], *central_indices, candidates[-1]})
    rows = _plan_tile_rows(denoiser)
    central_rows = rows[max(len(rows) // 2 - 1, 0) :][:_SAMPLE_TILE_COUNT]
    tiling = [row[len(row) // 2] for row in central_rows]
    task = verify_pass(
        denoiser, lambda attempt: _collect_tiles(attempt, tiling, frame_indices), is_sample=True
    )
    verified = exhaust_generator(task)
    warn_if_failed(verified.verification)
    return verified.denoiser


def _build_window_graph(denoiser: MultiFrameDenoiser) -> da.Array:
    """Builds a chain of tasks for each tile, since each window adds the previous one's overlap."""
    builder, rows = _GraphBuilder(denoiser), _plan_tile_rows(denoiser)
    windows = denoiser.plan_windows(list(itertools.chain(*rows)), seed=0)
    tile_arrays = []
    for tile, tile_windows in itertools.groupby(windows, lambda window: window.tile):
        arrays, frame_order, overlap = [], [], None
        for window in tile_windows:
            bound = builder.bind_frames(window.frame_indices)
            lazy_window = dask.delayed(window, traverse=False)
            result = dask.delayed(MultiFrameDenoiser.compute_window)(bound, lazy_window, False)
            task = dask.delayed(_finalize_window)(bound, lazy_window, result, overlap)
            arrays.append(builder.convert_to_array(task, window.final_count, tile.target))
            overlap = dask.delayed(FrameWindow.extract_overlap)(lazy_window, result)
            frame_order += window.frame_indices[: window.final_count]
        tile_arrays.append(da.concatenate(arrays)[np.argsort(frame_order)])
    array_rows = itertools.batched(tile_arrays, len(rows[0]), strict=True)
    return da.concatenate([da.concatenate(list(row), axis=2) for row in array_rows], axis=1)


def _build_frame_graph(denoiser: TiledDenoiser) -> da.Array:
    """Builds a task for each row of tiles in each frame."""
    builder, rows, stack = _GraphBuilder(denoiser), _plan_tile_rows(denoiser), denoiser.stack

    def build_row(index: int, row: list[Tile]) -> da.Array:
        indices = [index]
        if reads_neighbouring_frames(denoiser.model.network):
            indices += stack.layout.get_neighbour_indices(index)
        lazy_row = dask.delayed(row, traverse=False)
        task = dask.delayed(_denoise_row)(builder.bind_frames(indices), index, lazy_row)
        return builder.convert_to_array(task, 1, (row[0].target[0], slice(0, stack.shape[1])))

    frames = [
        da.concatenate([build_row(index, row) for row in rows], axis=1)
        for index in range(len(stack))
    ]
    return da.concatenate(frames)


def _bind_frames(denoiser: Denoiser, chunks: dict[int, np.ndarray]) -> Denoiser:
    frames = {index: chunk[0] for index, chunk in chunks.items()}
    return denoiser.replace_stack(_PartialStack.from_frames(denoiser.stack, frames))


def _finalize_window(
    denoiser: MultiFrameDenoiser,
    window: FrameWindow,
    result: WindowResult,
    overlap: WindowResult | None,
) -> Float[np.ndarray, "frames height width channels"]:
    tiles = denoiser.finalize_window(window, result, overlap, None)
    return np.stack([tile.output for tile in tiles])


def _denoise_row(
    denoiser: TiledDenoiser, frame_index: int, row: list[Tile]
) -> Float[np.ndarray, "1 height width channels"]:
    if _has_one_task_per_frame(denoiser):
        task = verify_pass(denoiser, lambda attempt: _collect_tiles(attempt, row, [frame_index]))
        tiles, _, verification = exhaust_generator(task)
        warn_if_failed(verification)
    else:
        tiles = list(denoiser.iterate_tiles(tiling=row, frame_indices=[frame_index]))
    return np.concatenate([tile.output for tile in tiles], axis=1)[None]
