"""The result of assessing a denoised stack."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxsure.assessment.comparison import ModelGain
from jaxsure.assessment.retention import RetentionCurve
from jaxsure.assessment.verification import Verification
from jaxsure.data.layout import Stack
from jaxsure.noise.models.description import ChannelFit
from jaxsure.noise.preprocessing.outliers import OutlierCounts


class ChannelAssessment(NamedTuple):
    """The noise and the error in one channel. The other fields are as in `Assessment`.

    Attributes:
      noise: The description of the channel's noise over the whole stack.
    """

    noise: ChannelFit
    removed_rms: float
    mse: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    reason: str = ""

    def to_json(self) -> dict[str, object]:
        return {
            "noise": self.noise.describe(),
            "sigma": self.noise.sigma,
            "removed_rms": self.removed_rms,
            **_encode_prediction(self.mse, self.interval, self.reason),
        }


class Assessment(NamedTuple):
    """The effect of denoising an image, and its error as estimated by SURE.

    Attributes:
      mse: The mean squared error, in the data's units squared; NaN where SURE does not hold.
      map: Each value's term of SURE, shaped like the input. It is very noisy, so average it over a
        region. It is NaN where clipping has removed the noise, and `mse` excludes those values.
      in_sample: Whether the model was trained on this image. `map` is then biased low, and `mse`
        is corrected with the pixels that were held out from training.
      interval: A 95% confidence interval for the true error. It includes sampling error, the
        uncertainty of an estimated noise level, and the error in clipped pixels.
      reason: Why `mse` and `interval` are missing, if they are.
      output: The denoised image.
      removed_rms: The RMS difference between the input and `output`.
      outliers: The numbers of `impulses` and `spikes` detected, and of those `removed`.
      sigmas: The RMS noise level of each frame.
      with_neighbours: The fraction of a stack for which neighbouring frames were used.
      ripple_rms: The RMS amplitude of any ripple that was removed from a stack.
      lost_detail: The fraction of the image from which more was removed than its noise explains.
      noisy: The input as a sequence of frames, for display in a notebook.
      level_note: The message for a given noise level that is below the estimate; otherwise empty.
      verification: The outcome of testing the residual, without the estimate of the noise.
      channels: The noise and the error of each channel. One may have a prediction although the
        image has none.
      retention: With `diagnostics`, the fraction of a faint spot's flux that the output retains.
      gain_over_bundled: With `diagnostics`, the gain of a model that was trained on this image.
    """

    mse: float = math.nan
    map: Any = None
    in_sample: bool = False
    interval: tuple[float, float] = (math.nan, math.nan)
    reason: str = ""
    output: Any = None  # An array, or an `io.Image` in a job.
    removed_rms: float = 0.0
    outliers: OutlierCounts = OutlierCounts()
    sigmas: tuple[float, ...] = ()
    with_neighbours: float = 0.0
    ripple_rms: float = 0.0
    lost_detail: float = 0.0
    noisy: Stack | None = None
    level_note: str = ""
    verification: Verification = Verification()
    channels: tuple[ChannelAssessment, ...] = ()
    retention: tuple[RetentionCurve, ...] = ()
    gain_over_bundled: ModelGain | None = None

    def to_json(self) -> dict[str, Any]:
        """Returns the fields of a report."""
        fields = {
            "sigma": math.sqrt(np.mean(np.square(self.sigmas))),
            "removed_rms": self.removed_rms,
            "lost_detail": self.lost_detail,
            "outliers": self.outliers._asdict(),
            "ripple_rms": self.ripple_rms,
            "level_note": self.level_note or None,
            "verification": self.verification.to_json(),
            "channels": [channel.to_json() for channel in self.channels],
            "retention": [curve.to_json() for curve in self.retention],
            "gain_over_bundled": self.gain_over_bundled and self.gain_over_bundled.to_json(),
            **_encode_prediction(self.mse, self.interval, self.reason),
        }
        if fields["predicted_mse_interval"]:
            fields["predicted_from"] = "held-out pixels" if self.in_sample else "this image"
        return fields

    def _repr_html_(self) -> str | None:
        from jaxsure.report.card import render_denoising_card

        if self.noisy is None:
            return None
        middle = len(self.noisy) // 2
        denoised_frame = Stack(self.output, self.noisy.layout)[middle]
        return render_denoising_card(self.to_json(), self.noisy[middle], denoised_frame)


def _encode_prediction(mse: float, interval: tuple[float, float], reason: str) -> dict[str, object]:
    is_missing = bool(reason) or math.isnan(mse)
    if not (is_missing or mse > 0):
        reason = "it is too small to tell from 0"
    return {
        "predicted_mse": None if is_missing else drop_non_positive(mse),
        "predicted_mse_interval": None if is_missing else list(interval),
        "no_prediction": reason or None,
    }


def drop_non_positive(mse: ArrayLike) -> float | None:
    """Returns `mse`, or None if it is NaN or not positive, as SURE can be by chance."""
    value = float(np.asarray(mse))
    return value if value > 0 else None
