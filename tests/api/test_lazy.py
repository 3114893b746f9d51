"""Denoising xarray and dask arrays."""

import dask.array as da
import distributed
import hypothesis
import hypothesis.strategies as st
import numpy as np
import xarray as xr

import jaxsure
from tests.helpers import add_white_noise, compute_mse, make_scene

CLEAN = np.stack([make_scene(0, (48, 56))] * 20)
MOVIE = add_white_noise(CLEAN, 0)


def test_data_array_keeps_its_labels_and_its_dimension_names_give_the_axes():
    pixels, coordinates = MOVIE[:3].transpose(1, 2, 0), {"time": [0.0, 0.5, 1.0]}
    array = xr.DataArray(pixels, coordinates, ("y", "x", "time"), "movie", {"units": "counts"})
    output = jaxsure.denoise(array)
    xr.testing.assert_identical(output, array.copy(data=jaxsure.denoise(pixels, axes="YXT")))
    assert compute_mse(output, CLEAN[0, ..., None]) < compute_mse(pixels, CLEAN[0, ..., None]) / 8
    lazy = jaxsure.denoise(array.chunk(x=20))
    assert lazy.chunks == array.chunk(x=20).chunks
    xr.testing.assert_allclose(lazy.compute(), output, atol=1e-3)


def test_any_chunking_matches_numpy(monkeypatch):
    monkeypatch.setattr("jaxsure.inference.multiframe.denoiser.MAX_WINDOW_FRAMES", 9)
    movie = MOVIE[:12]
    expected = jaxsure.denoise(movie)

    @hypothesis.settings(max_examples=2)
    @hypothesis.given(st.tuples(*[st.integers(7, 60)] * 3))
    def check_chunking(chunks):
        lazy = jaxsure.denoise(da.from_array(movie, chunks))
        assert isinstance(lazy, da.Array)
        np.testing.assert_allclose(lazy.compute(scheduler="synchronous"), expected, atol=1e-3)

    check_chunking()


def test_tiles_of_large_frames_match_numpy(monkeypatch, model):
    monkeypatch.setattr("jaxsure.inference.tiled.TILE_SIZE", 64)
    frames = add_white_noise(np.stack([make_scene(seed, (150, 200)) for seed in range(2)]), 0)
    lazy = jaxsure.denoise(da.from_array(frames, 70), model)
    np.testing.assert_allclose(lazy.compute(), jaxsure.denoise(frames, model), atol=1e-3)


def test_two_worker_processes_match_numpy():
    movies = MOVIE[:8].reshape(2, 4, 48, 56)
    expected = jaxsure.denoise(movies, axes="NTYX")  # This also fills the compilation cache.
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, **options) as cluster, cluster.get_client():
        lazy = jaxsure.denoise(da.from_array(movies, 9), axes="NTYX")
        np.testing.assert_allclose(lazy.compute(), expected, atol=1e-3)
