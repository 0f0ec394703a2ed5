"""Validation scores are at chance level for random labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from torch import nn

import sealtune
from sealtune.candidates.candidate import load_candidate


@pytest.mark.parametrize("use_custom_network", [False, pytest.param(True, marks=pytest.mark.system)])
@pytest.mark.system
def test_target_encoding_does_not_leak_validation_labels(databases, use_custom_network):
    def build_perceptron(input_shape, n_outputs, dropout, norm):
        return nn.Sequential(nn.Linear(input_shape[0], 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, n_outputs))

    rng, network = np.random.default_rng(0), build_perceptron if use_custom_network else None
    postcodes = rng.integers(200, size=4000)
    frame = pd.DataFrame(rng.normal(size=(200, 20))[postcodes]).add_prefix("demographic")
    frame = frame.assign(postcode=[f"p{code}" for code in postcodes], x=rng.normal(size=4000))
    frame["y"] = rng.random(4000) < 0.3
    study = sealtune.tune(frame, target="y", name="noise", trials=1, network=network, device="cpu", workers=0)
    predictions = load_candidate(study.store).predictions
    assert roc_auc_score(predictions.labels, predictions.logits[:, 1]) == pytest.approx(0.5, abs=0.04)
