"""A seeded simulator of the noise that detectors and their processing add to an image."""

import numpy as np

from jaxsure.errors import require_choice
from jaxsure.simulation import camera, detectors, enlargement, tomograph
from jaxsure.simulation.capture import Capture, Image

SIMULATORS = {
    "white": detectors.simulate_white_noise,
    "compressed": detectors.simulate_compressed,
    "shot": detectors.simulate_shot_noise,
    "correlated": detectors.simulate_correlated,
    "speckle": detectors.simulate_speckle,
    "rician": detectors.simulate_rician,
    "ct": tomograph.simulate_ct,
    "camera": camera.simulate_camera,
    "recompressed": camera.simulate_recompressed,
    "phone": camera.simulate_phone,
    "mosaic": camera.simulate_mosaic,
    "enlarged": enlargement.simulate_enlarged,
    "none": detectors.simulate_noiseless,
}

__all__ = ["SIMULATORS", "Capture", "simulate"]


def simulate(scene: Image, kind: str, seed: int | np.random.Generator = 0) -> Capture:
    """Simulates the capture of `scene` by a detector with random settings.

    Args:
      scene: (H, W, 1) or (H, W, 3), from 0 to 1.
      kind: One of the keys of `SIMULATORS`.
      seed: Seeds the settings and the noise.

    Returns:
      The noisy image, and its expectation over the noise.

    Example:
      >>> capture = jaxsure.simulate(np.full((32, 32, 1), 0.5), "shot", seed=0)
      >>> capture.noisy.shape, bool(capture.noise.std() > 0)
      ((32, 32, 1), True)
    """
    require_choice("kind", kind, SIMULATORS)
    capture = SIMULATORS[kind](np.random.default_rng(seed), np.clip(scene, 0, 1).astype(np.float32))
    return capture._replace(
        noisy=capture.noisy.astype(np.float32), truth=capture.truth.astype(np.float32)
    )
