"""Compares a challenger with the champion by a paired test, on rows that are out of sample for both."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy

from sealtune.candidates.candidate import Candidate, sort_trials
from sealtune.guard.history import match_by_row_id, trace_development_rows
from sealtune.guard.ledger import Ledger
from sealtune.guard.records import Partition, SplitRecord
from sealtune.guard.status import load_split_record
from sealtune.review.comparison import MIN_POSITIVES, Measure, find_row_indices, get_measure, has_same_classes
from sealtune.splits.splitter import convert_to_times
from sealtune.storage.selection import Rule, format_select_command
from sealtune.storage.study_store import StudyStore
from sealtune.storage.upgrades import load_model_files, upgrade_validation_artifacts
from sealtune.tracking.models import DIGEST_TAG, download_model, read_model
from sealtune.tracking.prediction_code import load_predictor
from sealtune.tracking.runs import PARENT_RUN_TAG, TEST_TAG, StudyRuns
from sealtune.tracking.store import Tracking
from sealtune.tracking.ui import FINAL_TEST_LABEL
from sealtune_objectives.inference.model import Model
from sealtune_objectives.inference.network import Array, Weights
from sealtune_objectives.inference.predictor import read_files
from sealtune_objectives.scoring.metrics import count_positives
from sealtune_objectives.scoring.predictions import Predictions

_RULE_TAG = "sealtune.rule"
_SPLIT_TAG = "sealtune.split"
"""The name of the complete record in the ledger. Without this tag, the uploaded record is the complete one."""
_DIRECTORY, _RECORD_FILE, _PREDICTIONS_FILE = "validation", "split.safetensors", "predictions.safetensors"
_FOLD_MODEL_DIRECTORY = "fold_model"
_MATERIAL_FRACTION = 0.05
_MIN_NEWER_ROWS = 50


@dataclass(frozen=True)
class ValidationArtifacts:
    """What a later challenger is compared with: a version's rule, rows and out-of-fold predictions.

    They belong to the study's run, because a model may be distributed. They hold no label of a held-out row.
    """

    record: SplitRecord
    row_ids: Array
    """The ids of the validation rows."""
    predicted: Array
    logits: Array
    rule: Rule
    is_in_ledger: bool
    """Whether this machine's ledger has the version's split."""
    fold_model: Model | None
    """The last fold model of a refit or final fit, which has trained on rows that a challenger is validated on."""


@dataclass(frozen=True)
class PromotionDecision:
    is_promoted: bool
    reason: str


def log_validation_artifacts(runs: StudyRuns, candidate: Candidate) -> dict[str, str]:
    """Log the candidate's validation artifacts, and return the version tags that refer to it."""
    rows, predictions = candidate.rows, candidate.predictions
    record = load_split_record(runs.study)
    arrays: Weights = {
        "row_ids": match_by_row_id(record, rows.row_ids[rows.validation_indices]).astype(np.uint64),
        "predicted": predictions.predicted.astype(np.uint8),
        "logits": np.ascontiguousarray(predictions.logits),
    }
    with tempfile.TemporaryDirectory() as temp_directory, runs.tracking.translate_artifact_errors():
        (Path(temp_directory) / _RECORD_FILE).write_bytes(_redact_record(record).to_bytes())
        (Path(temp_directory) / _PREDICTIONS_FILE).write_bytes(safetensors.numpy.save(arrays, {"format": "3"}))
        if candidate.is_refit:
            (model_directory := Path(temp_directory) / _FOLD_MODEL_DIRECTORY).mkdir()
            fold_model = replace(candidate.fold_model.select_fold(len(rows.folds) - 1), code={})
            for name, content in fold_model.to_files().items():
                (model_directory / name).write_bytes(content)
        runs.tracking.client.log_artifacts(runs.parent_id, temp_directory, f"{_DIRECTORY}/{candidate.model.digest}")
    rule = candidate.selection.rule
    return {
        PARENT_RUN_TAG: runs.parent_id,
        _RULE_TAG: rule.model_dump_json(exclude_none=True),
        _SPLIT_TAG: runs.study.manifest.split,
    }


def _fetch_validation_artifacts(tracking: Tracking, version: Any, class_count: int) -> ValidationArtifacts | None:
    run_id = version.tags.get(PARENT_RUN_TAG)
    directory = f"{_DIRECTORY}/{version.tags.get(DIGEST_TAG)}"
    if not run_id or len(tracking.client.list_artifacts(run_id, directory)) < 2:
        return None
    with tempfile.TemporaryDirectory() as temp_directory:
        local_directory = Path(tracking.client.download_artifacts(run_id, directory, temp_directory))
        record = SplitRecord.from_bytes((local_directory / _RECORD_FILE).read_bytes())
        arrays = safetensors.numpy.load((local_directory / _PREDICTIONS_FILE).read_bytes())
        model_directory = local_directory / _FOLD_MODEL_DIRECTORY
        fold_model = load_model_files(read_files(model_directory)) if model_directory.exists() else None
    rule = get_recorded_rule(version)
    if rule is None:
        arrays, threshold = upgrade_validation_artifacts(tracking.client, version, arrays, class_count)
        rule = Rule(threshold=threshold)
    row_ids = arrays["row_ids"]
    ledger = Ledger(read_only=True)
    # The complete record traces changed rows better. The ledger has it if it made the split or imported its test.
    if is_in_ledger := (split := version.tags.get(_SPLIT_TAG)) and ledger.has_split(split):
        record = ledger.read_split(split)
        row_ids = record.row_ids[row_ids]
    return ValidationArtifacts(record, row_ids, arrays["predicted"], arrays["logits"], rule, is_in_ledger, fold_model)


def get_recorded_rule(version: Any) -> Rule | None:
    return Rule.model_validate_json(version.tags[_RULE_TAG]) if _RULE_TAG in version.tags else None


def _redact_record(record: SplitRecord) -> SplitRecord:
    """Return `record` with class 0 for every held-out row, and with positions as row ids, since an id hashes a label.

    The hashes of the held-out rows' features remain, so that the champion is never scored on its own sealed rows.
    """
    classes = record.classes.copy()
    classes[record.sides != Partition.DEVELOPMENT] = 0
    return replace(record, classes=classes, row_ids=np.arange(len(classes), dtype=np.uint64))


def compare_with_champion(
    tracking: Tracking, study: StudyStore, challenger: Candidate, champion: Any
) -> PromotionDecision:
    """Decide whether `challenger` replaces `champion`, which is an MLflow model version."""
    try:
        return _compare_models(tracking, study, challenger, champion)
    except ValueError as error:  # also raised by the champion's predictor if a column is missing
        return PromotionDecision(False, f"It cannot be compared with the champion, version {champion.version}: {error}")


def _compare_models(tracking: Tracking, study: StudyStore, challenger: Candidate, champion: Any) -> PromotionDecision:
    artifacts = _fetch_validation_artifacts(tracking, champion, len(study.manifest.classes))
    if artifacts is None:
        raise ValueError("MLflow has no record of the rows that the champion was trained on.")
    if (model := artifacts.fold_model) is None:
        with download_model(tracking, champion.source.removeprefix("models:/")) as directory:
            model = read_model(directory)
    if not has_same_classes(model.schema.classes, study.manifest.classes):
        raise ValueError(f"the champion predicts {[label['text'] for label in model.schema.classes]}, in that order.")
    rule = artifacts.rule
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
    positions = trace_development_rows(study, development, artifacts.record)
    if artifacts.record.header.target != study.manifest.settings.target and (positions < 0).all():
        raise ValueError(f"the champion predicts another target, {artifacts.record.header.target!r}.")
    if _has_older_data(study, development, artifacts):
        # Its validation rows would favor it: they precede any drift, and lie in the champion's least trained folds.
        time_column = study.manifest.settings.time
        reason = f"Its data is older, by {time_column!r}, than that of the champion, version {champion.version}."
        return PromotionDecision(False, reason)
    is_new = (positions < 0) | (artifacts.record.sides[positions] != Partition.DEVELOPMENT)
    # The champion's test rows may be scored only after its test has spent them. A final fit has trained on them, but
    # its fold model has not.
    is_scorable = positions < 0 if champion.tags.get(TEST_TAG) == "untested" else is_new
    champion_predictions = _predict_with_champion(
        study.load_model_input, challenger, model, artifacts, positions, is_scorable
    )
    shared_indices = np.flatnonzero(champion_predictions.predicted >= 0)
    challenger_predictions = challenger.predictions.take(shared_indices)
    scored_model = f"those of version {champion.version}"
    if artifacts.fold_model:
        is_final = FINAL_TEST_LABEL in champion.tags.get(TEST_TAG, "")
        scored_model += f", which stand in for its {'final fit' if is_final else 'refit'}"
    return decide_promotion(
        get_measure(rule, challenger.metrics.f1_name),
        challenger_predictions,
        champion_predictions.take(shared_indices),
        _describe_newer_data(study, development, artifacts, positions),
        scored_model,
    )


def decide_promotion(
    measure: Measure, challenger: Predictions, champion: Predictions, newer_data: str, scored_model: str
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
        f"{measure.name} {measure.compute_score(challenger):,.{decimals}f} for its fold models against "
        f"{measure.compute_score(champion):,.{decimals}f} for {scored_model} "
        f"({difference.describe(decimals)}), on {rows}"
    )
    if difference.is_within_margin and newer_data:
        return PromotionDecision(True, f"It is no worse than the champion, and {newer_data}: {scores}.")
    if not difference.is_within_margin and measure.sign * difference.value > 0:
        return PromotionDecision(True, f"It is better than the champion: {scores}.")
    recency = " A tie is promoted only with a material amount of newer data." if difference.is_within_margin else ""
    return PromotionDecision(False, f"It is no better than the champion: {scores}.{recency}")


def _predict_with_champion(
    load_inputs: Callable[[Array], Any],
    challenger: Candidate,
    model: Model,
    artifacts: ValidationArtifacts,
    positions: Array,
    is_scorable: Array,
) -> Predictions:
    """Predict the challenger's validation rows. The class is -1 where there is no out-of-sample prediction."""
    rows = challenger.rows
    indices = rows.validation_indices
    artifact_indices = find_row_indices(artifacts.row_ids, artifacts.record, positions[indices])
    predicted = np.where(artifact_indices >= 0, artifacts.predicted.astype(int)[artifact_indices], -1)
    logits = artifacts.logits[artifact_indices]
    # A single fold model predicts each new row, as for the challenger, because the mean over folds would have an
    # advantage. Folds are aligned from the last one, since later folds of a time split have more training rows.
    champion_folds = np.array(model.validation_folds)
    assigned_folds = champion_folds[(rows.validation_folds - len(rows.folds)) % len(champion_folds)]
    for fold in np.unique(assigned_folds[is_scorable[indices]]):
        mask = is_scorable[indices] & (assigned_folds == fold)
        logits[mask] = load_predictor(model.select_fold(fold)).predict_logits(load_inputs(indices[mask]))
        predicted[mask] = model.decision_rule.predict_classes(logits[mask])
    return replace(challenger.predictions, logits=logits, predicted=predicted)


def _has_older_data(study: StudyStore, development: pd.DataFrame, artifacts: ValidationArtifacts) -> bool:
    """Return whether the study's table ends before the champion's, by a material fraction of its time span."""
    time_column, champion_end = study.manifest.settings.time, artifacts.record.header.last_time
    end = load_split_record(study).header.last_time
    if not time_column or end is None or champion_end is None:
        return False
    start = convert_to_times(development[time_column]).min()
    return bool(champion_end - end > _MATERIAL_FRACTION * (end - start))


def _describe_newer_data(
    study: StudyStore, development: pd.DataFrame, artifacts: ValidationArtifacts, positions: Array
) -> str:
    """Return a clause about the study's newer rows, or an empty string if their amount is not material.

    `positions` has the index of each development row in the champion's record, or -1.
    """
    record, time_column = artifacts.record, study.manifest.settings.time
    is_shared = (positions >= 0) & (record.sides[positions] == Partition.DEVELOPMENT)
    if time_column and record.header.last_time is not None:
        times = convert_to_times(development[time_column])
        # The record has only the time of its last row. Its held-out rows are later than its development rows.
        is_later = ((positions >= 0) | (times > record.header.last_time)) & (
            times > times[is_shared].max(initial=-np.inf)
        )
        row_count = int(is_later.sum())
        clause = f"has {row_count:,} development rows that are later than the champion's"
        return clause if row_count >= _MIN_NEWER_ROWS else ""
    # Without times, only a table that has grown is known to be newer: a shifted window may have moved either way.
    champion_count = int((record.sides == Partition.DEVELOPMENT).sum())
    # Another ledger splits the table anew, which moves some of the champion's rows into the study's test set.
    resealed_count = 0 if artifacts.is_in_ledger else study.manifest.rows["test"]
    if champion_count - is_shared.sum() > _MATERIAL_FRACTION * champion_count + resealed_count:
        return ""
    train_indices = np.unique(np.concatenate([fold.train for fold in study.rows.folds]))
    row_count = min(int((~is_shared[train_indices]).sum()), len(positions) - champion_count)
    clause = f"was trained on {row_count:,} rows that were added to the champion's"
    return clause if row_count >= max(_MATERIAL_FRACTION * len(positions), _MIN_NEWER_ROWS) else ""
