"""Runs that start from the bundled denoiser resume after the bundled weights change."""

import dataclasses

import chex
import jax
import pytest

import jaxsure
from jaxsure.io import checkpoints, models
from jaxsure.training.training_set import TrainingSet
from tests.release_inputs import DENOISER_OPTIONS, RELEASE_DIRECTORY, make_noisy_frames
from tests.stored_files import read_header, write_checkpoint_header

pytestmark = pytest.mark.usefixtures("quick_compilation")

# `fingerprint(bundled_model().variables)` in release 0.4.0.
RELEASE_FINGERPRINT = "154c046d015839b2187e842747be6e9432277bf147459e93033660e8851eca16"


@pytest.fixture
def bundle_model(tmp_path, monkeypatch):
    """Returns a function that replaces the bundled denoiser with a scaled fixture model."""

    def replace_bundled_model(name, weight_scale):
        model = jaxsure.load_model(RELEASE_DIRECTORY / f"{name}.safetensors")
        variables = jax.tree.map(lambda weight: weight * weight_scale, model.variables)
        path = tmp_path / f"{name}_{weight_scale}.safetensors"
        jaxsure.save_model(dataclasses.replace(model, variables=variables), path)
        monkeypatch.setattr(models, "_BUNDLED_PATH", path)
        models.bundled_model.cache_clear()
        return jaxsure.load_model(path)

    yield replace_bundled_model
    models.bundled_model.cache_clear()


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "round-0.safetensors"


def train(checkpoint_path, **options):
    defaults = DENOISER_OPTIONS | {"recipe": jaxsure.Recipe(batch_size=2, patch_size=16)}
    if checkpoint_path:
        defaults["checkpoints"] = jaxsure.Checkpoints(checkpoint_path.parent, seconds=0)
    return jaxsure.train(make_noisy_frames(1, 64)[0], **defaults | options)


def train_until_interrupted(checkpoint_path, **options):
    """Leaves a checkpoint at step 4 of 8."""
    save = jaxsure.Checkpoints.save

    def save_and_interrupt(self, state, position):
        save(self, state, position)
        if position["now"]["step"] == 4:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jaxsure.Checkpoints, "save", save_and_interrupt)
        train(checkpoint_path, **options)


def set_stored_init(checkpoint_path, init):
    header = read_header(checkpoint_path)
    header["plan"]["init"] = init
    write_checkpoint_header(checkpoint_path, header)


@pytest.mark.parametrize("stored_init", [None, RELEASE_FINGERPRINT], ids=["current", "0.4.0"])
def test_adaptation_resumes_after_the_bundled_weights_change(
    bundle_model, checkpoint_path, stored_init
):
    bundle_model("denoiser_checkpoint_result", 1)
    expected = train(None, init="bundled")
    train_until_interrupted(checkpoint_path, init="bundled")
    if stored_init:
        set_stored_init(checkpoint_path, stored_init)
    bundle_model("denoiser_checkpoint_result", 0.5)
    resumed = train(checkpoint_path, init="bundled")
    chex.assert_trees_all_equal(resumed.variables, expected.variables)


def test_copy_of_previously_bundled_weights_resumes(bundle_model, checkpoint_path, monkeypatch):
    copy = bundle_model("denoiser_checkpoint_result", 1)
    monkeypatch.setattr(
        checkpoints, "BUNDLED_INIT_0_4_0", checkpoints.compute_fingerprint(copy.variables)
    )
    expected = train(None, init=copy)
    train_until_interrupted(checkpoint_path, init=copy)
    assert read_header(checkpoint_path)["plan"]["init"] == checkpoints.BUNDLED_INIT_0_4_0
    bundle_model("denoiser_checkpoint_result", 0.5)
    chex.assert_trees_all_equal(train(checkpoint_path, init=copy).variables, expected.variables)


def test_checkpoint_with_other_initial_weights_is_rejected(bundle_model, checkpoint_path):
    custom_model = bundle_model("denoiser_checkpoint_result", 0.5)
    bundle_model("denoiser_checkpoint_result", 1)
    train_until_interrupted(checkpoint_path, init=custom_model)
    message = r"other data or settings \(init\)"
    with pytest.raises(jaxsure.JaxsureError, match=message):
        train(checkpoint_path, init="bundled")
    for stored_init in ("bundled", RELEASE_FINGERPRINT):
        set_stored_init(checkpoint_path, stored_init)
        with pytest.raises(jaxsure.JaxsureError, match=message):
            train(checkpoint_path, init=custom_model)


def test_mixing_resumes_after_the_denoiser_and_the_noise_estimate_change(
    bundle_model, checkpoint_path, monkeypatch
):
    recipe = jaxsure.Recipe(optimizer="adam", batch_size=2, patch_size=16)
    options = {"init": "auto", "noise": jaxsure.PoissonGaussian(0.5, 40.0), "recipe": recipe}
    bundle_model("informed", 1)
    train_until_interrupted(checkpoint_path, **options)
    header = read_header(checkpoint_path)
    assert header["plan"]["action"] == "mix"
    header["plan"]["init"] = RELEASE_FINGERPRINT
    # No weights reach this loss, so it remains the best unless it is recomputed.
    header["position"]["best"]["risk"] = -100.0
    write_checkpoint_header(checkpoint_path, header)

    new_model = bundle_model("informed", 0.5)
    # For this estimate, a new run would adapt instead of mixing.
    monkeypatch.setattr(TrainingSet, "non_white_reason", "")
    snapshots = []
    resumed = train(checkpoint_path, callback=snapshots.append, **options)
    assert [snapshot.step for snapshot in snapshots] == [8]
    assert isinstance(resumed.network, jaxsure.Mixture)
    general_params = resumed.variables["params"]["general"]
    chex.assert_trees_all_equal(general_params, new_model.variables["params"])
    assert resumed.held_out_mse > -(resumed.sigma**2)
