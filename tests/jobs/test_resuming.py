"""Interrupted jobs and training runs resume, and never resume another run."""

import errno
import os
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxsure
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.jobs import denoise_file
from tests.helpers import (
    SMALL,
    SMALL_FLAGS,
    add_white_noise,
    make_scene,
)

TRAIN = ("train", "in", "--steps=30", "--checkpoint_seconds=0", *SMALL_FLAGS)


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for seed in range(4):
        np.save(f"in/{seed}.npy", add_white_noise(make_scene(seed), seed))


def fail_after(monkeypatch, owner, name, calls, error):
    """Makes every (`calls` + 1)th call raise, and counts those that go through."""
    original, completed_calls, attempts = getattr(owner, name), [], []

    def call_or_fail(*arguments):
        attempts.append(arguments)
        if len(attempts) % (calls + 1) == 0:
            raise error
        completed_calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_or_fail)
    return completed_calls


def list_file_names():
    return sorted(path.name for path in Path().iterdir())


def test_interrupted_command_resumes_to_the_same_weights(cli, monkeypatch):
    assert cli(*TRAIN, "--output=whole")[0] == 0
    saves = fail_after(monkeypatch, Checkpoints, "save", 8, KeyboardInterrupt)
    assert [cli(*TRAIN, "--output=broken")[0] for _ in range(4)] == [130, 130, 130, 0]
    assert len(saves) == 30
    assert Path("broken").read_bytes() == Path("whole").read_bytes()
    assert list_file_names() == ["broken", "in", "whole"]


@pytest.mark.parametrize("change", ["--seed=1", "--learning_rate=0.01", "data"])
def test_checkpoint_of_another_run_is_rejected_without_overwrite(cli, monkeypatch, change):
    with monkeypatch.context() as patch:
        fail_after(patch, Checkpoints, "save", 3, KeyboardInterrupt)
        assert cli(*TRAIN, "--output=m")[0] == 130
    if change == "data":
        np.save("in/0.npy", add_white_noise(make_scene(0), 9))
    other = (*TRAIN, "--output=m", *[change] * (change != "data"))
    for _ in range(2):
        status, lines = cli(*other)
        assert status == 1
        assert "other data or settings" in lines[-1]
    assert cli(*other, "--overwrite")[0] == 0


def test_checkpoint_restores_the_loss_state_and_names_a_mismatched_setting(monkeypatch):
    options = {"steps": 12, "recipe": SMALL, "loss": "unsure", "progress": False}
    image, saved = add_white_noise(make_scene(0), 0), Checkpoints("saved", 0)
    whole = jaxsure.train(image, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail_after(patch, Checkpoints, "save", 5, KeyboardInterrupt)
        jaxsure.train(image, checkpoints=saved, **options)
    with pytest.raises(jaxsure.JaxsureError, match=r"other data or settings \(loss\)"):
        jaxsure.train(image, checkpoints=saved, **options | {"loss": jaxsure.UNSURE(0.1)})
    resumed = jaxsure.train(image, checkpoints=saved, **options)
    chex.assert_trees_all_equal(whole.variables, resumed.variables)


def test_directory_job_resumes_after_the_disk_fills(cli, monkeypatch):
    command = ("denoise", "in", "--output=out", "--steps=5", "--report=r.json", *SMALL_FLAGS)
    full = OSError(errno.ENOSPC, "No space left on device")
    written = fail_after(monkeypatch, denoise_file, "write_images", 2, full)
    status, lines = cli(*command)
    assert (status, len(list(Path("out").glob("*.npy")))) == (1, 2)
    assert "No space" in lines[-1]
    assert cli(*command)[0] == 0
    assert len(written) == 4 == Path("r.json").read_text().count('"input"')
    assert sorted(path.name for path in Path("out").iterdir()) == [f"{i}.npy" for i in range(4)]
    assert "already exists" in cli(*command)[1][-1]


def test_file_that_the_job_did_not_write_is_not_treated_as_finished(cli, monkeypatch):
    command = ("denoise", "in", "--output=out", "--seconds=0", "--flips=1")
    fail_after(monkeypatch, denoise_file, "write_images", 1, KeyboardInterrupt)
    assert cli(*command)[0] == 130
    Path("out/3.npy").write_text("precious")
    assert "3.npy: already exists" in cli(*command)[1][-1]


def test_ldamp_resumes_in_a_later_round(monkeypatch):
    measured = jaxsure.measure(
        np.stack([make_scene(seed) for seed in range(4)]), rate=0.3, sigma=1.0
    )
    options = {"steps": 24, "plan": jaxsure.LDAMP(layers=3), "recipe": SMALL, "progress": False}
    whole = jaxsure.train_ldamp(measured, **options)
    saves = fail_after(monkeypatch, Checkpoints, "save", 15, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxsure.train_ldamp(measured, checkpoints=Checkpoints("saved", 0), **options)
    resumed = jaxsure.train_ldamp(measured, checkpoints=Checkpoints("saved", 0), **options)
    assert len(saves) == 24
    chex.assert_trees_all_equal(whole.variables, resumed.variables)


def test_copy_of_a_checkpoint_directory_resumes_to_the_same_model():
    image = add_white_noise(make_scene(100, (128, 128)), 100)

    def copy_checkpoint_half_way(snapshot):
        if 10 <= snapshot.step < 20:
            shutil.copytree("whole", "killed")

    options = {"steps": 20, "recipe": SMALL, "progress": False}
    saving, steps = jaxsure.Checkpoints("whole", seconds=0), []
    whole = jaxsure.train(image, checkpoints=saving, callback=copy_checkpoint_half_way, **options)
    resumed = jaxsure.train(
        image, checkpoints=jaxsure.Checkpoints("killed"), callback=steps.append, **options
    )
    assert steps[0].step > 10
    np.testing.assert_array_equal(resumed(image), whole(image))


def test_io_error_on_a_checkpoint_is_not_treated_as_its_absence(monkeypatch):
    def raise_io_error(path, **options):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="Input/output"):
        patched.setattr(os, "stat", raise_io_error)
        jaxsure.Checkpoints("run").load({})
