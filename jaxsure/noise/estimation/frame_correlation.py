"""The test of whether adjacent frames show the same scene under independent noise."""

import numpy as np
import scipy.fft

from jaxsure.data.bands import BLOCK_SIZE
from jaxsure.noise.estimation.blocks import Blocks
from jaxsure.noise.models.description import ChannelFit

_DCT_ORDERS = np.add.outer(np.arange(BLOCK_SIZE), np.arange(BLOCK_SIZE))
# A scene's spectrum decays much faster than the noise's, so the fine coefficients are only noise.
_IS_FINE = _DCT_ORDERS >= 18
_IS_COARSE = (_DCT_ORDERS >= 5) & (_DCT_ORDERS <= 14)
_MIN_SCENE_CORRELATION, _MAX_NOISE_CORRELATION = 0.6, 0.1


def is_scene_shared(pairs: Blocks, noise: ChannelFit) -> bool:
    """Tests blocks whose two channels are two adjacent frames."""
    is_varying = pairs.select_channel(0).find_varying() & pairs.select_channel(1).find_varying()
    pixels = pairs.select(is_varying).fill_missing().pixels
    if len(pixels) < 4:
        return False
    coefficients = scipy.fft.dctn(pixels.swapaxes(0, 1), axes=(2, 3), norm="ortho")
    coarse, fine = coefficients[..., _IS_COARSE], coefficients[..., _IS_FINE]
    flattest = np.argsort(np.sum(coarse**2, axis=(0, 2)))[: len(pixels) // 3 + 1]
    noise_correlation = np.corrcoef(fine[:, flattest].reshape(2, -1))[0, 1]

    coarse_to_fine = noise.spectrum[2:4, 2:5].mean() / noise.spectrum[4:, 4:].mean()
    noise_variance = np.mean(fine**2, axis=(1, 2)) * coarse_to_fine
    covariance = np.cov(coarse.reshape(2, -1))
    scene_variance = np.maximum(np.diag(covariance) - noise_variance, 0.05 * noise_variance)
    is_same_scene = covariance[0, 1] > _MIN_SCENE_CORRELATION * np.sqrt(scene_variance.prod())
    return bool(is_same_scene and abs(noise_correlation) < _MAX_NOISE_CORRELATION)
