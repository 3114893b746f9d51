"""Runs a `flax.nnx` module as a linen module, which is what the rest of the package takes."""

import collections
import functools
import hashlib
import inspect
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, PyTree

from jaxsure.divergence.closed_form import Band
from jaxsure.errors import JaxsureError, summarize_exception
from jaxsure.networks.interface import ImageBatch, Variables, get_network_traits

_VARIABLE_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
# Wrapping an unchanged module again returns the same adapter, which shares compiled programs.
_RECENT_ADAPTERS: collections.deque[tuple[object, NNXAdapter]] = collections.deque(maxlen=8)


class NNXAdapter(nn.Module):
    """The base of the linen classes that `wrap_nnx` creates, one for each NNX module.

    Parameters and batch statistics become the collections "params" and "batch_stats", named by
    their dotted paths. Any other state is a constant. The module runs in evaluation mode, so
    dropout is off: SURE needs a deterministic function.

    Attributes:
      digest: Identifies the module's weights at construction, so that a checkpoint is not resumed
        from other initial weights.
    """

    digest: str

    @staticmethod
    def create_module(key: Array | None = None) -> nnx.Module:
        """Returns a new copy of the module. For a class, `key` seeds its weights."""
        raise NotImplementedError

    @nn.nowrap
    def merge_variables(self, variables: Variables) -> nnx.Module:
        """Returns a new NNX module, in evaluation mode, that holds `variables`."""
        module = self.create_module()
        for collection in _VARIABLE_TYPES:
            for name, variable in _get_variables(module, collection).items():
                variable.set_value(jnp.asarray(variables[collection][name]))
        module.eval()
        return module

    def __call__(self, y: ImageBatch, **inputs: PyTree) -> ImageBatch:
        return self._call_method("__call__", y, inputs)

    def band(self, y: ImageBatch, **inputs: PyTree) -> Band:
        return self._call_method("band", y, inputs)

    @nn.compact
    def _call_method(self, method: str, y: ImageBatch, inputs: dict[str, PyTree]) -> PyTree:
        if self.is_initializing():
            initial_module = self.create_module(self.make_rng("params"))
            for collection in _VARIABLE_TYPES:
                for name, variable in _get_variables(initial_module, collection).items():
                    self.put_variable(collection, name, variable.get_value())
        module = self.merge_variables(dict(self.variables))
        for _, layer in nnx.iter_modules(module):
            # `bind` sets the precision through the dtype of the weights.
            if isinstance(layer, nnx.Conv | nnx.Linear) and layer.dtype is None:
                layer.dtype = layer.kernel.dtype
        statistics = _get_variables(module, "batch_stats")
        is_training = self.is_mutable_collection("batch_stats") and not self.is_initializing()
        if is_training:
            module = nnx.recursive_map(_record_batch_statistics, module)
        try:
            output = getattr(module, method)(y, **inputs)
        except (TypeError, ValueError) as error:
            raise JaxsureError(
                f"the network {type(self).__name__} failed on an input of shape {y.shape}; it must "
                f"take (..., H, W, C) with the data's channel count: {summarize_exception(error)}"
            ) from error
        if is_training:
            for name, variable in statistics.items():
                self.put_variable("batch_stats", name, variable.get_value())
        # Only the layers' products are rounded to the precision, as for a linen module.
        return output.astype(y.dtype) if isinstance(output, jax.Array) else output


class _StatisticsRecorder(nnx.Module):
    """Stores a batch's statistics in a `BatchNorm`, and normalises by them.

    `nnx.BatchNorm` stops the gradient of what it stores. Training needs that gradient, because it
    computes the loss from the stored statistics.
    """

    def __init__(self, layer: nnx.BatchNorm) -> None:
        self.layer = layer

    def __call__(
        self,
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Bool[Array, "..."] | None = None,
    ) -> Array:
        axes = tuple(np.delete(np.arange(x.ndim), self.layer.axis).tolist())
        self.layer.mean.set_value(x.mean(axes, where=mask))
        self.layer.var.set_value(x.var(axes, where=mask))
        return self.layer(x, use_running_average=True)


def _record_batch_statistics(path: tuple[object, ...], node: object) -> object:
    return _StatisticsRecorder(node) if isinstance(node, nnx.BatchNorm) else node


def wrap_nnx(source: nnx.Module | type[nnx.Module], **options: object) -> NNXAdapter:
    """Returns a linen module that runs an NNX module.

    Args:
      source: An instance, whose current weights are copied as the initial ones; or a class, which
        is constructed with `rngs=` for each seed.
      **options: Further arguments for a class.
    """
    if isinstance(source, type):
        return _wrap_class(source, tuple(sorted(options.items())))
    return _create_adapter(source, None)


def extract_variables(module: nnx.Module) -> Variables:
    """Returns a copy of the variables of `module`, laid out as its adapter takes them."""
    variables = {
        collection: {
            name: np.array(variable.get_value())
            for name, variable in _get_variables(module, collection).items()
        }
        for collection in _VARIABLE_TYPES
    }
    return {name: arrays for name, arrays in variables.items() if arrays}


@functools.cache
def _wrap_class(
    module_class: type[nnx.Module], options: tuple[tuple[str, object], ...]
) -> NNXAdapter:
    def construct(key: Array) -> nnx.Module:
        arguments = dict(options)
        if "rngs" in inspect.signature(module_class.__init__).parameters:
            arguments["rngs"] = nnx.Rngs(key)
        return module_class(**arguments)

    try:
        template = construct(jax.random.key(0))
    except TypeError as error:
        raise JaxsureError(
            f"cannot make the network {module_class.__name__}: {summarize_exception(error)}"
        ) from error
    return _create_adapter(template, construct)


def _create_adapter(
    template: nnx.Module, construct: Callable[[Array], nnx.Module] | None
) -> NNXAdapter:
    """Returns an instance of a subclass with the name and the traits of `template`."""
    graph, state = nnx.split(nnx.clone(template))

    def create_module(key: Array | None = None) -> nnx.Module:
        if key is None or construct is None:
            return nnx.merge(graph, state, copy=True)
        return construct(key)

    arrays = jax.tree.leaves(nnx.filter_state(state, nnx.Not(nnx.RngState)))
    digest = hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays))
    identity = (graph, construct, digest.digest())
    for recent_identity, adapter in _RECENT_ADAPTERS:
        if recent_identity == identity:
            return adapter
    attributes = vars(get_network_traits(template)) | {"create_module": staticmethod(create_module)}
    adapter = type(type(template).__name__, (NNXAdapter,), attributes)(digest.hexdigest()[:16])
    _RECENT_ADAPTERS.append((identity, adapter))
    return adapter


def _get_variables(module: nnx.Module, collection: str) -> dict[str, nnx.Variable]:
    """Returns the module's variables of one collection by dotted path. They are not copies."""
    state = nnx.to_flat_state(nnx.state(module, _VARIABLE_TYPES[collection]))
    return {
        ".".join(map(str, path)): variable
        for path, variable in state
        if variable.get_value() is not None
    }
