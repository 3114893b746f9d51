"""The stored names of classes and attributes, which are independent of their Python names."""

from collections.abc import Mapping
from typing import Any

from jaxsure import divergence, networks, noise
from jaxsure.noise.models.distributions import EstimatedVariance
from jaxsure.reconstruction import operators
from jaxsure.reconstruction.operators import designs, imaging, random
from jaxsure.reconstruction.solvers.recovery import SolverConfig


class Schema:
    """Maps the keys in a file to the attributes of one class.

    The label and the keys are part of the file format. After renaming an attribute, replace
    "key" with key="new_attribute".

    Args:
      label: The stored name of the class.
      *keys: Keys whose attribute has the same name.
      **attributes: The attribute of each other key.
    """

    def __init__(self, label: str, /, *keys: str, **attributes: str) -> None:
        self.label = label
        self.attributes = {key: key for key in keys} | attributes

    def get_fields(self, instance: object) -> dict[str, Any]:
        """Returns the attribute values of `instance` by stored key."""
        return {key: getattr(instance, name) for key, name in self.attributes.items()}

    def get_arguments(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns stored `fields` as keyword arguments. Raises ValueError for an unknown key."""
        if unknown_keys := fields.keys() - self.attributes.keys():
            raise ValueError(f"{self.label} has no field {min(unknown_keys)!r}")
        return {self.attributes[key]: value for key, value in fields.items()}


# Indexed by exact type, so that a user's subclass is not stored as its base class. Classes that
# this layer cannot import have their schemas next to the code that stores them.
SCHEMAS: dict[type, Schema] = {
    networks.UNet: Schema("UNet", "width", "depth", "levels"),
    networks.InformedUNet: Schema("InformedUNet", "width", "depth"),
    networks.Hollow: Schema("Hollow", "width", "depth", "hole", "slices", "variance_map"),
    networks.DnCNN: Schema("DnCNN", "depth", "width", "activation", "batch_norm"),
    networks.Hourglass: Schema("Hourglass", "width", "levels"),
    networks.Mixture: Schema("Mixture", "general", "hollow"),
    networks.Function: Schema("Function", "fn", "init_params", "radius", "smooth"),
    divergence.ClosedForm: Schema("ClosedForm"),
    divergence.Exact: Schema("Exact", "radius"),
    divergence.Probing: Schema("Probing", "probes", "distribution"),
    divergence.HutchPlusPlus: Schema("HutchPlusPlus", "probes", "distribution"),
    divergence.Hutchinson: Schema("Hutchinson", "probes", "distribution"),
    divergence.MonteCarlo: Schema("MonteCarlo", "probes", "distribution", "epsilon"),
    divergence.Antithetic: Schema("Antithetic", "probes", "distribution", "epsilon"),
    divergence.Extrapolated: Schema("Extrapolated", "probes", "distribution", "epsilon"),
    noise.Gaussian: Schema("Gaussian", "sigma"),
    noise.PoissonGaussian: Schema("PoissonGaussian", "gain", "intercept"),
    noise.VarianceMap: Schema("VarianceMap", "values"),
    noise.VarianceCurve: Schema("VarianceCurve", "brightness", "variances", "place"),
    noise.Correlated: Schema("Correlated", "marginal", "correlation"),
    EstimatedVariance: Schema("Estimated", "values"),
    designs.Design: Schema("Design", "kind", "shape", "rate", "seed", "block", "per_image"),
    operators.Dense: Schema("Dense", "shape", "matrix"),
    operators.Blockwise: Schema("Blockwise", "shape", "matrix"),
    operators.LinearFunction: Schema("LinearFunction", "shape", "fn"),
    imaging.Coils: Schema("Coils", "shape", "maps"),
    imaging.Blur: Schema("Blur", "shape", "psf", "periodic"),
    imaging.Radon: Schema("Radon", "shape", "angles"),
    imaging.Pixels: Schema("Pixels", "shape"),
    random.FastJL: Schema("FastJL", "shape", "signs", kept="row_indices"),
    random.Hadamard: Schema(
        "Hadamard", "shape", "signs", columns_taken="column_indices", kept="row_indices"
    ),
    random.CodedDiffraction: Schema("CodedDiffraction", "shape", "phases", kept="row_indices"),
    SolverConfig: Schema("Recovery", "iterations", "flips", "estimator"),
}


def get_schema(instance: object, schemas: Mapping[type, Schema] = SCHEMAS) -> Schema:
    """Returns the schema of a built-in class, or derives one for a user's class."""
    if schema := schemas.get(type(instance)):
        return schema
    names = getattr(instance, "__dataclass_fields__", None) or getattr(instance, "__dict__", ())
    # Flax adds `name` and `parent` to every module.
    keys = [name for name in names if name not in ("name", "parent")]
    return Schema(type(instance).__name__, *keys)
