import io

import imagecodecs
import numpy as np
import pytest
import tensorflow_datasets as tfds

import jaxsure
from experiments import protocol
from jaxsure.io.datasets import read_dataset
from tests.helpers import SMALL_FLAGS, add_white_noise, compute_mse, make_scene

GREY = [np.rint(make_scene(seed)).astype("u1")[..., None] for seed in range(6)]
SIXTEEN_BIT = [image.astype("u2") * 257 + 1 for image in GREY]
FLOATS = [(image / 7).astype("f4") for image in GREY]


def encode_png(array):
    return io.BytesIO(imagecodecs.png_encode(array[..., 0].copy()))


def build_dataset(dataset, feature, arrays, directory):
    examples = [(i, {"image": array, "label": i}) for i, array in enumerate(arrays)]

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = dataset, tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"image": feature, "label": np.int64})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": iter(examples[:4]), "test": iter(examples[4:])}

        def _generate_examples(self):
            pass

    Builder(
        data_dir=directory, file_format="parquet" if "_" in dataset else "array_record"
    ).download_and_prepare()


@pytest.fixture(scope="module", autouse=True)
def _prepare_datasets(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tfds")
    image = tfds.features.Image(shape=(None, None, 1))
    floats = tfds.features.Image(shape=(64, 64, 1), dtype=np.float32)
    # As TFDS encodes them, which would need TensorFlow.
    floats.encode_example = lambda array: imagecodecs.png_encode(array.view("u1"))
    contents = {
        "grey": (image, list(map(encode_png, GREY))),
        "deep_png": (image, list(map(encode_png, SIXTEEN_BIT))),
        "deep_tensor": (tfds.features.Tensor(shape=(64, 64, 1), dtype=np.uint16), SIXTEEN_BIT),
        "floats": (floats, FLOATS),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.constants, "DATA_DIR", str(directory))
        # Building would otherwise ask a public bucket whether it has the data set.
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        for name, (feature, arrays) in contents.items():
            build_dataset(name, feature, arrays, directory)
        yield


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("tfds:grey", GREY[:4]),
        ("tfds:grey:1.0.0:test", GREY[4:]),
        ("tfds:deep_png", SIXTEEN_BIT[:4]),
        ("tfds:grey:train[:2]", GREY[:2]),
        ("tfds:deep_tensor:test", SIXTEEN_BIT[4:]),
        ("tfds:floats:test", FLOATS[4:]),
    ],
)
def test_images_are_read_exactly(source, expected):
    actual = np.stack(list(read_dataset(source)))
    assert actual.dtype == expected[0].dtype
    np.testing.assert_array_equal(actual.squeeze(), np.squeeze(expected))


def test_train_measure_and_experiments_accept_a_data_set(cli, tmp_path):
    flags = (f"--output={tmp_path / 'm'}", "--add_noise=25", "--steps=150", *SMALL_FLAGS)
    assert cli("train", "tfds:grey", *flags)[0] == 0
    model = jaxsure.load_model(tmp_path / "m")
    assert (
        compute_mse(jaxsure.denoise(add_white_noise(make_scene(9), 9), model), make_scene(9))
        < 625 / 3
    )
    assert cli("measure", "tfds:deep_png:test", f"--output={tmp_path / 'y.npz'}")[0] == 0
    assert len(jaxsure.load_measurements(tmp_path / "y.npz")) == 2
    subset, full_set = (
        protocol.load_noisy_pairs(f"tfds:grey:train[{first}:]", 25, 0) for first in (3, 0)
    )
    np.testing.assert_array_equal(subset.noisy[0], full_set.noisy[3])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("tfds:absent", "no such data set"),
        ("tfds:grey:dev", "dev"),
        ("tfds:deep_png:train[:2]", "whole split"),
    ],
)
def test_error_names_an_unknown_data_set_or_split(cli, tmp_path, source, message):
    status, lines = cli("train", source, f"--output={tmp_path / 'm'}")
    assert (status, len(lines)) == (1, 1)
    assert message in lines[0]
