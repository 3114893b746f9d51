"""python -m experiments.retention --output=DIR

Simulates photon-counting images of puncta of 3 to 100 photons, and denoises them with default
options. Compares the fraction of the puncta's flux that the output retains with the fraction that
`assess(diagnostics=True)` predicts from one noisy image. The truth is measured against the same
exposure without the puncta's photons, which is denoised independently. Writes retention.md.
"""

import collections
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.ndimage
import scipy.special
from absl import flags
from jaxtyping import Float
from numpy.random import Generator

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment, parse_number_list
from jaxsure.program import Report

PHOTON_COUNTS = (3, 10, 30, 100)
_SPOT_SIGMA = 1.2
_APERTURE_RADIUS, _ANNULUS_RADII = 3.0, (5.0, 8.0)
# Each punctum lies at a random position in a cell of this size, which contains its annulus.
_CELL_SIZE = 24
_GAIN, _PEDESTAL, _READ_SIGMA = 4.0, 100.0, 2.0


class Punctum(NamedTuple):
    """The expected photons, the index of the cell, and the weights that measure the flux in it."""

    photons: int
    cell: tuple[int, slice, slice]
    weights: Float[np.ndarray, "cell cell"]


class Simulation(NamedTuple):
    """A camera's frames, and the part of their signal that is due to the puncta's photons."""

    noisy: Float[np.ndarray, "frames size size"]
    signal: Float[np.ndarray, "frames size size"]
    puncta: list[Punctum]


def define_flags(flag_values: flags.FlagValues) -> None:
    define_integer = functools.partial(flags.DEFINE_integer, flag_values=flag_values)
    define_integer("size", 512, "The height and width of an image.")
    define_integer("images", 2, "The number of images on which the truth is measured.")
    define_integer("frames", 1, "With more than 1, each punctum is in one frame of a movie.")
    flags.DEFINE_list(
        "backgrounds", ["1", "5", "25"], "Mean photons per pixel.", flag_values=flag_values
    )
    flags.DEFINE_string(
        "output", "runs/retention", "The output directory.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    rng, rows = np.random.default_rng(flag_values.seed), []
    shape = flag_values.frames, flag_values.size
    for background in parse_number_list(flag_values, "backgrounds", float):
        simulations = [simulate_puncta(*shape, background, rng) for _ in range(flag_values.images)]
        rows += [{"background": background} | row for row in compare_retention(simulations)]
    protocol.publish_table(pd.DataFrame(rows), Path(flag_values.output, "retention.md"))
    return {"runs": rows}


def simulate_puncta(frame_count: int, size: int, background: float, rng: Generator) -> Simulation:
    """Places one punctum in each cell, in one frame, on a smooth background of this mean."""
    texture = scipy.ndimage.gaussian_filter(rng.standard_normal((size, size)), 12, mode="wrap")
    scene = background * np.exp(0.3 * texture / texture.std())
    expected_photons, puncta = np.zeros((frame_count, size, size)), []
    corners = range(0, size - _CELL_SIZE + 1, _CELL_SIZE)
    edges, (inner_radius, outer_radius) = np.arange(_CELL_SIZE + 1), _ANNULUS_RADII
    for top, left in itertools.product(corners, corners):
        row, column = rng.uniform(outer_radius, _CELL_SIZE - outer_radius, 2)
        photons, frame = int(rng.choice(PHOTON_COUNTS)), int(rng.integers(frame_count))
        cell = frame, slice(top, top + _CELL_SIZE), slice(left, left + _CELL_SIZE)
        marginals = (np.diff(scipy.special.ndtr((edges - x) / _SPOT_SIGMA)) for x in (row, column))
        expected_photons[cell] = photons * np.outer(*marginals)
        distances = np.hypot(edges[:-1, None] + 0.5 - row, edges[:-1] + 0.5 - column)
        aperture = distances <= _APERTURE_RADIUS
        annulus = (inner_radius <= distances) & (distances <= outer_radius)
        puncta.append(Punctum(photons, cell, aperture - annulus * aperture.sum() / annulus.sum()))
    signal = _GAIN * rng.poisson(expected_photons)
    noisy = rng.normal(_PEDESTAL + _GAIN * rng.poisson(scene, signal.shape) + signal, _READ_SIGMA)
    return Simulation(noisy.astype("f4"), signal.astype("f4"), puncta)


def compare_retention(simulations: list[Simulation]) -> list[Report]:
    """Returns the true retention over all simulations, and the prediction from the first one."""
    assessment = jaxsure.assess(simulations[0].noisy, axes="TYX", diagnostics=True)
    curve = assessment.retention[-1]  # For a movie, this is the curve for one-frame events.
    fluxes = collections.defaultdict[int, list[list[float]]](list)
    for index, (noisy, signal, puncta) in enumerate(simulations):
        output = jaxsure.denoise(noisy, axes="TYX") if index else assessment.output
        images = signal, output - jaxsure.denoise(noisy - signal, axes="TYX")
        for photons, cell, weights in puncta:
            fluxes[photons].append([np.vdot(weights, image[cell]) for image in images])
    rows = []
    for photons in PHOTON_COUNTS:
        true_fluxes, output_fluxes = np.transpose(fluxes[photons])
        ratio = output_fluxes.sum() / true_fluxes.sum()
        deviation = np.std(output_fluxes - ratio * true_fluxes, ddof=1)
        rows.append(
            {
                "photons": photons,
                "true, %": 100 * ratio,
                "standard error": 100 * deviation * np.sqrt(len(true_fluxes)) / true_fluxes.sum(),
                "predicted, %": 100 * curve.interpolate(_GAIN * photons),
            }
        )
    return rows


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
