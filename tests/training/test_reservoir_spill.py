"""A reservoir that exceeds its memory limit."""

import numpy as np

from jaxsure.training.reservoir import Reservoir
from tests.helpers import make_noisy_stacks, make_scene


def test_large_reservoir_spills_to_disk_without_changing_its_crops(monkeypatch):
    images = [make_scene(seed) for seed in range(9)]
    monkeypatch.setattr("jaxsure.training.reservoir.MAX_VALUES_IN_MEMORY", 9000)
    reservoir = Reservoir.from_stacks(make_noisy_stacks(images), limit=10**6)
    assert not reservoir.crops[-1].pixels.flags.owndata
    np.testing.assert_array_equal([crop.pixels[..., 0] for crop in reservoir.crops], images)
