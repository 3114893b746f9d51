"""The recipes of the bundled weights."""

import contextlib
from pathlib import Path

import jax
import numpy as np
import optax
import PIL.Image
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import jaxsure
from experiments import runs
from experiments.bundle import denoiser, estimator, teacher, textures
from experiments.bundle.estimates import COPY_SIGMA, Estimate
from experiments.bundle.optimizer import make_stacked_muon
from experiments.bundle.pool import PoolWriter
from experiments.bundle.white_examples import build_canvas, sample_white_example
from jaxsure.inference.model import initialize_variables
from jaxsure.noise.estimation import fit
from tests.helpers import compute_z_scores, make_scene

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize("generate", textures.GENERATORS, ids=lambda fn: fn.__name__)
@given(seed=st.integers(0, 2**31), size=st.integers(28, 64))
def test_texture_is_finite_and_not_constant(generate, seed, size):
    image = generate(np.random.default_rng(seed), size)
    assert image.shape == (size, size)
    assert np.isfinite(image).all()
    assert np.ptp(image) > 0


def test_stacked_muon_equals_muon_on_each_kernel():
    rng = np.random.default_rng(0)
    shapes = {"first": (6, 4), "second": (6, 4), "wide": (4, 9), "bias": (4,)}
    params, gradient = (
        {name: np.float32(0.05 * rng.normal(size=shape)) for name, shape in shapes.items()}
        for _ in range(2)
    )
    reference = optax.contrib.muon(0.03, weight_decay=0.1, adam_learning_rate=0.01, adam_b2=0.99)
    actual, expected = (
        jax.jit(optimizer.update)(gradient, optimizer.init(params), params)[0]
        for optimizer in (make_stacked_muon(0.03, 0.1), reference)
    )
    for name in shapes:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def test_white_example_has_unit_noise_that_its_recorrupted_target_does_not_share():
    shape = (300, 400, 3)
    copy = np.random.default_rng(0).normal(128, COPY_SIGMA, shape)
    canvas = jax.device_put(build_canvas([Estimate(copy, np.full(shape, 128.0))], 8))
    sample = jax.jit(jax.vmap(lambda key: sample_white_example(key, canvas, 8)))
    example, target = sample(jax.random.split(jax.random.key(0), 1000))
    noise, target_noise = (np.asarray(x - example.target) for x in (example.noisy, target))
    assert np.mean(target_noise.any(axis=(1, 2, 3))) > 0.5
    assert abs(compute_z_scores(np.mean(noise**2, (1, 2, 3)), 1)) < 4
    assert abs(compute_z_scores(np.mean(noise * target_noise, (1, 2, 3)))) < 4


def test_pool_overwrites_its_oldest_examples():
    with contextlib.closing(PoolWriter(lambda rng: rng.random(2, np.float32) + 1, 1, 2)) as writer:
        pool = writer.create_pool(capacity=4, initial_count=4)
        before = np.array(pool.examples)
        while pool.written_count == 4:
            pool = writer.update_pool(pool, max_chunks=1)
    assert before.min() >= 1
    assert (pool.examples[:2] != before[:2]).all()
    np.testing.assert_array_equal(pool.examples[2:], before[2:])


@pytest.fixture
def recipe_flags(tmp_path):
    (tmp_path / "train").mkdir()
    for seed in range(2):
        image = np.dstack([make_scene(seed, (96, 96))] * 3).clip(0, 255)
        PIL.Image.fromarray(np.uint8(image)).save(tmp_path / "train" / f"{seed}.png")
    network = jaxsure.InformedUNet(4, 1)
    model = jaxsure.Model.of(network, initialize_variables(network, 1, 0))
    jaxsure.save_model(model, tmp_path / "teacher.safetensors")
    paths = {"train": "train", "teacher": "teacher.safetensors", "output": "."}
    return [
        *(f"--{name}={tmp_path / path}" for name, path in paths.items()),
        "--drawings=3",
        "--weight_decay=0",
    ]


def parse_losses(log):
    return [float(line.split()[-1]) for line in log.splitlines() if "held-out loss" in line]


def run_recipe(recipe, flag_file, *arguments):
    """Runs `recipe` with its published flag file, which `arguments` override."""
    path = Path(recipe.__file__).parents[1] / "flags" / f"{flag_file}.flags"
    runs.launch_experiment("", recipe.define_flags, recipe.run, [f"--flagfile={path}", *arguments])


def assert_weights_updated(trained, initial):
    leaves = jax.tree.leaves(jax.tree.map(np.subtract, trained, initial))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    assert max(np.abs(leaf).max() for leaf in leaves) > 5e-4


@pytest.mark.usefixtures("quick_compilation")
def test_teacher_recipe_updates_the_weights(tmp_path):
    (tmp_path / "train").mkdir()
    for seed in range(10):
        PIL.Image.fromarray(np.uint8(make_scene(seed, (16, 16)))).save(
            tmp_path / f"train/{seed}.png"
        )
    sizes = "--width=4", "--depth=1", "--levels=1", "--patch_size=16", "--batch_size=2"
    paths = f"--train={tmp_path / 'train'}", f"--output={tmp_path}"
    run_recipe(teacher, "bundle_teacher", *paths, *sizes, "--sigmas=2,3", "--steps=4")
    model = jaxsure.load_model(tmp_path / "teacher.safetensors")
    assert_weights_updated(model.variables, initialize_variables(model.network, 1, 0))


@pytest.mark.usefixtures("quick_compilation")
def test_denoiser_recipe_updates_the_weights(recipe_flags, tmp_path):
    start = tmp_path / "teacher.safetensors"
    sizes = "--width=4", "--depth=1", "--patch_size=32", "--batch_size=2", "--textures=1"
    options = f"--start={start}", "--pool_size=4", "--validation_batches=1", "--learning_rate=0.01"
    run_recipe(denoiser, "bundle_denoiser", *recipe_flags, *sizes, *options, "--steps=4")
    model = jaxsure.load_model(tmp_path / "denoiser.safetensors")
    assert_weights_updated(model.variables, jaxsure.load_model(start).variables)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("flag_file", ["bundle_estimator", "bundle_estimator_refine"])
def test_estimator_recipe_updates_the_weights(flag_file, recipe_flags, tmp_path, monkeypatch):
    # One size range, one iteration and Adam use every layer, and compile much faster.
    monkeypatch.setattr(estimator, "make_stacked_muon", lambda rate, decay: optax.adam(rate))
    monkeypatch.setattr(estimator, "SIZE_RANGES", [32])
    monkeypatch.setattr("jaxsure.noise.estimation.network._ITERATION_COUNT", 1)
    options = [f"--start={fit._WEIGHTS_PATH}", "--name=trained", "--learning_rate=0.01"]
    if flag_file == "bundle_estimator_refine":
        options.append(f"--denoiser={tmp_path / 'teacher.safetensors'}")
    sizes = "--images=2", "--batch_size=2", "--steps=4"
    run_recipe(estimator, flag_file, *recipe_flags, *options, *sizes)
    trained = safetensors.numpy.load_file(tmp_path / "trained.safetensors")
    initial = safetensors.numpy.load_file(fit._WEIGHTS_PATH)
    # The refinement shifts this bias whether or not training changes anything.
    del trained["verdict/bias"], initial["verdict/bias"]
    assert_weights_updated(trained, initial)


@pytest.mark.slow
def test_denoiser_recipe_lowers_held_out_loss(recipe_flags, tmp_path, capsys):
    sizes = ["--width=8", "--depth=1", "--patch_size=32", "--textures=3", "--pool_size=64"]
    arguments = [*recipe_flags, *sizes, "--steps=60", "--learning_rate=0.03"]
    runs.launch_experiment("", denoiser.define_flags, denoiser.run, arguments)
    losses = parse_losses(capsys.readouterr().err)
    assert losses[-1] < losses[0] - 0.1
    model = jaxsure.load_model(tmp_path / "denoiser.safetensors")
    assert model.network == jaxsure.InformedUNet(8, 1)


@pytest.mark.slow
def test_estimator_recipe_lowers_held_out_loss(recipe_flags, tmp_path, capsys):
    denoiser_flag = f"--denoiser={tmp_path / 'teacher.safetensors'}"
    arguments = [*recipe_flags, denoiser_flag, "--images=32", "--batch_size=8", "--steps=40"]
    runs.launch_experiment("", estimator.define_flags, estimator.run, arguments)
    losses = parse_losses(capsys.readouterr().err)
    assert losses[-1] < 0.9 * losses[0]
    trained, bundled = (
        {name: weight.shape for name, weight in safetensors.numpy.load_file(path).items()}
        for path in (tmp_path / "estimator.safetensors", fit._WEIGHTS_PATH)
    )
    assert trained == bundled
