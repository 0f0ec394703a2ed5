"""The connection to MLflow. It uses only `MlflowClient`, so the user's active run is never affected."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import mlflow
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException
from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import SQLAlchemyError

from sealtune.errors import InputError, TrackingError
from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.workspace import Workspace, to_directory_name
from sealtune.tracking import internals
from sealtune.tracking.migration import migrate_if_older
from sealtune.tracking.uri import get_external_uri, redact_secrets

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_CAUSE_LENGTH = 1000
_ROOT_TAG = "sealtune.artifact_root"
_EXPERIMENT_KIND_TAGS = {"mlflow.experimentKind": "custom_model_development"}
_PATH_COLUMN_BY_TABLE = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
    "experiment_tags": "value",
}


class Tracking:
    def __init__(self, workspace: Workspace) -> None:
        internals.install_scoped_defaults()
        external_uri = get_external_uri(workspace)
        self._artifact_root = (workspace.root / "mlruns").as_uri()
        self.display_uri = redact_secrets(external_uri or str(workspace.mlflow_database))
        self.is_workspace_store = external_uri is None
        """Whether the store is the workspace's own database."""
        create = partial(internals.create_database, artifact_root=self._artifact_root)
        is_new = self.is_workspace_store and not workspace.mlflow_database.exists()
        with self.translate_errors():
            self.uri = external_uri or workspace.ensure_database(workspace.mlflow_database, create)
            if self.is_workspace_store:
                migrate_if_older(workspace)
                self._update_artifact_paths(workspace)
            self._check_connection()
            self.client: Any = mlflow.MlflowClient(self.uri)
            if is_new:
                internals.dispose_connections(self.client)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Run MLflow calls with sealtune's defaults, and convert their errors to `TrackingError`."""
        try:
            with enter_library_scope():
                yield
        except (MlflowException, SQLAlchemyError, sqlite3.Error, TimeoutError, ModuleNotFoundError) as error:
            raise TrackingError(
                f"MLflow at {self.display_uri} cannot be used: {_format_cause(error)}\n"
                f"Check the store and MLFLOW_TRACKING_URI, then run the same command again."
            ) from None

    @contextmanager
    def translate_artifact_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each artifact store backend raises its own exception types
            raise TrackingError(
                f"The artifact store of MLflow at {self.display_uri} cannot be written ({type(error).__name__}): "
                f"{_format_cause(error)}\nFix that error, then run the same command again."
            ) from None

    def get_or_create_experiment(self, name: str, extra_tags: dict[str, str] | None = None) -> Experiment:
        """Return the experiment named `name`, creating it if necessary. The result may be a deleted experiment."""
        if self.client.get_experiment_by_name(name) is None:
            location = f"{self._artifact_root}/{to_directory_name(name)}" if self.is_workspace_store else None
            tags = _EXPERIMENT_KIND_TAGS | (extra_tags or {}) | ({_ROOT_TAG: self._artifact_root} if location else {})
            try:
                self.client.create_experiment(name, location, tags)
            except MlflowException:
                if self.client.get_experiment_by_name(name) is None:  # otherwise another process created it
                    raise
        experiment: Experiment = self.client.get_experiment_by_name(name)
        return experiment

    def check_not_deleted(self, name: str) -> None:
        if experiment := self.client.get_experiment_by_name(name):
            check_not_deleted(experiment)

    def _check_connection(self) -> None:
        """Raise if a remote store does not respond within the timeout. MLflow itself would retry for minutes."""

        future: Future[None] = Future()

        @enter_library_scope()
        def connect() -> None:
            try:
                if self.uri.startswith("http"):
                    mlflow.MlflowClient(self.uri).search_experiments(max_results=1)
                elif self.uri.startswith(("postgresql", "mysql", "mssql")):
                    create_engine(self.uri, poolclass=NullPool).connect().close()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=connect, daemon=True).start()
        try:
            future.result(_CONNECT_TIMEOUT_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"no response within {_CONNECT_TIMEOUT_SECONDS} seconds") from None

    def _update_artifact_paths(self, workspace: Workspace) -> None:
        """Rewrite the stored artifact paths if the workspace was moved.

        MLflow stores absolute paths and has no API to change them.
        """
        internals.clear_artifact_cache()  # another process may have rewritten the paths since they were cached
        with closing(sqlite3.connect(workspace.mlflow_database, timeout=60)) as database, database:
            query = "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value != ?"
            for (old_root,) in database.execute(query, (_ROOT_TAG, self._artifact_root)).fetchall():
                for table, column in _PATH_COLUMN_BY_TABLE.items():
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                        {"old": old_root, "new": self._artifact_root},
                    )


def check_not_deleted(experiment: Experiment) -> None:
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The MLflow experiment {experiment.name!r} was deleted, but its name is still reserved. Restore it with "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`, or tune with another `name`."
        )


def _format_cause(error: Exception) -> str:
    """Return the redacted, single-line message of `error`, without the SQL and parameters that SQLAlchemy appends."""
    text = redact_secrets(str(error)).partition("[SQL:")[0]
    return " ".join(text.split())[:_MAX_CAUSE_LENGTH]


def fetch_all_pages(search: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    page = search(*args, **kwargs)
    results = list(page)
    while page.token:
        page = search(*args, **kwargs, page_token=page.token)
        results += page
    return results
