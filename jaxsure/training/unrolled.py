"""Trains LDAMP through its unrolled solver, on whole images."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxsure import compiler, devices
from jaxsure.errors import JaxsureError
from jaxsure.inference.model import Model
from jaxsure.losses import SURE, Example, Loss
from jaxsure.networks import Variables
from jaxsure.noise import Gaussian
from jaxsure.reconstruction.operators.gram import Gram, gram_of
from jaxsure.reconstruction.solvers.amp import Info, amp_step, compute_sigma
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from jaxsure.reconstruction.solvers.linear import Solver, State
from jaxsure.training.budget import Budget
from jaxsure.training.loop import FitOptions, Progress, get_trainer
from jaxsure.training.objective import average_states
from jaxsure.training.recipe import Recipe
from jaxsure.training.step import LOSS_STATE

# Validation uses few images, because each costs a whole reconstruction.
_IMAGES_PER_VALIDATION_IMAGE = 16
_MAX_VALIDATION_IMAGES = 4

# Keyword arguments of `UnrolledLoss.compute_error`.
type _Arguments = dict[str, PyTree]


@dataclasses.dataclass(frozen=True)
class UnrolledLoss:
    """The error after some iterations, divided by the noise variance before the first.

    Attributes:
      recipe: Holds the network and the estimator.
      loss: A supervised loss, or one on measurements, scores the last iteration, with gradients
        through them all. SURE scores each iteration on its r, with no gradient through r: it
        cannot detect changes that make r's noise less Gaussian, and the optimiser would find them.
      iterations: The number of iterations that are trained.
      layers: `iterations` if each has separate weights, and None if they are shared.
    """

    recipe: Recipe
    loss: Loss
    iterations: int
    layers: int | None

    def __post_init__(self) -> None:
        if not (self._scores_final_output or self.loss == SURE()):
            raise JaxsureError(f"{type(self.loss).__name__} trains layer by layer, not end to end")

    @property
    def _scores_final_output(self) -> bool:
        return self.loss.supervised or self.loss.on_measurements

    def __call__(
        self, variables: Variables, key: PRNGKeyArray, batch: tuple[_Arguments, _Arguments]
    ) -> tuple[Float[Array, ""], Variables]:
        """`batch` holds the per-image arguments of `compute_error`, and the shared ones."""
        per_image, common = batch
        keys = jax.random.split(key, len(per_image["y"]))
        errors, states = jax.vmap(
            lambda key, arguments: self.compute_error(variables, key, **arguments, **common)
        )(keys, per_image)
        return errors.mean(), {LOSS_STATE: average_states(states)}

    def compute_error(
        self,
        variables: Variables,
        key: PRNGKeyArray,
        solver: Solver,
        y: Float[Array, " measurements"],
        frozen: Model | None,
        depth: int,
        noise: Gaussian | None,
        gram: Gram | None,
        clean: Float[Array, "height width"] | None,
    ) -> tuple[Float[Array, ""], PyTree]:
        """Returns one image's error after `depth` layers of `frozen`, and the loss's next state."""
        weights = {name: tree for name, tree in variables.items() if name != LOSS_STATE}
        model = Model(weights, 1.0, 1.0, (), self.recipe.module, 1, self.layers)
        estimator = self.recipe.resolve_solver_estimator()
        loss_state = variables.get(LOSS_STATE, self.loss.init())
        key, loss_key = jax.random.split(key)

        def run_solver(
            y: Float[Array, " measurements"],
        ) -> tuple[Float[Array, "height width"], Float[Array, " iterations"]]:
            """Returns the last output, and each iteration's SURE divided by its σ̂²."""

            def apply_layer(
                model: Model, index: Int[Array, ""], state: State
            ) -> tuple[State, Float[Array, "height width"], Info]:
                step_key = jax.random.fold_in(key, index)
                return amp_step(step_key, solver, y, state, model.select_layer(index), estimator)

            def iterate(state: State, index: Int[Array, ""]) -> tuple[State, PyTree]:
                if not self._scores_final_output:
                    state = jax.lax.stop_gradient(state)
                state, x, info = apply_layer(model, depth + index, state)
                return state, (x, info.predicted_mse / info.sigma**2)

            state = solver.init(y)
            if frozen is not None:
                state = jax.lax.fori_loop(
                    0, depth, lambda index, state: apply_layer(frozen, index, state)[0], state
                )
            # Unrolled, as XLA differentiates a convolution far more slowly in a loop on a CPU.
            indices = jnp.arange(self.iterations)
            _, (outputs, risks) = jax.lax.scan(iterate, state, indices, unroll=True)
            return outputs[-1], risks

        if not self._scores_final_output:
            return run_solver(y)[1].mean(), loss_state
        example = Example(y, noise, estimator, clean=clean, operator=solver.operator, gram=gram)
        error, loss_state = self.loss(loss_key, lambda y: run_solver(y)[0], example, loss_state)
        return jnp.mean(error) / compute_sigma(solver.init(y)) ** 2, loss_state


class UnrolledTrainer:
    """Trains on all but the first few images, which are used for validation."""

    def __init__(
        self,
        problem: BatchedSolver,
        loss: UnrolledLoss,
        clean: Float[np.ndarray, "images height width"] | None,
        images_per_step: int | None,
    ) -> None:
        self._problem = problem
        self._loss = loss
        self._clean = clean
        self._local_indices = devices.get_local_batch_indices(
            "images_per_step", images_per_step or jax.device_count()
        )
        image_count = len(problem.y)
        if image_count < 2:
            raise JaxsureError(
                f"training through the solver needs two images or more, not {image_count}"
            )
        self._validation_count = min(
            math.ceil(image_count / _IMAGES_PER_VALIDATION_IMAGE), _MAX_VALIDATION_IMAGES
        )
        self._get_gram = functools.lru_cache(1)(
            lambda index: gram_of(problem.get_solver(index).operator)
        )

        def compute_validation_error(variables: Variables, arguments: _Arguments) -> Array:
            return loss.compute_error(variables, jax.random.key(0), **arguments)[0]

        self._compute_validation_error = compiler.jit(compute_validation_error)

    def fit(
        self,
        variables: Variables,
        budget: Budget,
        seed: int,
        report: Callable[[Progress], None],
        frozen: Model | None = None,
        depth: int = 0,
        **options: Unpack[FitOptions],
    ) -> Progress:
        """Trains the iterations after `depth` layers of `frozen`, and returns the best progress."""
        problem, recipe, loss = self._problem, self._loss.recipe, self._loss.loss

        def get_arguments(index: int) -> _Arguments:
            operator_index = index if problem.measurements.per_image else 0
            return {
                "solver": problem.get_solver(index),
                "y": problem.y[index],
                "frozen": frozen,
                "depth": depth,
                "noise": None if problem.sigma is None else Gaussian(problem.sigma),
                "gram": self._get_gram(operator_index) if loss.on_measurements else None,
                "clean": None if self._clean is None else self._clean[index],
            }

        per_image_names = ["y", "clean"]
        if problem.measurements.per_image:
            per_image_names += ["solver", "gram"]
        common = {
            name: value for name, value in get_arguments(0).items() if name not in per_image_names
        }

        def get_batch(step: int) -> _Arguments:
            examples = []
            for batch_index in self._local_indices:
                rng = np.random.default_rng([seed, step, batch_index])
                arguments = get_arguments(int(rng.integers(self._validation_count, len(problem.y))))
                examples.append({name: arguments[name] for name in per_image_names})
            return jax.tree.map(lambda *leaves: np.stack(leaves), *examples)

        def validate(variables: Variables) -> float:
            errors = [
                self._compute_validation_error(variables, get_arguments(index))
                for index in range(self._validation_count)
            ]
            return float(np.mean(errors))

        # One step per dispatch: steps are long, and each would need a copy of a per-image matrix.
        trainer = get_trainer(self._loss, recipe.optimizer, recipe.learning_rate, 1)
        return trainer.fit(
            variables,
            get_batch,
            validate,
            budget,
            seed,
            report,
            common=common,
            loss_state=loss.init(),
            **options,
        )
