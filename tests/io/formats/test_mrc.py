import io
import struct
from pathlib import Path

import mrcfile
import numpy as np
import pytest

from jaxsure.io.image import Image
from tests.io.helpers import add_one, make_pixels, read_image, transform_file, write_image

VOLUME = np.minimum(make_pixels((3, 9, 10), "u1"), 250)


def write_imod_stamp(path, flags):
    with Path(path).open("r+b") as file:
        file.seek(152)
        file.write(struct.pack("<ii", 1146047817, flags))


def test_header_and_imod_unsigned_bytes_are_preserved():
    with mrcfile.new("a.mrc", VOLUME.view("i1")) as file:
        file.voxel_size, file.header.origin.x = (1.5, 1.5, 3), 7
        file.add_label("tilt series")
        file.set_extended_header(np.arange(4, dtype="i4"))
    write_imod_stamp("a.mrc", flags=0)
    np.testing.assert_array_equal(read_image("a.mrc").pixels, VOLUME)
    transform_file("a.mrc", "b.mrc", add_one)
    with mrcfile.open("b.mrc") as file:
        np.testing.assert_array_equal(file.data.view("u1"), VOLUME + 1)
        assert (file.voxel_size.item(), file.header.origin.x) == ((1.5, 1.5, 3), 7)
        assert "tilt series" in file.get_labels()
        assert file.extended_header.tobytes() == np.arange(4, dtype="i4").tobytes()


@pytest.mark.parametrize(
    ("minimum", "maximum", "version", "imod_flags", "expected"),
    [
        (0, 250, 20141, None, "u1"),
        (-2, 250, 0, None, "u1"),
        (-120, 130, 0, None, "i1"),
        (-128, 127, 0, None, "i1"),
        (0, 0, 0, None, "u1"),
        (0, -1, 20141, None, "i1"),
        (0, 250, 0, 1, "i1"),
    ],
)
def test_byte_signedness_follows_imod(minimum, maximum, version, imod_flags, expected):
    with mrcfile.new("a.mrc", VOLUME.view("i1")) as file:
        file.header.dmin, file.header.dmax, file.header.nversion = minimum, maximum, version
    if imod_flags is not None:
        write_imod_stamp("a.mrc", imod_flags)
    transform_file("a.mrc", "b.mrc")
    for name in ("a.mrc", "b.mrc"):
        np.testing.assert_array_equal(read_image(name).pixels, VOLUME.view(expected))


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f4"])
def test_new_file_passes_the_reference_validator(dtype):
    write_image("a.mrc", Image.from_array(VOLUME.astype(dtype), "ZYX"))
    messages = io.StringIO()
    assert mrcfile.validate("a.mrc", messages), messages.getvalue()
    np.testing.assert_array_equal(mrcfile.read("a.mrc"), VOLUME)


def test_start_indices_give_the_origin_of_a_map():
    with mrcfile.new("a.map", VOLUME.astype("f4")) as file:
        file.voxel_size, file.nstart = (1, 2, 3), (10, 20, 30)
    assert read_image("a.map").geometry.origin == pytest.approx({"X": 1e-3, "Y": 4e-3, "Z": 9e-3})
