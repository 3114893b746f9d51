"""The methods that denoise one tile of several frames, and the choice among them by SURE."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsure.divergence.finite_difference import linearize_by_difference
from jaxsure.inference.multiframe.block import Block, BlockDenoiser, Frames
from jaxsure.inference.multiframe.components import Basis, ComponentAnalysis
from jaxsure.inference.multiframe.slices import compute_guided_mean, denoise_orthogonal_slices
from jaxsure.inference.multiframe.transients import TransientRestorer

type Method = Literal["frames", "components", "slices", "guided"]
type MethodOutputs = Float[np.ndarray, "methods frames height width channels"]

METHODS: tuple[Method, ...] = ("frames", "components", "slices", "guided")
# The step of the finite difference, as a fraction of the noise level.
_EPSILON = 0.1
# The methods are compared on this many frames from the middle of the block.
_TRIAL_FRAME_COUNT = 16
# Another method replaces "frames" only if its SURE is lower by this many standard errors.
_MIN_Z_SCORE = 2.0
# Independent random streams, for the noise threshold, the probe and the transient filters.
_THRESHOLD_STREAM, _PROBE_STREAM, _TRANSIENT_STREAM = range(3)


class Trial(NamedTuple):
    """The method with the lowest SURE, and the amount by which that is below the frames' alone."""

    method: Method
    gain: float


class MethodSelector:
    """Applies and compares the methods on one tile. `seed` determines every random draw."""

    def __init__(self, block: Block, denoiser: BlockDenoiser, seed: list[int]) -> None:
        self._block, self._denoiser, self._seed = block, denoiser, seed

    @property
    def rank(self) -> int:
        """The number of principal components above the noise."""
        return len(self._basis)

    @functools.cached_property
    def trial(self) -> Trial:
        start = max(len(self._block.pixels) - _TRIAL_FRAME_COUNT, 0) // 2
        frames = slice(start, start + _TRIAL_FRAME_COUNT)
        outputs, diagonals = self._measure_divergence(METHODS, frames)
        risks = (self._block.pixels[frames] - outputs) ** 2 + 2 * diagonals
        gains = (risks[0] - risks).reshape(len(METHODS), -1)
        mean_gains = gains.mean(axis=1)
        standard_errors = gains.std(axis=1) / gains.shape[1] ** 0.5
        significant_gains = np.where(mean_gains > _MIN_Z_SCORE * standard_errors, mean_gains, 0)
        return Trial(METHODS[significant_gains.argmax()], float(significant_gains.max()))

    def denoise(
        self, method: Method, with_risk: bool
    ) -> Float[np.ndarray, "maps frames height width channels"]:
        """Returns the output, stacked with the diagonal of C J if `with_risk`."""
        if with_risk:
            return np.concatenate(self._measure_divergence([method], slice(None)))
        return self._apply_methods([method], slice(None), self._block.pixels)

    @functools.cached_property
    def _analysis(self) -> ComponentAnalysis:
        noise = self._block.draw_noise(self._create_rng(_THRESHOLD_STREAM))
        return ComponentAnalysis(self._block, noise)

    @functools.cached_property
    def _basis(self) -> Basis:
        return self._analysis.find_basis(self._block.pixels)

    @functools.cached_property
    def _restorer(self) -> TransientRestorer:
        return TransientRestorer(self._block, self._create_rng(_TRANSIENT_STREAM))

    def _create_rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([*self._seed, stream])

    def _measure_divergence(
        self, methods: Sequence[Method], frames: slice
    ) -> tuple[MethodOutputs, MethodOutputs]:
        """Returns the outputs and the diagonals of C J. The probe has covariance C."""
        probe = self._block.draw_noise(self._create_rng(_PROBE_STREAM))
        apply = functools.partial(self._apply_methods, methods, frames)
        outputs, multiply_jacobian = linearize_by_difference(apply, self._block.pixels, _EPSILON)
        return outputs, probe[frames] * multiply_jacobian(probe)

    def _apply_methods(
        self, methods: Sequence[Method], frames: slice, pixels: Frames
    ) -> MethodOutputs:
        """Returns each method's output for `frames`. Later methods reuse the earlier outputs."""
        block = self._block._replace(pixels=pixels)
        selected = block.crop(frames)

        @functools.cache
        def estimate_scene(method: Method) -> Frames:
            match method:
                case "frames":
                    return self._denoiser(selected)
                case "components":
                    is_unperturbed = pixels is self._block.pixels
                    basis = self._basis if is_unperturbed else self._analysis.find_basis(pixels)
                    return self._analysis.denoise(block, self._denoiser, basis)[frames]
                case "slices":
                    single_frames = estimate_scene("frames")
                    return denoise_orthogonal_slices(selected, self._denoiser, single_frames)
                case "guided":
                    return compute_guided_mean(selected, estimate_scene("slices"))

        outputs = [
            estimate_scene(method)
            if method == "frames"
            else self._restorer.restore_flux(selected, estimate_scene(method))
            for method in methods
        ]
        estimate_scene.cache_clear()  # The recursive closure is a reference cycle.
        return np.stack(outputs)
