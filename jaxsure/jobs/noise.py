"""The job that fits the noise in image files."""

from pathlib import Path

from jaxsure.api.denoising import fit_noise
from jaxsure.errors import JaxsureError
from jaxsure.jobs.context import JobContext, PathLike, describe_call
from jaxsure.jobs.inputs import ImageSource
from jaxsure.jobs.invocation import Invocation
from jaxsure.jobs.reports import NoiseReport


def fit_noise_in_files(
    source: PathLike,
    output: PathLike | None = None,
    *,
    noise: str | None = None,
    axes: str | None = None,
    dataset: str | None = None,
    channels: str = "auto",
    report: PathLike | None = None,
    overwrite: bool = False,
    invocation: Invocation | None = None,
) -> NoiseReport:
    """Fits one noise model to image files, as `jaxsure noise` does.

    Args:
      source: An image file, a directory or "tfds:NAME[:SPLIT]".
      output: A PNG file in which to plot the variance against brightness, and the autocorrelation.
      noise: The kind of model to fit; `kind` in `fit_noise`.
      axes, dataset, channels, report, overwrite, invocation: As for `denoise_files`.

    Returns:
      The RMS level and the fit.

    Example:
      >>> np.save("flat.npy", np.random.default_rng(0).normal(100, 10, (256, 256)))
      >>> round(jaxsure.fit_noise_in_files("flat.npy").sigma)
      10
    """
    invocation = invocation or describe_call("fit_noise_in_files", locals())
    context = JobContext.create(invocation, report, overwrite)
    images = ImageSource.from_path(source, axes, dataset)
    figure_path = Path(output) if output else None
    if figure_path and figure_path.suffix.lower() != ".png":
        raise JaxsureError(f"output={figure_path} must end in .png")
    context.check_output_paths([figure_path] if figure_path else [], images.paths)
    fit = fit_noise(images.iterate_stacks(), kind=noise, channels=channels)
    if figure_path:
        from jaxsure.report import plots  # Matplotlib takes half a second to import.

        plots.save_figure(plots.plot_noise_channels(fit), figure_path)
    result = NoiseReport(sigma=fit.sigma, noise=fit)
    context.write_report(result)
    return result
