"""Tests refits, the ensemble, rules after a resume, and what the summary says about the search."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import sealtune
from sealtune.candidates.candidate import load_candidate
from sealtune.candidates.extra_models import choose_holdout
from sealtune.review.importances import compute_param_importances
from sealtune.review.search_diagnostics import SearchTrend
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.problem import Problem
from support import QUICK, create_client, make_customer_frame, run_cli

FIT_SETTINGS = {"target": "y", "name": "fitted", "folds": 2, "workers": 0, "baselines": False, "prune": False}


def make_drifting_frame(row_count=2000):
    """Return rows whose label depends on `early` at first, and on `late` at the end."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)).round(4), columns=["early", "late"])
    progress = np.linspace(0, 1, row_count)
    risk = (1 - progress) * frame.early + progress * frame.late + 0.2 * rng.normal(size=row_count)
    return frame.assign(day=np.arange(row_count), y=(risk > 0.6).astype(int))


def fit_logistic(params, train, validation):
    return LogisticRegression(C=params.get("C", 1.0)).fit(train.inputs, train.labels)


def record_partitions(train, validation=None):
    with Path("partitions.jsonl").open("a") as file:
        validation_index = [] if validation is None else validation.inputs.index.tolist()
        file.write(json.dumps([train.inputs.index.tolist(), validation_index]) + "\n")


def load_last_partitions():
    return map(set, json.loads(Path("partitions.jsonl").read_text().splitlines()[-1]))


def fit_without_validation(params, train, validation):
    record_partitions(train)
    return fit_logistic(params, train, validation)


def fit_with_validation(params, train, validation):
    try:
        record_partitions(train, validation)
    except Exception:
        record_partitions(train)
    return fit_logistic(params, train, validation)


def build_linear_network(input_shape, n_outputs, dropout, norm):
    return torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(input_shape[0], n_outputs))


class NoisyDataset(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.01 * torch.randn(3), int(self.inputs[index, 0] > 0.5)


def load_digest(study):
    return load_candidate(study.store).model.digest


@pytest.mark.system
@pytest.mark.usefixtures("databases")
def test_refit_champion_has_no_advantage_over_a_newer_challenger():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(12_000, 2)).round(4), columns=["early", "late"])
    frame.loc[:6700, "late"] = 0  # no fold model of either study is trained on a later row, but both refits are
    frame = frame.assign(
        day=frame.index, y=(frame.early + 2 * frame.late + rng.normal(size=len(frame)) > 1).astype(int)
    )
    settings = FIT_SETTINGS | {"fit": fit_logistic, "time": "day", "fresh_test": True}
    champion = sealtune.tune(frame[:10_000], **settings | {"name": "older"})
    champion.test()
    champion.promote("model")
    assert sealtune.tune(frame, **settings | {"name": "newer"}).promote("model").version == 2
    assert create_client().get_model_version_by_alias("model", "champion").version == 2


@pytest.mark.system
@pytest.mark.usefixtures("databases")
def test_time_split_refits_on_all_development_rows_until_disabled():
    frame = make_drifting_frame()
    settings = FIT_SETTINGS | {"fit": fit_without_validation, "time": "day"}
    study = sealtune.tune(frame, **settings)
    training_index, _ = load_last_partitions()
    assert training_index == set(range(study.summary()["rows"]["development"]))
    assert "only the test scores the refit" in repr(study)
    latest = frame[len(training_index) :]
    refit_f1, val_f1, digest = f1_score(latest.y, study.predict(latest).prediction), study.val_f1, load_digest(study)

    study = sealtune.tune(frame, refit=False, **settings)
    assert (study.summary()["refit"], study.val_f1) == (False, val_f1)
    assert f1_score(latest.y, study.predict(latest).prediction) < refit_f1 - 0.03
    assert not sealtune.tune(frame, **settings).summary()["refit"]  # the default applies only to a new study

    study = sealtune.tune(frame, refit=True, **settings)
    assert load_digest(study) == digest
    assert study.test().f1 == pytest.approx(refit_f1)
    assert study.summary()["test"]["model"] == "the refit of trial 0"
    with pytest.raises(sealtune.RefusedError, match="`refit` can no longer change"):
        sealtune.tune(frame, refit=False, **settings)


@pytest.mark.system
@pytest.mark.usefixtures("databases")
def test_fit_function_that_reads_validation_rows_gets_a_holdout_before_the_latest_rows():
    study = sealtune.tune(make_drifting_frame(), fit=fit_with_validation, time="day", **FIT_SETTINGS)
    training_index, validation_index = load_last_partitions()
    row_count = study.summary()["rows"]["development"]
    assert sorted([*training_index, *validation_index]) == list(range(row_count))
    assert 0.09 * row_count <= len(validation_index) <= 0.15 * row_count
    assert max(validation_index) < 0.8 * row_count
    assert study.summary()["members"][0]["refit"]["training_row_count"] == len(training_index)


def test_holdout_leaves_every_class_in_the_training_rows():
    labels = np.zeros(400, int)
    labels[[3, 5, 390]] = 1
    fold = choose_holdout(Problem(labels, 2, np.arange(400) // 20, ()))
    assert labels[fold.train].any()
    assert len(fold.validation)
    assert 399 in fold.train


@pytest.mark.system
@pytest.mark.usefixtures("databases")
def test_refit_of_builtin_network_has_own_target_encodings_and_follows_select():
    frame = make_customer_frame(1500)
    store_ids = np.random.default_rng(0).integers(120, size=len(frame))
    frame = frame.assign(day=np.arange(len(frame)), store=[f"s{index}" for index in store_ids])
    frame.loc[frame.day > 1000, "store"] = "late-" + frame.store  # no fold trains on these levels
    study = sealtune.tune(frame, name="stores", time="day", category=["store"], **QUICK | {"trials": 2})
    candidate = load_candidate(study.store)
    (member,) = candidate.model.members
    encodings = member.preprocessor.config["columns"][-1]["rare_levels"]
    assert all(values[0][0] for level, values in encodings.items() if level.startswith("late-"))
    assert [len(fold.train) for fold in candidate.rows.folds] == [800, 400]
    best_epoch = study.trials.best_epoch[candidate.trial.number]
    assert study.summary()["members"][0]["refit"]["epoch_count"] == round((best_epoch + 1) * 800 / 600)
    assert study.importances.index[0] == "usage"
    study.promote()

    study.select(1 - candidate.trial.number)
    assert load_digest(study) != candidate.model.digest
    with pytest.raises(sealtune.PromotionDeclinedError, match="no better than the champion"):
        study.promote()
    shutil.rmtree(study.store.extra_models.directory)  # as after an interrupted `tune`
    with pytest.raises(sealtune.SealtuneError, match="has not been trained yet"):
        study.predict(frame)
    assert study.test().f1 > 0.4


@pytest.mark.system
@pytest.mark.usefixtures("databases")
def test_refit_of_own_network_requires_the_augmented_dataset():
    settings = {"name": "noisy", "trials": 2, "folds": 1, "max_epochs": 3, "workers": 0, "space": {"norm": "none"}}
    dataset = NoisyDataset()
    clean = torch.utils.data.TensorDataset(dataset.inputs, (dataset.inputs[:, 0] > 0.5).long())
    study = sealtune.tune(dataset, eval_dataset=clean, network=build_linear_network, refit=True, **settings)
    other_trial = 1 - study.summary()["trial"]
    with pytest.raises(sealtune.InputError, match="needs its Dataset"):
        sealtune.Study("noisy").select(other_trial)
    assert study.summary()["trial"] != other_trial
    assert study.select(other_trial)["members"][0]["refit"]["epoch_count"] <= 3
    assert len(study.predict(dataset)) == 400
    assert [type(module) for module in study.load_models()] == [torch.nn.Sequential]


@pytest.mark.system
@pytest.mark.usefixtures("databases")
def test_refit_of_own_network_on_a_table_passes_the_reproduction_check_with_target_encodings():
    frame = make_drifting_frame(1000)
    frame["store"] = [f"s{index}" for index in np.random.default_rng(0).integers(90, size=len(frame))]
    settings = {"trials": 1, "max_epochs": 3, "space": {"norm": "none"}, "category": ["store"], "time": "day"}
    study = sealtune.tune(frame, network=build_linear_network, **settings, **FIT_SETTINGS)
    (member,) = load_candidate(study.store).model.members
    assert member.validation_fold is None
    assert {len(values) for values in member.preprocessor.config["columns"][-1]["rare_levels"].values()} == {1}
    assert len(study.predict(frame)) == len(frame)


@pytest.mark.system
def test_ensemble_averages_the_logits_of_its_trials(study):
    rows = make_customer_frame(20, seed=1)
    preview = study.summary()
    member_logits = []
    for trial in range(4):
        candidate = load_candidate(study.store, study.store.load_selection().model_copy(update={"trial": trial}))
        member_logits.append(Predictor(candidate.model).predict_logits(rows))
    with pytest.raises(sealtune.InputError, match="excludes `trial=1`"):
        study.select(1, ensemble=True)

    summary = study.select(ensemble=True)
    assert [member["weight"] for member in summary["members"]] == [0.25] * 4
    assert summary["val_f1"] == preview["ensemble"]["val_f1"]
    assert summary["ensemble"]["best_trial_val_f1"] == preview["val_f1"]
    model = load_candidate(study.store).model
    assert Predictor(model).predict_logits(rows) == pytest.approx(np.mean(member_logits, axis=0), abs=1e-5)
    assert "torch" not in model.packages


@pytest.mark.system
@pytest.mark.usefixtures("databases")
@pytest.mark.parametrize("refit", [False, True])
def test_ensemble_with_trees_is_tested_promoted_and_served(refit):
    settings = QUICK | {"trials": 2, "baselines": True, "refit": refit}
    study = sealtune.tune(make_customer_frame(), name="mixed", **settings)
    preview = study.summary()["ensemble"]
    assert load_candidate(study.store).model.packages == ["numpy", "pandas", "safetensors"]
    summary = run_cli("select", "mixed", "--ensemble", "--json").json
    assert [member["weight"] for member in summary["members"]] == [0.375, 0.375, 0.25]
    assert summary["members"][-1]["baseline"] == "trees"
    assert summary["val_f1"] == preview["val_f1"]
    assert len(study.select(min_recall=0.9)["members"]) == 3

    study.test()
    assert "and boosted trees of study 'mixed'" in repr(study)
    promotion = study.promote()
    assert promotion.tested
    rows = make_customer_frame(30, seed=1)
    location = create_client().get_model_version_download_uri("mixed", promotion.version)
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(location).predict(rows), study.predict(rows))
    assert len(study.select()["members"]) == 1
    assert study.summary()["changed_since_test"]


def fit_by_quality(params, train, validation):
    """Fit on the informative column only if `quality` is "high"."""
    return LogisticRegression().fit(train.inputs[["late" if params["quality"] == "high" else "noise"]], train.labels)


@pytest.mark.system
@pytest.mark.usefixtures("databases")
@pytest.mark.parametrize(("trial", "expected_quality"), [(None, "high"), (0, "low")])
def test_rule_follows_the_best_trial_after_resume_unless_trial_is_given(trial, expected_quality):
    frame = make_drifting_frame().rename(columns={"day": "noise"}).assign(noise=lambda rows: np.sin(rows.noise))
    settings = FIT_SETTINGS | {"fit": fit_by_quality, "space": {"quality": ["low", "high"], "idle": (0.0, 1.0)}}
    study = sealtune.tune(frame, trials=1, **settings)
    assert study.params["quality"] == "low"
    threshold = study.select(trial, min_recall=0.8)["threshold"]
    summary = sealtune.tune(frame, trials=8, **settings).summary()
    assert summary["params"]["quality"] == expected_quality
    assert (summary["threshold"] == threshold) == (trial == 0)
    assert 0.8 <= summary["val_recall"] < 0.85


def test_earlier_trial_remains_if_the_best_one_cannot_satisfy_the_rule(study):
    best = study.summary()["trial"]
    earlier = (best + 1) % 4
    selection = load_candidate(study.store).selection.model_dump()
    selection |= {"rule": {"min_precision": 1.1}, "threshold": 0.9, "threshold_trials": [earlier]}
    (study.store.path / "selection.json").write_text(json.dumps(selection))
    assert (study.summary()["trial"], study.summary()["threshold"]) == (earlier, pytest.approx(0.9))
    assert f"With trial {best}, the best by F1, no threshold gives" in repr(study)


@pytest.mark.parametrize(
    ("qualities", "choice_count", "expected"),
    [
        ("01010101", 9, False),
        ("00001111", 9, True),
        ("00001111", 8, False),
        ("11110000", 9, False),
        ("01", 9, None),
    ],
)
def test_more_trials_help_only_if_the_second_half_improved_and_params_remain(study, qualities, choice_count, expected):
    stored = study.store.trials
    outputs = stored.load_outputs(0)
    shuffled = replace(outputs, logits=np.random.default_rng(0).permutation(outputs.logits))
    stored.load_outputs = lambda number: outputs if qualities[number] == "1" else shuffled
    distributions = {"choice": CategoricalDistribution(range(choice_count))}
    trials = []
    for number, quality in enumerate(qualities):
        value = int(quality) + number / 100
        trials.append(optuna.trial.create_trial(value=value, params={"choice": number}, distributions=distributions))
        trials[-1].number = number
    assert SearchTrend.from_trials(study.store, trials).may_improve is expected


def make_trials(rng, compute_score):
    """Return 24 trials of eight numbers and a choice. `depth` exists only where `kind` is "deep"."""
    trials = []
    for _ in range(24):
        params = {f"x{index}": rng.random() for index in range(8)} | {"kind": str(rng.choice(["flat", "deep"]))}
        if params["kind"] == "deep":
            params["depth"] = rng.random()
        distributions = dict.fromkeys(params, FloatDistribution(0, 1))
        distributions["kind"] = CategoricalDistribution(["flat", "deep"])
        value = compute_score(params) + 0.01 * rng.normal()
        trials.append(optuna.trial.create_trial(value=value, params=params, distributions=distributions))
    return trials


def test_importances_of_noise_are_reported_in_few_studies():
    rng = np.random.default_rng(0)
    reported_count = sum(bool(compute_param_importances(make_trials(rng, lambda _: 0.5))) for _ in range(40))
    assert reported_count <= 5  # 2 are expected, and 16 without the correction for 10 parameters


@pytest.mark.parametrize("name", ["x3", "depth"])
def test_importance_is_reported_for_the_parameter_that_determines_the_score(name):
    importances = compute_param_importances(make_trials(np.random.default_rng(0), lambda params: params.get(name, 0.5)))
    assert list(importances) == [name]
    assert importances[name] > 0.7
