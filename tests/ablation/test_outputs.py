import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from jaxsure.ablation.grid import Condition, Method
from jaxsure.ablation.outputs import list_output_names, write_outputs
from jaxsure.ablation.results import build_results, summarize_results
from jaxsure.ablation.tables import build_table

AWKWARD_NAME = r"my_nets:Résumé<b>&$\frac%#"
PSNRS = {"monte_carlo": [27.0, 28.0, 29.5], "hutchinson": [27.3, 28.2, 29.9]}


def make_record(estimator, seed, psnr, network="dncnn", failure=None):
    point = {"steps": 10, "seconds": 1.0 + seed, "psnr": psnr}
    return {
        "study": "training",
        **Condition(network, None, 25.0, None)._asdict(),
        **Method("sure", estimator=estimator)._asdict(),
        **point,
        "budget": "steps",
        "seed": seed,
        "failure": failure,
        "curve": [point | {"steps": 5, "seconds": 0.5, "psnr": 25.0}, point],
    }


def make_records(network="dncnn"):
    return [
        make_record(estimator, seed, psnr, network)
        for estimator, psnrs in PSNRS.items()
        for seed, psnr in enumerate(psnrs)
    ]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ablation")
    records = make_records(AWKWARD_NAME)
    records.append(make_record(AWKWARD_NAME, 0, 20.0, AWKWARD_NAME, failure="the loss became nan"))
    write_outputs(directory, records, {"network": [AWKWARD_NAME]})
    return directory


def test_interval_equals_paired_t_test_whatever_order_of_seeds():
    records = make_records()
    summary = summarize_results(build_results(records[:3] + records[:2:-1]))
    baseline, row = summary[summary.metric == "psnr"].itertuples()
    expected = scipy.stats.ttest_rel(PSNRS["hutchinson"], PSNRS["monte_carlo"])
    assert (row.ci_low, row.ci_high) == pytest.approx(expected.confidence_interval(0.95))
    assert row.sem == pytest.approx(scipy.stats.sem(PSNRS["hutchinson"]))
    assert row.baseline == "Monte Carlo"
    assert np.isnan(baseline.difference)


def test_table_holds_standard_errors_and_intervals():
    table = build_table(summarize_results(build_results(make_records())), "training")
    assert table.sections == {
        "DnCNN, σ = 25; equal steps": [
            ["Monte Carlo", "28.17 ± 0.73", "–", "10", "2.0"],
            ["Hutchinson", "28.47 ± 0.76", "+0.30 [+0.05, +0.55]", "10", "2.0"],
        ]
    }


def test_single_seed_has_no_interval():
    table = build_table(summarize_results(build_results(make_records()[::3])), "training")
    (rows,) = table.sections.values()
    assert rows[1][1:3] == ["27.30", "+0.30"]


def test_listed_files_are_written_and_figures_are_vector_graphics(output_directory):
    names = {path.name for path in output_directory.iterdir()}
    assert names == set(list_output_names(["training"]))
    assert len(pd.read_csv(output_directory / "curves.csv")) == 2 * 7
    for path in output_directory.glob("*.pdf"):
        assert not re.search(rb"/Subtype /(Image|Type3)", path.read_bytes())


def test_page_escapes_names_and_lists_failures(output_directory):
    page = (output_directory / "index.html").read_text(encoding="utf-8")
    assert "<b>" not in page
    assert "Résumé&lt;b&gt;" in page
    assert "the loss became nan" in page
    assert "(1 failed)" in page
    assert page.count("data:image/svg+xml") == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_tables_compile_in_latex(output_directory, tmp_path):
    shutil.copy(output_directory / "tables.tex", tmp_path)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "tables.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout
