"""What MLflow's public API cannot do: set scoped defaults, delete artifacts, and create, move or migrate a database.

CI tests this module against the oldest and the newest supported MLflow.
"""

import logging
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import mlflow
import mlflow.environment_variables
from sqlalchemy import NullPool, StaticPool, create_engine

from sealtune.errors import TrackingError
from sealtune.storage.library_scope import MLFLOW_DEFAULTS, get_default_environment, is_in_library_scope
from sealtune.storage.workspace import Workspace, to_sqlite_uri

_logger = logging.getLogger(__name__)
ARTIFACT_ROOT_TAG = "sealtune.artifact_root"
_PATH_COLUMN_BY_TABLE = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
    "experiment_tags": "value",
}


@cache
def install_scoped_defaults() -> None:
    """Make MLflow read `MLFLOW_DEFAULTS` inside `enter_library_scope`. It has no per-client form of these settings."""

    def get_value(name: str, get_original: Callable[[], Any]) -> Any:
        return MLFLOW_DEFAULTS[name] if is_in_library_scope.get() and name not in os.environ else get_original()

    for name in MLFLOW_DEFAULTS:
        if variable := getattr(mlflow.environment_variables, name, None):  # older versions lack some
            variable.get = partial(get_value, name, variable.get)


@contextmanager
def use_as_global_store(uri: str) -> Iterator[None]:
    """Set MLflow's global tracking URI. `set_tracking_uri` would also change the environment, and cannot be undone."""
    utils: Any = import_module("mlflow.tracking._tracking_service.utils")
    previous_uri, utils._tracking_uri = utils._tracking_uri, uri
    try:
        yield
    finally:
        utils._tracking_uri = previous_uri


def create_database(artifact_root: str, uri: str) -> None:
    """Create the database and close it, so that it can be renamed. A client would be cached, and keep it open."""
    from mlflow.store.db.utils import _initialize_tables
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    # The tables are built in memory, because MLflow's migrations would flush a file hundreds of times.
    with closing(sqlite3.connect(":memory:")) as in_memory:
        _initialize_tables(create_engine("sqlite://", creator=lambda: in_memory, poolclass=StaticPool))
        with create_engine(uri, poolclass=NullPool).connect() as on_disk:
            in_memory.backup(cast(sqlite3.Connection, on_disk.connection.driver_connection))
    SqlAlchemyStore(uri, artifact_root).engine.dispose()  # adds the default experiment


def dispose_connections(client: Any) -> None:
    """Close MLflow's pooled connections, which may refer to a database file that has been deleted."""
    for service in (client._tracking_client, client._get_registry_client()):
        service.store.engine.dispose()


def update_artifact_paths(database: Path, artifact_root: str) -> None:
    """Rewrite the stored artifact paths if the workspace was moved. They are absolute, and no API changes them."""
    from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

    _artifact_repos_cache.clear()  # another process may have rewritten the paths since they were cached
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        query = "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value != ?"
        for (old_root,) in connection.execute(query, (ARTIFACT_ROOT_TAG, artifact_root)).fetchall():
            for table, column in _PATH_COLUMN_BY_TABLE.items():
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                    {"old": old_root, "new": artifact_root},
                )


def delete_artifacts(location: str, tracking_uri: str, path: str | None = None) -> None:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(location, tracking_uri=tracking_uri).delete_artifacts(path)


@cache
def list_older_revisions() -> set[str]:
    """Return the revisions of the database schema that the installed MLflow can migrate from."""
    from alembic.script import ScriptDirectory

    directory = Path(mlflow.__file__).parent / "store" / "db_migrations"
    return {script.revision for script in ScriptDirectory(str(directory)).walk_revisions() if not script.is_head}


def migrate_if_older(workspace: Workspace) -> None:
    """Migrate `mlflow.db` to the installed schema. MLflow would reject it, or migrate it without a lock or a backup.

    A copy is migrated and written back in one transaction, so the database is unchanged if the process is killed.
    """
    database = workspace.mlflow_database
    if _read_revision(database) not in list_older_revisions():
        return
    with workspace.lock(database.name), closing(sqlite3.connect(database, timeout=60)) as connection:
        if (revision := _read_revision(database)) not in list_older_revisions():  # another process migrated it
            return
        backup = database.with_name(f"{database.name}.{revision}.backup")
        _logger.warning("Migrating %s to the installed MLflow version. The backup is %s.", database, backup)
        # Other MLflow clients do not take the workspace's lock. This one is held until the connection is closed.
        connection.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        with tempfile.TemporaryDirectory(dir=workspace.private_directory) as temp_directory:
            temp_path = Path(temp_directory) / database.name
            for path in (backup, temp_path):
                with closing(sqlite3.connect(path)) as copy:
                    connection.backup(copy)
            _upgrade_schema(temp_path, database)
            with closing(sqlite3.connect(temp_path)) as migrated:
                migrated.backup(connection)


def _upgrade_schema(temp_path: Path, database: Path) -> None:
    # Without -P, a file such as `secrets.py` in the current directory would replace the standard library's module.
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", to_sqlite_uri(temp_path)]
    process = subprocess.run(command, capture_output=True, text=True, env=get_default_environment() | os.environ)
    if process.returncode:
        raise TrackingError(f"MLflow cannot migrate {database}, which is unchanged:\n{process.stderr[-1000:]}")


def _read_revision(database: Path) -> str | None:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone():
            return None
        return next((str(row[0]) for row in connection.execute("SELECT version_num FROM alembic_version")), None)
