"""An option that a task would ignore is rejected, by Python and by the command line alike."""

from pathlib import Path

import numpy as np
import pytest

import jaxsure
from jaxsure import JaxsureError, Recipe
from tests import small_model
from tests.helpers import add_white_noise, make_scene

IMAGE = add_white_noise(make_scene(0, (32, 32)), 0)
MODEL_FLAG = f"--model={small_model.PATH}"


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", IMAGE)
    np.savez("y.npz", y=np.ones((2, 5)), A=np.eye(5, 16))


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("denoise a.npy --logdir=logs", "logdir"),
        ("denoise a.npy --checkpoint_seconds=1", "checkpoint_seconds"),
        ("denoise a.npy --seconds=0 --loss=r2r", "loss"),
        ("denoise a.npy --seconds=0 --batch_size=2", "batch_size"),
        ("denoise a.npy --noslices", "slices"),
        ("denoise a.npy --probes=4", "divergence"),
        ("denoise a.npy --dataset=frames", "dataset"),
        ("denoise a.npy --join_seconds=5", "--join_seconds"),
        ("denoise a.npy --gain=2 --noise=rician", "--noise and --gain"),
        ("denoise a.npy --intercept=0", "--intercept"),
        ("denoise a.npy --format=tif", "format"),
        ("denoise a.npy MODEL --loss=r2r", "loss"),
        ("denoise a.npy MODEL --init=random", "init"),
        ("denoise a.npy MODEL --slices", "slices"),
        ("denoise a.npy MODEL --steps=1 --slices", "slices"),
        ("train a.npy --layers=3", "layers"),
        ("train a.npy --solver=damp", "solver"),
        ("train a.npy --shape=4,4", "shape"),
        ("train a.npy --boundary=periodic", "boundary"),
        ("train a.npy --init=bundled --width=4", "network"),
        ("train y.npz --trust_sigma", "trust_sigma"),
        ("train y.npz --axes=YX", "axes"),
        ("train y.npz --logdir=logs", "logdir"),
        ("train a.npy --sensor=mask --outliers=keep", "outliers"),
        ("train a.npy --sensor=mask --solver=damp", "solver"),
        ("train a.npy --sensor=mask --layers=3", "layers"),
        ("train a.npy --sensor=ct --axes=YX", "axes"),
        ("reconstruct a.npy --sensor=mask --flips=2", "flips"),
        ("reconstruct a.npy --sensor=mask --probes=2", "divergence"),
        ("reconstruct a.npy --sensor=mask --order=F", "order"),
        ("reconstruct y.npz --format=tif", "format"),
        ("reconstruct y.npz --logdir=logs", "logdir"),
        ("reconstruct y.npz --seconds=0 --learning_rate=0.1", "learning_rate"),
        ("reconstruct y.npz MODEL --loss=r2r", "loss"),
    ],
)
def test_command_rejects_an_option_that_it_would_ignore(cli, command, option):
    arguments = [MODEL_FLAG if word == "MODEL" else word for word in command.split()]
    status, lines = cli(
        *arguments, "--output=out" if arguments[0] == "train" else "--output=out.npy"
    )
    assert (status, len(lines)) == (1, 1)
    assert option in lines[0]
    assert sorted(path.name for path in Path().iterdir()) == ["a.npy", "y.npz"]


@pytest.mark.parametrize(
    ("function", "option", "other_options"),
    [
        ("denoise", {"loss": "r2r"}, {"seconds": 0}),
        ("denoise", {"slices": False}, {}),
        ("denoise", {"callback": print}, {}),
        ("train", {"callback": print}, {"sensor": "mask"}),
        ("train", {"outliers": "keep"}, {"sensor": "mask"}),
        ("train", {"trust_sigma": True}, {"sensor": "mask"}),
        ("train", {"callback": print}, {"init": "bundled", "seconds": 0}),
        ("train", {"psf": np.ones((3, 3))}, {}),
        ("reconstruct", {"flips": 2}, {"sensor": "mask"}),
    ],
)
def test_function_rejects_an_option_that_it_would_ignore(function, option, other_options):
    with pytest.raises(JaxsureError, match=next(iter(option))):
        getattr(jaxsure, function)(IMAGE, **option, **other_options)


def test_model_conflicts_with_init_and_with_another_network(model):
    with pytest.raises(JaxsureError, match="init"):
        jaxsure.denoise(IMAGE, model, init="random")
    with pytest.raises(JaxsureError, match="network=DnCNN"):
        jaxsure.denoise(IMAGE, model, steps=1, recipe=Recipe(jaxsure.DnCNN()))
