import dataclasses

import ngff_zarr
import numpy as np
import pytest
import tifffile
import xarray
import zarr

from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image
from tests.io.helpers import (
    NOISY_VOLUME,
    SPACING,
    add_one,
    make_pixels,
    read_image,
    transform_file,
    write_image,
)


@pytest.mark.parametrize(("version", "dtype"), [("0.4", "f4"), ("0.5", None)])
def test_ome_zarr_pyramid_is_rebuilt(version, dtype):
    image = ngff_zarr.to_ngff_image(NOISY_VOLUME, "zyx", {"z": 2, "y": 0.5, "x": 0.5})
    pyramid = ngff_zarr.to_multiscales(image, [{"z": 1, "y": 2, "x": 2}], chunks=16)
    ngff_zarr.to_ngff_zarr("a.zarr", pyramid, version=version)
    assert read_image("a.zarr").fill is None
    transform_file("a.zarr", "b.zarr", lambda frame: 2 * frame, dtype)
    fine, coarse = ngff_zarr.from_ngff_zarr("b.zarr").images
    np.testing.assert_array_equal(fine.data, 2 * NOISY_VOLUME)
    means = 2 * NOISY_VOLUME.reshape(4, 24, 2, 24, 2).mean((2, 4))
    np.testing.assert_allclose(coarse.data, means, atol=0.5)
    assert (fine.scale, fine.data.dtype) == ({"z": 2, "y": 0.5, "x": 0.5}, dtype or "i2")


def test_new_ome_zarr_has_aligned_levels_units_and_channel_names():
    image = Image.from_array(make_pixels((2, 8, 600), "u1"), "CYX")
    geometry = Geometry(SPACING, {"X": 10})
    write_image("a.zarr", dataclasses.replace(image, geometry=geometry, channel_names=("a", "b")))
    levels = ngff_zarr.from_ngff_zarr("a.zarr").images
    assert [(x.scale["x"], x.translation["x"]) for x in levels] == [(0.25, 10), (0.5, 10.125)]
    assert levels[0].axes_units["x"] == "micrometer"
    assert read_image("a.zarr").channel_names == ("a", "b")


def test_transformations_of_the_whole_multiscale_follow_those_of_the_level():
    def list_transformations(scale, shift):
        return [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]

    multiscale = {
        "axes": [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"],
        "datasets": [
            {"path": "0", "coordinateTransformations": list_transformations([1, 2], [0, 5])}
        ],
        "coordinateTransformations": list_transformations([200, 200], [3000, 4000]),
    }
    group = zarr.create_group("a.zarr", attributes={"ome": {"multiscales": [multiscale]}})
    group.create_array("0", data=NOISY_VOLUME[0])
    geometry = read_image("a.zarr").geometry
    assert geometry.spacing == pytest.approx({"Y": 0.2, "X": 0.4})
    assert geometry.origin == pytest.approx({"Y": 3, "X": 5})


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_shards_and_codecs_survive_a_change_of_dtype(zarr_format):
    if zarr_format == 3:
        options = {"shards": (2, 48, 48), "compressors": zarr.codecs.GzipCodec(level=3)}
    else:
        options = {"compressors": {"id": "gzip", "level": 3}, "order": "F"}
    source = zarr.create_array(
        "a.zarr", data=NOISY_VOLUME, chunks=(1, 16, 16), zarr_format=zarr_format, **options
    )
    transform_file("a.zarr", "b.zarr", add_one, "f4")
    result = zarr.open_array("b.zarr")
    for name in ("chunks", "shards", "compressors", "order"):
        assert getattr(result, name) == getattr(source, name)
    assert result.dtype == "f4"
    np.testing.assert_array_equal(result[:], NOISY_VOLUME + 1)


@pytest.mark.parametrize("dtype", [None, "f8"])
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [{"dtype": "i2"}, {"dtype": "f4"}, {"dtype": "i2", "scale_factor": 0.25, "add_offset": 100.0}],
    ids=["integer", "float", "packed"],
)
def test_xarray_fill_values_and_scaling_are_honoured(encoding, zarr_format, dtype):
    pixels = NOISY_VOLUME.astype(float)
    pixels[1, :5] = np.nan
    dataset = xarray.Dataset({"data": (("time", "lat", "lon"), pixels)}, {"lat": np.arange(48.0)})
    encoding = {"data": encoding | {"_FillValue": -9999}}
    dataset.to_zarr("a.zarr", encoding=encoding, zarr_format=zarr_format, consolidated=False)
    fill = read_image("a.zarr").fill
    assert fill == (None if "scale_factor" in encoding["data"] else -9999)

    def add_one_except_to_fill(frame):
        return np.where(frame == fill, frame, frame + 1)

    transform_file("a.zarr", "b.zarr", add_one_except_to_fill, dtype)
    np.testing.assert_array_equal(
        xarray.open_zarr("b.zarr", consolidated=False)["data"], pixels + 1
    )
    assert transform_file("a.zarr", "b.tif", dtype=dtype) == "the coordinates along Y"
    with tifffile.TiffFile("b.tif") as file:
        exported = file.asarray()
        is_missing = np.isnan(exported) | (exported == file.pages.first.nodata) & (fill is not None)
    np.testing.assert_array_equal(np.where(is_missing, np.nan, exported), pixels)


def test_default_fill_value_of_a_plain_zarr_2_array_is_data():
    zarr.create_array("a.zarr", data=NOISY_VOLUME, zarr_format=2, fill_value=0)
    assert read_image("a.zarr").fill is None
