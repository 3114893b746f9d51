"""Converts what a user passes as a network to a linen module."""

import sys
from typing import TYPE_CHECKING

import flax.linen as nn

from jaxsure import plugins
from jaxsure.errors import JaxsureError

if TYPE_CHECKING:
    from flax import nnx

type NetworkLike = nn.Module | nnx.Module | type[nnx.Module]


def convert_to_linen(network: object) -> nn.Module:
    """Returns a linen module unchanged, or an adapter for an NNX module or class."""
    if isinstance(network, nn.Module):
        return network
    if not _is_nnx(network):
        raise JaxsureError(
            "network must be an instance of a flax.linen module, or a flax.nnx module or class, "
            f"not {type(network).__name__}; wrap a plain function in jaxsure.Function"
        )
    return build_network(type(network).__name__, network)


def build_network(name: str, plugin: object, **options: object) -> nn.Module:
    """Returns the network for a linen or NNX module, or for such a class with `options`."""
    if not _is_nnx(plugin):
        return plugins.build_plugin("network", name, plugin, nn.Module, **options)
    from jaxsure.networks.nnx_adapter import wrap_nnx

    plugins.check_options(name, plugin, options)
    return wrap_nnx(plugin, **options)  # type: ignore[arg-type]


def _is_nnx(candidate: object) -> bool:
    # Importing NNX is slow, and whoever made an NNX module has already done so.
    nnx_package = sys.modules.get("flax.nnx")
    candidate_class = candidate if isinstance(candidate, type) else type(candidate)
    return nnx_package is not None and issubclass(candidate_class, nnx_package.Module)
