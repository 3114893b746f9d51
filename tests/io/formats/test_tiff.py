import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tifffile

from jaxsure import JaxsureError
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image
from jaxsure.io.images import check_writable
from tests.io.helpers import (
    SPACING,
    add_one,
    make_pixels,
    read_image,
    transform_file,
    truncate_file,
    write_image,
)


def average_blocks(array, factor):
    """Averages the last two axes."""
    *leading_shape, height, width = array.shape
    blocks = array.reshape(*leading_shape, height // factor, factor, width // factor, factor)
    return blocks.mean((-3, -1))


@pytest.mark.parametrize(
    ("flavour", "metadata"),
    [("imagej", {"unit": "um", "spacing": 0.5}), ("ome", {"PhysicalSizeX": 0.13, "Name": "Zé"})],
)
def test_hyperstack_keeps_its_axes_and_pixel_size(flavour, metadata):
    stack = make_pixels((2, 3, 2, 8, 9), "u2")
    options = {"resolution": (8, 8), "metadata": {"axes": "TZCYX", **metadata}, flavour: True}
    tifffile.imwrite("a.tif", stack, **options)
    assert read_image("a.tif").get_frames().shape == (6, 8, 9, 2)
    transform_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("TZCYX", (8, 8))
        np.testing.assert_array_equal(file.asarray(), stack)
        assert all(str(value) in file.pages[0].description for value in metadata.values())


def test_imagej_units_and_origin_apply_per_axis():
    metadata = {"axes": "ZYX", "unit": "nm", "zunit": "mm", "spacing": 3, "xorigin": -10}
    stack = make_pixels((2, 8, 9), "u1")
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(0.5, 0.25), metadata=metadata)
    geometry = read_image("a.tif").geometry
    assert geometry.spacing == pytest.approx({"X": 0.002, "Y": 0.004, "Z": 3000})
    assert geometry.origin == pytest.approx({"X": 0.02})


@pytest.mark.parametrize("is_ome", [False, True])
def test_every_series_is_preserved(is_ome):
    arrays = [make_pixels((5, 8, 9), "u2"), make_pixels((6, 7, 3), "u1")]
    with tifffile.TiffWriter("a.tif", ome=is_ome) as file:
        for array in arrays:
            file.write(array)
    transform_file("a.tif", "b.tif", dtype="f4")
    for index, array in enumerate(arrays):
        np.testing.assert_array_equal(tifffile.imread("b.tif", series=index), array)
    with pytest.raises(JaxsureError, match="2 separate images"):
        transform_file("a.tif", "b.npy")


@pytest.mark.parametrize(
    "options",
    [{"imagej": True}, {"ome": True}, {}, {"metadata": None}, {"compression": "zlib"}],
    ids=["imagej", "ome", "shaped", "pages", "compressed"],
)
def test_stack_truncated_at_any_offset_is_rejected(options):
    tifffile.imwrite("a.tif", make_pixels((6, 40, 41), "u2"), **options)
    for size in reversed(range(100, Path("a.tif").stat().st_size - 20, 97)):
        truncate_file("a.tif", size)
        with pytest.raises(JaxsureError, match=r"a\.tif"):
            read_image("a.tif")


def test_file_of_one_stage_position_does_not_load_its_siblings():
    names = [f"a_MMStack_Pos{index}.ome.tif" for index in range(3)]
    images = "".join(
        f'<Image ID="Image:{i}" Name="Pos{i}"><Pixels ID="Pixels:{i}" DimensionOrder="XYCZT" '
        'Type="uint8" SizeX="9" SizeY="8" SizeC="1" SizeZ="1" SizeT="1"><TiffData IFD="0" '
        f'PlaneCount="1"><UUID FileName="{name}">urn:uuid:{i}</UUID></TiffData></Pixels></Image>'
        for i, name in enumerate(names)
    )
    namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
    for i, name in enumerate(names):
        xml = f'<?xml version="1.0"?><OME xmlns="{namespace}" UUID="urn:uuid:{i}">{images}</OME>'
        tifffile.imwrite(name, np.full((8, 9), i, "u1"), description=xml, metadata=None)
    transform_file(names[1], "b.ome.tif")
    assert read_image("b.ome.tif").pixels.mean() == 1
    assert 'Name="Pos1"' in tifffile.tiffcomment("b.ome.tif")


def test_vendor_text_is_preserved():
    text = "[Scan]\r\nPixelWidth=3.37e-009\r\n"
    tifffile.imwrite("a.tif", make_pixels((8, 9), "u1"), extratags=[(34682, "s", 0, text)])
    transform_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert file.fei_metadata["Scan"]["PixelWidth"] == 3.37e-9


def test_non_ascii_channel_names_are_preserved():
    metadata = {"axes": "CYX", "Description": "Pixels of cells", "Channel": {"Name": ["é", "b"]}}
    tifffile.imwrite("a.tif", make_pixels((2, 8, 9), "u1"), ome=True, metadata=metadata)
    transform_file("a.tif", "b.tif")
    assert read_image("b.tif").channel_names == ("é", "b")


def test_latin_1_micro_sign_in_an_imagej_unit_is_preserved():
    text, pixels = "ImageJ=1.53\nunit=µm\n".encode("latin-1"), make_pixels((8, 9), "u1")
    tifffile.imwrite("a.tif", pixels, description=text, metadata=None, resolution=(4, 4))
    transform_file("a.tif", "b.tif")
    assert read_image("b.tif").geometry.spacing == {"X": 0.25, "Y": 0.25}


@pytest.mark.parametrize("max_bytes", [100, 2**27])
def test_tags_of_a_big_endian_file_keep_their_values(monkeypatch, max_bytes):
    for module in ("reader", "writer"):
        monkeypatch.setattr(f"jaxsure.io.formats.tiff.{module}.MAX_IN_MEMORY_BYTES", max_bytes)
    stack = make_pixels((5, 8, 9), "u2")
    tags = [(274, "H", 1, 1, True), (33550, "d", 3, (30, 30, 0), True)]
    tifffile.imwrite("a.tif", stack, byteorder=">", extratags=tags)
    transform_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        np.testing.assert_array_equal(file.asarray(), stack)
        assert [file.pages[0].tags.valueof(code) for code in (274, 33550)] == [1, (30, 30, 0)]
    assert "GeoTIFF coordinates" in transform_file("a.tif", "b.npy")


@pytest.mark.parametrize("dtype", [None, "f4"])
@pytest.mark.parametrize(("is_ome", "subifd_count"), [(True, 2), (False, 2), (False, None)])
def test_pyramid_levels_are_rebuilt_from_the_result(is_ome, subifd_count, dtype):
    stack, options = make_pixels((2, 64, 96), "u2"), {"tile": (16, 32), "compression": "zlib"}
    with tifffile.TiffWriter("a.tif", ome=is_ome) as file:
        for _ in range(2):
            file.write(stack, subifds=subifd_count, metadata={"axes": "CYX"}, **options)
            for factor in (2, 4):
                metadata = None if is_ome else {"axes": "CYX"}
                file.write(
                    stack[:, ::factor, ::factor], subfiletype=1, metadata=metadata, **options
                )
    transform_file("a.tif", "b.tif", add_one, dtype)
    with tifffile.TiffFile("b.tif") as file:
        assert (file.is_ome, len(file.series)) == (is_ome, 2)
        for series in file.series:
            for factor, level in zip((1, 2, 4), series.levels, strict=True):
                assert (level.axes, level.dtype, level.keyframe.tile) == (
                    "CYX",
                    dtype or "u2",
                    (16, 32),
                )
                assert level.keyframe.is_subifd == bool(subifd_count and factor > 1)
                np.testing.assert_allclose(
                    level.asarray(), average_blocks(stack + 1, factor), atol=0.5
                )


def test_overviews_skip_fill_values_and_masks_and_labels_are_copied():
    pixels, mask = make_pixels((40, 40), "i2"), make_pixels((40, 40), "u1") > 50
    pixels[:2, :3] = -9
    label, no_data = make_pixels((6, 20, 3), "u1"), [(42113, "s", 0, "-9")]
    with tifffile.TiffWriter("a.tif") as file:
        file.write(pixels, metadata=None, extratags=no_data)
        file.write(mask, subfiletype=4, photometric="mask", metadata=None)
        for size in (20, 7):
            file.write(pixels[:size, :size], subfiletype=1, metadata=None, extratags=no_data)
        file.write(mask[::2, ::2], subfiletype=5, photometric="mask", metadata=None)
        file.write(label, subfiletype=1, metadata=None)
    assert read_image("a.tif").pixels.shape == (40, 40)
    transform_file("a.tif", "b.tif", lambda frame: np.where(frame < 0, frame, 77))
    with tifffile.TiffFile("b.tif") as file:
        assert [page.subfiletype for page in file.pages] == [0, 4, 1, 1, 5, 1]
        _, full_mask, half, smallest, half_mask, new_label = (x.asarray() for x in file.pages)
    assert (half[0, 0], set(half.flat[1:]), set(smallest.flat)) == (-9, {77}, {77})
    for actual, expected in ((full_mask, mask), (half_mask, mask[::2, ::2]), (new_label, label)):
        np.testing.assert_array_equal(actual, expected)
    assert "the mask" in transform_file("a.tif", "b.fits")


def test_truncated_pyramid_is_rejected():
    pixels = make_pixels((64, 64), "u1")
    with tifffile.TiffWriter("a.tif") as file:
        file.write(pixels, subifds=1, metadata=None)
        file.write(pixels[::2, ::2], subfiletype=1, metadata=None)
    for size in reversed(range(4000, Path("a.tif").stat().st_size, 29)):
        truncate_file("a.tif", size)
        with pytest.raises(JaxsureError, match=r"a\.tif"):
            read_image("a.tif")


def test_ome_suffix_converts_another_kind_of_tiff():
    stack, metadata = make_pixels((2, 8, 9), "u1"), {"axes": "ZYX", "unit": "um", "spacing": 3}
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(2, 2), metadata=metadata)
    assert transform_file("a.tif", "b.ome.tif") == ""
    with tifffile.TiffFile("b.ome.tif") as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        np.testing.assert_array_equal(file.asarray(), stack)
    assert (pixels["SizeZ"], pixels["PhysicalSizeZ"], pixels["PhysicalSizeX"]) == (2, 3, 0.5)


@pytest.mark.parametrize("dtype", ["f2", "i8"])
def test_dtype_that_ome_lacks_gives_a_plain_tiff_or_an_early_error(dtype):
    image = Image.from_array(make_pixels((2, 8, 9), dtype), "ZYX")
    image = dataclasses.replace(image, geometry=Geometry(SPACING))
    assert write_image("a.tif", image) == ["the slice spacing"]
    np.testing.assert_array_equal(tifffile.imread("a.tif"), image.pixels)
    with pytest.raises(JaxsureError, match="OME-TIFF cannot hold"):
        check_writable(Path("a.ome.tif"), [image])
