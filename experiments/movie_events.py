"""python -m experiments.movie_events --output=DIR

Denoises simulated photon-counting movies by default, with neighbouring frames and without:
moving particles, cells with one-frame spikes, and phase-stepped fringes. Writes movie_events.md,
with the RMSE and the fraction of the events' flux that the output contains.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy.ndimage
from absl import flags
from numpy.random import Generator

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment
from jaxsure.program import Report

_FRAME_SIZE = 64
_ROWS, _COLUMNS = np.indices((_FRAME_SIZE, _FRAME_SIZE))

# The expected photons of the background and of the events, and the aperture that measures flux.
type Movie = tuple[np.ndarray, np.ndarray, np.ndarray]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "output", "runs/movie_events", "The output directory.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    simulators = {
        "Moving particles": _simulate_particles,
        "One-frame spikes": _simulate_spikes,
        "Four phase steps": _simulate_fringes,
    }
    rows = []
    for name, simulate in simulators.items():
        rng = np.random.default_rng(0)
        background, events, aperture = simulate(rng)
        clean = background + events
        noisy = rng.poisson(clean).astype(np.float32)
        outputs = {
            "Input": noisy,
            "Frames alone": jaxsure.denoise(noisy, axes="NYX"),
            "With neighbours": jaxsure.denoise(noisy, axes="TYX"),
        }
        rows += [
            {
                "movie": name,
                "output": method,
                "RMSE": float(np.sqrt(np.mean((output - clean) ** 2))),
                "flux": float((output - background)[aperture].sum() / events[aperture].sum()),
            }
            for method, output in outputs.items()
        ]
    protocol.publish_table(pd.DataFrame(rows), Path(flag_values.output, "movie_events.md"))
    return {"runs": rows}


def _simulate_texture(rng: Generator) -> np.ndarray:
    """A smooth random field of unit variance."""
    field = scipy.ndimage.gaussian_filter(rng.standard_normal((_FRAME_SIZE, _FRAME_SIZE)), 2)
    return field / field.std()


def _simulate_particles(rng: Generator) -> Movie:
    """Four Gaussian spots of 400 photons and 1 pixel, at new positions in each of 24 frames."""
    rows, columns = rng.uniform(5, _FRAME_SIZE - 5, (2, 24, 4, 1, 1))
    squared_distances = (_ROWS - rows) ** 2 + (_COLUMNS - columns) ** 2
    spots = 400 / (2 * np.pi) * np.exp(-squared_distances / 2).sum(axis=1)
    return 50 + 10 * _simulate_texture(rng), spots, spots > 0.5


def _simulate_spikes(rng: Generator) -> Movie:
    """Nine cells of radius 6 at 200 photons, each 10% brighter in 5% of 60 frames."""
    rows, columns = 11 + 21 * np.indices((3, 3)).reshape(2, -1, 1, 1)
    cells = np.hypot(_ROWS - rows, _COLUMNS - columns) <= 6
    spikes = np.tensordot(20.0 * (rng.random((60, len(cells))) < 0.05), cells, 1)
    return np.where(cells.any(axis=0), 200, 100 + 10 * _simulate_texture(rng)), spikes, spikes > 0


def _simulate_fringes(rng: Generator) -> Movie:
    """Fringes of 80 photons on 110, with a period of 16 pixels. The aperture is their maxima."""
    phases = rng.uniform(0, 2 * np.pi) + np.pi / 2 * np.arange(4)[:, None, None]
    fringes = 80 * np.cos(2 * np.pi * _COLUMNS / 16 + phases)
    return np.full((_FRAME_SIZE, _FRAME_SIZE), 110.0), fringes, fringes > 0


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
