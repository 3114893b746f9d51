"""Tasks on arrays for a viewer, which runs them in a thread and shows a verdict, not warnings."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxsure.api.denoising import denoise_stepwise
from jaxsure.api.reconstruction import reconstruct
from jaxsure.assessment.run import exhaust_generator
from jaxsure.data.stacks import convert_to_stack
from jaxsure.jobs.reports import ReconstructReport
from jaxsure.report.verdicts import judge_image, judge_report


class ViewerResult(NamedTuple):
    """The output, what was removed from the input if that is meaningful, and the verdict."""

    output: Float[np.ndarray, "*shape"]
    removed: Float[np.ndarray, "*shape"] | None
    message: str


# Yields a preview, or the completed fraction of the work.
type ViewerTask = Generator[np.ndarray | float, None, ViewerResult]


def denoise_with_preview(noisy: ArrayLike, visible_part: ArrayLike, axes: str) -> ViewerTask:
    """Denoises `visible_part` as a preview, and then `noisy`, with default options."""
    yield exhaust_generator(denoise_stepwise(np.asarray(visible_part), axes)).output
    pixels = np.asarray(noisy)
    assessment = yield from denoise_stepwise(pixels, axes)
    verdict = judge_image(assessment.to_json())
    return ViewerResult(assessment.output, pixels - assessment.output, verdict.text)


def deconvolve(blurred: ArrayLike, psf: ArrayLike, axes: str) -> ViewerTask:
    """Runs `reconstruct` with the blur sensor and default options."""
    yield 0.0
    stack = convert_to_stack(np.asarray(blurred), axes)
    result = reconstruct(stack, sensor="blur", psf=np.asarray(psf), progress=False)
    report = ReconstructReport.from_reconstruction(result)
    sentences = [judge_report(report.to_json()).text]
    sentences += [f"{correction.message}." for correction in report.corrections]
    return ViewerResult(result.images, None, " ".join(sentences))
