"""A workspace on shared or read-only storage."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

import sealtune
from sealtune.guard import ledger
from sealtune.lifecycle import delete
from sealtune.storage import workspace as workspace_module
from sealtune.storage.trials import TrialStore
from sealtune.storage.workspace import Workspace
from sealtune.tracking import internals
from sealtune.tracking.store import Tracking
from support import create_client

DATABASES = ("mlflow.db", ".sealtune/optuna.db")


def query_journal_mode(path, assignment=""):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(f"PRAGMA journal_mode{assignment}").fetchone()[0]


def test_databases_do_not_use_write_ahead_logging(study):
    """A network file system can corrupt a database in WAL mode."""
    assert [query_journal_mode(path) for path in DATABASES] == ["delete", "delete"]
    assert [query_journal_mode(path, "=WAL") for path in DATABASES] == ["wal", "wal"]
    sealtune.Study("churn").promote()
    assert [query_journal_mode(path) for path in DATABASES] == ["delete", "delete"]


@pytest.mark.system
def test_status_and_predict_work_in_a_read_only_workspace(study, tmp_path):
    study.test()
    study.promote()
    # Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
    unprivileged_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []

    def run_command(*command):
        return subprocess.run([*unprivileged_prefix, *command], capture_output=True, text=True)

    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    try:
        assert run_command("touch", "file").returncode
        for arguments in (
            ["status"],
            ["status", "churn"],
            *(["predict", model, "churn.csv"] for model in ("churn", "models:/churn@champion")),
        ):
            completed = run_command(sys.executable, "-m", "sealtune", *arguments)
            assert (completed.returncode, completed.stderr) == (0, "")
    finally:
        subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)


def test_deleted_database_is_created_again_in_the_same_process():
    for name in ("first", "second"):
        tracking = Tracking.from_environment(Workspace())
        tracking.get_or_create_experiment(name)
        assert {experiment.name for experiment in tracking.client.search_experiments()} == {"Default", name}
        Path("mlflow.db").unlink()


def test_lock_wait_names_the_resource_and_times_out(monkeypatch, capsys):
    monkeypatch.setattr(workspace_module, "_NOTICE_DELAY_SECONDS", 0.05)
    monkeypatch.setattr(workspace_module, "_TIMEOUT_SECONDS", 0.05)
    workspace, failures = Workspace(Path.cwd()), []

    def acquire_lock():
        with (
            pytest.raises(sealtune.SealtuneError, match="has been using the database") as raised,
            workspace.lock("a", "the database"),
        ):
            pass
        failures.append(raised.value)

    with workspace.lock("a"):
        (thread := threading.Thread(target=acquire_lock)).start()
        thread.join()
    assert failures
    assert "Waiting for another sealtune process, which is using the database." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "name"), [(TrialStore, "delete"), (delete, "_release_experiment_name"), (shutil, "rmtree")]
)
def test_interrupted_deletion_can_be_finished(study, monkeypatch, owner, name):
    original = getattr(owner, name)

    def raise_interrupt(*arguments, **keywords):
        if owner is shutil and arguments[0] != study.store.path:
            return original(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            sealtune.delete("churn")
    assert sealtune.delete("churn") == []
    assert not study.store.path.exists()
    assert create_client().get_experiment_by_name("churn") is None


def test_deletion_frees_space_first_and_writes_nothing_to_an_intact_ledger(study, monkeypatch):
    def fail_with_full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def delete_trials(store):
        remaining.extend([*study.store.path.rglob("*.parquet"), *study.store.path.glob("trials/*")])
        original(store)

    result, remaining, original = study.test(), [], TrialStore.delete
    monkeypatch.setattr(ledger, "write_atomic", fail_with_full_disk)
    monkeypatch.setattr(TrialStore, "delete", delete_trials)
    study.delete()
    assert (remaining, sealtune.studies()) == ([], [])
    assert [claim.result for claim in ledger.Ledger().list_claims()] == [result]


def test_migration_keeps_earlier_commits_and_blocks_concurrent_ones(monkeypatch):
    def execute_statement(path, statement):
        with closing(sqlite3.connect(path, timeout=0)) as connection, connection:
            return connection.execute(statement).fetchall()

    def upgrade_schema(temp_path, database):
        execute_statement(temp_path, "UPDATE alembic_version SET version_num = 'new'")
        try:
            execute_statement(database, "INSERT INTO notes VALUES ('concurrent')")
        except sqlite3.OperationalError as error:
            errors.append(str(error))

    errors = []
    execute_statement("mlflow.db", "CREATE TABLE notes AS SELECT 'earlier' AS text")
    execute_statement("mlflow.db", "CREATE TABLE alembic_version AS SELECT 'old' AS version_num")
    monkeypatch.setattr(internals, "list_older_revisions", lambda: {"old"})
    monkeypatch.setattr(internals, "_upgrade_schema", upgrade_schema)
    internals.migrate_if_older(Workspace())
    assert errors == ["database is locked"]
    assert execute_statement("mlflow.db", "SELECT * FROM notes, alembic_version") == [("earlier", "new")]
    assert execute_statement("mlflow.db.old.backup", "SELECT * FROM notes, alembic_version") == [("earlier", "old")]
