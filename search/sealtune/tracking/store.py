"""The connection to MLflow: its URI, its client and its errors. Importing this module does not import MLflow.

Only `MlflowClient` is used, so the user's active run is never affected.
"""

import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import SQLAlchemyError

from sealtune.errors import InputError, TrackingError
from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.workspace import Workspace, to_directory_name, to_sqlite_uri

if TYPE_CHECKING:
    from mlflow.entities import Experiment

_CONNECT_TIMEOUT_SECONDS = 5
_MAX_CAUSE_LENGTH = 1000
# A user name is kept only if a password follows. With no password, or an empty or placeholder one, it is a token.
_USER_INFO = re.compile(r"(://(?!/)(?:[^/\s:@]*:(?!@|x-oauth-basic@|x@))?)\S*@")
_SECRET_PARAMETER = re.compile(
    r"((?:password|passwd|pwd|token|secret|key|sig|signature|credential|auth)s?=)[^&;\s]*", re.I
)
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN", "AWS_SECRET_ACCESS_KEY")
_MIN_SECRET_LENGTH = 6  # a shorter value would match inside ordinary words


class Tracking:
    def __init__(self, workspace: Workspace, external_uri: str | None) -> None:
        """`external_uri` is a result of `get_external_uri`. With None, the store is the workspace's database."""
        import mlflow

        from sealtune.tracking import internals

        internals.install_scoped_defaults()
        database = workspace.mlflow_database
        self.uri = external_uri or to_sqlite_uri(database)
        self.display_uri = redact_secrets(external_uri or str(database))
        self._artifact_root = None if external_uri else (workspace.root / "mlruns").as_uri()
        self._experiment_tags = {"mlflow.experimentKind": "custom_model_development"}
        is_new = not (external_uri or database.exists())
        with self.translate_errors():
            if self._artifact_root:
                workspace.ensure_database(database, partial(internals.create_database, self._artifact_root))
                self._experiment_tags[internals.ARTIFACT_ROOT_TAG] = self._artifact_root
                internals.migrate_if_older(workspace)
                internals.update_artifact_paths(database, self._artifact_root)
            _check_connection(self.uri, mlflow.MlflowClient)
            self.client: Any = mlflow.MlflowClient(self.uri)
            if is_new:
                internals.dispose_connections(self.client)

    @classmethod
    def from_environment(cls, workspace: Workspace) -> "Tracking":
        return cls(workspace, get_external_uri(workspace))

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Run MLflow calls with sealtune's defaults, and convert their errors to `TrackingError`."""
        from mlflow.exceptions import MlflowException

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

    def get_or_create_experiment(self, name: str, extra_tags: dict[str, str] | None = None) -> "Experiment":
        """Return the experiment named `name`, creating it if necessary. The result may be a deleted experiment."""
        if self.client.get_experiment_by_name(name) is None:
            location = self._artifact_root and f"{self._artifact_root}/{to_directory_name(name)}"
            try:
                self.client.create_experiment(name, location, self._experiment_tags | (extra_tags or {}))
            except Exception:
                if self.client.get_experiment_by_name(name) is None:  # otherwise another process created it
                    raise
        experiment: Experiment = self.client.get_experiment_by_name(name)
        return experiment

    def check_not_deleted(self, name: str) -> None:
        if experiment := self.client.get_experiment_by_name(name):
            check_not_deleted(experiment)


def get_external_uri(workspace: Workspace) -> str | None:
    """Return `MLFLOW_TRACKING_URI`, or None if it is unset or refers to the workspace's own database."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if uri.startswith("sqlite:///"):
        database = Path(unquote(uri.removeprefix("sqlite:///")))
        if database.resolve() == workspace.mlflow_database.resolve():
            return None
    return uri or None


def redact_secrets(text: str) -> str:
    """Mask passwords and tokens in `text`, both inside URIs and where it quotes one of `_SECRET_VARIABLES`."""
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return _SECRET_PARAMETER.sub(r"\1***", _USER_INFO.sub(r"\1***@", text))


def check_not_deleted(experiment: "Experiment") -> None:
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The MLflow experiment {experiment.name!r} was deleted, but its name is still reserved. Restore it with "
            f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`, or tune with another `name`."
        )


def _check_connection(uri: str, create_client: Callable[[str], Any]) -> None:
    """Raise if a remote store does not respond within the timeout. MLflow itself would retry for minutes."""
    future: Future[None] = Future()

    @enter_library_scope()
    def connect() -> None:
        try:
            if uri.startswith("http"):
                create_client(uri).search_experiments(max_results=1)
            elif uri.startswith(("postgresql", "mysql", "mssql")):
                create_engine(uri, poolclass=NullPool).connect().close()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        future.result(_CONNECT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise TimeoutError(f"no response within {_CONNECT_TIMEOUT_SECONDS} seconds") from None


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
