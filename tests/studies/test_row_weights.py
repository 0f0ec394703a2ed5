"""The `weight` column."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import sealtune
from network_support import Case, make_rows
from sealtune_objectives.problem import LearnerError

pytestmark = pytest.mark.usefixtures("databases")
SETTINGS = {"target": "label", "weight": "trust", "trials": 1, "folds": 1, "workers": 0, "baselines": False}


def make_table(row_count=2400):
    """The label follows `a` in the rows of weight 1, and its opposite in twice as many rows of weight 0."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 2)), columns=["a", "b"])
    is_trusted = table.index % 3 == 0
    return table.assign(label=np.where(is_trusted, table.a > 0.7, table.a < -0.7).astype(int), trust=is_trusted * 1.0)


def build_network(input_shape, n_outputs, dropout, norm):
    return nn.Linear(input_shape[0], n_outputs)


def fit_linear(params, train, validation):
    assert len(validation.weights) == len(validation.labels)
    return LogisticRegression().fit(train.inputs, train.labels, sample_weight=train.weights)


@pytest.mark.parametrize(
    "learner",
    [
        {"hidden": [16], "batch_size": 128, "max_epochs": 15},
        pytest.param(
            {"network": build_network, "space": {"learning_rate": 0.05}, "max_epochs": 15}, marks=pytest.mark.system
        ),
        {"fit": fit_linear},
        {"fit": "trees"},
        {"fit": "linear"},
    ],
    ids=["built-in", "network", "fit", "trees", "linear"],
)
def test_rows_of_zero_weight_are_not_learned_and_prediction_needs_no_weights(learner):
    study = sealtune.tune(make_table(), **SETTINGS, **learner)
    probabilities = study.predict(pd.DataFrame({"a": [-1.5, 1.5], "b": [0.0, 0.0]}))["probability_1"]
    assert probabilities[0] < 0.2
    assert probabilities[1] > 0.6


def make_case(weights, **settings):
    return Case(
        build_network, (*make_rows(), pd.DataFrame({"trust": weights})), weight="trust", max_epochs=3, **settings
    )


def test_equal_weights_of_any_unit_train_like_no_weights():
    actual, expected = make_case(np.full(200, 250.0)).train_fold(), Case(build_network, max_epochs=3).train_fold()
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-5)


def test_early_stopping_watches_the_weighted_loss():
    weights = np.random.default_rng(0).random(200)
    case = make_case(weights, loss=nn.CrossEntropyLoss(reduction="none"))
    result, problem = case.train_fold(), case.learner.problem
    fold, weights = problem.folds[0], weights[case.positions]
    labels = torch.tensor(problem.labels[fold.validation]).long()
    losses = nn.functional.cross_entropy(torch.tensor(result.logits), labels, reduction="none").numpy()
    expected = (losses * weights[fold.validation]).mean() / weights[fold.train].mean()
    assert result.curves["val_loss"].min() == pytest.approx(expected, rel=1e-4)


def test_loss_must_return_one_value_for_each_row():
    with pytest.raises(LearnerError, match="one value for each row"):
        make_case(np.ones(200), loss=nn.CrossEntropyLoss()).run_preflight_check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.mask(weights.index == 5, -1), "negative in 1 of"),
        (lambda weights: weights.mask(weights.index == 5), "missing or infinite in 1 of"),
        (lambda weights: weights * 0, "zero in all rows"),
        (lambda weights: weights.map({0: "low", 1: "high"}), "'trust'"),
    ],
)
def test_invalid_weights_are_refused(change, message):
    table = make_table(300)
    with pytest.raises(sealtune.InputError, match=message):
        sealtune.tune(table.assign(trust=change(table.trust)), **SETTINGS)


def test_fractional_third_array_points_to_weight():
    with pytest.raises(sealtune.InputError, match="`weight`"):
        sealtune.tune((*make_rows(), np.linspace(0, 1, 200)), network=build_network)
