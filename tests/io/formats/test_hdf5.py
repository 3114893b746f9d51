import subprocess
import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
import tifffile

from tests.helpers import compute_mse
from tests.io.helpers import CLEAN, NOISY_VOLUME, add_one, read_image, transform_file


def run_python(program):
    repository = Path(__file__).parents[3]
    return subprocess.run(
        [sys.executable, "-c", program], cwd=repository, capture_output=True, text=True
    )


@pytest.mark.parametrize("dtype", [None, "f4"])
def test_other_datasets_attributes_and_links_are_preserved(dtype):
    with h5py.File("a.h5", "w") as file:
        array = file.create_dataset("run/movie", data=NOISY_VOLUME, compression="gzip")
        file["run/time"], file.attrs["note"], array.attrs["gain"] = np.arange(4), "é", 2.5
        file["elsewhere"] = h5py.ExternalLink("secret.h5", "image")
        file["run/time"].make_scale()
        array.dims[0].attach_scale(file["run/time"])
        array.dims[0].label = "time"
    assert read_image("a.h5").layout.axes == "TYX"
    transform_file("a.h5", "b.h5", add_one, dtype)
    with h5py.File("b.h5") as file:
        array = file["run/movie"]
        np.testing.assert_array_equal(array, NOISY_VOLUME + 1)
        assert (array.dtype, array.compression) == (dtype or "i2", "gzip")
        assert (file.attrs["note"], array.attrs["gain"], array.dims[0][0][3]) == ("é", 2.5, 3)
        assert file.get("elsewhere", getlink=True).filename == "secret.h5"


def test_several_datasets_are_listed_and_one_can_be_selected(cli):
    with h5py.File("a.h5", "w") as file:
        file["raw"] = file["flat"] = NOISY_VOLUME[0]
    assert "--dataset: flat, raw" in cli("denoise", "a.h5", "--output=b.h5")[1][-1]
    assert cli("denoise", "a.h5", "--output=b.h5", "--dataset=/raw")[0] == 0
    with h5py.File("b.h5") as file:
        assert compute_mse(file["raw"], CLEAN) < compute_mse(file["flat"], CLEAN) / 3


NEXUS_NAMES = ["entry/data/data", "entry/instrument/detector/data", "entry/plot/soft", "alias/data"]


@pytest.mark.parametrize("dtype", [None, "f4"])
@pytest.mark.parametrize("dataset", [None, *NEXUS_NAMES])
def test_every_name_of_a_dataset_selects_it_and_leads_to_the_result(dataset, dtype):
    with h5py.File("a.h5", "w") as file:
        file[NEXUS_NAMES[1]] = NOISY_VOLUME
        file[NEXUS_NAMES[0]] = file[NEXUS_NAMES[1]]
        file[NEXUS_NAMES[2]] = h5py.SoftLink(f"/{NEXUS_NAMES[1]}")
        file["alias"] = file["entry/data"]
    transform_file("a.h5", "b.h5", add_one, dtype, dataset=dataset)
    with h5py.File("b.h5") as file:
        assert len({file[name].id for name in NEXUS_NAMES}) == 1
        assert file[NEXUS_NAMES[0]].dtype == (dtype or "i2")
        np.testing.assert_array_equal(file[NEXUS_NAMES[0]], NOISY_VOLUME + 1)


@pytest.mark.parametrize("dtype", [None, "f4"])
@pytest.mark.parametrize(
    "compression", [hdf5plugin.Blosc("zstd"), hdf5plugin.Bitshuffle()], ids=repr
)
def test_plugin_compression_is_preserved(compression, dtype):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=NOISY_VOLUME, compression=compression)
    transform_file("a.h5", "b.h5", add_one, dtype)
    with h5py.File("b.h5") as file:
        assert file["data"].filter_ids == (compression.filter_id,)
        np.testing.assert_array_equal(file["data"], NOISY_VOLUME + 1)


def test_packed_values_are_scaled_and_fill_values_are_preserved():
    stored = NOISY_VOLUME.copy()
    stored[0, :5] = -999
    with h5py.File("a.h5", "w") as file:
        file["data"] = stored
        file["data"].attrs.update(scale_factor=0.5, add_offset=273.0, _FillValue=np.int16(-999))
    expected = np.where(stored == -999, np.nan, stored / 2 + 274)
    for target, dtype in (("b.h5", None), ("c.h5", "f4"), ("d.tif", None)):
        transform_file("a.h5", target, add_one, dtype)
    with h5py.File("b.h5") as packed, h5py.File("c.h5") as unpacked:
        np.testing.assert_array_equal(packed["data"], np.where(stored == -999, -999, stored + 2))
        np.testing.assert_array_equal(unpacked["data"], expected)
        assert (len(packed["data"].attrs), len(unpacked["data"].attrs)) == (3, 0)
    np.testing.assert_array_equal(tifffile.imread("d.tif"), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file size limit to set.")
def test_fresh_process_reads_blosc_and_survives_a_file_size_limit(tmp_path):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", data=NOISY_VOLUME, compression=hdf5plugin.Blosc())
    np.save("a.npy", np.tile(NOISY_VOLUME, (4, 1, 1)))
    limit = Path("a.h5").stat().st_size + 100
    result = run_python(f"""
import os, resource, numpy as np
from pathlib import Path
from jaxsure.io.images import read_images, write_images
os.chdir({str(tmp_path)!r})
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
for name in ("a.h5", "a.npy"):
    (image,) = read_images(Path(name))
    try:
        write_images(Path("b.h5"), [image.with_pixels(image.pixels / 7, image.layout.axes)])
    except OSError as error:
        print(error.strerror)
""")
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "File too large\n" * 2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.h5", "a.npy"]
