"""Sections and traces against direct indexing of the array."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.data.layout import Layout
from jaxsure.report import sequences
from jaxsure.report.views import Frame, build_views

SIZES = st.integers(2, 40)


@pytest.mark.parametrize(
    ("axes", "expected_z", "expected_t"),
    [
        ("TZYX", [3, 4, 5], [1, 4]),
        ("ZTYX", [1, 4], [3, 4, 5]),
        ("QQYX", [3, 4, 5], [1, 4]),
        ("NTYX", [], [3, 4, 5]),
        ("ZCYX", [0, 1], []),
        ("NNYX", [], []),
    ],
)
def test_sequence_follows_the_named_axis(axes, expected_z, expected_t):
    layout = Layout.from_shape((2, 3, 8, 8), axes)
    assert sequences.select_sequence(layout, "Z") == expected_z
    assert sequences.select_sequence(layout, "T") == expected_t


@given(SIZES, SIZES, SIZES, st.integers(100, 20_000))
def test_views_sections_and_traces_match_the_array_within_budget(depth, height, width, budget):
    array = np.random.default_rng(0).normal(size=(depth, height, width, 2))
    arguments = array.shape[1:], lambda index: Frame(array[index], -array[index]), budget

    views = build_views(depth, *arguments)
    assert sum(view.frame.after.size for view in views) <= budget
    assert any(f"Frame {depth // 2 + 1} of" in view.caption for view in views)

    sections = sequences.build_sections(range(depth), *arguments)
    assert sum(view.frame.after.size for view in sections) <= budget
    for view in sections:
        position, _, stride = view.caption.split(" ", 4)[4].partition(", subsampled by ")
        expected = array.take(int(position), axis=1 if view.plane == "XZ" else 2)
        step = int(stride or 1)
        np.testing.assert_array_equal(view.frame.after, -expected[::step, ::step])

    traces = sequences.build_traces(range(depth), *arguments)
    assert traces.after.size <= budget
    top, left = (np.array(traces.before.shape[1:3]) - 1) * traces.cell_size
    np.testing.assert_allclose(traces.before[:, -1, -1], array[:, top:, left:].mean((1, 2)))
