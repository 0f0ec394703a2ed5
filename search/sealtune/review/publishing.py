"""Publishes a study to MLflow: its trials, candidate, summary and test result."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from mlflow.entities import LoggedModel

from sealtune.candidates.candidate import Candidate, sort_trials
from sealtune.candidates.reproduction import check_reproduction, get_verified_model
from sealtune.errors import RefusedError, SealtuneError, StudyBusyError
from sealtune.guard.status import TestStatus, get_test_status
from sealtune.review.description import build_study_files, build_study_params, get_search_space
from sealtune.review.report import render_report
from sealtune.review.summary import Summary, describe_split
from sealtune.storage.claims import Claim
from sealtune.storage.io import translate_storage_errors
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import TrialMetrics
from sealtune.storage.workspace import Workspace
from sealtune.tracking.models import (
    DIGEST_TAG,
    download_model,
    load_pyfunc,
    log_model,
    log_model_metrics,
    read_model,
)
from sealtune.tracking.runs import SOURCE_RUN_TAG, TEST_TAG, StudyRuns, open_tracking, update_overview
from sealtune.tracking.store import Tracking, fetch_all_pages
from sealtune.tracking.trial_runs import MAX_TAG_LENGTH, NAME_TAG, NOTE_TAG, to_mlflow_key
from sealtune.tracking.ui import SHARED_METRIC, build_run_url, escape_markdown
from sealtune_objectives.inference.model import Model
from sealtune_objectives.scoring.predictions import Metrics

_SCORE_NAMES = {"f1", "precision", "recall", "roc_auc", "average_precision", "positives"}
_TEST_PREFIX = "Test: "
_PUBLISHED_TAG = "sealtune.published"
"""Holds the digest of the published summary. It is written last, so it marks a complete publication."""


def open_runs(tracking: Tracking, study: StudyStore) -> StudyRuns:
    """Return the study's runs. Creates and describes the parent run if necessary."""
    runs = StudyRuns(tracking, study)
    if runs.needs_description:
        runs.describe_parent(build_study_params(study), get_search_space(study).list_searched_names(study.path))
        if not study.manifest.guard_only:
            update_overview(tracking, runs.parent_id)
    return runs


def log_candidate(runs: StudyRuns, candidate: Candidate) -> LoggedModel:
    """Log the candidate's model, unless it fails the reproduction check."""
    runs.log_missing_trials()
    model = get_verified_model(runs.study, candidate)
    scores = _get_validation_scores(candidate.metrics)
    run_id = _log_candidate_run(runs, candidate)
    return log_model(runs, _format_name(candidate), candidate.params, model, scores, run_id)


def log_and_verify_candidate(runs: StudyRuns, candidate: Candidate) -> LoggedModel:
    """Log the candidate, and check that the logged files reproduce its validation predictions."""
    logged = log_candidate(runs, candidate)
    check_reproduction(runs.study, candidate, _read_logged_model(runs, logged, candidate))
    return logged


def load_logged_candidate(runs: StudyRuns, candidate: Candidate) -> Any:
    """Return the verified logged model, loaded as a user would load it."""
    with download_model(runs.tracking, log_and_verify_candidate(runs, candidate).model_id) as directory:
        return load_pyfunc(directory)


def publish_study(runs: StudyRuns, summary: Summary) -> None:
    """Mark the parent run as finished, and publish the summary and the verified model."""
    runs.set_status("FINISHED")
    _publish_summary(runs, summary)
    _read_logged_model(runs, log_candidate(runs, summary.candidate), summary.candidate)


def refresh_studies(studies: Iterable[StudyStore], warn: Callable[[str], None]) -> None:
    """Update MLflow under each study's lock. A failure is only a warning, because the results are stored locally."""
    for study in studies:
        try:
            with translate_storage_errors():
                _refresh_study(study)
        except SealtuneError as error:
            warn(f"MLflow does not show the latest of {study.name!r} yet. {error}")


def publish_test(claim: Claim, workspace: Workspace, warn: Callable[[str], None]) -> None:
    """Refresh every study whose test history includes `claim`."""
    for study in StudyStore.list_all(workspace):
        with suppress(RefusedError):  # another study's damaged record must not hide the result
            if any(entry.id == claim.id for entry in get_test_status(study).history):
                refresh_studies([study], warn)


def build_test_tags(claim: Claim | None) -> dict[str, str]:
    """Return a model's test tags. `claim` is the test of the model's digest, or None if it is untested."""
    if claim is None or claim.result is None:
        return {TEST_TAG: "untested"}
    state = "tested, as a later look at used data" if claim.result.later_look else "tested"
    return {TEST_TAG: state, "test_f1": repr(claim.result.f1), "test_summary": claim.result.headline()}


def describe_test(claim: Claim | None) -> str:
    """Return the first paragraph of a version's description."""
    if claim is None or claim.result is None:
        return f"{_TEST_PREFIX}none. This model has not been scored on sealed rows."
    result = claim.result
    later_look = ", a later look at used data" if result.later_look else ""
    return (
        f"{_TEST_PREFIX}{result.headline()}{later_look}; precision {result.precision:.3f}, recall {result.recall:.3f}"
    )


def attach_test_to_version(tracking: Tracking, version: Any, claim: Claim) -> None:
    """Add the test result to the version's tags and description. Paragraphs that users wrote are kept."""
    for key, value in build_test_tags(claim).items():
        tracking.client.set_model_version_tag(version.name, version.version, key, value)
    paragraphs = (version.description or "").split("\n\n")
    description = "\n\n".join(
        [describe_test(claim), *(text for text in paragraphs if not text.startswith(_TEST_PREFIX))]
    )
    tracking.client.update_model_version(version.name, version.version, description[:MAX_TAG_LENGTH])


def _format_name(candidate: Candidate) -> str:
    threshold = candidate.selection.threshold
    return candidate.name + ("" if threshold is None else f" at threshold {threshold:.3g}")


def _log_candidate_run(runs: StudyRuns, candidate: Candidate) -> str | None:
    """Return the id of the run that holds the candidate's model, or None if the user deleted that run.

    An ensemble or a selected threshold gets a separate run, as its scores differ from the trial's.
    """
    trial_run_id = runs.get_active_run_id(candidate.trial.number)
    if candidate.selection.threshold is None and not candidate.selection.ensemble:
        return trial_run_id
    # With `SHARED_METRIC`, this run can be charted and compared together with the trials.
    first_fold_f1 = TrialMetrics.from_trial(candidate.trial).first_fold_f1
    if candidate.selection.ensemble or first_fold_f1 is None:
        first_fold = candidate.tuned_predictions.take(np.flatnonzero(candidate.rows.validation_folds == 0))
        first_fold_f1 = first_fold.compute_metrics().f1
    metrics = {SHARED_METRIC: first_fold_f1} | _get_validation_scores(candidate.metrics)
    if candidate.threshold is not None:
        metrics["threshold"] = candidate.threshold
    tags = {NOTE_TAG: f"This is {candidate.describe_model()}, at {candidate.describe_operating_point()}."}
    if trial_run_id:
        url = build_run_url(runs.experiment_id, trial_run_id)
        tags[NOTE_TAG] += f" [Trial {candidate.trial.number}]({url}) has training curves."
        tags[SOURCE_RUN_TAG] = trial_run_id
    tags[NAME_TAG] = _format_name(candidate)
    return runs.log_auxiliary_run("selection", candidate.model.digest, candidate.params, metrics, tags)


def _read_logged_model(runs: StudyRuns, logged: LoggedModel, candidate: Candidate) -> Model:
    """Download the model, and raise `SealtuneError` unless it has the digest of `candidate`."""
    with download_model(runs.tracking, logged.model_id) as directory:
        model = read_model(directory)
    if model.digest != candidate.model.digest:
        raise SealtuneError(
            f"The files of logged model {logged.model_id} do not match the study's. Delete it in MLflow and try again."
        )
    return model


def _refresh_study(study: StudyStore) -> None:
    """Publish what MLflow lacks. Skip a locked study, because a running search publishes its own results."""
    tracking = open_tracking(study)
    with suppress(StudyBusyError), study.lock_exclusive(), tracking.translate_errors():
        runs = open_runs(tracking, study)
        trials = study.trials.list_trials()
        if study.manifest.guard_only:
            _publish_split(runs, get_test_status(study))
            return
        runs.log_missing_trials()
        if runs.parent.info.status == "RUNNING":  # the search was killed or lost its connection
            runs.set_status("FINISHED" if study.trials.has_reached(study.manifest.settings.trials) else "KILLED")
        if sort_trials(trials):
            summary = Summary(study)
            if runs.parent.data.tags.get(_PUBLISHED_TAG) != _compute_digest(summary):
                _publish_summary(runs, summary)
            else:  # an alias may have been changed in MLflow's UI
                update_overview(tracking, runs.parent_id)


def _publish_split(runs: StudyRuns, status: TestStatus) -> None:
    runs.annotate_parent(_build_note_tag(describe_split(runs.study, status)), _get_test_metrics(status.own))
    runs.set_status("FINISHED")


def _publish_summary(runs: StudyRuns, summary: Summary) -> None:
    """Log runs and metrics before artifacts, because the artifact store can fail independently."""
    candidate = summary.candidate
    claim = summary.test_status.own
    runs.log_missing_trials()
    runs.mark_winner(_log_candidate_run(runs, candidate))
    for baseline in summary.baselines:
        threshold = {} if baseline.threshold is None else {"threshold": baseline.threshold}
        scores = _get_validation_scores(baseline.metrics) | threshold
        runs.log_auxiliary_run("baseline", baseline.name, {}, scores, {NAME_TAG: f"baseline: {baseline.name}"})
    runs.annotate_parent(_build_note_tag(summary.build_sentences()), _get_parent_metrics(summary))
    update_overview(runs.tracking, runs.parent_id)
    runs.attach_to_parent(build_study_files(summary.study) | {"report.html": render_report(summary)})
    model = log_candidate(runs, candidate)
    if claim and claim.result and candidate.is_scored_by(claim):
        _attach_test(runs, model, claim)
        update_overview(runs.tracking, runs.parent_id)
    runs.annotate_parent({_PUBLISHED_TAG: _compute_digest(summary)}, {})


def _attach_test(runs: StudyRuns, model: LoggedModel, claim: Claim) -> None:
    client = runs.tracking.client
    log_model_metrics(runs, model, _get_test_metrics(claim))
    client.set_logged_model_tags(model.model_id, build_test_tags(claim))
    for version in fetch_all_pages(client.search_model_versions, f"tags.`{DIGEST_TAG}` = '{claim.model_digest}'"):
        attach_test_to_version(runs.tracking, version, claim)


def _build_note_tag(sentences: list[str]) -> dict[str, str]:
    """Return the run's description with a timestamp, because a test in another workspace cannot update it."""
    dated = [*sentences, f"As of {datetime.now(UTC):%Y-%m-%d %H:%M} UTC."]
    return {NOTE_TAG: "\n\n".join(map(escape_markdown, dated))}


def _get_scores(metrics: Metrics) -> dict[str, float]:
    low, high = metrics.f1_interval
    return metrics.model_dump(include=_SCORE_NAMES) | {"f1_low": low, "f1_high": high}


def _get_validation_scores(metrics: Metrics) -> dict[str, float]:
    return {f"val_{name}": value for name, value in _get_scores(metrics).items()}


def _get_parent_metrics(summary: Summary) -> dict[str, float]:
    """Return the test's metrics, and the validation F1 at the tuned threshold, by which `compare` ranks studies."""
    tuned = summary.candidate.tuned_predictions.compute_metrics()
    low, high = tuned.f1_interval
    # The key `val_f1` would sort the parent run among the trials.
    validation = {"best_val_f1": tuned.f1, "best_val_f1_low": low, "best_val_f1_high": high}
    return validation | _get_test_metrics(summary.test_status.own)


def _get_test_metrics(claim: Claim | None) -> dict[str, float]:
    if claim is None or claim.result is None:
        return {}
    custom_metrics = {
        f"test/{to_mlflow_key(name)}": value for name, value in claim.result.metrics.items() if value is not None
    }
    later_look = {"test_later_look": 1.0} if claim.result.later_look else {}
    return {f"test_{name}": value for name, value in _get_scores(claim.result).items()} | custom_metrics | later_look


def _compute_digest(summary: Summary) -> str:
    sentences = [*summary.build_sentences(), *(claim.describe() for claim in summary.test_status.history)]
    return hashlib.sha256("\n".join(sentences).encode()).hexdigest()[:16]
