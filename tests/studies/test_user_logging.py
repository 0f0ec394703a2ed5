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
    with mlflow.start_run(run_name="own"):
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
    assert all("trial" in run.info.run_name for run in runs)
    for run in runs:
        assert run.data.metrics["own_depth"] == int(run.data.params["depth"])
        assert "notes.txt" in [artifact.path for artifact in create_client().list_artifacts(run.info.run_id)]
    assert not list_other_runs()
    assert mlflow.active_run() is None
    assert not list(Path().glob("mlruns/0/*/artifacts/*"))


@pytest.mark.system
@pytest.mark.parametrize("fit", [fit_and_log, fit_in_own_run])
def test_experiment_that_the_script_has_set_is_kept_and_gets_no_trial_logs(fit, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", create_client().tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")  # so that the changes of `set_experiment` are undone
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    experiment = mlflow.set_experiment("mine")
    sealtune.tune(make_rows(), fit=fit, workers=0, refit=True, **SETTINGS)
    assert all("own_depth" in run.data.metrics for run in find_runs("s"))
    assert not list_other_runs()
    with mlflow.start_run() as run:
        assert run.info.experiment_id == experiment.experiment_id


@pytest.mark.system
def test_users_own_val_f1_does_not_reorder_the_leaderboard():
    def fit_and_log_f1(params, train, validation):
        mlflow.log_metric("val_f1", 2.0, step=30)
        if params["depth"] == 9:
            raise ValueError
        return fit_tree(params, train)

    study = sealtune.tune(make_rows(), fit=fit_and_log_f1, workers=0, enqueue=[{"depth": 9}], **SETTINGS)
    complete, failed = find_runs("s")
    assert complete.data.metrics["val_f1"] == study.val_f1
    query = [complete.info.experiment_id], "tags.`sealtune.kind` = 'trial'"
    leaderboard = create_client().search_runs(*query, order_by=["metrics.val_f1 DESC"])
    assert [run.info.run_id for run in leaderboard] == [complete.info.run_id, failed.info.run_id]


@pytest.mark.system
def test_users_own_val_f1_is_replaced_while_the_search_runs():
    def fit_and_log_f1(params, train, validation):
        mlflow.log_metric("val_f1", 2.0, step=30)
        return fit_tree(params, train)

    def wait_for_leaderboard(study, trial):
        wait_until(lambda: find_runs("s")[trial.number].data.metrics["val_f1"] == trial.value, seconds=30)
        checked_numbers.append(trial.number)

    checked_numbers = []
    sealtune.tune(make_rows(), fit=fit_and_log_f1, workers=0, callbacks=[wait_for_leaderboard], **SETTINGS)
    assert checked_numbers == [0, 1]


@pytest.mark.system
def test_unknown_experiment_id_in_the_environment_is_harmless(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", create_client().tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    sealtune.tune(make_rows(), fit=fit_and_log, workers=0, **SETTINGS)
    assert_stores_agree("s", 2)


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
