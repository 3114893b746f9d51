"""Fan-beam CT with a flat detector."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsure.reconstruction.operators.interface import Operator


class FanBeam(Operator):
    """Line integrals through the disc inscribed in a square image, by Joseph's method.

    The geometry is ASTRA's `fanflat`, with lengths in pixels. The axis is at the image's middle.
    At 0° the source lies beyond the last row, and the detector runs along the columns.

    Attributes:
      angles: In degrees. The measurements reshape to (views, detector).
      offsets: Where each detector element's ray crosses the parallel line through the axis.
      source_distance: From the source to the axis.
      response: If given, filters each view by these gains on its cosine transform.
    """

    angles: Float[Array, " views"]
    offsets: Float[Array, " detector"]
    source_distance: Float[Array, ""]
    response: Float[Array, " detector"] | None = None

    def __call__(self, x: Float[Array, "width width"]) -> Float[Array, " rows"]:
        width = self.shape[0]
        # A ray steps along its major axis. One that is mostly horizontal reads the transpose.
        masked = x * self.disc
        lines = jnp.pad(jnp.concatenate([masked, masked.T]), [(0, 0), (1, 2)])
        pairs = jnp.stack([lines[:, :-1], lines[:, 1:]], axis=-1).reshape(-1, 2)
        steps = jnp.arange(width)[:, None]

        def project(angle: Float[Array, ""]) -> Float[Array, " detector"]:
            cosine, sine = jnp.cos(jnp.deg2rad(angle)), jnp.sin(jnp.deg2rad(angle))
            crossings = jnp.stack([-sine * self.offsets, cosine * self.offsets])
            directions = crossings - self.source_distance * jnp.stack([cosine, sine])[:, None]
            is_horizontal = jnp.abs(directions[1]) > jnp.abs(directions[0])
            major, minor = jnp.where(is_horizontal, crossings[::-1], crossings) + (width - 1) / 2
            major_step, minor_step = jnp.where(is_horizontal, directions[::-1], directions)
            slope = minor_step / major_step
            positions = jnp.clip(minor + (steps - major) * slope + 1, 0, width + 1)
            lower = jnp.floor(positions)
            indices = (steps + width * is_horizontal) * (width + 2) + lower.astype(jnp.int32)
            neighbours = pairs.at[indices].get(mode="promise_in_bounds")
            fractions = positions - lower
            samples = neighbours[..., 0] * (1 - fractions) + neighbours[..., 1] * fractions
            return samples.sum(axis=0) * jnp.sqrt(1 + slope**2)

        views = jax.lax.map(project, self.angles)
        if self.response is not None:
            spectra = jax.scipy.fft.dct(views, norm="ortho")
            views = jax.scipy.fft.idct(spectra * self.response, norm="ortho")
        return views.ravel()

    @property
    def disc(self) -> Bool[Array, "width width"]:
        offsets = jnp.arange(self.shape[0]) - (self.shape[0] - 1) / 2
        return offsets[:, None] ** 2 + offsets**2 <= (self.shape[0] / 2) ** 2
