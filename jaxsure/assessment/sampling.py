"""Small parts of a stack that can be denoised by themselves, for measurements of bounded cost."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.data.layout import Layout
from jaxsure.data.tiling import Region
from jaxsure.inference.capabilities import reads_neighbouring_frames
from jaxsure.inference.denoiser import Denoiser
from jaxsure.inference.stack_noise import StackNoise
from jaxsure.inference.tiled import convert_to_float
from jaxsure.noise.models.description import ChannelFit
from jaxsure.noise.models.distributions import VarianceMap
from jaxsure.noise.models.interpolation import interpolate_spatial_factor
from jaxsure.noise.stack import NoisyStack

# The number of consecutive frames in a sample of a movie or a volume.
MAX_SAMPLE_FRAMES = 16
# A smaller crop would lie entirely within the receptive radius of its borders.
_MIN_CROP_SIZE = 64


class Sample(NamedTuple):
    """One region of one frame, or of consecutive frames if the denoiser may combine them.

    Attributes:
      frame_indices, region: The position in the original stack.
      pixels: The preprocessed values, with NaN where nothing was measured.
      denoiser: The original method, bound to `pixels` and to a fixed description of their noise.
    """

    frame_indices: list[int]
    region: Region
    pixels: Float[np.ndarray, "frames height width channels"]
    denoiser: Denoiser

    def replace_pixels(self, pixels: Float[np.ndarray, "frames height width channels"]) -> Denoiser:
        """Returns the sample's denoiser for other values with the same noise description."""
        stack = dataclasses.replace(self.denoiser.stack, pixels=pixels)
        return self.denoiser.replace_stack(stack)


def draw_samples(
    denoiser: Denoiser, max_value_count: int, max_crop_size: int, rng: np.random.Generator
) -> list[Sample]:
    """Returns disjoint random samples of one shape: at least one, and as many as fit the limit.

    Args:
      denoiser: Provides the stack, the method and the noise.
      max_value_count: The limit on the values in all samples together.
      max_crop_size: The limit on a sample's height and width.
      rng: Selects the samples.
    """
    height, width, channel_count = denoiser.stack.shape
    frame_groups = _list_frame_groups(denoiser)
    depth = len(frame_groups[0]) * channel_count
    crop_size = min(max(math.isqrt(max_value_count // depth), _MIN_CROP_SIZE), max_crop_size)
    regions = list(itertools.product(_split_axis(height, crop_size), _split_axis(width, crop_size)))
    value_count = depth * math.prod(span.stop - span.start for span in regions[0])
    candidate_count = len(frame_groups) * len(regions)
    sample_count = min(max(max_value_count // value_count, 1), candidate_count)
    indices = np.sort(rng.choice(candidate_count, sample_count, replace=False))
    return [
        _extract_sample(denoiser, frame_groups[group_index], regions[region_index])
        for group_index, region_index in zip(*np.divmod(indices, len(regions)), strict=True)
    ]


def _list_frame_groups(denoiser: Denoiser) -> list[list[int]]:
    layout, model = denoiser.stack.layout, denoiser.model
    if layout.linked_axes:
        sequences = layout.list_frame_sequences(layout.linked_axes[-1])
    elif model and reads_neighbouring_frames(model.network):
        sequences = [list(range(layout.frame_count))]
    else:
        return [[index] for index in range(layout.frame_count)]
    spans = _split_axis(len(sequences[0]), MAX_SAMPLE_FRAMES)
    return [sequence[span] for sequence in sequences for span in spans]


def _split_axis(size: int, max_length: int) -> list[slice]:
    """Returns centred, disjoint spans of one length. Each starts at an even index, for mosaics."""
    length = min(size, max_length // 2 * 2)
    margin = size % length // 4 * 2
    return [slice(start, start + length) for start in range(margin, size - length + 1, length)]


def _extract_sample(denoiser: Denoiser, frame_indices: list[int], region: Region) -> Sample:
    stack, noise = denoiser.stack, denoiser.noise
    pixels = np.stack(
        [
            np.where(stack.find_unmeasured(i, region), np.nan, convert_to_float(stack[i][region]))
            for i in frame_indices
        ]
    )
    fit = noise.fit
    if len(frame_indices) == 1:
        fit = noise.estimate_frame_noise(stack[frame_indices[0]])
    fit = fit.replace_channels(
        _crop_channel_noise(channel, stack.shape, region) for channel in fit.channels
    )
    layout = Layout(pixels.shape, "TYXC" if stack.layout.linked_axes else "NYXC")
    sample_stack = NoisyStack(pixels, layout, options=stack.options)
    sample_noise = StackNoise(fit, noise.options, is_uniform=True)
    sample_denoiser = denoiser.replace_stack(sample_stack).replace_noise(sample_noise)
    return Sample(frame_indices, region, pixels, sample_denoiser)


def _crop_channel_noise(
    channel: ChannelFit, frame_shape: tuple[int, ...], region: Region
) -> ChannelFit:
    """Returns the noise in `region`, with any dependence on position relative to that region."""
    if channel.has_variance_map:
        variances = np.broadcast_to(channel.compute_variance(None), frame_shape[:2])[region]
        return dataclasses.replace(channel, marginal=VarianceMap(variances))
    if channel.curve is None or channel.curve.place is None:
        return channel
    grid = np.asarray(channel.curve.place)
    factors = interpolate_spatial_factor(grid, frame_shape, region)
    rows, columns = (np.linspace(0, size - 1, len(grid)).astype(int) for size in factors.shape)
    curve = channel.curve.replace(place=factors[np.ix_(rows, columns)])
    return dataclasses.replace(channel, curve=curve)
