"""Classification metrics. Binary ones describe class 1, and the others are macro averages."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sealtune_objectives.inference.network import Array, softmax


@dataclass(frozen=True)
class Ranking:
    """The cumulative true and false positive counts at each distinct score, in order of decreasing threshold."""

    thresholds: Array
    true_positives: Array
    false_positives: Array

    @classmethod
    def from_scores(cls, scores: Array, is_positive: Array) -> "Ranking":
        order = np.argsort(-scores)
        tie_ends = np.flatnonzero(np.append(scores[order][1:] != scores[order][:-1], True))
        true_positives = np.cumsum(is_positive[order])[tie_ends]
        return cls(scores[order][tie_ends], true_positives, tie_ends + 1 - true_positives)

    @property
    def precision(self) -> Array:
        return np.asarray(self.true_positives / (self.true_positives + self.false_positives))

    @property
    def recall(self) -> Array:
        return np.asarray(self.true_positives / max(self.true_positives[-1], 1))

    @property
    def f1(self) -> Array:
        true_positives = self.true_positives
        return np.asarray(2 * true_positives / (true_positives + self.false_positives + true_positives[-1]))

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    @property
    def roc_auc(self) -> float:
        false_positive_rate = self.false_positives / max(self.false_positives[-1], 1)
        return float(np.trapezoid(np.append(0, self.recall), np.append(0, false_positive_rate)))


def make_weighted_ranker(scores: Array, is_positive: Array) -> Callable[[Array], Ranking]:
    """Return a function that maps row weights to a `Ranking`. The scores are sorted only once."""
    negated, score_indices = np.unique(-scores, return_inverse=True)

    def rank_weighted(weights: Array) -> Ranking:
        predicted_positives = np.bincount(score_indices, weights).cumsum()
        true_positives = np.bincount(score_indices, weights * is_positive).cumsum()
        is_nonempty = predicted_positives > 0
        return Ranking(
            -negated[is_nonempty], true_positives[is_nonempty], (predicted_positives - true_positives)[is_nonempty]
        )

    return rank_weighted


def confusion_matrix(labels: Array, predicted: Array, n_classes: int) -> Array:
    """Return the row counts, indexed by `[actual, predicted]`."""
    flat_indices = labels.astype(np.int64) * n_classes + predicted
    return np.bincount(flat_indices, minlength=n_classes**2).reshape(n_classes, n_classes)


def get_scored_classes(confusion: Array) -> Array:
    """Return the classes that metrics average over: class 1 if binary, otherwise all actual or predicted classes."""
    return np.array([1]) if len(confusion) == 2 else np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))


def compute_class_f1(confusion: Array) -> Array:
    return np.asarray(2 * np.diag(confusion) / np.maximum(confusion.sum(axis=0) + confusion.sum(axis=1), 1))


def f1_score(confusion: Array) -> float:
    return float(compute_class_f1(confusion)[get_scored_classes(confusion)].mean())


def precision_score(confusion: Array) -> float:
    return _compute_mean_ratio(confusion, confusion.sum(axis=0))


def recall_score(confusion: Array) -> float:
    return _compute_mean_ratio(confusion, confusion.sum(axis=1))


def _compute_mean_ratio(confusion: Array, totals: Array) -> float:
    return float((np.diag(confusion) / np.maximum(totals, 1))[get_scored_classes(confusion)].mean())


def compute_metrics(labels: Array, logits: Array, predicted: Array) -> dict[str, float]:
    confusion = confusion_matrix(labels, predicted, logits.shape[1])
    probabilities = softmax(logits)
    scored_classes = [1] if len(confusion) == 2 else np.unique(labels)
    rankings = [Ranking.from_scores(probabilities[:, positive], labels == positive) for positive in scored_classes]
    return {
        "f1": f1_score(confusion),
        "precision": precision_score(confusion),
        "recall": recall_score(confusion),
        "roc_auc": float(np.mean([ranking.roc_auc for ranking in rankings])),
        "average_precision": float(np.mean([ranking.average_precision for ranking in rankings])),
    }


def find_undefined_metrics(confusion: Array) -> list[str]:
    """Return the names of the metrics whose denominator is zero for the rows that `confusion` counts."""
    actual, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
    classes = get_scored_classes(confusion)
    has_actual, has_predicted = actual[classes].any(), predicted[classes].any()
    is_defined = {
        "f1": has_actual or has_predicted,
        "f1_interval": has_actual or has_predicted,
        "precision": has_predicted,
        "recall": has_actual,
        "average_precision": has_actual,
        "roc_auc": np.count_nonzero(actual) > 1,
    }
    return [name for name in is_defined if not is_defined[name]]


def count_positives(labels: Array, n_classes: int) -> int:
    """Count the rows of the positive class if binary, otherwise those of the rarest class present."""
    counts = np.bincount(labels, minlength=n_classes)
    return int(counts[1] if n_classes == 2 else counts[counts > 0].min())


def compute_trivial_f1(labels: Array, n_classes: int) -> float:
    """Return the F1 of predicting every row positive if binary, otherwise of guessing by class frequency."""
    positive_rate = float(np.mean(labels == 1))
    return 2 * positive_rate / (1 + positive_rate) if n_classes == 2 else 1 / n_classes
