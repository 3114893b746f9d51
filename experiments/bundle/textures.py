"""Generated scenes whose fine structure fills the frame, and so resembles correlated noise.

Each generator takes a random generator and a side length, and returns a grey image in any units.
"""

import numpy as np
import scipy.ndimage
import scipy.spatial
import scipy.special
from jaxtyping import Float
from numpy.random import Generator

from experiments.bundle import drawings
from experiments.bundle.drawings import Plane, normalise_range
from jaxsure.simulation.draws import (
    apply_filter,
    compute_frequencies,
    draw_log_uniform,
    draw_smooth_field,
    draw_white_noise,
)


def draw_waves(rng: Generator, size: int) -> Plane:
    """A grating, a lattice or a quasi-crystal: a function of a few plane waves, in grains."""
    coordinates, period = _draw_coordinates(rng, size), draw_log_uniform(rng, 2.3, 18)
    count = int(rng.choice([1, 2, 3, 4, 5, 7], p=[0.25, 0.3, 0.25, 0.07, 0.08, 0.05]))
    angles = np.pi * np.arange(count) / count if rng.random() < 0.7 else rng.uniform(0, 3, count)
    periods = period * rng.choice([np.ones(count), rng.uniform(1, 1.8, count)])
    rotation = rng.choice([0, 1, 1]) * rng.uniform(0, np.pi)
    if rng.random() < 0.2:
        labels = _label_cells(rng, size, int(rng.integers(2, 12)))[1]
        rotation = rng.uniform(0, np.pi, labels.max() + 1)[labels].astype(np.float32)
    waves = [
        np.cos(_project(coordinates, angle + rotation) * (2 * np.pi / length) + rng.uniform(0, 7))
        for angle, length in zip(angles.tolist(), periods.tolist(), strict=True)
    ]
    image = np.prod(waves, axis=0) if count < 3 and rng.random() < 0.3 else np.mean(waves, axis=0)
    return _apply_nonlinearity(rng, image)


def draw_atoms(rng: Generator, size: int) -> Plane:
    """Spots on a Bravais lattice with a basis, with vacancies and displacements."""
    period = draw_log_uniform(rng, 3.5, 18)
    angles = rng.choice([0, 1]) * rng.uniform(0, np.pi) + np.array(
        [0, rng.choice([np.pi / 2, np.pi / 3, rng.uniform(0.9, 1.6)])]
    )
    lengths = period * np.array([[1], [rng.choice([1, rng.uniform(1, 1.7)])]])
    vectors = lengths * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    count = int(size / period) + 2
    cells = np.indices((2 * count,) * 2).reshape(2, -1).T - count + rng.random(2)
    basis = [np.zeros(2), rng.choice([np.full(2, 0.5), np.full(2, 1 / 3), rng.random(2)])]
    basis = basis[: 1 + (period > 6 and rng.random() < 0.5)]
    points = np.concatenate([(cells + offset) @ vectors for offset in basis]) + size / 2
    points += rng.choice([0, rng.uniform(0, 0.18)]) * period * rng.normal(size=points.shape)
    heights = np.repeat([1.0, rng.uniform(0.2, 1)][: len(basis)], len(cells))
    heights *= 1 + rng.choice([0, rng.uniform(0, 0.3)]) * rng.normal(size=len(points))
    heights *= rng.random(len(points)) > rng.choice([0, rng.uniform(0, 0.15)])
    width = max(period * rng.uniform(0.1, 0.28) / len(basis) ** 0.5, 0.55)
    return _blur(_splat_points(points, heights, size), width)


def draw_fringes(rng: Generator, size: int) -> Plane:
    """An interferogram, a zone plate or a fingerprint: the cosine of a smooth phase."""
    offsets = np.indices((size, size), np.float32) - rng.uniform(-0.3, 1.3, (2, 1, 1)) * size
    terms = [
        _project(offsets, rng.uniform(0, np.pi)),
        np.hypot(*offsets),
        np.sum(offsets**2, axis=0) / size,
        draw_smooth_field(rng, (size, size), size * draw_log_uniform(rng, 0.08, 0.4)) * size / 5,
    ]
    phase = sum(terms[index] * rng.uniform(0.3, 1) for index in rng.integers(4, size=2))
    phase = phase * draw_log_uniform(rng, 0.4, 3) / np.hypot(*np.gradient(phase)).max()
    return _apply_nonlinearity(rng, np.cos(phase))


def draw_particles(rng: Generator, size: int) -> Plane:
    """Overlapping emitters, discs or rings at random positions."""
    radius = draw_log_uniform(rng, 0.55, 2) if rng.random() < 0.7 else draw_log_uniform(rng, 1.5, 6)
    count = int(size**2 * draw_log_uniform(rng, 0.01, 0.25) / radius**1.5) + 1
    heights = rng.choice(
        [rng.uniform(rng.random(), 1, count), rng.lognormal(0, rng.uniform(0.2, 0.8), count)]
    )
    points = _splat_points(rng.uniform(-1, size + 1, (count, 2)), heights, size)
    if radius < 1.5 or rng.random() < 0.3:
        return _blur(points, radius * rng.choice([np.ones(2), rng.uniform(0.8, 1.6, 2)]))
    scaled = np.hypot(*compute_frequencies(points.shape)) * radius + 1e-6
    ring, disc = scipy.special.j0(scaled), scipy.special.j1(scaled) / scaled
    image = _blur(apply_filter(points, disc + rng.choice([0, rng.uniform(-0.5, 1)]) * ring), 0.6)
    return image if rng.random() < 0.5 else np.tanh(image / image.std())


def draw_packing(rng: Generator, size: int) -> Plane:
    """Grains, a foam, an epithelium or packed spheres: functions of a Voronoi diagram."""
    spacing = draw_log_uniform(rng, 4, 24)
    distances, labels = _label_cells(rng, size, int((size / spacing) ** 2) + 2)
    shades = rng.uniform(rng.choice([0, rng.random()]), 1, labels.max() + 1)[labels]
    nearest, second = distances
    profiles = [
        np.ones_like(nearest),
        np.tanh((second - nearest) / rng.uniform(0.7, 2.5)),
        np.sqrt(np.maximum(1 - (nearest / (rng.uniform(0.3, 0.6) * spacing)) ** 2, 0)),
        1 - nearest / second,
    ]
    return shades * profiles[rng.integers(len(profiles))]


def draw_halftone(rng: Generator, size: int) -> Plane:
    """A printed screen of dots or lines, or a dither, under a scanner's blur."""
    tone = (
        drawings.draw_discs(rng, size)
        if rng.random() < 0.5
        else draw_smooth_field(rng, (size,) * 2, 20)
    )
    tone = rng.uniform(0.35, 0.65) + rng.uniform(0.1, 0.9) * (normalise_range(tone) - 0.5)
    coordinates, frequency = _draw_coordinates(rng, size), 2 * np.pi / draw_log_uniform(rng, 3, 10)
    angle = rng.choice([0, np.pi / 4, rng.uniform(0, np.pi)])
    first, second = (np.cos(frequency * _project(coordinates, angle + a)) for a in (0, np.pi / 2))
    screen = (first + second) / 2 if rng.random() < 0.8 else first
    image = scipy.special.expit((2 * tone - 1 - screen) * draw_log_uniform(rng, 4, 40))
    return _blur(image, rng.uniform(0.3, 0.9))


def draw_rough_surface(rng: Generator, size: int) -> Plane:
    """A random field with a low-pass, fractal or band-pass spectrum: a height, its slope, phase
    separation or speckle. Its spectrum decays, so any white floor under it is noise.
    """
    vertical, horizontal = compute_frequencies((size, size))
    stretch = rng.permutation([1, rng.choice([1, 1, draw_log_uniform(rng, 1, 5)])]).tolist()
    radius = np.hypot(stretch[0] * vertical, stretch[1] * horizontal)
    scaled = radius * draw_log_uniform(rng, 0.9, 4)
    responses = [
        np.exp(-np.minimum(scaled**2 / 2, 20)),
        (0.003 + radius**2) ** -rng.uniform(0.7, 1.3) * np.exp(-np.minimum(radius**2 / 3, 20)),
        np.exp(-np.minimum(((scaled - 1.3) / rng.uniform(0.1, 0.5)) ** 2, 20)),
    ]
    response = responses[rng.choice(3, p=[0.5, 0.3, 0.2])]
    field, other = np.moveaxis(apply_filter(draw_white_noise(rng, (size, size, 2)), response), 2, 0)
    match rng.choice(["height", "slope", "level set", "speckle"], p=[0.45, 0.15, 0.25, 0.15]):
        case "slope":
            return np.gradient(field, axis=int(rng.integers(2)))
        case "level set":
            return _apply_nonlinearity(rng, field / (2 * field.std()))
        case "speckle":
            return _blur(field**2 + other**2, 0.8)
    return field


def draw_fibres(rng: Generator, size: int) -> Plane:
    """A mat of fibres, hair or scratches, which may share a direction."""
    length, count = int(draw_log_uniform(rng, 6, 100)), size**2 * draw_log_uniform(rng, 0.1, 1)
    shape = (int(count / length) + 1, length)
    angles = rng.uniform(0, np.pi) + draw_log_uniform(rng, 0.03, 4) * rng.normal(size=(shape[0], 1))
    angles = angles + rng.uniform(0, 0.12) * np.cumsum(rng.normal(size=shape), axis=1)
    paths = np.cumsum(np.stack([np.cos(angles), np.sin(angles)], axis=2), axis=1)
    points = (paths + rng.uniform(0, size, (shape[0], 1, 2))).reshape(-1, 2) % size
    heights = np.repeat(rng.uniform(0.3, 1, shape[0]), length)
    return _blur(_splat_points(points, heights, size), draw_log_uniform(rng, 0.5, 1.6))


def draw_diffraction(rng: Generator, size: int) -> Plane:
    """Bragg spots or powder rings under a decaying envelope, on a linear or a compressed scale."""
    offsets = np.indices((size, size), np.float32) - rng.uniform(0.2, 0.8, (2, 1, 1)) * size
    radius = np.hypot(*offsets)
    peaks = rng.exponential(size=2 * size) * (
        rng.random(2 * size) < draw_log_uniform(rng, 0.04, 0.3)
    )
    rings = np.interp(radius, np.arange(2 * size), _blur(peaks, rng.uniform(0.6, 2)))
    spots = normalise_range(draw_atoms(rng, size)) * np.exp(draw_smooth_field(rng, radius.shape, 4))
    image = [normalise_range(rings), spots, normalise_range(rings) * (0.3 + spots)][rng.integers(3)]
    image = (image + draw_log_uniform(rng, 0.01, 0.3)) / (
        1 + (radius / size * rng.uniform(1, 6)) ** 2
    )
    return image ** rng.choice([1, 0.5, 0.25])


def draw_weave(rng: Generator, size: int) -> Plane:
    """Cloth, a mesh, a bar code or an array of tiles: a product of row and column profiles."""
    period = int(draw_log_uniform(rng, 3, 16))
    count = size // period + 1
    rows, columns = np.indices((size, size)) // period
    shades = rng.uniform(rng.random(), 1, (2, count))
    profile = np.abs(np.sin(np.pi * (np.arange(size) + 0.5) / period)) ** rng.uniform(0, 1.5)
    warp, weft = shades[0, rows] * profile[:, None], shades[1, columns] * profile
    tiles = rng.random((count, count))[rows, columns] * np.outer(profile, profile)
    images = [np.where((rows + columns) % rng.integers(2, 5), warp, weft), warp * weft, warp, tiles]
    return _blur(images[rng.choice(4, p=[0.45, 0.2, 0.15, 0.2])], rng.uniform(0.4, 1))


# The probability of each generator.
GENERATORS = {
    draw_waves: 0.17,
    draw_atoms: 0.12,
    draw_fringes: 0.09,
    draw_particles: 0.18,
    draw_packing: 0.08,
    draw_halftone: 0.07,
    draw_rough_surface: 0.14,
    draw_fibres: 0.06,
    draw_diffraction: 0.04,
    draw_weave: 0.05,
}


def draw_texture(rng: Generator, size: int) -> Float[np.ndarray, "size size 1"]:
    """Returns a scene from 0 to 1, which may be blurred, unevenly lit or partly empty."""
    generate = list(GENERATORS)[rng.choice(len(GENERATORS), p=list(GENERATORS.values()))]
    image = normalise_range(_blur(generate(rng, size), rng.choice([0, rng.uniform(0.3, 0.8)])))
    image = 1 - image if rng.random() < 0.25 else image
    field = draw_smooth_field(rng, image.shape, size * draw_log_uniform(rng, 0.1, 0.5))
    match rng.choice(["even", "lit", "offset", "masked"], p=[0.55, 0.2, 0.13, 0.12]):
        case "lit":
            image = (image + rng.random()) * np.exp(rng.uniform(0.02, 0.3) * field)
        case "offset":
            image = image + rng.uniform(0.02, 0.25) * field
        case "masked":
            mask = scipy.special.expit((field + rng.uniform(0, 1.5)) * draw_log_uniform(rng, 3, 50))
            image = image * mask + (1 - mask) * rng.choice([0, rng.random()])
    return normalise_range(image)[..., None].astype(np.float32)


def _draw_coordinates(rng: Generator, size: int) -> Float[np.ndarray, "2 size size"]:
    """Returns pixel coordinates, half of the time with a smooth distortion."""
    coordinates = np.indices((size, size), np.float32)
    if rng.random() < 0.5:
        scale = draw_log_uniform(rng, 6, 50)
        distortion = np.moveaxis(draw_smooth_field(rng, (size, size, 2), scale), 2, 0)
        coordinates += rng.uniform(0, 0.1) * scale * distortion
    return coordinates


def _project(coordinates: np.ndarray, angle: np.ndarray | float) -> np.ndarray:
    return np.float32(np.cos(angle)) * coordinates[0] + np.float32(np.sin(angle)) * coordinates[1]


def _apply_nonlinearity(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Turns values from about −1 to 1 into peaks, plateaus or ridges, or leaves them."""
    match rng.choice(["linear", "peaks", "plateaus", "ridges"], p=[0.4, 0.3, 0.22, 0.08]):
        case "peaks":
            return np.exp(rng.uniform(0.5, 3) * image.clip(-1.3, 1.3))
        case "plateaus":
            return np.tanh((image - rng.uniform(-0.4, 0.4)) * draw_log_uniform(rng, 2, 10))
        case "ridges":
            return _blur(np.abs(image), 0.5)
    return image


def _label_cells(rng: Generator, size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distances to the two nearest of `count` random points, and the nearest one."""
    points = rng.uniform(0, size, (3 * count, 2))
    close_pairs = scipy.spatial.KDTree(points).query_pairs(
        rng.uniform(0, 0.5) * size / count**0.5, output_type="ndarray"
    )
    points = np.concatenate([points[:2], np.delete(points, [0, 1, *close_pairs[:, 1]], axis=0)])
    pixels = np.moveaxis(np.indices((size, size)), 0, 2)
    distances, indices = scipy.spatial.KDTree(points[:count]).query(pixels, 2)
    return np.moveaxis(distances, 2, 0), indices[..., 0]


def _splat_points(points: np.ndarray, heights: np.ndarray, size: int) -> Plane:
    """Adds each of (N, 2) `points` to its four nearest pixels, with bilinear weights."""
    corners, image = np.floor(points).astype(int), np.zeros(size * size)
    for offset in np.ndindex(2, 2):
        pixels = corners + offset
        weights = heights * np.prod(1 - np.abs(points - pixels), axis=1)
        is_inside = np.all((pixels >= 0) & (pixels < size), axis=1)
        image += np.bincount(pixels[is_inside] @ [size, 1], weights[is_inside], size * size)
    return image.reshape(size, size).astype(np.float32)


def _blur(image: np.ndarray, width: np.ndarray | float) -> np.ndarray:
    return scipy.ndimage.gaussian_filter(image, width)
