"""Computes the statistics that the report shows, and defines the colors of its charts and their legends."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from sealtune.candidates.candidate import Candidate
from sealtune.candidates.thresholds import compute_cut_thresholds, round_threshold
from sealtune.storage.selection import Rule, format_select_command
from sealtune.storage.trial_metrics import TrialMetrics
from sealtune_objectives.inference.network import Array, predict_classes, softmax
from sealtune_objectives.scoring.decision import offsets_to_threshold, threshold_to_offsets
from sealtune_objectives.scoring.metrics import Ranking, confusion_matrix, f1_score, precision_score, recall_score
from sealtune_objectives.scoring.predictions import Predictions
from sealtune_objectives.scoring.uncertainty import compute_f1_interval

BLUE, ORANGE, GREY = "#2563a8", "#d9661f", "#8a939d"


_LISTED_RECALLS = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95)
_CALIBRATION_BINS = 10
_MIN_ROWS_PER_BIN = 10
_MIN_TRIALS_FOR_IMPORTANCE = 6
_MAX_IMPORTANCE_BINS = 5
_MAX_TRIALS_FOR_IMPORTANCE = 1000
_SIGNIFICANCE_LEVEL = 0.05
_PERMUTATIONS_PER_PARAM = 200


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
    assert candidate.rounded_threshold is not None
    thresholds = {
        *(round_threshold(cut, predictions.logits) for cut in cuts),
        candidate.rounded_threshold,
        best_f1_threshold,
    }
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
            is_chosen=threshold == candidate.rounded_threshold,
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


def get_comparable_scores(trials: list[FrozenTrial]) -> tuple[str, list[tuple[FrozenTrial, float]]]:
    """Return the name of a score that pruned trials have too, and each trial's value of it.

    Using only complete trials would hide the parameter values that perform badly.
    """
    if any(trial.state == TrialState.PRUNED for trial in trials):
        scores = [(trial, TrialMetrics.from_trial(trial).first_fold_f1) for trial in trials]
        return "first-fold F1", [(trial, score) for trial, score in scores if score is not None]
    return "validation F1", [(trial, trial.value) for trial in trials if trial.value is not None]


def compute_param_importances(trials: list[FrozenTrial]) -> dict[str, float]:
    """Return the fraction of the variance in F1 that a parameter explains alone (adjusted R-squared).

    Each parameter is evaluated on the trials that have it, and is returned only if it passes a permutation test at
    `_SIGNIFICANCE_LEVEL`, with a Bonferroni correction for the number of parameters.
    """
    _, scored = get_comparable_scores(trials)
    scored = scored[:: len(scored) // _MAX_TRIALS_FOR_IMPORTANCE + 1]
    samples = {}
    for name in dict.fromkeys(name for trial, _ in scored for name in trial.params):
        scores = np.array([score for trial, score in scored if name in trial.params])
        if len(scores) >= _MIN_TRIALS_FOR_IMPORTANCE and np.ptp(scores) > 0:
            bins = _assign_bins(name, [trial for trial, _ in scored if name in trial.params])
            if 0 < bins.max() < len(bins) - 1:  # the parameter varies, and residual degrees of freedom remain
                samples[name] = scores, bins

    rng = np.random.default_rng(0)
    importances = {}
    for name, (scores, bins) in samples.items():
        observed = _compute_adjusted_r_squared(scores[None], bins)[0]
        shuffled = rng.permuted(np.tile(scores, (_PERMUTATIONS_PER_PARAM * len(samples), 1)), axis=1)
        exceeding_count = (_compute_adjusted_r_squared(shuffled, bins) >= observed - 1e-9).sum()
        if (exceeding_count + 1) / (len(shuffled) + 1) <= _SIGNIFICANCE_LEVEL / len(samples):
            importances[name] = max(float(observed), 0)
    return importances


def _assign_bins(name: str, trials: list[FrozenTrial]) -> Array:
    """Return consecutive bin indices for the trials' values of parameter `name`: its choices, or its quantiles."""
    values = pd.Series([trial.params[name] for trial in trials], dtype=object)
    if any(isinstance(trial.distributions[name], CategoricalDistribution) for trial in trials):
        bins = values.map(repr)
    else:
        bin_count = min(len(values) // 3, _MAX_IMPORTANCE_BINS)
        is_discrete = values.nunique() <= bin_count
        bins = values if is_discrete else np.floor(values.astype(float).rank().sub(0.5) / len(values) * bin_count)
    return np.asarray(pd.factorize(bins)[0])


def _compute_adjusted_r_squared(scores: Array, bins: Array) -> Array:
    """Return the fraction of variance that the bins' means explain, for each row of `scores`, `[sample, trial]`."""
    counts = np.bincount(bins)
    centered = scores - scores.mean(axis=1, keepdims=True)
    explained = (np.square(centered @ np.eye(len(counts))[bins]) / counts).sum(axis=1)
    unexplained_fraction = 1 - explained / np.square(centered).sum(axis=1)
    return np.asarray(1 - unexplained_fraction * (len(bins) - 1) / (len(bins) - len(counts)))
