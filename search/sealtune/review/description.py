"""Describes a study's configuration, for MLflow's params and artifacts and for `compare`. Does not import MLflow."""

import json
from typing import Any

import tomli_w

from sealtune.storage.study_store import StudyStore
from sealtune.tracking.store import redact_secrets
from sealtune.tuning.default_spaces import build_search_space
from sealtune.tuning.search_space import SearchSpace

DROPPED = "dropped"
_SETTINGS_IN_OTHER_TOPICS = {"name", "target", "drop", "folds", "space", "network", "fit"}


def describe_study(study: StudyStore) -> dict[str, dict[str, str]]:
    """Return the study's configuration as `{topic: {name: text}}`."""
    manifest = study.manifest
    settings = _dump_settings(study)
    data = {
        "source": manifest.source,
        "data_digest": manifest.data_digest,
        "target": manifest.settings.target,
        "classes": manifest.class_names,
        "split": manifest.split_kind,
        "folds": manifest.n_folds,
        **{f"rows.{partition}": count for partition, count in manifest.rows.items()},
    }
    learner = {
        "learner": None if manifest.guard_only else settings["fit"] or settings["network"] or "built-in network",
        "git_commit": manifest.git_commit,
        **{f"recipe.{name}": value for name, value in manifest.recipe.items()},
    }
    topics: dict[str, dict[str, Any]] = {
        "columns": get_column_roles(study),
        "data": data,
        "space": get_search_space(study).describe(),
        "learner": learner,
        "settings": {name: value for name, value in settings.items() if name not in _SETTINGS_IN_OTHER_TOPICS},
    }
    return {
        topic: {name: _format_text(value) for name, value in values.items() if value not in (None, [])}
        for topic, values in topics.items()
    }


def get_search_space(study: StudyStore) -> SearchSpace:
    """Return the study's search space, which is empty for a split created by `seal`."""
    if study.manifest.guard_only:
        return SearchSpace({}, {}, ())
    return build_search_space(study.manifest.settings, study.problem.n_training_rows)


def get_column_roles(study: StudyStore) -> dict[str, str]:
    """Map each feature to its kind and each other non-target column to `DROPPED`. Empty for non-tabular input."""
    features, target = study.manifest.features, study.manifest.settings.target
    others = [name for name in study.list_development_columns() if name not in features and name != target]
    return {**features, **dict.fromkeys(others, DROPPED)} if features else {}


def build_study_params(study: StudyStore) -> dict[str, str]:
    topics = describe_study(study)
    features = [name for name, role in topics["columns"].items() if role != DROPPED]
    dropped = [name for name, role in topics["columns"].items() if role == DROPPED]
    return {
        **topics["settings"],
        **topics["data"],
        **topics["learner"],
        **{f"space.{name}": value for name, value in topics["space"].items()},
        "n_features": str(len(features)),
        "features": _format_text(features),
        "dropped_columns": _format_text(dropped),
    }


def build_study_files(study: StudyStore) -> dict[str, str]:
    """Return `settings.toml`, which `config` accepts, and `study.json`, which unlike params is never truncated."""
    settings = _dump_settings(study)
    server = study.manifest.server and redact_secrets(study.manifest.server)
    manifest = study.manifest.model_dump(mode="json") | {"settings": settings, "server": server}
    return {
        "settings.toml": tomli_w.dumps(_remove_none(settings)),
        "study.json": json.dumps(manifest, indent=1, ensure_ascii=False),
    }


def _dump_settings(study: StudyStore) -> dict[str, Any]:
    settings = study.manifest.settings
    values = settings.model_dump(mode="json", exclude={"ray", "dry_run"})  # a Ray address may contain a token
    return values | {"trials": max(settings.trials, len(study.trials.list_trials()))}  # a resume may add trials


def _remove_none(value: Any) -> Any:
    """Drop None from dictionaries and convert it to a string in lists, because TOML has no null."""
    if isinstance(value, dict):
        return {name: _remove_none(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return ["None" if item is None else item for item in value]
    return value


def _format_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
