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
from sealtune.review.comparison import get_measure
from sealtune.review.description import build_study_files, build_study_params, get_search_space
from sealtune.review.messages import format_message
from sealtune.review.report import render_report
from sealtune.review.summary import Summary, describe_split, list_members
from sealtune.storage.claims import Claim
from sealtune.storage.io import translate_storage_errors
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import TrialMetrics
from sealtune.storage.workspace import Workspace
from sealtune.tracking.models import (
    DIGEST_TAG,
    delete_superseded_models,
    download_model,
    load_pyfunc,
    log_model,
    log_model_metrics,
    read_model,
)
from sealtune.tracking.runs import (
    FINAL_TEST_SUFFIX,
    PUBLISHED_TAG,
    SOURCE_RUN_TAG,
    TEST_TAG,
    StudyRuns,
    open_tracking,
    update_overview,
)
from sealtune.tracking.store import Tracking, fetch_all_pages
from sealtune.tracking.trial_runs import MAX_TAG_LENGTH, NAME_TAG, NOTE_TAG, to_mlflow_key
from sealtune.tracking.ui import FINAL_TEST_LABEL, SHARED_METRIC, escape_markdown
from sealtune_objectives.inference.model import Model
from sealtune_objectives.scoring.predictions import Metrics

_SCORE_NAMES = {"f1", "precision", "recall", "roc_auc", "average_precision", "positives"}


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


def build_test_tags(claim: Claim | None, is_final: bool) -> dict[str, str]:
    """Return a model's test tags. `claim` is None if it is untested, and precedes the model if that `is_final`."""
    if claim is None or claim.result is None:
        return {TEST_TAG: "untested"}
    state = "tested, as a later look at used data" if claim.result.later_look else "tested"
    scope, suffix = (f", for {FINAL_TEST_LABEL}", FINAL_TEST_SUFFIX) if is_final else ("", "")
    summary = claim.result.headline() + scope
    return {TEST_TAG: state + scope, f"test_f1{suffix}": repr(claim.result.f1), "test_summary": summary}


def describe_test(claim: Claim | None, is_final: bool) -> str:
    """Return the first paragraph of a version's description."""
    if claim is None or claim.result is None:
        return "Test: none. This model has not been scored on sealed rows."
    result = claim.result
    scope = f"for {FINAL_TEST_LABEL}, " if is_final else ""
    later_look = ", a later look at used data" if result.later_look else ""
    return f"Test: {scope}{result.headline()}{later_look}; precision {result.precision:.3f}, recall {result.recall:.3f}"


def describe_members(runs: StudyRuns, candidate: Candidate) -> list[str]:
    """Return a Markdown paragraph for each member of an ensemble, with a link to its run."""
    members = list_members(runs.study, candidate) if candidate.selection.ensemble else []
    return [
        f"Member: {runs.link_run(source.describe(), member['baseline'] or member['trial'])}, with weight "
        f"{source.weight:.4g} and validation {candidate.metrics.f1_name} {member['val_f1']:.3f}"
        for source, member in zip(candidate.sources, members, strict=False)
    ]


def update_version(tracking: Tracking, version: Any, tags: dict[str, str], paragraphs: list[str]) -> None:
    """Set `tags`, and replace the paragraphs that have the same `Label:`. Those that users wrote are kept."""
    for key, value in tags.items():
        tracking.client.set_model_version_tag(version.name, version.version, key, value)
    by_label = {text.partition(": ")[0]: text for text in paragraphs}
    existing = [by_label.pop(text.partition(": ")[0], text) for text in (version.description or "").split("\n\n")]
    description = "\n\n".join([*by_label.values(), *existing])
    tracking.client.update_model_version(version.name, version.version, description[:MAX_TAG_LENGTH])


def _format_name(candidate: Candidate) -> str:
    if candidate.selection.threshold is None:
        return candidate.name
    return f"{candidate.name} at threshold {candidate.rounded_threshold}"


def _log_candidate_run(runs: StudyRuns, candidate: Candidate) -> str | None:
    """Return the id of the run that holds the candidate's model, or None if the user deleted that run.

    An ensemble, a selected threshold or a final fit gets a separate run, as its scores differ from the trial's.
    """
    trial_run_id = runs.get_active_run_id(candidate.trial.number)
    if candidate.selection.threshold is None and not candidate.selection.ensemble and not candidate.is_final:
        return trial_run_id
    # With `SHARED_METRIC`, this run can be charted and compared together with the trials.
    first_fold_f1 = TrialMetrics.from_trial(candidate.trial).first_fold_f1
    if candidate.selection.ensemble or first_fold_f1 is None:
        first_fold = candidate.tuned_predictions.take(np.flatnonzero(candidate.rows.validation_folds == 0))
        first_fold_f1 = first_fold.f1
    metrics = {SHARED_METRIC: first_fold_f1} | _get_validation_scores(candidate.metrics)
    if candidate.threshold is not None:
        metrics["threshold"] = candidate.threshold
    # The description omits the rule, because several rules can give this threshold and so this run.
    threshold = "" if candidate.threshold is None else f", at threshold {candidate.rounded_threshold}"
    paragraphs = [f"This is {candidate.describe_model()}{threshold}.", *describe_members(runs, candidate)]
    if candidate.is_final:
        paragraphs[0] += f" Its validation and test scores are those of {FINAL_TEST_LABEL}."
    tags = {NAME_TAG: _format_name(candidate)}
    if trial_run_id and not candidate.selection.ensemble:
        paragraphs[0] += f" {runs.link_run(f'Trial {candidate.trial.number}', candidate.trial.number)} has its curves."
        tags[SOURCE_RUN_TAG] = trial_run_id
    tags[NOTE_TAG] = "\n\n".join([runs.leaderboard_link, *paragraphs])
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
            if runs.parent.data.tags.get(PUBLISHED_TAG) != _compute_digest(summary):
                _publish_summary(runs, summary)
            else:  # an alias may have been changed in MLflow's UI
                update_overview(tracking, runs.parent_id)


def _publish_split(runs: StudyRuns, status: TestStatus) -> None:
    runs.annotate_parent({NOTE_TAG: _format_note(describe_split(runs.study, status))}, _get_test_metrics(status.own))
    runs.set_status("FINISHED")


def _publish_summary(runs: StudyRuns, summary: Summary) -> None:
    """Log runs and metrics before artifacts, because the artifact store can fail independently."""
    candidate = summary.candidate
    claim = summary.test_status.own
    runs.log_missing_trials()
    for baseline in summary.baselines:
        threshold = {} if baseline.threshold is None else {"threshold": baseline.threshold}
        scores = _get_validation_scores(baseline.metrics) | threshold
        runs.log_auxiliary_run("baseline", baseline.name, {}, scores, {NAME_TAG: f"baseline: {baseline.name}"})
    runs.mark_winner(_log_candidate_run(runs, candidate))
    _annotate_parent(runs, summary)
    runs.attach_to_parent(build_study_files(summary.study) | {"report.html": render_report(summary)})
    model = log_candidate(runs, candidate)
    if claim and claim.result and candidate.is_scored_by(claim):
        _attach_test(runs, candidate, model, claim)
    claimed_digests = {earlier.model_digest for earlier in summary.test_status.history}
    delete_superseded_models(runs, {candidate.model.digest, *claimed_digests})
    runs.annotate_parent({PUBLISHED_TAG: _compute_digest(summary)}, {})
    update_overview(runs.tracking, runs.parent_id)


def _attach_test(runs: StudyRuns, candidate: Candidate, model: LoggedModel, claim: Claim) -> None:
    client, tags = runs.tracking.client, build_test_tags(claim, candidate.is_final)
    suffix = FINAL_TEST_SUFFIX if candidate.is_final else ""
    log_model_metrics(runs, model, {name + suffix: value for name, value in _get_test_metrics(claim).items()})
    client.set_logged_model_tags(model.model_id, tags)
    for version in fetch_all_pages(client.search_model_versions, f"tags.`{DIGEST_TAG}` = '{candidate.model.digest}'"):
        update_version(runs.tracking, version, tags, [describe_test(claim, candidate.is_final)])


def _format_note(sentences: list[str]) -> str:
    """Return the run's description with a timestamp, because a test in another workspace cannot update it."""
    dated = [*sentences, f"As of {datetime.now(UTC):%Y-%m-%d %H:%M} UTC."]
    return "\n\n".join(format_message(sentence, escape_markdown, "`{}`".format) for sentence in dated)


def _get_scores(metrics: Metrics) -> dict[str, float]:
    low, high = metrics.f1_interval
    return metrics.model_dump(include=_SCORE_NAMES) | {"f1_low": low, "f1_high": high}


def _get_validation_scores(metrics: Metrics) -> dict[str, float]:
    return {f"val_{name}": value for name, value in _get_scores(metrics).items()}


def _annotate_parent(runs: StudyRuns, summary: Summary) -> None:
    """Log the summary, the test's metrics, and the scores by which `compare` ranks studies."""
    candidate, rule = summary.candidate, summary.candidate.selection.rule
    tuned = candidate.tuned_predictions.compute_metrics()
    low, high = tuned.f1_interval
    # The key `val_f1` would sort the parent run among the trials.
    metrics = {"best_val_f1": tuned.f1, "best_val_f1_low": low, "best_val_f1_high": high}
    measure = get_measure(rule, tuned.f1_name)
    metrics["val_measure"] = measure.compute_score(candidate.predictions)
    tags = {
        NOTE_TAG: f"{runs.leaderboard_link}\n\n{_format_note(summary.build_sentences())}",
        "rule": rule.describe(),
        "measure": f"{measure.name}; {'higher' if measure.sign > 0 else 'lower'} is better",
    }
    runs.annotate_parent(tags, metrics | _get_test_metrics(summary.test_status.own))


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
