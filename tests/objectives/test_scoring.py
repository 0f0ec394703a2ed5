import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from sealtune_objectives.inference.network import predict_classes, softmax
from sealtune_objectives.scoring.decision import offsets_to_threshold, tune_offsets
from sealtune_objectives.scoring.metrics import compute_metrics
from sealtune_objectives.scoring.uncertainty import compute_f1_difference, compute_f1_interval


def simulate_logits(rng, n_rows, prior, signal=2.5, cluster_effect=0.0):
    """Return labels and logits. The logits are calibrated if `cluster_effect` is zero."""
    labels = rng.choice(len(prior), n_rows, p=prior)
    evidence = np.eye(len(prior))[labels] * (signal + np.reshape(cluster_effect, (-1, 1))) + rng.normal(
        size=(n_rows, len(prior))
    )
    return labels, signal * evidence + np.log(prior)


@given(st.integers(0, 1000), st.sampled_from([(0.8, 0.2), (0.5, 0.3, 0.2)]))
def test_metrics_match_scikit_learn(seed, prior):
    labels, logits = simulate_logits(np.random.default_rng(seed), 120, prior, signal=1)
    logits = logits.round()  # create tied scores
    predicted, is_binary = logits.argmax(axis=1), len(prior) == 2
    average, scores = ("binary", softmax(logits)[:, 1]) if is_binary else ("macro", softmax(logits))
    options = {"average": average, "zero_division": 0}
    assert compute_metrics(labels, logits, predicted) == pytest.approx(
        {
            "f1": metrics.f1_score(labels, predicted, **options),
            "precision": metrics.precision_score(labels, predicted, **options),
            "recall": metrics.recall_score(labels, predicted, **options),
            "roc_auc": metrics.roc_auc_score(labels, scores, multi_class="ovr"),
            "average_precision": metrics.average_precision_score(labels, scores),
        }
    )


def test_the_threshold_of_a_calibrated_model_is_half_its_f1():
    labels, logits = simulate_logits(np.random.default_rng(0), 200_000, (0.95, 0.05), signal=1.5)
    offsets = tune_offsets(logits - logits[:, :1], labels)
    assert offsets_to_threshold(offsets) == pytest.approx(
        metrics.f1_score(labels, predict_classes(logits, offsets)) / 2, abs=0.03
    )


def test_separable_data_gets_a_threshold_between_the_classes():
    logits = np.array([[0, -6.0]] * 20 + [[0, 2.0]] * 5)
    assert tune_offsets(logits, np.array([0] * 20 + [1] * 5))[1] == pytest.approx(2, abs=0.1)


def test_offsets_improve_macro_f1_on_held_out_rows():
    rng, prior = np.random.default_rng(0), (0.9, 0.07, 0.03)
    labels, logits = simulate_logits(rng, 5000, prior, signal=1.2)
    new_labels, new_logits = simulate_logits(rng, 50_000, prior, signal=1.2)
    untuned, tuned = (predict_classes(new_logits, offsets) for offsets in (np.zeros(3), tune_offsets(logits, labels)))
    assert (
        metrics.f1_score(new_labels, tuned, average="macro")
        > metrics.f1_score(new_labels, untuned, average="macro") + 0.03
    )


def test_the_interval_of_a_perfect_score_has_nonzero_width():
    labels = np.array([0] * 180 + [1] * 20)
    low, high = compute_f1_interval(labels, labels, 2, np.arange(200))
    assert 0.85 < low < 0.95
    assert high == 1


@pytest.mark.system
@pytest.mark.parametrize(
    ("n_rows", "prior", "group_size"),
    [
        (400, (0.95, 0.05), 1),
        (2000, (0.8, 0.2), 1),
        (1200, (0.8, 0.2), 40),
        (600, (0.8, 0.2), 60),
        (800, (0.9, 0.07, 0.03), 1),
    ],
)
def test_the_f1_interval_has_about_95_percent_coverage(n_rows, prior, group_size):
    rng = np.random.default_rng(1)

    def draw_sample(rows):
        clusters = np.arange(rows) // group_size
        cluster_effect = rng.normal(size=clusters.max() + 1)[clusters] * (group_size > 1)
        labels, logits = simulate_logits(rng, rows, prior, cluster_effect=cluster_effect)
        return labels, logits.argmax(axis=1), len(prior), clusters

    labels, predicted, *_ = draw_sample(1_500_000)
    true_f1 = metrics.f1_score(labels, predicted, average="binary" if len(prior) == 2 else "macro")
    coverage = np.mean(
        [low <= true_f1 <= high for low, high in (compute_f1_interval(*draw_sample(n_rows)) for _ in range(1000))]
    )
    print(f"coverage {coverage:.3f}")
    assert 0.92 <= coverage <= 0.985


def test_the_paired_margin_has_a_false_positive_rate_of_about_5_percent():
    rng, is_significant = np.random.default_rng(0), []
    for _ in range(600):
        labels, logits = simulate_logits(rng, 1500, (0.85, 0.15), signal=1.5)
        first, second = ((logits + rng.normal(size=logits.shape)).argmax(axis=1) for _ in range(2))
        difference, margin = compute_f1_difference(labels, first, second, 2, np.arange(1500))
        is_significant.append(abs(difference) > margin)
    assert 0.025 < np.mean(is_significant) < 0.08
