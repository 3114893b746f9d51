"""How an image's stored values map to displayed colours, independent of the file format."""

import dataclasses
import enum

import numpy as np
from jaxtyping import Float, Real

type RGB = tuple[int, int, int]

RGB_PRIMARIES: tuple[RGB, ...] = ((255, 0, 0), (0, 255, 0), (0, 0, 255))
WHITE: RGB = (255, 255, 255)
# ITU-R BT.601, which TIFF and JPEG use.
_YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])


class ColourModel(enum.Enum):
    DIRECT = enum.auto()  # Grey, RGB or separate channels, in which larger values are brighter.
    INVERTED = enum.auto()
    CMYK = enum.auto()
    YCBCR = enum.auto()


@dataclasses.dataclass(frozen=True)
class Colour:
    """What a file states about the colours of its pixels.

    Attributes:
      model: The meaning of the channels.
      full_scale: The value of full intensity, ink or opacity.
      is_premultiplied: Whether the colours have been multiplied by alpha.
      icc_profile: The ICC profile of the stored values.
      channel_colours: The 8-bit display colour of each separate channel.
    """

    model: ColourModel = ColourModel.DIRECT
    full_scale: float = 255
    is_premultiplied: bool = False
    icc_profile: bytes | None = None
    channel_colours: tuple[RGB, ...] = ()

    def convert_to_direct(
        self, frame: Real[np.ndarray, "height width channels"], has_alpha: bool
    ) -> Float[np.ndarray, "height width direct_channels"]:
        """Returns `frame` as grey or RGB with unassociated alpha. CMYK becomes sRGB."""
        signal, alpha = np.split(frame.astype(float), [frame.shape[2] - has_alpha], axis=2)
        if self.is_premultiplied and has_alpha:
            signal = signal * self.full_scale / np.where(alpha > 0, alpha, self.full_scale)
        if self.model is ColourModel.INVERTED:
            signal = self.full_scale - signal
        elif self.model is ColourModel.YCBCR:
            signal = (signal - np.array([0, 1, 1]) * (self.full_scale + 1) / 2) @ _YCBCR_TO_RGB.T
        elif self.model is ColourModel.CMYK:
            signal = self._convert_cmyk(signal[..., :4] / self.full_scale) * self.full_scale
        return np.concatenate([signal, alpha], axis=2)

    def _convert_cmyk(
        self, inks: Float[np.ndarray, "height width 4"]
    ) -> Float[np.ndarray, "height width 3"]:
        """Both the inks and the result range from 0 to 1."""
        if self.icc_profile is None:
            return (1 - inks[..., :3]) * (1 - inks[..., 3:])
        import imagecodecs

        maximum = np.iinfo(np.uint16).max
        rgb = imagecodecs.cms_transform(
            np.rint(inks.clip(0, 1) * maximum).astype(np.uint16),
            self.icc_profile,
            imagecodecs.cms_profile("srgb"),
            colorspace="cmyk",
            outcolorspace="rgb",
            planar=False,
        )
        return rgb / maximum


def parse_hex_colour(text: object) -> RGB:
    """Returns the colour in the last six digits, RRGGBB, of `text`; or white if there is none."""
    try:
        red, green, blue = bytes.fromhex(str(text)[-6:])
    except ValueError:
        return WHITE
    return red, green, blue
