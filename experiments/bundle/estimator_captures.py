"""The distribution of images on which the noise estimator is trained."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
from numpy.random import Generator

from experiments.bundle import drawings
from experiments.bundle.scenes import LUMA, Scenes, add_points, draw_crop, draw_kind
from experiments.bundle.textures import draw_texture
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.simulation import Capture, simulate
from jaxsure.simulation.draws import draw_log_uniform, draw_smooth_field


class Kind(NamedTuple):
    """How one of the simulator's kinds of noise is sampled.

    Attributes:
      weight: Its relative frequency.
      original: The probability that the scene is an original image, with its grain, and not the
        teacher's estimate.
      section: The probability that it is a section through a body. Its fine detail lies where it
        is bright, as shot noise does.
    """

    weight: float
    original: float
    section: float = 0.0


_KINDS = {
    "white": Kind(19, 0.8, 0.04),
    "compressed": Kind(3, 0.6),
    "shot": Kind(22, 0.4, 0.02),
    "correlated": Kind(11, 0.4, 0.05),
    "enlarged": Kind(4, 0.5, 0.03),
    "speckle": Kind(2.5, 0.4),
    "rician": Kind(6, 0.3, 0.75),
    "ct": Kind(3.5, 0.3, 0.85),
    "camera": Kind(14, 0.15),
    "recompressed": Kind(14, 0.15),
    "phone": Kind(5, 0.2),
    "mosaic": Kind(1.5, 0.5),
    "none": Kind(34, 0.9, 0.02),
}
# The probability of a sky so crowded that most blocks hold a star.
_STAR_FIELD_PROBABILITY = 0.05


def simulate_capture(
    rng: Generator, originals: Scenes, estimates: Scenes, size: int, hard_fraction: float
) -> Capture:
    """Returns a square image of up to `size` pixels a side. Some are cropped off the JPEG grid.

    A `hard_fraction` of them is of the kinds that a briefly trained estimator misclassifies.
    """
    if hard_fraction and rng.random() < hard_fraction:
        capture = _simulate_hard_case(rng, originals, size)
    else:
        capture = _simulate_uncropped(rng, originals, estimates, size)
    if rng.random() < 0.15:
        row, column = rng.integers(8, size=2)
        window = np.s_[row : row + size - 8, column : column + size - 8]
        return capture._replace(noisy=capture.noisy[window], truth=capture.truth[window], bias=None)
    return capture


def _simulate_uncropped(rng: Generator, originals: Scenes, estimates: Scenes, size: int) -> Capture:
    kind = draw_kind(rng, {name: kind.weight for name, kind in _KINDS.items()})
    if rng.random() < _KINDS[kind].section:
        return simulate(drawings.draw_section(rng, size)[..., None], kind, rng)
    if kind == "none" and rng.random() < 0.6:
        return _simulate_hard_negative(rng, originals, size)
    if kind in ("white", "shot", "correlated") and rng.random() < _STAR_FIELD_PROBABILITY:
        sky = 0.4 + 0.1 * rng.random() ** 3 * draw_smooth_field(rng, (size, size, 1), size / 4)
        return add_points(rng, simulate(sky, kind, rng), min_density=1e-3)
    scenes, choice = originals if rng.random() < _KINDS[kind].original else estimates, rng.random()
    if choice < 0.03:
        return _merge_channels(rng, [scenes.simulate_capture(rng, size, kind) for _ in range(3)])
    if choice < 0.07 and kind in ("white", "shot", "none"):  # Three scenes, and one detector.
        views = [scenes.draw_view(rng, size, 1, rng.random() < 0.6) for _ in range(3)]
        return simulate(np.dstack(views), kind, rng)
    capture = scenes.simulate_capture(rng, size, kind)
    if choice > 0.97:
        return add_points(rng, capture)
    if choice > 0.95 and capture.noisy.shape[2] == 1:  # A grey image that was saved as RGB.
        noisy, truth = (np.repeat(image, 3, axis=2) for image in capture[:2])
        return Capture(
            noisy, truth, capture.properties & ~NoiseProperty.WHITE | NoiseProperty.COLOUR
        )
    return capture


def _simulate_hard_case(rng: Generator, originals: Scenes, size: int) -> Capture:
    case = draw_kind(rng, {"clean": 3, "texture": 3, "rough": 1.5, "objects": 1.5, "stains": 1.5})
    if case == "clean":
        return _simulate_hard_negative(rng, originals, size)
    if case == "texture":
        scene = rng.uniform(0, 0.2) + rng.uniform(0.2, 0.8) * draw_texture(rng, size)
    elif case == "rough":
        scene = _simulate_hard_negative(rng, originals, size).noisy.mean(axis=2, keepdims=True)
    elif case == "objects":  # Sharp objects on a plain background.
        field = draw_smooth_field(rng, (size, size, 1), draw_log_uniform(rng, 2, 10))
        objects = np.clip((field - rng.uniform(0.3, 2)) * draw_log_uniform(rng, 3, 300), 0, 1)
        shades = 1 + rng.uniform(0, 0.25) * draw_smooth_field(rng, field.shape, 10)
        scene = draw_log_uniform(rng, 0.01, 0.3) + 0.5 * objects * shades
    else:  # Stains that share a background, with separate puncta.
        background = originals.draw_view(rng, size, 1, True) * rng.choice([1, rng.random() ** 3])
        is_punctum = rng.random((size, size, 3)) < draw_log_uniform(rng, 5e-4, 1e-2)
        width = rng.uniform(0.8, 2.5)
        puncta = scipy.ndimage.gaussian_filter(np.float32(is_punctum), width, axes=(0, 1))
        puncta *= 6 * width**2 * rng.permutation([1, *rng.integers(2, size=2)])
        scene = 0.1 + 0.4 * background * rng.uniform(0.6, 1, 3) + rng.uniform(0.15, 0.5) * puncta
        return simulate(scene, draw_kind(rng, {"white": 1, "shot": 1}), rng)
    return simulate(scene, draw_kind(rng, {"white": 5, "shot": 4, "correlated": 1}), rng)


def _simulate_hard_negative(rng: Generator, originals: Scenes, size: int) -> Capture:
    """Returns a clean image that resembles noise: a chart, sand, or the roughest of a few crops."""
    if rng.random() < 0.13:
        return simulate(drawings.draw_chart(rng, size)[..., None], "none", rng)
    photographs = originals.photographs
    crops = [
        draw_crop(rng, photographs[index], size, rng.choice([1, 1, 1, 0.7, 0.5])) / 255
        for index in rng.integers(len(photographs), size=rng.integers(1, 6))
    ]
    scene = max(crops, key=lambda image: np.quantile(np.abs(np.diff(image[..., 0])), 0.3))
    if rng.random() < 0.15:  # The ground, perhaps with part of the photograph lying on it.
        shade = 1 + rng.uniform(0, 0.15) * draw_smooth_field(rng, (size, size), 20)
        ground = rng.uniform(0.25, 0.75) * shade * drawings.draw_grains(rng, size)
        is_covered = draw_smooth_field(rng, (size, size, 1), size / 8) > rng.uniform(0.5, 3)
        scene = np.where(is_covered, scene, ground[..., None] * rng.uniform(0.7, 1, 3))
    if rng.random() < 0.55:
        return simulate(scene @ LUMA, "none", rng)
    return simulate(scene, "none", rng)._replace(properties=NoiseProperty.COLOUR)


def _merge_channels(rng: Generator, captures: list[Capture]) -> Capture:
    """Returns three stains, of which one may be empty, or one scene at three gains."""
    gains = np.exp(rng.choice([0, 0.5, 2]) * rng.normal(size=3)) * [1, 1, rng.random() > 0.25]
    images = np.stack([np.stack(capture[:2])[..., 0] for capture in captures], axis=-1)
    if captures[0].noisy.shape[2] == 3 and rng.random() < 0.5:
        images, gains = np.stack(captures[0][:2]), draw_log_uniform(rng, 3, 30) ** np.arange(3)
    noisy, truth = images * rng.permutation(gains)
    return Capture(noisy, truth, NoiseProperty.NOISY)
