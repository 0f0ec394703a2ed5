"""Compares a challenger with the champion, paired, on development rows that neither prediction was trained on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sealtune.candidates.candidate import Candidate
from sealtune.candidates.from_trial import sort_trials
from sealtune.guard.history import trace_development_rows
from sealtune.guard.records import Partition
from sealtune.registry.evidence import Evidence, fetch_evidence
from sealtune.registry.recency import describe_newer_data, has_older_data
from sealtune.review.comparison import MIN_POSITIVES, find_row_indices, has_same_classes
from sealtune.review.measures import Measure, get_measure
from sealtune.storage.selection import format_select_command
from sealtune.storage.study_store import StudyStore
from sealtune.tracking.models import TEST_TAG, download_model, read_model
from sealtune.tracking.store import Tracking
from sealtune_objectives.inference.model import Model
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.scoring.metrics import count_positives
from sealtune_objectives.scoring.predictions import Predictions


@dataclass(frozen=True)
class PromotionDecision:
    is_promoted: bool
    reason: str


def compare_with_champion(
    tracking: Tracking, study: StudyStore, challenger: Candidate, champion: Any
) -> PromotionDecision:
    """Decide whether `challenger` replaces `champion`, which is an MLflow model version."""
    try:
        return _compare_models(tracking, study, challenger, champion)
    except ValueError as error:  # also raised by the champion's predictor if a column is missing
        return PromotionDecision(False, f"It cannot be compared with the champion, version {champion.version}: {error}")


def _compare_models(tracking: Tracking, study: StudyStore, challenger: Candidate, champion: Any) -> PromotionDecision:
    evidence = fetch_evidence(tracking, champion, len(study.manifest.classes))
    if evidence is None:
        raise ValueError("MLflow has no record of the rows that the champion was trained on.")
    if (model := evidence.fold_model) is None:
        with download_model(tracking, champion.source.removeprefix("models:/")) as directory:
            model = read_model(directory)
    if not has_same_classes(model.schema.classes, study.manifest.classes):
        raise ValueError(f"the champion predicts {[label['text'] for label in model.schema.classes]}, in that order.")
    rule = evidence.rule
    challenger_rule = challenger.selection.rule
    if not rule.matches(challenger_rule):
        # `select` without arguments resets to the best trial, so any other trial must be named.
        needs_trial = rule.is_default and challenger.trial != sort_trials(study.trials.list_trials())[0]
        command = format_select_command(
            study.name, rule, challenger.trial.number if needs_trial else None, challenger.selection.ensemble
        )
        raise ValueError(
            f"the champion operates at {rule.describe()}, and the challenger at {challenger_rule.describe()}. "
            f"To match it, run `{command}` and promote again."
        )

    development = study.load_development_frame()
    positions = trace_development_rows(study, development, evidence.record)
    if evidence.record.header.target != study.manifest.settings.target and (positions < 0).all():
        raise ValueError(f"the champion predicts another target, {evidence.record.header.target!r}.")
    if has_older_data(study, development, evidence):
        # Its validation rows would favor it: they precede any drift, and lie in the champion's least trained folds.
        time_column = study.manifest.settings.time
        reason = f"Its data is older, by {time_column!r}, than that of the champion, version {champion.version}."
        return PromotionDecision(False, reason)
    is_new = (positions < 0) | (evidence.record.sides[positions] != Partition.DEVELOPMENT)
    # The champion's test rows may be scored only after its test has spent them.
    is_scorable = positions < 0 if champion.tags.get(TEST_TAG) == "untested" else is_new
    champion_predictions = _predict_with_champion(
        study.load_model_input, challenger, model, evidence, positions, is_scorable
    )
    shared_indices = np.flatnonzero(champion_predictions.predicted >= 0)
    challenger_predictions = challenger.predictions.take(shared_indices)
    return decide_promotion(
        get_measure(rule, challenger.metrics.f1_name),
        challenger_predictions,
        champion_predictions.take(shared_indices),
        describe_newer_data(study, development, evidence, positions),
        champion.version,
    )


def decide_promotion(
    measure: Measure, challenger: Predictions, champion: Predictions, newer_data: str, version: int
) -> PromotionDecision:
    """Promote the challenger if it is better by more than noise, or within noise and `newer_data` is not empty."""
    row_count = len(challenger.labels)
    positives = count_positives(challenger.labels, challenger.n_classes) if row_count else 0
    rows = f"{row_count:,} rows, out of fold or new for both ({positives:,} positives)"
    if positives < MIN_POSITIVES:
        return PromotionDecision(False, f"There are too few rows to compare it with the champion: {rows}.")
    difference = measure.compute_difference(challenger, champion)
    decimals = measure.decimals
    scores = (
        f"{measure.name} {measure.compute_score(challenger):,.{decimals}f} against "
        f"{measure.compute_score(champion):,.{decimals}f} for version {version} "
        f"({difference.describe(decimals)}), on {rows}"
    )
    if difference.is_noise and newer_data:
        return PromotionDecision(True, f"It is no worse than the champion, and {newer_data}: {scores}.")
    if not difference.is_noise and measure.sign * difference.value > 0:
        return PromotionDecision(True, f"It is better than the champion: {scores}.")
    recency = " A tie is promoted only with a material amount of newer data." if difference.is_noise else ""
    return PromotionDecision(False, f"It is no better than the champion: {scores}.{recency}")


def _predict_with_champion(
    load_inputs: Callable[[Array], Any],
    challenger: Candidate,
    model: Model,
    evidence: Evidence,
    positions: Array,
    is_scorable: Array,
) -> Predictions:
    """Predict the challenger's validation rows. The class is -1 where there is no out-of-sample prediction."""
    rows = challenger.rows
    indices = rows.validation_indices
    evidence_indices = find_row_indices(evidence.row_ids, evidence.record, positions[indices])
    predicted = np.where(evidence_indices >= 0, evidence.predicted.astype(int)[evidence_indices], -1)
    logits = evidence.logits[evidence_indices]
    # A single fold model predicts each new row, as for the challenger, because the mean over folds would have an
    # advantage. Folds are aligned from the last one, since later folds of a time split have more training rows.
    champion_folds = np.array(model.validation_folds)
    assigned_folds = champion_folds[(rows.validation_folds - len(rows.folds)) % len(champion_folds)]
    for fold in np.unique(assigned_folds[is_scorable[indices]]):
        mask = is_scorable[indices] & (assigned_folds == fold)
        logits[mask] = Predictor(model.select_fold(fold)).predict_logits(load_inputs(indices[mask]))
        predicted[mask] = model.decision_rule.predict_classes(logits[mask])
    return replace(challenger.predictions, logits=logits, predicted=predicted)
