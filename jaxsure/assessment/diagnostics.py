"""The measurements that take further passes of the denoiser, and are made only on request."""

from collections.abc import Callable

from jaxsure.assessment.comparison import measure_gain
from jaxsure.assessment.holdout_correction import is_in_sample
from jaxsure.assessment.result import Assessment
from jaxsure.assessment.retention import measure_retention
from jaxsure.inference.denoiser import Denoiser
from jaxsure.inference.model import Model


def add_diagnostics(
    assessment: Assessment,
    denoiser: Denoiser,
    load_bundled_model: Callable[[], Model],
    seed: int = 0,
) -> Assessment:
    """Returns `assessment` with its `retention` and `gain_over_bundled`, at a bounded cost.

    Args:
      assessment: That of a pass of `denoiser`.
      denoiser: The one that produced the output, after any fallback.
      load_bundled_model: Called only if the denoiser's model was trained on its stack.
      seed: Seeds the samples, the injected spots and the probes.
    """
    gain = measure_gain(denoiser, load_bundled_model(), seed) if is_in_sample(denoiser) else None
    return assessment._replace(retention=measure_retention(denoiser, seed), gain_over_bundled=gain)
