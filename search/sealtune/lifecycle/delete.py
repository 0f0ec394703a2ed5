"""Deletes a study. Each step is idempotent, so an interrupted deletion can be run again."""

import shutil

from mlflow.entities import Experiment, LoggedModel, Run

from sealtune.guard.status import restore_ledger_entries
from sealtune.storage.study_store import StudyStore
from sealtune.storage.workspace import Workspace
from sealtune.tracking.internals import delete_artifacts
from sealtune.tracking.models import find_registered_versions
from sealtune.tracking.runs import DELETED_TAG, KIND_TAG, STUDY_TAG, find_runs, open_tracking, update_overview
from sealtune.tracking.store import Tracking, fetch_all_pages, get_external_uri
from sealtune.tracking.trial_runs import NOTE_TAG


def open_for_deletion(workspace: Workspace, name: str) -> StudyStore:
    """Return the study `name`, or the directory without a manifest that an interrupted deletion of it has left."""
    study = StudyStore(workspace, name)
    return study if study.path.is_dir() else StudyStore.open_existing(workspace, name)


def delete_study(study: StudyStore) -> list[str]:
    """Delete `study`, and return the URIs of its registered versions, which are kept."""
    if not study.exists():
        if study.path.exists():
            shutil.rmtree(study.path)
        return []
    # Open the stores first, so that an unreachable one leaves the study intact.
    workspace = study.workspace
    is_tracked = study.manifest.server or get_external_uri(workspace) or workspace.mlflow_database.exists()
    tracking = open_tracking(study) if is_tracked else None
    trials = study.trials

    _remove_large_files(study)
    trials.delete()
    restore_ledger_entries(study)
    kept_uris = []
    if tracking:
        with tracking.translate_errors():
            kept_uris = _delete_from_mlflow(tracking, study)
    (study.path / "manifest.json").unlink()
    shutil.rmtree(study.path)
    return kept_uris


def _remove_large_files(study: StudyStore) -> None:
    """Remove the trial files and the rows, which frees the space that the later steps need on a full disk.

    This must also precede `TrialStore.delete`: a study with trial files but no trials in Optuna's storage is rejected.
    """
    shutil.rmtree(study.path / "trials", ignore_errors=True)
    for path in [*study.path.rglob("*.parquet"), *study.path.rglob("*.npy")]:
        path.unlink()


def _delete_from_mlflow(tracking: Tracking, study: StudyStore) -> list[str]:
    client = tracking.client
    experiment, runs = find_runs(tracking, study)
    if experiment is None:
        return []
    if experiment.lifecycle_stage != "active":  # MLflow cannot modify or rename a deleted experiment
        client.restore_experiment(experiment.experiment_id)

    kept_uris: set[str] = set()
    kept_run_ids = set()
    for model in _find_logged_models(tracking, study, experiment, runs):
        if versions := find_registered_versions(tracking, model):
            kept_uris |= {f"models:/{version.name}/{version.version}" for version in versions}
            kept_run_ids.add(model.source_run_id)
        else:
            _delete_artifacts(tracking, model.artifact_location)
            client.delete_logged_model(model.model_id)
    for run in runs:
        if kept_uris and run.data.tags.get(KIND_TAG) == "study":
            _annotate_parent_run(tracking, run)
        elif run.info.run_id not in kept_run_ids:
            _delete_run(tracking, run)
        if run.data.tags.get(KIND_TAG) == "study" and not study.manifest.guard_only:
            update_overview(tracking, run.info.run_id)
    _release_experiment_name(tracking, study, experiment, keep_experiment=bool(kept_uris))
    return sorted(kept_uris)


def _find_logged_models(
    tracking: Tracking, study: StudyStore, experiment: Experiment, runs: list[Run]
) -> list[LoggedModel]:
    run_ids = {run.info.run_id for run in runs}
    models = fetch_all_pages(tracking.client.search_logged_models, [experiment.experiment_id])
    return [
        model for model in models if model.source_run_id in run_ids or model.tags.get(STUDY_TAG) == study.manifest.id
    ]


def _annotate_parent_run(tracking: Tracking, run: Run) -> None:
    """Replace the summary and the report of the study's run, which is kept for the artifacts that promotion reads."""
    if any(artifact.path == "report.html" for artifact in tracking.client.list_artifacts(run.info.run_id)):
        _delete_artifacts(tracking, run.info.artifact_uri, "report.html")
    if tracking.client.get_run(run.info.run_id).info.lifecycle_stage == "active":
        note = "This study was deleted. Its run is kept for its registered models."
        tracking.client.set_tag(run.info.run_id, NOTE_TAG, note, synchronous=True)
        tracking.client.set_tag(run.info.run_id, DELETED_TAG, "true", synchronous=True)


def _delete_run(tracking: Tracking, run: Run) -> None:
    if run.data.tags.get(KIND_TAG) == "study":  # only the study's run has artifacts
        _delete_artifacts(tracking, run.info.artifact_uri)
    tracking.client.delete_run(run.info.run_id)


def _delete_artifacts(tracking: Tracking, location: str, path: str | None = None) -> None:
    with tracking.translate_artifact_errors():
        delete_artifacts(location, tracking.uri, path)


def _release_experiment_name(
    tracking: Tracking, study: StudyStore, experiment: Experiment, keep_experiment: bool
) -> None:
    """Rename the experiment, since MLflow reserves deleted names. Skip it if it has runs from other sources."""
    client, experiment_id = tracking.client, experiment.experiment_id
    remaining = fetch_all_pages(client.search_runs, [experiment_id])
    if any(run.data.tags.get(STUDY_TAG) != study.manifest.id for run in remaining):
        return
    if experiment.name == study.name:
        client.rename_experiment(experiment_id, f"{study.name} (deleted {study.manifest.id[:8]})")
    if not keep_experiment:
        client.delete_experiment(experiment_id)
