"""A trained denoiser."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from jaxsure import compiler
from jaxsure.data.tiling import plan_tiles
from jaxsure.divergence.closed_form import Band, require_hollow
from jaxsure.errors import JaxsureError
from jaxsure.inference.standardization import Standardization
from jaxsure.inference.traits import DenoiserTraits
from jaxsure.networks import bind
from jaxsure.noise.models.description import ChannelFit, NoiseFit
from jaxsure.noise.models.distributions import Gaussian

type Image = Float[Array, "height width channels"]

# Relative to the image's largest deviation from its mean. A smaller sigma counts as zero, since
# the squares of the standardised image could overflow float32.
_MIN_RELATIVE_SIGMA = 1e-9


@struct.dataclass
class Model:
    """A network and its weights: a pytree, and a pure function of a noisy image.

    The network receives each image minus its mean and divided by its noise level, so results do
    not depend on the data's offset or units.

    Attributes:
      variables: The network's flax variables.
      sigma: The noise level of the training data, in their units.
      held_out_mse: SURE on the pixels that were held out from training, in those units squared.
      seen: Digests of the training images, on which SURE would be optimistic.
      network: The flax module.
      channels: The number of channels that it takes jointly. With 1, it takes any number, one at
        a time.
      layers: For an LDAMP with a denoiser per layer, the number of layers; `variables` then has a
        leading axis of that length. With None, all layers share one denoiser.
      noise: The noise in the training data, if those were images.
      white: Whether the network assumes white noise of one level when it has no description.
      holdout_side: The size in pixels of the blocks that training held out, or None if unknown.
      solver: The only solver that it suits, if its training loss was on that solver's result.
    """

    variables: PyTree
    sigma: float
    held_out_mse: float
    seen: np.ndarray | tuple[int, ...]
    network: nn.Module = struct.field(pytree_node=False)
    channels: int = struct.field(pytree_node=False)
    layers: int | None = struct.field(pytree_node=False, default=None)
    noise: NoiseFit | None = struct.field(pytree_node=False, default=None)
    white: bool = struct.field(pytree_node=False, default=True)
    holdout_side: int | None = struct.field(pytree_node=False, default=None)
    solver: str | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def of(
        cls, network: nn.Module, variables: PyTree, channels: int = 1, sigma: float = 1.0
    ) -> Model:
        """Returns a model that has no record of training."""
        return cls(variables, sigma, np.nan, np.zeros(0, np.uint32), network, channels)

    @functools.cached_property
    def traits(self) -> DenoiserTraits:
        return DenoiserTraits.from_network(self.network, self.channels, self.white)

    @property
    def radius(self) -> int | None:
        """The receptive radius, for `Exact`."""
        return self.traits.radius

    @property
    def informed(self) -> bool:
        """Whether the network takes a description of the noise, and so supports any noise."""
        return self.traits.is_noise_conditioned

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raises JaxsureError unless `shape` is (H, W, C) with a supported channel count."""
        if len(shape) != 3 or self.channels not in (1, shape[-1]):
            raise JaxsureError(
                f"the model takes images of {self.channels} channel(s), not of shape {shape}"
            )

    def select_layer(self, index: jax.Array | int = -1) -> Model:
        """Returns the denoiser of a solver's iteration `index`. The last serves all later ones."""
        if self.layers is None:
            return self
        index = jnp.minimum(index, self.layers - 1)
        variables = jax.tree.map(lambda stacked: jnp.asarray(stacked)[index], self.variables)
        return dataclasses.replace(self, variables=variables, layers=None)

    def get_training_noise(self, channel_count: int) -> NoiseFit:
        """Returns the noise that the model expects in an image of `channel_count` channels."""
        if self.noise is not None and len(self.noise.channels) == channel_count:
            return self.noise
        white = ChannelFit.from_model(Gaussian(float(self.sigma)))
        return NoiseFit((self.noise.channels[0] if self.noise else white,) * channel_count)

    def __call__(
        self,
        y: ArrayLike,
        sigma: ArrayLike | None = None,
        spectrum: ArrayLike | None = None,
        *,
        tile_size: int | None = None,
    ) -> jax.Array:
        """Applies the network, with no noise estimation, postprocessing or verification.

        The image's mean is a constant in derivatives, so that `radius` holds. The built-in networks
        do not depend on it.

        Args:
          y: A noisy (H, W) or (H, W, C) image, or a batch of shape (..., H, W, C). The real and
            imaginary parts of a complex image are denoised separately.
          sigma: The RMS noise level in the units of `y`, and of each part if `y` is complex: a
            scalar, one per channel of an image, or one per image of a batch. At 0 the result is
            `y`. It defaults to the level of the training data. The bundled model has no default,
            since it serves every level and unit.
          spectrum: (6, 6), the noise variance in each frequency band relative to a pixel's. The
            default is white. Only a noise-conditioned network uses it.
          tile_size: If given, an image of over `tile_size`² pixels is processed in overlapping
            tiles. The result is the same, and memory is bounded, for gradients too.
        """
        y = jnp.asarray(y)
        apply = functools.partial(self, spectrum=spectrum, tile_size=tile_size)
        if y.ndim > 3:
            self._check_sigma(sigma)
            sigmas = None if sigma is None else jnp.broadcast_to(sigma, y.shape[:-3])
            return jax.vmap(apply)(y, sigmas)
        if jnp.iscomplexobj(y):
            real, imaginary = jax.vmap(lambda part: apply(part, sigma))(jnp.stack([y.real, y.imag]))
            return real + 1j * imaginary
        standardized, variance, restore_units = self._standardize(y, sigma)
        denoise = functools.partial(self._apply_network, spectrum=spectrum)
        if tile_size is None:
            return restore_units(denoise(standardized, variance))
        return restore_units(_map_tiles(denoise, standardized, variance, self.traits, tile_size))

    def band(self, y: ArrayLike) -> Band:
        """Returns the Jacobian near its diagonal for `ClosedForm`. The network must be hollow."""
        standardized, variance, restore_units = self._standardize(jnp.asarray(y), None)
        require_hollow(self.traits.has_blind_spot)
        fn = bind(
            self.network, self.select_layer().variables, standardized.dtype.name, variance=variance
        )
        output, radii, apply_band = fn.band(standardized)  # type: ignore[attr-defined]

        def apply_to_image(vector: jax.Array, kernel: jax.Array) -> jax.Array:
            return apply_band(vector.reshape(standardized.shape), kernel).reshape(vector.shape)

        return Band(restore_units(output), radii, apply_to_image)

    def _apply_network(
        self, standardized: Image, variance: Image | None, spectrum: ArrayLike | None
    ) -> Image:
        traits, channel_count = self.traits, standardized.shape[-1]
        is_joint = (
            channel_count == self.channels
            or (traits.is_noise_conditioned and channel_count == 3)
            or traits.has_blind_spot
        )
        if spectrum is not None:
            plane_channel_count = channel_count if is_joint else 1
            spectrum = jnp.broadcast_to(spectrum, (plane_channel_count, *jnp.shape(spectrum)[-2:]))
        fn = bind(
            self.network,
            self.select_layer().variables,
            standardized.dtype.name,
            variance=variance,
            spectrum=spectrum,
        )
        if is_joint:
            return fn(standardized)
        planes = jnp.moveaxis(standardized, -1, 0)[..., None]
        return jnp.concatenate(list(fn(planes)), axis=-1)

    def _standardize(
        self, y: jax.Array, sigma: ArrayLike | None
    ) -> tuple[Image, Image | None, Callable[[Image], jax.Array]]:
        """Returns `y` in noise units, its variance if that is not 1, and the inverse mapping."""
        image = y[..., None] if y.ndim == 2 else y
        self.check_shape(image.shape)
        self._check_sigma(sigma)
        level = jnp.asarray(self.sigma if sigma is None else sigma)
        variance = None
        if sigma is None and self.noise is not None:
            fits = self.get_training_noise(image.shape[2]).channels
            level = jnp.array([fit.sigma if fit.has_noise else self.sigma for fit in fits])
            if any(fit.gain for fit in fits):
                variances = [
                    jnp.broadcast_to(fit.compute_variance(plane), plane.shape)
                    for fit, plane in zip(fits, jnp.moveaxis(image, -1, 0), strict=True)
                ]
                variance = jnp.stack(variances, axis=-1) / level**2
        mean = jax.lax.stop_gradient(image.mean((0, 1)))
        amplitude = jax.lax.stop_gradient(jnp.abs(image - mean).max())
        is_noiseless = jnp.abs(level) <= _MIN_RELATIVE_SIGMA * amplitude
        # The discarded branch must stay finite too, or its NaNs would reach the gradients.
        level = jnp.where(is_noiseless, jnp.where(amplitude > 0, amplitude, 1), level)
        standardization = Standardization(mean, level)

        def restore_units(output: Image) -> jax.Array:
            return jnp.where(is_noiseless, image, standardization.invert(output)).reshape(y.shape)

        return standardization.apply(image), variance, restore_units

    def _check_sigma(self, sigma: ArrayLike | None) -> None:
        if sigma is None:
            # A noise-conditioned network that was never fitted to a data set has no units.
            if self.informed and self.noise is None and not np.size(self.seen):
                raise JaxsureError(
                    "sigma is required, as this model has no default noise level: call "
                    "model(y, sigma) in the units of y, or jaxsure.denoise(y) to estimate it"
                )
        elif not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(sigma)):
            levels = np.asarray(sigma)
            if not np.all(np.isfinite(levels) & (levels >= 0)):
                raise JaxsureError(f"sigma must be finite and non-negative, not {sigma}")


def _map_tiles(
    denoise: Callable[[Image, Image | None], Image],
    image: Image,
    variance: Image | None,
    traits: DenoiserTraits,
    tile_size: int,
) -> Image:
    """Applies `denoise` to one tile at a time, and recomputes its activations for gradients."""
    if traits.radius is None:
        return denoise(image, variance)
    tiles = plan_tiles(image.shape, traits.radius, traits.stride, tile_size)
    if len(tiles) == 1:
        return denoise(image, variance)
    windows = jax.tree.map(
        lambda array: jnp.stack([array[tile.window] for tile in tiles]), (image, variance)
    )
    outputs = jax.lax.map(jax.checkpoint(lambda window: denoise(*window)), windows)
    for tile, output in zip(tiles, outputs, strict=True):
        image = image.at[tile.target].set(output[tile.inner])
    return image


def initialize_variables(network: nn.Module, channels: int, seed: int) -> PyTree:
    """Returns random flax variables for images with `channels` channels."""
    return _get_initializer()(network, channels, seed)


def infer_variable_shapes(network: nn.Module, channels: int) -> PyTree:
    """Returns the `jax.ShapeDtypeStruct` of each variable, without computing any."""
    return jax.eval_shape(functools.partial(_initialize_network, network, channels), 0)


@functools.cache
def _get_initializer() -> Callable[[nn.Module, int, int], PyTree]:
    return compiler.jit(_initialize_network, skip_optimization=True, static_argnums=(0, 1))


def _initialize_network(network: nn.Module, channels: int, seed: int) -> PyTree:
    # This generator is one XLA operation, and compiles much faster than the default.
    key = jax.random.key(seed, impl="unsafe_rbg")
    return network.init(key, jnp.zeros((16, 16, channels), jnp.float32))
