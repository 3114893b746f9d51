import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxsure
from jaxsure import JaxsureError, ablate
from tests.helpers import make_scene

TRAIN = [make_scene(seed) for seed in range(4)]
TEST = [make_scene(100)]
SMALL = {"depth": 2, "width": 4, "patch_size": 16, "crop": 32, "steps": 40, "points": 1}
R2R = SMALL | {"studies": "training", "losses": "r2r", "seconds": 0}


@pytest.fixture(autouse=True)
def _create_data_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, images in {"train": TRAIN, "test": TEST}.items():
        Path(directory).mkdir()
        for index, image in enumerate(images):
            np.save(f"{directory}/{index}.npy", image)


def test_command_runs_every_study_on_custom_network_and_skips_finished_runs(cli):
    arguments = (
        *("ablate", "--train=train", "--test=test", "--output=out", "--seeds=0,1"),
        *("--network=examples.own_network:TwoLayers", "--width=4", "--estimators=hutchinson,exact"),
        *("--patch_size=12", "--batch_size=2", "--crop=32", "--steps=32", "--trials=8"),
    )
    status, lines = cli(*arguments)
    assert status == 0
    assert sum("Running" in line for line in lines) == 2 * 2 * (1 + 1 + 2)
    summary = pd.read_csv("out/summary.csv").set_index(["study", "metric", "estimator"])
    means = summary["mean"].sort_index()
    for study, metric in (("value", "squared_error"), ("gradient", "probe_variance")):
        assert means[study, metric, "exact"].item() == 0 < means[study, metric, "hutchinson"].item()
    training = summary.query("metric == 'psnr' and budget == 'steps'")
    assert training["mean"].min() > 21
    assert training["sem"].min() > 0
    records = [json.loads(path.read_text()) for path in Path("out/runs").glob("*.json")]
    time_limits = [record["time_limit"] for record in records if record["budget"] == "time"]
    assert [limit["estimator"] for limit in time_limits] == ["hutchinson"] * 4
    status, lines = cli(*arguments, "--report=summary.json")
    assert status == 0
    assert not any("Running" in line for line in lines)
    assert len(json.loads(Path("summary.json").read_text())["summary"]) == len(summary)
    assert len(list(Path("out").glob("*.pdf"))) == 4


def test_shards_split_runs_and_last_one_writes_tables():
    options = R2R | {"noises": ["once", "redrawn"], "seeds": 0}
    assert list(ablate(TRAIN, TEST, "out", shard="1/2", **options).noise) == ["redrawn"]
    assert not Path("out/results.csv").exists()
    # The images identify the data, so files and arrays share runs.
    results = ablate("train", "test", "out", shard="0/2", **options)
    assert len(list(Path("out/runs").iterdir())) == 2
    np.testing.assert_allclose(pd.read_csv("out/results.csv").psnr, results.psnr)
    assert 21 < results.psnr[0] != results.psnr[1] > 21


def test_changed_images_are_run_again():
    first = ablate(TRAIN, TEST, "out", shard="0/2", **R2R, seeds=[0, 1])
    second = ablate(TRAIN, [make_scene(101)], "out", shard="0/2", **R2R, seeds=[0, 1])
    assert first.psnr[0] != second.psnr[0]


def test_diverged_run_is_recorded_as_failure():
    results = ablate(TRAIN, TEST, **R2R, seeds=0, learning_rate=1e30)
    assert "loss became" in results.failure[0]
    assert results.steps[0] == 0


def test_ldamp_study_improves_with_sampling_rate():
    options = SMALL | {"estimators": "monte_carlo", "layers": 2, "seconds": 0, "seeds": 0}
    results = ablate(TRAIN, TEST, studies="ldamp", rates=[0.25, 0.75], **options)
    assert list(results.rate) == [0.25, 0.75]
    assert 18 < results.psnr[0] < results.psnr[1]


def test_existing_files_outside_a_sweep_are_not_replaced():
    Path("index.html").write_text("mine")
    with pytest.raises(JaxsureError, match="already exists"):
        ablate(TRAIN, TEST, ".", **R2R)
    assert Path("index.html").read_text() == "mine"


def test_test_images_in_training_set_warn():
    with pytest.warns(jaxsure.JaxsureWarning, match="also in train"):
        ablate(TRAIN, TRAIN[:1], "out", shard="1/2", **R2R, seeds=0)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((TRAIN,), {}, "both train and test"),
        ((TRAIN, []), {}, "test holds no images"),
        ((TRAIN, TEST[0] / 255), {}, "from 0 to 255"),
        ((TRAIN, TEST[0] * np.nan), {}, "from 0 to 255"),
        ((TRAIN, np.stack(TEST * 3, -1)), {}, "one number of channels"),
        (("train", "test", "train/out"), {}, "is an input"),
        ((TRAIN, TEST), {"shard": "0/2"}, "need an output directory"),
        ((TRAIN, TEST, "out"), {"shard": "2/2"}, "shard must be"),
        ((TRAIN, TEST), {"estimator": "exact"}, "estimator is not an option"),
        ((TRAIN, TEST, "out"), {"studies": "ldamp"}, "crop=128"),
        ((TRAIN, TEST, "out"), {"studies": "ldamp", "crop": 32, "rates": 2}, "rate"),
    ],
)
def test_invalid_input_is_named_and_writes_nothing(arguments, options, message):
    with pytest.raises(JaxsureError, match=message):
        ablate(*arguments, **options)
    assert not Path("out").exists()
