"""Files that release 0.4.0 wrote open, resume, and have the keys that are written today."""

import dataclasses
import json
import shutil

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxsure
from jaxsure.data.stacks import convert_to_stack
from jaxsure.inference.factory import create_denoiser
from jaxsure.inference.multiframe import denoiser as multiframe
from jaxsure.jobs.window_cache import DirectoryCache
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.noise.stack import NoisyStack
from tests.release_inputs import (
    DENOISER_OPTIONS,
    LDAMP_OPTIONS,
    RELEASE_DIRECTORY,
    SIGMA,
    WINDOW_FRAME_COUNT,
    make_noisy_frames,
    make_sensor_arguments,
)
from tests.stored_files import read_header, read_tensor_shapes

pytestmark = pytest.mark.usefixtures("quick_compilation")

MODEL_NAMES = ["unet", "dncnn", "hourglass", "hollow", "informed", "mixture", "ldamp"]


def load_release_model(name):
    return jaxsure.load_model(RELEASE_DIRECTORY / f"{name}.safetensors")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_reproduces_its_stored_output(name):
    model = load_release_model(name)
    image = np.moveaxis(make_noisy_frames(model.channels, 16), 0, -1)
    with np.load(RELEASE_DIRECTORY / "model_outputs.npz") as outputs:
        np.testing.assert_allclose(jax.jit(model.__call__)(image), outputs[name], atol=0.01)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_saved_again_with_the_same_header_and_tensors(name, tmp_path):
    paths = RELEASE_DIRECTORY / f"{name}.safetensors", tmp_path / "model.safetensors"
    jaxsure.save_model(load_release_model(name), paths[1])
    expected, actual = map(read_header, paths)
    for channel in actual["noise"]["channels"] if actual["noise"] else ():
        del channel["gain_error"], channel["gain_interval"]  # Release 0.4.0 has neither.
    assert actual == expected
    chex.assert_trees_all_equal(*map(safetensors.numpy.load_file, paths))


@pytest.mark.parametrize("name", ["measurements", "measurements_complex", "measurements_matrix"])
def test_measurements_are_saved_again_with_the_same_header_and_arrays(name, tmp_path):
    source, destination = RELEASE_DIRECTORY / f"{name}.npz", tmp_path / "copy.npz"
    jaxsure.save_measurements(jaxsure.load_measurements(source), destination)
    with np.load(source) as expected, np.load(destination) as actual:
        assert actual.files == expected.files
        assert json.loads(str(actual["jaxsure"])) == json.loads(str(expected["jaxsure"]))
        for key in set(expected.files) - {"jaxsure"}:
            np.testing.assert_array_equal(actual[key], expected[key])


@pytest.mark.parametrize("name", ["measurements_complex", "measurements_matrix"])
def test_loaded_operators_reproduce_the_stored_measurements(name):
    measurements = jaxsure.load_measurements(RELEASE_DIRECTORY / f"{name}.npz")
    for index, image in enumerate(make_noisy_frames(2, 8)):
        actual = measurements.operator(index)(image)
        np.testing.assert_allclose(actual, measurements.y[index], atol=0.01)


def train_denoiser(checkpoints):
    return jaxsure.train(make_noisy_frames(1, 64)[0], checkpoints=checkpoints, **DENOISER_OPTIONS)


def train_ldamp(checkpoints):
    measurements = jaxsure.load_measurements(RELEASE_DIRECTORY / "measurements.npz")
    return jaxsure.train_ldamp(measurements, checkpoints=checkpoints, **LDAMP_OPTIONS)


@pytest.mark.parametrize(
    ("name", "train", "remaining_step_count"),
    [("denoiser_checkpoint", train_denoiser, 4), ("ldamp_checkpoint", train_ldamp, 3)],
)
def test_checkpoint_resumes_to_the_uninterrupted_result(
    name, train, remaining_step_count, tmp_path, monkeypatch
):
    directory = shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / name)
    save, positions = jaxsure.Checkpoints.save, []

    def record_save(checkpoints, state, position):
        positions.append(position)
        save(checkpoints, state, position)

    monkeypatch.setattr(jaxsure.Checkpoints, "save", record_save)
    model = train(jaxsure.Checkpoints(directory, seconds=0))
    assert len(positions) == remaining_step_count
    expected_model = load_release_model(f"{name}_result")
    chex.assert_trees_all_close(model.variables, expected_model.variables, atol=1e-4)

    rewritten_path = max(directory.iterdir())
    paths = RELEASE_DIRECTORY / name / rewritten_path.name, rewritten_path
    expected, actual = map(read_header, paths)
    assert actual | {"position": None} == expected | {"position": None}
    chex.assert_trees_all_equal_structs(actual["position"], expected["position"])
    assert read_tensor_shapes(paths[0]) == read_tensor_shapes(paths[1])


def test_sensor_checkpoint_resumes_although_the_calibration_changed(tmp_path, monkeypatch):
    directory = shutil.copytree(RELEASE_DIRECTORY / "sensor_checkpoint", tmp_path / "checkpoint")
    save, saved_steps = jaxsure.Checkpoints.save, []

    def record_save(checkpoints, state, position):
        saved_steps.append(position["now"]["step"])
        save(checkpoints, state, position)

    monkeypatch.setattr(jaxsure.Checkpoints, "save", record_save)
    arguments = make_sensor_arguments() | {"init": load_release_model("dncnn"), "progress": False}
    arguments["checkpoints"] = jaxsure.Checkpoints(directory, seconds=0)
    with pytest.raises(jaxsure.JaxsureError, match="other data or settings"):
        jaxsure.train(**arguments, seed=1)
    jaxsure.train(**arguments)
    assert saved_steps == [3, 4]
    with pytest.raises(jaxsure.JaxsureError, match="other data or settings"):
        jaxsure.train(**arguments | {"noisy": arguments["noisy"] + 1})


@pytest.fixture
def window_directory(tmp_path, monkeypatch):
    """Holds the first of the two windows of the movie in `make_movie_denoiser`."""
    monkeypatch.setattr(multiframe, "MAX_WINDOW_FRAMES", WINDOW_FRAME_COUNT)
    return shutil.copytree(RELEASE_DIRECTORY / "movie_windows", tmp_path / "windows")


def make_movie_denoiser(window_directory):
    options = NoiseOptions(SIGMA, trust_sigma=True, outliers="keep")
    stack = NoisyStack.from_stack(convert_to_stack(make_noisy_frames(34, 16), "TYX"), options)
    return create_denoiser(
        load_release_model("informed"), stack, 1, DirectoryCache(window_directory)
    )


def denoise_movie(denoiser):
    return np.float32([tile.output for tile in denoiser.iterate_tiles()])


def test_movie_resumes_from_its_stored_window(window_directory):
    (stored_path,) = window_directory.iterdir()
    output = denoise_movie(make_movie_denoiser(window_directory))
    (new_path,) = set(window_directory.iterdir()) - {stored_path}
    assert read_tensor_shapes(new_path) == read_tensor_shapes(stored_path)
    expected = np.load(RELEASE_DIRECTORY / "movie_output.npy")
    # Frames 0 to 13 lie in the stored window only.
    np.testing.assert_allclose(output[:14, ::2, ::2], expected[:14], atol=0.01)
    assert np.mean((output[14:, ::2, ::2] - expected[14:]) ** 2) < 0.01 * SIGMA**2


def test_stored_windows_are_recomputed_for_other_weights(window_directory):
    denoiser = make_movie_denoiser(window_directory)
    variables = jax.tree.map(lambda weight: weight / 2, denoiser.model.variables)
    model = dataclasses.replace(denoiser.model, variables=variables)
    denoise_movie(denoiser.replace_model(model))
    assert len(list(window_directory.iterdir())) == 3


def test_stored_windows_are_recomputed_for_another_noise_estimate(window_directory, monkeypatch):
    denoiser = make_movie_denoiser(window_directory)
    # Treats the level as estimated, without running the bundled estimator.
    monkeypatch.setattr(NoiseOptions, "is_level_given", False)
    denoise_movie(denoiser)
    fit = denoiser.noise.fit
    fit = fit.replace_channels(channel.rescale(1.05 * SIGMA) for channel in fit.channels)
    single_frame = denoiser.single_frame.replace_noise(dataclasses.replace(denoiser.noise, fit=fit))
    denoiser = dataclasses.replace(denoiser, single_frame=single_frame)
    np.testing.assert_allclose(
        denoise_movie(denoiser), denoise_movie(dataclasses.replace(denoiser, cache=None)), atol=1e-3
    )
