import dataclasses
from pathlib import Path

import numpy as np
import pytest

import jaxsure
from examples import own_network
from tests.helpers import SIGMA, SMALL, add_white_noise, make_scene


@pytest.fixture(autouse=True)
def _create_data_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, seeds in {"train": range(8), "test": [100]}.items():
        Path(directory).mkdir()
        for seed in seeds:
            np.save(f"{directory}/{seed}.npy", make_scene(seed))


def test_custom_network_is_saved_without_code(cli, training_images):
    recipe = dataclasses.replace(SMALL, network=own_network.shrinkage)
    model = jaxsure.train(training_images, SIGMA, steps=20, recipe=recipe, progress=False)
    jaxsure.save_model(model, "model")
    image = add_white_noise(make_scene(0), 0)
    np.save("a.npy", image)
    command = ("denoise", "a.npy", "--model=model", "--output=b.npy")
    status, lines = cli(*command)
    assert status == 1
    assert "custom network" in lines[0]
    assert cli(*command, "--network=examples.own_network:shrinkage")[0] == 0
    np.testing.assert_allclose(np.load("b.npy"), jaxsure.denoise(image, model), atol=1e-3)
