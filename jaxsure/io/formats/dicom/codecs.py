"""A pydicom plugin for the JPEG variants that archives use and Pillow cannot decode."""

import imagecodecs
from pydicom import pixels, uid
from pydicom.pixels.decoders.base import DecodeRunner

_DECODER_NAMES = {
    uid.JPEGExtended12Bit: "jpeg8_decode",
    uid.JPEGLossless: "jpeg8_decode",
    uid.JPEGLosslessSV1: "jpeg8_decode",
    uid.JPEGLSLossless: "jpegls_decode",
    uid.JPEGLSNearLossless: "jpegls_decode",
}


def register_plugin() -> None:
    for syntax in _DECODER_NAMES:
        pixels.get_decoder(syntax).add_plugin("jaxsure", (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    """Required by pydicom's plugin interface."""
    return syntax in _DECODER_NAMES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytearray:
    """Returns one frame with interleaved samples."""
    frame = getattr(imagecodecs, _DECODER_NAMES[runner.transfer_syntax])(encoded)
    runner.set_option("planar_configuration", 0)
    # The codecs return unsigned values, so the sign is extended from the highest stored bit.
    unused_bits = runner.bits_allocated - runner.bits_stored
    return bytearray((frame.astype(runner.pixel_dtype) << unused_bits >> unused_bits).tobytes())
