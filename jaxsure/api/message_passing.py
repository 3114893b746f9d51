"""Reconstructs compressive measurements by D-AMP or D-VAMP, after any training."""

import dataclasses
import functools

import jax
import numpy as np

from jaxsure.api.config import TaskConfig
from jaxsure.api.ldamp_training import (
    compute_image_limit,
    normalize_truth,
    start_run,
    train_on_measurements,
)
from jaxsure.api.migration import infer_v1_checkpoint_config
from jaxsure.api.plan import resolve_plan
from jaxsure.api.reconstruction_result import Diagnostics, Reconstruction
from jaxsure.api.solver_selection import build_inverse_problems, select_solver
from jaxsure.data.stacks import Images, compute_digest
from jaxsure.divergence import Estimator
from jaxsure.errors import JaxsureError
from jaxsure.inference.capabilities import require_white_noise_model, select_estimator
from jaxsure.inference.model import Model
from jaxsure.io.checkpoints import Checkpoints
from jaxsure.reconstruction.error_maps import estimate_sure_map
from jaxsure.reconstruction.operators.designs import Design
from jaxsure.reconstruction.operators.measurements import Measurements
from jaxsure.reconstruction.solvers.amp import (
    DEFAULT_ESTIMATOR,
    DEFAULT_ITERATIONS,
    ScaledDenoiser,
    Solution,
)
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from jaxsure.reconstruction.solvers.hidden_noise import (
    estimate_measurement_noise,
    is_noise_unidentifiable,
)
from jaxsure.reconstruction.solvers.interface import Solver, State
from jaxsure.reconstruction.solvers.recovery import SolverConfig, check_convergence
from jaxsure.training.budget import Budget
from jaxsure.training.ldamp import LDAMP

# The number of images from which the measurement noise is estimated.
_CALIBRATION_IMAGE_COUNT = 2
_FLIPS_AFTER_TRAINING = 8


def reconstruct_by_message_passing(
    measurements: Measurements,
    config: TaskConfig,
    solver: str | type[Solver],
    iterations: int | None,
    flips: int | None,
    estimator: Estimator | None,
    truth: Images | None,
    checkpoints: Checkpoints | None,
    progress: bool,
) -> Reconstruction:
    """Trains or adapts the denoiser if `config.trains`, and then solves for every image."""
    if config.trains:
        config = infer_v1_checkpoint_config(config, checkpoints)
    model = config.pretrained
    require_white_noise_model(model)
    checks_operator = solver == "auto" and not isinstance(measurements.source, Design)
    solver = select_solver(solver, config)
    if iterations is None:
        iterations = getattr(model, "layers", None) or DEFAULT_ITERATIONS
    if flips is None:
        flips = _FLIPS_AFTER_TRAINING if config.trains else 1
    estimator = estimator or config.recipe.estimator or DEFAULT_ESTIMATOR
    final_pass = _match_estimator(SolverConfig(iterations, flips, estimator), model)
    single_pass = dataclasses.replace(final_pass, flips=1)

    problem = BatchedSolver(measurements, solver, _CALIBRATION_IMAGE_COUNT)
    # The solution of the calibration pass, for as long as it is also that of the final pass.
    solution: Solution | None = None
    if model is not None and is_noise_unidentifiable(problem):
        solution = single_pass.run(problem, model, config.seed)
        if sigma := estimate_measurement_noise(problem, solution):
            measurements = dataclasses.replace(measurements, sigma=sigma)
            problem = BatchedSolver(measurements, solver, _CALIBRATION_IMAGE_COUNT)
            solution = None
    initial_model = model
    if model is None:
        model = train_on_measurements(
            measurements, config, LDAMP(), solver, None, checkpoints, progress
        )
        final_pass = _match_estimator(final_pass, model)
    elif config.trains:
        model = _adapt_model(model, problem, config, single_pass, checkpoints, progress)
        solution = None
    is_complete = len(problem.y) == len(measurements) and final_pass == single_pass
    if solution is None or not is_complete or truth is not None:
        problem = problem.limit_images(None)
        normalized_truth = None if truth is None else normalize_truth(truth, problem)
        solution = final_pass.run(problem, model, config.seed, normalized_truth)
    if checks_operator:
        check_convergence(solution)

    training_digests = getattr(model, "seen", ())
    in_sample = config.trains or any(compute_digest(y) in training_digests for y in measurements.y)
    # A denoiser that has fitted some of the noise in r makes SURE underestimate the error.
    predicted_mse = np.asarray(solution.predicted_mse) * (np.nan if in_sample else problem.scale**2)
    images = measurements.crop_padding(np.asarray(solution.image) * problem.scale)
    info = solution.info.rescale(problem.scale)
    # The model before adaptation has fitted none of that noise, and has about the same errors.
    scored_model = model if initial_model is None else initial_model
    diagnose = functools.partial(
        _diagnose, problem, solution.state, predicted_mse, scored_model, single_pass, config.seed
    )
    return Reconstruction(images, predicted_mse, in_sample, info, problem.name, _diagnose=diagnose)


def _diagnose(
    problem: BatchedSolver,
    states: State,
    predicted_mse: np.ndarray,
    denoiser: ScaledDenoiser,
    solver_config: SolverConfig,
    seed: int,
    index: int,
) -> Diagnostics:
    """The error map is SURE of the last denoising step, scaled to `predicted_mse` if that holds."""
    measurements, solver = problem.measurements, problem.get_solver(index)
    last_layer = solver_config.adapt_denoiser(problem, denoiser).select_layer(
        solver_config.iterations - 1
    )
    state = jax.tree.map(lambda stacked: stacked[index], states)
    error_map = estimate_sure_map(solver, state, last_layer, solver_config.estimator, seed)
    error_map *= problem.scale**2
    if predicted_mse[index] > 0 and error_map.any():
        error_map *= predicted_mse[index] / error_map.mean()
    baseline = build_inverse_problems(measurements, seed)[index][0].plain_inverse
    baseline, error_map = (measurements.crop_padding(x[None])[0] for x in (baseline, error_map))
    return Diagnostics(baseline, None, error_map.astype(np.float32))


def _match_estimator(solver_config: SolverConfig, denoiser: ScaledDenoiser | None) -> SolverConfig:
    """Returns `solver_config` with its estimator configured for the denoiser's network."""
    if not isinstance(denoiser, Model):
        return solver_config
    estimator = select_estimator(denoiser.network, solver_config.estimator)
    return dataclasses.replace(solver_config, estimator=estimator)


def _adapt_model(
    model: Model,
    problem: BatchedSolver,
    config: TaskConfig,
    solver_config: SolverConfig,
    checkpoints: Checkpoints | None,
    progress: bool,
) -> Model:
    plan = resolve_plan(config)
    if plan.loss.on_measurements:
        raise JaxsureError(f"{type(plan.loss).__name__} trains a solver, and cannot adapt one")
    budget = Budget(plan.seconds, plan.steps)
    problem = problem.limit_images(compute_image_limit(problem.measurements, budget))
    schedule: dict[str, object] = {"recovery": solver_config}
    with start_run(problem, plan, budget, checkpoints, progress, schedule) as run:
        return run.adapt(model, solver_config)
