import pytest

import jaxsure
from jaxsure import DnCNN, JaxsureError, Recipe


@pytest.mark.parametrize("estimator", [jaxsure.Hutchinson(), jaxsure.Probing(), jaxsure.Exact(17)])
def test_jvp_on_relu_network_is_rejected_unless_allowed(estimator):
    with pytest.raises(JaxsureError, match="misses the kinks"):
        Recipe(DnCNN(), estimator)
    assert Recipe(DnCNN(), estimator, allow_jvp_on_kinks=True).resolve_estimator() == estimator
