"""Trains LDAMP layer by layer, on patches of the solver's noisy iterates r."""

import functools
from collections.abc import Callable, Iterator
from typing import Unpack

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsure.divergence import Estimator
from jaxsure.inference.model import Model
from jaxsure.losses import Loss
from jaxsure.networks import Variables
from jaxsure.reconstruction.operators import split_planes
from jaxsure.reconstruction.solvers.amp import Equalizer, amp_step, compute_sigma
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from jaxsure.reconstruction.solvers.linear import Solver, State
from jaxsure.training.added_noise import downsample_by_two
from jaxsure.training.budget import Budget
from jaxsure.training.denoiser import create_validator, fit_denoiser, select_white_noise_loss
from jaxsure.training.loop import FitOptions, Progress
from jaxsure.training.patches import Batch, PatchSampler
from jaxsure.training.recipe import Recipe

# The fraction of patches with added noise, which keeps the denoiser good for early iterations.
_AUGMENTED_FRACTION = 0.25
# The minimum standard deviation of that noise, as a multiple of the iterate's sigma.
_MIN_ADDED_NOISE = 0.5
# An iteration that multiplies the variance by more than this is starting to diverge.
_MAX_VARIANCE_GROWTH = 1.2


class LayerwiseTrainer:
    """Alternates one solver iteration over all the measurements with training on its iterates.

    `clean` holds the images of `problem`, in its units, for the supervised baseline.
    """

    def __init__(
        self,
        problem: BatchedSolver,
        recipe: Recipe,
        loss: Loss,
        clean: Float[np.ndarray, "images height width"] | None,
    ) -> None:
        self._problem = problem
        self._recipe = recipe
        self._loss = loss
        self._clean = clean
        self.state: State = problem.map(_initialize_state, None)
        self._initial_sigma = self.sigma

    @property
    def sigma(self) -> float:
        """The RMS σ̂ of the iterates that the next layer trains on."""
        return float(np.sqrt(self.state.variance.mean()))

    def advance(self, model: Model, seed: int) -> None:
        """Runs one solver iteration on every image, with `model` as its denoiser."""
        take_step = _create_step_function(self._recipe.resolve_solver_estimator())
        self.state = self._problem.map(take_step, model, self.state, seed)

    def fit(
        self,
        variables: Variables,
        budget: Budget,
        seed: int,
        report: Callable[[Progress], None],
        **options: Unpack[FitOptions],
    ) -> Progress:
        """Trains on the current iterates, and returns the progress at the best validation loss."""
        recipe = self._recipe
        loss = select_white_noise_loss(recipe, self._loss)
        images = list(self._iterate_training_images())
        patches = PatchSampler(images, recipe.patch, recipe.batch, seed)
        added_noise = None
        if loss.takes_added_noise:
            max_level = max(self._initial_sigma / self.sigma, 2 * _MIN_ADDED_NOISE)
            added_noise = functools.partial(_sample_added_noise, max_level=max_level)
        validate = create_validator(recipe.module, loss, patches)
        return fit_denoiser(
            variables, patches, recipe, loss, validate, budget, seed, report, added_noise, **options
        )

    def _iterate_training_images(self) -> Iterator[Batch]:
        stacks = self._problem.map(_normalize_iterate, None, (self.state, self._clean))
        has_channels = self._problem.get_solver().operator.has_channels
        planes = (
            (plane for array in stack for plane in split_planes(array, has_channels))
            for stack in stacks
        )
        for noisy, target, variance in zip(*planes, strict=True):
            if not variance.any():
                continue
            yield _create_training_image(noisy, target, variance)
            # Downsampling halves sigma. That covers the low noise levels reached by images that
            # are easier than the training set.
            if min(noisy.shape) >= 2 * self._recipe.patch:
                yield _create_training_image(
                    2 * downsample_by_two(noisy),
                    2 * downsample_by_two(target),
                    downsample_by_two(variance),
                )


def _create_training_image(
    noisy: Float[np.ndarray, "height width"],
    target: Float[np.ndarray, "height width"],
    variance: Float[np.ndarray, "height width"],
) -> Batch:
    noisy, target, variance = (
        np.asarray(plane[..., None], np.float32) for plane in (noisy, target, variance)
    )
    return Batch(noisy, np.ones(noisy.shape, bool), target, variance)


def _sample_added_noise(rng: np.random.Generator, max_level: float) -> float:
    """Returns a log-uniform level with probability `_AUGMENTED_FRACTION`, and otherwise 0."""
    level = np.exp(rng.uniform(np.log(_MIN_ADDED_NOISE), np.log(max_level)))
    return level if rng.random() < _AUGMENTED_FRACTION else 0.0


def _normalize_iterate(
    key: PRNGKeyArray,
    solver: Solver,
    y: Float[Array, " measurements"],
    unused: None,
    per_image: tuple[State, Float[Array, "height width"] | None],
) -> tuple[Float[Array, "height width"], ...]:
    """Returns the denoiser's input, its target and each pixel's noise variance, in units of σ̂."""
    state, clean = per_image
    sigma = compute_sigma(state)
    equalize = Equalizer.from_state(solver.operator, state)
    noisy = equalize(state.r)
    target = equalize(state.r if clean is None else clean)
    variance = solver.operator.broadcast_blocks(state.variance) / (equalize.scale * sigma) ** 2
    return (noisy - noisy.mean()) / sigma, (target - noisy.mean()) / sigma, variance


def _initialize_state(
    key: PRNGKeyArray, solver: Solver, y: Float[Array, " measurements"], *unused: None
) -> State:
    return solver.init(y)


@functools.cache
def _create_step_function(estimator: Estimator) -> Callable[..., State]:
    def take_step(
        key: PRNGKeyArray,
        solver: Solver,
        y: Float[Array, " measurements"],
        model: Model,
        state: State,
    ) -> State:
        """Returns the next state, or `state` if the denoiser is still too poor for this image."""
        next_state = amp_step(key, solver, y, state, model, estimator)[0]
        is_stable = next_state.variance.mean() < _MAX_VARIANCE_GROWTH * state.variance.mean()
        return jax.tree.map(functools.partial(jax.lax.select, is_stable), next_state, state)

    return take_step
