"""Generated scenes that photographs lack: cells, stars, sections, line art, spectra and patterns.

Each generator takes a random generator and a side length, and returns a grey image from 0 to 1.
"""

import string

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import scipy.ndimage
from jaxtyping import Float
from numpy.random import Generator

from jaxsure.simulation.draws import draw_log_uniform, draw_smooth_field

type Plane = Float[np.ndarray, "size size"]


def draw_cells(rng: Generator, size: int) -> Plane:
    """Nuclei, membranes, filaments and spots on a dark background, under a microscope's blur."""
    parts = (_draw_nuclei, _draw_membranes, _draw_filaments, _draw_spots)
    indices = rng.choice(len(parts), rng.integers(1, 4), replace=False)
    image = sum(
        draw_log_uniform(rng, 0.15, 1) * normalise_range(parts[index](rng, size))
        for index in indices
    )
    grain = draw_smooth_field(rng, (size, size), draw_log_uniform(rng, 0.7, 4))
    grain = rng.uniform(0, 0.4) * grain + rng.uniform(0, 0.8) * draw_smooth_field(
        rng, grain.shape, 30
    )
    image = scipy.ndimage.gaussian_filter(image * np.exp(grain), draw_log_uniform(rng, 0.5, 2.5))
    haze = scipy.ndimage.gaussian_filter(image, draw_log_uniform(rng, 4, 20))
    return normalise_range(image + draw_log_uniform(rng, 0.05, 2) * haze)


def draw_stars(rng: Generator, size: int) -> Plane:
    sky = np.exp(draw_smooth_field(rng, (size, size), draw_log_uniform(rng, 5, 60)))
    points = scipy.ndimage.gaussian_filter(
        _draw_spots(rng, size) ** 3, draw_log_uniform(rng, 0.3, 2.5)
    )
    return normalise_range(
        normalise_range(points) + draw_log_uniform(rng, 0.003, 0.3) * normalise_range(sky)
    )


def draw_line_art(rng: Generator, size: int) -> Plane:
    """Strokes, outlines, rulings and text, with or without anti-aliasing."""
    zoom = int(rng.choice([1, 1, 3]))
    page = PIL.Image.new("L", (size * zoom,) * 2, 255)
    canvas, is_shaded = PIL.ImageDraw.Draw(page), rng.random() < 0.4
    canvas.fontmode = str(rng.choice(["1", "L"]))
    primitives = rng.choice(["line", "ellipse", "rectangle", "text", "ruling"], 2)
    for primitive in rng.choice(primitives, int(draw_log_uniform(rng, 4, 150))):
        ends, ink = rng.uniform(0, size * zoom, (2, 2)), int(rng.integers(200)) * is_shaded
        width, box = zoom * int(rng.choice([1, 1, 1, 2, 4])), np.sort(ends, 0).ravel().tolist()
        if primitive == "text":
            text = "".join(rng.choice(list(string.ascii_letters + " " * 9), 30))
            font = PIL.ImageFont.load_default(zoom * draw_log_uniform(rng, 8, 30))
            canvas.text((ends[0, 0] / 3, ends[0, 1]), text, ink, font)
        elif primitive == "ruling":
            ends[:, rng.integers(2)] = ends[0, 0]
            canvas.line(ends.ravel().tolist(), ink, width)
        elif primitive == "line":
            canvas.line(ends.ravel().tolist(), ink, width)
        else:
            getattr(canvas, primitive)(
                box, int(rng.integers(256)) if is_shaded else None, ink, width
            )
    return np.asarray(page.reduce(zoom)) / 255


def draw_discs(rng: Generator, size: int) -> Plane:
    """Shaded discs that occlude one another: the dead-leaves model."""
    rows, columns = np.indices((size, size)) / size
    image, tilt = rng.uniform(0, 0.5) * rows, rng.uniform(0, 2)
    for _ in range(int(draw_log_uniform(rng, 3, 200))):
        row_offsets, column_offsets = rows - rng.random(), columns - rng.random()
        shade = rng.random() + tilt * (rng.normal() * row_offsets + rng.normal() * column_offsets)
        image = np.where(
            row_offsets**2 + column_offsets**2 < draw_log_uniform(rng, 0.01, 0.2) ** 2, shade, image
        )
    return normalise_range(scipy.ndimage.gaussian_filter(image, rng.choice([0, 0.5, 1])))


def draw_gratings(rng: Generator, size: int) -> Plane:
    """Patches of stripes and lattices, on another scene."""
    rows, columns = np.indices((size, size)) + rng.uniform(0, 5) * draw_smooth_field(
        rng, (size,) * 2, 40
    )
    waves = [
        np.sin(draw_log_uniform(rng, 0.1, 2.8) * (np.cos(angle) * rows + np.sin(angle) * columns))
        for angle in rng.choice([0, np.pi / 2, *rng.uniform(0, np.pi, 3)], rng.integers(1, 4))
    ]
    mask = draw_smooth_field(rng, (size, size), 40) > rng.uniform(-2, 0.5)
    return normalise_range(
        draw_log_uniform(rng, 0.1, 3) * draw_discs(rng, size) + mask * np.prod(waves, axis=0)
    )


def draw_chart(rng: Generator, size: int) -> Plane:
    """Line art, or a regular pattern of rulings, checks, dots or ramps."""
    if rng.random() < 0.5:
        return draw_line_art(rng, size)
    periods = rng.integers(2, 24, (2, 1, 1)) if rng.random() < 0.5 else rng.integers(2, 24)
    row_offsets, column_offsets = (
        np.indices((size, size)) + rng.integers(24, size=(2, 1, 1))
    ) % periods
    patterns = [
        (row_offsets == 0) | (column_offsets == 0),
        (row_offsets == 0) & (column_offsets == 0),
        row_offsets == 0,
        column_offsets == 0,
        row_offsets == column_offsets,
        (row_offsets < row_offsets.mean()) ^ (column_offsets < column_offsets.mean()),
        (row_offsets * column_offsets) % np.max(periods) == 0,
        row_offsets + rng.uniform(0, 30) * column_offsets,
    ]
    pattern = normalise_range(patterns[rng.integers(len(patterns))].astype(float))
    pattern = pattern if rng.random() < 0.7 else pattern * draw_line_art(rng, size)
    return pattern if rng.random() < 0.5 else 1 - pattern


def draw_spectra(rng: Generator, size: int) -> Plane:
    """One spectrum in each row, mixed from a few with sharp peaks."""
    peaks = rng.exponential(size=(3, size)) * (rng.random((3, size)) < 0.03)
    peaks = scipy.ndimage.gaussian_filter1d(peaks, draw_log_uniform(rng, 0.8, 8))
    concentrations = draw_smooth_field(rng, (size, 3), (draw_log_uniform(rng, 0.1, 20), 0))
    return normalise_range(
        np.exp(rng.uniform(0.05, 0.6) * concentrations) @ (peaks + 0.02 * rng.random())
    )


def draw_section(rng: Generator, size: int) -> Plane:
    """A slice through a head or a limb, in air. Its folds may be as fine as the pixels."""
    zoom = 3 if size < 100 else 2
    fine_size = zoom * size

    def draw_field(low: float, high: float) -> np.ndarray:
        return draw_smooth_field(
            rng,
            (fine_size, fine_size),
            max(fine_size * draw_log_uniform(rng, low, high), 0.6 * zoom),
        )

    axes, centre = rng.uniform(0.2, 0.55) * rng.uniform(0.75, 1, 2), rng.normal(0.5, 0.04, 2)
    offsets = (np.indices((fine_size, fine_size)).T / fine_size - centre) / axes
    radius = np.linalg.norm(offsets, axis=-1) + rng.uniform(0.005, 0.06) * draw_field(0.04, 0.15)
    fluid, grey_matter, white_matter, bone, skin = rng.uniform(0.05, 1, 5) ** [1, 1.5, 1.5, 5, 3]
    grey_matter, white_matter = np.array([grey_matter, white_matter]) * rng.choice(
        [1, rng.uniform(0.1, 0.4)]
    )
    folds = np.abs(draw_field(0.008, 0.04)) + rng.uniform(0, 4) * np.maximum(0.75 - radius, 0)
    image = np.select(
        [folds < rng.uniform(0.05, 0.35), folds < 0.9], [fluid, grey_matter], white_matter
    )
    image[draw_field(0.02, 0.06) > 0.6 + rng.uniform(2, 5) * radius] = fluid
    inner, outer = np.sort(rng.uniform(0.78, 0.97, 2))
    image = np.select([radius > 1, radius > outer, radius > inner], [0, skin, bone], image)
    image *= np.exp(
        rng.uniform(0, 0.15) * draw_field(0.005, 0.03) + rng.uniform(0, 0.3) * draw_field(0.2, 1)
    )
    image = scipy.ndimage.gaussian_filter(image, zoom * rng.choice([0, rng.uniform(0, 0.8)]))
    return normalise_range(image.reshape(size, zoom, size, zoom).mean(axis=(1, 3)))


def draw_grains(rng: Generator, size: int) -> Plane:
    """A factor near 1 that gives a surface the pits and shadows of sand or concrete."""
    pits = rng.exponential(size=(size, size)) * (rng.random((size, size)) < rng.uniform(0.15, 1))
    pits += rng.uniform(0, 1.5) * draw_smooth_field(rng, pits.shape, 0.1) * pits.std()
    pits = scipy.ndimage.gaussian_filter(pits, rng.uniform(0.3, 0.75, 2))
    pits -= rng.choice([0, rng.uniform(0, 0.5)]) * np.roll(pits, rng.integers(-1, 2, 2), (0, 1))
    depth = np.exp(
        rng.uniform(0.08, 0.4) * draw_smooth_field(rng, pits.shape, draw_log_uniform(rng, 5, 50))
    )
    return 1 - draw_log_uniform(rng, 0.04, 0.22) * depth * (pits - pits.mean()) / pits.std()


def _draw_nuclei(rng: Generator, size: int) -> Plane:
    random_field = draw_smooth_field(rng, (size, size), draw_log_uniform(rng, 3, 20))
    return np.clip(
        (random_field - np.quantile(random_field, rng.uniform(0.5, 0.93))) * rng.uniform(1, 10),
        0,
        1,
    )


def _draw_membranes(rng: Generator, size: int) -> Plane:
    random_field = draw_smooth_field(rng, (size, size), draw_log_uniform(rng, 3, 16))
    return np.exp(-(random_field**2) / (np.square(np.gradient(random_field)).sum(axis=0) + 1e-4))


def _draw_filaments(rng: Generator, size: int) -> Plane:
    image, steps = np.zeros((size, size)), np.arange(3 * size)
    heading, spread, bend = (
        rng.uniform(0, np.pi),
        draw_log_uniform(rng, 0.1, 3),
        rng.uniform(0, 0.03),
    )
    for _ in range(int(draw_log_uniform(rng, 10, 300))):
        angles = heading + spread * rng.normal() + bend * np.cumsum(rng.normal(size=len(steps)))
        path = np.cumsum([np.cos(angles), np.sin(angles)], axis=1) / 4 + rng.uniform(
            0, size, (2, 1)
        )
        np.add.at(image, tuple(path.astype(int) % size), rng.exponential())
    return scipy.ndimage.gaussian_filter(image, 0.5)


def _draw_spots(rng: Generator, size: int) -> Plane:
    count, image = int(draw_log_uniform(rng, 10, 2000)), np.zeros((size, size))
    image[*rng.integers(size, size=(2, count))] = rng.exponential(size=count)
    return image


def normalise_range(image: np.ndarray) -> np.ndarray:
    return (image - image.min()) / (np.ptp(image) or 1)


GENERATORS = {
    draw_section: 0.12,
    draw_cells: 0.5,
    draw_stars: 0.07,
    draw_line_art: 0.1,
    draw_discs: 0.1,
    draw_gratings: 0.07,
    draw_spectra: 0.04,
}


def draw_scene(rng: Generator, size: int) -> np.ndarray:
    """Returns a (size, size, 1) scene from 0 to 1, from a randomly chosen generator."""
    draw = list(GENERATORS)[rng.choice(len(GENERATORS), p=list(GENERATORS.values()))]
    return draw(rng, size)[..., None].astype(np.float32)
