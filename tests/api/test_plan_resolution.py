"""Whether a run trains, the plan that it resolves, and that flags and Python agree."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import jaxsure
from experiments.corruptions import corrupt_image
from jaxsure import Hollow, InformedUNet, Recipe, UNet
from jaxsure.api import training
from jaxsure.api.config import TaskConfig
from jaxsure.api.plan import resolve_plan
from jaxsure.jobs import inputs
from jaxsure.noise.estimation import fit
from jaxsure.noise.estimation.options import NoiseOptions
from jaxsure.training.reservoir import Reservoir
from jaxsure.training.training_set import TrainingSet
from tests.helpers import (
    SIGMA,
    add_white_noise,
    make_noisy_stacks,
    make_random_model,
    make_scene,
)

CLEAN = make_scene(0, (128, 128))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_training_set(images, sigma=None):
    return TrainingSet.from_reservoir(
        Reservoir.from_stacks(make_noisy_stacks(images, sigma)), NoiseOptions(sigma)
    )


@pytest.mark.parametrize(
    ("task", "options", "trains"),
    [
        ("train", {}, True),
        ("train", {"seconds": 0}, False),
        ("denoise", {}, False),
        ("denoise", {"recipe": Recipe(estimator=jaxsure.MonteCarlo())}, False),
        ("denoise", {"recipe": Recipe(estimator=jaxsure.ClosedForm())}, True),
        ("denoise", {"recipe": Recipe(batch_size=2)}, True),
        ("denoise", {"loss": "r2r"}, True),
        ("denoise", {"init": "random"}, True),
        ("denoise", {"slices": True}, True),
        ("denoise", {"steps": 3}, True),
        ("reconstruct", {}, True),
        ("reconstruct", {"init": jaxsure.WaveletThreshold()}, False),
    ],
)
def test_config_decides_whether_a_run_trains(task, options, trains):
    assert TaskConfig(task, **options).trains == trains


@pytest.mark.parametrize(
    ("kind", "options", "action", "network"),
    [
        ("white", {"init": "auto"}, "adapt", InformedUNet()),
        ("shot", {"init": "auto"}, "mix", Hollow(32, hole=(0, 0))),
        ("shot", {"init": "bundled"}, "adapt", InformedUNet()),
        ("scan", {"init": "auto"}, "apply", InformedUNet()),
        ("none", {"init": "auto", "recipe": Recipe(UNet())}, "apply", InformedUNet()),
        ("white", {"init": "auto", "slices": True}, "train", Hollow(32, 2, (0, 0), slices=True)),
        ("white", {}, "train", UNet(16)),
        ("white", {"seconds": 300}, "train", UNet(32)),
        ("white", {"seconds": None, "steps": 9}, "train", UNet(32)),
        ("white", {"recipe": Recipe(estimator=jaxsure.MonteCarlo())}, "train", UNet(32)),
        ("white", {"recipe": Recipe(UNet())}, "train", UNet(32)),
        ("scan", {}, "train", Hollow(32, hole=(0, 1))),
        ("shot", {"seconds": 300}, "train", Hollow(48, hole=(0, 0))),
    ],
)
def test_plan_depends_on_the_noise_the_initial_weights_and_the_budget(
    kind, options, action, network
):
    config = TaskConfig("train", **{"init": "random", "seconds": 30} | options)
    plan = resolve_plan(config, make_training_set(corrupt_image(kind, CLEAN)))
    assert (plan.action, plan.recipe.network) == (action, network)


@pytest.mark.parametrize("sigma", [None, SIGMA])
def test_only_a_stack_with_different_noise_is_counted_as_dissimilar(sigma):
    images = [add_white_noise(make_scene(seed, (128, 128)), seed) for seed in range(4)]
    assert make_training_set(images, sigma).mismatched_count == 0
    assert make_training_set([*images, add_white_noise(CLEAN, 9, 100)]).mismatched_count == 1


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--seconds=9"], {"seconds": 9}),
        (["--loss=r2r"], {"loss": "r2r"}),
        (["--steps=5", "--probes=3"], {"steps": 5, "recipe": Recipe(None, jaxsure.Hutchinson(3))}),
        (["--network=dncnn", "--seed=2"], {"recipe": Recipe(jaxsure.DnCNN()), "seed": 2}),
    ],
)
def test_flags_and_python_arguments_resolve_the_same_plan(cli, monkeypatch, flags, options):
    plans = []

    def record_plan(plan, *_):
        plans.append(plan.get_checkpoint_settings())
        raise jaxsure.JaxsureError("planned")

    monkeypatch.setattr(training, "execute_plan", record_plan)
    np.save("a.npy", add_white_noise(CLEAN, 0))
    assert "planned" in cli("denoise", "a.npy", "--output=b.npy", *flags)[1][-1]
    with pytest.raises(jaxsure.JaxsureError, match="planned"):
        jaxsure.denoise(np.load("a.npy"), **options)
    assert plans[0] == plans[1]


def test_denoise_with_training_reads_a_file_and_estimates_its_noise_once(cli, monkeypatch):
    calls = []

    def record_calls(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs)
        )

    record_calls(inputs, "read_images")
    record_calls(fit, "predict_noise")
    np.save("a.npy", add_white_noise(CLEAN, 0))
    tiny = "--network=dncnn", "--depth=2", "--width=2", "--steps=2", "--patch_size=16"
    assert cli("denoise", "a.npy", "--output=b.npy", *tiny)[0] == 0
    assert calls == ["read_images", "predict_noise"]


@pytest.mark.parametrize("field", ["kind", "class"])
def test_loading_a_model_never_imports_the_class_that_it_names(monkeypatch, field):
    Path("planted.py").write_text("open('ran', 'w').close()\nNetwork = None\n")
    monkeypatch.syspath_prepend(".")
    jaxsure.save_model(make_random_model(jaxsure.DnCNN(2, 2)), "m")
    with safetensors.safe_open("m", "numpy") as file:
        header = json.loads(file.metadata()["jaxsure"])
    header["network"] = {"kind": "custom", field: "planted:Network"}
    tensors = safetensors.numpy.load_file("m")
    safetensors.numpy.save_file(tensors, "planted", {"jaxsure": json.dumps(header)})
    with pytest.raises(jaxsure.JaxsureError):
        jaxsure.load_model("planted")
    assert not Path("ran").exists()
