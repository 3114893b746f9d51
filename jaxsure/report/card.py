"""The HTML that a notebook displays for a result: a verdict over static thumbnails."""

import io
import math
from collections.abc import Mapping

import numpy as np
import PIL.Image
from jaxtyping import Float, Num

from jaxsure.report.encoding import encode_data_uri
from jaxsure.report.page import TEMPLATES
from jaxsure.report.verdicts import judge_image, judge_report
from jaxsure.report.viewer import DISPLAY_QUANTILES

_THUMBNAIL_SIZE = 384
# The residual is displayed between minus and plus this multiple of its standard deviation.
_RESIDUAL_RANGE = 4


def render_denoising_card(
    report: Mapping[str, object],
    noisy: Num[np.ndarray, "height width channels"],
    denoised: Num[np.ndarray, "height width channels"],
) -> str:
    """Returns the card for one frame. `report` is the JSON form of its assessment."""
    before, after = _subsample_image(noisy), _subsample_image(denoised)
    residual = before - after
    residual_limit = _RESIDUAL_RANGE * float(residual.std()) or 1.0
    limits = np.quantile(after, DISPLAY_QUANTILES)
    thumbnails = {
        "Before": _encode_thumbnail(before, *limits),
        "After": _encode_thumbnail(after, *limits),
        "Removed": _encode_thumbnail(residual, -residual_limit, residual_limit),
    }
    return _render_card(judge_image(report).text, thumbnails)


def render_reconstruction_card(
    report: Mapping[str, object], image: Num[np.ndarray, "height width channels"]
) -> str:
    """Returns the card for one reconstructed image. A complex one is shown as its magnitude."""
    image = _subsample_image(image)
    thumbnail = _encode_thumbnail(image, *np.quantile(image, DISPLAY_QUANTILES))
    return _render_card(judge_report(report).text, {"Result": thumbnail})


def _render_card(verdict: str, thumbnails: dict[str, str]) -> str:
    return TEMPLATES.get_template("card.html").render(verdict=verdict, thumbnails=thumbnails)


def _subsample_image(
    image: Num[np.ndarray, "height width channels"],
) -> Float[np.ndarray, "rows columns display_channels"]:
    """Three channels are displayed as RGB, and any other number as their mean."""
    stride = math.ceil(max(image.shape[:2]) / _THUMBNAIL_SIZE)
    image = image[::stride, ::stride]
    image = (np.abs(image) if np.iscomplexobj(image) else image).astype(np.float32)
    if image.shape[2] != 3:
        image = image.mean(axis=2, keepdims=True)
    is_finite = np.isfinite(image)
    return np.where(is_finite, image, np.median(image[is_finite]) if is_finite.any() else 0)


def _encode_thumbnail(
    image: Float[np.ndarray, "rows columns display_channels"], black: float, white: float
) -> str:
    scaled = np.clip((image - black) / (white - black or 1), 0, 1)
    pixels, file = np.rint(255 * scaled).astype(np.uint8), io.BytesIO()
    PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return encode_data_uri(file.getvalue())
