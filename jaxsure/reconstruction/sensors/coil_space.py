"""Linear maps of the coil axis: noise whitening and compression to virtual coils."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from numpy.typing import ArrayLike

from jaxsure.errors import JaxsureError
from jaxsure.reconstruction.problem import Correction

type Samples = Complex[np.ndarray, "coils samples"]

# Added to each noise variance, as a fraction of the mean, because a dead coil has none.
VARIANCE_FLOOR = 0.01
# The noise is read from this outermost fraction of the samples.
OUTER_FRACTION = 0.1
# Noise has equal power at all frequencies. A combination of coils holds mostly noise in the outer
# samples if those further in have at most this multiple of their power.
MAX_NOISE_POWER_RATIO = 1.25
# Such a combination is attenuated if its power is over this multiple of the median.
MIN_EXCESS_NOISE = 3.0
# Compression applies above the first count, and keeps at most the second.
MIN_VIRTUAL_COILS = 8
MAX_VIRTUAL_COILS = 16
# Between those counts, it discards at most this fraction of the signal's energy.
MAX_DISCARDED_ENERGY = 2e-4


class CoilTransform(NamedTuple):
    """A map from physical to virtual coils, and a bound on their RMS noise per complex sample."""

    matrix: Complex[np.ndarray, "virtual_coils coils"]
    noise_level: float
    corrections: tuple[Correction, ...]


def estimate_coil_transform(
    samples: Samples,
    radii: Float[np.ndarray, " samples"],
    noise_scan: ArrayLike | None,
    skipped: Collection[str] = (),
) -> CoilTransform:
    """Returns the map that whitens the noise and then compresses the coils, at equal energy.

    Args:
      samples: All measured samples.
      radii: Their distances from the k-space peak.
      noise_scan: Noise-only (coils, samples). Without it, the noise is read from the outer samples.
      skipped: May contain "coil_noise" and "coil_compression".
    """
    coil_count, corrections = len(samples), []
    shell_size = max(int(OUTER_FRACTION * len(radii)), 1)
    order = np.argsort(-radii)
    outer, inner = (
        samples[:, order[:shell_size]],
        samples[:, order[2 * shell_size : 3 * shell_size]],
    )
    matrix = np.eye(coil_count)
    if noise_scan is not None:
        variances, directions = _decompose_covariance(_validate_noise_scan(noise_scan, coil_count))
        source = "the noise scan"
    else:
        variances, directions = _estimate_noise_variances(outer, inner, samples)
        source = "outer k-space"
    if "coil_noise" not in skipped and np.ptp(variances) > 0:
        gains = (variances / variances.mean() + VARIANCE_FLOOR) ** -0.5
        matrix = (directions * gains) @ directions.conj().T
        matrix *= np.linalg.norm(samples) / np.linalg.norm(matrix @ samples)
        ratio = float(gains.max() / gains.min())
        message = f"Coil noise levels differ {ratio:.1f}-fold in {source}, and were whitened"
        corrections.append(Correction("coil_noise", ratio, message))
    if "coil_compression" not in skipped and coil_count > MIN_VIRTUAL_COILS:
        energies, directions = _decompose_covariance(matrix @ samples)
        # The weakest direction gives the noise, which compression is free to discard.
        discarded = np.cumsum(energies - energies[0])
        count = np.sum(discarded > MAX_DISCARDED_ENERGY * discarded[-1])
        count = int(np.clip(count, MIN_VIRTUAL_COILS, MAX_VIRTUAL_COILS))
        if count < coil_count:
            matrix = directions[:, -count:].conj().T @ matrix
            message = f"{coil_count} coils were compressed to {count} virtual coils"
            corrections.append(Correction("coil_compression", count, message))
    noise_level = float(np.mean(np.abs(matrix @ outer) ** 2) ** 0.5)
    return CoilTransform(matrix.astype(np.complex64), noise_level, tuple(corrections))


def _decompose_covariance(
    samples: Samples,
) -> tuple[Float[np.ndarray, " coils"], Complex[np.ndarray, "coils coils"]]:
    samples = samples.astype(complex)
    return np.linalg.eigh(samples @ samples.conj().T / samples.shape[1])


def _estimate_noise_variances(
    outer: Samples, inner: Samples, samples: Samples
) -> tuple[Float[np.ndarray, " coils"], Complex[np.ndarray, "coils coils"]]:
    """Returns equal variances, except along directions that clearly hold more noise.

    The outer samples contain signal too, and whitening that would discard information.
    """
    powers, directions = _decompose_covariance(outer)
    typical = np.quantile(powers, 0.5, method="lower")
    if outer.shape[1] < 10 * len(outer) or typical <= 1e-6 * powers[-1]:
        return np.ones(len(outer)), directions
    inner_powers, mean_powers = (
        np.mean(np.abs(directions.conj().T @ x) ** 2, axis=1) for x in (inner, samples)
    )
    is_flat = inner_powers < MAX_NOISE_POWER_RATIO * powers
    # Fine detail can be flat too, but it is as concentrated in the coils as the coarse signal is.
    is_unlike_signal = (
        powers * mean_powers.max() > MIN_EXCESS_NOISE * powers[mean_powers.argmax()] * mean_powers
    )
    is_noise = is_flat & is_unlike_signal & (powers > MIN_EXCESS_NOISE * typical)
    return np.where(is_noise, powers, typical), directions


def _validate_noise_scan(noise_scan: ArrayLike, coil_count: int) -> Samples:
    noise = np.asarray(noise_scan, complex)
    has_valid_shape = noise.ndim == 2 and len(noise) == coil_count
    if not (has_valid_shape and np.isfinite(noise).all() and noise.any()):
        raise JaxsureError(
            f"noise_scan of shape {noise.shape} must be ({coil_count}, samples), finite and nonzero"
        )
    return noise
