import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.training.patches import Batch, PatchSampler


def create_numbered_images(shapes):
    """Returns images whose pixels have distinct values, starting at 1."""
    starts = np.cumsum([1] + [h * w for h, w in shapes])
    images = [
        s + np.arange(h * w).reshape(h, w, 1) for s, (h, w) in zip(starts, shapes, strict=False)
    ]
    return [Batch(image, np.ones(image.shape, bool)) for image in images]


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), max_size=3), st.integers(4, 128))
def test_held_out_pixels_are_masked_in_training_batches(shapes, size):
    patches = PatchSampler(create_numbered_images([(20, 30), *shapes]), size, batch_size=4, seed=0)
    held_out = np.concatenate([batch.noisy[batch.mask > 0] for batch in patches.validation_batches])
    trained = np.concatenate([b.noisy[b.mask > 0] for b in map(patches.sample_batch, range(20))])
    assert 0 < len(held_out) == len(set(held_out))
    assert not set(held_out) & set(trained)
    assert trained.min() > 0


@pytest.mark.parametrize("size", [32, 64, 128])
def test_every_pixel_is_sampled(size):
    patches = PatchSampler(create_numbered_images([(40, 40)]), size, batch_size=8, seed=0)
    sampled = np.unique([patches.sample_batch(step).noisy for step in range(100)])
    assert len(sampled) == 1600
