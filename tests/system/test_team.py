"""Tests the end-to-end workflow with both the MLflow server and Optuna's storage on PostgreSQL."""

import json
import os
import subprocess
import sys
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import sqlalchemy

from support import (
    QUICK_FLAGS,
    assert_stores_agree,
    find_free_port,
    make_customer_frame,
    run_cli,
    run_mlflow_server,
    wait_until,
)

POSTGRES = os.environ.get("SEALTUNE_TEST_POSTGRES")
pytestmark = [pytest.mark.system, pytest.mark.skipif(not POSTGRES, reason="SEALTUNE_TEST_POSTGRES names no server")]


def create_database():
    name = f"db_{uuid.uuid4().hex}"
    with sqlalchemy.create_engine(f"{POSTGRES}/postgres", isolation_level="AUTOCOMMIT").connect() as connection:
        connection.execute(sqlalchemy.text(f"CREATE DATABASE {name}"))
    return f"{POSTGRES}/{name}"


def test_team_shares_studies_the_test_and_the_champion(tmp_path, monkeypatch):
    storage = create_database()
    monkeypatch.setenv("SEALTUNE_STORAGE", storage)
    with run_mlflow_server(tmp_path / "server", store=create_database()) as address:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        make_customer_frame().to_csv(rows := tmp_path / "s.csv", index=False)
        run_cli("tune", rows, *QUICK_FLAGS, "--trials", 2)
        run_cli("tune", rows, *QUICK_FLAGS, "--trials", 4)
        assert_stores_agree("s", 4, address, storage)
        assert run_cli("ui", "s", "--json").json["url"].startswith(address)
        f1 = run_cli("test", "s", "--json").json["test_f1"]
        run_cli("promote", "s")
        assert not [*Path().glob("mlflow.db"), *Path().glob("**/optuna.db")]

        (tmp_path / "colleague").mkdir()
        colleague = {"cwd": tmp_path / "colleague", "SEALTUNE_LEDGER": tmp_path / "colleague" / "ledger"}
        assert "another study named 's'" in run_cli("tune", rows, *QUICK_FLAGS, expect=2, **colleague).stderr
        run_cli("tune", rows, *QUICK_FLAGS, "--name", "t", "--trials", 1, "--max-epochs", 1, **colleague)
        assert run_cli("test", "t", "--json", expect=3, **colleague).json["earlier"]["test_f1"] == f1
        assert "no better than the champion" in run_cli("promote", "t", "--model", "s", expect=4, **colleague).stderr
        assert len(run_cli("predict", "models:/s@champion", rows, **colleague).stdout.splitlines()) == 1001

    port, opener = find_free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    dashboard = subprocess.Popen([Path(sys.executable).with_name("optuna-dashboard"), storage, "--port", str(port)])

    def fetch_json(path):
        with suppress(OSError):
            return json.load(opener.open(f"http://127.0.0.1:{port}/api/{path}"))

    try:
        ids = {
            summary["study_name"]: summary["study_id"]
            for summary in wait_until(lambda: fetch_json("studies"))["study_summaries"]
        }
        assert len(fetch_json(f"studies/{ids['s']}")["trials"]) == 4
    finally:
        dashboard.kill()
        dashboard.wait()
