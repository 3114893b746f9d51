"""The preview of one input, and its JSON form, which `viewer.js` displays."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Real

from jaxsure.noise.models.description import NoiseFit
from jaxsure.report.encoding import encode_array, encode_pair
from jaxsure.report.sequences import Traces
from jaxsure.report.views import View

DISPLAY_QUANTILES = (0.002, 0.998)


@dataclasses.dataclass(frozen=True)
class Display:
    """An entry of the channel menu: one channel of the views, or three that are shown as RGB."""

    label: str
    channels: tuple[int, ...]
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Preview:
    """The section of the page for one input.

    Attributes:
      layer_titles: The titles of the layers "comparison" and "difference".
      fit: The noise to plot.
      plots: Data URIs of further figures, by their alternative text.
    """

    name: str
    views: Sequence[View] = ()
    displays: Sequence[Display] = (Display("", (0,)),)
    layer_titles: tuple[str, str] = ("Before | after", "What was removed")
    traces: Traces | None = None
    fit: NoiseFit | None = None
    plots: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def planes(self) -> list[str]:
        return list(dict.fromkeys(view.plane for view in self.views))

    @property
    def layers(self) -> dict[str, str]:
        """The title of each layer that some view has, by the layer's name in `viewer.js`."""
        layers = dict(zip(("comparison", "difference"), self.layer_titles, strict=True))
        if any(view.frame.oversmoothed is not None for view in self.views):
            layers["oversmoothed"] = "Lost detail"
        if any(view.frame.error is not None for view in self.views):
            layers["error"] = "Predicted error"
        return layers

    def to_json(self) -> dict[str, object]:
        initial_views = [self._select_initial_view(plane) for plane in self.planes]
        return {
            "views": [
                _encode_view(view, any(view is initial for initial in initial_views))
                for view in self.views
            ],
            "displays": [self._encode_display(display) for display in self.displays],
            "traces": self.traces and _encode_traces(self.traces),
        }

    def _select_initial_view(self, plane: str) -> View:
        views = [view for view in self.views if view.plane == plane and not view.is_crop]
        return views[len(views) // 2]

    def _encode_display(self, display: Display) -> dict[str, object]:
        """The limits span all frames, so that brightness can be compared between them."""
        channels = list(display.channels)
        frames = [view.frame for view in self.views if view.plane == "XY"]
        after = _gather_finite([frame.after[..., channels] for frame in frames])
        with np.errstate(invalid="ignore"):
            differences = _gather_finite(
                [
                    np.subtract(frame.before, frame.after, dtype=float)[..., channels]
                    for frame in frames
                ]
            )
        errors = [frame.error[..., channels] for frame in frames if frame.error is not None]
        return {
            "channels": channels,
            "note": display.note,
            "limits": _round_limits(*np.quantile(after, DISPLAY_QUANTILES).tolist()),
            "differenceRms": float(np.sqrt(np.mean(differences**2))),
            "maxError": float(_gather_finite(errors).max()),
        }


def _encode_view(view: View, is_initial: bool) -> dict[str, object]:
    before, after = encode_pair(view.frame.before, view.frame.after)
    oversmoothed, error = view.frame.oversmoothed, view.frame.error
    return {
        "caption": view.caption,
        "plane": view.plane,
        "origin": view.origin,
        "stride": view.stride,
        "aspectRatio": view.aspect_ratio,
        "isInitial": is_initial,
        "before": before,
        "after": after,
        "oversmoothed": None if oversmoothed is None else encode_array(oversmoothed[..., None]),
        "error": None if error is None else encode_array(error),
    }


def _encode_traces(traces: Traces) -> dict[str, object]:
    before, after = encode_pair(traces.before, traces.after)
    return {
        "before": before,
        "after": after,
        "cellSize": traces.cell_size,
        "frameShape": traces.frame_shape,
    }


def _gather_finite(arrays: Sequence[Real[np.ndarray, "..."]]) -> Float[np.ndarray, " count"]:
    """Returns the finite values of all arrays, or a single zero if there are none."""
    finite = np.concatenate([np.empty(0), *(array[np.isfinite(array)] for array in arrays)])
    return finite if len(finite) else np.zeros(1)


def _round_limits(black: float, white: float) -> list[float]:
    """Rounds both to three significant digits of their difference."""
    digits = 2 - math.floor(math.log10(white - black or 1))
    return [round(black, digits), round(white, digits)]
