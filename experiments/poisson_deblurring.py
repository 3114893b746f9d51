"""python -m experiments.poisson_deblurring --data=DIR [--output=DIR]

Deblurs photon counts with no settings, beside Richardson–Lucy at the iteration that is best against
the truth. --data holds fmd/reference (fluorescence images averaged from many captures), set12 and
cases/blur_stars.npz. Writes poisson_deblurring.md and poisson_deblurring.png.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.signal
from absl import flags
from jaxtyping import Float

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment
from jaxsure.api.progress import compute_psnr
from jaxsure.program import Report, get_required_path

type Image = Float[np.ndarray, "height width"]

FRAME_SIZE = 128
PSF_SIZE = 15
PSF_SIGMA = 1.5
# In photons: the brightest pixel of a scene, and a uniform background.
PEAK_COUNTS = (50, 1000)
BACKGROUND_COUNT = 1
MAX_RICHARDSON_LUCY_STEPS = 400


class Case(NamedTuple):
    name: str
    truth: Image
    counts: Image
    psf: Image

    def score_psnr(self, image: Image) -> float:
        return compute_psnr(float(np.mean((image - self.truth) ** 2)), float(self.truth.max()))


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("data", None, "The directory of data sets.", flag_values=flag_values)
    flags.DEFINE_integer("images", 4, "Use this many images of each set.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/poisson_deblurring", "The output directory.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    rows = []
    previews: dict[str, np.ndarray] = {}
    for case in _generate_cases(flag_values):
        image = jaxsure.reconstruct(
            case.counts, sensor="blur", psf=case.psf, seed=flag_values.seed
        ).images
        classical = max(iterate_richardson_lucy(case.counts, case.psf), key=case.score_psnr)
        rows.append(
            {
                "case": case.name,
                "input, dB": case.score_psnr(case.counts),
                "Richardson–Lucy, dB": case.score_psnr(classical),
                "jaxsure, dB": case.score_psnr(image),
                "negative pixels": int(np.count_nonzero(image < 0)),
            }
        )
        images = np.stack([case.counts, classical, image]) / case.truth.max()
        previews.setdefault(case.name, protocol.PEAK * np.sqrt(images.clip(0)))
    means = pd.DataFrame(rows).groupby("case", sort=False).mean().reset_index()
    protocol.publish_table(means, Path(flag_values.output, "poisson_deblurring.md"))
    grid = [
        {f"{name}\n{title}": images[index] for name, images in previews.items()}
        for index, title in enumerate(("input", "R–L", "jaxsure"))
    ]
    protocol.save_image_grid(grid, Path(flag_values.output, "poisson_deblurring.png"))
    return {"runs": rows}


def iterate_richardson_lucy(counts: Image, psf: Image) -> Iterator[Image]:
    """Yields each iterate. Like jaxsure, it solves for the margin outside the frame too."""
    margin = len(psf) // 2
    mirrored = psf[::-1, ::-1]
    estimate = np.pad(np.maximum(counts, 0.1 * counts.mean()), margin, "edge").astype(float)
    sensitivity = np.maximum(scipy.signal.fftconvolve(np.ones(counts.shape), mirrored), 1e-6)
    # A noisy start would stay in the result, so the counts are smoothed once.
    estimate = scipy.signal.fftconvolve(np.pad(estimate, margin, "edge"), psf, "valid")
    for _ in range(MAX_RICHARDSON_LUCY_STEPS):
        expected = np.maximum(scipy.signal.fftconvolve(estimate, psf, "valid"), 1e-9)
        correction = scipy.signal.fftconvolve(counts / expected, mirrored) / sensitivity
        estimate = estimate * np.maximum(correction, 0)
        yield estimate[margin:-margin, margin:-margin]


def _generate_cases(flag_values: flags.FlagValues) -> Iterator[Case]:
    directory = get_required_path(flag_values, "data")
    rng = np.random.default_rng(flag_values.seed)
    profile = scipy.signal.windows.gaussian(PSF_SIZE, PSF_SIGMA)
    psf = np.outer(profile, profile) / profile.sum() ** 2
    margin = PSF_SIZE // 2
    for name, subdirectory in (("Fluorescence", "fmd/reference"), ("Set12", "set12")):
        images = protocol.load_clean_images(directory / subdirectory)
        # The fluorescence set has several copies of each reference.
        images = list({image.tobytes(): image[..., 0] for image in images}.values())
        for peak in PEAK_COUNTS:
            for image in images[: flag_values.images]:
                top, left = (np.array(image.shape) - FRAME_SIZE) // 2 - margin
                size = FRAME_SIZE + 2 * margin
                scene = image[top : top + size, left : left + size].astype(float)
                scene = scene * peak / scene.max() + BACKGROUND_COUNT
                counts = rng.poisson(scipy.signal.convolve2d(scene, psf, "valid"))
                truth = scene[margin:-margin, margin:-margin]
                yield Case(f"{name}, peak {peak}", truth, counts.astype(np.float32), psf)
    stars = np.load(directory / "cases" / "blur_stars.npz")
    yield Case("Stars", stars["truth"], stars["blurred"], stars["psf"] / stars["psf"].sum())


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
