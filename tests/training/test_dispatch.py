"""How the training loop dispatches steps, and how LDAMP ends when its budget runs out."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsure
from jaxsure.training import ldamp
from jaxsure.training.budget import Budget
from jaxsure.training.loop import Trainer


def test_hosts_sample_the_next_batch_before_they_synchronize(monkeypatch):
    events = []
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(
        "jaxsure.devices.broadcast_from_primary", lambda value: events.append("wait") or value
    )
    trainer = Trainer(
        lambda v, key, batch: (jnp.sum((v["params"] - batch) ** 2), {}), optax.sgd(0.1)
    )

    def batches(step):
        events.append(step)
        return np.ones(1, "f4")

    trainer.fit({"params": np.zeros(1, "f4")}, batches, lambda v: 0, Budget(steps=1), 0, print)
    assert events[-2:] == [1, "wait"]


def test_ldamp_raises_when_the_budget_allows_one_dispatch_per_layer(monkeypatch):
    monkeypatch.setattr("jaxsure.training.ldamp.get_default_steps_per_dispatch", lambda: 16)
    run = ldamp.LDAMPRun(
        None, jaxsure.Recipe(), jaxsure.SURE(), 1, Budget(seconds=1e-6), 0, print, _steps_taken=32
    )
    monkeypatch.setattr(run, "_fit_layer_by_layer", lambda model, *unused: model)
    with pytest.raises(jaxsure.JaxsureError, match="no time to train"):
        run.fit(jaxsure.bundled_model(), jaxsure.LDAMP(2), None)


def test_ldamp_skips_its_remaining_layers_after_the_deadline(monkeypatch):
    rounds, model = [], jaxsure.bundled_model()
    run = ldamp.LDAMPRun(None, jaxsure.Recipe(), jaxsure.SURE(), 1, Budget(seconds=1e-6), 0, print)
    monkeypatch.setattr(ldamp, "LayerwiseTrainer", lambda *unused: mock.Mock(sigma=1.0))
    best = mock.Mock(variables=model.variables, risk=1.0)
    monkeypatch.setattr(run, "_run_round", lambda *arguments: rounds.append(arguments) or best)
    with pytest.raises(jaxsure.JaxsureError, match="no time to train"):
        run.fit(model, jaxsure.LDAMP(10), None)
    assert len(rounds) == 1


def test_several_steps_per_dispatch_equal_single_steps():
    def loss(variables, key, batch):
        return (variables["params"] - batch[0] - jax.random.normal(key)) ** 2, {}

    def fit(steps_per_dispatch):
        weights = iter(range(0, -99, -1))
        arguments = (lambda step: np.ones(1) * step, lambda _: next(weights), Budget(steps=21), 0)
        trainer = Trainer(loss, optax.adam(0.5), steps_per_dispatch)
        return trainer.fit({"params": np.float32(0)}, *arguments, lambda _: None)

    one, eight = fit(1), fit(8)
    assert one.step == eight.step == 21
    assert eight.variables["params"] == pytest.approx(one.variables["params"], rel=1e-5)
