"""The stored model behind the `model` fixture. `python -m tests.small_model` retrains it."""

from pathlib import Path

import numpy as np

import jaxsure
from tests.helpers import SIGMA, SMALL, add_white_noise, make_scene

PATH = Path(__file__).parent / "data" / "small_unet.safetensors"


def make_training_images():
    return np.stack([add_white_noise(make_scene(seed), seed) for seed in range(24)])


if __name__ == "__main__":
    model = jaxsure.train(make_training_images(), SIGMA, steps=400, recipe=SMALL)
    PATH.unlink(missing_ok=True)
    jaxsure.save_model(model, PATH)
