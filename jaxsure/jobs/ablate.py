"""The job that runs an ablation and writes its tables and figures."""

import dataclasses
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsure.ablation.config import AblationConfig
from jaxsure.ablation.data import AblationData, Image
from jaxsure.ablation.grid import build_grid, describe_plugin
from jaxsure.ablation.ldamp_study import check_ldamp_inputs
from jaxsure.ablation.outputs import PAGE_NAME, list_output_names, write_outputs
from jaxsure.ablation.results import build_results, summarize_results
from jaxsure.ablation.sweep import Record, Sweep
from jaxsure.ablation.tasks import TaskFactory
from jaxsure.data.samples import load_photograph
from jaxsure.data.stacks import Images, iterate_stacks
from jaxsure.errors import JaxsureError
from jaxsure.io.files import check_outputs, write_atomically
from jaxsure.jobs.context import PathLike
from jaxsure.jobs.inputs import ImageSource
from jaxsure.jobs.report_files import is_html_path, write_report

_SAMPLE_TRAINING_NAMES = ("astronaut", "brick", "coffee", "coins", "grass", "rocket")
_SAMPLE_TEST_NAMES = ("camera", "chelsea", "moon")
_logger = logging.getLogger(__name__)


def ablate(
    train: PathLike | Images | None = None,
    test: PathLike | Images | None = None,
    output: PathLike | None = None,
    *,
    shard: str = "0/1",
    report: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Compares estimators, losses and networks over seeds, as `jaxsure ablate` does.

    Args:
      train, test: Clean images from 0 to 255: arrays, a file, a directory or "tfds:NAME[:SPLIT]".
        Noise is added to each once. Without either, scikit-image's photographs are used.
      output: The directory for the tables, the figures and the record of each run. Runs that are
        recorded there are not repeated. With None, nothing is kept.
      shard: "I/N" runs part I of N. The last shard to finish writes the tables.
      report: Also write the summary to this .json file, or the page to this .html file.
      overwrite: Replace `report`, and files in an `output` that holds no earlier sweep.
      **options: The other flags of the command, such as `estimators`, `probes`, `epsilons`,
        `losses`, `network`, `sigma`, `seeds`, `studies` and `steps`. A list flag takes a sequence
        or one value. A network, a loss or an estimator may be an object instead of a name.

    Returns:
      One row for each finished run, with its settings, its seed and its metrics.

    Example:
      >>> results = jaxsure.ablate(
      ...     studies="value", estimators="exact", depth=2, width=2, steps=2, crop=16, seeds=0
      ... )
      >>> results[["estimator", "squared_error"]].values.tolist()
      [['exact', 0.0]]
    """
    option_names = {field.name for field in dataclasses.fields(AblationConfig)}
    if unknown_names := options.keys() - option_names:
        raise JaxsureError(f"{min(unknown_names)} is not an option of ablate")
    config = AblationConfig(**options)
    if (train is None) != (test is None):
        raise JaxsureError("give both train and test, or neither to use the sample photographs")
    if output is None and (shard != "0/1" or report is not None):
        raise JaxsureError("shard and report need an output directory")
    report_path = None if report is None else Path(report)
    with tempfile.TemporaryDirectory() as temporary_directory:
        sweep = Sweep.create(Path(temporary_directory if output is None else output), shard)
        _check_output_paths(sweep.directory, config, report_path, (train, test), overwrite)
        data = AblationData(
            _load_images(train, _SAMPLE_TRAINING_NAMES), _load_images(test, _SAMPLE_TEST_NAMES)
        )
        if "ldamp" in config.studies:
            check_ldamp_inputs(config, data)
        tasks = TaskFactory(config, data, sweep).create_tasks(
            build_grid(config, data.channel_count)
        )
        description = _describe_options(config, train, test)
        sweep.record_launch(description | {"shard": shard})
        records = sweep.run_tasks(tasks)
    results = build_results(records)
    if output is not None and len(records) == len(tasks):
        write_outputs(sweep.directory, records, description)
        _logger.info("Wrote the tables, the figures and %s to %s", PAGE_NAME, output)
        if report_path is not None:
            _write_report(report_path, sweep.directory, results)
    return results


def _check_output_paths(
    directory: Path,
    config: AblationConfig,
    report_path: Path | None,
    sources: Sequence[object],
    overwrite: bool,
) -> None:
    """The tables in the directory of an earlier sweep derive from its records, and are replaced."""
    inputs = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    outputs = [directory / name for name in list_output_names(config.studies)]
    check_outputs(outputs, inputs, overwrite or (directory / "launches").is_dir())
    if report_path is not None:
        check_outputs([report_path], [*inputs, *outputs], overwrite)


def _load_images(source: PathLike | Images | None, sample_names: Sequence[str]) -> list[Image]:
    if source is None:
        stacks = iterate_stacks(map(load_photograph, sample_names))
    elif isinstance(source, str | os.PathLike):
        stacks = ImageSource.from_path(source).iterate_stacks()
    else:
        stacks = iterate_stacks(source)
    return [frame.astype(np.float32) for stack in stacks for frame in stack]


def _describe_options(config: AblationConfig, train: object, test: object) -> Record:
    """Returns the options as JSON, with a name for each object."""

    def describe_value(value: object) -> object:
        if isinstance(value, tuple):
            return list(map(describe_value, value))
        if isinstance(value, np.generic):
            return value.item()
        return value if isinstance(value, int | float | str | None) else describe_plugin(value)

    def describe_source(source: object) -> str:
        if isinstance(source, str | os.PathLike):
            return str(source)
        return "sample photographs" if source is None else "arrays"

    options = {name: describe_value(value) for name, value in vars(config).items()}
    return {"train": describe_source(train), "test": describe_source(test), **options}


def _write_report(path: Path, directory: Path, results: pd.DataFrame) -> None:
    if is_html_path(path):
        with write_atomically(path) as scratch_path:
            shutil.copyfile(directory / PAGE_NAME, scratch_path)
    else:
        summary = summarize_results(results).astype(object)
        write_report(path, {"summary": summary.where(summary.notna(), None).to_dict("records")}, "")
