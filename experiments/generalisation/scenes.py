"""Generators of noise-free scenes.

Each takes a random generator and a side length, and returns a (size, size) or (size, size, 3)
array of any scale. They are an independent test set: the bundled weights must not train on them.
"""

import string
from collections.abc import Callable

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import scipy.ndimage
import scipy.spatial
import scipy.special
import skimage.data
import skimage.transform
from numpy.random import Generator

type SceneGenerator = Callable[[Generator, int], np.ndarray]

# Samples that scikit-image's wheel includes, so that none is downloaded.
_GREY_SAMPLES = ("brick", "camera", "cell", "coins", "grass", "gravel", "moon", "page")
_COLOUR_SAMPLES = ("chelsea", "coffee", "hubble_deep_field", "immunohistochemistry", "retina")


def generate_quasicrystal(rng: Generator, size: int) -> np.ndarray:
    wave_count, period = rng.choice([4, 5, 7]), rng.uniform(5, 14)
    along, across = _draw_rotated_grid(rng, size)
    angles = np.pi * np.arange(wave_count) / wave_count
    phases = [2 * np.pi * (along * np.cos(a) + across * np.sin(a)) / period for a in angles]
    density = np.sum([np.cos(phase + rng.uniform(0, 2 * np.pi)) for phase in phases], axis=0)
    return np.logaddexp(0, density)


def generate_moire(rng: Generator, size: int) -> np.ndarray:
    """A twisted bilayer of two hexagonal lattices."""
    period, twist = rng.uniform(4.5, 10), np.radians(rng.uniform(2, 12))
    along, across = _draw_rotated_grid(rng, size)
    angles = np.array([0, twist])[:, None, None, None] + np.pi / 3 * np.arange(3)[:, None, None]
    waves = np.cos(2 * np.pi * (along * np.cos(angles) + across * np.sin(angles)) / period)
    return np.prod(3 + waves.sum(axis=1), axis=0)


def generate_grains(rng: Generator, size: int) -> np.ndarray:
    """An etched polycrystal: Voronoi cells of random brightness, with dark boundaries."""
    centres = rng.uniform(0, size, (max(3, round((size / rng.uniform(7, 30)) ** 2)), 2))
    distances, indices = scipy.spatial.KDTree(centres).query(_list_pixels(size), k=2)
    boundary = np.exp(-((np.diff(distances)[..., 0] / rng.uniform(1, 2.5)) ** 2))
    brightness = rng.uniform(0.4, 1, len(centres))[indices[..., 0]]
    return _blur(brightness * (1 - rng.uniform(0, 0.8) * boundary), 0.6)


def generate_fibres(rng: Generator, size: int) -> np.ndarray:
    """Worm-like chains, as in a cytoskeleton or an electrospun mat."""
    fibre_count, step_count = round(size * rng.uniform(0.1, 0.8)), 2 * size
    turns = rng.normal(0, rng.uniform(0.005, 0.05), (fibre_count, step_count))
    headings = rng.uniform(0, 2 * np.pi, (fibre_count, 1)) + turns.cumsum(axis=1)
    steps = 0.5 * np.stack([np.sin(headings), np.cos(headings)], axis=-1)
    points = rng.uniform(0, size, (fibre_count, 1, 2)) + steps.cumsum(axis=1)
    weights = np.repeat(rng.uniform(0.3, 1, fibre_count), step_count)
    return _render_points(points.reshape(-1, 2) % size, weights, size, rng.uniform(0.7, 1.6))


def generate_weave(rng: Generator, size: int) -> np.ndarray:
    """Plain or twill fabric, with slightly wandering threads."""
    pitch, repeat = rng.uniform(4, 11), rng.choice([2, 3, 4])
    warp, weft = (
        coordinate / pitch + 0.25 * _draw_smooth_field(rng, size, 14)
        for coordinate in _draw_rotated_grid(rng, size)
    )
    warp_on_top = (np.floor(warp) + np.floor(weft)) % repeat == 0
    profile = np.abs(np.sin(np.pi * np.where(warp_on_top, warp, weft)))
    return _blur(profile * np.where(warp_on_top, 1, rng.uniform(0.5, 1)), 0.6)


def generate_zone_plate(rng: Generator, size: int) -> np.ndarray:
    squared_radius = np.sum((_list_pixels(size) - rng.uniform(0.2, 0.8, 2) * size) ** 2, axis=-1)
    min_period = rng.uniform(3, 8)
    return np.cos(np.pi * squared_radius / (min_period * np.sqrt(squared_radius.max())))


def generate_speckle(rng: Generator, size: int) -> np.ndarray:
    """The intensity of a random wavefront behind a circular pupil."""
    pupil = _compute_frequencies(size) < rng.uniform(0.05, 0.15)
    return np.abs(np.fft.ifft2(pupil * np.exp(2j * np.pi * rng.random((size, size))))) ** 2


def generate_fractal_surface(rng: Generator, size: int) -> np.ndarray:
    """A self-affine height map, which half of the time is etched into terraces."""
    amplitudes = np.maximum(_compute_frequencies(size), 1 / size) ** -rng.uniform(1.3, 1.9)
    height = np.fft.ifft2(amplitudes * np.fft.fft2(rng.standard_normal((size, size)))).real
    return _blur(np.round(2 * height / height.std()), 0.6) if rng.random() < 0.5 else height


def generate_colloids(rng: Generator, size: int) -> np.ndarray:
    """Touching spheres, packed by pushing overlapping pairs apart."""
    radius = rng.uniform(2.5, 7)
    sphere_count = round(rng.uniform(0.45, 0.8) * size**2 / (np.pi * radius**2))
    centres = rng.uniform(0, size, (sphere_count, 2))
    for _ in range(30):
        pairs = scipy.spatial.KDTree(centres).query_pairs(2 * radius, output_type="ndarray")
        offsets = centres[pairs[:, 0]] - centres[pairs[:, 1]]
        pushes = 0.4 * offsets * (2 * radius / np.linalg.norm(offsets, axis=1, keepdims=True) - 1)
        np.add.at(centres, pairs[:, 0], pushes)
        np.subtract.at(centres, pairs[:, 1], pushes)
        centres = np.clip(centres, -radius, size + radius) + rng.normal(0, 0.01, centres.shape)
    distances, _ = scipy.spatial.KDTree(centres).query(_list_pixels(size))
    thickness = np.sqrt(np.maximum(radius**2 - distances**2, 0))
    return rng.choice([-1, 1]) * _blur(thickness, 0.7)


def generate_text(rng: Generator, size: int) -> np.ndarray:
    font_size = int(rng.integers(9, 20))
    page = PIL.Image.new("L", (size, size), 255)
    characters = list(string.ascii_letters + string.digits + " " * 12)
    lines = ["".join(rng.choice(characters, size // 3)) for _ in range(size // font_size + 1)]
    font = PIL.ImageFont.load_default(font_size)
    PIL.ImageDraw.Draw(page).multiline_text((0, 0), "\n".join(lines), 0, font, spacing=2)
    return _blur(np.asarray(page, float), rng.uniform(0.4, 0.9))


def generate_gel(rng: Generator, size: int) -> np.ndarray:
    """Electrophoresis lanes whose bands curve towards the edges."""
    rows, columns = np.indices((size, size), float)
    lane_width = rng.uniform(12, 28)
    rows += rng.uniform(0, 12) * (2 * columns / size - 1) ** 2
    image = 0.05 * _draw_smooth_field(rng, size, 20)
    for centre in np.arange(lane_width / 2, size, lane_width):
        lane = np.exp(-(((columns - centre) / (0.38 * lane_width)) ** 6))
        for row in rng.uniform(0, size, rng.integers(3, 12)):
            band = np.exp(-(((rows - row) / rng.uniform(1.2, 4)) ** 2))
            image += rng.uniform(0.1, 1) * lane * band
    return rng.choice([-1, 1]) * image


def generate_domains(rng: Generator, size: int) -> np.ndarray:
    """A labyrinth of magnetic or block-copolymer domains."""
    frequency = 1 / rng.uniform(6, 18)
    ring = np.exp(-(((_compute_frequencies(size) / frequency - 1) / 0.15) ** 2))
    field = np.fft.ifft2(ring * np.fft.fft2(rng.standard_normal((size, size)))).real
    return np.tanh(rng.uniform(1, 2.5) * field / field.std())


def generate_kikuchi_bands(rng: Generator, size: int) -> np.ndarray:
    """An electron backscatter pattern: straight bright bands with dark edges, on a glow."""
    image = np.zeros((size, size))
    for _ in range(rng.integers(8, 30)):
        along, _ = _draw_rotated_grid(rng, size)
        distance = np.abs(along - rng.uniform(-0.5, 0.5) * size) - rng.uniform(2, 8)
        profile = scipy.special.expit(-2 * distance) - 0.5 * np.exp(-((distance - 1.5) ** 2) / 3)
        image += rng.uniform(0.3, 1) * profile
    return image + 3 * np.exp(-np.sum((_list_pixels(size) / size - 0.5) ** 2, axis=-1) / 0.2)


def generate_circuit(rng: Generator, size: int) -> np.ndarray:
    """Three layers of Manhattan wiring, as on a chip."""
    pitch, image = int(rng.integers(4, 10)), np.zeros((size, size))
    for layer_index in range(3):
        cell_count, run_length = size // pitch + 1, int(rng.integers(2, 6))
        segments = rng.random((cell_count, cell_count)) < 0.55
        wires = np.kron(
            segments, np.outer(np.arange(pitch) < pitch / 2, np.ones(pitch * run_length))
        )
        image += rng.uniform(0.4, 1) * np.rot90(wires[:size, :size], layer_index)
    return _blur(image, rng.uniform(0.5, 1.1))


def generate_grey_sample(rng: Generator, size: int) -> np.ndarray:
    return _crop_sample(rng, str(rng.choice(_GREY_SAMPLES)), size)


def generate_colour_sample(rng: Generator, size: int) -> np.ndarray:
    return _crop_sample(rng, str(rng.choice(_COLOUR_SAMPLES)), size)


SCENES: dict[str, SceneGenerator] = {
    "quasicrystal": generate_quasicrystal,
    "moire": generate_moire,
    "grains": generate_grains,
    "fibres": generate_fibres,
    "weave": generate_weave,
    "zone_plate": generate_zone_plate,
    "speckle": generate_speckle,
    "fractal_surface": generate_fractal_surface,
    "colloids": generate_colloids,
    "text": generate_text,
    "gel": generate_gel,
    "domains": generate_domains,
    "kikuchi_bands": generate_kikuchi_bands,
    "circuit": generate_circuit,
    "grey_sample": generate_grey_sample,
    "colour_sample": generate_colour_sample,
}
# Stationary random fields. In one image they are indistinguishable from correlated noise.
RANDOM_FIELD_SCENES = frozenset({"speckle", "fractal_surface"})


def _blur(image: np.ndarray, width: float) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(image, width)


def _list_pixels(size: int) -> np.ndarray:
    """Returns the (size, size, 2) row and column of each pixel."""
    return np.moveaxis(np.indices((size, size), float), 0, -1)


def _compute_frequencies(size: int) -> np.ndarray:
    """Returns each FFT bin's radial frequency, in cycles per pixel."""
    return np.hypot(*np.meshgrid(np.fft.fftfreq(size), np.fft.fftfreq(size)))


def _draw_rotated_grid(rng: Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns pixel coordinates about the image's centre, along two randomly rotated axes."""
    rows, columns = np.indices((size, size)) - size / 2
    rotated = (columns + 1j * rows) * np.exp(2j * np.pi * rng.random())
    return rotated.real, rotated.imag


def _draw_smooth_field(rng: Generator, size: int, width: float) -> np.ndarray:
    field = _blur(rng.standard_normal((size, size)), width)
    return (field - field.mean()) / field.std()


def _render_points(points: np.ndarray, weights: np.ndarray, size: int, width: float) -> np.ndarray:
    """Renders Gaussian spots on a grid three times as fine, for sub-pixel positions."""
    histogram, _ = np.histogramdd(points, 3 * size, [(0, size)] * 2, weights=weights)
    return _blur(histogram, 3 * width)[1::3, 1::3]


def _crop_sample(rng: Generator, name: str, size: int) -> np.ndarray:
    """Shrinks a random crop by up to 3, which also averages down the photograph's noise."""
    image = getattr(skimage.data, name)().astype(float)
    crop_size = min(round(size * rng.uniform(1.5, 3)), *image.shape[:2])
    top, left = (rng.integers(size - crop_size + 1) for size in image.shape[:2])
    crop = image[top : top + crop_size, left : left + crop_size]
    return skimage.transform.resize(crop, (size, size), anti_aliasing=True)
