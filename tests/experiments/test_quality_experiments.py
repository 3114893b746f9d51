"""The experiments that score blind denoising, on inputs that the tests build."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from experiments import cases, photographs, runs
from experiments.generalisation import __main__ as generalisation
from jaxsure import JaxsureError
from tests.helpers import add_white_noise, make_scene


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def run_experiment(experiment, *arguments):
    """Returns the exit status and the report."""
    status, arguments = 0, ["--output=output", "--report=report.json", *arguments]
    try:
        runs.launch_experiment(
            experiment.__doc__, experiment.define_flags, experiment.run, arguments
        )
    except SystemExit as error:
        status = error.code
    return status, json.loads(Path("report.json").read_text())


def save_image(path, image):
    Path(path).parent.mkdir(exist_ok=True)
    PIL.Image.fromarray(np.clip(np.rint(image), 0, 255).astype(np.uint8)).save(path)


@pytest.mark.parametrize(
    ("noisy_pattern", "reference_pattern"),
    [("data/{}_real.PNG", "data/{}_mean.PNG"), ("data/noisy/{}.png", "data/reference/{}.png")],
)
def test_photographs_reports_each_gain_and_the_worst(noisy_pattern, reference_pattern):
    for name, sigma in {"faint": 6, "strong": 30}.items():
        save_image(noisy_pattern.format(name), add_white_noise(make_scene(0), 0, sigma))
        save_image(reference_pattern.format(name), make_scene(0))
    status, report = run_experiment(photographs, "--pairs=data")
    gains = {Path(row["path"]).stem[:5]: row["psnr"] - row["input"] for row in report["runs"]}
    assert (status, len(gains)) == (0, 2)
    assert report["worst_image"][:5] == min(gains, key=gains.get)
    assert report["worst_gain_db"] == pytest.approx(min(gains.values()))
    assert report["mean_gain_db"] == pytest.approx(np.mean(list(gains.values())))
    assert f"Worst gain: {report['worst_image']}" in Path("output/photographs.md").read_text()


def test_photograph_without_a_reference_is_rejected():
    save_image("data/chair_real.png", make_scene(0))
    with pytest.raises(JaxsureError, match=r"no reference at .*chair_mean\.png"):
        photographs.find_pairs(Path("data"))


def test_cases_fails_only_the_case_above_its_limit():
    clean = make_scene(0)
    arrays = {"noisy": add_white_noise(clean, 0), "axes": "YX"}
    np.savez("data/default_limit.npz", **arrays, background=clean - 20, spots=0 * clean + 20)
    np.savez("data/unreachable_limit.npz", **arrays, truth=clean, max_rmse=0.1)
    np.savez("data/other_task.npz", blurred=clean, truth=clean)
    status, report = run_experiment(cases, "--cases=data")
    assert (status, report["failed"]) == (1, ["unreachable_limit"])
    assert [row["Input RMSE"] for row in report["runs"]] == pytest.approx([25, 25], rel=0.03)


def test_generalisation_lists_and_draws_the_worst_draws():
    status, report = run_experiment(generalisation, "--draws=2", "--side=64")
    assert (status, [row["scene"] for row in report["runs"]]) == (0, ["quasicrystal", "moire"])
    assert report["min_gain_db"] == min(row["gain_db"] for row in report["runs"])
    assert "moire" in Path("output/worst.md").read_text()
    assert Path("output/worst.png").stat().st_size > 0
