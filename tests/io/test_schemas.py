"""Stored keys and labels are fixed, and cover every field of the classes that they describe."""

import dataclasses
import json

import pytest

import jaxsure
from jaxsure.api.plan_schemas import LDAMP_SCHEMA, PLAN_SCHEMAS, RECIPE_SCHEMA
from jaxsure.divergence import ESTIMATORS
from jaxsure.io.checkpoints import encode_setting
from jaxsure.io.schemas import SCHEMAS, Schema
from jaxsure.losses import LOSSES
from jaxsure.networks import NETWORKS
from jaxsure.reconstruction.solvers.batches import BatchedSolver
from tests.release_inputs import RELEASE_DIRECTORY, make_plan_values


def test_built_in_classes_are_encoded_as_in_release_0_4_0():
    expected = json.loads((RELEASE_DIRECTORY / "plan_values.json").read_text())
    assert encode_setting(make_plan_values(), PLAN_SCHEMAS) == expected


@pytest.mark.parametrize("name", ["damp", "dvamp", "dit"])
def test_solver_label_in_a_plan_equals_its_option_name(name):
    measurements = jaxsure.load_measurements(RELEASE_DIRECTORY / "measurements_matrix.npz")
    assert BatchedSolver(measurements, name).name == name


def test_every_registered_class_has_a_schema():
    assert {*NETWORKS.values(), *ESTIMATORS.values(), *LOSSES.values()} <= PLAN_SCHEMAS.keys()


def test_schemas_cover_every_dataclass_field():
    schemas = PLAN_SCHEMAS | {jaxsure.Recipe: RECIPE_SCHEMA, jaxsure.LDAMP: LDAMP_SCHEMA}
    # Storing LinearFunction's newer fields would stop release 0.4.0's checkpoints from matching.
    omitted_fields = {jaxsure.LDAMP: {"loss"}, jaxsure.LinearFunction: {"dtype", "channels"}}
    for cls, schema in schemas.items():
        omitted = omitted_fields.get(cls, {"name", "parent"})
        expected = {field.name for field in dataclasses.fields(cls)} - omitted
        assert set(schema.attributes.values()) == expected, cls


@dataclasses.dataclass
class RenamedProbing:
    probe_count: int
    distribution: str


def test_renamed_class_and_attribute_keep_their_stored_names():
    schema = Schema("Probing", "distribution", probes="probe_count")
    instance = RenamedProbing(4, "gaussian")
    encoded = encode_setting(instance, {RenamedProbing: schema})
    assert encoded == {"class": "Probing", "probes": 4, "distribution": "gaussian"}
    assert RenamedProbing(**schema.get_arguments(schema.get_fields(instance))) == instance


def test_unknown_stored_key_is_rejected():
    with pytest.raises(ValueError, match="UNet has no field 'height'"):
        SCHEMAS[jaxsure.UNet].get_arguments({"width": 4, "height": 2})


def test_user_classes_are_labelled_by_introspection():
    @dataclasses.dataclass(frozen=True)
    class WeightedUNSURE(jaxsure.UNSURE):
        weight: float = 2.0

    class PlainLoss(jaxsure.Loss):
        def __init__(self):
            self.inner = jaxsure.R2R(0.4)

    assert encode_setting([WeightedUNSURE(0.1), PlainLoss()], PLAN_SCHEMAS) == [
        {"class": "WeightedUNSURE", "rate": 0.1, "weight": 2.0},
        {"class": "PlainLoss", "inner": {"class": "R2R", "alpha": 0.4}},
    ]
