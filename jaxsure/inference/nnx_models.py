"""Conversions between a `Model` and a `flax.nnx` module."""

from flax import nnx

from jaxsure.errors import JaxsureError, require_count, require_positive
from jaxsure.inference.model import Model
from jaxsure.networks.nnx_adapter import NNXAdapter, extract_variables, wrap_nnx


def convert_from_nnx(module: nnx.Module, *, sigma: float, channels: int = 1) -> Model:
    """Copies an NNX module that you trained into a model, for `denoise`, `solve` or `save_model`.

    Args:
      module: A denoiser of (..., H, W, C) images that have zero mean and white noise of sigma 1.
      sigma: The noise level of its training data before that normalisation.
      channels: The number of channels that it takes.

    Returns:
      A model with a copy of the module's current weights.

    Example:
      >>> from flax import nnx
      >>> module = nnx.Conv(1, 1, (3, 3), rngs=nnx.Rngs(0))
      >>> jaxsure.convert_from_nnx(module, sigma=25.0)(np.eye(8)).shape
      (8, 8)
    """
    if not isinstance(module, nnx.Module):
        raise JaxsureError(f"module must be a flax.nnx module, not {type(module).__name__}")
    require_positive("sigma", sigma)
    require_count("channels", channels)
    return Model.of(wrap_nnx(module), extract_variables(module), channels, sigma)


def convert_to_nnx(model: Model) -> nnx.Module:
    """Copies the weights of a model that was trained with an NNX network into a new module.

    Args:
      model: The model. For an LDAMP with a denoiser per layer, the last layer is used.

    Returns:
      An instance of your class in evaluation mode. It takes images with zero mean and sigma 1.

    Example:
      >>> from flax import nnx
      >>> model = jaxsure.convert_from_nnx(nnx.Conv(1, 1, (3, 3), rngs=nnx.Rngs(0)), sigma=1.0)
      >>> jaxsure.convert_to_nnx(model).kernel.shape
      (3, 3, 1, 1)
    """
    if not isinstance(model.network, NNXAdapter):
        raise JaxsureError(
            f"the model's network, {type(model.network).__name__}, is not a flax.nnx module"
        )
    return model.network.merge_variables(model.select_layer().variables)
