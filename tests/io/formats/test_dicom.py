"""The samples that nibabel and pydicom install are scanners' files, read here by both libraries."""

import gzip
import importlib.resources
import shutil
import warnings
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from jaxsure import JaxsureError
from jaxsure.io.images import find_images, read_images
from tests.helpers import compute_mse
from tests.io.helpers import (
    CLEAN,
    NOISE_SIGMA,
    NOISY_VOLUME,
    add_one,
    read_image,
    transform_file,
    truncate_file,
)

with warnings.catch_warnings(action="ignore"):
    from nibabel.nicom import dicomwrappers

PYDICOM_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
LPS_TO_RAS = np.diag([-1, -1, 1, 1])
# The names have no suffix, and are not in slice order.
FILE_NAMES = "CADB"


def create_item(**attributes):
    item = pydicom.Dataset()
    item.update(attributes)
    return item


def load_nibabel_sample(name):
    with gzip.open(
        importlib.resources.files("nibabel") / f"nicom/tests/data/{name}.dcm.gz"
    ) as file:
        return pydicom.dcmread(file)


def save_series(directory, slopes=(1, 1, 1, 1), heights=(0, 2, 4, 6), prefix="", **attributes):
    Path(directory).mkdir(exist_ok=True)
    for name, height, pixels, slope in zip(FILE_NAMES, heights, NOISY_VOLUME, slopes, strict=True):
        file = create_item(
            SOPClassUID=pydicom.uid.CTImageStorage,
            SeriesInstanceUID="1.2.3",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            PatientID="phantom",
            RescaleSlope=slope,
            RescaleIntercept=-1000,
            PixelSpacing=[0.5, 0.25],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[10, 20, height],
        )
        file.update(attributes)
        file.set_pixel_data(np.rint(pixels / slope).astype("i2"), "MONOCHROME2", 12)
        file.save_as(Path(directory, prefix + name), enforce_file_format=True)


def test_denoised_directory_is_a_new_derived_series(cli):
    save_series("in", slopes=(1, 0.5, 1, 0.25))
    status, lines = cli("denoise", "in", "--output=out")
    assert (status, "along Z" in lines[-2]) == (0, True)
    sources, results = (
        [pydicom.dcmread(Path(x, name)) for name in FILE_NAMES] for x in ("in", "out")
    )
    for source, result in zip(sources, results, strict=True):
        assert compute_mse(result.pixel_array * result.RescaleSlope, CLEAN) < NOISE_SIGMA**2 / 6
        assert (result.ImageType, result.PatientID) == (
            ["DERIVED", "SECONDARY", "AXIAL"],
            "phantom",
        )
        assert result.ImagePositionPatient == source.ImagePositionPatient
        assert result.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert len({file.SOPInstanceUID for file in sources + results}) == 8
    assert len({file.SeriesInstanceUID for file in sources + results}) == 2
    assert "already exists" in cli("denoise", "in", "--output=out")[1][-1]
    assert cli("denoise", "in", "--output=out", "--overwrite")[0] == 0
    Path("out/notes.txt").write_text("mine")
    assert "is not replaced" in cli("denoise", "in", "--output=out", "--overwrite")[1][-1]
    assert "is an input" in cli("denoise", "in", "--output=in", "--overwrite")[1][-1]


@pytest.mark.parametrize("bit_count", [12, 16])
@pytest.mark.parametrize("syntax", [pydicom.uid.JPEGLosslessSV1, pydicom.uid.JPEGLSLossless])
def test_lossless_jpeg_decodes_to_the_uncompressed_values(syntax, bit_count):
    save_series("in")
    file, signed = pydicom.dcmread("in/C"), NOISY_VOLUME[0] - 120
    file.set_pixel_data(signed, "MONOCHROME2", bit_count)
    file.save_as("plain.dcm")
    stored = signed.view("u2") & np.uint16(2**bit_count - 1)
    encoded = imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=bit_count)
    if syntax == pydicom.uid.JPEGLSLossless:
        encoded = imagecodecs.jpegls_encode(stored)
    file.PixelData, file.file_meta.TransferSyntaxUID = pydicom.encaps.encapsulate([encoded]), syntax
    file.save_as("compressed.dcm")
    transform_file("compressed.dcm", "written.dcm")
    for name in ("compressed.dcm", "written.dcm"):
        np.testing.assert_array_equal(read_image(name).pixels, read_image("plain.dcm").pixels)


def test_series_keeps_its_position_and_units_as_nifti():
    save_series("in")
    assert transform_file("in", "a.nii") == ""
    file = nibabel.load("a.nii")
    np.testing.assert_array_equal(file.get_fdata(), NOISY_VOLUME.T - 1000)
    np.testing.assert_allclose(file.affine @ [4, 2, 1, 1], [-11, -21, 2, 1])
    np.testing.assert_allclose(file.get_qform(), file.get_sform(), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("heights", "misplaced_index"), [((0, 5, 10, 20), 3), ((0, 1, 8, 15), 0), ((0, 3, 6, 9), None)]
)
def test_nifti_overlays_every_evenly_spaced_slice_of_a_tilted_series(
    heights, misplaced_index, seed
):
    directions = Rotation.from_rotvec(np.random.default_rng(seed).uniform(-0.5, 0.5, 3)).as_matrix()
    save_series(
        "in", heights=heights, ImageOrientationPatient=directions[:2].round(8).ravel().tolist()
    )
    notes = transform_file("in", "a.nii")
    file = nibabel.load("a.nii")
    assert (file.header["sform_code"], file.header["qform_code"]) == (1, 0)
    for index, name in enumerate(FILE_NAMES):
        wrapper = dicomwrappers.wrapper_from_file(f"in/{name}")
        np.testing.assert_array_equal(file.dataobj[..., index], wrapper.get_data().T)
        error = np.abs(
            file.affine @ [40, 30, index, 1] - LPS_TO_RAS @ wrapper.affine @ [30, 40, 0, 1]
        )
        assert error[:2].max() < 1e-4
        assert (error[2] > 1e-4) == (index == misplaced_index)
    if misplaced_index is None:
        assert notes == ""
    else:
        assert "uneven slice spacing" in notes
        assert f"1 of 4 slices, from index {misplaced_index}" in notes
        assert "uneven slice spacing" in transform_file("in", "a.tif")
        assert read_image("a.tif").geometry.spacing.keys() == {"X", "Y"}


def test_incomplete_time_series_claims_no_position():
    save_series("in", heights=(0, 0, 2, 4))
    assert "the position of each slice" in transform_file("in", "a.nii")
    assert nibabel.load("a.nii").header["sform_code"] == 0


@pytest.fixture(scope="module")
def philips_header():
    """An enhanced MR header, whose private per-frame macros repeat the standard attributes."""
    file = load_nibabel_sample("philips_mprage")
    file.PerFrameFunctionalGroupsSequence = file.PerFrameFunctionalGroupsSequence[:4]
    file.NumberOfFrames = 4
    file.set_pixel_data(NOISY_VOLUME.astype("u2"), "MONOCHROME2", 12)
    return file


def test_enhanced_file_has_the_affine_and_values_that_nibabel_reads(philips_header):
    philips_header.save_as("a.dcm")
    file = pydicom.dcmread("a.dcm")
    for group, slope in zip(file.PerFrameFunctionalGroupsSequence, (1, 1, 10, 10), strict=True):
        group.PixelValueTransformationSequence[0].RescaleSlope = slope
    file.save_as("a.dcm")
    transform_file("a.dcm", "b.nii")
    result, wrapper = nibabel.load("b.nii"), dicomwrappers.wrapper_from_file("a.dcm")
    np.testing.assert_array_equal(result.dataobj, NOISY_VOLUME.T * [1, 1, 10, 10])
    # nibabel reverses these slices, so that they ascend along the normal.
    reoriented = result.as_reoriented([[1, 1], [0, 1], [2, -1]])
    np.testing.assert_allclose(reoriented.affine, LPS_TO_RAS @ wrapper.affine, atol=1e-3)
    np.testing.assert_array_equal(reoriented.dataobj, wrapper.get_unscaled_data() * [10, 10, 1, 1])


def test_enhanced_frames_are_arranged_by_position_and_time_and_written_back_in_order(
    philips_header,
):
    philips_header.save_as("a.dcm")
    file = pydicom.dcmread("a.dcm")
    groups = file.PerFrameFunctionalGroupsSequence
    positions = [group.PlanePositionSequence[0].ImagePositionPatient for group in groups]
    for group, slice_index, time_index in zip(groups, (0, 1, 0, 1), (2, 2, 1, 1), strict=True):
        group.PlanePositionSequence = [create_item(ImagePositionPatient=positions[slice_index])]
        group.FrameContentSequence[0].TemporalPositionIndex = time_index
    file.save_as("a.dcm")
    image = read_image("a.dcm")
    assert image.layout.axes == "ZTYX"
    np.testing.assert_array_equal(
        image.scaling.encode(image.pixels), NOISY_VOLUME[[[2, 0], [3, 1]]]
    )
    transform_file("a.dcm", "b.dcm", lambda frame: frame + image.scaling.slope)
    np.testing.assert_array_equal(pydicom.dcmread("b.dcm").pixel_array, NOISY_VOLUME + 1)


def test_siemens_mosaic_is_the_volume_that_nibabel_reads():
    file = load_nibabel_sample("siemens_dwi_0")
    mosaic = np.random.default_rng(0).integers(0, 4000, (56, 56)).astype("u2")
    file.set_pixel_data(mosaic, "MONOCHROME2", 12)
    file.save_as("a.dcm")
    transform_file("a.dcm", "b.nii")
    transform_file("a.dcm", "b.dcm", add_one)
    result = nibabel.load("b.nii")
    source, derived = map(dicomwrappers.wrapper_from_file, ("a.dcm", "b.dcm"))
    assert result.shape == (8, 8, 48)
    np.testing.assert_array_equal(result.dataobj, source.get_data().swapaxes(0, 1))
    np.testing.assert_allclose(
        result.affine[:, [1, 0, 2, 3]], LPS_TO_RAS @ source.affine, atol=1e-3
    )
    np.testing.assert_array_equal(derived.get_data(), source.get_data() + 1)
    np.testing.assert_array_equal(derived.dcm_data.pixel_array[48:, 48:], mosaic[48:, 48:])


def test_magnitude_and_phase_are_separate_volumes():
    for component in "MP":
        save_series("in", prefix=component, ImageType=["ORIGINAL", "PRIMARY", component, "ND"])
    transform_file("in", "out")
    for name in ("in", "out"):
        assert [image.layout.axes for image in read_images(Path(name))] == ["ZYX", "ZYX"]


def test_vendor_value_in_the_image_type_does_not_split_a_volume():
    save_series("in")
    file = pydicom.dcmread("in/C")
    file.ImageType.append("ADD")
    file.save_as("in/C")
    assert read_image("in").layout.shape == NOISY_VOLUME.shape


def test_reports_and_other_files_are_listed_as_skipped_and_not_written():
    save_series("in")
    shutil.copyfile(PYDICOM_SAMPLES / "test-SR.dcm", "in/report.dcm")
    Path("in/notes.txt").write_text("private")
    assert find_images(Path("in")) == ([Path("in")], [Path("in/notes.txt"), Path("in/report.dcm")])
    transform_file("in", "out")
    assert sorted(path.name for path in Path("out").iterdir()) == sorted(FILE_NAMES)


def test_slice_truncated_at_any_offset_is_not_skipped():
    save_series("in")
    for size in [3000, *reversed(range(132, 700, 23))]:
        truncate_file("in/D", size)
        with pytest.raises(JaxsureError, match=r"^in: "):
            read_image("in")


@pytest.mark.parametrize(
    "name",
    [
        "image_dfl",
        "rtdose",
        "SC_rgb_rle_32bit_2frame",
        "J2K_pixelrep_mismatch",
        "MR_small_bigendian",
    ],
)
def test_deflated_32_bit_and_irregular_encodings_are_read_and_rewritten(name):
    path = PYDICOM_SAMPLES / f"{name}.dcm"
    source = pydicom.dcmread(path)
    expected = pydicom.pixels.apply_rescale(source.pixel_array, source)
    np.testing.assert_allclose(read_image(path).pixels, expected * source.get("DoseGridScaling", 1))
    transform_file(path, "a.dcm")
    np.testing.assert_array_equal(pydicom.dcmread("a.dcm").pixel_array, source.pixel_array)


def test_float_pixel_data_is_rewritten_as_floats():
    save_series("in", RescaleIntercept=0)
    file, pixels = pydicom.dcmread("in/C"), (NOISY_VOLUME[0] / 8).astype("f4")
    del file.PixelData, file.PixelRepresentation, file.BitsStored, file.HighBit
    file.BitsAllocated, file.FloatPixelData = 32, pixels.tobytes()
    file.save_as("a.dcm")
    transform_file("a.dcm", "b.dcm", add_one)
    np.testing.assert_array_equal(pydicom.dcmread("b.dcm").pixel_array, pixels + 1)


@pytest.mark.parametrize("slopes", [(2, 2, 2, 2), (1, 2, 1, 0.5)])
def test_padding_is_missing_data_under_any_scaling(slopes):
    save_series("in", slopes)
    for path in Path("in").iterdir():
        file = pydicom.dcmread(path)
        stored = file.pixel_array
        stored[:3] = -2000
        file.set_pixel_data(stored, "MONOCHROME2", 12)
        file.add_new("PixelPaddingValue", "SS", -2000)
        file.save_as(path)
    image = read_image("in")
    is_missing = np.isnan(image.pixels) | (image.pixels == image.fill)
    assert (is_missing[:, :3].all(), is_missing[:, 3:].any()) == (True, False)
    transform_file("in", "out")
    for name in FILE_NAMES:
        np.testing.assert_array_equal(
            *(pydicom.dcmread(Path(x, name)).pixel_array for x in ("in", "out"))
        )


def test_monochrome1_is_inverted_for_other_formats_except_at_padding():
    save_series("in", RescaleIntercept=0)
    file = pydicom.dcmread("in/C")
    file.set_pixel_data(np.array([[0, 1, 1000, 4095]] * 2, "u2"), "MONOCHROME1", 12)
    file.add_new("PixelPaddingValue", "US", 0)
    file.save_as("a.dcm")
    transform_file("a.dcm", "b.npy")
    assert np.load("b.npy")[0].tolist() == [0, 4094, 3095, 1]
