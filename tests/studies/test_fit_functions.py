"""Studies of a fit function, from tuning to serving."""

import hashlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import own_models
import sealtune
from sealtune.candidates import reproduction
from sealtune.candidates.candidate import load_candidate
from sealtune.storage.upgrades import _compute_bytecode_digest
from sealtune.tracking import prediction_code
from support import QUICK, assert_stores_agree, create_client, find_runs, make_customer_frame, run_cli

pytestmark = pytest.mark.usefixtures("databases")
SETTINGS = {"target": "churned", "name": "s", "trials": 2, "folds": 2, "workers": 0, "baselines": False}


def make_frame_with_notes(n=1000, seed=0):
    """Return customers with a free-text `note` column that predicts the target."""
    frame, rng = make_customer_frame(n, seed), np.random.default_rng(seed)
    sentiment = np.where((frame.churned == "yes") ^ (rng.random(n) < 0.03), "angry", "pleased")
    return frame.assign(note=[f"Was {word} in call {rng.integers(10**6)}" for word in sentiment])


def fit_xgboost(params, train, validation):
    import xgboost

    model = xgboost.XGBClassifier(**params, enable_categorical=True, early_stopping_rounds=5)
    return model.fit(train.inputs, train.labels, eval_set=[(validation.inputs, validation.labels)], verbose=False)


def fit_booster_on_matrix(params, train, validation):
    import xgboost

    return xgboost.train({"objective": "binary:logistic", "max_depth": 2}, xgboost.DMatrix(train.matrix, train.labels))


def make_system_param(*values):
    return pytest.param(*values, marks=pytest.mark.system)


@pytest.mark.system
@pytest.mark.parametrize(
    ("fit", "space", "make_rows", "package"),
    [
        (own_models.fit_boosting, own_models.BOOSTING, make_customer_frame, "lightgbm"),
        (own_models.fit_words, own_models.WORDS, make_frame_with_notes, "skops"),
        (own_models.fit_focal, own_models.FOCAL, make_customer_frame, "torch"),
        (fit_xgboost, {"max_depth": (2, 4)}, make_customer_frame, "xgboost"),
        (fit_booster_on_matrix, {"unused": (1, 2)}, make_customer_frame, "xgboost"),
        ("trees", {}, make_customer_frame, "scikit-learn"),
    ],
    ids=["lightgbm", "tf-idf", "torch", "xgboost", "matrix", "builtin"],
)
def test_model_is_tuned_tested_promoted_and_loaded_without_user_code(fit, space, make_rows, package):
    study = sealtune.tune(make_rows(), fit=fit, space=space, **SETTINGS | {"workers": 1})
    assert set(space) <= set(study.params)
    assert_stores_agree("s", 2)
    assert study.test().f1 > 0.55
    assert "Leaderboard" in study.report().read_text()
    study.promote()
    assert package in next(Path("mlruns/s").glob("**/requirements.txt")).read_text()
    new = make_rows(300, seed=1)
    new.loc[0, "plan"] = "never seen"
    new.to_csv("new.csv", index=False)
    code = """
import sys
sys.modules.update(dict.fromkeys(["sealtune", "sealtune_objectives", "own_models"]))
import mlflow, pandas
print(*mlflow.pyfunc.load_model("models:/s@champion").predict(pandas.read_csv("new.csv")).probability_yes)
"""
    standalone_probabilities = list(
        map(float, subprocess.check_output([sys.executable, "-c", code], text=True).split())
    )
    assert standalone_probabilities == pytest.approx(study.predict(new).probability_yes.tolist(), abs=1e-5)
    if fit in (own_models.fit_boosting, own_models.fit_focal):
        assert len(create_client().get_metric_history(find_runs("s")[0].info.run_id, "epoch/val_loss")) > 10


@pytest.mark.system
def test_fit_receives_only_typed_development_rows_and_user_code_requires_pickle(tmp_path):
    def mutate_rows(rows):
        rows["usage"] += 5
        return rows[["usage"]]

    def fit(params, train, validation):
        for fold_data in (train, validation):
            fold_data.inputs.to_parquet(tmp_path / f"seen-{fold_data.inputs.income.iloc[0]}.parquet")
        return make_pipeline(FunctionTransformer(mutate_rows), LogisticRegression()).fit(train.inputs, train.labels)

    frame = make_frame_with_notes().assign(joined=pd.date_range("2020-01-01", periods=1000).astype(str))
    with pytest.raises(sealtune.InputError, match=r"user-defined code.*`pickle=True`"):
        sealtune.tune(frame, fit=fit, **SETTINGS)
    study = sealtune.tune(frame, fit=fit, pickle=True, **SETTINGS)
    seen = pd.concat(map(pd.read_parquet, tmp_path.glob("seen-*")))
    assert [str(seen[name].dtype) for name in ("age", "plan", "note", "joined")] == [
        "float64",
        "category",
        "str",
        "datetime64[us]",
    ]
    assert set(seen.income) == set(study.store.load_development_frame().income)
    assert f1_score(frame.churned, sealtune.predict(study.promote().uri, frame).prediction, pos_label="yes") > 0.5


@pytest.mark.system
def test_cli_reports_traceback_resumes_and_challenges_a_network(study):
    source = """
from sklearn.ensemble import HistGradientBoostingClassifier
def fit(params, train, validation):
    model = HistGradientBoostingClassifier(max_depth=params["depth"], max_iter={})
    return model.fit(train.inputs, train.labels)
"""
    Path("study.toml").write_text("[space]\ndepth = {low = 1, high = 9}\n")
    tune = ("tune", "churn.csv", "--target", "churned", "--name", "s", "--fit", "mine:fit", "--config", "study.toml")
    Path("mine.py").write_text(source.format("1 // 0"))
    failed = subprocess.run([sys.executable, "-m", "sealtune", *tune], capture_output=True, text=True)
    assert failed.returncode == 2
    assert 'mine.py", line 4, in fit' in failed.stderr
    assert "fitting.py" not in failed.stderr
    assert "preflight.py" not in failed.stderr
    assert [remaining.name for remaining in sealtune.studies()] == ["churn"]

    Path("mine.py").write_text(source.format(2))
    run_cli(*tune, "--trials", 6, "--workers", 2)
    assert set(run_cli(*tune, "--trials", 8, "--json").json["baselines"]) == {"linear", "trees"}
    assert_stores_agree("s", 8)
    Path("mine.py").write_text(source.format(300))
    assert "your code changed in 'fit'" in run_cli(*tune, "--trials", 9, expect=2).stderr
    Path("mine.py").unlink()
    study.promote()
    assert "F1" in run_cli("promote", "s", "--model", "churn", expect=4).stderr


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda *_: "a model", "returned str, which has no predict_proba"),
        make_system_param(lambda _, train, __: LogisticRegression().fit(train.inputs, train.labels), "Traceback"),
    ],
)
def test_unusable_fit_function_fails_before_the_search(fit, message):
    with pytest.raises(sealtune.InputError, match=message):
        sealtune.tune(make_customer_frame(), fit=fit, **SETTINGS)
    assert not sealtune.studies()


def fit_on_usage(params, train, validation):
    return LogisticRegression().fit(train.inputs[["usage"]], train.labels)


@pytest.mark.system
def test_fit_receives_the_index_of_the_frame():
    frame = make_customer_frame(400).set_axis([f"customer {number}" for number in range(400, 0, -1)])
    frame.iloc[3, frame.columns.get_loc("churned")] = None  # an unlabeled row shifts the positions

    def fit(params, train, validation):
        for inputs in (train.inputs, validation.inputs):
            np.testing.assert_allclose(inputs["usage"], frame.loc[inputs.index, "usage"])
        return fit_on_usage(params, train, validation)

    study = sealtune.tune(frame, fit=fit, **SETTINGS | {"trials": 1})
    assert list(study.trials.state) == ["COMPLETE"]


@pytest.mark.system
def test_model_that_fails_the_reproduction_check_is_neither_logged_nor_used():
    class ShiftedClassifier(LogisticRegression):
        """Loses its intercept in storage, except with the params of the preflight check."""

        def __getstate__(self):
            return vars(self) | ({"intercept_": self.intercept_ + 3} if self.C == 2 else {})

    def fit(params, train, validation):
        strength = 2 if train.seed else 1
        return ShiftedClassifier(C=strength).fit(train.inputs[["usage"]], train.labels)

    frame = make_customer_frame(400)
    frame.to_csv("new.csv", index=False)
    for step in (
        lambda: sealtune.tune(frame, fit=fit, pickle=True, **SETTINGS | {"trials": 1}),
        lambda: sealtune.predict("s", frame),
        lambda: sealtune.Study("s").predict(frame),
    ):
        with pytest.raises(sealtune.SealtuneError, match="does not reproduce its validation predictions"):
            step()
    assert "does not reproduce" in run_cli("predict", "s", "new.csv", expect=1).stderr
    client = create_client()
    assert not client.search_logged_models([client.get_experiment_by_name("s").experiment_id])


def test_predict_does_not_repeat_a_passed_reproduction_check(study, monkeypatch):
    monkeypatch.setattr(reproduction, "check_reproduction", lambda *_: pytest.fail("the check was repeated"))
    assert len(study.predict(make_customer_frame(5))) == 5


def test_digest_survives_an_upgrade_and_covers_the_logged_code(study, monkeypatch):
    digest = load_candidate(study.store).model.digest
    monkeypatch.setattr(prediction_code, "_read_installed_sources", lambda: {"predictor.py": "upgraded"})
    assert load_candidate(study.store).model.digest == digest
    uri = study.promote().uri
    (requirements,) = Path("mlruns").rglob("requirements.txt")
    for name in ("model_entry.py", "artifacts/predictor/code/network.py"):
        path = requirements.parent / name
        source = path.read_text()
        path.write_text(source + "# edited\n")
        with pytest.raises(sealtune.SealtuneError, match="have changed since it was promoted"):
            sealtune.predict(uri, "churn.csv")
        with pytest.raises(sealtune.SealtuneError, match="do not match the study's"):
            study.test()
        path.write_text(source)


@pytest.mark.system
def test_baselines_use_the_study_folds_and_can_be_disabled():
    frame = make_customer_frame().assign(day=np.datetime64("2024-01-01") + np.arange(1000) % 300)
    frame.loc[0, "income"], frame.loc[1, "day"] = np.inf, None
    study = sealtune.tune(frame, name="s", **QUICK | {"trials": 1, "baselines": False})
    assert not study.summary()["baselines"]
    study = sealtune.tune(frame, name="s", **QUICK | {"trials": 1, "baselines": True})
    labels = load_candidate(study.store).predictions.labels
    for name, arrays in study.store.load_baselines().items():
        f1 = f1_score(labels, (arrays.logits + arrays.offsets).argmax(axis=1))
        assert study.summary()["baselines"][name]["val_f1"] == pytest.approx(f1)
        assert 0.55 < f1 < 0.8
    assert set(study.summary()["baselines"]) == {"linear", "trees"}


def test_code_digest_is_unchanged_from_stored_studies():
    """Studies store the digest and compare it on resume, so the hashed text must not change."""

    def fit(params, train, validation, strength=1):
        return strength

    code = fit.__code__
    hashed = repr(((code.co_code, code.co_names, list(code.co_consts)), [1]))
    assert _compute_bytecode_digest(fit) == hashlib.sha256(hashed.encode()).hexdigest()[:16]


def test_code_digest_depends_on_code_and_bound_values():
    def make_fit_function(strength):
        return lambda params, train, validation, more=1: strength

    functions = [
        make_fit_function(1),
        make_fit_function(2),
        partial(make_fit_function(1), more=2),
        partial(make_fit_function(1), more=3),
        lambda *_: 1,
    ]
    assert len({_compute_bytecode_digest(function) for function in functions}) == len(functions)
    assert _compute_bytecode_digest(make_fit_function(1)) == _compute_bytecode_digest(make_fit_function(1))
