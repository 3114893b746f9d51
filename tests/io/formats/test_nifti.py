import dataclasses
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from jaxsure.io.geometry import Geometry
from jaxsure.io.image import Image
from tests.io.helpers import add_one, make_pixels, read_image, transform_file, write_image


@given(
    st.lists(st.integers(2, 9), min_size=2, max_size=4),
    st.sampled_from(["u1", "u2", ">i2", "u4", "f4", "f8"]),
    st.sampled_from([".nii", ".nii.gz"]),
)
def test_round_trip_keeps_dtype_and_values(tmp_path_factory, shape, dtype, suffix):
    directory, array = tmp_path_factory.mktemp("a"), make_pixels(shape, dtype)
    nibabel.Nifti1Image(array, np.eye(4)).to_filename(directory / f"a{suffix}")
    transform_file(directory / f"a{suffix}", directory / f"b{suffix}")
    actual = read_image(directory / f"b{suffix}").pixels
    assert actual.dtype.name == array.dtype.name
    np.testing.assert_array_equal(actual, array)


def test_affine_units_and_scaling_are_preserved():
    affine, stored = np.diag([-2, 0.5, 3, 1]), make_pixels((5, 6, 3), "i2")
    file = nibabel.Nifti1Image(stored, affine)
    file.header.set_xyzt_units("micron")
    file.header.set_slope_inter(0.25, 7)
    file.to_filename("a.nii.gz")
    transform_file("a.nii.gz", "b.nii.gz", add_one)
    result = nibabel.load("b.nii.gz")
    assert (result.get_data_dtype(), result.header.get_xyzt_units()[0]) == ("i2", "micron")
    np.testing.assert_array_equal(result.affine, affine)
    np.testing.assert_array_equal(result.get_fdata(), stored / 4 + 8)
    np.testing.assert_allclose(
        read_image("b.nii.gz").geometry.patient_affine[:3], affine[:3] / 1000
    )


def test_axes_are_transposed_between_tiff_and_nifti():
    movie = make_pixels((2, 3, 9, 10), "u2")
    tifffile.imwrite("a.tif", movie, imagej=True, metadata={"axes": "TZYX"})
    transform_file("a.tif", "b.nii")
    np.testing.assert_array_equal(nibabel.load("b.nii").dataobj, movie.T)
    transform_file("b.nii", "c.tif")
    with tifffile.TiffFile("c.tif") as file:
        assert (file.series[0].axes, file.series[0].shape) == ("TZYX", movie.shape)


@pytest.mark.parametrize(
    ("spacing", "unit", "pixdim"),
    [({}, "unknown", [1, 1, 1]), ({"X": 500, "Y": 250}, "mm", [0.5, 0.25, 0])],
)
def test_unknown_orientation_and_steps_are_not_invented(spacing, unit, pixdim):
    image = Image.from_array(make_pixels((3, 8, 9), "u1"), "ZYX")
    write_image("a.nii", dataclasses.replace(image, geometry=Geometry(spacing)))
    transform_file("a.nii", "b.nii")
    header = nibabel.Nifti1Header(Path("b.nii").read_bytes()[:348], check=False)
    assert (header["sform_code"], header["qform_code"], header.get_xyzt_units()[0]) == (0, 0, unit)
    assert header["pixdim"][1:4].tolist() == pixdim
    assert read_image("b.nii").geometry == Geometry(spacing)


@pytest.mark.parametrize("dtype", [None, "f4"])
def test_rgb24_volume_is_denoised_as_colour(dtype):
    samples = make_pixels((5, 6, 2, 3), "u1") // 2
    voxels = samples.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename("a.nii")
    transform_file("a.nii", "b.nii", add_one, dtype)
    actual = np.ascontiguousarray(nibabel.load("b.nii").dataobj)
    np.testing.assert_array_equal(actual.view(dtype or "u1").reshape(samples.shape), samples + 1)
