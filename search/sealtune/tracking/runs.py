"""A study's MLflow experiment: its parent run, one child run per trial, and its description. Logging is idempotent."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mlflow.entities import Dataset, DatasetInput, Experiment, InputTag, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from optuna.trial import FrozenTrial

from sealtune.errors import TrackingError
from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.study_store import StudyStore
from sealtune.tracking.store import Tracking, check_not_deleted, fetch_all_pages, get_external_uri, redact_secrets
from sealtune.tracking.trial_runs import (
    MAX_PARAM_LENGTH,
    MAX_TAG_LENGTH,
    NOTE_TAG,
    TRIAL_TAG,
    MetricPoint,
    RunningTrial,
    TrialRun,
    TrialRunWriter,
    format_params,
    send_run,
    to_milliseconds,
    to_mlflow_key,
)
from sealtune.tracking.ui import (
    FINAL_TEST_LABEL,
    build_leaderboard_url,
    build_leaderboard_view,
    build_run_url,
    escape_markdown,
)
from sealtune_objectives.learner import TrackedRun

STUDY_TAG, KIND_TAG, TEST_TAG = "sealtune.study_id", "sealtune.kind", "sealtune.test"
SOURCE_RUN_TAG = "sealtune.source_run"
"""On the run of a selection, the id of its trial's run."""
CHAMPION = "champion"
PARENT_RUN_TAG = "sealtune.evidence_run"
"""On a model version, the id of its study's parent run."""
DELETED_TAG = "sealtune.deleted"
"""On a parent run, marks that its study was deleted."""
PUBLISHED_TAG = "sealtune.published"
"""On a parent run, the digest of the published summary. It is written after the report and the model."""
FINAL_TEST_SUFFIX = "_before_final_fit"
"""Ends the keys of a final fit's test scores."""
_WINNER_TAG, _KEY_TAG = "sealtune.winner", "sealtune.key"
_WINNER_PREFIX = "★ "


class StudyRuns:
    def __init__(self, tracking: Tracking, study: StudyStore) -> None:
        self.tracking = tracking
        self._client = tracking.client
        self.study = study
        experiment, runs = find_runs(tracking, study)
        experiment = experiment or tracking.get_or_create_experiment(study.name)
        check_not_deleted(experiment)
        self.experiment_id = str(experiment.experiment_id)
        self._study_tags = {STUDY_TAG: study.manifest.id, "sealtune.data_digest": study.manifest.data_digest}
        self.leaderboard_link = _link_leaderboard(self.experiment_id, study.manifest.id)
        # Runs that the user deleted stay deleted.
        self._deleted_run_ids = {run.info.run_id for run in runs if run.info.lifecycle_stage != "active"}
        self._trial_writer = TrialRunWriter(tracking, experiment, runs)
        self._winner_run_ids = [run.info.run_id for run in runs if _WINNER_TAG in run.data.tags]
        self._auxiliary_runs = {run.data.tags[_KEY_TAG]: run for run in runs if _KEY_TAG in run.data.tags}
        self.parent: Run = (
            next((run for run in runs if run.data.tags.get(KIND_TAG) == "study"), None) or self._create_parent()
        )
        """A snapshot of the parent run at construction."""
        self.parent_id: str = self.parent.info.run_id

    @property
    def needs_description(self) -> bool:
        return "features" not in self.parent.data.params and self.parent_id not in self._deleted_run_ids

    def log_trials(self, trials: list[FrozenTrial], running_trials: Mapping[int, RunningTrial]) -> None:
        """Log stored trials. `running_trials` holds what was reported while they ran."""
        for trial in trials:
            if (number := trial.number) not in self._trial_writer.final_numbers:
                curves = self.study.trials.load_outputs(number).curves
                run = TrialRun.from_trial(trial, curves, self._build_trial_tags(number), running_trials.get(number))
                self._trial_writer.write_runs({number: run})

    def log_running_trials(self, trials: list[RunningTrial]) -> None:
        self._trial_writer.write_runs(
            {trial.number: TrialRun.from_running_trial(trial, self._build_trial_tags(trial.number)) for trial in trials}
        )

    def log_missing_trials(self) -> None:
        self.log_trials(self.study.trials.list_trials(), {})

    def get_active_run_id(self, number: int) -> str | None:
        """Return the run id of trial `number`, or None if the user deleted the run."""
        run_id = self._trial_writer.run_ids[number]
        return None if run_id in self._deleted_run_ids else run_id

    def link_run(self, text: str, key: int | str) -> str:
        """Return `text` as a Markdown link to a trial's run or an auxiliary run, if that is active."""
        auxiliary = self._auxiliary_runs.get(str(key))
        run_id = self.get_active_run_id(key) if isinstance(key, int) else auxiliary and auxiliary.info.run_id
        is_active = run_id and run_id not in self._deleted_run_ids
        return f"[{text}]({build_run_url(self.experiment_id, str(run_id))})" if is_active else text

    def find_trial_run(self, number: int) -> TrackedRun | None:
        run_id = self.get_active_run_id(number)
        return TrackedRun(self.tracking.uri, self.experiment_id, run_id) if run_id else None

    def log_auxiliary_run(
        self, kind: str, key: str, params: dict[str, Any], metrics: dict[str, float], tags: dict[str, str]
    ) -> str | None:
        """Log a child run that is not a trial, once per `key`. Return its id, or None if the user deleted it."""
        existing = self._auxiliary_runs.get(key)
        run_id = existing.info.run_id if existing else None
        if existing is None or (existing.info.status == "RUNNING" and run_id not in self._deleted_run_ids):
            now = to_milliseconds(None)
            run_tags = self._build_child_tags(kind) | {_KEY_TAG: key} | tags
            points = [MetricPoint(name, value, now, 0) for name, value in metrics.items()]
            run = TrialRun("FINISHED", now, now, run_tags, format_params(params), points)
            run_id = send_run(self._client, self.experiment_id, run, run_id)
            self._auxiliary_runs[key] = self._client.get_run(run_id)
        return None if run_id in self._deleted_run_ids else run_id

    @enter_library_scope()
    def set_status(self, status: str) -> None:
        """Set the parent's status. Its end time is that of the last trial, so its duration is the search's.

        The status changes when a search starts or ends. No trial is training then, so none is left RUNNING.
        """
        self._trial_writer.settle_runs()
        if self.parent_id in self._deleted_run_ids:
            return
        if status == "RUNNING":
            self._client.update_run(self.parent_id, status)
        else:
            end_times = [to_milliseconds(trial.datetime_complete) for trial in self.study.trials.list_trials()]
            self._client.set_terminated(self.parent_id, status, max(end_times, default=self.parent.info.start_time))

    def mark_winner(self, winner: str | None) -> None:
        """Move the star to the run `winner`, which holds the candidate's model."""
        for run_id in set(self._winner_run_ids) - self._deleted_run_ids - {winner}:
            self._client.delete_tag(run_id, _WINNER_TAG)
            self._client.update_run(run_id, name=self._get_base_name(run_id))
        if winner and winner not in self._winner_run_ids:
            self._client.update_run(winner, name=_WINNER_PREFIX + self._get_base_name(winner))
            self._client.log_inputs(winner, [self.build_dataset_input()])
            self._client.set_tag(winner, _WINNER_TAG, "true", synchronous=True)
        self._winner_run_ids = [winner] if winner else []

    def annotate_parent(self, tags: dict[str, str], metrics: dict[str, float]) -> None:
        if self.parent_id not in self._deleted_run_ids:
            now = to_milliseconds(None)
            points = [Metric(name, value, now, 0) for name, value in metrics.items()]
            run_tags = [RunTag(name, value[:MAX_TAG_LENGTH]) for name, value in tags.items()]
            self._client.log_batch(self.parent_id, points, tags=run_tags, synchronous=True)

    def attach_to_parent(self, files: dict[str, str]) -> None:
        if self.parent_id not in self._deleted_run_ids:
            with self.tracking.translate_artifact_errors():
                for name, text in files.items():
                    self._client.log_text(self.parent_id, text, name)

    def build_dataset_input(self) -> DatasetInput:
        manifest = self.study.manifest
        profile = json.dumps({"num_rows": manifest.rows["development"]})
        source = json.dumps({"uri": manifest.source})
        dataset = Dataset(manifest.source[:200], manifest.data_digest, "local", source, profile=profile)
        return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])

    def _get_base_name(self, run_id: str) -> str:
        return str(self._client.get_run(run_id).info.run_name).removeprefix(_WINNER_PREFIX)

    def _build_trial_tags(self, number: int) -> dict[str, str]:
        return self._build_child_tags("trial") | {TRIAL_TAG: str(number)}

    def _build_child_tags(self, kind: str) -> dict[str, str]:
        return self._study_tags | {
            KIND_TAG: kind,
            "mlflow.parentRunId": self.parent_id,
            NOTE_TAG: self.leaderboard_link,
        }

    def _create_parent(self) -> Any:
        manifest = self.study.manifest
        tags = self._study_tags | {KIND_TAG: "study"}
        if not manifest.guard_only:
            tags[NOTE_TAG] = f"{self.leaderboard_link}\n\nThe summary appears here when the search ends with a model."
        if manifest.git_commit:
            tags["mlflow.source.git.commit"] = manifest.git_commit
        return self._client.create_run(self.experiment_id, to_milliseconds(manifest.created), tags, self.study.name)

    def describe_parent(self, study_params: dict[str, str], searched_names: list[str]) -> None:
        """Log the parent's params and dataset. This writes no artifact, so it works if the artifact store fails."""
        manifest = self.study.manifest
        if not manifest.guard_only:
            param_keys = [to_mlflow_key(name) for name in searched_names]
            view = build_leaderboard_view(manifest.id, param_keys, to_milliseconds(manifest.created))
            self._client.set_experiment_tag(self.experiment_id, *view)
        self._client.log_inputs(self.parent_id, [self.build_dataset_input()])
        values = {name: text[:MAX_PARAM_LENGTH] for name, text in study_params.items()}
        params = [Param(name, text) for name, text in values.items() if name not in self.parent.data.params]
        self._client.log_batch(self.parent_id, params=params, synchronous=True)


def find_runs(tracking: Tracking, study: StudyStore) -> tuple[Experiment | None, list[Run]]:
    """Return the study's experiment and runs, including deleted ones.

    Runs are matched by study id, because an experiment can be renamed.
    """
    client = tracking.client
    study_filter = f"tags.`{STUDY_TAG}` = '{study.manifest.id}'"
    named = client.get_experiment_by_name(study.name)
    if named and (runs := fetch_all_pages(client.search_runs, [named.experiment_id], study_filter, ViewType.ALL)):
        return named, runs
    experiments = {
        experiment.experiment_id: experiment for experiment in fetch_all_pages(client.search_experiments, ViewType.ALL)
    }
    runs = fetch_all_pages(client.search_runs, list(experiments), study_filter, ViewType.ALL) if experiments else []
    return (experiments[runs[0].info.experiment_id] if runs else None), runs


def open_tracking(study: StudyStore) -> Tracking:
    return open_tracking_at(study, get_external_uri(study.workspace))


def open_tracking_at(study: StudyStore, external_uri: str | None) -> Tracking:
    """Connect to the store that holds the study's runs, or raise `TrackingError`.

    A server may change its address, but a different store would lack the study's claims and champions.
    """
    server = redact_secrets(study.manifest.server or "") if study.exists() else ""
    if not server or external_uri:
        tracking = Tracking(study.workspace, external_uri)
        with tracking.translate_errors():
            if server in ("", tracking.display_uri) or find_runs(tracking, study)[1]:
                return tracking
    raise TrackingError(f"Study {study.name!r} is tracked at {server}. Set MLFLOW_TRACKING_URI to that store.")


def update_overview(tracking: Tracking, parent_id: str) -> None:
    """Rewrite the study's paragraph of the experiment's description. Paragraphs that users wrote are kept.

    It is derived from MLflow alone, so a promotion or a rollback can update the study of the previous champion too.
    """
    client = tracking.client
    parent = client.get_run(parent_id)
    experiment = client.get_experiment(parent.info.experiment_id)
    if experiment.lifecycle_stage != "active":
        return
    note = experiment.tags.get(NOTE_TAG, "")
    paragraphs = [paragraph for paragraph in note.split("\n\n") if paragraph and parent_id not in paragraph]
    if parent.info.lifecycle_stage == "active":
        paragraphs.insert(0, _describe_study(client, parent))
    if (new_note := "\n\n".join(paragraphs)[:MAX_TAG_LENGTH]) != note:
        client.set_experiment_tag(experiment.experiment_id, NOTE_TAG, new_note)


def _find_champions(client: Any, parent_id: str) -> list[Any]:
    """Return the study's versions that have the champion alias, latest first. A search returns no aliases."""
    versions = fetch_all_pages(client.search_model_versions, f"tags.`{PARENT_RUN_TAG}` = '{parent_id}'")
    names = {version.name for version in versions}
    numbers = {name: client.get_registered_model(name).aliases.get(CHAMPION) for name in names}
    champions = [version for version in versions if str(numbers[version.name]) == str(version.version)]
    return sorted(champions, key=lambda version: -version.creation_timestamp)


def _describe_study(client: Any, parent: Run) -> str:
    """Return one line that starts with plain text, because the list of experiments shows its start unrendered."""
    experiment_id, parent_id = parent.info.experiment_id, parent.info.run_id
    if DELETED_TAG in parent.data.tags:
        status = "This study was deleted, but its registered models were kept."
        return f"{status} [Its run]({build_run_url(experiment_id, parent_id)})"
    champions = _find_champions(client, parent_id)
    parts = [_describe_champion(client, experiment_id, version) for version in champions[:1]]
    parts = parts or ["No model of this study has the champion alias at present"]
    parts += map(_link_version, champions[1:5])
    parts.append(_link_leaderboard(experiment_id, parent.data.tags[STUDY_TAG]))
    if PUBLISHED_TAG in parent.data.tags:
        parts.append(f"[Its report]({build_run_url(experiment_id, parent_id, '/artifacts/report.html')})")
    parts.append(f"[The study's verdict]({build_run_url(experiment_id, parent_id)})")
    return " · ".join(parts)


def _describe_champion(client: Any, experiment_id: str, version: Any) -> str:
    tags, test = version.tags, "is untested"
    if f1 := tags.get("test_f1") or tags.get(f"test_f1{FINAL_TEST_SUFFIX}"):
        f1_name = "macro F1" if tags["test_summary"].startswith("macro") else "F1"
        scope = "" if "test_f1" in tags else f" for {FINAL_TEST_LABEL}"
        later_look = ", a later look" if "later look" in tags[TEST_TAG] else ""
        test = f"has test {f1_name} {float(f1):.3f}{scope}{later_look}"
    threshold = "" if tags["threshold"].startswith("offsets") else f" at threshold {tags['threshold']}"
    text = f"The champion{threshold} {test}: {_link_version(version)}"
    with suppress(MlflowException):  # the run may have been deleted permanently
        if version.run_id:
            data = client.get_run(version.run_id).data
            if data.tags.get(KIND_TAG) == "selection" and "members" in data.params:
                return f"{text} · [Its members]({build_run_url(experiment_id, version.run_id)})"
            text += f" · [Its trial]({build_run_url(experiment_id, data.tags.get(SOURCE_RUN_TAG, version.run_id))})"
    return text


def _link_leaderboard(experiment_id: str, study_id: str) -> str:
    return f"[Leaderboard]({build_leaderboard_url(experiment_id, study_id)})"


def _link_version(version: Any) -> str:
    url = f"#/models/{quote(version.name, safe='')}/versions/{version.version}"
    return f"[{escape_markdown(version.name)} v{version.version}]({url})"
