"""sealtune leaves the caller's process as it was, and passes on the exceptions of the caller's code."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import psutil
import pytest
from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY, MLFLOW_HTTP_REQUEST_MAX_RETRIES

import sealtune
from sealtune.execution.cluster import WorkerFailedError
from sealtune.execution.local_cluster import WorkerProcess
from sealtune.storage.io import translate_storage_errors
from sealtune.storage.workspace import Workspace
from sealtune.tracking.store import Tracking
from sealtune_objectives.function.builtin import BUILTIN_FIT_FUNCTIONS
from support import QUICK, create_client, make_customer_frame, start_cli, wait_for_cli

ONE_TRIAL = QUICK | {"trials": 1, "max_epochs": 2}
ARRAYS = np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 3 == 0


@pytest.mark.system
def test_commands_print_nothing_and_change_no_process_setting():
    make_customer_frame().to_csv("churn.csv", index=False)
    script = f"""
import csv, logging, os, mlflow, optuna, torch
def get_settings():
    names = ("", "optuna", "mlflow", "mlflow.store", "mlflow.tracking", "mlflow.utils", "mlflow.pyfunc", "alembic")
    variables = {{name: value for name, value in os.environ.items() if "MLFLOW" in name}}
    return [logging.getLogger(name).level for name in names], variables, csv.field_size_limit()
logging.getLogger("alembic").setLevel(logging.INFO)
expected = get_settings()
import sealtune
study = sealtune.tune("churn.csv", quiet=True, **{ONE_TRIAL!r})
study.test()
sealtune.predict(study.promote().uri, "churn.csv")
study.delete()
assert get_settings() == expected, (get_settings(), expected)
optuna.create_study(study_name="own")
"""
    environment = {name: value for name, value in os.environ.items() if "MLFLOW" not in name}
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (completed.returncode, completed.stdout) == (0, ""), completed.stderr
    (line,) = completed.stderr.splitlines()
    assert line.endswith("A new study created in memory with name: own")


def test_mlflow_defaults_apply_only_to_sealtunes_own_calls(databases, monkeypatch):
    def record_settings():
        observed.append((MLFLOW_HTTP_REQUEST_MAX_RETRIES.get(), MLFLOW_DISABLE_TELEMETRY.get()))
        logging.getLogger("mlflow.store.example").warning("call %d", len(observed))

    observed, messages = [], []
    for variable in (MLFLOW_HTTP_REQUEST_MAX_RETRIES, MLFLOW_DISABLE_TELEMETRY):
        monkeypatch.delenv(variable.name, raising=False)
    monkeypatch.setattr(logging.getLogger("mlflow").handlers[0], "emit", lambda item: messages.append(item.args[0]))
    with Tracking.from_environment(Workspace()).translate_errors():
        record_settings()
        (thread := threading.Thread(target=record_settings)).start()
        thread.join()
        monkeypatch.setenv(MLFLOW_HTTP_REQUEST_MAX_RETRIES.name, "5")
        record_settings()
    record_settings()
    assert observed == [(2, True), (MLFLOW_HTTP_REQUEST_MAX_RETRIES.default, False), (5, True), (5, False)]
    assert messages == [2, 4]


@pytest.mark.system
def test_baselines_create_no_autologged_run(databases, monkeypatch):
    client = create_client()
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", client.tracking_uri)
    mlflow.sklearn.autolog(silent=True, log_models=False)
    try:
        study = sealtune.tune(make_customer_frame(), **ONE_TRIAL | {"baselines": True})
    finally:
        mlflow.sklearn.autolog(disable=True)
    assert set(study.store.load_baselines()) == {"linear", "trees"}
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert all("sealtune.kind" in run.data.tags for run in runs)


@pytest.mark.system
def test_timeout_stops_a_running_baseline(databases, monkeypatch, capsys):
    monkeypatch.setitem(BUILTIN_FIT_FUNCTIONS, "linear", lambda *_: time.sleep(120))
    children, start = psutil.Process().children(), time.monotonic()
    study = sealtune.tune(make_customer_frame(), timeout=2, **ONE_TRIAL | {"baselines": True})
    assert time.monotonic() - start < 60
    assert not study.store.load_baselines()
    assert set(psutil.Process().children()) <= set(children)
    assert "The linear baseline was not fitted within `timeout`" in capsys.readouterr().err


def test_dataset_error_keeps_its_type_and_traceback():
    class Images:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return np.load(f"images/{index}.npy"), index % 2

    with pytest.raises(FileNotFoundError, match=r"images/0\.npy") as raised:
        sealtune.tune(Images(), workers=0)
    assert "__getitem__" in [entry.name for entry in raised.traceback]


def test_own_write_error_is_a_storage_failure(study):
    with pytest.raises(sealtune.SealtuneError, match="Storage failed"):
        study.report("churn.csv/report.html")


def test_worker_exception_keeps_its_type_message_and_traceback():
    class CorruptImageError(OSError):
        def __init__(self, path, reason):
            super().__init__(f"{path}: {reason}")
            self.path = path

    class LockedError(Exception):
        def __init__(self):
            super().__init__("holds a lock")
            self.lock = threading.Lock()

    def raise_error(error_type, *arguments):
        raise error_type(*arguments)

    with closing(WorkerProcess()) as worker:
        for error_type, arguments, message in [
            (FileNotFoundError, (2, "No such file", "a.png"), "[Errno 2] No such file: 'a.png'"),
            (CorruptImageError, ("a.png", "truncated"), "a.png: truncated"),
            (LockedError, (), "holds a lock"),
        ]:
            with pytest.raises(error_type) as raised, translate_storage_errors():
                worker.call("run", raise_error, error_type, *arguments).result()
            assert str(raised.value) == message
            assert "in raise_error" in "".join(traceback.format_exception(raised.value))
        with pytest.raises(WorkerFailedError, match="JSONDecodeError"):
            worker.call("run", json.loads, "{").result()


def test_failing_metric_is_the_cause_of_the_preflight_error():
    with pytest.raises(sealtune.InputError) as raised:
        sealtune.seal(make_customer_frame(), target="churned", metrics=[lambda rows: rows["absent"]])
    assert isinstance(raised.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("data", "name", "settings"),
    [
        ("frame", "max_epochs", {"max_epochs": 5, "fit": "trees"}),
        ("frame", "pickle", {"pickle": True, "fit": "linear"}),
        ("frame", "encoding", {"encoding": "cp1252"}),
        ("frame", "standardise", {"standardise": False}),
        ("parquet", "encoding", {"encoding": "cp1252"}),
        ("arrays", "encoding", {"encoding": "cp1252"}),
        ("arrays", "drop", {"drop": "0"}),
        ("arrays", "keep", {"keep": "0"}),
        ("arrays", "category", {"category": "1"}),
        ("arrays", "decimal", {"decimal": ","}),
        ("arrays", "baselines", {"baselines": True}),
        ("named arrays", "standardise", {"standardise": True}),
    ],
)
def test_setting_without_effect_is_rejected(data, name, settings):
    sources = {
        "frame": make_customer_frame(),
        "parquet": "churn.parquet",
        "arrays": ARRAYS,
        "named arrays": ({"x": ARRAYS[0]}, ARRAYS[1]),
    }
    with pytest.raises(sealtune.InputError, match=f"`{name}` has no effect"):
        sealtune.tune(sources[data], target="churned", **settings)


def test_settings_are_accepted_where_they_apply(study):
    frame = make_customer_frame(200)
    assert sealtune.tune((*ARRAYS, frame[["age"]]), category="age", stratify="age", dry_run=True).test_available
    assert sealtune.tune(frame, target="churned", validation_data="churn.csv", encoding="cp1252", dry_run=True).folds
    with pytest.raises(sealtune.InputError, match="`encoding` has no effect"):
        study.predict(frame, encoding="cp1252")
    Path("split.toml").write_text("workers = 2")
    with pytest.raises(sealtune.InputError, match="Only `tune` takes workers"):
        sealtune.seal(frame, target="churned", config="split.toml")


@pytest.mark.system
def test_output_is_escaped_under_an_ascii_locale():
    make_customer_frame(200).rename(columns={"age": "âge"}).to_csv("s.csv", index=False)
    locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    output = wait_for_cli(start_cli("tune", "s.csv", "--target", "churned", "--dry-run", **locale)).stdout
    assert "about +/-0." in output
    assert r"\xe2ge" in output
