"""Conversion between every pair of formats, judged by each format's reference library.

A property must survive if both formats can store it. Otherwise the conversion must report its
loss, and the output must not contain another value in its place.
"""

import dataclasses
import io
import itertools
import logging
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageCms
import pytest
from scipy.spatial.transform import Rotation

from jaxsure import JaxsureError
from jaxsure.io.colour import Colour
from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image, Scaling
from jaxsure.io.images import FORMATS
from tests.io.formats.test_microscopes import save_czi, save_lif, save_nd2
from tests.io.helpers import SPACING, make_pixels, read_image, transform_file, write_image
from tests.io.reference_readers import OBSERVERS, observe_file

SUFFIXES = list(OBSERVERS)
STACK_SUFFIXES = [suffix for suffix in SUFFIXES if suffix not in (".png", ".jpg")]
# The formats that must store each property, by the phrase that reports its loss.
STORING_SUFFIXES = {
    "pixel size": {*SUFFIXES} - {".jpg", ".npy"},
    "slice spacing": {*STACK_SUFFIXES} - {".npy"},
    "time step": {*STACK_SUFFIXES} - {".npy", ".mrc"},
    "origin": {".tif", ".fits", ".mrc", ".h5", ".zarr"},
    "position in the patient": {".nii", ".dcm"},
    "fill value": {".tif", ".fits", ".h5", ".dcm", ".zarr"},
    "colour profile": {".png", ".jpg", ".tif", ".dcm"},
    "meaning of the axes": {*SUFFIXES} - {".npy", ".mrc"},
}
# The sizes differ, so that each identifies its axis in a file without labels.
SIZES = {"T": 2, "Z": 5, "Y": 16, "X": 24, "C": 3}


def parametrize_pairs(suffixes):
    return pytest.mark.parametrize(
        ("source", "target"), list(itertools.product(suffixes, repeat=2))
    )


@dataclasses.dataclass
class Conversion:
    """Writes `image` in the format `source`, and converts that file to the format `target`."""

    image: Image
    source: str
    target: str

    def __post_init__(self):
        self.notes = "; ".join(write_image(f"a{self.source}", self.image))
        self.notes += transform_file(f"a{self.source}", f"b{self.target}")
        self.result = observe_file(f"b{self.target}")

    def preserves(self, name, may_drop=False):
        """Returns whether no loss of the property was reported. Both formats must then allow it."""
        is_storable = {self.source, self.target} <= STORING_SUFFIXES[name]
        assert name not in self.notes or may_drop or not is_storable
        return name not in self.notes

    def get_pixels(self):
        """Returns the result's pixels in the original axis order."""
        if self.result.pixels.ndim < self.image.pixels.ndim:  # DICOM merges unnamed axes.
            return self.result.pixels.reshape(self.image.pixels.shape)
        return self.result.pixels.transpose(
            list(map(self.result.pixels.shape.index, self.image.pixels.shape))
        )

    def check_axes(self):
        if self.preserves("meaning of the axes") and ".npy" not in (self.source, self.target):
            assert tuple(SIZES[axis] for axis in self.result.axes) == self.result.pixels.shape

    def check_spacing(self, may_drop=""):
        expected = {}
        for axis, step in self.image.geometry.spacing.items():
            name = {"Z": "slice spacing", "T": "time step"}.get(axis, "pixel size")
            if self.preserves(name, axis in may_drop):
                expected[axis] = step
        assert self.result.spacing == pytest.approx(expected, rel=1e-5)


def create_generator(*labels):
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def test_every_writable_format_has_a_reference_reader():
    assert {x.suffixes[0] for x in FORMATS if not x.output_suffix} == set(SUFFIXES)


@pytest.mark.parametrize("axes", ["ZYX", "TYX", "TZYX"])
@parametrize_pairs(STACK_SUFFIXES)
def test_stack_keeps_its_axes_spacing_origin_and_fill_value(source, target, axes):
    rng = create_generator(source, target, axes)
    pixels = rng.integers(-500, 500, [SIZES[axis] for axis in axes]).astype("i2")
    pixels[..., 2, 3:6] = -999
    spacing = {axis: rng.uniform(0.1, 3) for axis in axes}
    origin = {axis: rng.uniform(-50, 50) for axis in axes if axis != "T"}
    image = Image.from_array(pixels, axes)
    image = dataclasses.replace(image, geometry=Geometry(spacing, origin), fill=-999)
    conversion = Conversion(image, source, target)
    conversion.check_axes()
    # DICOM has no time step between volumes. MRC leaves T unnamed, which rules out OME metadata.
    has_unnamed_axis = source == ".mrc" and "T" in axes
    conversion.check_spacing(
        "T" if ".dcm" in (source, target) and "Z" in axes else "Z" if has_unnamed_axis else ""
    )
    is_origin_preserved = conversion.preserves("origin", may_drop=has_unnamed_axis)
    assert conversion.result.origin == pytest.approx(
        origin if is_origin_preserved else {}, rel=1e-5
    )
    is_masked = conversion.preserves("fill value")
    expected = np.where((pixels == -999) & is_masked, np.nan, pixels)
    np.testing.assert_array_equal(conversion.get_pixels(), expected)


@pytest.mark.parametrize("handedness", [1, -1])
@parametrize_pairs(STACK_SUFFIXES)
def test_scan_keeps_its_patient_coordinates_and_physical_values(source, target, handedness):
    rng = create_generator(source, target, handedness)
    steps, affine = rng.uniform(0.3, 4, 3), np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * steps * [1, 1, handedness]
    affine[:3, 3] = rng.uniform(-100, 100, 3)
    scaling = Scaling(np.dtype("i2"), 0.25, -1024)
    pixels = scaling.decode(rng.integers(0, 4000, [SIZES[axis] for axis in "ZYX"])).astype("f4")
    geometry = Geometry(dict(zip("XYZ", 1000 * steps, strict=True)), patient_affine=affine)
    image = dataclasses.replace(Image.from_array(pixels, "ZYX"), geometry=geometry, scaling=scaling)
    if target == ".dcm" and source not in (".dcm", ".nii"):  # DICOM cannot hold unscaled floats.
        image = dataclasses.replace(image, pixels=pixels.astype("i2"), scaling=None)
    conversion = Conversion(image, source, target)
    conversion.check_axes()
    conversion.check_spacing()
    np.testing.assert_array_equal(conversion.get_pixels(), image.pixels)
    if conversion.preserves("position in the patient"):
        np.testing.assert_allclose(conversion.result.affine, affine, atol=1e-4)
    else:
        assert conversion.result.affine is None
    assert not conversion.result.origin


def render_in_srgb(pixels, profile):
    picture, srgb = PIL.Image.fromarray(pixels.astype("u1")), PIL.ImageCms.createProfile("sRGB")
    return np.asarray(PIL.ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb), float)


@parametrize_pairs(SUFFIXES)
def test_photograph_keeps_its_displayed_colour_and_pixel_size(source, target):
    rng = create_generator(source, target)
    rows, columns = np.indices((SIZES["Y"], SIZES["X"]))[..., None]
    pixels = (rng.permutation([70, 100, 130]) + rows + rng.uniform(0, 2, 3) * columns).astype("u1")
    profile = imagecodecs.cms_profile(rng.choice(["adobergb", "displayp3"]).item())
    image = dataclasses.replace(
        Image.from_array(pixels, "YXS"),
        colour=Colour(icc_profile=profile),
        geometry=Geometry({axis: rng.uniform(0.1, 3) for axis in "XY"}),
    )
    if source == ".mrc" and target in (".png", ".jpg"):  # MRC stores channels as frames.
        with pytest.raises(JaxsureError, match="cannot hold"):
            Conversion(image, source, target)
        return
    conversion = Conversion(image, source, target)
    conversion.check_axes()
    conversion.check_spacing()
    tolerance = 4 if ".jpg" in (source, target) else 0
    np.testing.assert_allclose(conversion.get_pixels(), pixels, atol=tolerance)
    if conversion.preserves("colour profile"):
        actual = render_in_srgb(conversion.get_pixels(), conversion.result.profile)
        np.testing.assert_array_equal(actual, render_in_srgb(conversion.get_pixels(), profile))
    else:
        assert conversion.result.profile is None


@pytest.mark.parametrize("target", STACK_SUFFIXES)
@pytest.mark.parametrize("source", [".nd2", ".czi", ".lif"])
def test_microscope_file_keeps_its_values_and_voxel_size(source, target):
    volume = make_pixels([SIZES[axis] for axis in "ZYX"], "u2")
    save_nd2("a.nd2", volume[..., None])
    save_czi("a.czi", volume[None, None])
    save_lif("a.lif", volume)
    transform_file(f"a{source}", f"b{target}")
    result = observe_file(f"b{target}")
    np.testing.assert_array_equal(result.pixels, volume.T if target == ".nii" else volume)
    spacing = (
        SPACING | {"Y": SPACING["X"]} if source == ".nd2" else SPACING
    )  # Its pixels are square.
    assert result.spacing == pytest.approx({} if target == ".npy" else spacing, rel=1e-5)


@pytest.mark.parametrize("source", [".tif", ".nii", ".zarr", ".h5", ".fits"])
@pytest.mark.parametrize("target", [".ome.tif", ".nii.gz", ".zarr", ".h5", ".fits"])
def test_five_axes_keep_their_meaning_and_steps(source, target):
    image = Image.from_array(make_pixels((3, 2, 4, 9, 10), "u2"), "ZCTYX")
    write_image(f"a{source}", dataclasses.replace(image, geometry=Geometry(SPACING)))
    assert transform_file(f"a{source}", f"b{target}") == ""
    result = read_image(f"b{target}").reorder_axes("ZCTYX")
    np.testing.assert_array_equal(result.pixels, image.pixels)
    assert result.geometry.spacing == pytest.approx(SPACING)


def test_losses_are_logged_as_one_warning(caplog):
    image = Image.from_array(make_pixels((2, 8, 9), "u1"), "CYX")
    with caplog.at_level(logging.WARNING, "jaxsure"):
        write_image("a.npy", dataclasses.replace(image, channel_names=("a", "b"), fill=0))
        write_image("b.npy", Image.from_array(make_pixels((8, 9, 3), "u1"), "YXS"))
    (message,) = caplog.messages
    assert message.startswith("a.npy: ")
    assert all(text in message for text in ("axes (CYX)", "channel names", "fill value (0)"))
