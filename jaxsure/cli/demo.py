"""jaxsure demo [--output=DIR]

Adds noise once to scikit-image's sample photographs, trains on the noisy copies, denoises a
photograph outside the training set, and plots the result. With --sensing, it trains on compressive
measurements of the photographs instead, and reconstructs the test photograph.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import einops
import numpy as np
from absl import flags
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from jaxsure.api.denoising import assess, denoise
from jaxsure.api.ldamp_training import train_ldamp
from jaxsure.api.measurement import measure
from jaxsure.api.progress import compute_psnr
from jaxsure.api.reconstruction import reconstruct
from jaxsure.api.training import Snapshot, train
from jaxsure.data.samples import load_photograph
from jaxsure.io.files import check_outputs
from jaxsure.program import Report, check_output_paths, log_message
from jaxsure.report import plots
from jaxsure.training.budget import SecondsFromFirstStep

_TRAINING_NAMES = ("astronaut", "brick", "chelsea", "coffee", "coins", "gravel", "page", "rocket")
_TEST_NAME = "camera"
_PEAK = 255
_IMAGE_SIGMA = 25.0
_MEASUREMENT_SIGMA = 1.0
_DEFAULT_SECONDS = SecondsFromFirstStep(30)

type _Picture = Float[np.ndarray, "height width"]


class _DemoResult(NamedTuple):
    figure: Figure
    sigma: float
    true_mse: float
    predicted_mse: float


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "output",
        "jaxsure-demo",
        "The directory in which to write jaxsure-demo.png.",
        flag_values=flag_values,
    )
    flags.DEFINE_boolean(
        "sensing",
        False,
        "Show compressive sensing, in jaxsure-sensing.png.",
        flag_values=flag_values,
    )
    flags.DEFINE_float(
        "seconds",
        None,
        f"Training time, including compilation; by default {_DEFAULT_SECONDS:g} excluding it.",
        flag_values=flag_values,
    )
    flags.DEFINE_integer(
        "steps", None, "Train for this many steps instead.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    name = "jaxsure-sensing.png" if flag_values.sensing else "jaxsure-demo.png"
    path = Path(flag_values.output, name)
    check_outputs([path], [], overwrite=True)
    check_output_paths(flag_values, [])
    seconds, steps = flag_values.seconds, flag_values.steps
    if seconds is None and steps is None:
        seconds = _DEFAULT_SECONDS
    run_demo = _run_sensing_demo if flag_values.sensing else _run_denoising_demo
    result = run_demo(seconds, steps, flag_values.seed)
    plots.save_figure(result.figure, path)
    psnr = compute_psnr(result.true_mse, _PEAK)
    predicted_psnr = compute_psnr(result.predicted_mse, _PEAK)
    log_message(
        f"The test photograph scores {psnr:.2f} dB, and SURE predicted {predicted_psnr:.2f} dB"
    )
    log_message(f"Wrote {path}")
    return {
        "sigma": result.sigma,
        "predicted_mse": result.predicted_mse,
        "true_mse": result.true_mse,
        "psnr": psnr,
    }


def _run_denoising_demo(seconds: float | None, steps: int | None, seed: int) -> _DemoResult:
    rng = np.random.default_rng(seed)
    clean = load_photograph(_TEST_NAME)
    noisy, *training_images = (
        image + _IMAGE_SIGMA * rng.standard_normal(image.shape, np.float32)
        for image in (clean, *map(load_photograph, _TRAINING_NAMES))
    )
    log_message(
        f"Training on {len(training_images)} noisy photographs (sigma {_IMAGE_SIGMA:g}), "
        "and no clean one"
    )
    snapshots: list[Snapshot] = []
    final_model = train(
        training_images,
        _IMAGE_SIGMA,
        seconds=seconds,
        steps=steps,
        seed=seed,
        callback=snapshots.append,
    )

    snapshots = snapshots[:2] + snapshots[2::2]
    models = [snapshot.model for snapshot in snapshots] + [final_model]
    outputs = [denoise(noisy, model) for model in models]
    *true_curve, true_mse = (_compute_mse(output, clean) for output in outputs)
    *predicted_curve, predicted_mse = (assess(noisy, model, _IMAGE_SIGMA).mse for model in models)
    figure, axes = _create_figure({"Noisy": noisy, "Denoised": outputs[-1]}, clean)
    snapshot_steps = [snapshot.step for snapshot in snapshots]
    _plot_error_curves(axes, "Training step", snapshot_steps, true_curve, predicted_curve)
    return _DemoResult(figure, _IMAGE_SIGMA, true_mse, predicted_mse)


def _run_sensing_demo(seconds: float | None, steps: int | None, seed: int) -> _DemoResult:
    clean = einops.reduce(load_photograph(_TEST_NAME), "(h 2) (w 2) -> h w", "mean")
    size = len(clean)
    crops = [
        image[row : row + size, column : column + size]
        for image in map(load_photograph, _TRAINING_NAMES)
        for row in range(0, image.shape[0] - size + 1, size)
        for column in range(0, image.shape[1] - size + 1, size)
    ]
    log_message(f"Training on 20% measurements of {len(crops)} images, and on no image itself")
    training_set = measure(crops, sigma=_MEASUREMENT_SIGMA, seed=seed)
    model = train_ldamp(training_set, seconds=seconds, steps=steps, seed=seed)
    test_set = measure(clean, sigma=_MEASUREMENT_SIGMA, seed=seed + 1)
    result = reconstruct(test_set, model, truth=clean, seed=seed)
    assert result.info is not None and result.info.true_mse is not None

    # The operator's rows are orthogonal, so its pseudo-inverse is a multiple of its adjoint.
    adjoint = np.asarray(test_set.operator().adjoint(test_set.y[0]))
    panels = {
        "Pseudo-inverse": adjoint * test_set.y.size / clean.size,
        "Reconstructed": result.images[0],
    }
    figure, axes = _create_figure(panels, clean)
    true_curve, predicted_curve = result.info.true_mse[0], result.info.predicted_mse[0]
    _plot_error_curves(
        axes, "Iteration", range(1, len(true_curve) + 1), true_curve, predicted_curve
    )
    true_mse = _compute_mse(result.images[0], clean)
    return _DemoResult(figure, _MEASUREMENT_SIGMA, true_mse, float(result.predicted_mse[0]))


def _compute_mse(image: _Picture, clean: _Picture) -> float:
    return float(np.mean((image - clean) ** 2))


def _create_figure(panels: dict[str, _Picture], clean: _Picture) -> tuple[Figure, Axes]:
    """Returns a figure with the panels and `clean` in its top row, and empty axes below them."""
    figure = Figure((12, 7.2), layout="constrained")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=(1.6, 1))[:, 0]
    titled_panels = {
        f"{name}, {compute_psnr(_compute_mse(image, clean), _PEAK):.2f} dB": image
        for name, image in panels.items()
    }
    plots.draw_image_row(top, titled_panels | {"Clean": clean})
    return figure, bottom.subplots()


def _plot_error_curves(
    axes: Axes, x_label: str, x: Sequence[int], true_mse: ArrayLike, predicted_mse: ArrayLike
) -> None:
    axes.plot(x, true_mse, "-", label="True MSE, from the clean image")
    axes.plot(x, predicted_mse, "o", label="SURE, from the noisy data alone")
    axes.set(xlabel=x_label, ylabel="MSE on the test image", yscale="log")
    axes.legend()
