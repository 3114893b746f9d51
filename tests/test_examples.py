import importlib

import pytest

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("name", ["estimator", "loss", "network", "noise", "operator"])
def test_example_passes_contract_and_reduces_error(name):
    assert importlib.import_module(f"examples.own_{name}").main() < 0.4
