"""Estimates the measurement noise where D-VAMP cannot identify it.

With orthogonal rows, that noise is equivalent to white noise in the image, and σ̂² is low by
σ_w²·m/n. The bundled estimator measures all the noise in r, and the excess gives σ_w.
"""

import math

import numpy as np

from jaxsure.noise.estimation.fit import fit_frames
from jaxsure.reconstruction.solvers.amp import Solution
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from jaxsure.reconstruction.solvers.linear import DVAMP

# Eigenvalues of AAᵀ within this fraction of their mean count as equal.
_EIGENVALUE_TOLERANCE = 0.01
# An excess variance is significant above this many standard errors of the estimator, plus the
# variance of the scene's fine texture, at most this fraction of its standard deviation.
_STANDARD_ERRORS = 2.0
_MAX_RELATIVE_GRAIN = 1 / 8


def is_noise_unidentifiable(problem: BatchedSolver) -> bool:
    solver = problem.get_solver()
    if (
        problem.sigma is not None
        or not isinstance(solver, DVAMP)
        or solver.operator.block_count > 1
        or solver.operator.spatial_rank != 2
    ):
        return False
    eigenvalues = np.asarray(solver.gram.values)
    return bool(np.ptp(eigenvalues) < _EIGENVALUE_TOLERANCE * eigenvalues.mean())


def estimate_measurement_noise(problem: BatchedSolver, solution: Solution) -> float:
    """Returns σ_w in the original units of the measurements, or 0 if no excess is significant."""
    solver, excesses = problem.get_solver(), []
    assert isinstance(solver, DVAMP)
    for image, r, (variance,) in zip(
        solution.image, solution.state.r, solution.state.variance, strict=True
    ):
        channels = fit_frames([np.atleast_3d(r)], "gaussian", assume_noisy=True).channels
        if not all(fit.has_noise for fit in channels):
            return 0.0
        excess = np.mean([fit.sigma**2 for fit in channels]) - variance
        uncertainty = (
            _STANDARD_ERRORS * np.mean([fit.variance_error for fit in channels]) * variance
        )
        texture_variance = _MAX_RELATIVE_GRAIN**2 * np.var(image)
        excesses.append(excess if excess > uncertainty + texture_variance else 0.0)
    # Measurement noise affects every image, and texture only some, so the minimum is used.
    return problem.scale * math.sqrt(min(excesses) * float(np.mean(solver.gram.values)))
