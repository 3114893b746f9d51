"""Noise models, noise estimation, and the preprocessing that precedes it."""

from jaxsure.noise.models.distributions import (
    Correlated,
    Gaussian,
    Noise,
    PoissonGaussian,
    VarianceCurve,
    VarianceMap,
    get_correlation,
)

__all__ = [
    "Correlated",
    "Gaussian",
    "Noise",
    "PoissonGaussian",
    "VarianceCurve",
    "VarianceMap",
    "get_correlation",
]
