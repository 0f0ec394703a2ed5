"""Tabulates a candidate's validation predictions: by row, threshold, class and probability."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sealtune.candidates.candidate import Candidate
from sealtune.candidates.operating_point import compute_cut_thresholds, round_threshold
from sealtune.storage.selection import Rule, format_select_command
from sealtune.storage.study_store import StudyStore
from sealtune_objectives.inference.network import Array, predict_classes, softmax
from sealtune_objectives.inference.predictor import build_prediction_frame
from sealtune_objectives.scoring.decision import offsets_to_threshold, threshold_to_offsets
from sealtune_objectives.scoring.metrics import (
    Ranking,
    confusion_matrix,
    f1_score,
    precision_score,
    recall_score,
)
from sealtune_objectives.scoring.predictions import Predictions
from sealtune_objectives.scoring.uncertainty import compute_f1_interval

BLUE, ORANGE, GREY = "#2563a8", "#d9661f", "#8a939d"


_LISTED_RECALLS = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95)
_CALIBRATION_BINS = 10
_MIN_ROWS_PER_BIN = 10


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    precision: float
    recall: float
    false_positives_per_thousand: float
    command: str
    is_chosen: bool
    has_best_f1: bool


def compute_operating_points(study_name: str, candidate: Candidate, ranking: Ranking) -> list[OperatingPoint]:
    """Return the chosen and the best-F1 threshold and one for each listed recall, scored at their printed values."""
    predictions = candidate.predictions
    points = []
    cuts = compute_cut_thresholds(ranking)[np.searchsorted(ranking.recall, _LISTED_RECALLS)].tolist()
    best_f1_threshold = round_threshold(
        offsets_to_threshold(np.array(candidate.tuned_rule.offsets)), predictions.logits
    )
    best_f1_command = format_select_command(study_name, Rule(), candidate.selection.trial, candidate.selection.ensemble)
    chosen_threshold = candidate.rounded_threshold
    assert chosen_threshold is not None
    thresholds = {*(round_threshold(cut, predictions.logits) for cut in cuts), chosen_threshold, best_f1_threshold}
    for threshold in sorted(thresholds, reverse=True):
        confusion = confusion_matrix(
            predictions.labels, predict_classes(predictions.logits, threshold_to_offsets(threshold)), 2
        )
        point = OperatingPoint(
            threshold=threshold,
            precision=precision_score(confusion),
            recall=recall_score(confusion),
            false_positives_per_thousand=1000 * confusion[0, 1] / confusion.sum(),
            command=best_f1_command
            if threshold == best_f1_threshold
            else format_select_command(study_name, Rule(threshold=threshold)),
            is_chosen=threshold == chosen_threshold,
            has_best_f1=threshold == best_f1_threshold,
        )
        points.append(point)
    return points


@dataclass(frozen=True)
class ClassScore:
    name: str
    rows: int
    f1: float
    f1_interval: tuple[float, float]
    precision: float
    recall: float


def compute_class_scores(names: list[str], predictions: Predictions) -> list[ClassScore]:
    """Return one-vs-rest scores for each class."""
    scores = []
    for label, name in enumerate(names):
        actual, predicted = (predictions.labels == label).astype(int), (predictions.predicted == label).astype(int)
        confusion = confusion_matrix(actual, predicted, 2)
        score = ClassScore(
            name=name,
            rows=int(actual.sum()),
            f1=f1_score(confusion),
            f1_interval=compute_f1_interval(actual, predicted, 2, predictions.clusters),
            precision=precision_score(confusion),
            recall=recall_score(confusion),
        )
        scores.append(score)
    return scores


@dataclass(frozen=True)
class Calibration:
    predicted: Array
    observed: Array
    error: float
    """The expected calibration error: the row-weighted mean of `abs(predicted - observed)` over the bins."""

    @classmethod
    def from_predictions(cls, predictions: Predictions) -> "Calibration":
        """Bin the probability of the positive class or, with more than two classes, of the most probable class."""
        probabilities = softmax(predictions.logits)
        class_indices = 1 if predictions.n_classes == 2 else probabilities.argmax(axis=1)
        confidences = probabilities[np.arange(len(probabilities)), class_indices]
        is_correct = predictions.labels == class_indices
        bins = np.minimum(confidences * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
        counts = np.bincount(bins)
        expected = np.bincount(bins, confidences)
        observed = np.bincount(bins, is_correct)
        is_plotted = counts >= _MIN_ROWS_PER_BIN
        error = float(np.abs(expected - observed).sum() / len(bins))
        return cls(expected[is_plotted] / counts[is_plotted], observed[is_plotted] / counts[is_plotted], error)


def build_validation_frame(study: StudyStore, candidate: Candidate) -> pd.DataFrame:
    settings = study.manifest.settings
    classes = study.manifest.classes
    predictions, validation_indices = candidate.predictions, study.rows.validation_indices
    rows = build_prediction_frame(predictions.logits, candidate.decision_rule, classes).assign(
        fold=study.rows.validation_folds
    )

    labels = pd.Series([label["value"] for label in classes]).array.take(predictions.labels)
    rows.insert(0, "actual" if settings.target in rows else settings.target, labels)
    if settings.id:
        ids = study.load_development_frame([settings.id])[settings.id].array.take(validation_indices)
        rows.insert(0, settings.id, ids, allow_duplicates=True)

    row_labels = study.load_row_labels()
    index = (
        pd.Index(validation_indices, name="development_row") if row_labels is None else row_labels[validation_indices]
    )
    return rows.set_axis(index).iloc[np.argsort(study.rows.positions[validation_indices])]
