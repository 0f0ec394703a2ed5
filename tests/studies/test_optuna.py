"""Whole studies with Optuna's parts."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

import sealtune
from support import QUICK, assert_stores_agree, find_runs, make_customer_frame, run_cli

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("databases")]

PREEMPTED_SCRIPT = """
import os, signal, sys, optuna, sealtune
from pathlib import Path
from sklearn.linear_model import LogisticRegression

def fit(params, train, validation):
    checkpoint = Path(train.checkpoint_directory, "started")
    with open(os.environ["FIT_LOG"], "a") as log:
        print(params["C"], train.labels.sum(), train.seed, checkpoint.exists(), file=log)
    checkpoint.touch()
    if len(Path(os.environ["FIT_LOG"]).read_text().splitlines()) == int(os.environ["KILL_POINT"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return LogisticRegression(C=params["C"]).fit(train.inputs[["usage", "calls"]].fillna(0), train.labels)

space = {"C": optuna.distributions.FloatDistribution(1e-4, 1, log=True)}
sealtune.tune("s.csv", target="churned", name=sys.argv[1], fit=fit, space=space, trials=7, folds=2, workers=0,
              sampler=optuna.samplers.TPESampler(seed=1, n_startup_trials=2), baselines=False)
"""


def tune_study(**changes):
    return sealtune.tune(make_customer_frame(), name="s", **QUICK | changes)


def build_network(input_shape, n_outputs, dropout, norm, kind, width=None):
    assert (width is None) == (kind == "linear")
    if kind == "linear":
        return torch.nn.Linear(input_shape[0], n_outputs)
    return torch.nn.Sequential(torch.nn.Linear(input_shape[0], width), torch.nn.Linear(width, n_outputs))


def make_space(max_exponent):
    def suggest_params(trial):
        params = {"kind": trial.suggest_categorical("kind", ["linear", "deep"]), "learning_rate": 0.02}
        if params["kind"] == "deep":
            params["width"] = 2 ** trial.suggest_int("exponent", 2, max_exponent)
        return params

    return suggest_params


def test_conditional_space_is_resumed_reported_compared_and_tested(tmp_path):
    settings = {"network": build_network, "hidden": None, "max_epochs": 2}
    tune_study(space=make_space(3), trials=2, **settings)
    with pytest.raises(sealtune.InputError, match=r"space.exponent was \(2, 3\) and is now \(2, 5\)"):
        tune_study(space=make_space(5), trials=9, **settings)
    study = tune_study(space=make_space(3), trials=9, **settings)
    assert study.trials.exponent.fillna(0).sort_values().tolist() == [0, 2, 3]
    assert_stores_agree("s", 3)
    for number in range(3):
        study.select(trial=number)
        assert "<th>Exponent</th>" in study.report(tmp_path / "report.html").read_text()
    other = sealtune.tune(make_customer_frame(), name="other", **QUICK | {"trials": 1})
    assert "make_space" in json.dumps(sealtune.compare(study, other))
    assert "exponent" in run_cli("status", "s").stdout
    study.test()
    assert len(tune_study(space=make_space(3), trials=9, **settings).trials) == 3  # the script can be run again


def test_pruner_stops_the_built_in_network_within_a_holdout_and_enqueued_trials_run_once():
    settings = {"folds": 1, "prune": True, "enqueue": [{"dropout": 0.2}]}
    study = tune_study(pruner=optuna.pruners.ThresholdPruner(lower=2, n_warmup_steps=1), trials=3, **settings)
    assert study.trials.state.tolist() == ["COMPLETE", "PRUNED", "PRUNED"]
    assert study.trials.epochs_trained.tolist()[1:] == [2, 2]
    assert study.trials.first_fold_f1[0] == study.val_f1
    assert "epoch/val_f1" in find_runs("s")[1].data.metrics
    study.optuna_study.enqueue_trial({"dropout": 0.125})
    study = tune_study(trials=5, callbacks=[lambda study, trial: study.set_user_attr("seen", True)], **settings)
    assert [study.trials.dropout.tolist().count(value) for value in (0.2, 0.125)] == [1, 1]
    assert study.optuna_study.best_value == study.val_f1
    assert study.optuna_study.user_attrs["seen"]
    assert_stores_agree("s", 5)


def test_study_killed_inside_a_fold_ends_as_an_uninterrupted_one(databases, monkeypatch):
    make_customer_frame().to_csv("s.csv", index=False)
    Path("script.py").write_text(PREEMPTED_SCRIPT)

    def run_script(name, kill_point):
        monkeypatch.setenv("FIT_LOG", f"{name}.log")
        monkeypatch.setenv("KILL_POINT", str(kill_point))
        return subprocess.run([sys.executable, "script.py", name]).returncode

    assert [run_script("whole", 0), run_script("killed", 7), run_script("killed", 0)] == [0, -signal.SIGKILL, 0]
    pd.testing.assert_frame_equal(sealtune.Study("killed").trials, sealtune.Study("whole").trials)
    expected, actual = (Path(f"{name}.log").read_text().splitlines() for name in ("whole", "killed"))
    assert actual == [*expected[:7], expected[6].replace("False", "True"), *expected[7:]]
    assert_stores_agree("killed", 7)
    assert not list(Path(".sealtune/studies").glob("*/checkpoints"))


def fit_tree(params, train, validation):
    return DecisionTreeClassifier(max_depth=params["depth"], random_state=0).fit(train.matrix, train.labels)


def suggest_shallow_tree(trial):
    depth = trial.suggest_int("depth", 1, 7)
    trial.set_constraint("max_depth", depth - 2)
    return {"depth": depth}


def test_only_feasible_trials_are_chosen(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(2000, 4)).astype("float32")
    data = inputs, (inputs.sum(axis=1) > 1).astype(int)
    settings = {"name": "s", "fit": fit_tree, "space": suggest_shallow_tree, "folds": 1, "workers": 0}
    with pytest.raises(sealtune.SealtuneError, match="no complete trial satisfies its constraints"):
        sealtune.tune(data, trials=1, **settings)
    assert "no complete trial satisfies" in run_cli("status", "s").stdout

    study = sealtune.tune(data, trials=3, enqueue=[{"depth": 1}, {"depth": 2}], **settings)
    summary = study.summary()
    assert study.trials.val_f1.idxmax() == 0
    assert study.params == study.optuna_study.best_params
    assert {entry["trial"] for entry in summary["leaderboard"]} == {1, 2}
    assert summary["beats_default"] is None
    assert "excludes 1 complete trial with a violated constraint" in study.report(tmp_path / "r.html").read_text()
    assert {member["trial"] for member in study.select(ensemble=True)["members"]} == {1, 2}
    study.select(trial=0)
    assert "The selected trial violates its constraints" in str(study)
