"""A trial's predictions and curves, pooled over its finished folds."""

from dataclasses import dataclass

import numpy as np

from sealtune_objectives.inference.network import Array, predict_classes
from sealtune_objectives.learner import Curves, FoldResult
from sealtune_objectives.problem import Problem
from sealtune_objectives.scoring.decision import tune_offsets
from sealtune_objectives.scoring.metrics import confusion_matrix, f1_score


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """The out-of-fold predictions for `rows`, concatenated by fold."""

    rows: Array
    logits: Array
    offsets: Array
    predicted: Array
    f1: float

    @classmethod
    def from_folds(cls, problem: Problem, results: list[FoldResult]) -> "OutOfFoldPredictions":
        rows = np.concatenate([problem.folds[result.job.fold].validation for result in results])
        logits = np.concatenate([result.logits for result in results])
        labels = problem.labels[rows]
        offsets = tune_offsets(logits, labels)
        predicted = predict_classes(logits, offsets)
        return cls(rows, logits, offsets, predicted, f1_score(confusion_matrix(labels, predicted, problem.n_classes)))


def average_curves(results: list[FoldResult]) -> Curves:
    """Average each curve over the folds. Shorter curves are padded with their last value, so the mean does not jump."""
    means = {}
    for name in results[0].curves:
        curves = [result.curves[name] for result in results if name in result.curves]
        epoch_count = max(map(len, curves))
        means[name] = np.mean([np.pad(curve, (0, epoch_count - len(curve)), "edge") for curve in curves], axis=0)
    return means


def combine_curves(results: list[FoldResult]) -> Curves:
    """Return the mean of each curve under its name, and each fold's own curve under `<fold>/<name>`."""
    fold_curves = {f"{result.job.fold}/{name}": curve for result in results for name, curve in result.curves.items()}
    return (average_curves(results) if results else {}) | fold_curves


def split_curves(curves: Curves) -> dict[int, Curves]:
    """Return each fold's curves from the result of `combine_curves`. Without any, the means count as fold 0."""
    curves_by_fold: dict[int, Curves] = {}
    for key, curve in curves.items():
        fold, _, name = key.partition("/")
        if fold.isdigit():
            curves_by_fold.setdefault(int(fold), {})[name] = curve
    return curves_by_fold or {0: curves}
