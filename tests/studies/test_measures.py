"""Tests thresholds and paired comparisons on generated scores."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sealtune.candidates.operating_point import Costs, compute_threshold, round_threshold
from sealtune.review.comparison import get_measure
from sealtune.storage.selection import Rule, Selection
from sealtune.storage.upgrades import upgrade_selection
from sealtune_objectives.inference.network import predict_classes
from sealtune_objectives.scoring.decision import threshold_to_offsets
from sealtune_objectives.scoring.metrics import confusion_matrix
from sealtune_objectives.scoring.predictions import Predictions
from sealtune_objectives.scoring.uncertainty import Difference

RULES = [
    Rule(),
    Rule(threshold=0.1),
    Rule(min_recall=0.95),
    Rule(min_precision=0.5),
    Rule(false_alarm_cost=1, miss_cost=9),
]


def make_predictions(log_odds, labels, rule):
    logits = np.stack([np.zeros(len(labels)), log_odds], axis=1).astype(np.float32)
    initial = Predictions(labels, logits, labels, np.arange(len(labels)))
    threshold = 0.3 if rule.is_default else compute_threshold(rule, initial)
    return Predictions(labels, logits, predict_classes(logits, threshold_to_offsets(threshold)), initial.clusters)


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=1, max_size=30), st.floats(0.01, 100))
def test_cost_rule_minimizes_the_cost(rows, miss_cost):
    scores, labels = np.array(rows).T

    def compute_cost(predicted):
        return Costs.from_confusion(confusion_matrix(labels, predicted, 2).tolist(), 1, miss_cost).model

    chosen = make_predictions(scores, labels, Rule(false_alarm_cost=1, miss_cost=miss_cost))
    assert compute_cost(chosen.predicted) == pytest.approx(min(compute_cost(scores > cut) for cut in range(-6, 6)))


@given(st.floats(1e-9, 1 - 1e-9))
def test_rounded_threshold_predicts_the_same_classes(threshold):
    logits = np.stack([np.zeros(5000), np.random.default_rng(0).normal(0, 8, 5000)], axis=1).astype(np.float32)
    rounded = round_threshold(threshold, logits)
    assert (
        predict_classes(logits, threshold_to_offsets(rounded))
        == predict_classes(logits, threshold_to_offsets(threshold))
    ).all()


@pytest.mark.system
@pytest.mark.parametrize("rule", RULES, ids=Rule.describe)
def test_measure_ties_equal_models_and_detects_a_worse_one(rule):
    measure, rng, is_significant = get_measure(rule), np.random.default_rng(0), []
    for _ in range(40):
        signal = rng.normal(-2.5, 2.5, 1000)
        labels = (rng.logistic(size=1000) < signal).astype(int)
        first, second = (make_predictions(signal + rng.normal(0, 0.5, 1000), labels, rule) for _ in range(2))
        is_significant.append(not measure.compute_difference(first, second).is_within_margin)
    assert sum(is_significant) <= 5  # 2 of 40 are expected at the 5% level
    worse = make_predictions(0.5 * signal + rng.normal(0, 1.5, 1000), labels, rule)
    difference = measure.compute_difference(first, worse)
    assert measure.sign * difference.value > difference.margin
    assert difference.value == pytest.approx(measure.compute_score(first) - measure.compute_score(worse))


def test_difference_prints_enough_decimals_to_match_its_significance():
    assert Difference(0.00642, 0.00581).describe() == "+0.0064 ± 0.0058, more than noise"
    assert Difference(-0.0058, 0.0064).describe() == "-0.006 ± 0.006, within noise"


def test_format_1_selection_upgrades_to_a_fixed_threshold_rule():
    stored = Selection.model_validate(upgrade_selection({"trial": 2, "threshold": 0.123456789012345}))
    assert (stored.threshold, stored.rule) == (0.123456789012345, Rule(threshold=0.123456789012345))


def test_numeric_slice_names_have_no_exponent():
    amounts = pd.Series(np.linspace(1000.5, 2_000_000, 100))
    slices = make_predictions(np.zeros(100), np.arange(100) % 2, Rule()).compute_slice_metrics(amounts)
    assert [part.rows for part in slices.values()] == [25] * 4
    assert next(iter(slices)).startswith("1,000.50 to 485,")
