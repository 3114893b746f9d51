from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import given
from hypothesis import strategies as st

from jaxsure import JaxsureError
from tests.io.helpers import add_one, make_pixels, read_image, transform_file, truncate_file


@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=4),
    st.sampled_from(["u1", "i1", "u2", ">i2", "u4", "f4", "f8"]),
)
def test_round_trip_keeps_dtype_and_values(tmp_path_factory, shape, dtype):
    directory, array = tmp_path_factory.mktemp("a"), make_pixels(shape, dtype)
    fits.writeto(directory / "a.fits", array)
    transform_file(directory / "a.fits", directory / "b.fits")
    actual = read_image(directory / "b.fits").pixels
    assert actual.dtype.name == array.dtype.name
    np.testing.assert_array_equal(actual, array)


def test_scaling_blanks_cards_and_other_extensions_are_preserved():
    stored = make_pixels((6, 7), "i2")
    stored[2, 3] = -99
    science = [fits.ImageHDU(stored, name="SCI", ver=version) for version in (1, 2)]
    for hdu in science:
        hdu.header.update(BSCALE=0.5, BZERO=10.0, BLANK=-99, BUNIT="Jy", CRVAL1=202.5)
    errors = fits.ImageHDU(np.ones((6, 7), "f4"), name="ERR")
    table = fits.BinTableHDU.from_columns([fits.Column("flux", "E", array=[1, 2])])
    fits.HDUList([fits.PrimaryHDU(), *science, errors, table]).writeto("a.fits")
    transform_file("a.fits", "b.fits", add_one)
    with fits.open("b.fits") as file:
        for hdu in file[1:3]:
            assert [hdu.header[key] for key in ("BITPIX", "BUNIT", "CRVAL1")] == [16, "Jy", 202.5]
            np.testing.assert_array_equal(hdu.data, np.where(stored < 0, np.nan, stored / 2 + 11))
        assert (file["ERR"].data.mean(), file[4].data["flux"].tolist()) == (1, [1, 2])


def test_integer_bscale_does_not_overflow():
    hdu = fits.PrimaryHDU(np.full((4, 4), 30000, "i2"))
    hdu.header["BSCALE"] = 10
    hdu.writeto("a.fits")
    np.testing.assert_array_equal(read_image("a.fits").pixels, fits.getdata("a.fits"))


@pytest.mark.parametrize(
    ("suffix", "hdu_class"), [(".fits", fits.ImageHDU), (".fits.fz", fits.CompImageHDU)]
)
def test_every_image_is_denoised_except_error_and_quality_maps(suffix, hdu_class):
    signal_names = ["CCD1", "CCD2", "HALPHA", "OIII", "", "STOKES_Q"]
    auxiliary_names = ["DQ", "ERR", "VAR_POISSON", "CCD1.WHT", "IVAR", "MASK", "STAT"]
    pixels = make_pixels((8, 9), "i2")
    hdus = [hdu_class(pixels, name=name) for name in ["DQ", *signal_names, *auxiliary_names, "X"]]
    hdus[-1].header["HDUCLAS2"] = "ERROR"
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(f"a{suffix}")
    transform_file(f"a{suffix}", f"b{suffix}", np.zeros_like)
    with fits.open(f"b{suffix}") as file:
        changed_indices = [index for index, hdu in enumerate(file[1:]) if not hdu.data.any()]
    assert changed_indices == list(range(1, 1 + len(signal_names)))
    assert "the extensions DQ, ERR" in transform_file(f"a{suffix}", "b.tif")


def test_file_with_only_an_auxiliary_array_is_denoised():
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(np.ones((8, 9)), name="RMS")]).writeto("a.fits")
    assert read_image("a.fits").pixels.shape == (8, 9)


def test_celestial_coordinates_are_reported_as_dropped_and_not_read_as_a_pixel_size():
    cards = fits.Header(
        {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": 0.1, "CUNIT1": "deg"}
    )
    fits.writeto("a.fits", make_pixels((8, 9), "i2"), cards)
    assert transform_file("a.fits", "b.tif") == "the world coordinate system"
    assert not read_image("b.tif").geometry.spacing


@pytest.mark.parametrize("removed_bytes", [2000, 2880 + 1500])
def test_truncation_in_the_last_extension_is_rejected(removed_bytes):
    pixels = make_pixels((36, 40), "i2")
    fits.HDUList([fits.PrimaryHDU(pixels), fits.ImageHDU(pixels, name="DQ")]).writeto("a.fits")
    truncate_file("a.fits", Path("a.fits").stat().st_size - removed_bytes)
    with pytest.raises(JaxsureError, match=r"a\.fits: is truncated"):
        read_image("a.fits")
