"""A SURE training step and a D-AMP solve in plain PyTorch, on a SiLU DnCNN with one jvp probe."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from experiments.peers import serve_request


def run(
    depth: int,
    width: int,
    batch: int,
    patch: int,
    side: int,
    row_count: int,
    repeats: int,
    compiled: bool,
) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    widths = itertools.pairwise([1, *[width] * (depth - 1), 1])
    body = torch.nn.Sequential(*(torch.nn.Conv2d(*sizes, 3, padding=1) for sizes in widths))
    body.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(body.parameters(), 1e-4, fused=True)
    y = torch.randn(batch, 1, patch, patch, device=device)
    matrix = torch.randn(row_count, side**2, device=device) / row_count**0.5
    measured = matrix @ torch.randn(side**2, device=device)

    def apply_network(y: torch.Tensor) -> torch.Tensor:
        x = y
        for index, layer in enumerate(body):
            x = layer(torch.nn.functional.silu(x) if index else x)
        return x

    def compute_manual_jvp(
        y: torch.Tensor, probe: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The network and its jvp, for `torch.compile`, which fails on `torch.func.jvp` here."""
        x, tangent = y, probe
        for index, layer in enumerate(body):
            if index:
                gate = x.sigmoid()
                x, tangent = x * gate, tangent * gate * (1 + x * (1 - gate))
            x, tangent = layer(x), torch.nn.functional.conv2d(tangent, layer.weight, padding=1)
        return x, tangent

    def compute_automatic_jvp(y: torch.Tensor, probe: torch.Tensor) -> Any:
        return torch.func.jvp(apply_network, (y,), (probe,))

    def denoise(jvp: Callable[..., Any], y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        probe = torch.randn_like(y).sign()
        noise, tangent = jvp(y, probe)
        return y - noise, 1 - probe * tangent

    def compute_risk(jvp: Callable[..., Any], bfloat16: bool, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
            output, diagonal = denoise(jvp, y)
        return ((y - output) ** 2 + 2 * diagonal).mean()

    def iterate(x: torch.Tensor, z: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        sigma = z.norm() / row_count**0.5
        output, diagonal = denoise(
            compute_manual_jvp, ((x + z @ matrix) / sigma).reshape(1, 1, side, side)
        )
        x = sigma * output.ravel()
        return x, measured - matrix @ x + z * diagonal.sum() / row_count

    def run_step(loss: Callable[..., Any]) -> None:
        optimizer.zero_grad()
        loss(y).backward()
        torch.nn.utils.clip_grad_norm_(body.parameters(), 1.0)
        optimizer.step()

    @torch.no_grad()
    def solve(iteration: Callable[..., Any]) -> None:
        state = torch.zeros(side**2, device=device), measured
        for _ in range(10):
            state = iteration(*state)

    def time_calls(outer: Callable[..., None], inner: Callable[..., Any]) -> float:
        for count in (2, repeats):
            start = time.perf_counter()
            for _ in range(count):
                outer(inner)
            torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / repeats

    def time_step(bfloat16: bool) -> float:
        """In eager mode, the faster of the two jvp implementations counts."""
        if compiled:
            return time_calls(
                run_step, torch.compile(partial(compute_risk, compute_manual_jvp, bfloat16))
            )
        return min(
            time_calls(run_step, partial(compute_risk, jvp, bfloat16))
            for jvp in (compute_manual_jvp, compute_automatic_jvp)
        )

    results = {"device": device, "step in float32": time_step(bfloat16=False)}
    if device == "cuda":
        results["step in bfloat16"] = time_step(bfloat16=True)
    return results | {"D-AMP": time_calls(solve, torch.compile(iterate) if compiled else iterate)}


if __name__ == "__main__":
    serve_request(run)
