"""Random views of the training images, under simulated noise."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import scipy.ndimage
from absl import flags
from numpy.random import Generator

import jaxsure
from experiments.bundle import drawings
from experiments.bundle.estimates import Teacher
from experiments.bundle.textures import draw_texture
from experiments.bundle.workers import Workers
from jaxsure.data.noise_properties import NoiseProperty
from jaxsure.data.symmetry import orient_image
from jaxsure.jobs.inputs import list_images
from jaxsure.program import get_required_path
from jaxsure.simulation import Capture, noise_reduction, simulate
from jaxsure.simulation.draws import draw_log_uniform, draw_smooth_field

LUMA = noise_reduction.LUMA[:, None]
_GENERATED_SIZE = 256


class Subject(NamedTuple):
    """The probability of each property of the scene, under one kind of noise.

    Attributes:
      colour, micrograph: It has three channels; it resembles a micrograph.
      texture: Its fine structure fills the frame.
      full_resolution: It is a crop of a many-megapixel photograph: soft, and often dark.
    """

    colour: float
    micrograph: float
    texture: float
    full_resolution: float = 0.0


_SUBJECTS = {
    "white": Subject(0.3, 0.25, 0.3),
    "compressed": Subject(0.6, 0.05, 0.08),
    "shot": Subject(0.1, 0.7, 0.22),
    "correlated": Subject(0.25, 0.3, 0.1),
    "enlarged": Subject(0.2, 0.35, 0.08),
    "speckle": Subject(0.03, 0.3, 0.05),
    "rician": Subject(0.0, 0.3, 0.02),
    "ct": Subject(0.0, 0.3, 0.0),
    "camera": Subject(0.8, 0.1, 0.04, 0.25),
    "recompressed": Subject(0.93, 0.03, 0.03, 0.65),
    "phone": Subject(0.95, 0.02, 0.05, 0.6),
    "mosaic": Subject(1.0, 0.0, 0.02, 0.2),
    "none": Subject(0.5, 0.15, 0.3, 0.08),
}


@dataclasses.dataclass(frozen=True)
class Scenes:
    """(H, W, C) images from 0 to 255. With no `textures`, each one is generated when needed."""

    photographs: Sequence[np.ndarray]
    drawings: Sequence[np.ndarray]
    textures: Sequence[np.ndarray] = ()

    def draw_view(
        self, rng: Generator, size: int, channel_count: int, is_micrograph: bool
    ) -> np.ndarray:
        """Returns a square from 0 to 1, which may be enlarged, blurred, darkened or recoloured."""
        if rng.random() < (0.6 if is_micrograph else 0.06):
            image = self.drawings[rng.integers(len(self.drawings))]
            zoom = rng.choice([1, 1, draw_log_uniform(rng, 1, 2.5)])
            return _tint_scene(rng, draw_crop(rng, image, size, zoom) / 255, channel_count)
        zoom = rng.choice([1, 0.5, draw_log_uniform(rng, 1.3, 5)], p=[0.45, 0.1, 0.45])
        scene = self._crop_photograph(rng, size, channel_count, zoom)
        if is_micrograph:
            return _convert_to_micrograph(rng, scene)
        return scene ** draw_log_uniform(rng, 0.8, 2.2) if rng.random() < 0.3 else scene

    def simulate_capture(self, rng: Generator, size: int, kind: str) -> Capture:
        subject = Subject(*(rng.random(len(Subject._fields)) < _SUBJECTS[kind]))
        channel_count = 3 if subject.colour else 1
        if subject.texture:
            scene = self._draw_texture(rng, size, channel_count)
        elif subject.full_resolution:
            scene = self._crop_photograph(rng, size, channel_count, draw_log_uniform(rng, 1.3, 8))
            scene = scene ** rng.choice([1, draw_log_uniform(rng, 1, 2)])
            scene *= rng.choice([1, draw_log_uniform(rng, 0.15, 1)])
        else:
            scene = self.draw_view(rng, size, channel_count, bool(subject.micrograph))
            if rng.random() < 0.03:  # A blank field, or nearly one.
                scene = rng.uniform(0.1, 0.9) + rng.uniform(0, 0.2) ** 2 * scene
        capture = simulate(scene, kind, rng)
        if rng.random() < 0.04:
            capture = add_points(rng, capture)
        if rng.random() < 0.05:
            capture = _add_label(rng, capture)
        return (
            capture._replace(properties=capture.properties | NoiseProperty.COLOUR)
            if subject.colour
            else capture
        )

    def _crop_photograph(
        self, rng: Generator, size: int, channel_count: int, zoom: float
    ) -> np.ndarray:
        candidates = [image for image in self.photographs if image.shape[2] >= channel_count]
        scene = np.clip(
            draw_crop(rng, candidates[rng.integers(len(candidates))], size, zoom) / 255, 0, 1
        )
        if scene.shape[2] > channel_count:
            return scene @ LUMA
        if channel_count == 3 and rng.random() < 0.5:
            grey = scene @ LUMA
            scene = grey + draw_log_uniform(rng, 0.7, 2.5) * (scene - grey)[..., rng.permutation(3)]
            return np.clip(scene, 0, 1) * np.exp(-rng.exponential(0.25, 3))
        return scene

    def _draw_texture(self, rng: Generator, size: int, channel_count: int) -> np.ndarray:
        if self.textures:
            scene = draw_crop(rng, self.textures[rng.integers(len(self.textures))], size) / 255
        else:
            scene = draw_texture(rng, size)
        scene = rng.choice([0, rng.uniform(0, 0.25)]) + rng.uniform(0.3, 0.8) * scene
        if rng.random() < 0.12:  # A textured object in a photograph.
            view = self._crop_photograph(rng, size, channel_count, draw_log_uniform(rng, 1, 6))
            return np.clip(
                view * (1 + draw_log_uniform(rng, 0.3, 1.5) * (scene - scene.mean())), 0, 1
            )
        return _tint_scene(rng, scene, channel_count)


def add_points(rng: Generator, capture: Capture, min_density: float = 1e-4) -> Capture:
    """Adds stars or spikes, which are part of the truth at any brightness."""
    shape = (*capture.noisy.shape[:2], 1)
    fluxes = np.exp(rng.uniform(0, 7) * (rng.random(shape) - 1)) * draw_log_uniform(rng, 10, 5e4)
    points = fluxes * (rng.random(shape) < draw_log_uniform(rng, min_density, 1e-2))
    width = rng.choice([0, rng.uniform(0.5, 1), rng.uniform(1, 2.5)])
    points = scipy.ndimage.gaussian_filter(points, width, axes=(0, 1))
    points *= capture.noise.std() or capture.noisy.std() / 30
    return capture._replace(noisy=capture.noisy + points, truth=capture.truth + points)


def _add_label(rng: Generator, capture: Capture) -> Capture:
    """Adds a strip with no noise, like a border, a microscope's data bar or saturated rows."""
    size, (low, high) = len(capture.noisy), np.quantile(capture.noisy, (0, 1))
    label = drawings.draw_line_art(rng, size)[..., None] if rng.random() < 0.4 else np.ones(1)
    label = low + (high - low) * (1 - label * rng.choice([0, 1, 1, rng.random()]))
    rows = (
        np.arange(size)[:, None, None] + np.zeros((size, 1)) - rng.choice([0, rng.uniform(0, size)])
    )
    is_strip = orient_image((rows >= 0) & (rows < rng.uniform(0.05, 0.4) * size), rng.integers(8))
    noisy, truth = (np.where(is_strip, label, image).astype(np.float32) for image in capture[:2])
    bias = None if capture.bias is None else np.where(is_strip, 0, capture.bias)
    return Capture(noisy, truth, capture.properties, bias)


def draw_kind(rng: Generator, weights: Mapping[str, float]) -> str:
    return str(rng.choice(list(weights), p=np.array([*weights.values()]) / sum(weights.values())))


def draw_crop(rng: Generator, image: np.ndarray, size: int, zoom: float = 1) -> np.ndarray:
    """Returns a square at a random position and orientation, enlarged if `image` is too small."""
    crop_size = min(round(size / zoom), *image.shape[:2])
    row, column = rng.integers(np.array(image.shape[:2]) - crop_size + 1)
    square = orient_image(
        image[row : row + crop_size, column : column + crop_size], rng.integers(8)
    )
    if crop_size == size:
        return square
    planes = map(PIL.Image.fromarray, np.moveaxis(square, 2, 0))
    return np.stack(
        [plane.resize((size, size), PIL.Image.Resampling.LANCZOS) for plane in planes], 2
    )


def _tint_scene(rng: Generator, scene: np.ndarray, channel_count: int) -> np.ndarray:
    if channel_count == 3:
        scene = scene * rng.uniform(0.2, 1, 3) + (1 - scene) * rng.uniform(0, 0.6, 3) ** 2
    return np.clip(scene, 0, 1)


def _convert_to_micrograph(rng: Generator, scene: np.ndarray) -> np.ndarray:
    scene = (1 - scene if rng.random() < 0.5 else scene) ** draw_log_uniform(rng, 1, 4)
    if rng.random() < 0.5:
        field = draw_smooth_field(rng, (*scene.shape[:2], 1), draw_log_uniform(rng, 6, 30))
        scene = scene * np.clip(
            draw_log_uniform(rng, 1, 10) * (field - rng.uniform(-0.5, 1)), 0.02, 1
        )
    scene = scipy.ndimage.gaussian_filter(scene, rng.uniform(0, 1.5), axes=(0, 1))
    return scene / (scene.max() + 1e-6)


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_list("train", None, "Directories of 8-bit photographs.", flag_values=flag_values)
    flags.DEFINE_integer(
        "drawings",
        800,
        "The number of drawings, such as cells and charts, to generate.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "teacher",
        None,
        "A model for white noise, which estimates each scene from its copy.",
        flag_values=flag_values,
    )
    flags.DEFINE_string(
        "output", "runs/bundle", "The directory for results.", flag_values=flag_values
    )


def load_scenes(flag_values: flags.FlagValues, texture_count: int = 0) -> Scenes:
    """Returns the clean images: the photographs in --train, and generated scenes."""
    get_required_path(flag_values, "train")
    paths = [path for directory in flag_values.train for path in list_images(Path(directory))]
    photographs = [np.float32(PIL.Image.open(path).convert("RGB")) for path in paths]

    def generate_scene(index: int) -> np.ndarray:
        draw = drawings.draw_scene if index < flag_values.drawings else draw_texture
        return 255 * draw(np.random.default_rng([flag_values.seed, index]), _GENERATED_SIZE)

    with Workers(generate_scene, os.process_cpu_count() or 1) as workers:
        jobs = list(map(workers.submit_call, range(flag_values.drawings + texture_count)))
        generated = [job.result() for job in jobs]
    return Scenes(photographs, generated[: flag_values.drawings], generated[flag_values.drawings :])


def load_teacher(flag_values: flags.FlagValues) -> Teacher:
    model = jaxsure.load_model(get_required_path(flag_values, "teacher"))
    return Teacher(model, get_required_path(flag_values, "output") / "estimates", flag_values.seed)
