"""CAREamics Noise2Void, on a small network, with a time limit."""

import tempfile
from typing import Any

import numpy as np
from careamics import CAREamist
from careamics.config import create_advanced_n2v_config

from experiments.peers import serve_request


def run(
    train: np.ndarray, seconds: float, seed: int, mask_size: int, **test_images: np.ndarray
) -> dict[str, Any]:
    """`mask_size` is the side length of StructN2V's square mask, or 1 for plain Noise2Void."""
    # Masking fifty times CAREamics' default fraction of pixels converges several times faster.
    masking: dict[str, Any] = {"masked_pixel_percentage": 10.0}
    if mask_size > 1:
        masking = {"masked_pixel_percentage": 0.6, "roi_size": 21}
        masking |= {"struct_n2v_axes": "square", "struct_n2v_span": mask_size}
    config = create_advanced_n2v_config(
        experiment_name="peer",
        data_type="array",
        axes="SYX",
        patch_size=(64, 64),
        batch_size=4,
        num_epochs=10**6,
        num_workers=0,
        trainer_params={"max_time": {"seconds": seconds}},
        model_params={"num_channels_init": 16, "use_batch_norm": False},
        optimizer_params={"lr": 2e-3},
        seed=seed + 1,
        **masking,
    )
    with tempfile.TemporaryDirectory() as work_directory:
        careamist = CAREamist(config, work_dir=work_directory, enable_progress_bar=False)
        careamist.train(train_data=train.astype(np.float32))
        return {
            name: np.squeeze(careamist.predict(image[None].astype(np.float32))[0])
            for name, image in test_images.items()
        }


if __name__ == "__main__":
    serve_request(run)
