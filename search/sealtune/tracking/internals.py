"""Contains every use of MLflow's private API. CI tests it against the oldest and the newest supported MLflow."""

import os
import sqlite3
import uuid
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import mlflow
import mlflow.environment_variables
from mlflow.entities import Experiment
from sqlalchemy import NullPool, StaticPool, create_engine
from sqlalchemy.dialects.sqlite import insert
from sqlalchemy.exc import CompileError, IntegrityError

from sealtune.storage.library_scope import MLFLOW_DEFAULTS, is_in_library_scope
from sealtune.tracking.trial_runs import TrialRun


@cache
def install_scoped_defaults() -> None:
    """Make MLflow read `MLFLOW_DEFAULTS` inside `enter_library_scope`. It has no per-client form of these settings."""

    def get_value(name: str, get_original: Callable[[], Any]) -> Any:
        return MLFLOW_DEFAULTS[name] if is_in_library_scope.get() and name not in os.environ else get_original()

    for name in MLFLOW_DEFAULTS:
        if variable := getattr(mlflow.environment_variables, name, None):  # older versions lack some
            variable.get = partial(get_value, name, variable.get)


def insert_runs(
    client: Any, experiment: Experiment, runs: list[TrialRun], existing_ids: list[str | None]
) -> list[str] | None:
    """Write to SQLite the rows that `send_run` would, in one transaction and a tenth of the time. Return the run ids.

    Returns None, and writes nothing, if the rows do not fit the schema of the installed MLflow.
    """
    ids = [run_id or uuid.uuid4().hex for run_id in existing_ids]
    try:
        _insert_runs(client._tracking_client.store, experiment, runs, ids)
    except (CompileError, IntegrityError):
        return None
    return ids


def create_database(uri: str, artifact_root: str) -> None:
    """Create the database and close it, so that it can be renamed. A client would keep it open."""
    from mlflow.store.db.utils import _initialize_tables
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    # The tables are built in memory, because MLflow's migrations would flush a file hundreds of times.
    with closing(sqlite3.connect(":memory:")) as in_memory:
        _initialize_tables(create_engine("sqlite://", creator=lambda: in_memory, poolclass=StaticPool))
        with create_engine(uri, poolclass=NullPool).connect() as on_disk:
            in_memory.backup(cast(sqlite3.Connection, on_disk.connection.driver_connection))
    SqlAlchemyStore(uri, artifact_root).engine.dispose()


def dispose_connections(client: Any) -> None:
    """Close MLflow's pooled connections, which may refer to a database file that has been deleted."""
    for service in (client._tracking_client, client._get_registry_client()):
        service.store.engine.dispose()


def clear_artifact_cache() -> None:
    """Clear MLflow's cache of artifact locations, which is stale after a workspace has moved."""
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()


def delete_artifacts(location: str, tracking_uri: str, path: str | None = None) -> None:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(location, tracking_uri=tracking_uri).delete_artifacts(path)


@cache
def list_older_revisions() -> set[str]:
    """Return the revisions of the database schema that the installed MLflow can migrate from."""
    from alembic.script import ScriptDirectory

    directory = Path(mlflow.__file__).parent / "store" / "db_migrations"
    return {script.revision for script in ScriptDirectory(str(directory)).walk_revisions() if not script.is_head}


def _insert_runs(store: Any, experiment: Experiment, runs: list[TrialRun], ids: list[str]) -> None:
    from mlflow.store.tracking.dbmodels import models
    from mlflow.utils.uri import append_to_uri_path

    statements = (
        _build_upsert(models.SqlRun, ["name", "status", "end_time"]),
        _build_upsert(models.SqlTag, ["value"]),
        insert(models.SqlParam).on_conflict_do_nothing(),
        insert(models.SqlMetric).on_conflict_do_nothing(),
        _build_upsert(models.SqlLatestMetric, ["value", "timestamp", "step", "is_nan"], increasing_column="step"),
    )
    rows: tuple[list[dict[str, Any]], ...] = tuple([] for _ in statements)
    infos, tags, params, history, latest = rows
    for run_id, run in zip(ids, runs, strict=True):
        infos.append(
            {
                "run_uuid": run_id,
                "experiment_id": int(experiment.experiment_id),
                "artifact_uri": append_to_uri_path(experiment.artifact_location, run_id, "artifacts"),
                "name": run.name,
                "status": run.status,
                "start_time": run.start_time,
                "end_time": run.end_time,
                "user_id": "unknown",
            }
        )
        tags += [{"run_uuid": run_id, "key": key, "value": value} for key, value in run.tags.items()]
        params += [{"run_uuid": run_id, "key": key, "value": value} for key, value in run.params.items()]
        latest_by_key: dict[str, dict[str, Any]] = {}
        for point in run.points:
            is_nan, value = store.sanitize_metric_value(point.value)
            history.append(point._asdict() | {"run_uuid": run_id, "value": value, "is_nan": is_nan})
            if point.key not in latest_by_key or latest_by_key[point.key]["step"] < point.step:
                latest_by_key[point.key] = history[-1]
        latest += latest_by_key.values()
    with store.engine.begin() as connection:
        for statement, values in zip(statements, rows, strict=True):
            if values:  # a learner may have no params
                connection.execute(statement, values)


def _build_upsert(model: Any, updated_columns: list[str], increasing_column: str | None = None) -> Any:
    table = model.__table__
    statement = insert(table)
    condition = statement.excluded[increasing_column] >= table.c[increasing_column] if increasing_column else None
    updates = {name: statement.excluded[name] for name in updated_columns}
    return statement.on_conflict_do_update(index_elements=table.primary_key.columns, set_=updates, where=condition)
