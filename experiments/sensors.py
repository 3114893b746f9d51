"""python -m experiments.sensors --data=DIR --test=DIR [--peer_python=PYTHON] --output=DIR

Reconstructs MRI, blur, CT, missing pixels and block measurements with default options, and compares
each with the plain inverse and a classical method. --data contains brain.npz, shake_kernels.npz,
tooth.h5 and block_matrices.npz, and --test clean grey images with values from 0 to 255. Writes
sensors.md and sensors.png.
"""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from types import EllipsisType
from typing import Any, NamedTuple

import einops
import numpy as np
import pandas as pd
import scipy.ndimage
import skimage.restoration
import skimage.transform
from absl import flags
from jaxtyping import Float

import jaxsure
from experiments import protocol, timing
from experiments.runs import get_run_path, launch_experiment, run_sweep
from jaxsure.api.progress import compute_psnr
from jaxsure.errors import require_choice
from jaxsure.io.instruments import read_data_exchange
from jaxsure.program import Report, get_required_path
from jaxsure.reconstruction.operators import stack_real_imaginary
from jaxsure.reconstruction.operators.imaging import compute_centred_fft

DEFAULT_CASES = ("lines", "points", "shake", "shake_borders", "tooth", "missing")
BLOCK_CASES = ("rate_10", "rate_25", "rate_30")
SHAKE_SIGMA = 2.55
MISSING_FRACTION = 0.6
BLOCK_SIZE = 33
# sigpy's penalty weight, which is close to the best against the truth for both masks.
WAVELET_WEIGHT = 0.09
# The brain is scored where its root sum of squares exceeds this.
BRAIN_THRESHOLD = 20
TOOTH_AXIS_COLUMN = 295
TOOTH_VIEW_STRIDE = 8
TOOTH_SCORED_RADIUS = 126


class Case(NamedTuple):
    """One reconstruction problem with a reference.

    Attributes:
      truth: The reference image.
      scored_region: The index of the pixels that count towards the PSNR.
      data: The first argument of `reconstruct`.
      options: Its keyword arguments.
      baseline: The plain inverse.
      run_classical: Returns a classical method's reconstruction.
    """

    truth: Float[np.ndarray, "height width"]
    scored_region: np.ndarray | tuple[slice, ...] | EllipsisType
    data: np.ndarray | jaxsure.Measurements
    options: dict[str, Any]
    baseline: Float[np.ndarray, "height width"]
    run_classical: Callable[[], np.ndarray] | None = None

    def score_psnr(self, image: np.ndarray) -> float:
        mse = np.mean((image - self.truth)[self.scored_region] ** 2)
        return compute_psnr(float(mse), protocol.PEAK)


def define_flags(flag_values: flags.FlagValues) -> None:
    define_string = functools.partial(flags.DEFINE_string, flag_values=flag_values)
    define_integer = functools.partial(flags.DEFINE_integer, flag_values=flag_values)
    define_string("data", None, "The directory of sensor data.")
    define_string("test", None, "A directory of clean grey images.")
    define_integer("images", 7, "The number of test images to use.")
    flags.DEFINE_list(
        "cases",
        list(DEFAULT_CASES),
        f"The cases to run, from the default ones and {', '.join(BLOCK_CASES)}.",
        flag_values=flag_values,
    )
    define_integer("adapt", 0, "Seconds of adaptation to each case.")
    define_string("peer_python", None, "An interpreter that has sigpy.")
    define_string("output", "runs/sensors", "The output directory.")


def run(flag_values: flags.FlagValues) -> Report:
    tasks, previews = [], []
    for name in flag_values.cases:
        require_choice("case", name, DEFAULT_CASES + BLOCK_CASES)
        for index, case in enumerate(create_cases(flag_values, name)):
            settings = {
                "case": name,
                "image": index,
                "seed": flag_values.seed,
                "adapt": flag_values.adapt,
                "weights": protocol.hash_bundled_weights(),
            }
            path = get_run_path(flag_values, settings, ".npy")
            tasks.append((settings, functools.partial(_run_case, flag_values, case, path)))
            if index == 0:
                previews.append((name, case, path))
    rows = run_sweep(flag_values, tasks)
    table = pd.DataFrame(rows).drop(columns=["image", "seed", "adapt", "weights"])
    means = table.groupby("case", sort=False).mean().reset_index()
    protocol.publish_table(means, Path(flag_values.output, "sensors.md"))
    baselines, results = {}, {}
    for name, case, path in previews:
        baselines[name] = case.baseline
        results[f"{case.score_psnr(np.load(path)):.2f} dB"] = np.load(path)
    protocol.save_image_grid([baselines, results], Path(flag_values.output, "sensors.png"))
    return {"runs": rows}


def _run_case(flag_values: flags.FlagValues, case: Case, output_path: Path) -> Report:
    start_time = time.monotonic()
    result = jaxsure.reconstruct(
        case.data, seed=flag_values.seed, seconds=flag_values.adapt, **case.options
    )
    image = result.images.reshape(case.truth.shape)
    end_time = time.monotonic()
    np.save(output_path, image)
    classical = case.run_classical() if case.run_classical else None
    return {
        "plain, dB": case.score_psnr(case.baseline),
        "classical, dB": None if classical is None else case.score_psnr(classical),
        "classical, s": None if classical is None else time.monotonic() - end_time,
        "jaxsure, dB": case.score_psnr(image),
        "jaxsure, s": end_time - start_time,
    }


def create_cases(flag_values: flags.FlagValues, name: str) -> list[Case]:
    """Returns the problems of one row of the table."""
    directory = get_required_path(flag_values, "data")
    if name in ("lines", "points"):
        return [create_brain_case(directory, name, flag_values.peer_python)]
    if name == "tooth":
        return [_create_tooth_case(directory)]
    images = protocol.load_clean_images(get_required_path(flag_values, "test"))
    images = [image[..., 0] for image in images[: flag_values.images]]
    rng = np.random.default_rng(flag_values.seed)
    if name == "missing":
        return [_create_inpainting_case(image, rng) for image in images]
    if name in BLOCK_CASES:
        matrix = np.load(directory / "block_matrices.npz")[name]
        return [_create_block_case(image, matrix) for image in images]
    psf = np.load(directory / "shake_kernels.npz")["kernel_2"]
    return [_create_shake_case(image, psf, name == "shake", rng) for image in images]


def create_brain_case(directory: Path, mask_name: str, peer_python: str | None = None) -> Case:
    """Returns the 8-coil brain, undersampled by the mask "lines" or "points"."""
    arrays = np.load(directory / "brain.npz")
    kspace = arrays["kspace"] * arrays[mask_name]
    truth = np.linalg.norm(compute_centred_fft(arrays["kspace"], inverse=True), axis=0)
    zero_filled = np.linalg.norm(compute_centred_fft(kspace, inverse=True), axis=0)

    def run_sigpy() -> np.ndarray:
        assert peer_python
        result = timing.run_peer(peer_python, "l1_wavelet", kspace=kspace, weight=WAVELET_WEIGHT)
        # The images are only comparable if both libraries use the same k-space convention.
        predicted = jaxsure.Coils(truth.shape, result["maps"])(result["image"])
        expected = stack_real_imaginary(result["kspace"].ravel())
        np.testing.assert_allclose(predicted, expected, atol=0.05)
        return np.abs(result["image"])

    run_classical = run_sigpy if peer_python else None
    region = truth > BRAIN_THRESHOLD
    return Case(truth, region, kspace, {"sensor": "mri"}, zero_filled, run_classical)


def _create_block_case(image: np.ndarray, matrix: np.ndarray) -> Case:
    """The image is zero-padded to whole blocks, and the padding is not scored."""
    padded = np.pad(image, [(0, -size % BLOCK_SIZE) for size in image.shape])
    y = einops.rearrange(padded, "(i h) (j w) -> i j (h w)", h=BLOCK_SIZE, w=BLOCK_SIZE) @ matrix.T
    least_squares = einops.rearrange(
        y @ np.linalg.pinv(matrix).T, "i j (h w) -> (i h) (j w)", h=BLOCK_SIZE
    )
    measured = jaxsure.Measurements.from_matrix(y.reshape(-1, len(matrix)), matrix, padded.shape)
    return Case(padded, np.s_[: len(image), : image.shape[1]], measured, {}, least_squares)


def _create_tooth_case(directory: Path) -> Case:
    rows, all_angles = read_data_exchange(directory / "tooth.h5")
    assert all_angles is not None
    counts, flats, darks = rows[0]
    all_views = -np.log((counts - darks.mean(0)) / (flats.mean(0) - darks.mean(0)))
    all_views = all_views[:, TOOTH_AXIS_COLUMN - 256 : TOOTH_AXIS_COLUMN + 256]
    all_views = all_views.reshape(-1, 256, 2).mean(axis=2)
    all_views *= protocol.PEAK / skimage.transform.iradon(all_views.T, all_angles).max()
    truth = skimage.transform.iradon(all_views.T, all_angles)
    sinogram, angles = all_views[::TOOTH_VIEW_STRIDE], all_angles[::TOOTH_VIEW_STRIDE]
    region = np.hypot(*(np.indices(truth.shape) - 128)) <= TOOTH_SCORED_RADIUS

    def run_sart() -> np.ndarray:
        image = None
        for _ in range(10):
            image = skimage.transform.iradon_sart(
                sinogram.T, angles, image, clip=(0, protocol.PEAK)
            )
        return np.asarray(image)

    baseline = skimage.transform.iradon(sinogram.T, angles)
    return Case(truth, region, sinogram, {"sensor": "ct", "angles": angles}, baseline, run_sart)


def _create_shake_case(
    image: np.ndarray, psf: np.ndarray, is_periodic: bool, rng: np.random.Generator
) -> Case:
    """For real boundaries, the frame is cropped from inside the blurred image."""
    blurred = scipy.ndimage.convolve(image, psf / psf.sum(), mode="wrap")
    blurred = blurred + rng.normal(0, SHAKE_SIGMA, image.shape)
    if not is_periodic:
        frame = np.s_[len(psf) : -len(psf), len(psf) : -len(psf)]
        image, blurred = image[frame], blurred[frame]

    def run_wiener() -> np.ndarray:
        """Uses the regularisation weight that is best against the truth."""
        candidates = [
            skimage.restoration.wiener(blurred, psf, balance, clip=False)
            for balance in np.geomspace(1e-3, 1, 13)
        ]
        return min(candidates, key=lambda candidate: np.mean((candidate - image) ** 2))

    options = {"sensor": "blur", "psf": psf, "boundary": "periodic" if is_periodic else "real"}
    return Case(image, ..., blurred, options, blurred, run_wiener)


def _create_inpainting_case(image: np.ndarray, rng: np.random.Generator) -> Case:
    is_missing = rng.random(image.shape) < MISSING_FRACTION
    zero_filled = np.where(is_missing, 0, image)
    inpaint = functools.partial(skimage.restoration.inpaint_biharmonic, zero_filled, is_missing)
    masked = np.where(is_missing, np.nan, image)
    return Case(image, ..., masked, {"sensor": "mask"}, zero_filled, inpaint)


if __name__ == "__main__":
    launch_experiment(__doc__, define_flags, run)
