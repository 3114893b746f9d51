import dataclasses
import json
from pathlib import Path
from typing import ClassVar

import hdf5storage
import jax
import numpy as np
import PIL.Image
import pytest
import scipy.io
import scipy.sparse

import jaxsure
from jaxsure import LDAMP, JaxsureError
from jaxsure.reconstruction.operators.designs import OPERATOR_BUILDERS
from tests.helpers import SMALL, SMALL_FLAGS, compute_mse, make_scene

TRAIN = np.stack([make_scene(seed) for seed in range(24)])
CLEAN = np.stack([make_scene(seed, (48, 64)) for seed in (100, 101)])


def measure(images, **options):
    measurements = jaxsure.measure(images, rate=0.3, sigma=1.0, **options)
    return dataclasses.replace(measurements, sigma=None)


def train(measured, plan=None, steps=600, recipe=SMALL, **options):
    return jaxsure.train_ldamp(
        measured, plan=plan, steps=steps, recipe=recipe, progress=False, **options
    )


def compute_test_mse(model, **options):
    result = jaxsure.reconstruct(measure(CLEAN, seed=1), model, progress=False, **options)
    return compute_mse(result.images, CLEAN)


@pytest.fixture(scope="module")
def ldamp():
    return train(measure(TRAIN), LDAMP(layers=6))


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_ldamp_mse_is_below_wavelet_baseline(ldamp):
    assert compute_test_mse(ldamp) < 0.7 * compute_test_mse(jaxsure.WaveletThreshold(levels=3))


@pytest.mark.slow
def test_undertrained_early_layers_do_not_diverge():
    assert (
        compute_test_mse(train(measure(TRAIN), LDAMP(layers=10), steps=250))
        < CLEAN.var((1, 2)).mean() / 4
    )


def test_adaptation_improves_undertrained_model():
    poor = train(measure(TRAIN), LDAMP(layers=2), steps=30)
    assert compute_test_mse(poor, steps=300, recipe=SMALL, flips=1) < 0.8 * compute_test_mse(poor)


@pytest.mark.slow
def test_per_layer_model_round_trips():
    model = train(measure(TRAIN), LDAMP(layers=3, shared=False, loss="mse"), 200, clean=TRAIN)
    kernels = model.variables["params"]["Conv_0"]["kernel"]
    assert len(kernels) == 3
    assert not np.allclose(kernels[1], kernels[2])
    jaxsure.save_model(model, "model")
    assert (
        compute_test_mse(jaxsure.load_model("model"))
        == compute_test_mse(model)
        < CLEAN.var((1, 2)).mean() / 2
    )


@pytest.mark.parametrize(
    "plan",
    [
        pytest.param(LDAMP(2, shared=False, end_to_end=True, loss="mse"), marks=pytest.mark.slow),
        LDAMP(2, end_to_end=True, loss="sure"),
        pytest.param(LDAMP(2, end_to_end=True, loss="gsure"), marks=pytest.mark.slow),
        pytest.param(LDAMP(2, shared=False, loss="gsure"), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_training_through_solver_lowers_projected_error(plan):
    images = TRAIN[:, :32, :32]
    measured = jaxsure.measure(images, rate=0.3, sigma=10.0)
    recipe = jaxsure.Recipe(jaxsure.DnCNN(3, 8, "silu"))
    clean = images if plan.loss == "mse" else None
    model = train(measured, plan, 300, recipe, clean=clean, solver="damp")
    # GSURE bounds only the error of A x, so every loss is scored on that.
    test_measurements = jaxsure.measure(CLEAN[1], rate=0.3, sigma=10.0)
    operator, zeros = test_measurements.operator(), jax.tree.map(np.zeros_like, model.variables)
    trained, untrained = (
        compute_mse(
            operator(
                jaxsure.reconstruct(test_measurements, m, iterations=2, solver="damp").images[0]
            ),
            operator(CLEAN[1]),
        )
        for m in (model, dataclasses.replace(model, variables=zeros))
    )
    assert trained < min(untrained / 4, compute_mse(operator(CLEAN[1] - CLEAN[1].mean()), 0) / 1.5)


@pytest.mark.parametrize(
    ("plan", "options", "message"),
    [
        (LDAMP(loss="mse"), {}, "needs the clean images"),
        (LDAMP(), {"clean": TRAIN}, "no other loss"),
        (LDAMP(loss="mse"), {"clean": TRAIN[:3]}, "have shape"),
        (LDAMP(loss="gsure"), {}, "needs sigma"),
        (LDAMP(loss="r2r", end_to_end=True), {}, "not end to end"),
        (LDAMP(layers=3), {"solver": "admm"}, "layers does not apply"),
    ],
)
def test_inconsistent_plan_is_rejected(plan, options, message):
    with pytest.raises(JaxsureError, match=message):
        train(measure(TRAIN), plan, **options)


@pytest.mark.parametrize("kind", [*OPERATOR_BUILDERS, "matrix"])
def test_measurement_file_round_trips(kind):
    image = CLEAN[0, :8, :12]
    drawn = jaxsure.Design("blockwise", (8, 12), block=4).build()
    options = {"block": 4} if kind == "blockwise" else {}
    measurements = jaxsure.measure(image, drawn if kind == "matrix" else kind, **options)
    jaxsure.save_measurements(measurements, "y.npz")
    loaded = jaxsure.load_measurements("y.npz")
    np.testing.assert_array_equal(loaded.y, measurements.y)
    np.testing.assert_allclose(loaded.operator()(image), measurements.y[0], atol=1e-3)


def test_measure_train_and_reconstruct(cli):
    np.save("train.npy", TRAIN)
    Path("test").mkdir()
    for name, image in zip("ab", CLEAN, strict=True):
        PIL.Image.fromarray(image.astype("u1")).save(f"test/{name}.png")
    assert cli("measure", "train.npy", "--output=train.npz", "--rate=0.3", "--sigma=1")[0] == 0
    assert cli("measure", "test", "--output=test.npz", "--rate=0.3", "--seed=1")[0] == 0
    Path("train.npy").unlink()
    assert (
        cli("train", "train.npz", "--output=m", "--steps=400", "--layers=5", *SMALL_FLAGS)[0] == 0
    )
    assert cli("reconstruct", "test.npz", "--model=m", "--output=x.npy", "--report=r.json")[0] == 0
    assert cli("reconstruct", "test.npz", "--model=m", "--output=out")[0] == 0
    stack, report = np.load("x.npy"), json.loads(Path("r.json").read_text())
    assert compute_mse(stack, CLEAN) < CLEAN.var((1, 2)).mean() / 5
    np.testing.assert_allclose(PIL.Image.open("out/b.png"), stack[1].clip(0, 255), atol=0.51)
    assert [image["name"] for image in report["images"]] == ["a.png", "b.png"]
    assert report["predicted_mse"] == pytest.approx(compute_mse(stack, CLEAN), rel=0.4)


@pytest.mark.slow
def test_gsure_model_records_its_solver(tmp_path):
    measured = jaxsure.measure(CLEAN[:2, :16, :16], rate=0.5, sigma=5)
    recipe = jaxsure.Recipe(jaxsure.DnCNN(2, 4, "silu"), patch_size=16)
    options = {"steps": 2, "plan": LDAMP(2, loss="gsure"), "recipe": recipe, "progress": False}
    jaxsure.save_model(jaxsure.train_ldamp(measured, **options), tmp_path / "m")
    assert jaxsure.load_model(tmp_path / "m").solver == "damp"


def test_estimator_flag_applies_without_training(cli):
    jaxsure.save_measurements(measured := measure(CLEAN[:1, :24, :24]), "y.npz")
    options = ("--seconds=0", "--iterations=2", "--divergence=monte_carlo", "--epsilon=0.5")
    assert cli("reconstruct", "y.npz", "--output=x.npy", *options)[0] == 0
    expected, other = (
        jaxsure.reconstruct(measured, seconds=0, iterations=2, estimator=estimator).images
        for estimator in (jaxsure.MonteCarlo(epsilon=0.5), jaxsure.Hutchinson())
    )
    assert compute_mse(np.load("x.npy"), expected) < 1e-6 < 0.1 < compute_mse(expected, other)


def test_custom_network_loss_and_estimator_train_solver(cli):
    jaxsure.save_measurements(measure(TRAIN), "train.npz")
    jaxsure.save_measurements(measure(CLEAN, seed=1), "test.npz")
    network = "--network=examples.own_network:TwoLayers"
    plugin_flags = (
        network,
        "--loss=examples.own_loss:Noisier",
        "--divergence=tests.api.test_ldamp_training:ShapeRecorder",
    )
    sizes = "--steps=300", "--layers=3", "--noshared", "--batch_size=4", "--patch_size=32"
    assert cli("train", "train.npz", "--output=m", *plugin_flags, *sizes)[0] == 0
    # This loss takes no divergence, so only the solver's steps between layers can have used it.
    assert ShapeRecorder.shapes == [TRAIN.shape[1:]]
    assert cli("reconstruct", "test.npz", "--model=m", network, "--output=x.npy")[0] == 0
    assert compute_mse(np.load("x.npy"), CLEAN) < CLEAN.var((1, 2)).mean() / 2


class ShapeRecorder(jaxsure.Hutchinson):
    shapes: ClassVar = []

    def estimate(self, key, jacobian):
        self.shapes.append(jacobian.output.shape)
        return super().estimate(key, jacobian)


@pytest.mark.parametrize("kind", ["v5", "v7.3", "sparse"])
def test_matlab_file_with_binary_masks_and_unknown_gain(cli, ldamp, kind):
    clean = CLEAN[:, :32, :40]
    masks = np.random.default_rng(0).random((500, 32 * 40)) < 0.5
    y = 3e-4 * masks @ clean.transpose(0, 2, 1).reshape(2, -1).T
    if kind == "v7.3":
        hdf5storage.savemat("plugin_flags.mat", {"b": y, "Phi": masks.astype(float)})
    else:
        scipy.io.savemat(
            "plugin_flags.mat",
            {"b": y, "Phi": scipy.sparse.csc_array(masks) if kind == "sparse" else masks},
        )
    jaxsure.save_model(ldamp, "m")
    names = ("--y_name=b", "--matrix_name=Phi", "--shape=32,40")
    assert cli("reconstruct", "plugin_flags.mat", "--model=m", "--output=x.npy", *names)[0] == 0
    assert compute_mse(np.load("x.npy") / 3e-4, clean) < clean.var((1, 2)).mean() / 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("reconstruct", "nan.npz"), "NaN"),
        (("reconstruct", "short.npz"), "do not fit"),
        (("reconstruct", "short.npz", "--y_name=b"), "no variable 'b'"),
        (("reconstruct", "masks.npz", "--shape=3"), "shape 3 does not fit"),
        (("reconstruct", "masks.npz", "--solver=damp", "--model=m", "--order=C"), "diverged"),
        (("reconstruct", "image.npy"), "cannot be read"),
        (("measure", "image.npy", "--operator=gaussian"), "GB of memory"),
        (("measure", "image.npy", "--rate=0"), "rate"),
    ],
)
def test_invalid_measurements_print_one_line_and_write_no_file(cli, ldamp, arguments, message):
    masks = np.random.default_rng(0).random((300, 1024)) < 0.5
    y = masks @ CLEAN[0, :32, :32].ravel()
    for name, array in {"masks": y, "nan": y * np.nan, "short": y[1:]}.items():
        np.savez(name, y=array, A=masks)
    np.save("image.npy", np.zeros((2048, 2048), "u1"))
    jaxsure.save_model(ldamp, "m")
    output = "out.npz" if arguments[0] == "measure" else "out.npy"
    status, lines = cli(*arguments, f"--output={output}")
    assert (status, len(lines)) == (1, 1)
    assert message in lines[0]
    assert not Path(output).exists()
