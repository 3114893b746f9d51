"""The network contract: the traits that a network declares, and how it is called."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxsure.divergence import Denoiser
from jaxsure.errors import require_shape

# Flax variables by collection, such as "params" and "batch_stats".
type Variables = dict[str, PyTree]
type ImageBatch = Float[Array, "*batch height width channels"]


class Network(nn.Module):
    """The contract for a denoising network.

    It maps (..., H, W, C) images, in units of their noise level, to denoised ones. Any flax.linen
    or flax.nnx module that does so is accepted, and may declare any of these attributes;
    subclassing is optional. `jaxsure.testing.check_network` tests the declarations.

    Attributes:
      radius: No output depends on an input more than this many rows or columns away. If it is
        None, images are not tiled and the exact trace takes one jvp per pixel.
      stride: The network commutes with shifts by multiples of this.
      smooth: Whether it is free of kinks, so that a jvp divergence can train it. If it is None,
        training defaults to the finite difference, which is correct in both cases.
      inputs: The keyword arguments that it takes in addition to the image, each of which may be
        None: "extent", the rows and columns that are not padding; "variance", each pixel's noise
        variance; "context", the previous and the next frame; and "curve", "place" and "spectrum",
        the full noise description, as `InformedUNet` takes it.
      radii: For a hollow network, the rows and columns within which its method `band` gives the
        Jacobian in closed form.
    """

    radius = cast(int | None, None)
    stride = 1
    smooth = cast(bool | None, None)
    inputs = cast(tuple[str, ...], ())
    radii = cast(tuple[int, int] | None, None)


@dataclasses.dataclass(frozen=True)
class NetworkTraits:
    """What a network declares. The fields are the attributes of `Network`."""

    radius: int | None
    stride: int
    smooth: bool | None
    inputs: tuple[str, ...]
    radii: tuple[int, int] | None

    @property
    def hollow(self) -> bool:
        """Whether the network gives its Jacobian near the diagonal in closed form."""
        return self.radii is not None

    @property
    def informed(self) -> bool:
        """Whether the network is conditioned on the full noise description."""
        return "spectrum" in self.inputs


def get_network_traits(network: object) -> NetworkTraits:
    """Returns the traits of any module, with the defaults of `Network` for undeclared ones."""
    names = [field.name for field in dataclasses.fields(NetworkTraits)]
    return NetworkTraits(*(getattr(network, name, getattr(Network, name)) for name in names))


def bind(
    network: nn.Module,
    variables: Variables,
    precision: str = "float32",
    **inputs: PyTree,
) -> Denoiser:
    """Returns a network as a function of the image alone, with a `band` attribute if it is hollow.

    Args:
      network: The module.
      variables: Its variables.
      precision: The dtype of its convolutions and dense layers. The image, its local mean and
        skip connections from it are never rounded.
      **inputs: Further inputs. Those that the network does not declare are dropped.
    """
    traits = get_network_traits(network)
    inputs = {name: value for name, value in inputs.items() if name in traits.inputs}
    variables = jax.tree.map(lambda leaf: leaf.astype(precision), variables)

    def cast_layer_inputs(
        method: Callable[..., PyTree],
        arguments: tuple[PyTree, ...],
        keywords: dict[str, PyTree],
        context: nn.module.InterceptorContext,
    ) -> PyTree:
        if isinstance(context.module, nn.Conv | nn.Dense) and context.method_name == "__call__":
            arguments = tuple(x.astype(precision) for x in arguments)
        return method(*arguments, **keywords)

    def apply_method(y: ImageBatch, method: str | None = None) -> PyTree:
        y = y.astype(jnp.promote_types(precision, "float32"))
        with nn.intercept_methods(cast_layer_inputs):
            return network.apply(variables, y, **inputs, method=method)

    def fn(y: ImageBatch) -> ImageBatch:
        output = apply_method(y)
        require_shape(f"the output of {type(network).__name__}", output, y.shape)
        return output

    if traits.hollow:
        vars(fn)["band"] = functools.partial(apply_method, method="band")
    return fn


class Function(nn.Module):
    """A plain JAX function as a network.

    Attributes:
      fn: `fn(params, y)` denoises one (H, W, C) image, given in units of its noise level.
      init_params: `init_params(key)` returns the initial parameters, as any tree of arrays.
      radius, smooth: See `Network`.
    """

    fn: Callable[[PyTree, jax.Array], jax.Array]
    init_params: Callable[[PRNGKeyArray], PyTree]
    radius: int | None = None
    smooth: bool | None = None

    @nn.compact
    def __call__(self, y: ImageBatch) -> ImageBatch:
        params = self.param("weights", self.init_params)
        return jnp.vectorize(lambda x: self.fn(params, x), signature="(h,w,c)->(h,w,c)")(y)
