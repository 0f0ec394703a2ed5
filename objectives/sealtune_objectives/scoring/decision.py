"""Tuning of the decision rule on validation logits: a threshold for two classes, or one offset per class for more."""

import math

import numpy as np

from sealtune_objectives.inference.network import Array

_GRID_STEP = 0.05
_GRID = np.arange(-300, 301) * _GRID_STEP
# With few positives the raw F1 curve is noisy, and its maximum overfits the validation rows.
_SMOOTHING_SIGMA = 0.4
_MAX_OFFSET = 3.0


def threshold_to_offsets(threshold: float) -> Array:
    return np.array([0.0, math.log((1 - threshold) / threshold)])


def offsets_to_threshold(offsets: Array) -> float:
    return 1 / (1 + math.exp(offsets[1] - offsets[0]))


def tune_offsets(logits: Array, labels: Array) -> Array:
    """Return the logit offsets that maximize smoothed F1. Multiclass offsets are tuned one class at a time."""
    n_classes = logits.shape[1]
    if n_classes == 2:
        margins = logits[:, 1]
        true_positives = _count_above(margins, labels, 2)
        f1 = 2 * true_positives[:, 1] / np.maximum(true_positives.sum(axis=1) + labels.sum(), 1)
        return np.array([0.0, -_find_smoothed_peak(f1, np.ones(len(_GRID), bool))])
    offsets = np.zeros(n_classes)
    actual_counts = np.bincount(labels, minlength=n_classes)
    for tuned_class in np.argsort(-actual_counts, kind="stable")[1:]:
        other_logits = logits + offsets
        other_logits[:, tuned_class] = -np.inf
        best_other = other_logits.argmax(axis=1)
        margins = logits[:, tuned_class] - other_logits.max(axis=1)
        is_correct = best_other == labels
        # Rows whose margin exceeds a threshold are reassigned from `best_other` to `tuned_class`.
        reassigned = _count_above(margins, best_other, n_classes)
        predicted_counts = np.bincount(best_other, minlength=n_classes) - reassigned
        true_positives = np.bincount(best_other[is_correct], minlength=n_classes) - _count_above(
            margins[is_correct], best_other[is_correct], n_classes
        )
        predicted_counts[:, tuned_class] = reassigned.sum(axis=1)
        true_positives[:, tuned_class] = _count_above(margins, labels == tuned_class, 2)[:, 1]
        macro_f1 = (2 * true_positives / np.maximum(predicted_counts + actual_counts, 1)).mean(axis=1)
        offsets[tuned_class] = -_find_smoothed_peak(macro_f1, np.abs(_GRID) <= _MAX_OFFSET)
    return offsets


def _count_above(margins: Array, classes: Array, n_classes: int) -> Array:
    """Count the rows of each class whose margin exceeds each threshold in `_GRID`. Returns `[threshold, class]`."""
    n_exceeded = np.clip(np.ceil((margins - _GRID[0]) / _GRID_STEP), 0, len(_GRID)).astype(np.int64)
    counts = np.bincount(n_exceeded * n_classes + classes, minlength=(len(_GRID) + 1) * n_classes)
    histogram = counts.reshape(-1, n_classes)
    reverse_cumulative = histogram[::-1].cumsum(axis=0)[::-1]
    return np.asarray(reverse_cumulative[1:])


def _find_smoothed_peak(f1: Array, is_allowed: Array) -> float:
    radius = round(3 * _SMOOTHING_SIGMA / _GRID_STEP)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) * _GRID_STEP / _SMOOTHING_SIGMA) ** 2)
    smoothed = np.convolve(np.pad(f1, radius, mode="edge"), kernel / kernel.sum(), mode="valid")
    peak = _GRID[is_allowed & (smoothed >= smoothed[is_allowed].max() - 1e-9)]
    return float(peak[len(peak) // 2])  # the middle of a plateau, as on separable data
