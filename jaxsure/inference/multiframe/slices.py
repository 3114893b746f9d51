"""Denoising a volume through its slices along each axis."""

import dataclasses

import einops
import numpy as np
import scipy.ndimage

from jaxsure.data import bands
from jaxsure.inference.multiframe.block import Block, BlockDenoiser, Frames

# Thin slices are concatenated up to this height, which costs the denoiser no more than one slice.
_PACKED_HEIGHT = 64


@dataclasses.dataclass(frozen=True)
class GuidedMeanParameters:
    """The parameters of `compute_guided_mean`.

    Attributes:
      radius: The radius of the neighbourhood, in voxels.
      value_tolerance, mean_tolerance: A neighbour's weight falls with the difference in the guide,
        and in the guide's local mean, on these scales in noise levels.
      guide_weight: The guide's weight in the result. Its error is partly independent of the
        mean's, so a blend reduces both.
    """

    radius: float = 3.5
    value_tolerance: float = 0.9
    mean_tolerance: float = 0.4
    guide_weight: float = 0.2


_PARAMETERS = GuidedMeanParameters()


def denoise_orthogonal_slices(
    block: Block, denoiser: BlockDenoiser, denoised_frames: Frames
) -> Frames:
    """Returns the mean of `denoised_frames` and of the denoised slices along rows and columns."""
    transposed = Block(*(array.swapaxes(1, 2) for array in block))
    row_estimate = _denoise_row_slices(block, denoiser)
    column_estimate = _denoise_row_slices(transposed, denoiser).swapaxes(1, 2)
    return (denoised_frames + row_estimate + column_estimate) / 3


def _denoise_row_slices(block: Block, denoiser: BlockDenoiser) -> Frames:
    frame_count, row_count = block.pixels.shape[:2]
    slices_per_plane = max(_PACKED_HEIGHT // frame_count, 1)

    def mirror_odd_slices(volume: Frames) -> Frames:
        """Each slice then joins its neighbour without a discontinuity."""
        is_odd = np.arange(volume.shape[1]) % 2
        return np.where(is_odd[:, None, None], volume[::-1], volume)

    def pack_slices(volume: Frames) -> Frames:
        padding = [(0, 0), (0, -row_count % slices_per_plane), (0, 0), (0, 0)]
        mirrored = mirror_odd_slices(np.pad(volume, padding, "edge"))
        return einops.rearrange(mirrored, "t (n k) w c -> n (k t) w c", k=slices_per_plane)

    # The noise is white across frames, and keeps its spectrum along a row.
    row_spectrum = np.average(block.spectrum, axis=1, weights=bands.BAND_WEIGHTS[0])
    spectrum = np.repeat(row_spectrum[:, None], bands.BAND_COUNT, axis=1)
    planes = denoiser(Block(pack_slices(block.pixels), pack_slices(block.variances), spectrum))
    volume = einops.rearrange(planes, "n (k t) w c -> t (n k) w c", k=slices_per_plane)
    return mirror_odd_slices(volume)[:, :row_count]


def compute_guided_mean(block: Block, guide: Frames) -> Frames:
    """Averages each noisy voxel with the nearby ones that are similar in a denoised `guide`.

    A slice contains only some of the similar voxels, and this uses them all (Manjón et al. 2012).
    """
    local_mean = scipy.ndimage.gaussian_filter(guide, 1, axes=(0, 1, 2))
    features = [guide / _PARAMETERS.value_tolerance, local_mean / _PARAMETERS.mean_tolerance]
    features = einops.rearrange(np.stack(features), "f t h w c -> (f c) t h w").copy()
    variances = block.variances.sum(axis=3) / 2
    total, total_weight = block.pixels.copy(), np.ones_like(variances)
    max_offset = int(_PARAMETERS.radius)
    offsets = np.indices((2 * max_offset + 1,) * 3).reshape(3, -1).T - max_offset
    # The weight of a pair of voxels is symmetric, so half of the offsets suffice.
    for offset in offsets[: len(offsets) // 2]:
        if offset @ offset > _PARAMETERS.radius**2:
            continue
        first, second = _get_overlap(offset), _get_overlap(-offset)
        distances = np.sum((features[:, *first] - features[:, *second]) ** 2, axis=0)
        weight = np.exp(-distances / (variances[first] + variances[second]))
        for target, source in ((first, second), (second, first)):
            total[target] += weight[..., None] * block.pixels[source]
            total_weight[target] += weight
    guide_weight = _PARAMETERS.guide_weight
    return (1 - guide_weight) * total / total_weight[..., None] + guide_weight * guide


def _get_overlap(offset: np.ndarray) -> tuple[slice, ...]:
    """Returns the region of a volume that its copy covers when shifted by `offset`."""
    return tuple(slice(max(step, 0), min(step, 0) or None) for step in offset)
