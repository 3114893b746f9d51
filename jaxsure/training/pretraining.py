"""Turns random weights into a denoiser, using only a sensor's measurements.

ADMM is stable only with a denoiser that works at every level of its schedule, which a loss on its
last step cannot teach. So the network first learns to remove Gaussian noise of those levels from
reconstructions by wavelet thresholding.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsure import compiler, devices
from jaxsure.classical import WaveletThreshold
from jaxsure.data.symmetry import orient_image
from jaxsure.errors import JaxsureError
from jaxsure.inference.model import Model
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.networks import Variables
from jaxsure.reconstruction.operators import split_planes
from jaxsure.reconstruction.plug_and_play import BoundADMM, tune_strength
from jaxsure.reconstruction.problem import InverseProblem
from jaxsure.reconstruction.solvers.admm import ADMM
from jaxsure.training.budget import Budget
from jaxsure.training.loop import Progress, get_trainer
from jaxsure.training.recipe import Recipe

# The range of noise levels, relative to a reconstruction's range. It covers ADMM's schedule.
_MIN_SIGMA = 0.01
_MAX_SIGMA = 0.25
_VALIDATION_COUNT = 4
_WAVELET = WaveletThreshold(1.0, levels=3)


class _Batch(NamedTuple):
    patches: Float[np.ndarray, "batch height width"]
    sigmas: Float[np.ndarray, " batch"]


@dataclasses.dataclass(frozen=True)
class _DenoisingLoss:
    """The squared error in removing fresh Gaussian noise, over that noise's variance."""

    network: nn.Module

    def __call__(
        self, variables: Variables, key: PRNGKeyArray, batch: _Batch
    ) -> tuple[Array, Variables]:
        sigmas = batch.sigmas[:, None, None]
        noisy = batch.patches + sigmas * jax.random.normal(key, batch.patches.shape)
        denoised = jax.vmap(Model.of(self.network, variables))(noisy, batch.sigmas)
        return jnp.mean(((denoised - batch.patches) / sigmas) ** 2), {}


def pretrain_on_reconstructions(
    model: Model,
    problems: Sequence[InverseProblem],
    recipe: Recipe,
    budget: Budget,
    seed: int,
    report: Callable[[Progress], None],
    checkpoints: Checkpoints | None,
) -> Variables:
    """Returns the weights of `model` after training on the fitted measurements of `problems`."""
    if problems[0].operator.spatial_rank == 1:
        raise JaxsureError("random weights need images or volumes to train on, not 1-D signals")
    planes = [plane for problem in problems for plane in _reconstruct_planes(problem)]
    patch_size = min(recipe.patch, *(min(plane.shape) for plane in planes))
    slots = devices.get_local_batch_indices("batch_size", recipe.batch)

    def sample_patch(rng: np.random.Generator) -> tuple[np.ndarray, float]:
        plane = planes[rng.integers(len(planes))]
        top, left = rng.integers(np.array(plane.shape) - patch_size + 1)
        patch = plane[top : top + patch_size, left : left + patch_size]
        sigma = np.exp(rng.uniform(np.log(_MIN_SIGMA), np.log(_MAX_SIGMA)))
        return rng.choice([-1, 1]) * orient_image(patch, int(rng.integers(8))), sigma

    def sample_batch(stream: int, indices: Sequence[int]) -> _Batch:
        samples = [sample_patch(np.random.default_rng([seed, stream, index])) for index in indices]
        return _Batch(*(np.array(column, np.float32) for column in zip(*samples, strict=True)))

    loss = _DenoisingLoss(model.network)
    evaluate = compiler.jit(loss)
    validation_batch = sample_batch(0, range(4 * recipe.batch))
    best = get_trainer(loss, recipe.optimizer, recipe.learning_rate).fit(
        model.variables,
        lambda step: sample_batch(step + 1, slots),
        lambda variables: float(evaluate(variables, jax.random.key(0), validation_batch)[0]),
        budget,
        seed,
        report,
        validations=_VALIDATION_COUNT,
        checkpoints=checkpoints,
    )
    return best.variables


def _reconstruct_planes(problem: InverseProblem) -> Float[np.ndarray, "planes height width"]:
    """Returns the real planes of a reconstruction by wavelets, over its range."""
    strength, _ = tune_strength(problem, _WAVELET)
    admm = BoundADMM(problem, problem.fitted)
    image = admm.run(_WAVELET, strength, ADMM.default_iterations).image
    assert admm.solver.setup is not None
    normalized = np.asarray(admm.solver.encode(image) / admm.solver.setup.image_range)
    return split_planes(normalized, problem.operator.has_channels)
