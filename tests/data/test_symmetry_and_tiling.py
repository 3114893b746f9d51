import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.data.symmetry import average_flips, orient_image, restore_orientation
from jaxsure.data.tiling import plan_tiles
from tests.helpers import draw_normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_eight_orientations_are_distinct_and_invertible():
    image = np.arange(6).reshape(2, 3)
    assert len({str(orient_image(image, index)) for index in range(8)}) == 8
    assert all(
        np.array_equal(restore_orientation(orient_image(image, index), index), image)
        for index in range(8)
    )


@pytest.mark.parametrize("shape", [(5, 5), (4, 6)])
def test_flip_averaging_makes_function_equivariant(shape):
    y = draw_normal(shape)
    rotated = average_flips(lambda x: jnp.cumsum(x, 0), jnp.rot90(y), 8)
    expected = jnp.rot90(average_flips(lambda x: jnp.cumsum(x, 0), y, 8))
    np.testing.assert_allclose(rotated, expected, atol=1e-5)


@given(
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.integers(0, 20),
    st.sampled_from([1, 2, 4, 8]),
    st.integers(8, 64),
)
def test_tiles_cover_image_once_with_full_context(shape, radius, stride, tile_size):
    cover, windows = np.zeros(shape, int), set()
    for tile in plan_tiles(shape, radius, stride, tile_size):
        cover[tile.target] += 1
        windows.add(cover[tile.window].shape)
        for size, window, inner, target in zip(shape, *tile, strict=True):
            assert window.start % stride == 0 == (size - window.stop) % stride
            assert window.start + inner.start == target.start
            assert window.start <= max(target.start - radius, 0)
            assert window.stop >= min(target.stop + radius, size)
    assert np.all(cover == 1)
    assert len(windows) == 1
