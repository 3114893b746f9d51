"""The contract that every image format satisfies, and the discovery of images in directories."""

import dataclasses
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st

from jaxsure import JaxsureError
from jaxsure.data.layout import Layout
from jaxsure.io.image import Image, saturate_cast
from jaxsure.io.images import FORMATS, check_writable, find_images, get_output_name, read_images
from tests.helpers import add_white_noise, make_scene
from tests.io.helpers import (
    NOISY_VOLUME,
    add_one,
    make_pixels,
    read_image,
    transform_file,
    truncate_file,
    write_image,
)

WRITABLE_FORMATS = [image_format for image_format in FORMATS if not image_format.output_suffix]


@given(
    st.lists(st.integers(1, 20), min_size=2, max_size=4),
    st.sampled_from(["u1", "<u2", ">u2", "i2", "f4", "f8"]),
    st.sampled_from([".tif", ".npy"]),
)
def test_array_round_trip_keeps_dtype_and_frames(tmp_path_factory, shape, dtype, suffix):
    path = tmp_path_factory.mktemp("a") / f"a{suffix}"
    image = Image.from_array(make_pixels(shape, dtype))
    write_image(path, image)
    actual = read_image(path)
    assert actual.pixels.dtype.name == image.pixels.dtype.name
    np.testing.assert_array_equal(actual.pixels, image.pixels)
    np.testing.assert_array_equal(actual.get_frames(), image.get_frames())


@pytest.mark.parametrize("image_format", WRITABLE_FORMATS, ids=lambda x: x.module_name)
def test_written_file_is_read_back_and_is_rejected_once_truncated(image_format, cli):
    rows, columns = np.indices((60, 70))
    source, target = (Path(name + image_format.suffixes[0]) for name in "ab")
    planes = (rows + 2 * columns + 9 * np.arange(3)[:, None, None]).astype("u1")
    image = Image.from_array(planes, "ZYX")
    image = image if image_format.supports_stacks else Image.from_array(planes[0])
    write_image(source, image)
    transform_file(source, target, add_one)
    tolerance = 2 if image_format.name == "JPEG" else 0
    np.testing.assert_allclose(
        read_image(target).get_frames(), image.get_frames() + 1.0, atol=tolerance
    )
    damaged_path = next(source.rglob("c/*/*/*")) if source.is_dir() else source
    truncate_file(damaged_path, damaged_path.stat().st_size * 6 // 10)
    with pytest.raises(JaxsureError, match=source.name):
        read_images(source)
    status, lines = cli("denoise", source, "--output=c.tif")
    assert (status, len(lines), set(Path().iterdir())) == (1, 1, {source, target})


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".fits", ".nii", ".npy"])
def test_error_for_a_truncated_plane_names_the_file(suffix):
    write_image(f"a{suffix}", Image.from_array(make_pixels((90, 90), "u1")))
    truncate_file(f"a{suffix}", 5000)
    with pytest.raises(JaxsureError, match=f"a{suffix}"):
        read_image(f"a{suffix}")


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((5, 64, 64), "QYX"), ((3, 64, 64), "QYX"), ((64, 64, 3), "YXC"), ((2, 64, 64, 7), "QYXC")],
)
def test_axes_of_a_bare_array_are_inferred(shape, axes):
    assert Layout.from_shape(shape).axes == axes


@given(st.permutations("TZCYX"))
def test_join_frames_inverts_split_frames_in_any_axis_order(axes):
    array = make_pixels((2, 3, 4, 5, 6), "u1")
    layout = Layout.from_shape(array.shape, "".join(axes))
    np.testing.assert_array_equal(layout.join_frames(layout.split_frames(array)), array)


def test_cast_to_integers_rounds_and_saturates():
    actual = saturate_cast(np.array([-3.0, 0.6, 254.4, 300.0]), np.dtype("u1"))
    assert actual.tolist() == [0, 1, 254, 255]


@pytest.mark.parametrize("scale", [1 / 255, 100])
def test_dtype_that_would_quantise_or_saturate_the_image_is_rejected(cli, scale):
    pixels = scale * add_white_noise(make_scene(0), 0)
    np.save("a.npy", pixels if scale < 1 else pixels.clip(0).astype("u2"))
    status, lines = cli("denoise", "a.npy", "--output=b.png", "--dtype=uint8")
    assert (status, len(lines), Path("b.png").exists()) == (1, 1, False)
    assert "uint8 would" in lines[0]


def test_dtype_that_cannot_hold_a_present_fill_value_is_rejected():
    image = dataclasses.replace(Image.from_array(make_pixels((8, 8), "i2")), fill=-9)
    check_writable(Path("a.tif"), [image], np.dtype("u1"))
    image.pixels[0, 0] = -9
    with pytest.raises(JaxsureError, match="uint8 cannot hold the fill value -9"):
        check_writable(Path("a.tif"), [image], np.dtype("u1"))


@pytest.mark.parametrize("suffix", [".npy", ".tif"])
def test_large_stack_is_memory_mapped(monkeypatch, suffix):
    for module in ("image", "formats.npy", "formats.tiff.reader", "formats.tiff.writer"):
        monkeypatch.setattr(f"jaxsure.io.{module}.MAX_IN_MEMORY_BYTES", 100)
    write_image(f"a{suffix}", Image.from_array(make_pixels((5, 30, 31), "u2")))
    image = read_image(f"a{suffix}")
    assert isinstance(image.pixels, np.memmap)
    assert isinstance(image.allocate_like().pixels, np.memmap)
    transform_file(f"a{suffix}", f"b{suffix}", add_one)
    np.testing.assert_array_equal(read_image(f"b{suffix}").pixels, image.pixels + 1)


def test_oversized_shape_in_a_header_is_rejected_before_allocation():
    for suffix in (".png", ".tif", ".fits", ".nii"):
        write_image(f"a{suffix}", Image.from_array(make_pixels((8, 8), "u1")))
    png = bytearray(Path("a.png").read_bytes())
    png[16:24] = struct.pack(">II", 10**6, 10**6)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("a.png").write_bytes(png)
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        file.pages[0].tags["ImageDescription"].overwrite("")
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[name].overwrite(10**6)
    fits_bytes, card = Path("a.fits").read_bytes(), b"NAXIS%c  = %20d"
    for axis in b"12":
        fits_bytes = fits_bytes.replace(card % (axis, 8), card % (axis, 10**6))
    Path("a.fits").write_bytes(fits_bytes)
    nifti = bytearray(Path("a.nii").read_bytes())
    nifti[40:48] = struct.pack("<4h", 3, *[32767] * 3)
    Path("a.nii").write_bytes(nifti)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("image", (10**6, 10**6), "u1", chunks=True)
    zarr.create_array("a.zarr", shape=(10**6, 10**6), dtype="u1")
    with mrcfile.new("a.mrc", NOISY_VOLUME) as file:
        file.header.nx = file.header.ny = 10**6
    for path in Path().iterdir():
        with pytest.raises(JaxsureError, match="the limit of"):
            read_images(path)


def test_pickled_array_is_not_loaded():
    np.save("a.npy", np.array([[{}]]))
    with pytest.raises(JaxsureError, match=r"a\.npy: cannot be read"):
        read_image("a.npy")


def test_references_to_other_files_are_not_followed():
    plane = NOISY_VOLUME[0]
    plane.tofile("secret")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("image", plane.shape, "i2", external=[("secret", 0, plane.nbytes)])
    zarr.create_array("a.zarr", data=plane)
    Path("a.zarr/c/0/0").unlink()
    Path("a.zarr/c/0/0").symlink_to(Path("secret").absolute())
    zarr.create_group("b.zarr", attributes={"multiscales": [{"datasets": [{"path": "../a.zarr"}]}]})
    Path("a.lif").write_text("<LMSDataContainerHeader><Reference File='secret'/>")
    messages = {"a.h5": "other files", "a.zarr": "link", "b.zarr": "not hold", "a.lif": "not a LIF"}
    for name, message in messages.items():
        with pytest.raises(JaxsureError, match=message):
            read_image(name)


def test_directory_links_are_followed_and_loops_and_permission_errors_are_reported(
    cli, monkeypatch
):
    for name in ("in", "other"):
        Path(name).mkdir()
    np.save("other/a.npy", NOISY_VOLUME[0])
    Path("in/link").symlink_to("../other")
    Path("in/loop").symlink_to(".")
    Path("in/self").symlink_to("self")
    assert find_images(Path("in")) == ([Path("in/link/a.npy")], [Path("in/loop"), Path("in/self")])
    iterdir = Path.iterdir

    def deny_link(path):
        if path.name == "link":
            raise PermissionError(13, "Permission denied", str(path))
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", deny_link)
    status, lines = cli("denoise", "in", "--output=out")
    assert (status, len(lines), "in/link" in lines[0]) == (1, 1, True)


@pytest.mark.parametrize(
    ("source", "suffix", "expected"),
    [
        ("a.JPG", None, "a.JPG"),
        ("a.nd2", None, "a.nd2.ome.tif"),
        ("a.1.JPG", "tif", "a.1.tif"),
        ("a.nii.gz", ".ome.zarr", "a.ome.zarr"),
        ("a.ome.tif", "nii.gz", "a.nii.gz"),
    ],
)
def test_output_name_replaces_the_whole_format_suffix(source, suffix, expected):
    assert get_output_name(Path(source), suffix) == expected


def test_missing_extra_is_named(cli, monkeypatch):
    Path("a.nd2").touch()
    monkeypatch.setitem(sys.modules, "nd2", None)
    monkeypatch.delitem(sys.modules, "jaxsure.io.formats.nd2", raising=False)
    status, lines = cli("denoise", "a.nd2", "--output=b.tif")
    assert (status, len(lines)) == (1, 1)
    assert "pip install 'jaxsure[microscopes]'" in lines[0]


def test_heavy_libraries_are_not_imported_at_start_up():
    heavy = {"tensorflow_datasets", "matplotlib", "astropy", "nibabel", "tifffile", "tensorboardX"}
    heavy |= {"h5py", "zarr", "pydicom", "mrcfile", "nd2", "rawpy", "xarray", "dask", "jinja2"}
    program = f"import sys, jaxsure.cli.denoise; print(*{heavy} & set(sys.modules))"
    output = subprocess.check_output(
        [sys.executable, "-c", program], text=True, cwd=Path(__file__).parents[2]
    )
    assert output.strip() == ""
