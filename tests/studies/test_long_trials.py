"""Watching long trials in MLflow and in the terminal, and continuing them after an interruption."""

import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import optuna
import psutil
import pytest
from sklearn.linear_model import LogisticRegression

import sealtune
from sealtune.storage.workspace import Workspace
from sealtune.tracking.store import Tracking
from sealtune.tracking.trial_runs import TRIAL_TAG, RunningTrial, TrialRun, TrialRunWriter
from support import assert_stores_agree, create_client, find_runs, wait_until

SETTINGS = {"name": "s", "folds": 1, "workers": 0, "baselines": False, "device": "cpu"}
PRUNING = {"space": {"f1": {"choices": [0.9, 0.1]}}, "trials": 2, "pruner": optuna.pruners.ThresholdPruner(lower=0.5)}
INPUTS = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")
DATA = (INPUTS, (INPUTS[:, 0] > 0.5).astype(int))


def get_curve(run, key):
    points = create_client().get_metric_history(run.info.run_id, key)
    return [(point.step, point.value) for point in sorted(points, key=lambda point: point.step)]


def test_each_fold_has_its_own_curve_and_a_failed_trial_shows_its_cause(databases):
    def fit(params, train, validation):
        for epoch in range(2 + train.seed):  # a fold's seed is its index
            validation.report(loss=epoch)
        if params["width"] == 2:
            raise MemoryError("width 2 does not fit")
        return LogisticRegression().fit(train.inputs, train.labels)

    sealtune.tune(DATA, fit=fit, space={"width": {"choices": [1, 2]}}, trials=2, **SETTINGS | {"folds": 2})
    complete, failed = find_runs("s")
    assert get_curve(complete, "epoch/val_loss") == [(0, 0), (1, 1)]
    assert get_curve(complete, "epoch/fold_1/val_loss") == [(0, 0), (1, 1), (2, 2)]
    assert (failed.info.status, failed.data.params) == ("FAILED", {"width": "2"})
    assert failed.data.tags["sealtune.failure"] == "MemoryError: width 2 does not fit"
    assert get_curve(failed, "epoch/val_loss") == [(0, 0), (1, 1)]


def test_interrupted_run_is_continued_unless_its_number_now_has_other_params(databases):
    tracking = Tracking.from_environment(Workspace())
    experiment = tracking.get_or_create_experiment("s")

    def open_writer():
        return TrialRunWriter(tracking, experiment, tracking.client.search_runs([experiment.experiment_id]))

    def write_running_trial(width):
        writer = open_writer()
        writer.write_runs({0: TrialRun.from_running_trial(RunningTrial(0, {"width": width}, 1000), {TRIAL_TAG: "0"})})
        return writer.run_ids[0]

    run_id = write_running_trial(width=1)
    open_writer().settle_runs()
    assert tracking.client.get_run(run_id).info.status == "KILLED"
    assert write_running_trial(width=1) == run_id
    assert tracking.client.get_run(run_id).info.status == "RUNNING"
    new_run_id = write_running_trial(width=2)
    assert [run.info.run_id for run in tracking.client.search_runs([experiment.experiment_id])] == [new_run_id]
    assert new_run_id != run_id


def fit_without_model(params, train, validation):
    return train.checkpoint_directory


@pytest.mark.system
@pytest.mark.parametrize("workers", [0, 1])
def test_new_study_is_removed_if_its_first_fold_fails_the_preflight_check(databases, workers):
    with pytest.raises(sealtune.InputError, match="cannot be used: it returned PosixPath"):
        sealtune.tune(DATA, fit=fit_without_model, **SETTINGS | {"workers": workers})
    assert not sealtune.studies()
    assert create_client().get_experiment_by_name("s") is None


@pytest.mark.system
@pytest.mark.parametrize("has_reports", [False, True])
def test_slow_fit_is_not_repeated_on_resumption_and_a_changed_object_is_refused(databases, monkeypatch, has_reports):
    calls_path = Path("calls").absolute()

    def tune_estimator(estimator, trial_count):
        def fit(params, train, validation):
            if has_reports:
                validation.report(loss=1)
            with calls_path.open("a") as file:
                file.write("x")
            return estimator.fit(train.inputs, train.labels)

        calls_path.write_text("")
        sealtune.tune(DATA, fit=fit, space={"unused": (0.0, 1.0)}, trials=trial_count, **SETTINGS)
        return len(calls_path.read_text())

    monkeypatch.setattr("sealtune_objectives.function.preflight._MAX_FIT_SECONDS", -1)
    assert tune_estimator(LogisticRegression(), 1) == (1 if has_reports else 2)
    assert tune_estimator(LogisticRegression(), 2) == 1
    with pytest.raises(sealtune.InputError, match="your code changed in 'fit > estimator'"):
        tune_estimator(LogisticRegression(C=0.01), 3)


def test_pruner_stops_a_fit_function_in_the_calling_process_at_the_same_report(databases):
    epochs_path = Path("epochs").absolute()

    def fit(params, train, validation):
        for epoch in range(5):
            epochs_path.write_text(str(epoch))
            validation.report(f1=params["f1"] if epoch > 1 else 0.9)
        return LogisticRegression().fit(train.inputs, train.labels)

    study = sealtune.tune(DATA, fit=fit, **SETTINGS | PRUNING)
    assert study.trials.state.tolist() == ["COMPLETE", "PRUNED"]
    assert epochs_path.read_text() == "2"


WAITING_FIT = """
import time
from pathlib import Path
from sklearn.linear_model import LogisticRegression

ROOT = Path(__file__).parent

def fit(params, train, validation):
    assert train.checkpoint_directory.is_dir()
    is_pruned = params["f1"] < 0.5
    try:
        while not (ROOT / "released").exists():
            if is_pruned:
                validation.report(f1=params["f1"] if (ROOT / "seen").exists() else 0.75)
            time.sleep(0.2)
    finally:
        (ROOT / f"ended-{params['f1']}").touch()
    return LogisticRegression().fit(train.inputs, train.labels)
"""


@pytest.fixture(params=["processes", "ray"])
def two_workers(request, workspace, monkeypatch):
    Path("waiting.py").write_text(WAITING_FIT)
    monkeypatch.syspath_prepend(workspace)
    sys.modules.pop("waiting", None)  # it names the previous workspace
    if request.param == "processes":
        yield {"workers": 2}
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("PYTHONPATH", str(workspace), prepend=os.pathsep)
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds to loopback
        node = {"num_cpus": 2, "object_store_memory": 100_000_000, "node_ip_address": "127.0.0.1"}
        cluster_utils = pytest.importorskip("ray.cluster_utils")
        cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        yield {"workers": 2, "ray": cluster.address}
        cluster.shutdown()


@pytest.mark.system
def test_trial_is_shown_and_pruned_while_another_worker_is_in_a_long_epoch(databases, two_workers):
    def watch_runs():
        try:
            wait_until(Path(".sealtune/studies/s/manifest.json").exists, seconds=60)
            runs = wait_until(lambda: (runs := find_runs("s"))[1:] and runs[1].data.metrics and runs)
            Path("seen").touch()
            wait_until(Path("ended-0.1").exists)
            return runs
        finally:
            Path("released").touch()

    with ThreadPoolExecutor(1) as executor:
        watching = executor.submit(watch_runs)
        study = sealtune.tune(DATA, fit="waiting:fit", **SETTINGS | PRUNING | two_workers)
    assert [(run.info.status, run.data.params, run.data.metrics) for run in watching.result()] == [
        ("RUNNING", {"f1": "0.9"}, {}),
        ("RUNNING", {"f1": "0.1"}, {"epoch/val_f1": 0.75}),
    ]
    assert study.trials.state.tolist() == ["COMPLETE", "PRUNED"]
    assert [run.info.run_id for run in find_runs("s")] == [run.info.run_id for run in watching.result()]
    assert_stores_agree("s", 2)


SCRIPT = """
import importlib, os, sys, time
from pathlib import Path
import numpy as np, torch
import sealtune
from sealtune.tuning import progress

progress._EPOCH_LOG_INTERVAL_SECONDS = 0
ROOT = Path(__file__).parent

def record_epoch():
    '''Block in the epoch that the test has chosen, until the process is killed.'''
    with (ROOT / "epochs").open("a") as file:
        file.write("x")
    if os.environ.get("BLOCK_AT") == str((ROOT / "epochs").stat().st_size):
        time.sleep(1000)

def fit(params, train, validation):
    module, path = torch.nn.Linear(3, 1), train.checkpoint_directory / "state"
    first_epoch, weights = torch.load(path) if path.exists() else (0, module.state_dict())
    module.load_state_dict(weights)
    optimizer = torch.optim.SGD(module.parameters(), params["learning_rate"])
    for epoch in range(first_epoch, 4):
        record_epoch()
        optimizer.zero_grad()
        loss = (module(torch.tensor(train.inputs))[:, 0] - torch.tensor(train.labels)).square().mean()
        loss.backward()
        optimizer.step()
        validation.report(loss=loss.item())
        torch.save((epoch + 1, module.state_dict()), path)
    return module

def build(input_shape, n_outputs, dropout, norm):
    return torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(3, n_outputs))

def augment(batch):
    if "BLOCK_AT" in os.environ:  # write a checkpoint before every step
        checkpoints = importlib.import_module("sealtune_objectives.training.checkpoints")
        checkpoints._MIN_INTERVAL_SECONDS, checkpoints._MAX_WRITING_FRACTION = 0, float("inf")
    if len(batch) > 100:  # an epoch is one such batch, and those of the preflight check are smaller
        record_epoch()
    return batch + torch.randn_like(batch) / 10

inputs = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")
space = {"learning_rate": (0.05, 0.2)}
network = {"network": build, "augment": augment, "max_epochs": 4, "batch_size": 128}
learner = {"fit": fit, "pickle": True} if sys.argv[1] == "fit" else network
sealtune.tune((inputs, inputs[:, 0] > 0.5), name=sys.argv[2], trials=2, folds=2, space=space, prune=False,
              baselines=False, device="cpu", workers=int(sys.argv[3]), **learner)
"""


@pytest.fixture
def start_script(request):
    def start_process(*arguments, blocked_epoch=None):
        command, environment = [sys.executable, "script.py", *arguments], os.environ | {"BLOCK_AT": str(blocked_epoch)}
        process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        request.addfinalizer(process.kill)
        return process

    Path("script.py").write_text(SCRIPT)
    return start_process


def wait_for_blocked_trial(number, blocked_epoch):
    """Wait until the script blocks, and MLflow shows the second epoch of trial `number`. Return the run's id."""
    wait_until(lambda: Path("epochs").exists() and Path("epochs").stat().st_size == blocked_epoch)
    run = wait_until(lambda: find_runs("s")[number:])[0]
    wait_until(lambda: len(get_curve(run, "epoch/val_loss")) >= 2, seconds=30)
    assert run.info.status == "RUNNING"
    return run.info.run_id


@pytest.mark.system
@pytest.mark.parametrize(("learner", "workers"), [("fit", "0"), ("network", "1")])
def test_study_continues_after_sigterm_and_sigkill_with_the_same_result(
    databases, start_script, monkeypatch, learner, workers
):
    process = start_script(learner, "s", workers, blocked_epoch=3)
    run_ids = [wait_for_blocked_trial(0, blocked_epoch=3)]
    for target in (*psutil.Process(process.pid).children(), process):
        target.terminate()
    stderr = process.communicate(timeout=30)[1]
    assert process.returncode == -signal.SIGTERM
    assert "Trial 0, fold 0, epoch 1: " in stderr
    assert "Traceback" not in stderr
    assert [run.info.status for run in (*find_runs("s"), *find_runs("s", "study"))] == ["KILLED", "KILLED"]

    process = start_script(learner, "s", workers, blocked_epoch=12)
    run_ids.append(wait_for_blocked_trial(1, blocked_epoch=12))
    process.kill()
    process.communicate()
    process = start_script(learner, "s", workers)
    stderr = process.communicate(timeout=200)[1]
    assert process.returncode == 0, stderr
    assert Path("epochs").stat().st_size == 16 + 2  # only the two interrupted epochs were repeated
    assert [run.info.run_id for run in find_runs("s")] == run_ids
    assert_stores_agree("s", 2)
    assert not Path(".sealtune/studies/s/checkpoints").exists()

    monkeypatch.setattr("sealtune.tuning.progress._EPOCH_LOG_INTERVAL_SECONDS", 0)  # undoes the script's change
    monkeypatch.setattr(sys, "argv", ["script.py", learner, "uninterrupted", "0"])
    runpy.run_path(str(Path("script.py").absolute()), run_name="__main__")
    resumed, uninterrupted = sealtune.Study("s"), sealtune.Study("uninterrupted")
    assert resumed.trials.equals(uninterrupted.trials)
    assert resumed.predict(INPUTS).equals(uninterrupted.predict(INPUTS))
    for actual, expected in zip(find_runs("s"), find_runs("uninterrupted"), strict=True):
        for key in ("epoch/val_loss", "epoch/fold_1/val_loss"):
            assert get_curve(actual, key) == get_curve(expected, key)
