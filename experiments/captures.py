"""python -m experiments.captures --data=DIR --output=DIR

Reconstructs real captures that have no reference, and draws each beside a classical inverse. --data
holds undersampled_kspace.npy, lensless_capture.tif, lensless_psf.tif and single_pixel.npz. Writes
captures.png.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import skimage.restoration
import skimage.transform
from absl import flags

import jaxsure
from experiments import protocol
from experiments.runs import launch_experiment
from jaxsure.io.instruments import read_array
from jaxsure.program import Report, get_required_path
from jaxsure.reconstruction.operators.imaging import compute_centred_fft

# The lensless camera's pixels are far finer than its resolution, so they are binned by this factor.
_BINNING = 8
# A corner that no light reaches, which gives the sensor's black level.
_DARK_CORNER = np.s_[5:15, 5:15]


def define_flags(flag_values: flags.FlagValues) -> None:
    flags.DEFINE_string("data", None, "The directory of sensor data.", flag_values=flag_values)
    flags.DEFINE_string(
        "output", "runs/captures", "The directory for results.", flag_values=flag_values
    )


def run(flag_values: flags.FlagValues) -> Report:
    baselines, results, report = {}, {}, {}
    for name, baseline, data, options in _load_captures(get_required_path(flag_values, "data")):
        start = time.monotonic()
        result = jaxsure.reconstruct(data, seed=flag_values.seed, **options)
        seconds, error = time.monotonic() - start, np.mean(result.held_out_error or np.nan)
        report[name] = {"solver": result.solver, "seconds": seconds, "held_out_error": float(error)}
        baselines[name] = _stretch_contrast(baseline)
        results[f"{result.solver}, {seconds:.0f} s"] = _stretch_contrast(
            result.images.reshape(baseline.shape)
        )
    protocol.save_image_grid([baselines, results], Path(flag_values.output, "captures.png"))
    return report


def _load_captures(
    directory: Path,
) -> Iterator[tuple[str, np.ndarray, np.ndarray | jaxsure.Measurements, dict[str, Any]]]:
    """Yields each capture's name, its classical inverse, and the arguments of `reconstruct`."""
    kspace = np.load(directory / "undersampled_kspace.npy")
    yield (
        "K-space",
        np.linalg.norm(compute_centred_fft(kspace, True), axis=0),
        kspace,
        {"sensor": "mri"},
    )

    capture, psf = (read_array(directory / f"lensless_{name}.tif") for name in ("capture", "psf"))
    capture, psf = (
        skimage.transform.downscale_local_mean(x - psf[_DARK_CORNER].mean(), _BINNING)
        for x in (capture, psf)
    )
    baseline = skimage.restoration.wiener(capture, psf / psf.sum(), 0.01, clip=False)
    yield "Lensless", baseline, capture, {"sensor": "blur", "psf": psf}

    stored = np.load(directory / "single_pixel.npz")
    baseline = np.linalg.lstsq(stored["A"], stored["y"][0])[0].reshape(32, 32)
    yield (
        "Single pixel",
        baseline,
        jaxsure.Measurements.from_matrix(stored["y"], stored["A"]),
        {"seconds": 0},
    )


def _stretch_contrast(image: np.ndarray) -> np.ndarray:
    low, high = np.quantile(image, (0.01, 0.998))
    return protocol.PEAK * (image - low) / (high - low)


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
