"""Model files: safetensors, with the settings as JSON in the header."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from jaxsure import networks
from jaxsure.data.bands import convert_to_spectrum
from jaxsure.errors import JaxsureError, require_count, require_positive
from jaxsure.inference.model import Model, infer_variable_shapes
from jaxsure.io import tensors
from jaxsure.io.schemas import SCHEMAS, Schema, get_schema
from jaxsure.noise.models.description import NoiseFit

FORMAT_VERSION = 3
# Defaults for the header fields that formats 1 and 2 lack.
_HEADER_DEFAULTS = {"noise": None, "white": True, "holdout_side": None, "solver": None}
# The header fields that need no conversion.
_MODEL_SCHEMA = Schema("Model", "channels", "layers", "white", "holdout_side", "solver")
_CLASS_BY_KIND: dict[str, type[nn.Module]] = {
    "unet": networks.UNet,
    "informed": networks.InformedUNet,
    "hollow": networks.Hollow,
    "dncnn": networks.DnCNN,
    "hourglass": networks.Hourglass,
    "mixture": networks.Mixture,
}
_KIND_BY_CLASS = {network_class: kind for kind, network_class in _CLASS_BY_KIND.items()}
_DIGESTS_TENSOR = "seen"
_MAX_DEPTH = 1024
_BUNDLED_PATH = Path(__file__).parents[1] / "weights" / "denoiser.safetensors"


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes a model, with everything needed to apply it, as one safetensors file.

    Args:
      model: From `train` or `train_ldamp`.
      path: The destination, which is written atomically.

    Example:
      >>> jaxsure.save_model(jaxsure.bundled_model(), "model.safetensors")
    """
    header = {
        "format_version": FORMAT_VERSION,
        "network": _encode_network(model.network),
        "sigma": float(model.sigma),
        "held_out_mse": None if np.isnan(model.held_out_mse) else float(model.held_out_mse),
        "noise": model.noise and model.noise.to_json(),
        **_MODEL_SCHEMA.get_fields(model),
    }
    weights = tensors.flatten_by_path(model.variables)
    tensors.save_tensor_file(Path(path), "model", header, weights | {_DIGESTS_TENSOR: model.seen})


def load_model(path: str | os.PathLike[str], network: networks.NetworkLike | None = None) -> Model:
    """Reads a model of any released format.

    Args:
      path: A file from `save_model` or `jaxsure train`.
      network: The network, if it is not a built-in one: a linen module, or an NNX module or
        class. A model file holds no code.

    Returns:
      The model.

    Example:
      >>> jaxsure.save_model(jaxsure.bundled_model(), "model.safetensors")
      >>> jaxsure.load_model("model.safetensors").radius
      55
    """
    return _read_model(Path(path), network, check_shapes=True)


def _read_model(path: Path, network: networks.NetworkLike | None, check_shapes: bool) -> Model:
    """`check_shapes` compares the weights with the network, which takes a quarter of a second."""
    with tensors.open_tensor_file(path, "model", FORMAT_VERSION) as (header, weights):
        header = _HEADER_DEFAULTS | header
        require_positive("sigma", header["sigma"])
        require_count("channels", header["channels"])
        network = (
            _decode_network(header["network"])
            if network is None
            else networks.convert_to_linen(network)
        )
        training_digests = weights.pop(_DIGESTS_TENSOR)
        expected = (
            infer_variable_shapes(network, header["channels"])
            if check_shapes
            else unflatten_dict(weights, "/")
        )
        layer_shape = () if header["layers"] is None else (header["layers"],)
        return Model(
            tensors.unflatten_like(expected, weights, layer_shape),
            header["sigma"],
            np.nan if header["held_out_mse"] is None else header["held_out_mse"],
            training_digests,
            network,
            noise=header["noise"] and NoiseFit.from_json(_migrate_noise(header)),
            **_MODEL_SCHEMA.get_arguments({key: header[key] for key in _MODEL_SCHEMA.attributes}),
        )


@functools.cache
def bundled_model() -> Model:
    """Returns the model that ships with jaxsure, for noise of any kind and level.

    Returns:
      The same model at every call.

    Example:
      >>> jaxsure.bundled_model().informed
      True
    """
    model = _read_model(_BUNDLED_PATH, None, check_shapes=False)
    variables = jax.tree.map(lambda weight: weight.astype(np.float32), model.variables)
    return dataclasses.replace(model, variables=variables)


def _migrate_noise(header: dict[str, Any]) -> dict[str, Any]:
    """Returns the header's noise description in the form of format 3."""
    noise = header["noise"]
    if header["format_version"] >= 3:
        return noise
    channels = [
        channel
        | {
            "spectrum": convert_to_spectrum(np.array(channel["correlation"], float)),
            "gaussian": not channel["doubt"],
            "curve": None,
            "mosaic": False,
        }
        for channel in noise["channels"]
    ]
    return noise | {"channels": channels, "spectrum": None}


def _encode_network(network: nn.Module) -> dict[str, Any]:
    """Returns a network as JSON. A user's network is stored as a label only."""
    schema = get_schema(network)
    if type(network) not in _KIND_BY_CLASS:
        return {"kind": "custom", "class": schema.label}
    return {"kind": _KIND_BY_CLASS[type(network)]} | {
        key: _encode_network(value) if isinstance(value, nn.Module) else value
        for key, value in sorted(schema.get_fields(network).items())
    }


def _decode_network(description: dict[str, Any]) -> nn.Module:
    kind = description.pop("kind")
    if kind == "custom":
        raise JaxsureError(
            f"was trained with a custom network, {description['class']}; pass it as network"
        )
    for key in ("depth", "hole"):
        if np.max(description.get(key) or 0) > _MAX_DEPTH:
            raise JaxsureError(
                f"network {key}={description[key]} exceeds the limit of {_MAX_DEPTH}"
            )
    fields = {
        key: _decode_network(value) if isinstance(value, dict) else value
        for key, value in description.items()
    }
    network_class = _CLASS_BY_KIND[kind]
    return network_class(**SCHEMAS[network_class].get_arguments(fields))
