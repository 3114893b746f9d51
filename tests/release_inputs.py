"""The inputs from which earlier releases wrote the files in `tests/data`. They must not change."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxsure
from jaxsure.noise.models.distributions import EstimatedVariance
from jaxsure.reconstruction.operators.imaging import Pixels
from jaxsure.reconstruction.operators.random import CodedDiffraction, FastJL, Hadamard
from jaxsure.reconstruction.solvers.recovery import SolverConfig
from tests.helpers import add_white_noise, make_scene

DATA_DIRECTORY = Path(__file__).parent / "data"
FORMAT_1_IMAGE = np.sin(np.arange(96.0) ** 2).reshape(8, 12).astype(np.float32)
# The other constants are the inputs of release 0.4.0.
RELEASE_DIRECTORY = DATA_DIRECTORY / "release_0_4_0"
SIGMA = 10.0
WINDOW_FRAME_COUNT = 20
NETWORK = jaxsure.DnCNN(2, 6, "silu")
# The noise is given, so that no fixture depends on the bundled noise estimator.
DENOISER_OPTIONS: dict[str, Any] = {
    "noise": jaxsure.Gaussian(SIGMA),
    "trust_sigma": True,
    "steps": 8,
    "recipe": jaxsure.Recipe(NETWORK, batch_size=2, patch_size=16),
    "progress": False,
}
LDAMP_OPTIONS: dict[str, Any] = {
    "steps": 10,
    "plan": jaxsure.LDAMP(2, shared=False),
    "recipe": jaxsure.Recipe(NETWORK, optimizer="adam", batch_size=2, patch_size=16),
    "progress": False,
}


def make_release_0_3_1_input(kind: str, seed: int) -> np.ndarray:
    """Returns an image that release 0.3.1 trained on (seeds 0 to 3) or denoised (seed 9)."""
    clean = make_scene(seed, (96, 96))
    if kind == "shot":
        return 4.0 * np.random.default_rng(seed).poisson((clean - 60) / 4).astype("f4") + 100
    return add_white_noise(
        np.dstack([clean, 0.9 * clean, clean + 20]) if kind == "colour" else clean, seed
    )


def make_noisy_frames(frame_count: int, side_length: int) -> np.ndarray:
    """Returns (frame_count, side_length, side_length) copies of a ramp with noise of `SIGMA`.

    Only exactly rounded arithmetic follows the frozen `RandomState` stream, because checkpoints
    and window files are identified by a hash of these values.
    """
    rows, columns = np.indices((side_length, side_length))
    noise = np.random.RandomState(0).standard_normal((frame_count, side_length, side_length))
    return np.round(80 + rows + 30 * (columns > side_length // 2) + SIGMA * noise).astype("f4")


def make_sensor_arguments() -> dict[str, Any]:
    """Returns the arguments of `train` for a blur whose PSF has a pedestal."""
    psf = np.pad(np.outer([1.0, 2, 1], [1.0, 2, 1]), 3) + 0.125
    return {"noisy": make_noisy_frames(1, 48)[0], "sensor": "blur", "psf": psf, "steps": 4}


def identity(x: Any) -> Any:
    return x


def make_plan_values() -> list[Any]:
    """Returns an instance of each built-in class that a checkpoint's plan can contain."""
    first, second, third = (np.full((3, 3), value, np.float32) for value in (1, 2, 3))
    shape = (3, 3)
    return [
        jaxsure.UNet(4, 3, 1),
        jaxsure.DnCNN(2, 4, "silu", True),
        jaxsure.Hourglass(4, 2),
        jaxsure.Mixture(jaxsure.InformedUNet(4, 1), jaxsure.Hollow(4, 1, (0, 2), True)),
        jaxsure.Function(identity, identity, 2, True),
        jaxsure.SURE(),
        jaxsure.GSURE(),
        jaxsure.MSE(),
        jaxsure.DIP(),
        jaxsure.UNSURE(0.1),
        jaxsure.R2R(0.4),
        jaxsure.Splitting(0.3),
        jaxsure.Equivariant(1.5),
        jaxsure.ClosedForm(),
        jaxsure.Exact(3),
        jaxsure.Probing(4),
        jaxsure.HutchPlusPlus(6),
        jaxsure.MonteCarlo(2, epsilon=0.01),
        SolverConfig(5, 2, jaxsure.Hutchinson(3)),
        jaxsure.Correlated(jaxsure.Gaussian(2.0), first),
        jaxsure.PoissonGaussian(2.0, 3.0),
        jaxsure.VarianceMap(first),
        EstimatedVariance(first),
        jaxsure.VarianceCurve(first, second, third),
        jaxsure.Design("blockwise", (8, 12), 0.5, 3, 4, True),
        jaxsure.Dense(shape, first),
        jaxsure.Blockwise(shape, first),
        jaxsure.LinearFunction(shape, identity),
        jaxsure.Coils(shape, first),
        jaxsure.Blur(shape, first, True),
        jaxsure.Radon(shape, first),
        Pixels(shape),
        FastJL(shape, first, second),
        Hadamard(shape, first, second, third),
        CodedDiffraction(shape, first, second),
    ]
