"""deepinv's SURE and R2R losses on a small DnCNN, which in minutes beats its full-size networks."""

import math
import time
from typing import Any

import deepinv
import numpy as np
import torch

from experiments.peers import serve_request

_PEAK, _PATCH_SIZE, _BATCH_SIZE = 255, 40, 4
# Layers, learning rate and R2R's alpha, for runs of up to a minute and for longer ones.
_SHORT_RUN, _LONG_RUN = (5, 3e-3, 0.2), (7, 2e-3, 0.15)


def run(
    train: np.ndarray,
    sigma: float,
    loss: str,
    bfloat16: bool,
    seconds: float,
    seed: int,
    **test_images: np.ndarray,
) -> dict[str, Any]:
    torch.manual_seed(seed)
    rng, images = np.random.default_rng(seed), torch.tensor(train / _PEAK, dtype=torch.float32)
    physics = deepinv.physics.Denoising(deepinv.physics.GaussianNoise(sigma / _PEAK))
    depth, rate, alpha = _SHORT_RUN if seconds <= 60 else _LONG_RUN
    network = deepinv.models.DnCNN(1, 1, depth=depth, nf=32, pretrained=None)
    # PyTorch's initialisation with a zero output layer converges far faster than deepinv's.
    for layer in (network.in_conv, *network.conv_list):
        layer.reset_parameters()
    torch.nn.init.zeros_(network.out_conv.weight)
    model = deepinv.models.ArtifactRemoval(network).to(memory_format=torch.channels_last)
    criterion = deepinv.loss.SureGaussianLoss(sigma / _PEAK)
    if loss == "r2r":
        criterion = deepinv.loss.R2RLoss(alpha=alpha)
    model = criterion.adapt_model(model)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99))

    def sample_patch() -> torch.Tensor:
        index, row, column = rng.integers(
            np.array(images.shape) - (0, _PATCH_SIZE - 1, _PATCH_SIZE - 1)
        )
        patch = images[index, None, row : row + _PATCH_SIZE, column : column + _PATCH_SIZE]
        return torch.rot90(
            patch.flip(-1) if rng.integers(2) else patch, int(rng.integers(4)), (1, 2)
        )

    start = time.monotonic()
    while (progress := (time.monotonic() - start) / seconds) < 1:
        rate_scale = min(progress / 0.03 + 0.01, 1) * math.cos(progress * math.pi / 2) ** 2
        optimizer.param_groups[0]["lr"] = rate * rate_scale
        y = torch.stack([sample_patch() for _ in range(_BATCH_SIZE)])
        with torch.autocast("cpu", enabled=bfloat16):
            output = model(y, physics, **({"update_parameters": True} if loss == "r2r" else {}))
            value = criterion(x_net=output, y=y, physics=physics, model=model).mean()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    model.eval()
    with torch.no_grad():
        return {
            name: _PEAK * model(torch.tensor(y / _PEAK).float()[None, None], physics)[0, 0].numpy()
            for name, y in test_images.items()
        }


if __name__ == "__main__":
    serve_request(run)
