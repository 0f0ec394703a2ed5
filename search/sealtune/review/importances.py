"""The importance of each hyperparameter to the search, and of each column to the model."""

import numpy as np
import pandas as pd
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from sealtune.candidates.candidate import Candidate
from sealtune.errors import InputError, SealtuneError
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import TrialMetrics
from sealtune.tracking.prediction_code import load_predictor
from sealtune_objectives.inference.network import Array, softmax
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.scoring.metrics import make_weighted_ranker

_MIN_TRIALS_FOR_IMPORTANCE = 6
_MAX_IMPORTANCE_BINS = 5
_MAX_TRIALS_FOR_IMPORTANCE = 1000
_SIGNIFICANCE_LEVEL = 0.05
_PERMUTATIONS_PER_PARAM = 200
_MAX_ROWS = 3000
_MAX_CELLS_PER_BATCH = 2_000_000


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
