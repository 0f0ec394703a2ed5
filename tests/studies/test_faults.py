"""Fault injection with real processes."""

import os
import shutil
import signal
import socket
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import sealtune
from support import (
    QUICK,
    QUICK_FLAGS,
    assert_stores_agree,
    find_free_port,
    find_runs,
    make_customer_frame,
    run_cli,
    run_mlflow_server,
    start_cli,
    wait_for_cli,
    wait_for_trials,
    wait_until,
)

TUNE_COMMAND = ("tune", "s.csv", *QUICK_FLAGS)


@pytest.fixture(autouse=True)
def table_file(workspace):
    make_customer_frame().to_csv("s.csv", index=False)


def resume_study(extra_trials):
    """Resume the study in this process, and check that no stored trial was lost."""
    before = sealtune.Study("s").trials if "s" in [study.name for study in sealtune.studies()] else []
    study = sealtune.tune("s.csv", **QUICK | {"trials": len(before) + extra_trials})
    assert not len(before) or study.trials.loc[before.index].equals(before)
    assert_stores_agree("s", len(before) + extra_trials, uri=os.environ.get("MLFLOW_TRACKING_URI"))


def wait_until_exited(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize(
    "trigger_path",
    [
        pytest.param("studies/s/rows.safetensors", marks=pytest.mark.system),
        pytest.param("draft-mlflow.db", marks=pytest.mark.system),
        "studies/s/trials/5.safetensors",
    ],
)
@pytest.mark.system
def test_study_resumes_after_sigkill(trigger_path):
    process = start_cli(*TUNE_COMMAND, "--trials", 5000, "--workers", 1)
    wait_until(Path(".sealtune", trigger_path).exists)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_until_exited(workers)
    resume_study(extra_trials=3)


@pytest.mark.system
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_study_is_usable_and_prints_how_to_resume(databases, stop_signal):
    process = start_cli(*TUNE_COMMAND, "--trials", 5000, "--workers", 1)
    wait_for_trials("s", 3)
    assert wait_until(lambda: find_runs("s"))  # runs appear while it runs
    with pytest.raises(sealtune.InputError, match="Another process is tuning"):
        sealtune.tune("s.csv", **QUICK)
    for target in (*psutil.Process(process.pid).children(), process):  # as a terminal or a scheduler does
        target.send_signal(stop_signal)
    assert "run the same command again to resume" in wait_for_cli(process).stderr
    assert sealtune.Study("s").val_f1 > 0.5
    resume_study(extra_trials=1)


@pytest.mark.system
def test_killed_worker_loses_no_trial(databases):
    process = start_cli(*TUNE_COMMAND, "--trials", 40, "--workers", 1)
    wait_for_trials("s", 2)
    (worker,) = psutil.Process(process.pid).children()
    worker.kill()
    assert wait_for_cli(process).returncode == 0
    assert set(sealtune.Study("s").trials.state) == {"COMPLETE"}
    assert_stores_agree("s", 40)


@pytest.mark.system
def test_full_disk_raises_and_the_study_resumes(databases):
    # A file size limit makes writes fail as on a full disk, without a mount.
    limit_code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, 900_000))"
    sealtune.tune("s.csv", **QUICK | {"trials": 1})
    database = Path(".sealtune/optuna.db")
    with closing(sqlite3.connect(database)) as connection:  # leaves room for a few more trials
        connection.execute("CREATE TABLE padding AS SELECT zeroblob(?)", [870_000 - database.stat().st_size])
    assert (
        "If the disk is full, free some space"
        in run_cli(*TUNE_COMMAND, "--trials", 500, code=limit_code, expect=1).stderr
    )
    assert len(sealtune.Study("s").trials) > 1
    resume_study(extra_trials=2)


@pytest.mark.system
def test_training_continues_when_the_tracking_server_stops(databases, tmp_path, monkeypatch):
    shutil.copytree(".", tmp_path / "server")
    port = find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:s3cret@127.0.0.1:{port}")
    with run_mlflow_server(tmp_path / "server", port) as address:
        process = start_cli(
            *TUNE_COMMAND, "--trials", 50, MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR=0, MLFLOW_HTTP_REQUEST_BACKOFF_JITTER=0
        )
        wait_for_trials("s", 1)
        process.send_signal(signal.SIGSTOP)
    process.send_signal(signal.SIGCONT)
    completed = wait_for_cli(process)
    assert completed.returncode == 0
    assert "MLflow does not have every trial yet" in completed.stderr
    with run_mlflow_server(tmp_path / "server", port):
        resume_study(extra_trials=0)
        assert len(find_runs("s", uri=address)) == 50
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in content for content in (*stored, completed.stderr.encode(), completed.stdout.encode()))


@pytest.mark.system
def test_the_ui_stops_while_a_client_stalls_in_a_request(databases):
    port = find_free_port()
    ui = start_cli("ui", "--port", port, "--json")
    assert ui.stdout.readline()
    children = psutil.Process(ui.pid).children(recursive=True)
    with socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.sendall(
            f"POST /api/2.0/mlflow/runs/create HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json\r\n"
            f"Content-Length: 50\r\nExpect: 100-continue\r\n\r\n".encode()
        )
        assert b"100 Continue" in stalled.recv(100)  # the server is now waiting for the request body
        ui.send_signal(signal.SIGINT)
        assert wait_for_cli(ui).returncode == 0
        wait_until_exited(children)


@pytest.mark.system
def test_unresponsive_server_error_redacts_the_password():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        refused = run_cli(*TUNE_COMMAND, expect=1, MLFLOW_TRACKING_URI=f"http://ann:s3cret@{address}")
    assert f"http://ann:***@{address}" in refused.stderr
    assert "s3cret" not in refused.stderr
    assert not sealtune.studies()


@pytest.mark.system
def test_concurrent_first_runs_seal_the_same_rows():
    processes = [start_cli(*TUNE_COMMAND, "--trials", 3, "--name", f"s{n}", "--seed", n) for n in range(4)]
    assert [wait_for_cli(process).returncode for process in processes] == [0] * 4
    for n in range(4):
        assert_stores_agree(f"s{n}", 3)
    assert len({study.store.manifest.split for study in sealtune.studies()}) == 1


@pytest.mark.system
def test_workspace_moved_to_a_path_with_special_characters_resumes(study, tmp_path, monkeypatch):
    rows = make_customer_frame(5, seed=1)
    expected = sealtune.predict(study.promote().uri, rows)
    for directory_name in ("my étude 100%25 ?#", "plain again"):
        Path.cwd().rename(tmp_path / directory_name)
        monkeypatch.chdir(tmp_path / directory_name)
        assert sealtune.predict("models:/churn@champion", rows).equals(expected)
        sealtune.tune("churn.csv", **QUICK | {"trials": len(sealtune.Study("churn").trials) + 1})
    assert_stores_agree("churn", 6)
    assert sealtune.Study("churn").test().f1 > 0.5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ledger", "plain again"]


def test_other_optuna_storage_does_not_overwrite_trial_files(study, tmp_path, monkeypatch):
    weights = {path: path.read_bytes() for path in study.store.path.glob("trials/*")}
    monkeypatch.setenv("SEALTUNE_STORAGE", f"sqlite:///{tmp_path}/other.db")
    with pytest.raises(sealtune.InputError, match="Set SEALTUNE_STORAGE as it was"):
        sealtune.tune("churn.csv", **QUICK)
    assert {path: path.read_bytes() for path in study.store.path.glob("trials/*")} == weights


@pytest.mark.system
def test_study_rejects_another_tracking_store_but_accepts_a_new_address(databases, tmp_path, monkeypatch):
    team, other = (shutil.copytree(".", tmp_path / name) for name in ("team", "other"))
    (tmp_path / "moved").symlink_to(team)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{team}/mlflow.db")
    study = sealtune.tune("s.csv", **QUICK)
    for address in (f"sqlite:///{other}/mlflow.db", ""):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        for step in (study.test, study.promote, lambda: sealtune.tune("s.csv", **QUICK)):
            with pytest.raises(sealtune.SealtuneError, match=r"tracked at sqlite:///.*team/mlflow\.db"):
                step()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/moved/mlflow.db")
    assert study.test().f1 > 0.5


def test_existing_study_rejects_resplit(study):
    with pytest.raises(sealtune.InputError, match="chosen when it was created"):
        sealtune.tune("churn.csv", **QUICK, resplit=True)


def test_report_is_written_through_a_symlink(study):
    Path("latest.html").symlink_to("target.html")
    study.report("latest.html")
    assert Path("latest.html").is_symlink()
    assert "churn" in Path("target.html").read_text()
