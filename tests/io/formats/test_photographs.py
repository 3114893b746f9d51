"""PNG, JPEG and camera raw, and the colour and EXIF data that they share with TIFF."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageCms
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest
import tifffile
from PIL.ExifTags import IFD, Base

from jaxsure import JaxsureError
from jaxsure.io.image import Image
from tests.helpers import add_white_noise, compute_mse, make_scene
from tests.io.helpers import make_pixels, read_image, transform_file, truncate_file, write_image

SUFFIXES = [".png", ".jpg", ".tif"]
PICTURE = PIL.Image.fromarray(
    np.dstack([make_scene(0), make_scene(0).T, 255 - make_scene(0)])[:48].astype("u1")
)


def render_in_srgb(picture, profile=None):
    """Returns the pixels as a colour-managed viewer shows them."""
    profile = profile or picture.info.get("icc_profile")
    if profile is None:
        return np.asarray(picture)
    srgb = PIL.ImageCms.createProfile("sRGB")
    return np.asarray(
        PIL.ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB")
    )


@pytest.mark.parametrize("shape", [(5, 3), (5, 7, 2), (5, 7, 3), (5, 7, 4)])
@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
def test_png_round_trip(shape, dtype):
    write_image("a.PNG", Image.from_array(make_pixels(shape, dtype)))
    np.testing.assert_array_equal(read_image("a.PNG").pixels, make_pixels(shape, dtype))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_palette_is_expanded_to_rgb(suffix):
    picture = PIL.Image.fromarray(make_pixels((9, 7, 3), "u1")).quantize(16)
    picture.save(f"a{suffix}")
    np.testing.assert_array_equal(read_image(f"a{suffix}").pixels, picture.convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_alpha_is_not_denoised(suffix):
    pixels = make_pixels((9, 7, 4), "u1")
    PIL.Image.fromarray(pixels).save(f"a{suffix}")
    transform_file(f"a{suffix}", f"b{suffix}", np.zeros_like)
    np.testing.assert_array_equal(PIL.Image.open(f"b{suffix}"), pixels * [0, 0, 0, 1])


def test_premultiplied_alpha_is_divided_out_for_png():
    pixels = np.full((8, 8, 4), (100, 50, 20, 128), "u1")
    tifffile.imwrite("a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    transform_file("a.tif", "b.png")
    np.testing.assert_allclose(PIL.Image.open("b.png"), PIL.Image.open("a.tif"), atol=1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_same_format_keeps_orientation_author_and_print_size(suffix):
    exif = PIL.Image.Exif()
    exif.update({Base.Orientation: 3, Base.Artist: "<b>=1"})
    PIL.Image.new("RGB", (8, 8), (90, 90, 90)).save(f"a{suffix}", exif=exif, dpi=(254, 254))
    transform_file(f"a{suffix}", f"b{suffix}")
    result = PIL.Image.open(f"b{suffix}")
    assert (result.getexif()[Base.Orientation], result.getexif()[Base.Artist]) == (3, "<b>=1")
    assert tuple(map(float, result.info["dpi"])) == pytest.approx((254, 254))
    assert np.all(np.asarray(result) == 90)
    assert not read_image(f"b{suffix}").geometry.spacing


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("source", "target"), [("a.jpg", "b.png"), ("a.png", "b.tif"), ("a.tif", "b.png")]
)
def test_conversion_applies_the_orientation_once(source, target, orientation):
    exif = PIL.Image.Exif()
    exif.update({Base.Orientation: orientation, Base.Model: "camera"})
    PICTURE.save(source, exif=exif)
    transform_file(source, target)
    expected, actual = (PIL.ImageOps.exif_transpose(PIL.Image.open(x)) for x in (source, target))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "CMYK"), ("a.tif", "CMYK"), ("a.tif", "YCbCr")]
)
def test_conversion_turns_other_colour_models_into_rgb(name, mode):
    PICTURE.convert(mode).save(name)
    transform_file(name, "b.png")
    assert compute_mse(PIL.Image.open("b.png"), PICTURE) < 20


def test_conversion_inverts_a_min_is_white_image():
    expected = np.asarray(PICTURE.convert("L"))
    tifffile.imwrite("a.tif", 255 - expected, photometric="miniswhite")
    transform_file("a.tif", "b.png")
    np.testing.assert_array_equal(PIL.Image.open("b.png"), expected)


def test_png_with_a_jpeg_suffix_is_read():
    PICTURE.quantize().save("a.jpg", "PNG")
    transform_file("a.jpg", "b.png")
    assert compute_mse(PIL.Image.open("b.png"), PICTURE) < 20


def test_jpeg_is_not_subject_to_pillows_pixel_limit(monkeypatch):
    PIL.Image.fromarray(make_pixels((40, 40), "u1")).save("a.jpg")
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image("a.jpg").pixels.shape == (40, 40)


@pytest.mark.parametrize("source", SUFFIXES)
@pytest.mark.parametrize("target", SUFFIXES)
def test_exposure_and_gps_tags_are_preserved(source, target):
    exif = PIL.Image.Exif()
    exif[Base.Model] = "camera"
    exif[IFD.Exif] = {Base.ExposureTime: 0.125, Base.ISOSpeedRatings: 3200}
    exif[IFD.GPSInfo] = {1: "N", 2: (48.0, 51.0, 30.0)}
    PICTURE.save(f"a{source}", exif=exif.tobytes())
    assert transform_file(f"a{source}", f"b{target}") == ""
    actual = PIL.Image.open(f"b{target}").getexif()
    assert actual[Base.Model] == "camera"
    assert [actual.get_ifd(tag) for tag in (IFD.Exif, IFD.GPSInfo)] == [
        exif[IFD.Exif],
        exif[IFD.GPSInfo],
    ]


def test_malformed_exif_does_not_prevent_reading():
    PICTURE.save("a.jpg", exif=b"Exif\0\0not a directory")
    assert read_image("a.jpg").exif is None


@pytest.mark.parametrize("target", ["b.png", "b.tif"])
def test_adobe_rgb_declared_only_in_exif_becomes_a_profile(target):
    exif = PIL.Image.Exif()
    exif[IFD.Exif] = {Base.ColorSpace: 0xFFFF, IFD.Interop: {1: "R03"}}
    PICTURE.save("a.jpg", exif=exif)
    transform_file("a.jpg", target)
    expected = render_in_srgb(PIL.Image.open("a.jpg"), imagecodecs.cms_profile("adobergb"))
    np.testing.assert_array_equal(render_in_srgb(PIL.Image.open(target)), expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_png_gamma_becomes_a_profile(mode):
    chunks = PIL.PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    PIL.Image.fromarray(np.full((8, 8), 55, "u1")).convert(mode).save("a.png", pnginfo=chunks)
    transform_file("a.png", "b.tif")
    expected = 255 * (1.055 * (55 / 255) ** (1 / 2.4) - 0.055)
    np.testing.assert_allclose(render_in_srgb(PIL.Image.open("b.tif")), expected, atol=1)


def test_cmyk_is_converted_through_its_profile():
    """The profile is a look-up table in which any ink but black has no effect."""
    header = bytearray(imagecodecs.cms_profile("adobergb")[:128])
    header[12:24] = b"prtrCMYKLab "
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += ramp * 4 + bytes([255, 128, 128, 0, 128, 128]) * 8 + ramp * 3
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    profile[:4] = struct.pack(">I", len(profile))
    PIL.Image.new("CMYK", (8, 8), (200, 30, 0, 100)).save("a.tif", icc_profile=bytes(profile))
    transform_file("a.tif", "b.png")
    expected, actual = (render_in_srgb(PIL.Image.open(name)) for name in ("a.tif", "b.png"))
    np.testing.assert_allclose(actual, expected, atol=2)


def save_dng(path, mosaic):
    """The white level is 16383."""
    tags = [(50706, "B", 4, (1, 4, 0, 0)), (33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))]
    tags += [(50717, "H", 1, 16383), (271, "s", 0, "Test"), (50728, "2I", 3, (1,) * 6)]
    tags += [(33434, "2I", 1, (1, 8)), (34855, "H", 1, 800)]
    tifffile.imwrite(path, mosaic.astype("u2"), photometric="cfa", extratags=tags, metadata=None)


@pytest.mark.parametrize("exposure", [0.02, 0.2, 0.85])
def test_raw_file_is_developed_by_the_srgb_curve_without_automatic_brightening(exposure):
    save_dng("a.dng", np.full((64, 64), exposure * 16383))
    transform_file("a.dng", "b.tif")
    expected = 1.055 * exposure ** (1 / 2.4) - 0.055
    np.testing.assert_allclose(tifffile.imread("b.tif")[8:-8, 8:-8] / 65535, expected, atol=0.003)
    with tifffile.TiffFile("b.tif") as file:
        tags = file.pages.first.tags
        assert (tags["Make"].value, "InterColorProfile" in tags) == ("Test", True)
        exif = tags["ExifTag"].value
        assert (exif["ExposureTime"], exif["ISOSpeedRatings"]) == ((1, 8), 800)


def test_raw_file_in_a_directory_is_written_as_tiff_and_rejected_once_truncated(cli):
    Path("in").mkdir()
    save_dng("in/a.dng", np.rint(40 * add_white_noise(make_scene(0), 0, 8)))
    assert cli("denoise", "in", "--output=out")[0] == 0
    assert tifffile.imread("out/a.dng.tif").shape == (64, 64, 3)
    truncate_file("in/a.dng", -3000)
    with pytest.raises(JaxsureError, match=r"a\.dng"):
        read_image("in/a.dng")
