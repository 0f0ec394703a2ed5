"""Compares models on shared validation rows by the measure of their rule, and studies by their configurations."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from sealtune.candidates.candidate import Candidate, load_candidate
from sealtune.errors import InputError
from sealtune.guard.history import trace_development_rows
from sealtune.guard.records import SplitRecord
from sealtune.guard.status import load_split_record
from sealtune.review.description import describe_study
from sealtune.storage.selection import Rule
from sealtune.storage.study_store import StudyStore
from sealtune_objectives.inference.cells import normalize_level
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import Label
from sealtune_objectives.scoring.metrics import (
    Ranking,
    count_positives,
    make_weighted_ranker,
)
from sealtune_objectives.scoring.predictions import Predictions
from sealtune_objectives.scoring.uncertainty import (
    Difference,
    compute_bootstrap_difference,
    compute_mean_difference,
)


class Measure(Protocol):
    name: str
    sign: int = 1
    """1 if higher scores are better, -1 if lower scores are better."""
    decimals: int = 3

    def compute_score(self, predictions: Predictions) -> float: ...

    def compute_difference(self, first: Predictions, second: Predictions) -> Difference:
        """Return the score of `first` minus that of `second`. Both must cover the same rows in the same order."""


def get_measure(rule: Rule, f1_name: str = "F1") -> Measure:
    if rule.costs:
        return _Cost(*rule.costs, name="cost per 1,000 rows")
    if rule.threshold is not None:
        # A threshold t minimizes cost when a false positive costs t and a false negative costs 1 - t. Comparing by F1
        # would reward a model whose miscalibration moves it toward the F1-optimal threshold.
        false_positive_cost, false_negative_cost = rule.threshold, 1 - rule.threshold
        return _Cost(
            false_positive_cost,
            false_negative_cost,
            f"cost per 1,000 rows (at {rule.threshold} a false alarm, {false_negative_cost:.12g} a miss)",
        )
    if rule.min_recall:
        return _ConstrainedMetric(rule, f"precision at recall {rule.min_recall:g}")
    if rule.min_precision:
        return _ConstrainedMetric(rule, f"recall at precision {rule.min_precision:g}")
    return _F1(f1_name)


@dataclass
class _F1(Measure):
    name: str

    def compute_score(self, predictions: Predictions) -> float:
        return predictions.f1

    def compute_difference(self, first: Predictions, second: Predictions) -> Difference:
        return first.compute_gain(second)


@dataclass
class _Cost(Measure):
    false_positive_cost: float
    false_negative_cost: float
    name: str
    sign: int = -1
    decimals: int = 2

    def compute_score(self, predictions: Predictions) -> float:
        return float(self._compute_row_costs(predictions).mean())

    def compute_difference(self, first: Predictions, second: Predictions) -> Difference:
        return compute_mean_difference(self._compute_row_costs(first), self._compute_row_costs(second), first.clusters)

    def _compute_row_costs(self, predictions: Predictions) -> Array:
        cost_matrix = 1000 * np.array([[0, self.false_positive_cost], [self.false_negative_cost, 0]])
        return np.asarray(cost_matrix[predictions.labels, predictions.predicted])


@dataclass
class _ConstrainedMetric(Measure):
    """The maximum precision subject to `rule.min_recall`, or the maximum recall subject to `rule.min_precision`.

    Each model's threshold is retuned on the compared rows and on every bootstrap resample. Both models therefore
    satisfy the same constraint, and the margin includes the sampling variance of the threshold.
    """

    rule: Rule
    name: str

    def compute_score(self, predictions: Predictions) -> float:
        return self._maximize(Ranking.from_scores(predictions.log_odds, predictions.labels == 1))

    def compute_difference(self, first: Predictions, second: Predictions) -> Difference:
        rank_first, rank_second = (make_weighted_ranker(model.log_odds, model.labels == 1) for model in (first, second))
        return compute_bootstrap_difference(
            lambda weights: self._maximize(rank_first(weights)) - self._maximize(rank_second(weights)), first.clusters
        )

    def _maximize(self, ranking: Ranking) -> float:
        if self.rule.min_recall:
            return float(ranking.precision[ranking.recall >= self.rule.min_recall].max(initial=0))
        return float(ranking.recall[ranking.precision >= self.rule.min_precision].max(initial=0))


MIN_POSITIVES = 10


@dataclass(frozen=True)
class ComparisonEntry:
    study_name: str
    candidate: Candidate
    score: float
    difference: Difference
    """This study's score minus the best study's."""

    def as_dict(self) -> dict[str, Any]:
        return {
            "study": self.study_name,
            "trial": self.candidate.trial.number,
            "model": self.candidate.describe_model(),
            "operating_point": self.candidate.describe_operating_point(),
            "val_f1": self.candidate.metrics.f1,
            "val_f1_interval": self.candidate.metrics.f1_interval,
            "score": self.score,
            "difference": self.difference.value,
            "margin": self.difference.margin,
            "within_noise": self.difference.is_within_margin,
        }


class Comparison:
    """Ranks studies by the measure of their common rule, or by F1 at each one's optimal threshold if rules differ."""

    def __init__(self, studies: list[StudyStore]) -> None:
        candidates = [load_candidate(study) for study in studies]
        names = [study.name for study in studies]
        if len(candidates) < 2 or len(set(names)) < len(names):
            raise InputError(f"A comparison requires two or more distinct studies, got {names}.")
        rule = candidates[0].selection.rule
        self.has_common_rule = all(rule.matches(candidate.selection.rule) for candidate in candidates)
        self.measure = measure = get_measure(rule if self.has_common_rule else Rule(), candidates[0].metrics.f1_name)
        shared = _align_predictions(studies, candidates, self.has_common_rule)
        self.rows = len(shared[0].labels)
        self.positives = count_positives(shared[0].labels, shared[0].n_classes)

        scores = [measure.compute_score(predictions) for predictions in shared]
        order = sorted(range(len(candidates)), key=lambda index: -measure.sign * scores[index])
        best = shared[order[0]]
        self.entries = [
            ComparisonEntry(
                studies[index].name, candidates[index], scores[index], measure.compute_difference(shared[index], best)
            )
            for index in order
        ]
        self.differences = _find_differences({names[index]: describe_study(studies[index]) for index in order})

    @property
    def best(self) -> str:
        return self.entries[0].study_name

    @property
    def ties(self) -> list[str]:
        return [other.study_name for other in self.entries[1:] if other.difference.is_within_margin]

    def as_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "ties": self.ties,
            "measure": self.measure.name,
            "rows": self.rows,
            "positives": self.positives,
            "studies": [entry.as_dict() for entry in self.entries],
            "differences": self.differences,
        }


def has_same_classes(first: list[Label], second: list[Label]) -> bool:
    return [normalize_level(label["value"]) for label in first] == [normalize_level(label["value"]) for label in second]


def find_row_indices(row_ids: Array, record: SplitRecord, positions: Array) -> Array:
    """Return the index in `row_ids` of each row of `record` at `positions`, or -1 if absent or the position is -1."""
    return np.where(positions >= 0, pd.Index(row_ids).get_indexer(record.row_ids[positions]), -1)


def _align_predictions(studies: list[StudyStore], candidates: list[Candidate], as_selected: bool) -> list[Predictions]:
    """Return each candidate's predictions for the validation rows that all studies share, in the same order."""
    first, *others = studies
    frame = first.load_development_frame()
    labels = candidates[0].predictions.labels
    indices_by_study = [np.arange(len(labels))]
    for other in others:
        if not has_same_classes(first.manifest.classes, other.manifest.classes):
            raise InputError(
                f"Study {first.name!r} predicts {first.manifest.class_names} and {other.name!r} predicts "
                f"{other.manifest.class_names}, in that order, so they cannot be compared."
            )
        record = load_split_record(other)
        validation_indices = other.rows.validation_indices
        positions = trace_development_rows(first, frame, record)[first.rows.validation_indices]
        row_indices = find_row_indices(other.rows.row_ids[validation_indices], record, positions)
        is_relabeled = (row_indices >= 0) & (other.rows.labels[validation_indices][row_indices] != labels)
        targets = first.manifest.settings.target, other.manifest.settings.target
        if is_relabeled.any() and targets[0] != targets[1]:
            raise InputError(
                f"The studies have different targets: {first.name!r} predicts {targets[0]!r} and "
                f"{other.name!r} predicts {targets[1]!r}."
            )
        indices_by_study.append(np.where(is_relabeled, -1, row_indices))

    is_shared = (np.array(indices_by_study) >= 0).all(axis=0)
    if not is_shared.any() or count_positives(labels[is_shared], len(first.manifest.classes)) < MIN_POSITIVES:
        raise InputError(
            f"These studies share {is_shared.sum():,} validation rows, with fewer than {MIN_POSITIVES} positives. "
            f"Compare studies that were tuned on the same rows."
        )
    shared = [
        (candidate.predictions if as_selected else candidate.tuned_predictions).take(indices[is_shared])
        for candidate, indices in zip(candidates, indices_by_study, strict=True)
    ]
    # Use the coarsest clusters: a dependence between rows that one study declares holds for all.
    clusters = min((predictions.clusters for predictions in shared), key=lambda ids: len(np.unique(ids)))
    return [replace(predictions, clusters=clusters) for predictions in shared]


def _find_differences(descriptions: dict[str, dict[str, dict[str, str]]]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return `{topic: {name: {study: value}}}` for the values that differ. An absent value is None."""
    differences: dict[str, dict[str, dict[str, Any]]] = {}
    for topic in next(iter(descriptions.values())):
        parts = {study: description[topic] for study, description in descriptions.items()}
        names = dict.fromkeys(name for part in parts.values() for name in part)
        for name in names:
            values = {study: part.get(name) for study, part in parts.items()}
            if len(set(values.values())) > 1:
                differences.setdefault(topic, {})[name] = values
    return differences
