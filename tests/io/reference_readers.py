"""What each format's reference library reads from a file, without any of jaxsure's readers."""

import dataclasses
import warnings
from pathlib import Path

import astropy.wcs
import h5py
import mrcfile
import ngff_zarr
import nibabel
import numpy as np
import PIL.Image
import png
import pydicom
import tifffile
import xarray
import zarr
from astropy.io import fits

with warnings.catch_warnings(action="ignore"):
    from nibabel.nicom import dicomwrappers

LPS_TO_RAS = np.diag([-1, -1, 1, 1])


@dataclasses.dataclass
class Observation:
    """Lengths are in micrometres, and times in seconds.

    Attributes:
      pixels: Physical values, with NaN where the file declares missing data.
      axes: A letter for each axis, with Q where the file gives none, and C for any channels.
      affine: From the indices (x, y, z, 1) to RAS millimetres.
    """

    pixels: np.ndarray
    axes: str
    spacing: dict = dataclasses.field(default_factory=dict)
    origin: dict = dataclasses.field(default_factory=dict)
    affine: np.ndarray | None = None
    profile: bytes | None = None


def mask_fill(pixels, fill):
    return np.where(pixels == fill, np.nan, pixels)


def observe_picture(path):
    picture = PIL.Image.open(path)
    pixels = np.asarray(picture)
    observation = Observation(pixels, "YXC"[: pixels.ndim], profile=picture.info.get("icc_profile"))
    if path.suffix == ".png" and (
        scale := dict(png.Reader(bytes=path.read_bytes()).chunks()).get(b"sCAL")
    ):
        sizes = zip("XY", scale.removeprefix(b"\1").split(b"\0"), strict=True)
        observation.spacing = {axis: float(size) * 1e6 for axis, size in sizes}
    return observation


def observe_tiff(path):
    with tifffile.TiffFile(path) as file:
        page, series = file.pages.first, file.series[0]
        pixels = mask_fill(series.asarray(), page.nodata if "GDAL_NODATA" in page.tags else None)
        observation = Observation(pixels, series.axes.replace("S", "C"), profile=page.iccprofile)
        if file.is_ome:
            fields = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            names = {axis: f"PhysicalSize{axis}" for axis in "XYZ"} | {"T": "TimeIncrement"}
            observation.spacing = {axis: fields[x] for axis, x in names.items() if x in fields}
            plane = np.ravel(fields.get("Plane", {}))[0]
            observation.origin = {
                x: plane[f"Position{x}"] for x in "XYZ" if f"Position{x}" in plane
            }
        elif page.resolutionunit == tifffile.RESUNIT.CENTIMETER:
            observation.spacing = dict(zip("XY", 1e4 / np.array(page.resolution), strict=True))
    return observation


def observe_fits(path):
    with fits.open(path, uint=False) as file:
        pixels, system = file[0].data.astype(float), astropy.wcs.WCS(file[0].header, fix=False)
    letters = {"X": "X", "Y": "Y", "Z": "Z", "TIME": "T", "RGB": "C", "CHANNEL": "C"}
    axes = "XY" + "".join(letters.get(name, "Q") for name in list(system.wcs.ctype)[2:])
    observation = Observation(pixels, axes[::-1])
    first, second = system.wcs_pix2world([[0] * pixels.ndim, [1] * pixels.ndim], 0)
    for axis, unit, start, stop in zip(axes, system.wcs.cunit, first, second, strict=True):
        if unit != "":
            factor = unit.to("s" if axis == "T" else "um")
            observation.spacing[axis], observation.origin[axis] = (
                (stop - start) * factor,
                start * factor,
            )
    return observation


def observe_nifti(path):
    file = nibabel.load(path)
    pixels, axes = np.asarray(file.dataobj), "XYZTC"[: file.ndim]
    if pixels.dtype.names:
        pixels, axes = np.stack([pixels[name] for name in "RGB"], -1), axes + "C"
    header = nibabel.Nifti1Header(path.read_bytes()[:348], check=False)
    length_unit, time_unit = header.get_xyzt_units()
    factors = [{"mm": 1000, "unknown": 0}[length_unit]] * 3 + [{"sec": 1, "unknown": 0}[time_unit]]
    steps = zip("XYZT", header["pixdim"][1:5] * factors, file.shape, strict=False)
    spacing = {axis: step for axis, step, size in steps if size > 1}
    has_affine = header["sform_code"] or header["qform_code"]
    return Observation(pixels, axes, spacing, affine=file.affine if has_affine else None)


def observe_npy(path):
    pixels = np.load(path)
    return Observation(pixels, "Q" * pixels.ndim)


def observe_mrc(path):
    with mrcfile.open(path) as file:
        axes = ("QQYX" if file.is_image_stack() else "QZYX")[-file.data.ndim :]
        spacing, origin = (
            {axis: float(x[axis.lower()]) / 1e4 for axis in "XYZ"}
            for x in (file.voxel_size, file.header.origin)
        )
        return Observation(np.array(file.data), axes, spacing, origin)


def observe_hdf5(path):
    with h5py.File(path) as file:
        array = file["data"]
        axes = "".join(axis.label for axis in array.dims).upper().replace("S", "C")
        observation = Observation(mask_fill(array[()], array.attrs.get("_FillValue")), axes)
        for letter, axis in zip(axes, array.dims, strict=True):
            for scale in axis.values():
                assert scale.attrs["units"] == ("s" if letter == "T" else "um")
                observation.spacing[letter], observation.origin[letter] = (
                    scale[1] - scale[0],
                    scale[0],
                )
    return observation


def observe_zarr(path):
    if isinstance(array := zarr.open(path, mode="r"), zarr.Array):
        spacing = dict(zip("ZYX", array.attrs.get("element_size_um", ()), strict=False))
        axes = "".join(array.metadata.dimension_names).upper().replace("S", "C")
        return Observation(mask_fill(array[:], array.attrs.get("_FillValue")), axes, spacing)
    level = ngff_zarr.from_ngff_zarr(path).images[0]
    pixels = xarray.open_zarr(path, consolidated=False, chunks=None)["0"].values
    units = {name: unit for name, unit in (level.axes_units or {}).items() if unit}
    assert set(units.values()) <= {"micrometer", "second"}
    spacing, origin = (
        {name.upper(): x[name] for name in units} for x in (level.scale, level.translation)
    )
    return Observation(pixels, "".join(level.dims).upper(), spacing, origin)


def observe_dicom(path):
    file = pydicom.dcmread(path)
    stored = mask_fill(file.pixel_array, file.get("PixelPaddingValue"))
    axes = (
        ("Q" if "NumberOfFrames" in file else "") + "YX" + ("C" if file.SamplesPerPixel > 1 else "")
    )
    observation = Observation(
        pydicom.pixels.apply_rescale(stored, file), axes, profile=file.get("ICCProfile")
    )
    observation.spacing = dict(
        zip("YX", 1000 * np.array(file.get("PixelSpacing", [0, 0])), strict=True)
    )
    observation.spacing["T"] = file.get("FrameTime", 0) / 1000
    if "PerFrameFunctionalGroupsSequence" not in file:
        return observation
    contents = [group.FrameContentSequence[0] for group in file.PerFrameFunctionalGroupsSequence]
    indices = np.array([(x.TemporalPositionIndex, x.InStackPositionNumber) for x in contents]) - 1
    observation.pixels, observation.axes = (
        observation.pixels[np.lexsort(indices.T[::-1])],
        "TZ" + axes[1:],
    )
    observation.pixels = observation.pixels.reshape(*indices.max(0) + 1, *stored.shape[1:])
    shared = file.SharedFunctionalGroupsSequence[0]
    for measures in shared.get("PixelMeasuresSequence", []):
        observation.spacing["Z"] = 1000 * measures.get("SpacingBetweenSlices", 0)
    if "PlaneOrientationSequence" in shared:
        # nibabel indexes rows first, and derives the step from the first two slices.
        wrappers = [
            dicomwrappers.Wrapper(
                {
                    "ImageOrientationPatient": shared.PlaneOrientationSequence[
                        0
                    ].ImageOrientationPatient,
                    "ImagePositionPatient": group.PlanePositionSequence[0].ImagePositionPatient,
                    "PixelSpacing": shared.PixelMeasuresSequence[0].PixelSpacing,
                }
            )
            for group in file.PerFrameFunctionalGroupsSequence[:2]
        ]
        first, second = (LPS_TO_RAS @ wrapper.affine[:, [1, 0, 2, 3]] for wrapper in wrappers)
        first[:, 2] = second[:, 3] - first[:, 3]
        observation.affine = first
        observation.spacing["Z"] = 1000 * np.linalg.norm(first[:, 2])
    return observation


OBSERVERS = {
    ".png": observe_picture,
    ".jpg": observe_picture,
    ".tif": observe_tiff,
    ".fits": observe_fits,
    ".nii": observe_nifti,
    ".npy": observe_npy,
    ".mrc": observe_mrc,
    ".h5": observe_hdf5,
    ".dcm": observe_dicom,
    ".zarr": observe_zarr,
}


def observe_file(name):
    """Returns the observation without singleton axes, or the zeros that mean "unknown"."""
    observation = OBSERVERS[Path(name).suffix](Path(name))
    sizes = zip(observation.axes, observation.pixels.shape, strict=True)
    return dataclasses.replace(
        observation,
        pixels=observation.pixels.squeeze(),
        axes="".join(axis for axis, size in sizes if size > 1),
        spacing={axis: step for axis, step in observation.spacing.items() if step},
        origin={axis: position for axis, position in observation.origin.items() if position},
    )
