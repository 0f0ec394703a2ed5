"""Generated tables, and helpers that run the command line and inspect the stores."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import mlflow
import numpy as np
import optuna
import pandas as pd
import pytest

from forked_cli import run_forked_cli
from sealtune.storage.workspace import Workspace, to_sqlite_uri
from sealtune.tracking.ui import run_local_server, wait_until_ready

REPOSITORY = Path(__file__).parents[1]
DATA = Path(os.environ.get("SEALTUNE_DATA", REPOSITORY.parent / "shared" / "data"))
needs_real_data = pytest.mark.skipif(not DATA.is_dir(), reason="SEALTUNE_DATA names no directory of real tables")
QUICK = {
    "target": "churned",
    "trials": 4,
    "folds": 2,
    "hidden": [32],
    "batch_size": 64,
    "max_epochs": 20,
    "prune": False,
    "baselines": False,
    "device": "cpu",
    "workers": 0,
}
QUICK_FLAGS = [
    "--target",
    "churned",
    "--folds",
    2,
    "--hidden",
    32,
    "--batch-size",
    64,
    "--max-epochs",
    20,
    "--no-prune",
    "--no-baselines",
    "--workers",
    0,
    "--device",
    "cpu",
]


def make_customer_frame(n=1000, seed=0):
    """Return `n` rows, of which about a fifth have the learnable label `churned="yes"`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 90, n),
            "income": rng.lognormal(10, 0.8, n).round(2),
            "usage": rng.normal(size=n).round(4),
            "calls": rng.poisson(2, n),
            "balance": np.where(rng.random(n) < 0.1, np.nan, rng.normal(500, 900, n).round(2)),
            "plan": rng.choice(["basic", "plus", "max"], n),
            "paperless": rng.random(n) < 0.4,
        }
    )
    risk = 2.2 * frame.usage + 0.6 * frame.calls + 1.5 * (frame.plan == "basic") - 4.2
    return frame.assign(churned=np.where(rng.logistic(size=n) < risk, "yes", "no"))


def start_cli(*arguments, cwd=None, code=None, **environment):
    entry = ["-c", f"{code}\nfrom sealtune.cli.app import app\napp()"] if code else ["-m", "sealtune"]
    return subprocess.Popen(
        [sys.executable, *entry, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_cli(process):
    stdout, stderr = process.communicate(timeout=200)
    return check_output(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr))


def check_output(completed):
    assert "Traceback" not in completed.stderr, completed.stderr
    completed.json = json.loads(completed.stdout) if "--json" in completed.args and completed.stdout else None
    return completed


def run_cli(*arguments, expect=0, cwd=".", code="", **environment):
    """Run a command in a new process that has its libraries imported. `start_cli` starts a new interpreter instead."""
    arguments = list(map(str, arguments))
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    completed = check_output(run_forked_cli(arguments, Path(cwd).absolute(), environment, code))
    assert completed.returncode == expect, completed.stderr
    return completed


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} seconds"
        time.sleep(0.05)
    return result


def wait_for_trials(name, count):
    wait_until(lambda: len(list(Path(".sealtune/studies", name, "trials").glob("*.safetensors"))) >= count)


def create_client(uri=None):
    return mlflow.MlflowClient(uri or to_sqlite_uri(Path("mlflow.db").absolute()))


def find_runs(name, kind="trial", uri=None):
    client, study_id = (
        create_client(uri),
        json.loads(Path(".sealtune/studies", name, "manifest.json").read_text())["id"],
    )
    search = f"tags.`sealtune.kind` = '{kind}' AND tags.`sealtune.study_id` = '{study_id}'"
    experiment = client.get_experiment_by_name(name)
    runs = client.search_runs([experiment.experiment_id], search) if experiment else []
    return sorted(runs, key=lambda run: int(run.data.tags.get("sealtune.trial", 0)))


def assert_stores_agree(name, total, uri=None, storage=None):
    storage = storage or to_sqlite_uri(Path(".sealtune/optuna.db").absolute())
    trials, runs = optuna.load_study(study_name=name, storage=storage).trials, find_runs(name, uri=uri)
    trials = [trial for trial in trials if trial.state.name != "WAITING"]  # left by an interruption
    runs = [run for run in runs if run.info.status != "KILLED"]
    status = {"COMPLETE": "FINISHED", "PRUNED": "FINISHED", "FAIL": "FAILED"}
    assert len(trials) == total
    assert [status[trial.state.name] for trial in trials] == [run.info.status for run in runs]
    for trial, logged in zip(trials, runs, strict=True):
        assert ("sealtune.pruned" in logged.data.tags) == (trial.state.name == "PRUNED")
        assert "first_fold_f1" in logged.data.metrics or trial.state.name == "FAIL"
        assert trial.params == {key: type(trial.params[key])(text) for key, text in logged.data.params.items()}
    complete = [(trial, run) for trial, run in zip(trials, runs, strict=True) if trial.state.name == "COMPLETE"]
    assert all(trial.value == run.data.metrics["val_f1"] for trial, run in complete)
    assert len(find_runs(name, "study", uri)) == 1


@contextmanager
def run_mlflow_server(directory, port=None, store=None):
    """Run an MLflow tracking server on loopback, and yield its address."""
    directory.mkdir(exist_ok=True)
    store = store or to_sqlite_uri(directory / "mlflow.db")
    with run_local_server(Workspace(directory), store, port or find_free_port()) as (address, server):
        wait_until_ready(address, server)
        yield address


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
