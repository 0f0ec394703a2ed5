"""MLflow calls inside a fit function."""

from pathlib import Path

import mlflow
import pytest
from sklearn.tree import DecisionTreeClassifier

import sealtune
import sealtune.lifecycle.run
from network_support import make_rows
from support import assert_stores_agree, create_client, find_runs, wait_until

pytestmark = pytest.mark.usefixtures("databases")
SETTINGS = {"name": "s", "trials": 2, "folds": 2, "random_split": True, "space": {"depth": (1, 9)}}


def fit_tree(params, train):
    return DecisionTreeClassifier(max_depth=params["depth"]).fit(train.inputs, train.labels)


def fit_and_log(params, train, validation):
    mlflow.log_params(params)
    mlflow.log_metric("own_depth", params["depth"])
    mlflow.log_text("notes", "notes.txt")
    return fit_tree(params, train)


def fit_in_own_run(params, train, validation):
    with mlflow.start_run():
        return fit_and_log(params, train, validation)


def list_other_runs():
    client = create_client()
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return [run for run in runs if "sealtune.kind" not in run.data.tags]


@pytest.mark.parametrize(
    ("fit", "workers"),
    [
        (fit_and_log, 0),
        *(pytest.param(*row, marks=pytest.mark.system) for row in [(fit_in_own_run, 0), (fit_and_log, 2)]),
    ],
)
def test_logs_reach_the_run_of_their_trial(fit, workers):
    sealtune.tune(make_rows(), fit=fit, workers=workers, **SETTINGS)
    runs = find_runs("s")
    assert [run.info.status for run in runs] == ["FINISHED", "FINISHED"]
    for run in runs:
        assert run.data.metrics["own_depth"] == int(run.data.params["depth"])
        assert "notes.txt" in [artifact.path for artifact in create_client().list_artifacts(run.info.run_id)]
    assert not list_other_runs()
    assert mlflow.active_run() is None
    assert not list(Path().glob("mlruns/0/*/artifacts/*"))


@pytest.mark.system
def test_autologging_reaches_the_run_of_its_trial():
    def fit_with_autologging(params, train, validation):
        mlflow.sklearn.autolog(log_models=False, log_datasets=False, silent=True)
        return fit_tree(params, train)

    sealtune.tune(make_rows(), fit=fit_with_autologging, workers=1, **SETTINGS)
    assert [run.data.params["max_depth"] for run in find_runs("s")] == [
        run.data.params["depth"] for run in find_runs("s")
    ]
    assert not list_other_runs()


def test_trials_reach_the_workspace_if_it_is_opened_while_a_fit_function_runs(monkeypatch):
    open_runs, opened_uris = sealtune.lifecycle.run._open_runs, []

    def open_runs_during_fit(*arguments):
        wait_until(Path("fitting").exists)
        try:
            runs = open_runs(*arguments)
            opened_uris.append(runs.tracking.uri)
            return runs
        finally:
            Path("opened").touch()

    def fit_until_opened(params, train, validation):
        if Path(".sealtune/studies/s/manifest.json").exists():  # the preflight check is over
            Path("fitting").touch()
            wait_until(Path("opened").exists)
        return fit_tree(params, train)

    monkeypatch.setattr(sealtune.lifecycle.run, "_open_runs", open_runs_during_fit)
    sealtune.tune(make_rows(), fit=fit_until_opened, workers=0, **SETTINGS)
    assert opened_uris == [create_client().tracking_uri]
    assert_stores_agree("s", 2)
