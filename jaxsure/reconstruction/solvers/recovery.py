"""Runs message passing on every image of a set of measurements, and checks the result."""

import dataclasses

import jax
import numpy as np

from jaxsure.data.symmetry import FLIP_COUNTS
from jaxsure.divergence import Estimator
from jaxsure.errors import DivergedError, JaxsureError, require_choice, require_count
from jaxsure.reconstruction.solvers.amp import (
    DEFAULT_ESTIMATOR,
    DEFAULT_ITERATIONS,
    ScaledDenoiser,
    Solution,
    solve,
)
from jaxsure.reconstruction.solvers.array_denoiser import ArrayDenoiser
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from jaxsure.reconstruction.solvers.linear import Solver

# A converging solver ends well below its first σ̂, and D-IT's second σ̂ is twice its first.
_MAX_SIGMA_GROWTH = 2.5
# With the correct matrix, σ̂ falls below this fraction of its first value within this many
# iterations, unless the first value is negligible relative to the RMS of the measurements.
_MAX_SIGMA_RATIO = 0.85
_MIN_CHECKED_ITERATIONS = 4
_NEGLIGIBLE_SIGMA = 1e-3
# With m = n, σ̂ does not fall, and is below this fraction of the standard deviation of r.
_MAX_SIGMA_TO_CONTRAST = 0.3
# Earlier iterations are too inaccurate to be averaged into the result.
_BURN_IN_ITERATIONS = 7
_MIRROR_COUNT = 4


@dataclasses.dataclass(frozen=True)
class SolverConfig:
    """The settings of a reconstruction."""

    iterations: int = DEFAULT_ITERATIONS
    flips: int = 1
    estimator: Estimator = DEFAULT_ESTIMATOR

    def __post_init__(self) -> None:
        require_count("iterations", self.iterations)
        require_choice("flips", self.flips, FLIP_COUNTS)

    def adapt_denoiser(self, problem: BatchedSolver, denoiser: ScaledDenoiser) -> ArrayDenoiser:
        """Returns `denoiser` for the solver's arrays and units, mirrored at each iteration."""
        adapted = ArrayDenoiser.create(denoiser, problem.get_solver().operator, _MIRROR_COUNT)
        return adapted.replace(flips=self.flips, scale=problem.scale)

    def run(
        self,
        problem: BatchedSolver,
        denoiser: ScaledDenoiser,
        seed: int,
        truth: np.ndarray | None = None,
    ) -> Solution:
        """Returns the stacked solutions in units of `problem.scale`, as `truth` must be."""
        solution = problem.map(self, self.adapt_denoiser(problem, denoiser), truth, seed)
        sigma = solution.info.sigma
        is_stable = np.isfinite(solution.image).reshape(len(sigma), -1).all(axis=1) & (
            sigma[:, -1] <= _MAX_SIGMA_GROWTH * sigma[:, 0]
        )
        if not is_stable.all():
            first = int(is_stable.argmin())
            raise DivergedError(
                f"the solver diverged on image {problem.indices[first]}: its noise estimate grew "
                f"{sigma[first, -1] / sigma[first, 0]:.3g} times; check the shape, the order and "
                "the matrix, and leave the choice of solver to auto"
            )
        return solution

    def __call__(
        self,
        key: jax.Array,
        solver: Solver,
        y: jax.Array,
        denoiser: ScaledDenoiser,
        truth: jax.Array | None,
    ) -> Solution:
        average = int(np.clip(self.iterations - _BURN_IN_ITERATIONS, 1, _MIRROR_COUNT))
        return solve(
            key,
            solver,
            y,
            denoiser,
            average=average,
            truth=truth,
            iterations=self.iterations,
            estimator=self.estimator,
        )


def check_convergence(solution: Solution) -> None:
    """Raises JaxsureError if σ̂ falls for no image, which indicates a wrong matrix.

    In message passing, σ̂ is the error in predicting each measurement from all the others.
    """
    sigma, contrast = solution.info.sigma, np.array([np.std(r) for r in solution.state.r])
    first, last = sigma[:, 0], sigma[:, -1]
    is_conclusive = sigma.shape[1] >= _MIN_CHECKED_ITERATIONS and np.max(first) > _NEGLIGIBLE_SIGMA
    if is_conclusive and np.all(
        last > np.maximum(_MAX_SIGMA_RATIO * first, _MAX_SIGMA_TO_CONTRAST * contrast)
    ):
        raise JaxsureError(
            "the matrix does not explain the measurements; check the order of its rows, the "
            "image's shape, and the order of its pixels"
        )
