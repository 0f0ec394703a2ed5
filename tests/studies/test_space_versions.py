"""A study keeps the default ranges and the trial 0 that it was created with."""

import json

import numpy as np
import pytest
from optuna.distributions import FloatDistribution
from torch import nn

import sealtune
from sealtune.settings import Settings


def build_linear(input_shape, n_outputs, dropout, norm):
    return nn.Sequential(nn.Dropout(dropout), nn.Linear(input_shape[0], n_outputs))


def tune_network(trial_count):
    inputs = np.random.default_rng(0).normal(size=(300, 4)).astype("float32")
    settings = {"space": {"norm": "none"}, "folds": 1, "max_epochs": 2, "prune": False, "workers": 0, "quiet": True}
    return sealtune.tune((inputs, inputs[:, 0] > 0.5), network=build_linear, trials=trial_count, **settings)


def assert_weight_decay(study, expected_default, expected_high):
    first, second = study.optuna_study.trials
    assert first.params["weight_decay"] == expected_default
    assert second.distributions["weight_decay"] == FloatDistribution(1e-5, expected_high, log=True)


@pytest.mark.system
def test_a_new_study_resumes_with_the_current_defaults():
    tune_network(1)
    assert_weight_decay(tune_network(2), expected_default=1e-3, expected_high=0.1)


@pytest.mark.system
def test_a_study_without_a_space_version_resumes_with_the_first_defaults(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Settings.__private_attributes__["_space_version"], "default", 1)
        manifest_path = tune_network(1).store.path / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    del manifest["space_version"]
    manifest_path.write_text(json.dumps(manifest))

    study = tune_network(2)
    assert_weight_decay(study, expected_default=3e-4, expected_high=1e-3)
    study.select(trial=0)
    assert study.params["weight_decay"] == 3e-4
