"""Samples of a stack that are denoised by themselves."""

import numpy as np
import pytest

import jaxsure
from jaxsure.assessment.sampling import draw_samples
from jaxsure.inference.conditioning import compute_spatial_factor
from jaxsure.inference.factory import create_denoiser
from tests.helpers import make_noisy_stacks


def draw_from(pixels, max_value_count, **options):
    (stack,) = make_noisy_stacks(pixels, trust_sigma=True, **options)
    denoiser = create_denoiser(np.negative, stack)
    return denoiser, draw_samples(denoiser, max_value_count, 64, np.random.default_rng(0))


@pytest.mark.parametrize("shape", [(50, 70), (301, 259), (40, 130, 135)])
def test_samples_are_disjoint_bounded_and_aligned_to_a_mosaic(shape):
    pixels = np.random.default_rng(0).standard_normal(shape)
    frames = pixels.reshape(-1, *shape[-2:])
    counts = np.zeros(frames.shape)
    for sample in draw_from(pixels, 2**17, sigma=1)[1]:
        index = sample.frame_indices, *sample.region
        np.testing.assert_array_equal(sample.pixels[..., 0], frames[index])
        assert [span.start % 2 for span in sample.region] == [0, 0]
        counts[index] += 1
    assert counts.max() == 1
    assert counts.sum() <= 2**17


ROWS, COLUMNS = np.indices((200, 200))


@pytest.mark.parametrize(
    "noise",
    [
        jaxsure.VarianceMap(1.0 + ROWS + 3 * COLUMNS),
        jaxsure.VarianceCurve([-9, 9], [1, 1], 1.0 + np.arange(9).reshape(3, 3)),
    ],
    ids=["map", "curve"],
)
def test_sample_has_the_noise_of_its_position(noise):
    pixels = np.random.default_rng(0).standard_normal(ROWS.shape)
    denoiser, samples = draw_from(pixels, 2**16, noise=noise)
    for sample in samples:
        original, cropped = (each.noise.fit.channels[0] for each in (denoiser, sample.denoiser))
        np.testing.assert_allclose(
            compute_spatial_factor(cropped, 1, sample.pixels.shape[1:], np.s_[:, :]),
            compute_spatial_factor(original, 1, pixels.shape, sample.region),
            rtol=0.02,
        )
