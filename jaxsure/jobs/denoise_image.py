"""Denoising an image that was read from a file into one that can be written in the same way."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsure.api.progress import ProgressBar
from jaxsure.assessment.prediction import PredictionOptions
from jaxsure.assessment.result import Assessment
from jaxsure.assessment.run import (
    Pass,
    Task,
    assess_pass,
    exhaust_generator,
    track_progress,
    verify_pass,
)
from jaxsure.errors import JaxsureError
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.io.image import Image
from jaxsure.io.rounding import RoundingLoss, check_dtype_range, dither
from jaxsure.training.budget import Budget

# An image that is finished sooner shows no progress bar.
_PROGRESS_DELAY_SECONDS = 5.0


class DenoisedImage(NamedTuple):
    """The result of `create_denoised_image`.

    Attributes:
      assessment: Its `output` is an `Image`, and its `map` is that of the middle frame.
      denoiser: The one that produced the output, which has the fallback noise if verification
        failed.
      rounding_remedy: What was done to preserve a flux that rounding would change, or "".
    """

    assessment: Assessment
    denoiser: Denoiser
    rounding_remedy: str


def create_denoised_image(
    image: Image,
    denoiser: Denoiser,
    output_path: Path,
    *,
    dtype: np.dtype | None,
    supports_floats: bool,
    prediction: PredictionOptions | None = None,
    keep_error_map: bool = False,
    progress: bool = False,
) -> DenoisedImage:
    """Denoises and verifies `image`. Nothing is written to `output_path`.

    Args:
      image: The input.
      denoiser: One that is bound to the stack of `image`.
      output_path: A large result is memory-mapped in the nearest existing parent directory.
      dtype: The type of the output; None is that of the input.
      supports_floats: Whether the output format can store floats.
      prediction: How to predict the error; None predicts none.
      keep_error_map: Whether to keep SURE's terms for the middle frame.
      progress: Whether to show a progress bar if the image takes long.
    """
    stack = denoiser.stack
    middle_index = len(stack) // 2
    if dtype is not None:
        check_dtype_range(stack[middle_index], denoiser.noise.fit.sigma, image.pixels.dtype, dtype)
    scratch_directory = next(parent for parent in output_path.absolute().parents if parent.exists())

    def start_pass(
        denoiser: Denoiser, dtype: np.dtype | None, use_dither: bool = False
    ) -> Pass[tuple[Assessment, RoundingLoss]]:
        output = image.allocate_like(dtype, scratch_directory)
        rounding_loss, is_rounded = RoundingLoss(stack.shape[2]), output.pixels.dtype.kind != "f"
        error_map = np.full(stack.shape, np.nan, np.float32) if keep_error_map else None

        def write_tile(tile: TileResult) -> None:
            if is_rounded and np.isnan(tile.output).any():
                raise JaxsureError(
                    f"holds NaNs, which {output.pixels.dtype} cannot; use a float type"
                )
            pixels = dither(tile.output) if use_dither else tile.output
            output.write_region(tile.frame_index, tile.region, pixels, image)
            if is_rounded and image.pixels.dtype.kind != "f":
                rounding_loss.add(tile.output, stack.read_raw_frame(tile.frame_index)[tile.region])
            if tile.frame_index == middle_index and not (error_map is None or tile.errors is None):
                error_map[tile.region] = tile.errors

        assessment = yield from assess_pass(denoiser, write_tile, prediction)
        return assessment._replace(output=output, map=error_map), rounding_loss

    task = verify_pass(denoiser, functools.partial(start_pass, dtype=dtype))
    (assessment, rounding_loss), denoiser, verification = _run_task(task, progress)
    remedy = ""
    if rounding_loss.is_significant:
        if dtype is None and supports_floats:
            remedy, tiles = "written as float32", start_pass(denoiser, np.dtype(np.float32))
        else:
            output_dtype = assessment.output.pixels.dtype
            remedy, tiles = "dithered", start_pass(denoiser, output_dtype, use_dither=True)
        assessment, _ = _run_task(track_progress(stack, tiles), progress)
    return DenoisedImage(assessment._replace(verification=verification), denoiser, remedy)


def _run_task[Result](task: Task[Result], progress: bool) -> Result:
    with ProgressBar(Budget(), None, progress, delay_seconds=_PROGRESS_DELAY_SECONDS) as bar:
        # At 100%, the bar would appear however short the task was.
        return exhaust_generator(task, lambda done: bar.update(None, min(done, 0.99), np.nan))
