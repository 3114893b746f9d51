"""Checkpoint files, including those of format 1."""

import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxsure
from jaxsure import JaxsureError
from tests.helpers import compute_mse
from tests.release_inputs import DATA_DIRECTORY, FORMAT_1_IMAGE, make_release_0_3_1_input

pytestmark = pytest.mark.usefixtures("quick_compilation")


def copy_checkpoints(name):
    return jaxsure.Checkpoints(shutil.copytree(DATA_DIRECTORY / name, "run"))


def test_truncated_checkpoint_is_an_error_unless_it_may_be_discarded():
    Path("round-0.safetensors").write_bytes(b"cut")
    assert jaxsure.Checkpoints(".", discard_foreign=True).load(None) is None
    with pytest.raises(JaxsureError, match="round-0"):
        jaxsure.Checkpoints(".").load(None)


def test_format_1_checkpoint_returns_its_state():
    checkpoints = copy_checkpoints("checkpoint_1").with_plan(data=FORMAT_1_IMAGE)
    state, position = checkpoints.load({"weights": FORMAT_1_IMAGE})
    np.testing.assert_array_equal(state["weights"], FORMAT_1_IMAGE)
    assert position["now"]["step"] == 7
    with pytest.raises(JaxsureError, match="not a jaxsure model"):
        jaxsure.load_model("run/round-0.safetensors")


def test_training_resumes_from_a_format_1_checkpoint():
    images, progress = [make_release_0_3_1_input("white", seed) for seed in range(4)], []
    recipe = jaxsure.Recipe(jaxsure.UNet(4, levels=1), batch_size=2, patch_size=24)
    checkpoints = copy_checkpoints("checkpoint_1_fitted")
    model = jaxsure.train(
        images, steps=40, recipe=recipe, checkpoints=checkpoints, callback=progress.append
    )
    assert progress[0].step >= 20
    uninterrupted = jaxsure.load_model(DATA_DIRECTORY / "white_2.safetensors")
    # The remaining steps differ slightly, because the noise is estimated again.
    outputs = (jax.jit(lambda x: x(images[0], 25))(x) for x in (model, uninterrupted))
    assert compute_mse(*outputs) < 0.01 * 25**2


def test_network_of_a_format_1_checkpoint_is_inferred_from_its_weights():
    images, progress = [make_release_0_3_1_input("shot", seed) for seed in range(4)], []
    recipe = jaxsure.Recipe(batch_size=2, patch_size=24)
    checkpoints = copy_checkpoints("checkpoint_1_hollow")
    model = jaxsure.train(
        images, steps=40, recipe=recipe, checkpoints=checkpoints, callback=progress.append
    )
    assert progress[0].step > 20
    assert model.network == jaxsure.Hollow(4, hole=(0, 1))


def test_released_ldamp_model_reproduces_its_reconstruction_and_its_checkpoint_resumes():
    measurements = jaxsure.load_measurements(DATA_DIRECTORY / "measured_1.npz")
    uninterrupted = jaxsure.load_model(DATA_DIRECTORY / "ldamp_2.safetensors")
    image = jaxsure.reconstruct(measurements, uninterrupted).images[0]
    np.testing.assert_allclose(
        image, np.load(DATA_DIRECTORY / "ldamp_2_reconstructed.npy"), atol=0.01
    )
    resumed = jaxsure.train_ldamp(
        measurements,
        steps=40,
        plan=jaxsure.LDAMP(2, shared=False),
        recipe=jaxsure.Recipe(uninterrupted.network, batch_size=2, patch_size=24),
        checkpoints=copy_checkpoints("checkpoint_1_ldamp"),
    )
    first_layers = (model.select_layer(0).variables for model in (resumed, uninterrupted))
    assert jax.tree.all(jax.tree.map(np.array_equal, *first_layers))
    chex.assert_trees_all_close(resumed.variables, uninterrupted.variables, atol=0.01)
