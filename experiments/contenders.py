"""jaxsure and its peers behind one interface: a data set in, restored test images out."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.fft

import jaxsure
from experiments import protocol, timing
from jaxsure.errors import JaxsureError

METHOD_LABELS = {
    "jaxsure": "jaxsure",
    "jaxsure_flips": "jaxsure, 8 flips",
    "jaxsure_bundled": "jaxsure, bundled",
    "deepinv_sure": "deepinv, SURE",
    "deepinv_r2r": "deepinv, R2R",
    "deepinv_r2r_bfloat16": "deepinv, R2R, bfloat16",
    "noise2void": "Noise2Void",
    "bm3d": "BM3D",
    "bm3d_amp": "BM3D-AMP",
}
_STRUCT_N2V_SPAN = 5


class DenoisingDataset(NamedTuple):
    """Noisy (H, W, 1) images. Without `train`, a method learns from `test` itself."""

    train: list[np.ndarray] | None
    test: list[np.ndarray]
    sigma: float | None


class SensingDataset(NamedTuple):
    """Compressive measurements."""

    train: jaxsure.Measurements
    test: jaxsure.Measurements


@dataclasses.dataclass(frozen=True)
class Method:
    """A key of `METHOD_LABELS`, and its training budget in seconds."""

    name: str
    seconds: float | None
    seed: int
    peer_python: str | None

    def __call__(self, dataset: DenoisingDataset | SensingDataset) -> list[np.ndarray]:
        if self.seconds is None and not self.name.startswith("bm3d"):
            raise JaxsureError(
                f"{self.name} needs a training budget in seconds, as in {self.name}:60"
            )
        if self.name.startswith("jaxsure"):
            return self._run_jaxsure(dataset)
        if isinstance(dataset, SensingDataset) != (self.name == "bm3d_amp"):
            raise JaxsureError(f"{self.name} does not support a {type(dataset).__name__}")
        if isinstance(dataset, SensingDataset):
            result = jaxsure.reconstruct(
                dataset.test, seed=self.seed, **protocol.get_bm3d_solver_arguments("damp")
            )
            return list(result.images[..., None])
        if self.name != "bm3d":
            return self._run_peer(dataset)
        if dataset.sigma is None:
            fit = jaxsure.fit_noise(dataset.test)
            return [_run_stabilized_bm3d(image, fit) for image in dataset.test]
        return [protocol.run_bm3d(image, dataset.sigma) for image in dataset.test]

    def _run_jaxsure(self, dataset: DenoisingDataset | SensingDataset) -> list[np.ndarray]:
        """Runs the command line with an empty compilation cache, as on first use."""
        with tempfile.TemporaryDirectory() as name:
            cache, output, model = (Path(name, part) for part in ("cache", "out", "model"))
            options = [f"--seconds={self.seconds}", f"--seed={self.seed}"]
            if isinstance(dataset, DenoisingDataset) and dataset.sigma:
                options.append(f"--sigma={dataset.sigma}")
            if dataset.train is None and self.seconds and self.name != "jaxsure_bundled":
                options.append("--init=random")
            if dataset.train is not None and self.name != "jaxsure_bundled":
                data = _save_input(dataset.train, Path(name, "train"))
                timing.run_command(cache, "train", data, f"--output={model}", *options)
                options = [f"--model={model}"]
            if self.name == "jaxsure_flips":
                options.append("--flips=8")
            data = _save_input(dataset.test, Path(name, "test"))
            if isinstance(dataset, SensingDataset):
                timing.run_command(cache, "reconstruct", data, f"--output={output}.npy", *options)
                return list(np.load(f"{output}.npy")[..., None])
            timing.run_command(cache, "denoise", data, f"--output={output}", *options)
            return [np.load(path) for path in sorted(output.iterdir())]

    def _run_peer(self, dataset: DenoisingDataset) -> list[np.ndarray]:
        if self.peer_python is None:
            raise JaxsureError(f"{self.name} needs --peer_python")
        test_images = {f"test{index}": image[..., 0] for index, image in enumerate(dataset.test)}
        arguments: dict[str, Any] = {
            "train": np.stack(dataset.train or dataset.test)[..., 0],
            **test_images,
        }
        name = self.name
        if name.startswith("deepinv"):
            if dataset.sigma is None:
                raise JaxsureError(f"{name} is run on Gaussian noise of a known level only")
            arguments |= {"sigma": dataset.sigma, "loss": name.split("_")[1]}
            arguments["bfloat16"], name = name.endswith("bfloat16"), "deep_inverse"
        else:
            is_correlated = min(jaxsure.fit_noise(dataset.test).reach) > 0
            arguments["mask_size"] = _STRUCT_N2V_SPAN if is_correlated else 1
        result = timing.run_peer(
            self.peer_python, name, seconds=self.seconds, seed=self.seed, **arguments
        )
        return [result[key][..., None] for key in test_images]


def _save_input(data: list[np.ndarray] | jaxsure.Measurements, path: Path) -> Path:
    if isinstance(data, list):
        return protocol.save_images(data, path)
    jaxsure.save_measurements(data, path.with_suffix(".npz"))
    return path.with_suffix(".npz")


def _run_stabilized_bm3d(image: np.ndarray, fit: jaxsure.NoiseFit) -> np.ndarray:
    """Runs BM3D with the noise's power spectrum, inside the Anscombe transform and its inverse."""
    (channel,) = fit.channels
    assert channel.marginal is not None
    forward, inverse = channel.marginal.normaliser(image)
    power = np.abs(scipy.fft.fft2(channel.correlation, image.shape[:2]))
    # BM3D expects the image's original intensity range.
    offset = image.mean() - fit.sigma * forward(image.mean())
    output = protocol.run_bm3d(fit.sigma * forward(image) + offset, fit.sigma, power)
    return inverse((output - offset) / fit.sigma) + channel.gain / 4
