"""Jobs on several devices and hosts, each in a subprocess."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxsure
from jaxsure.io import tensors
from jaxsure.jobs import hosts
from tests.helpers import (
    add_white_noise,
    make_scene,
)

TINY = ("--network=dncnn", "--depth=2", "--width=4", "--activation=silu", "--optimizer=adam")
TRAIN = ("train", "a.npy", "--steps=100", "--patch_size=16", "--checkpoint_seconds=0", *TINY)


@pytest.fixture(autouse=True)
def _create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.stack([add_white_noise(make_scene(seed), seed) for seed in range(5)]))


def start_command(*arguments, devices=1):
    """The command in a process of its variables, on so many CPU devices."""
    environment = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    environment |= {
        "JAX_COMPILATION_CACHE_DIR": jax.config.values["jax_compilation_cache_dir"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", "jaxsure", *arguments]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def wait_for_exit(process):
    errors = process.communicate(timeout=300)[1]
    return process.returncode, errors


def make_host_flags(count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"--coordinator=127.0.0.1:{server.getsockname()[1]}"
    return [(address, f"--processes={count}", f"--process_id={index}") for index in range(count)]


def assert_same_weights(*paths):
    first, *others = (ravel_pytree(jaxsure.load_model(path).variables)[0] for path in paths)
    for other in others:
        np.testing.assert_allclose(other, first, atol=2e-4)


def read_saved_step(directory):
    path = Path(directory, "round-0.safetensors")
    if not path.exists():
        return 0
    with tensors.open_tensor_file(path, "checkpoint", 2) as (header, _):
        return header["position"]["now"]["step"]


def test_devices_and_hosts_agree_and_a_killed_job_resumes_on_other_devices(cli):
    assert cli(*TRAIN, "--output=one")[0] == 0
    job = [start_command(*TRAIN, "--output=hosts", *host) for host in make_host_flags(2)]
    assert [wait_for_exit(process)[0] for process in job] == [0, 0]

    job = [start_command(*TRAIN, "--output=four", *host) for host in make_host_flags(2)]
    while read_saved_step(".four.jaxsure") < 10:
        assert job[0].poll() is None
        time.sleep(0.005)
    for process in reversed(job):
        process.kill()
        wait_for_exit(process)
    reached = read_saved_step(".four.jaxsure")
    assert (
        wait_for_exit(start_command(*TRAIN, "--output=four", "--report=r.json", devices=4))[0] == 0
    )
    assert reached < int(re.search(r'"step": (\d+)', Path("r.json").read_text())[1])
    assert_same_weights("one", "hosts", "four")

    apply = ("denoise", "a.npy", "--model=one")
    assert (
        cli(*apply, "--output=1.npy")[0]
        == wait_for_exit(start_command(*apply, "--output=4.npy", devices=4))[0]
    )
    np.testing.assert_allclose(np.load("4.npy"), np.load("1.npy"), atol=1e-3)


@pytest.mark.parametrize("plan", [(), ("--end_to_end", "--images_per_step=2")], ids=repr)
@pytest.mark.slow
def test_ldamp_weights_do_not_depend_on_the_device_count(cli, plan):
    assert cli("measure", "a.npy", "--output=y.npz", "--shape=16,16", "--rate=0.4")[0] == 0
    command = ("train", "y.npz", "--steps=20", "--layers=2", "--solver=damp", *TINY, *plan)
    other = start_command(*command, "--output=two", devices=2)
    assert cli(*command, "--output=one")[0] == wait_for_exit(other)[0] == 0
    assert_same_weights("one", "two")


def test_indivisible_batch_and_absent_coordinator_are_reported():
    uneven = start_command(*TRAIN, "--output=m", "--batch_size=3", devices=2)
    alone = start_command(*TRAIN, "--output=m", "--join_seconds=1", *make_host_flags(2)[1])
    for process, message in (
        (uneven, "2 devices do not divide"),
        (alone, "not all processes connected"),
    ):
        status, errors = wait_for_exit(process)
        assert status == 1
        assert message in errors.splitlines()[-1]


def test_failing_host_ends_the_job_and_reports_its_error():
    first, second = make_host_flags(2)
    waiting = start_command(*TRAIN, "--output=m", *first)
    status, errors = wait_for_exit(start_command("train", "absent.npy", "--output=m", *second))
    # SIGTERM must end the other, which would otherwise wait out the heartbeat.
    waiting.terminate()
    assert (status, wait_for_exit(waiting)[0] != 0) == (1, True)
    assert "absent.npy: no such file" in errors


@pytest.mark.parametrize(
    ("tasks", "variables", "expected"),
    [
        ("2", {}, [0, 1, 2, 3]),
        ("4", {"SLURM_LOCALID": "1"}, [2, 3]),
        ("4", {"SLURM_GPUS_PER_TASK": "4"}, [0, 1, 2, 3]),
    ],
)
def test_slurm_task_gets_its_share_of_the_visible_gpus(tasks, variables, expected):
    job = {"SLURM_NTASKS": tasks, "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
    assert (
        hosts.get_slurm_device_ids(job | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"} | variables)
        == expected
    )
    assert hosts.get_slurm_device_ids(job) is None


@pytest.mark.parametrize("alone", [True, False])
def test_compilation_cache_is_enabled_only_for_a_single_process(cli, monkeypatch, alone):
    changed = {}
    monkeypatch.setattr(hosts, "join_hosts", lambda config: None)
    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    with monkeypatch.context() as patched:
        patched.setattr(jax.config, "update", changed.__setitem__)
        status = cli(
            "train", "absent.npy", "--output=m", *([] if alone else make_host_flags(2)[0])
        )[0]
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    assert (status, "jax_compilation_cache_dir" in changed) == (1, alone)
