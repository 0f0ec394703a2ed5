"""Keeps the experiment's description, which MLflow shows above the leaderboard, linked to the study's champion.

It is derived from MLflow alone, so a promotion or a rollback can update the study of the previous champion too.
"""

from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from sealtune.tracking.leaderboard import build_run_url, escape_markdown
from sealtune.tracking.models import TEST_TAG
from sealtune.tracking.runs import SOURCE_RUN_TAG
from sealtune.tracking.store import Tracking, fetch_all_pages
from sealtune.tracking.trial_runs import MAX_TAG_LENGTH, NOTE_TAG

CHAMPION = "champion"
PARENT_RUN_TAG = "sealtune.evidence_run"
"""On a model version, the id of its study's parent run."""
DELETED_TAG = "sealtune.deleted"
"""On a parent run, marks that its study was deleted."""


def update_overview(tracking: Tracking, parent_id: str) -> None:
    """Rewrite the study's paragraph of the experiment's description. Paragraphs that users wrote are kept."""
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
    parts.append(f"[The study's verdict]({build_run_url(experiment_id, parent_id)})")
    parts.append(f"[Its report]({build_run_url(experiment_id, parent_id, '/artifacts/report.html')})")
    return " · ".join(parts)


def _describe_champion(client: Any, experiment_id: str, version: Any) -> str:
    tags, test = version.tags, "is untested"
    if "test_f1" in tags:
        f1_name = "macro F1" if tags["test_summary"].startswith("macro") else "F1"
        later_look = ", a later look" if tags[TEST_TAG] != "tested" else ""
        test = f"has test {f1_name} {float(tags['test_f1']):.3f}{later_look}"
    threshold = "" if tags["threshold"].startswith("offsets") else f" at threshold {float(tags['threshold']):.3g}"
    text = f"The champion{threshold} {test}: {_link_version(version)}"
    with suppress(MlflowException):  # the run may have been deleted permanently
        if version.run_id:
            trial_run_id = client.get_run(version.run_id).data.tags.get(SOURCE_RUN_TAG, version.run_id)
            text += f" · [Its trial]({build_run_url(experiment_id, trial_run_id)})"
    return text


def _link_version(version: Any) -> str:
    url = f"#/models/{quote(version.name, safe='')}/versions/{version.version}"
    return f"[{escape_markdown(version.name)} v{version.version}]({url})"
