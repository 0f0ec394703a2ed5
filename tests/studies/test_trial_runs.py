"""Tests the content of a trial's MLflow run, and names that MLflow rejects."""

import json
import math
import re
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState
from sklearn.linear_model import LogisticRegression

import sealtune
from sealtune.storage.workspace import Workspace, to_sqlite_uri
from sealtune.tracking.store import Tracking
from sealtune.tracking.trial_runs import (
    NAME_TAG,
    NOTE_TAG,
    TRIAL_TAG,
    RunningTrial,
    TrialRun,
    TrialRunWriter,
    to_mlflow_key,
)
from sealtune_objectives.learner import EpochReport, Job
from support import create_client, find_runs

VALID_NAMES = ["depth_0_", "optimizer/lr", "learning rate", "a.b-c", "größe"]
INVALID_NAMES = ["depth[0]", "depth(0)", "a:b", "`a`", "a\n", "", ".", "../a", "a/", "/a", "a//b", "x" * 300, "x" * 301]
NAMES = [*VALID_NAMES, *INVALID_NAMES, to_mlflow_key("depth[0]")]
INPUTS = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")
DATA = (INPUTS, (INPUTS[:, 0] > 0.5).astype(int))
SETTINGS = {"name": "s", "trials": 1, "folds": 1, "workers": 0, "baselines": False, "device": "cpu"}


@pytest.fixture
def client(databases):
    return create_client()


@pytest.fixture
def writer(databases):
    tracking = Tracking.from_environment(Workspace())
    return TrialRunWriter(tracking, tracking.get_or_create_experiment("s"), [])


def create_trial(state=TrialState.COMPLETE, choice="a", **user_attrs):
    trial = optuna.trial.create_trial(
        state=state,
        value=0.5 if state == TrialState.COMPLETE else None,
        params={"choice": choice},
        distributions={"choice": optuna.distributions.CategoricalDistribution([choice])},
        user_attrs={"figures": {"epochs_trained": 2, "informed_by": 0}, **user_attrs},
    )
    trial.number = 1
    return trial


@pytest.mark.parametrize(
    ("state", "last_loss", "name", "status"),
    [
        (TrialState.COMPLETE, 0.25, "trial 1", "FINISHED"),
        (TrialState.PRUNED, 0.5, "trial 1 (pruned)", "FINISHED"),
        (TrialState.FAIL, math.nan, "trial 1 (fail)", "FAILED"),
    ],
)
def test_running_trial_is_finished_in_its_run_with_each_point_once(client, writer, state, last_loss, name, status):
    running = RunningTrial(1, {"choice": "a"}, start_time=1000)
    for epoch, loss in enumerate([0.75, last_loss]):
        running.add_report(EpochReport(Job(1, 0, {}, 0), epoch, {"val_loss": loss}))
        writer.write_runs({1: TrialRun.from_running_trial(running, {})})
    curves = {"train_loss": np.array([1.0, 0.125]), "val_loss": np.array([0.75, last_loss])}
    writer.write_runs({1: TrialRun.from_trial(create_trial(state), curves, {"own": "tag"})})

    (run,) = client.search_runs([client.get_experiment_by_name("s").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params) == (name, status, {"choice": "a"})
    assert (run.data.tags["own"], run.data.tags["optuna.state"]) == ("tag", state.name)
    assert run.data.metrics["epoch/gap"] == pytest.approx(last_loss - 0.125, nan_ok=True)
    assert [point.step for point in client.get_metric_history(run.info.run_id, "epoch/val_loss")] == [0, 1]


def test_interrupted_run_is_named_so_until_it_resumes_and_keeps_an_edited_description(client, writer):
    tags = {TRIAL_TAG: "1", NAME_TAG: "trial 1", NOTE_TAG: "a link"}
    running = TrialRun.from_running_trial(RunningTrial(1, {"choice": "a"}, 1000), tags)
    writer.write_runs({1: running})
    run_id, experiment = writer.run_ids[1], client.get_experiment_by_name("s")
    client.set_tag(run_id, NOTE_TAG, "my note")

    resumed = TrialRunWriter(Tracking.from_environment(Workspace()), experiment, [client.get_run(run_id)])
    resumed.settle_runs()
    assert client.get_run(run_id).info.run_name == "trial 1 (interrupted)"
    resumed.write_runs({1: running})
    assert client.get_run(run_id).info.run_name == "trial 1"
    resumed.write_runs({1: TrialRun.from_trial(create_trial(), {}, tags)})
    assert client.get_run(run_id).data.tags[NOTE_TAG] == "my note"


@pytest.mark.parametrize("user_attrs", [{}, {"code_digest": "abc123"}])
def test_code_digest_is_a_tag_if_the_trial_has_one(client, writer, user_attrs):
    writer.write_runs({1: TrialRun.from_trial(create_trial(**user_attrs), {}, {})})
    assert client.get_run(writer.run_ids[1]).data.tags.get("sealtune.code_digest") == user_attrs.get("code_digest")


def test_long_param_value_and_infinite_loss_are_logged(client, writer, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRUNCATE_LONG_VALUES", "false")
    curves = {"val_loss": np.array([math.inf])}
    writer.write_runs({1: TrialRun.from_trial(create_trial(choice="x" * 7000), curves, {})})
    data = client.get_run(writer.run_ids[1]).data
    assert data.params == {"choice": "x" * 6000}
    assert data.metrics["epoch/val_loss"] > 1e300


def test_keys_are_distinct_and_valid_names_are_unchanged():
    assert len({to_mlflow_key(name) for name in NAMES}) == len(NAMES)
    assert [to_mlflow_key(name) for name in VALID_NAMES] == VALID_NAMES
    assert re.fullmatch(r"depth_0_-[0-9a-f]{8}", to_mlflow_key("depth[0]"))


def suggest_every_name(trial):
    return {name: trial.suggest_int(name, index, index + 1) for index, name in enumerate(NAMES)}


def fit_and_report_every_name(params, train, validation):
    validation.report(**{name: index for index, name in enumerate(NAMES)})
    return LogisticRegression().fit(train.inputs, train.labels)


@pytest.mark.system
@pytest.mark.parametrize("database_name", ["mlflow.db", "external.db"])
def test_any_name_is_logged_under_one_key_everywhere(databases, monkeypatch, capsys, database_name):
    uri = to_sqlite_uri(Path("mlflow.db").rename(database_name).absolute())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    study = sealtune.tune(DATA, fit=fit_and_report_every_name, space=suggest_every_name, **SETTINGS)
    study.select(threshold=0.4)
    assert study.promote().alias == "champion"
    assert "MLflow" not in capsys.readouterr().err

    client, expected = create_client(uri), {to_mlflow_key(name): str(study.params[name]) for name in NAMES}
    (trial,), (selection,) = find_runs("s", uri=uri), find_runs("s", "selection", uri)
    model = client.get_logged_model(client.get_model_version("s", "1").source.removeprefix("models:/"))
    assert trial.data.params == selection.data.params == model.params == expected
    for index, name in enumerate(NAMES):
        assert trial.data.metrics[f"epoch/{to_mlflow_key(f'val_{name}')}"] == index
    view = client.get_experiment_by_name("s").tags[f"mlflow.sharedViewState.{study.store.manifest.id}"]
    columns = json.loads(json.loads(view)["state"])["selectedColumns"]
    assert {f"params.`{key}`" for key in expected} <= set(columns)


def test_parent_run_logs_a_test_metric_of_any_name(databases):
    def fit(params, train, validation):
        return LogisticRegression().fit(train.inputs, train.labels)

    def compute_metrics(rows):
        return {"a[0]": 0.0, "a(0)": 1.0}

    study = sealtune.tune(DATA, fit=fit, metrics=[compute_metrics], **SETTINGS)
    metrics = study.test().metrics
    (parent,) = find_runs("s", "study")
    assert [parent.data.metrics[f"test/{to_mlflow_key(name)}"] for name in metrics] == [0, 1]
