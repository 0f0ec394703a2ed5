"""The workspace: the current directory, with MLflow's default file layout."""

import hashlib
import re
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout

from sealtune.errors import SealtuneError

_NOTICE_DELAY_SECONDS = 3
_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Workspace:
    root: Path = field(default_factory=Path.cwd)

    @property
    def private_directory(self) -> Path:
        return self.root / ".sealtune"

    @property
    def mlflow_database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def studies(self) -> Path:
        return self.private_directory / "studies"

    def make_importable(self) -> None:
        """Add `root` to `sys.path`, so that `module:function` resolves in this process and in workers started later."""
        if str(self.root) not in sys.path:
            sys.path.append(str(self.root))

    def lock(self, name: str, resource: str = "this directory's databases") -> AbstractContextManager[None]:
        return hold_lock(self.get_lock_file(name), resource)

    def get_lock_file(self, name: str) -> FileLock:
        if not (gitignore := self.private_directory / ".gitignore").exists():
            self.private_directory.mkdir(exist_ok=True)
            gitignore.write_text("# Holds copies of your rows.\n*\n")
        return FileLock(self.private_directory / "locks" / name)

    def ensure_database(self, path: Path, create: Callable[[str], None]) -> str:
        """Return the URI of the SQLite database at `path`, calling `create` if it does not exist.

        The database is built at a temporary path and renamed, because a race or a killed process would corrupt it.
        """
        if not path.exists():
            with self.lock(path.name):
                if not path.exists():
                    temp_path = self.private_directory / f"draft-{path.name}"
                    for stale_path in self.private_directory.glob(f"{temp_path.name}*"):
                        stale_path.unlink()
                    create(to_sqlite_uri(temp_path))
                    for suffix in ("-journal", "-wal", "-shm"):  # sidecar files of a deleted database
                        path.with_name(path.name + suffix).unlink(missing_ok=True)
                    temp_path.replace(path)
        _disable_write_ahead_log(path)
        return to_sqlite_uri(path)


def _disable_write_ahead_log(path: Path) -> None:
    """Switch the database from WAL mode to a rollback journal, unless another connection is using it.

    A database in WAL mode can be corrupted on a network file system, and cannot be opened in a read-only directory.
    """
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(path, timeout=0)) as connection:
        connection.execute("PRAGMA journal_mode=DELETE")


def to_sqlite_uri(path: Path) -> str:
    return "sqlite:///" + re.sub(r"[%?#]", lambda match: quote(match[0]), str(path))


def to_directory_name(name: str) -> str:
    """Return a directory name for `name` that is unique even on a case-insensitive file system."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name):
        return name
    return f"{re.sub(r'[^a-z0-9]+', '-', name.lower())[:40]}_{hashlib.sha256(name.encode()).hexdigest()[:10]}"


@contextmanager
def hold_lock(lock: BaseFileLock, resource: str) -> Iterator[None]:
    """Hold `lock`. Print a notice that names `resource` if the wait is long, and time out after 30 minutes."""
    try:
        lock.acquire(_NOTICE_DELAY_SECONDS)
    except Timeout:
        print(f"Waiting for another sealtune process, which is using {resource}.", file=sys.stderr, flush=True)
        try:
            lock.acquire(_TIMEOUT_SECONDS)
        except Timeout:
            raise SealtuneError(
                f"Another process has been using {resource} for {_TIMEOUT_SECONDS // 60} minutes. "
                f"Wait for it to finish or stop it, then run the same command again."
            ) from None
    try:
        yield
    finally:
        lock.release()
