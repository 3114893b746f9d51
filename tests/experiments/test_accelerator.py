"""The accelerator qualification command, on the CPU backend."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments import runs
from experiments.accelerator import __main__ as accelerator
from experiments.accelerator.checks import compare_rows

CPU_FLAGFILE = Path(__file__).parents[2] / "experiments/flags/accelerator_cpu.flags"


def run_qualification(output_directory, *arguments):
    """Returns the exit status and the report."""
    report_path, status = output_directory / "report.json", 0
    common = [
        f"--flagfile={CPU_FLAGFILE}",
        f"--output={output_directory}",
        f"--report={report_path}",
    ]
    try:
        runs.launch_experiment(
            accelerator.__doc__, accelerator.define_flags, accelerator.run, [*common, *arguments]
        )
    except SystemExit as error:
        status = error.code
    return status, json.loads(report_path.read_text()) if report_path.exists() else None


@pytest.mark.parametrize(
    ("value", "cpu_value", "passed"),
    [
        ([3.0, 4.04], [3.0, 4.0], True),
        ([3.0, 4.06], [3.0, 4.0], False),
        ([3.0, np.nan], [3.0, 4.0], False),
        ([0.0, 0.0], [0.0, 0.0], False),
    ],
)
def test_check_passes_only_within_its_relative_tolerance(value, cpu_value, passed):
    row = {"quantity": "x", "value": value, "tolerance": 0.01}
    (result,) = compare_rows([row], [row | {"value": cpu_value}])
    assert result["Passed"] is passed


def test_oracle_takes_precedence_over_the_cpu_result():
    row = {"quantity": "x", "value": [1.0], "oracle": [2.0], "tolerance": 0.01}
    (result,) = compare_rows([row], [row])
    assert (result["Reference"], result["Difference, %"], result["Passed"]) == ("oracle", 50, False)


def test_peer_part_requires_an_interpreter(tmp_path, capsys):
    assert run_qualification(tmp_path, "--parts=torch_eager") == (1, None)
    assert "requires --peer_python" in capsys.readouterr().err


def test_part_that_times_out_is_reported_as_failed(tmp_path, capsys):
    status, report = run_qualification(tmp_path, "--parts=movie", "--timeout=0.05")
    assert (status, report["failed"]) == (1, ["devices", "movie"])
    assert "movie exceeded timeout=0.05 seconds" in capsys.readouterr().out


@pytest.mark.slow
def test_failed_part_does_not_stop_later_parts(tmp_path):
    status, report = run_qualification(
        tmp_path,
        "--parts=torch_eager,photograph",
        f"--peer_python={sys.executable}.missing",
        "--photograph_side=64",
    )
    assert (status, report["failed"]) == (1, ["torch_eager"])
    assert report["tables"]["photograph"][0]["Value"] > 0
    assert "64x64 RGB" in (tmp_path / "photograph.md").read_text()
