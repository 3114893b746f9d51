"""Applying and scoring a denoiser that is only a function, such as BM3D."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxsure.data.stacks import compute_channel_means
from jaxsure.data.tiling import Tile
from jaxsure.divergence import Estimator, MonteCarlo
from jaxsure.errors import require_shape
from jaxsure.inference.denoiser import Denoiser, TileResult
from jaxsure.inference.model import Model
from jaxsure.inference.normalization import Normalizer, create_normalizer
from jaxsure.inference.stack_noise import StackNoise
from jaxsure.inference.tiled import TiledDenoiser, convert_to_float
from jaxsure.inference.traits import DenoiserTraits
from jaxsure.noise.stack import NoisyStack

# `function(frame)` or `function(frame, sigma)`, on an (H, W) or (H, W, C) frame in its own units.
type ImageFunction = Callable[..., np.ndarray | jax.Array]


@dataclasses.dataclass(frozen=True)
class BlackBoxDenoiser:
    """The `Denoiser` that calls a function on whole frames, and does not alter its output."""

    function: ImageFunction
    stack: NoisyStack
    noise: StackNoise

    @property
    def model(self) -> None:
        return None

    @property
    def traits(self) -> DenoiserTraits:
        return DenoiserTraits(channel_count=self.stack.shape[2])

    @property
    def default_estimator(self) -> Estimator:
        return MonteCarlo()

    def replace_noise(self, noise: StackNoise) -> BlackBoxDenoiser:
        return dataclasses.replace(self, noise=noise)

    def replace_stack(self, stack: NoisyStack) -> BlackBoxDenoiser:
        return dataclasses.replace(self, stack=stack)

    def replace_model(self, model: Model) -> Denoiser:
        return TiledDenoiser(model, self.stack, self.noise).replace_model(model)

    def iterate_tiles(
        self, estimator: Estimator | None = None, seed: int = 0, tiling: list[Tile] | None = None
    ) -> Iterator[TileResult]:
        region = slice(0, self.stack.shape[0]), slice(0, self.stack.shape[1])
        for index, preprocessed in enumerate(self.stack):
            fit = self.noise.estimate_frame_noise(preprocessed)
            frame = np.where(np.isnan(preprocessed), self.stack.read_raw_frame(index), preprocessed)
            pixels = convert_to_float(frame)
            if estimator is None or not fit.noisy_channels:
                output = np.asarray(self._call_function(pixels, fit.sigma))
                yield TileResult(index, region, fit, output)
                continue
            mean = compute_channel_means(frame)
            normalizer = create_normalizer(self.traits, fit, frame, mean, frame.shape, region)
            key = jax.random.fold_in(jax.random.key(seed), index)
            update, diagonal = self._measure_divergence(normalizer, estimator, key)
            errors, slopes = normalizer.compute_risk(update, diagonal)
            yield TileResult(index, region, fit, pixels + update * normalizer.scale, errors, slopes)

    def _measure_divergence(
        self, normalizer: Normalizer, estimator: Estimator, key: jax.Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the function's update to the standardised frame, and the diagonal of C J."""
        standardization = normalizer.standardization

        def denoise_standardized(standardized: jax.Array) -> jax.Array:
            output = self._call_function(standardization.invert(standardized), normalizer.fit.sigma)
            return standardization.apply(output)

        (plane,) = normalizer.create_inputs()
        divergence = estimator(
            key,
            denoise_standardized,
            plane.noisy,
            weights=plane.variance,
            sigma=1.0,
            correlation=plane.correlation,
        )
        return np.asarray(divergence.output) - plane.noisy, np.asarray(divergence.diagonal)

    def _call_function(self, frame: np.ndarray | jax.Array, sigma: float) -> np.ndarray | jax.Array:
        channel_count = frame.shape[2]
        if self.stack.options.channels == "separate" and channel_count > 1:
            planes = [frame[..., index : index + 1] for index in range(channel_count)]
            outputs = [self._call_function(plane, sigma) for plane in planes]
            return outputs[0].__array_namespace__().concat(outputs, axis=2)
        image = frame[..., 0] if channel_count == 1 else frame
        arguments = (image, sigma) if _requires_sigma(self.function) else (image,)
        output = self.function(*arguments)
        require_shape("the denoiser's output", output, image.shape)
        return output.reshape(frame.shape)


def _requires_sigma(function: ImageFunction) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # A compiled function may have no signature.
        pass
    return False
