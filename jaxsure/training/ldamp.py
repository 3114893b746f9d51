"""The training schedules of LDAMP."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float

from jaxsure.errors import JaxsureError, require_count
from jaxsure.inference.model import Model
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.losses import Loss, resolve_loss
from jaxsure.networks import Variables
from jaxsure.reconstruction.solvers.amp import DEFAULT_ITERATIONS
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from jaxsure.reconstruction.solvers.recovery import SolverConfig
from jaxsure.training.budget import Budget
from jaxsure.training.layerwise import LayerwiseTrainer
from jaxsure.training.loop import Progress, get_default_steps_per_dispatch
from jaxsure.training.recipe import Recipe
from jaxsure.training.smoothness import require_trainable
from jaxsure.training.unrolled import UnrolledLoss, UnrolledTrainer

# Each layer trains this many times longer than the previous one, whose weights it starts from.
_ROUND_LENGTH_GROWTH = 1.5
# A layer's round is short, and the next one corrects it, so it needs few validations.
_VALIDATIONS_PER_LAYER = 2
_END_TO_END_VALIDATIONS = 4
# Adaptation recomputes r in each round, because its noise falls with the denoiser's error.
_ADAPTATION_ROUNDS = 3
_VALIDATIONS_PER_ADAPTATION_ROUND = 8

type _CleanImages = Float[np.ndarray, "images height width"] | None


@dataclasses.dataclass(frozen=True)
class LDAMP:
    """How to unroll and train a solver.

    Attributes:
      layers: The number of iterations.
      shared: Use one denoiser for all iterations, scaled by σ̂, instead of one for each.
      end_to_end: Train all the layers together on whole images, instead of one after another.
      loss: As for `train`, applied to the solver's r and its σ̂. "gsure" scores the whole
        reconstruction instead, and needs the noise level of the measurements.
      images_per_step: The batch size when training through the solver; by default one image for
        each device.
    """

    layers: int = DEFAULT_ITERATIONS
    shared: bool = True
    end_to_end: bool = False
    loss: str | Loss = "sure"
    images_per_step: int | None = None

    def __post_init__(self) -> None:
        require_count("layers", self.layers)
        resolve_loss(self.loss)
        if self.images_per_step is not None:
            require_count("images_per_step", self.images_per_step)


@dataclasses.dataclass
class LDAMPRun:
    """One training run on measurements, which divides its budget among rounds.

    Attributes:
      rate: A factor on the learning rate; below 1 it fine-tunes weights that are already useful.
      report: Receives the steps taken, the completed fraction of the run, and the estimated MSE.
    """

    problem: BatchedSolver
    recipe: Recipe
    loss: Loss
    rate: float
    budget: Budget
    seed: int
    report: Callable[[int, float, float], None]
    checkpoints: Checkpoints | None = None
    _steps_taken: int = 0

    def fit(self, model: Model, plan: LDAMP, clean: _CleanImages) -> Model:
        """Returns a model trained from the weights of `model`, with levels in `problem`'s units."""
        model = Model.of(model.network, model.variables)
        if (plan.end_to_end or self.loss.on_measurements) and "batch_stats" in model.variables:
            raise JaxsureError(
                "batch normalisation cannot be trained through the solver, which takes one image "
                "at a time; train layer by layer"
            )
        require_trainable(self.recipe, self.loss, model.variables, model.channels)
        fit_schedule = self._fit_end_to_end if plan.end_to_end else self._fit_layer_by_layer
        model = fit_schedule(model, plan, clean)
        self._require_progress(plan, rounds_left=0)
        return model

    def _require_progress(self, plan: LDAMP, rounds_left: int) -> None:
        """Raises JaxsureError if the time ran out with little more than one dispatch per round.

        A round takes one dispatch even when it has no time.
        """
        if self._steps_taken < get_default_steps_per_dispatch() * (2 * plan.layers - rounds_left):
            self.budget.require_time_left()

    def adapt(self, model: Model, solver_config: SolverConfig) -> Model:
        """Returns `model` fine-tuned on the iterates of the images that it will reconstruct."""
        trainer = LayerwiseTrainer(self.problem, self.recipe, self.loss, None)
        round_lengths = np.ones(_ADAPTATION_ROUNDS)
        for index in range(_ADAPTATION_ROUNDS):
            start_time = time.monotonic()
            trainer.state = solver_config.run(self.problem, model, self._derive_seed(index)).state
            solver_seconds = time.monotonic() - start_time
            # Every round has the same seed, so that the same pixels stay held out.
            fit = functools.partial(
                trainer.fit,
                model.select_layer().variables,
                seed=self.seed,
                validations=_VALIDATIONS_PER_ADAPTATION_ROUND,
            )
            best = self._run_round(fit, round_lengths, index, trainer.sigma**2, solver_seconds)
            if model.layers is None:
                model = dataclasses.replace(model, variables=best.variables)
            else:  # The second half of the layers all work at about the last one's noise level.
                layers = [model.select_layer(i).variables for i in range(model.layers // 2)]
                layers += [best.variables] * (model.layers - len(layers))
                model = _stack_layers(model, layers)
        return model

    def _fit_layer_by_layer(self, model: Model, plan: LDAMP, clean: _CleanImages) -> Model:
        layerwise = LayerwiseTrainer(self.problem, self.recipe, self.loss, clean)
        unrolled = None
        if self.loss.on_measurements:
            loss = UnrolledLoss(self.recipe, self.loss, 1, None)
            unrolled = UnrolledTrainer(self.problem, loss, clean, plan.images_per_step)
        round_lengths = _ROUND_LENGTH_GROWTH ** np.arange(plan.layers)
        layers = [model.variables] * plan.layers
        solver_seconds = 0.0
        for index in range(plan.layers):
            if index:
                self._require_progress(plan, plan.layers - index)
            seed, sigma = self._derive_seed(index), layerwise.sigma
            fit: Callable[..., Progress] = layerwise.fit
            variance = sigma**2
            if unrolled:
                frozen = _stack_layers(model, layers)
                fit = functools.partial(unrolled.fit, frozen=frozen, depth=index)
                variance = np.nan
            fit = functools.partial(
                fit, model.variables, seed=seed, validations=_VALIDATIONS_PER_LAYER
            )
            best = self._run_round(fit, round_lengths, index, variance, solver_seconds)
            model = dataclasses.replace(
                model, variables=best.variables, sigma=sigma, held_out_mse=best.risk * variance
            )
            first_updated = 0 if plan.shared else index
            layers[first_updated:] = [model.variables] * (plan.layers - first_updated)
            if index + 1 < plan.layers and not unrolled:
                start_time = time.monotonic()
                layerwise.advance(model, seed)
                solver_seconds = time.monotonic() - start_time
        return model if plan.shared else _stack_layers(model, layers)

    def _fit_end_to_end(self, model: Model, plan: LDAMP, clean: _CleanImages) -> Model:
        model = model if plan.shared else _stack_layers(model, [model.variables] * plan.layers)
        loss = UnrolledLoss(self.recipe, self.loss, plan.layers, model.layers)
        trainer = UnrolledTrainer(self.problem, loss, clean, plan.images_per_step)
        fit = functools.partial(
            trainer.fit, model.variables, seed=self.seed, validations=_END_TO_END_VALIDATIONS
        )
        best = self._run_round(fit, np.ones(1), 0, variance=np.nan, solver_seconds=0)
        return dataclasses.replace(model, variables=best.variables)

    def _run_round(
        self,
        fit: Callable[..., Progress],
        round_lengths: Float[np.ndarray, " rounds"],
        index: int,
        variance: float,
        solver_seconds: float,
    ) -> Progress:
        """Calls `fit` with the budget of round `index`, and returns its result.

        Args:
          fit: Takes `budget`, `report`, `rate` and `checkpoints`.
          round_lengths: The relative length of every round.
          index: The index of this round.
          variance: Converts the round's validation loss to an MSE; NaN if that is impossible.
          solver_seconds: The time that the solver will take between later rounds.
        """
        previous_steps = self._steps_taken
        fractions = round_lengths / round_lengths.sum()

        def report(progress: Progress) -> None:
            if progress.step == index == 0 and self.rate == 1:
                self.budget.require_time_left()
            self._steps_taken = previous_steps + progress.step
            later_rounds = fractions[index + 1 :].sum()
            completed = 1 - later_rounds - fractions[index] * (1 - progress.fraction)
            self.report(self._steps_taken, completed, progress.risk * variance)

        reserved_seconds = solver_seconds * (len(fractions) - 1 - index)
        budget = self.budget.allocate_round(
            fractions[index:].tolist(), reserved_seconds, previous_steps
        )
        checkpoints = self.checkpoints and dataclasses.replace(self.checkpoints, round=index)
        return fit(budget=budget, report=report, rate=self.rate, checkpoints=checkpoints)

    def _derive_seed(self, index: int) -> int:
        return int(np.random.default_rng([self.seed, index]).integers(2**31))


def _stack_layers(model: Model, layers: list[Variables]) -> Model:
    """Returns `model` with separate variables for each layer, stacked along a leading axis."""
    variables = jax.tree.map(lambda *leaves: np.stack(leaves), *layers)
    return dataclasses.replace(model, variables=variables, layers=len(layers))
