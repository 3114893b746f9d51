import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.divergence.lattice import (
    assign_block_colours,
    assign_lattice_colours,
    find_best_lattice,
)

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize(("count", "distance_squared"), [(2, 2), (5, 5), (13, 13), (18, 18)])
def test_lattice_maximises_distance_within_colour(count, distance_squared):
    colours, _ = assign_lattice_colours((21, 21), count)
    offsets = np.argwhere(colours == colours[10, 10]) - 10
    assert np.sort((offsets**2).sum(1))[1] == distance_squared


@given(st.integers(3, 200))
def test_channels_of_one_pixel_have_distinct_colours(count):
    step = find_best_lattice((64, 64, 3), count)[2]
    assert count < 6 or len({0, step, 2 * step % count}) == 3


@given(st.integers(0, 4))
def test_block_colours_never_repeat_within_radius(radius):
    colours, count = assign_block_colours((7, 6, 2), radius)
    assert set(np.unique(colours)) == set(range(count))
    for colour in range(count):
        where = np.argwhere(np.asarray(colours) == colour)[:, :2]
        distances = np.abs(where[:, None] - where).max(2)
        assert np.all((distances > radius) | np.eye(len(where), dtype=bool))
