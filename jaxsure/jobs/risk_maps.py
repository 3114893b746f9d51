"""Writing the estimated error of each pixel."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from jaxsure.assessment.result import Assessment
from jaxsure.io.files import write_atomically
from jaxsure.io.images import check_storable

if TYPE_CHECKING:  # A denoising job need not import the solvers.
    from jaxsure.api.reconstruction import Reconstruction

_DOTS_PER_INCH = 110
# A reconstruction's error map is far less noisy than SURE's, so it needs less smoothing.
_RECONSTRUCTION_WINDOW_PIXELS = 2


def write_denoising_risk_map(path: Path, assessments: Sequence[Assessment]) -> None:
    """Writes a PNG with one row for each image: its middle frame, and that frame's error."""
    from jaxsure.report import plots  # Matplotlib takes half a second to import.

    rows = []
    for index, assessment in enumerate(assessments):
        frame_count = len(assessment.sigmas)
        title = "Denoised" if len(assessments) == 1 else f"Denoised series {index}"
        if frame_count > 1:
            title += f", frame {frame_count // 2 + 1} of {frame_count}"
        if assessment.in_sample:
            title += "\n(in the training set, so the error is underestimated)"
        frame = assessment.output.stack[frame_count // 2]
        figure = plots.plot_risk_map(frame, assessment.map, title, assessment.reason)
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=_DOTS_PER_INCH)
        rows.append(np.asarray(PIL.Image.open(buffer)))
    with write_atomically(path) as scratch_path:
        PIL.Image.fromarray(np.concatenate(rows)).save(scratch_path)


def check_reconstruction_risk_map(path: Path) -> None:
    """Raises unless `path` names a PNG, or a format that can store the squared errors."""
    if path.suffix.lower() != ".png":
        check_storable(path, dtype=np.dtype(np.float32))


def plot_reconstruction_error(path: Path, result: Reconstruction, has_channels: bool) -> None:
    """Writes a PNG of the middle slice and its error. `has_channels` refers to the last axis."""
    from jaxsure.report import plots

    def select_middle_plane(array: np.ndarray) -> np.ndarray:
        array = array if has_channels else array[..., None]
        while array.ndim > 3:
            array = array[len(array) // 2]
        return array if array.ndim == 3 else array[None]

    slice_count = len(result.predicted_mse)
    index = slice_count // 2
    title = "Reconstructed" if slice_count == 1 else f"Reconstructed, {index + 1} of {slice_count}"
    image = select_middle_plane(result.images[index])
    error_map = select_middle_plane(result.diagnose(index).error_map)
    image = np.abs(image) if np.iscomplexobj(image) else image
    figure = plots.plot_risk_map(image, error_map, title, window=_RECONSTRUCTION_WINDOW_PIXELS)
    plots.save_figure(figure, path, _DOTS_PER_INCH)
