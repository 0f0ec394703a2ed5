"""Confidence intervals for F1 and for paired differences. Rows with equal `clusters` values are dependent."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from sealtune_objectives.inference.network import Array
from sealtune_objectives.scoring.metrics import confusion_matrix, f1_score, get_scored_classes

_TAIL_PROBABILITY = 0.025
_RESAMPLE_COUNT = 200


class Difference(NamedTuple):
    """The difference between the scores of two models on the same rows, with its 95% margin of error."""

    value: float
    margin: float

    @property
    def is_within_margin(self) -> bool:
        return abs(self.value) <= self.margin

    def describe(self, decimals: int = 3) -> str:
        """Format the difference, adding decimals if a significant `value` and `margin` would round equally."""
        while not self.is_within_margin and round(abs(self.value), decimals) == round(self.margin, decimals):
            decimals += 1
        significance = "within noise" if self.is_within_margin else "more than noise"
        return f"{self.value:+,.{decimals}f} ± {self.margin:,.{decimals}f}, {significance}"


def compute_f1_interval(labels: Array, predicted: Array, n_classes: int, clusters: Array) -> tuple[float, float]:
    """Return a 95% confidence interval for F1.

    F1 is `2J / (1 + J)`, where `J = TP / (TP + FP + FN)` is a proportion. `J` gets a Wilson interval, which has nonzero
    width at 0 and 1. Its sample size is the number of independent rows that would give the observed between-cluster
    variance.
    """
    confusion = confusion_matrix(labels, predicted, n_classes)
    classes = get_scored_classes(confusion)
    f1 = f1_score(confusion)
    class_masks = [(labels == scored) | (predicted == scored) for scored in classes]
    n_rows = _compute_effective_size([int(rows.sum()) for rows in class_masks])
    n_clusters = _compute_effective_size([_count_clusters(clusters[rows]) for rows in class_masks])
    proportion = f1 / (2 - f1)
    f1_variance = _compute_cluster_variance(_compute_influence(labels, predicted, n_classes), clusters, n_clusters)
    variance = f1_variance * (2 / (2 - f1) ** 2) ** 2  # the variance of `J`, by the delta method
    sample_size = min(n_rows, proportion * (1 - proportion) / variance) if variance > 1e-12 else n_clusters
    # A variance estimated from few clusters is itself uncertain. The correction is 1 if every cluster is one row.
    sample_size *= (_compute_t_quantile(n_rows) / _compute_t_quantile(n_clusters)) ** 2
    low, high = _compute_wilson_interval(proportion, sample_size)
    return min(f1, 2 * low / (1 + low)), max(f1, 2 * high / (1 + high))


def estimate_half_width(positives: int, f1: float) -> float:
    """Estimate the interval's half-width for a test with `positives` positives and precision = recall = `f1`."""
    low, high = _compute_wilson_interval(f1 / (2 - f1), positives * (2 - f1))
    return high / (1 + high) - low / (1 + low)


def compute_f1_difference(
    labels: Array, first: Array, second: Array, n_classes: int, clusters: Array, best_of: int = 1
) -> Difference:
    """Return the F1 of `first` minus the F1 of `second`.

    If `first` was selected as the best of `best_of` models on the same rows, the margin gets a Bonferroni correction.
    """
    scores = [f1_score(confusion_matrix(labels, predicted, n_classes)) for predicted in (first, second)]
    influence = _compute_influence(labels, first, n_classes) - _compute_influence(labels, second, n_classes)
    return Difference(scores[0] - scores[1], _compute_margin(influence, clusters, _TAIL_PROBABILITY / best_of))


def compute_mean_difference(first: Array, second: Array, clusters: Array) -> Difference:
    """Return the mean of `first - second`, for any per-row quantity such as a cost."""
    differences = first - second
    return Difference(
        float(differences.mean()),
        _compute_margin((differences - differences.mean()) / len(differences), clusters, _TAIL_PROBABILITY),
    )


def compute_bootstrap_difference(compute_difference: Callable[[Array], float], clusters: Array) -> Difference:
    """Return a difference with a cluster-bootstrap margin, for a metric that is not a smooth function of the rows.

    `compute_difference` receives the number of times that each row was drawn.
    """
    cluster_ids, cluster_indices = np.unique(clusters, return_inverse=True)
    rng = np.random.default_rng(0)
    n_clusters = len(cluster_ids)
    resampled = []
    for _ in range(_RESAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(n_clusters, size=n_clusters), minlength=n_clusters)
        resampled.append(compute_difference(draw_counts[cluster_indices]))
    return Difference(
        compute_difference(np.ones(len(clusters))), _compute_t_quantile(n_clusters) * float(np.std(resampled, ddof=1))
    )


def _compute_margin(influence: Array, clusters: Array, tail_probability: float) -> float:
    n_clusters = _count_clusters(clusters)
    return _compute_t_quantile(n_clusters, tail_probability) * math.sqrt(
        _compute_cluster_variance(influence, clusters, n_clusters)
    )


def _compute_influence(labels: Array, predicted: Array, n_classes: int) -> Array:
    """Return each row's first-order contribution to F1 (the empirical influence function)."""
    confusion = confusion_matrix(labels, predicted, n_classes)
    classes = get_scored_classes(confusion)
    totals = np.maximum(confusion.sum(axis=0) + confusion.sum(axis=1), 1)
    weight = np.zeros(n_classes)
    weight[classes] = 1 / (len(classes) * totals[classes])
    penalty = 2 * np.diag(confusion) / totals * weight
    return np.asarray((2 * np.diag(weight) - penalty[:, None] - penalty[None, :])[labels, predicted])


def _compute_cluster_variance(influence: Array, clusters: Array, n_clusters: float) -> float:
    return float(np.square(np.bincount(clusters, weights=influence)).sum()) * n_clusters / max(n_clusters - 1, 1)


def _count_clusters(clusters: Array) -> int:
    return int(np.count_nonzero(np.bincount(clusters)))


def _compute_effective_size(sizes: list[int]) -> float:
    """Return the size of one sample whose variance equals that of the mean over samples of the given `sizes`."""
    return len(sizes) ** 2 / sum(1 / max(sample_size, 1) for sample_size in sizes)


def _compute_t_quantile(sample_size: float, tail_probability: float = _TAIL_PROBABILITY) -> float:
    return float(scipy.special.stdtrit(max(sample_size - 1, 1), 1 - tail_probability))


def _compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    shrinkage = _compute_t_quantile(math.inf) ** 2 / sample_size
    center, half_width = (
        proportion + shrinkage / 2,
        math.sqrt(shrinkage * proportion * (1 - proportion) + shrinkage**2 / 4),
    )
    return max((center - half_width) / (1 + shrinkage), 0.0), min((center + half_width) / (1 + shrinkage), 1.0)
