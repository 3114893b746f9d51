"""Principal components across frames, for a scene whose parts do not move.

An orthonormal combination of frames has noise of the same spectrum, and a few combinations contain
nearly all of the scene. Those are denoised as images, and the rest are discarded.
"""

import dataclasses

import numpy as np
import scipy.linalg
from jaxtyping import Float

from jaxsure.inference.multiframe.block import (
    Block,
    BlockDenoiser,
    Frames,
    smooth_frames,
    subtract_frame_means,
)
from jaxsure.inference.multiframe.transients import compute_z_scores

# Orthonormal rows, each with the weights of the frames in one component.
type Basis = Float[np.ndarray, "components frames"]


@dataclasses.dataclass(frozen=True)
class ComponentParameters:
    """The parameters of `ComponentAnalysis`.

    Attributes:
      smoothing_width: Components are found first in frames smoothed over this many pixels, where a
        scene has the highest SNR, and then in the unsmoothed remainder.
      min_energy_to_noise: A component is retained if its energy is this many times the largest
        that a draw of the noise gives (Horn 1965).
      strong_energy_ratio: Below this multiple of that threshold, a component's time course is too
        noisy to represent a brief event.
      event_widths: An event in one frame may be too small to form a component. It is detected with
        Gaussian filters of these widths, in pixels.
      min_event_z_score: The detection threshold for such an event.
      quartimax_iteration_count: The number of iterations of the rotation.
    """

    smoothing_width: float = 1.0
    min_energy_to_noise: float = 1.1
    strong_energy_ratio: float = 3.0
    event_widths: tuple[float, ...] = (1.5, 3.0)
    min_event_z_score: float = 5.0
    quartimax_iteration_count: int = 10


_PARAMETERS = ComponentParameters()


class ComponentAnalysis:
    """Finds the components of frames that have the noise of `block`. `noise` is a draw of it."""

    def __init__(self, block: Block, noise: Frames) -> None:
        self._frame_sigmas = np.sqrt(block.variances.mean((1, 2, 3), keepdims=True))
        self._variances = block.variances / self._frame_sigmas**2
        self._pixel_sigmas = np.sqrt(self._variances.mean(axis=0))
        noise = self._whiten_frames(noise)
        self._energy_thresholds = [
            _PARAMETERS.min_energy_to_noise * _decompose_frames(frames)[0][-1]
            for frames in (smooth_frames(noise, _PARAMETERS.smoothing_width), noise)
        ]
        self._whitened_sigmas = np.sqrt(self._variances) / self._pixel_sigmas
        self._event_noise_levels = [
            smooth_frames(noise / self._whitened_sigmas, width).std()
            for width in _PARAMETERS.event_widths
        ]

    def find_basis(self, frames: Frames) -> Basis:
        """Returns the components above the noise, and one for each frame with a separate event."""
        whitened = residual = self._whiten_frames(frames)
        significant, strong = [], []
        widths = _PARAMETERS.smoothing_width, 0
        for width, threshold in zip(widths, self._energy_thresholds, strict=True):
            energies, vectors = _decompose_frames(smooth_frames(residual, width))
            significant.append(vectors[energies > threshold])
            strong.append(vectors[energies > _PARAMETERS.strong_energy_ratio * threshold])
            residual = _project_out(significant[-1], residual)
        residual = _project_out(np.concatenate(strong), whitened) / self._whitened_sigmas
        peak_z_scores = [
            np.abs(compute_z_scores(residual, width, level)).max((1, 2, 3))
            for width, level in zip(_PARAMETERS.event_widths, self._event_noise_levels, strict=True)
        ]
        has_event = np.max(peak_z_scores, axis=0) > _PARAMETERS.min_event_z_score
        events = np.eye(len(frames), dtype=np.float32)[has_event]
        return np.linalg.qr(np.concatenate([*significant, events]).T)[0].T

    def denoise(self, block: Block, denoiser: BlockDenoiser, basis: Basis) -> Frames:
        basis = self._rotate_basis(basis, block.pixels)
        centred = subtract_frame_means(block.pixels)
        planes = _combine_frames(basis, centred / self._frame_sigmas)
        # A component's sign is arbitrary, and the denoiser handles bright spots better than dark.
        signs = np.where(np.sum(planes**3, (1, 2, 3)) < 0, np.float32(-1), 1)[:, None]
        variances = _combine_frames(basis**2, self._variances)
        planes = denoiser(Block(signs[..., None, None] * planes, variances, block.spectrum))
        frames = self._frame_sigmas * _combine_frames((signs * basis).T, planes)
        return block.pixels - centred + frames

    def _whiten_frames(self, frames: Frames) -> Frames:
        """Equalises the noise by a factor per frame and one per pixel, which preserves the rank."""
        return subtract_frame_means(frames / self._frame_sigmas) / self._pixel_sigmas

    def _rotate_basis(self, basis: Basis, frames: Frames) -> Basis:
        """Returns an orthonormal basis of the same span that concentrates each event in one plane.

        Principal components spread events of similar energy over many planes, in each of which
        the denoiser mistakes them for noise. The first component is the static scene. It is not
        rotated, because each plane that received a part of it would add an error.
        """
        if len(basis) < 2:
            return basis
        planes = _combine_frames(basis, self._whiten_frames(frames))
        planes = smooth_frames(planes, _PARAMETERS.event_widths[0])[:, ::2, ::2]
        rotation = _decompose_frames(planes)[1]
        quartimax = _compute_quartimax_rotation(_combine_frames(rotation[:-1], planes))
        rotation[:-1] = quartimax @ rotation[:-1]
        return rotation @ basis


def _decompose_frames(frames: Frames) -> tuple[Float[np.ndarray, " components"], Basis]:
    """Returns the energies of the principal components in ascending order, and the components."""
    matrix = frames.reshape(len(frames), -1).astype(float)
    energies, vectors = np.linalg.eigh(matrix @ matrix.T)
    return energies, vectors.T.astype(np.float32)


def _compute_quartimax_rotation(planes: Frames) -> Basis:
    """Returns the orthogonal matrix that mixes `planes` to maximise their summed fourth powers."""
    loadings = planes.reshape(len(planes), -1).astype(float)
    # Pivoted QR starts near the optimum, which keeps SURE's finite difference stable.
    rotation = scipy.linalg.qr(loadings, mode="economic", pivoting=True)[0].T
    for _ in range(_PARAMETERS.quartimax_iteration_count):
        rotated = rotation @ loadings
        # Alternating with scipy.linalg.polar would make two BLAS thread pools compete.
        left, _, right = np.linalg.svd((rotated**2 * rotated) @ loadings.T)
        rotation = left @ right
    return rotation


def _project_out(basis: Basis, frames: Frames) -> Frames:
    return frames - _combine_frames(basis.T @ basis, frames)


def _combine_frames(weights: Float[np.ndarray, "outputs frames"], frames: Frames) -> np.ndarray:
    return np.tensordot(weights, frames, 1)
