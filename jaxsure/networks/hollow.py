"""A blind-spot network for real detectors, whose forward pass also gives its divergence."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxsure.divergence.closed_form import Band
from jaxsure.errors import JaxsureError, require_count
from jaxsure.networks.extent import Extent, create_extent_mask
from jaxsure.networks.interface import ImageBatch
from jaxsure.networks.layers import SMALL_KERNEL_INIT, apply_gate
from jaxsure.networks.taps import Taps, correlate, create_sector_masks

# A fraction of the mean variance. A fitted variance can reach zero in an image's darkest parts.
_MIN_VARIANCE = 0.01

type _Planes = Float[Array, "*batch channels height width"]


class Hollow(nn.Module):
    """A denoiser that is linear in a hole around each pixel, and unconstrained outside it.

        f = g + Σ aₖ (mₖ − g)

    The mₖ are means of y over sectors of the hole, one of which is the pixel itself. The estimate g
    and the weights a are computed from outside the hole, so a gives the Jacobian within it. SURE
    then needs only the noise covariance, whatever the distribution. Channels are denoised
    separately.

    Attributes:
      width: The number of features per pixel.
      depth: The number of gated layers.
      hole: The hole's radius in rows and in columns, which must span the noise correlation. If it
        is None, training sets it from the noise.
      slices: Also read the previous and the next frame, from `context`.
      variance_map: Also read the centre pixel's variance, which must not depend on its value.
    """

    width: int = 48
    depth: int = 2
    hole: tuple[int, int] | None = None
    slices: bool = False
    variance_map: bool = False

    stride = 1
    smooth = True

    def __post_init__(self) -> None:
        require_count("width", self.width)
        require_count("depth", self.depth)
        if self.hole is not None:
            object.__setattr__(self, "hole", tuple(self.hole))
        for radius in self.radii:
            require_count("hole", radius, minimum=0)
        super().__post_init__()

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("extent", "variance", "context") if self.slices else ("extent", "variance")

    def for_noise(
        self, correlation_radii: tuple[int, int], slices: bool, variance_map: bool
    ) -> Hollow:
        """Returns a copy whose hole spans `correlation_radii`, unless `hole` is already set."""
        hole = correlation_radii if self.hole is None else self.hole
        return self.clone(hole=hole, slices=self.slices or slices, variance_map=variance_map)

    @property
    def title(self) -> str:
        rows, columns = (2 * radius + 1 for radius in self.radii)
        slices = " that reads the neighbouring slices" if self.slices else ""
        return f"a hollow network of width {self.width} with a {rows}x{columns} hole{slices}"

    @property
    def radii(self) -> tuple[int, int]:
        return self.hole or (0, 0)

    @property
    def radius(self) -> int:
        return max(Taps.from_hole(self.radii).radius, *self.radii)

    def __call__(
        self,
        y: ImageBatch,
        variance: ImageBatch | None = None,
        context: Float[Array, "*batch height width channels 2"] | None = None,
        extent: Extent | None = None,
    ) -> ImageBatch:
        """Denoises `y`, given in units of the RMS noise level; see `band`."""
        return self.band(y, variance, context, extent).output

    @nn.compact
    def band(
        self,
        y: ImageBatch,
        variance: ImageBatch | None = None,
        context: Float[Array, "*batch height width channels 2"] | None = None,
        extent: Extent | None = None,
    ) -> Band:
        """Returns the output, and its Jacobian within the hole.

        Args:
          y: The noisy image.
          variance: Each pixel's noise variance; 1 by default.
          context: With `slices`, the previous and the next frame.
          extent: The rows and columns of `y` that are image, if the rest is padding.
        """
        if self.slices and context is None and not self.is_initializing():
            raise JaxsureError(
                "a network that reads neighbouring slices needs a stack; use denoise"
            )
        dtype = y.dtype
        y = _move_channels_first(y).astype(jnp.float32)
        mask = create_extent_mask(y.shape[-2:], extent)[..., 0].astype(y.dtype)
        variance = jnp.ones_like(y) if variance is None else _move_channels_first(variance)
        mean, scale, features = self._compute_features(y, variance, context, mask)

        x = nn.Dense(self.width)(features.astype(dtype))
        for _ in range(self.depth):
            value, gate = (nn.Dense(self.width)(x) for _ in range(2))
            x += nn.Dense(self.width, kernel_init=SMALL_KERNEL_INIT)(apply_gate(value, gate))
        sectors = create_sector_masks(self.radii)
        head = nn.Dense(len(sectors) + 1, kernel_init=nn.initializers.normal(1e-3))(x)
        head = head.astype(y.dtype)

        # At initialisation, the centre pixel's weight rises with the local signal-to-noise ratio.
        pixel_counts = correlate(mask, sectors)
        logits = head[..., 1:] + 2 * features[..., :1] * (np.arange(len(sectors)) == 0) - 2
        odds = jnp.where(pixel_counts > 0, jnp.exp(20 * jnp.tanh(logits / 20)), 0)
        sector_weights = odds / (1 + odds.sum(-1, keepdims=True))
        pixel_weights = sector_weights / jnp.maximum(pixel_counts, 1)

        def sum_over_hole(planes: _Planes, kernel: ArrayLike = 1.0) -> _Planes:
            return jnp.sum(pixel_weights * correlate(planes * mask, sectors * kernel), axis=-1)

        def apply_jacobian(vector: ImageBatch, kernel: ArrayLike) -> ImageBatch:
            return _move_channels_last(sum_over_hole(_move_channels_first(vector), kernel))

        output = (mean + scale * head[..., 0]) * (1 - sector_weights.sum(-1)) + sum_over_hole(y)
        return Band(_move_channels_last(output), self.radii, apply_jacobian)

    def _compute_features(
        self,
        y: _Planes,
        variance: _Planes,
        context: Float[Array, "*batch height width channels 2"] | None,
        mask: Float[Array, "height width"],
    ) -> tuple[_Planes, _Planes, Float[Array, "*batch channels height width features"]]:
        """Returns the mean and scale outside the hole, and the box means normalised by them."""
        taps = Taps.from_hole(self.radii)
        box_means = taps.compute_means(y * mask)
        coverage = taps.compute_coverage(mask)
        mean = taps.average(box_means, coverage)
        detail = box_means - mean * coverage
        nearest = taps.select_nearest()
        local_variance = nearest.average(
            nearest.compute_means(variance * mask), nearest.compute_coverage(mask)
        )
        local_variance = jnp.maximum(local_variance, 0) + _MIN_VARIANCE
        scale = jnp.sqrt(local_variance + taps.average(detail**2, coverage))
        if self.slices:
            frame_taps = Taps.create_for_adjacent_frame()
            offset = mean * frame_taps.compute_coverage(mask)
            frames = [y, y]
            if context is not None:
                frames = [_move_channels_first(context[..., index]) for index in range(2)]
            frame_details = [frame_taps.compute_means(frame * mask) - offset for frame in frames]
            # These do not contribute to `scale`, so they need a bound.
            frame_details = [8 * jnp.tanh(x / (8 * scale)) * scale for x in frame_details]
            detail = jnp.concatenate([detail, *frame_details], axis=-3)
        log_levels = [jnp.log(scale**2 / (2 * local_variance)), jnp.log(local_variance) / 2]
        if self.variance_map:
            log_levels.append(jnp.log((variance[..., None, :, :] + _MIN_VARIANCE) / local_variance))
        features = jnp.concatenate([*log_levels, detail * (1.5 / scale)], axis=-3)
        return mean[..., 0, :, :], scale[..., 0, :, :], _move_channels_last(features)


def _move_channels_first(image: ImageBatch) -> _Planes:
    return jnp.moveaxis(image, -1, -3)


def _move_channels_last(planes: _Planes) -> ImageBatch:
    return jnp.moveaxis(planes, -3, -1)
