"""The study of LDAMP: training on compressive measurements, and reconstructing the test images."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from jaxsure.ablation.config import AblationConfig
from jaxsure.ablation.data import AblationData, Image, compute_mean_psnr
from jaxsure.ablation.grid import Cell
from jaxsure.ablation.sweep import Record
from jaxsure.api.ldamp_training import train_ldamp
from jaxsure.api.measurement import measure
from jaxsure.api.reconstruction import reconstruct
from jaxsure.data.samples import crop_center
from jaxsure.errors import DivergedError, JaxsureError
from jaxsure.reconstruction.operators.designs import Design
from jaxsure.reconstruction.operators.measurements import Measurements
from jaxsure.training.ldamp import LDAMP


def check_ldamp_inputs(config: AblationConfig, data: AblationData) -> None:
    """Raises JaxsureError, before any run starts, if the images cannot be measured."""
    if data.channel_count != 1:
        raise JaxsureError(f"the study ldamp needs grey images, not {data.channel_count} channels")
    for name, images in (("train", data.train), ("test", data.test)):
        shape = _crop_images(images, config.crop, name).shape[1:]
    for rate in config.rates:
        Design(config.operator, shape, rate=rate)


def measure_ldamp(
    config: AblationConfig, data: AblationData, cell: Cell, seed: int, seconds: float | None
) -> Record:
    """Returns the test PSNR after training for `seconds`, or else for the configured steps.

    The reported time includes the solver's passes over the training set, and compilation.
    """

    def measure_images(images: np.ndarray, seed: int) -> Measurements:
        condition = cell.condition
        measurements = measure(
            images, config.operator, rate=condition.rate, sigma=condition.sigma, seed=seed
        )
        # Only a loss on measurements is given their noise level.
        sigma = measurements.sigma if cell.loss.on_measurements else None
        return dataclasses.replace(measurements, sigma=sigma)

    train_images = _crop_images(data.train, config.crop, "train")
    test_images = _crop_images(data.test, config.crop, "test")
    measurements = measure_images(train_images, config.seed)
    steps = config.steps if seconds is None else None
    start_time = time.monotonic()
    try:
        model = train_ldamp(
            measurements,
            seconds=seconds,
            steps=steps,
            seed=seed,
            plan=LDAMP(config.layers, loss=cell.loss),
            recipe=cell.recipe,
            solver=config.solver,
            clean=train_images if cell.loss.supervised else None,
            progress=False,
        )
        elapsed_seconds = time.monotonic() - start_time
        result = reconstruct(
            measure_images(test_images, (config.seed + 1) % 2**31),
            model,
            seed=seed,
            solver=config.solver,
            iterations=config.layers,
            progress=False,
        )
    except DivergedError as error:  # A run that diverges is a result.
        elapsed_seconds = time.monotonic() - start_time
        return {"steps": steps, "seconds": elapsed_seconds, "psnr": None, "failure": str(error)}
    psnr = compute_mean_psnr(list(result.images), list(test_images))
    return {"steps": steps, "seconds": elapsed_seconds, "psnr": psnr, "failure": None}


def _crop_images(images: Sequence[Image], size: int, name: str) -> np.ndarray:
    """Returns the (count, size, size) centres of grey images."""
    subject = f"for crop={size}, an image of {name}"
    return np.stack([crop_center(x[None], (size, size), subject)[0, ..., 0] for x in images])
