"""Model files, including those of earlier releases."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxsure
from jaxsure import JaxsureError
from tests.helpers import make_random_model
from tests.release_inputs import DATA_DIRECTORY, FORMAT_1_IMAGE, make_release_0_3_1_input
from tests.stored_files import read_header

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("name", ["unet_1", "dncnn_1", "hollow_2"])
def test_stored_model_reproduces_its_recorded_output(name):
    model = jaxsure.load_model(DATA_DIRECTORY / f"{name}.safetensors")
    expected = np.load(DATA_DIRECTORY / f"{name}.npy")
    np.testing.assert_allclose(jax.jit(model.__call__)(FORMAT_1_IMAGE), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), [("white", "white"), ("white", "colour"), ("shot", "shot")]
)
def test_format_2_model_reproduces_its_denoised_image(name, kind):
    model = jaxsure.load_model(DATA_DIRECTORY / f"{name}_2.safetensors")
    output = jaxsure.denoise(make_release_0_3_1_input(kind, 9), model)
    expected = np.load(DATA_DIRECTORY / f"{kind}_2_denoised.npy")
    np.testing.assert_allclose(output[::3, ::3], expected, atol=0.01)


def test_weights_round_trip_in_any_memory_order():
    model = make_random_model(jaxsure.DnCNN(3, 4, "silu", batch_norm=True), channels=3)
    jaxsure.save_model(jax.tree.map(lambda weight: np.array(weight, order="F"), model), "model")
    assert jax.tree.all(jax.tree.map(np.array_equal, jaxsure.load_model("model"), model))


def test_invalid_model_file_error_names_the_cause():
    path = Path("model")
    jaxsure.save_model(make_random_model(jaxsure.DnCNN(2, 2)), path)
    content, header = path.read_bytes(), read_header(path)
    tensors = safetensors.numpy.load(content)

    def edit_header(**changes):
        return safetensors.numpy.save(tensors, {"jaxsure": json.dumps(header | changes)})

    for invalid_content, message in [
        (content[:-9], "truncated"),
        (content[:20], "truncated"),
        (pickle.dumps(tensors), "not a jaxsure model"),
        (safetensors.numpy.save(tensors), "not a jaxsure model"),
        (edit_header(format_version=99), "upgrade jaxsure"),
        (edit_header(network=header["network"] | {"depth": 10**9}), "depth=1000000000 exceeds"),
        (edit_header(channels=2), "do not fit"),
    ]:
        path.write_bytes(invalid_content)
        with pytest.raises(JaxsureError, match=message):
            jaxsure.load_model(path)
