"""The main workflow, through the command line and the Python functions."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import f1_score

import sealtune
from support import QUICK_FLAGS, assert_stores_agree, create_client, find_runs, make_customer_frame, run_cli, start_cli


def test_tune_status_test_refusal_promote_predict():
    make_customer_frame().to_parquet("rows.parquet")
    tuned = run_cli("tune", "rows.parquet", "--name", "shop", "--trials", 3, *QUICK_FLAGS, "--json")
    assert tuned.json.items() >= {"study": "shop", "trials": 3, "rows": {"development": 800, "test": 200}}.items()
    assert tuned.json["test_available"]
    assert set(tuned.json["params"]) >= {"dropout", "weight_decay", "norm", "patience"}
    for expected in ("positive label 'yes'", "best validation F1", "200 rows ("):
        assert expected in tuned.stderr
    status = run_cli("status", "shop").stdout
    for expected in ("optimistic", "winner", "200 rows are sealed", "sealtune test shop"):
        assert expected in status

    tested = run_cli("test", "shop", "--json").json
    assert tested["refused"] is False
    assert tuned.json["floor_f1"] < tested["test_f1_interval"][0] < tested["test_f1"] < tested["test_f1_interval"][1]
    refused = run_cli("test", "shop", "--json", expect=3)
    assert (refused.json["refused"], refused.json["earlier"]["test_f1"]) == (True, tested["test_f1"])
    assert f"{tested['test_f1']:.3f}" in refused.stderr
    assert "--resplit" in refused.stderr

    assert (
        run_cli("promote", "shop", "--json").json.items()
        >= {"model": "shop", "version": 1, "alias": "champion"}.items()
    )
    new_rows = make_customer_frame(300, seed=1)
    new_rows.drop(columns="churned").to_csv("new.csv", index=False)
    predicted = pd.read_csv(io.StringIO(run_cli("predict", "models:/shop@champion", "new.csv").stdout))
    assert list(predicted) == ["prediction", "probability_no", "probability_yes"]
    assert f1_score(new_rows.churned, predicted.prediction, pos_label="yes") > 0.6
    assert find_runs("shop", "study")[0].data.metrics["test_f1"] == tested["test_f1"]


def test_default_configuration_trains_and_tests(databases):
    study = sealtune.tune(make_customer_frame(), target="churned")
    assert_stores_agree("study", 24)
    assert set(study.store.load_baselines()) == {"linear", "trees"}
    assert study.test().f1_interval[0] > study.summary()["floor_f1"]


def test_predict_and_delete_accept_a_study(study):
    rows = make_customer_frame(5, seed=1)
    pd.testing.assert_frame_equal(sealtune.predict(study, rows), sealtune.predict("churn", rows))
    assert sealtune.delete(study) == []
    assert not sealtune.studies()


def test_every_trial_is_a_run_with_metrics_and_curves(study):
    assert_stores_agree("churn", 4)
    (parent,), runs = find_runs("churn", "study"), find_runs("churn")
    assert parent.info.status == "FINISHED"
    assert "optimistic" in parent.data.tags["mlflow.note.content"]
    assert "report.html" in [artifact.path for artifact in create_client().list_artifacts(parent.info.run_id)]
    metric_names = {
        "val_f1",
        "val_precision",
        "val_recall",
        "val_roc_auc",
        "val_average_precision",
        "threshold",
        "best_epoch",
    }
    for child in runs:
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.data.tags["sealtune.data_digest"] == parent.inputs.dataset_inputs[0].dataset.digest
        assert metric_names | {"epoch/train_loss", "epoch/val_loss", "epoch/val_f1", "epoch/gap"} <= set(
            child.data.metrics
        )
        assert len(create_client().get_metric_history(child.info.run_id, "epoch/gap")) > int(
            child.data.params["patience"]
        )
    (best_run,) = [child for child in runs if "sealtune.winner" in child.data.tags]
    assert best_run.data.metrics["val_f1"] == study.val_f1 == study.trials.val_f1.max()
    assert len(best_run.outputs.model_outputs) == 1


def test_the_model_loads_without_sealtune_torch_or_pickle(study):
    study.promote()
    expected = study.predict(make_customer_frame(5, seed=1))
    make_customer_frame(5, seed=1).to_csv("new.csv", index=False)
    code = """
import sys
sys.modules.update(dict.fromkeys(["sealtune", "sealtune_objectives", "torch", "optuna"]))
import mlflow, pandas
print(mlflow.pyfunc.load_model("models:/churn@champion").predict(pandas.read_csv("new.csv")).to_csv(index=False))
"""
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(loaded.stdout)), expected)
    assert "Warning" not in loaded.stderr
    files = {path.suffix for path in Path("mlruns").glob("*/models/**/*.*") if "__pycache__" not in path.parts}
    assert files == {".json", ".safetensors", ".py", ".txt", ".yaml"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "churn"], "Did you mean 'churned'"),
        (["--target", "churned", "--trials", 0, "--hidden", "wide"], "hidden.0: Input should be a valid integer"),
        (["--target", "churned", "--device", "cuda:99"], "--device cuda:99 was requested"),
    ],
)
def test_invalid_input_gives_one_error_and_creates_no_study(arguments, message):
    make_customer_frame().to_csv("rows.csv", index=False)
    assert message in run_cli("tune", "rows.csv", *arguments, "--json", expect=2).json["error"]
    assert not sealtune.studies()
    assert not Path("mlflow.db").exists()
    assert not list(Path(os.environ["SEALTUNE_LEDGER"]).glob("splits/*"))


def test_a_dry_run_shows_the_columns_and_the_split_and_writes_nothing(tmp_path):
    make_customer_frame().to_csv("rows.csv", index=False)
    preview = run_cli("tune", "rows.csv", "--target", "churned", "--dry-run", "--json").json
    assert (preview["rows"]["test"], set(preview["columns"])) == (200, set(make_customer_frame()))
    assert [path.name for path in tmp_path.rglob("*")] == ["workspace", "rows.csv"]


def test_closed_stdout_is_not_a_storage_error(study):
    with start_cli("status", "churn", "--json") as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_help_defers_heavy_imports_and_telemetry_is_off_by_default():
    code = """
import os, sys, sealtune.cli.app
from sealtune.cli.running import run_command
modules = list(sys.modules)
with run_command(as_json=False):
    print(os.environ["MLFLOW_DISABLE_TELEMETRY"], *modules, file=sys.__stdout__)
"""
    unset = {name: value for name, value in os.environ.items() if name != "MLFLOW_DISABLE_TELEMETRY"}
    disabled, *modules = subprocess.check_output([sys.executable, "-c", code], env=unset, text=True).split()
    assert disabled == "true"
    assert not {"numpy", "pandas", "pydantic", "torch", "mlflow", "optuna"} & set(modules)
    overridden = unset | {"MLFLOW_DISABLE_TELEMETRY": "false"}
    assert subprocess.check_output([sys.executable, "-c", code], env=overridden, text=True).startswith("false")


def test_status_imports_no_library_that_only_other_commands_need(study):
    command = [sys.executable, "-X", "importtime", "-m", "sealtune", "status", study.name]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    module_names = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert module_names & {"optuna", "pandas", "mlflow", "sklearn", "torch"} == {"optuna"}
