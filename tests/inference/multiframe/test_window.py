"""The spans, frame orders and simulated noise on which windows are built."""

import hypothesis
import hypothesis.strategies as st
import numpy as np

from jaxsure.data import bands
from jaxsure.data.layout import Layout
from jaxsure.inference.multiframe.block import Block
from jaxsure.inference.multiframe.window import split_into_spans


@hypothesis.given(st.integers(1, 700), st.integers(16, 128))
def test_spans_cover_an_axis_with_weights_that_sum_to_one(size, max_length):
    total = np.zeros(size)
    for span, weights in split_into_spans(size, max_length):
        total[span] += weights
        assert len(weights) <= max_length
    np.testing.assert_allclose(total, 1, rtol=1e-5)


@hypothesis.given(st.lists(st.integers(2, 4), min_size=3, max_size=3), st.sampled_from([0, 2]))
def test_sequences_visit_each_frame_once_in_unit_steps(counts, first_axis):
    sequences = Layout.from_shape((*counts, 8, 8), "TNZYX").list_frame_sequences(first_axis)
    assert sorted(np.ravel(sequences)) == list(range(np.prod(counts)))
    steps = np.abs(np.diff(np.unravel_index(sequences, counts), axis=2))
    assert np.all(steps.sum(axis=0) == 1)
    assert not steps[1].any()
    assert steps[first_axis, :, 0].all()


def test_drawn_noise_has_the_spectrum_of_its_block():
    spectrum = np.outer(np.linspace(3, 0.5, 6), np.ones(6))[None]
    block = Block(*np.full((2, 400, 16, 16, 1), 4, "f4"), spectrum)
    energies = bands.compute_band_energies(block.draw_noise(np.random.default_rng(0))[..., 0])
    np.testing.assert_allclose(energies.mean(0), 4 * spectrum[0], rtol=0.25)
