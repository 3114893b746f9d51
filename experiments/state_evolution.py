"""python -m experiments.state_evolution [--model=MODEL] [--output=DIR]

On a sample photograph: state_evolution.png plots the predicted and the actual error, with QQ plots
of the noise in r for D-AMP and D-IT. calibration.md gives, for each operator under its default
solver, the ratio of σ̂² to the true variance of r − x over the iterations.
"""

from collections.abc import Iterator
from pathlib import Path

import einops
import jax
import numpy as np
import pandas as pd
import scipy.fft
import scipy.stats
from absl import flags
from matplotlib.figure import Figure

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment
from jaxsure.data.samples import load_photograph
from jaxsure.program import Report
from jaxsure.reconstruction.operators.designs import OPERATOR_BUILDERS
from jaxsure.reconstruction.solvers.amp import ScaledDenoiser
from jaxsure.report import plots

_RATE = 0.2
_SIGMA = 1.0


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "model", None, "The denoiser; wavelet thresholding if unset.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/state_evolution", "The output directory.", flag_values=flag_values
    )
    flags.DEFINE_integer(
        "side",
        128,
        "The image's side length: a power of two from 32 to 512.",
        flag_values=flag_values,
    )


def run(flag_values: flags.FlagValues) -> Report:
    side_length, directory = flag_values.side, Path(flag_values.output)
    clean = einops.reduce(
        load_photograph("camera"), "(h i) (w j) -> h w", "mean", h=side_length, w=side_length
    )
    denoiser = (
        jaxsure.load_model(flag_values.model) if flag_values.model else jaxsure.WaveletThreshold()
    )
    plots.save_figure(
        _draw_figure(clean, denoiser, flag_values.seed), directory / "state_evolution.png"
    )
    rows = []
    for name, measured in _generate_cases(clean, flag_values.seed):
        without_sigma = jaxsure.Measurements(measured.y, measured.source)
        result = jaxsure.reconstruct(without_sigma, denoiser, truth=clean, seed=flag_values.seed)
        ratio = np.square(result.info.sigma / np.asarray(result.info.true_sigma))
        score = protocol.score_psnr(result.images[0], clean)
        rows.append([name, result.solver, ratio.min(), ratio.max(), score])
    columns = ["Operator", "Solver", "Minimum σ̂²/true", "Maximum σ̂²/true", "PSNR, dB"]
    protocol.publish_table(pd.DataFrame(rows, columns=columns), directory / "calibration.md")
    return {"sigma": _SIGMA}


def _generate_cases(clean: np.ndarray, seed: int) -> Iterator[tuple[str, jaxsure.Measurements]]:
    for kind in OPERATOR_BUILDERS:
        yield kind, jaxsure.measure(clean, kind, rate=_RATE, sigma=_SIGMA, seed=seed)
    rng = np.random.default_rng(seed)
    rows = round(_RATE * clean.size)
    gaussian = rng.standard_normal((rows, clean.size), np.float32) / np.float32(rows**0.5)
    spectrum = np.geomspace(1, 1e-3, rows, dtype=np.float32)[:, None]
    matrices = {
        "0/1 masks": lambda: (gaussian > 0).astype(np.float32),
        "gain of 1000": lambda: 1000 * gaussian,
        "condition number 1000": lambda: scipy.fft.dct(spectrum * gaussian, axis=0, norm="ortho"),
    }
    for name, make in matrices.items():
        operator = jaxsure.Dense(clean.shape, jax.numpy.asarray(make()))  # type: ignore[arg-type]
        yield name, jaxsure.measure(clean, operator, sigma=_SIGMA, seed=seed)


def _draw_figure(clean: np.ndarray, denoiser: ScaledDenoiser, seed: int) -> Figure:
    key, noise = jax.random.key(seed), jaxsure.Gaussian(_SIGMA)
    figure = Figure((13, 4), layout="constrained")
    curves, *quantiles = figure.subplots(1, 3)
    cases = {"D-AMP": "gaussian", "D-IT": "gaussian", "D-VAMP": "fast_jl"}
    for index, (name, kind) in enumerate(cases.items()):
        measured = jaxsure.measure(clean, kind, rate=_RATE, sigma=_SIGMA, seed=seed)
        solver = jaxsure.make_solver(measured.operator(), name.replace("-", "").lower())
        solution = jax.jit(jaxsure.solve)(key, solver, measured.y[0], denoiser, truth=clean)
        steps = np.arange(1, len(solution.info.sigma) + 1)
        curves.plot(steps, solution.info.true_mse, f"C{index}o", label=f"{name}, {kind}")
        if name != "D-IT":
            theory = jax.jit(jaxsure.state_evolution)(key, solver, clean, denoiser, noise)
            curves.plot(steps, theory.mse, f"C{index}-", label=f"{name}, state evolution")
        if index < len(quantiles):
            error = np.ravel(solution.state.r - clean)
            normal, observed = scipy.stats.probplot(error / error.std(), fit=False)
            quantiles[index].plot(normal, observed, f"C{index}.", normal, normal, "k-", ms=3, lw=1)
            quantiles[index].set(
                title=f"{name}: r − x", xlabel="Normal quantile", ylabel="Observed"
            )
    curves.set(xlabel="Iteration", ylabel="MSE", yscale="log")
    curves.legend()
    return figure


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
