"""A medical CT scanner, whose weak correlated noise lies under edges 100 times as strong."""

import numpy as np
import scipy.ndimage
from numpy.random import Generator

from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation.capture import Capture, Image
from jaxsure.simulation.draws import (
    apply_filter,
    compute_frequencies,
    compute_gaussian_response,
    draw_log_uniform,
    draw_smooth_field,
    draw_white_noise,
)

# Hounsfield units (HU) per unit of the result, and the HU of air.
_HOUNSFIELD_SCALE, _AIR_HOUNSFIELD = 2000, -1000
# A scene is air where it is below this value.
_AIR_THRESHOLD = 0.01


def simulate_ct(rng: Generator, scene: Image) -> Capture:
    """Maps the scene to soft tissue, with bone under its surface and at random within it."""
    shape, size, is_body = scene.shape, len(scene), scene > _AIR_THRESHOLD
    depth = scipy.ndimage.distance_transform_edt(is_body) / size
    skin = rng.uniform(0.005, 0.04)
    is_bone = (depth > skin) & (depth < skin + rng.uniform(0, 0.05)) & ~is_body.all()
    is_bone |= draw_smooth_field(rng, shape, draw_log_uniform(rng, 0.02, 0.1) * size) > rng.uniform(
        1.3, 4
    )
    marrow = np.exp(
        rng.uniform(0, 0.3) * draw_smooth_field(rng, shape, draw_log_uniform(rng, 1, 6))
    )
    tissue = draw_log_uniform(rng, 25, 400) * (scene - scene.mean())
    hounsfield = np.select(
        [~is_body, is_bone], [_AIR_HOUNSFIELD, rng.uniform(400, 1500) * marrow], tissue
    )
    width = draw_log_uniform(rng, 0.45, 1.4)
    truth = apply_filter(hounsfield.astype(np.float32), compute_gaussian_response(shape, width))

    # Back-projection leaves a spectrum that rises with frequency until the kernel cuts it off.
    ramp = (np.hypot(*compute_frequencies(shape)) + 0.05) ** rng.uniform(0, 0.5)
    noise = apply_filter(
        draw_white_noise(rng, shape),
        ramp * compute_gaussian_response(shape, width * rng.uniform(0.8, 1.2)),
    )
    inside = scipy.ndimage.gaussian_filter(is_body.astype(np.float32), size / 40, axes=(0, 1))
    levels = draw_log_uniform(rng, 1.5, 25) * rng.uniform(0.15, 1) ** (1 - inside)
    noise *= levels / noise.std()
    # Streaks and shading are the same in every scan, and so belong to the truth.
    streaks = draw_smooth_field(
        rng, shape, rng.permutation([draw_log_uniform(rng, 0.8, 3), draw_log_uniform(rng, 3, 30)])
    )
    truth += levels * (
        rng.uniform(0, 1.5) * (1 - inside) * streaks
        + rng.uniform(0, 4) * draw_smooth_field(rng, shape, size / 15)
    )
    noisy = np.rint(truth + noise)
    if rng.random() < 0.4:  # Nothing is reconstructed outside a circle.
        is_outside = np.hypot(*(np.indices(shape[:2]) - size / 2))[..., None] > size / 2
        padding = rng.choice([-1024, -1500, -2000, -3024])
        noisy, truth = (np.where(is_outside, padding, image) for image in (noisy, truth))
    return Capture(
        (noisy - _AIR_HOUNSFIELD) / _HOUNSFIELD_SCALE,
        (truth - _AIR_HOUNSFIELD) / _HOUNSFIELD_SCALE,
        NoiseProperty.NOISY | NoiseProperty.UNIFORM,
    )
