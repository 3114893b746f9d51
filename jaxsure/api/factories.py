"""Networks and divergence estimators, built from their names."""

import flax.linen as nn

from jaxsure import plugins
from jaxsure.divergence import ESTIMATORS, Estimator
from jaxsure.networks import NETWORKS, build_network
from jaxsure.training.recipe import create_default_unet


def make_network(name: str, **options: object) -> nn.Module:
    """Returns a built-in network or that of "MODULE:NAME", with `options` as its fields.

    The default size of "unet" depends on the device.
    """
    if name == "unet":
        default_unet = create_default_unet()
        options = {"width": default_unet.width, "depth": default_unet.depth, **options}
    plugin = plugins.find_plugin("network", name, NETWORKS)
    return build_network(name, plugin, **options)


def make_estimator(name: str, **options: object) -> Estimator:
    """Returns a built-in estimator or that of "MODULE:NAME", with `options` as its fields."""
    plugin = plugins.find_plugin("divergence", name, ESTIMATORS)
    return plugins.build_plugin("divergence", name, plugin, Estimator, **options)
