"""Computes what the report and `Study` show of a candidate: statistics, importances and validation predictions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from sealtune.candidates.candidate import Candidate, compute_cut_thresholds, round_threshold
from sealtune.errors import InputError, SealtuneError
from sealtune.review.summary import get_printed_threshold
from sealtune.storage.selection import Rule, format_select_command
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import TrialMetrics
from sealtune.tracking.prediction_code import load_predictor
from sealtune_objectives.inference.network import Array, predict_classes, softmax
from sealtune_objectives.inference.predictor import Predictor, build_prediction_frame
from sealtune_objectives.scoring.decision import offsets_to_threshold, threshold_to_offsets
from sealtune_objectives.scoring.metrics import (
    Ranking,
    confusion_matrix,
    f1_score,
    make_weighted_ranker,
    precision_score,
    recall_score,
)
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
    chosen_threshold = get_printed_threshold(candidate)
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


_MAX_ROWS = 3000
_MAX_CELLS_PER_BATCH = 2_000_000


def compute_column_importances(study: StudyStore, candidate: Candidate) -> pd.Series:
    """Return the decrease in average precision when each column is permuted, in descending order.

    Each row is scored by the fold model that did not train on it. Average precision needs no threshold and has much
    lower variance than F1.
    """
    if study.manifest.settings.encoder:
        raise InputError(
            f"Study {study.name!r} has an `encoder`, so it has no column importances: each permuted column would run "
            f"the encoder on the rows again."
        )
    columns = list(study.manifest.features)
    if not columns:
        raise InputError(f"Column importances require tabular input, and study {study.name!r} has none.")
    rng = np.random.default_rng(0)
    rows = study.rows
    sample, weights = _sample_rows(candidate.predictions.labels, rng)
    frame = study.load_development_frame(columns)
    fold_indices = rows.validation_folds[sample]

    permuted_logits = np.empty((len(columns), len(sample), candidate.predictions.n_classes), np.float32)
    for fold_index in np.unique(fold_indices):
        in_fold = fold_indices == fold_index
        original_rows = frame.iloc[rows.validation_indices[sample[in_fold]]]
        replacement_rows = frame.iloc[rng.choice(rows.folds[fold_index].validation, len(original_rows))]
        permuted_logits[:, in_fold] = _predict_permuted_logits(
            load_predictor(candidate.fold_model.select_fold(fold_index)), original_rows, replacement_rows
        )

    labels = candidate.predictions.labels[sample]
    score = _compute_average_precision(candidate.predictions.logits[sample], labels, weights)
    decreases = [score - _compute_average_precision(logits, labels, weights) for logits in permuted_logits]
    return pd.Series(decreases, index=columns, name="importance").sort_values(ascending=False, kind="stable")


def _sample_rows(labels: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return up to `_MAX_ROWS` row indices and their sample weights. Rare classes are included completely."""
    counts = np.bincount(labels)
    sizes = np.zeros_like(counts)
    for position, label in enumerate(np.argsort(counts)):
        quota = (_MAX_ROWS - sizes.sum()) // (len(counts) - position)
        sizes[label] = min(counts[label], quota)
    class_samples = [
        rng.choice(np.flatnonzero(labels == label), size, replace=False) for label, size in enumerate(sizes)
    ]
    sample = np.concatenate(class_samples)
    return sample, counts[labels[sample]] / sizes[labels[sample]]


def _predict_permuted_logits(
    predictor: Predictor, original_rows: pd.DataFrame, replacement_rows: pd.DataFrame
) -> Array:
    """Return logits of shape `[column, row, class]`, with one column at a time taken from `replacement_rows`.

    The modified copies are predicted in batches, because each call has a fixed cost.
    """
    n_rows, n_columns = original_rows.shape
    all_rows = pd.concat([original_rows, replacement_rows], ignore_index=True)
    columns_per_batch = max(_MAX_CELLS_PER_BATCH // original_rows.size, 1)
    batches = []
    for start in range(0, n_columns, columns_per_batch):
        names = original_rows.columns[start : start + columns_per_batch]
        row_indices = np.tile(np.arange(n_rows), len(names))
        copies = all_rows.iloc[row_indices].reset_index(drop=True)
        copy_indices = np.arange(len(copies)) // n_rows
        for copy_index, name in enumerate(names):
            copies[name] = all_rows[name].array.take(row_indices + n_rows * (copy_indices == copy_index))
        try:
            batches.append(predictor.predict_logits(copies))
        except Exception as error:  # a user's model can raise any exception
            raise SealtuneError(f"The model failed on rows with a permuted column: {error}") from error
    return np.concatenate(batches).reshape(n_columns, n_rows, -1)


def _compute_average_precision(logits: Array, labels: Array, weights: Array) -> float:
    probabilities = softmax(logits)
    scored_classes = [1] if logits.shape[1] == 2 else np.unique(labels)
    rankings = [make_weighted_ranker(probabilities[:, label], labels == label)(weights) for label in scored_classes]
    return float(np.mean([ranking.average_precision for ranking in rankings]))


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
