"""python -m experiments.race --flagfile=F [--train=DIR --test=DIR] [--fmd=DIR] --peer_python=PYTHON

Compares jaxsure with its peers on the same data in one run. The benchmarks are Gaussian noise added
to directories of clean images, compressive measurements of those images, and the real frames of
FMD, whose directory holds noisy/SAMPLE_N.png and reference/SAMPLE_N.png. Writes race.md, race.png
(PSNR against seconds) and pictures.png.
"""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import flags
from matplotlib.figure import Figure

from experiments import protocol
from experiments.contenders import METHOD_LABELS, DenoisingDataset, Method, SensingDataset
from experiments.runs import get_run_path, launch_experiment, run_sweep
from jaxsure.errors import JaxsureError, require_choice
from jaxsure.io.images import read_images
from jaxsure.program import Report, get_required_path
from jaxsure.report import plots

_PREVIEW_REGION = np.s_[160:352, 160:352]
_SENSOR, _MEASURED_IMAGE_COUNT = ("fast_jl", 0.2, 1.0), 7


class _Benchmark(NamedTuple):
    """A data set, its clean images, and the METHOD:SECONDS entries to run on it."""

    name: str
    dataset: DenoisingDataset | SensingDataset
    clean: list[np.ndarray]
    methods: list[str]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "train",
        None,
        "A directory of clean grey training images, all of one size.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "test", None, "A directory of clean grey test images.", flag_values=flag_values
    )
    flags.DEFINE_float(
        "sigma", 25.0, "The noise level to add to the clean images.", flag_values=flag_values
    )
    flags.DEFINE_string("fmd", None, "The FMD directory.", flag_values=flag_values)
    flags.DEFINE_list("samples", None, "Only these samples of FMD.", flag_values=flag_values)
    flags.DEFINE_list(
        "methods",
        ["jaxsure:30", "bm3d"],
        f"METHOD:SECONDS, of {', '.join(METHOD_LABELS)}.",
        flag_values=flag_values,
    )
    flags.DEFINE_list(
        "fmd_methods", None, "The methods for FMD; by default --methods.", flag_values=flag_values
    )
    flags.DEFINE_list(
        "sensing_methods",
        [],
        "The methods for 20% measurements of the first 7 test images.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "peer_python",
        None,
        "An interpreter with experiments/peers/requirements.txt.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "output", "runs/race", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    benchmarks, output_directory = (
        list(_load_fmd_benchmarks(flag_values)) if flag_values.fmd else [],
        Path(flag_values.output),
    )
    if flag_values.test or not benchmarks:
        benchmarks = [*_load_synthetic_benchmarks(flag_values), *benchmarks]
    common_parameters = {
        name: flag_values[name].value for name in ("train", "test", "sigma", "fmd", "seed")
    }
    tasks = []
    for benchmark in benchmarks:
        for method in map(functools.partial(_parse_method, flag_values), benchmark.methods):
            parameters = {"data": benchmark.name, "method": method.name, "budget": method.seconds}
            example_path = get_run_path(flag_values, common_parameters | parameters, ".npy")
            tasks.append(
                (
                    common_parameters | parameters,
                    functools.partial(_score_method, method, benchmark, example_path),
                )
            )
    rows = run_sweep(flag_values, tasks)

    table = pd.DataFrame(rows).assign(method=lambda table: table.method.map(METHOD_LABELS))
    protocol.publish_table(
        table[["data", "method", "budget", "seconds", "psnr"]], output_directory / "race.md"
    )
    plots.save_figure(_plot_psnr_against_time(table), output_directory / "race.png")
    parameter_sets = [parameters for parameters, _ in tasks]
    protocol.save_image_grid(
        [_build_preview_row(flag_values, benchmark, parameter_sets) for benchmark in benchmarks],
        output_directory / "pictures.png",
    )
    return {"runs": rows}


def _build_preview_row(
    flag_values: flags.FlagValues, benchmark: _Benchmark, parameter_sets: list[Report]
) -> dict[str, np.ndarray]:
    """Returns the input, each method's output and the reference for the last image."""
    clean = benchmark.clean[-1]
    panels = (
        {benchmark.name: benchmark.dataset.test[-1]}
        if isinstance(benchmark.dataset, DenoisingDataset)
        else {}
    )
    for parameters in parameter_sets:
        if parameters["data"] == benchmark.name:
            panels[METHOD_LABELS[parameters["method"]]] = np.load(
                get_run_path(flag_values, parameters, ".npy")
            )
    labelled_panels = protocol.label_with_psnr(panels, clean) | {"Reference": clean}
    is_large, gain = min(clean.shape[:2]) >= 512, 255 / np.quantile(clean, 0.999)
    return {
        title: gain * (x[_PREVIEW_REGION] if is_large else x)
        for title, x in labelled_panels.items()
    }


def _parse_method(flag_values: flags.FlagValues, text: str) -> Method:
    method, _, seconds = text.partition(":")
    require_choice("method", method, METHOD_LABELS)
    if seconds and not seconds.isdecimal():
        raise JaxsureError(f"write METHOD:SECONDS with whole seconds, not {text}")
    return Method(
        method, int(seconds) if seconds else None, flag_values.seed, flag_values.peer_python
    )


def _load_synthetic_benchmarks(flag_values: flags.FlagValues) -> Iterator[_Benchmark]:
    train, test = (
        protocol.load_noisy_pairs(
            get_required_path(flag_values, name), flag_values.sigma, flag_values.seed
        )
        for name in ("train", "test")
    )
    name = Path(flag_values.test).name
    if flag_values.methods:
        yield _Benchmark(
            name,
            DenoisingDataset(train.noisy, test.noisy, flag_values.sigma),
            test.clean,
            flag_values.methods,
        )
    if flag_values.sensing_methods:
        clean = test.clean[:_MEASURED_IMAGE_COUNT]
        training_measurements = protocol.measure_without_sigma(
            train.clean, *_SENSOR, flag_values.seed
        )
        dataset = SensingDataset(
            training_measurements,
            protocol.measure_without_sigma(clean, *_SENSOR, flag_values.seed + 1),
        )
        yield _Benchmark(f"{name}, 20% measurements", dataset, clean, flag_values.sensing_methods)


def _load_fmd_benchmarks(flag_values: flags.FlagValues) -> Iterator[_Benchmark]:
    def load_frames(kind: str, sample: str) -> list[np.ndarray]:
        paths = sorted(Path(flag_values.fmd, kind).glob(f"{sample}_*.png"))
        if not paths:
            raise JaxsureError(f"{flag_values.fmd} holds no {kind}/{sample}_*.png")
        return [read_images(path)[0].get_frames()[0] for path in paths]

    available_samples = {
        path.stem.rpartition("_")[0] for path in Path(flag_values.fmd).glob("noisy/*.png")
    }
    for sample in flag_values.samples or sorted(available_samples) or ["SAMPLE"]:
        dataset, methods = (
            DenoisingDataset(None, load_frames("noisy", sample), None),
            flag_values.fmd_methods,
        )
        yield _Benchmark(
            sample, dataset, load_frames("reference", sample), methods or flag_values.methods
        )


def _score_method(method: Method, benchmark: _Benchmark, example_path: Path) -> Report:
    start = time.monotonic()
    outputs = method(benchmark.dataset)
    seconds = time.monotonic() - start
    np.save(example_path, outputs[-1])
    return {
        "seconds": seconds,
        "psnr": np.mean(list(map(protocol.score_psnr, outputs, benchmark.clean, strict=True))),
    }


def _plot_psnr_against_time(table: pd.DataFrame) -> Figure:
    groups, lines = table.groupby("data", sort=False), {}
    columns = min(len(groups), 4)
    rows = -(-len(groups) // columns)
    figure = Figure((3.4 * columns, 3.2 * rows + 0.8), layout="constrained")
    for position, (name, group) in enumerate(groups, 1):
        axes = figure.add_subplot(rows, columns, position)
        for method, runs in group.sort_values("seconds").groupby("method"):
            index = list(METHOD_LABELS.values()).index(method)
            style = f"C{index}" + ("o-" if method.startswith("jaxsure") else "s--")
            (lines[method],) = axes.semilogx(runs.seconds, runs.psnr, style)
        axes.set(title=name, xlim=(5, 1000), xlabel="Seconds, start to end", ylabel="PSNR, dB")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=columns + 1)
    return figure


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run, cpu_only=True)
