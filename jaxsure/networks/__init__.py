"""Denoising networks. `Network` defines their contract."""

import flax.linen as nn

from jaxsure.networks.conversion import NetworkLike, build_network, convert_to_linen
from jaxsure.networks.dncnn import DnCNN
from jaxsure.networks.hollow import Hollow
from jaxsure.networks.hourglass import Hourglass
from jaxsure.networks.informed import InformedUNet
from jaxsure.networks.interface import (
    Function,
    Network,
    NetworkTraits,
    Variables,
    bind,
    get_network_traits,
)
from jaxsure.networks.mixture import Mixture
from jaxsure.networks.unet import UNet

NETWORKS: dict[str, type[nn.Module]] = {
    "unet": UNet,
    "informed": InformedUNet,
    "hollow": Hollow,
    "dncnn": DnCNN,
    "hourglass": Hourglass,
}

__all__ = [
    "NETWORKS",
    "DnCNN",
    "Function",
    "Hollow",
    "Hourglass",
    "InformedUNet",
    "Mixture",
    "Network",
    "NetworkLike",
    "NetworkTraits",
    "UNet",
    "Variables",
    "bind",
    "build_network",
    "convert_to_linen",
    "get_network_traits",
]
