"""`seal`: the guard for a model that is trained elsewhere."""

import json
from pathlib import Path

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import LabelEncoder, StandardScaler

import sealtune
from sealtune.cli.views import build_test_view
from sealtune.data.labels import find_classes
from sealtune.storage.claims import Claim
from support import QUICK, create_client, find_runs, make_customer_frame, run_cli

pytestmark = pytest.mark.usefixtures("databases")
FRAME = make_customer_frame().set_axis([f"c{n}" for n in range(1000)])
COLUMNS = ["usage", "calls"]


def fit_model(split, labels=None):
    rows = split.development
    return LogisticRegression().fit(rows[COLUMNS], rows.churned if labels is None else labels)


def test_external_model_is_scored_once_on_the_sealed_rows():
    split = sealtune.seal(FRAME, target="churned", name="s", slices=["plan"])
    rows = split.development
    assert rows.equals(FRAME[FRAME.index.isin(rows.index)])
    assert len(cross_val_predict(LogisticRegression(), rows[COLUMNS], rows.churned, cv=split.folds)) == 800
    model, sealed = fit_model(split), FRAME.drop(rows.index)
    result = split.test(model, threshold=0.3)
    assert result.f1 == pytest.approx(
        f1_score(sealed.churned == "yes", model.predict_proba(sealed[COLUMNS])[:, 1] > 0.3)
    )
    assert sum(part.rows for part in result.slices["plan"].values()) == 200
    for reopened in (sealtune.seal(FRAME, target="churned", name=name) for name in ("s", "t")):
        with pytest.raises(sealtune.RefusedError) as refusal:
            reopened.test(model)
        assert refusal.value.earlier.result == result
    assert not sealtune.tune(FRAME, name="net", **QUICK | {"trials": 1}).summary()["test_available"]
    assert f"{result.f1:.3f}" in run_cli("status").stdout
    assert find_runs("s", "study")[0].data.metrics["test_f1"] == result.f1


def test_folds_keep_groups_and_a_reordered_table_is_rejected():
    frame = FRAME.assign(shop=np.arange(1000) % 50)
    split = sealtune.seal(frame, target="churned", group="shop", drop="age")
    shops = split.development.shop.to_numpy()
    assert all(not set(shops[train]) & set(shops[validation]) for train, validation in split.folds)
    assert "age" not in split.development
    with pytest.raises(sealtune.InputError, match="another order"):
        sealtune.seal(frame[::-1], target="churned", group="shop", drop="age")
    with pytest.raises(sealtune.InputError, match=r"no setting 'trials'\. Only `tune` takes it"):
        sealtune.seal(frame, target="churned", trials=3)


def test_invalid_model_does_not_spend_the_test():
    split = sealtune.seal(FRAME, target="churned")
    for model, message in [
        (object(), "predict_proba"),
        (LogisticRegression(), "NotFittedError.*\n.*still sealed"),
        (
            fit_model(split, (split.development.churned == "no").astype(int)),
            r"another order. If they are for \['yes', 'no'\]",
        ),
    ]:
        with pytest.raises(sealtune.InputError, match=message):
            split.test(model)
    assert split.test(fit_model(split, split.development.churned == "yes")).roc_auc > 0.8


def test_the_positive_class_need_not_sort_last():
    frame = FRAME.assign(churned=FRAME.churned.map({"yes": "bad", "no": "good"}))
    split = sealtune.seal(frame, target="churned")
    assert split.test(fit_model(split)).roc_auc > 0.8


def test_logged_model_is_scored_by_uri_at_its_threshold(study):
    split = sealtune.seal("churn.csv", target="churned", name="s")
    sealed = make_customer_frame().drop(split.development.index)
    expected = f1_score(sealed.churned, study.predict(sealed).prediction, pos_label="yes")
    assert split.test(study.promote().uri).f1 == pytest.approx(expected)


@pytest.mark.system
def test_logged_model_keeps_its_threshold_when_the_positive_class_differs(study):
    study.select(threshold=0.1)
    split = sealtune.seal("churn.csv", target="churned", name="s", positive="no")
    sealed = make_customer_frame().drop(split.development.index)
    expected = f1_score(sealed.churned, study.predict(sealed).prediction, pos_label="no")
    assert split.test(study.promote().uri).f1 == pytest.approx(expected)


@pytest.mark.system
def test_a_model_of_another_flavor_is_scored_by_its_uri(monkeypatch):
    split = sealtune.seal(FRAME, target="churned")
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", create_client().tracking_uri)
    mlflow.set_experiment("user")
    with mlflow.start_run():
        uri = mlflow.sklearn.log_model(fit_model(split), name="model", pip_requirements=["scikit-learn"]).model_uri
    assert split.test(uri, threshold=0.3).f1 > 0.5


def test_class_codes_in_another_order_require_classes():
    frame = FRAME.assign(churned=pd.cut(FRAME.usage, [-9, -0.5, 0.8, 9], labels=["low", "mid", "high"]))
    split = sealtune.seal(frame, target="churned")
    model = fit_model(split, split.development.churned.cat.codes)
    with pytest.raises(sealtune.InputError, match=r"\['low', 'mid', 'high'\], pass that as `classes`"):
        split.test(model)
    assert split.test(model, classes=["low", "mid", "high"]).f1 > 0.9


def test_provided_test_data_is_aligned_to_the_main_frames_columns_and_categories():
    main = FRAME.rename(columns={"usage": "my usage", "age": 7}).astype({"plan": "category"})
    test = (
        make_customer_frame(300, seed=1)
        .rename(columns={"usage": "MY USAGE", "age": 7})
        .replace({"plan": {"max": "new"}})
    )
    split = sealtune.seal(main, target="churned", test_data=test, drop=["7"])
    assert split.development.dtypes.equals(main.drop(columns=7).dtypes)
    rows = lightgbm.Dataset(split.development[["plan", "my usage"]], split.development.churned == "yes")
    assert split.test(lightgbm.train({"objective": "binary", "verbose": -1}, rows, 20)).roc_auc > 0.8


def test_failure_on_a_sealed_row_does_not_spend_the_test():
    split = sealtune.seal(FRAME, target="churned", test_data=make_customer_frame(300, seed=1).assign(calls=np.nan))
    with pytest.raises(sealtune.InputError, match=r"(?s)cannot predict every sealed row.*NaN.*still sealed"):
        split.test(fit_model(split))
    assert split.test(LogisticRegression().fit(split.development[["usage"]], split.development.churned)).rows == 300


def test_columns_that_differ_in_case_stay_distinct():
    frame = FRAME.rename(columns={"churned": "y", "age": "x"}).assign(X=FRAME.income, Y=FRAME.usage)
    split = sealtune.seal(frame, target="y", drop="x")
    assert list(split.development) == list(frame.columns.drop("x"))
    model = LogisticRegression().fit(split.development[["Y"]], split.development.y)
    assert split.test(model).roc_auc > 0.8


def test_config_file_sets_the_split_name():
    Path("split.toml").write_text('target = "churned"\nname = "named"\n')
    assert sealtune.seal(FRAME, config="split.toml").name == "named"
    assert sealtune.seal(FRAME, target="churned", name=None).name == "split"


def test_slice_column_may_contain_infinity():
    test = make_customer_frame(300, seed=1)
    test.loc[:1, "income"] = [np.inf, -np.inf]
    split = sealtune.seal(FRAME, target="churned", test_data=test, slices=["income"])
    quartiles = split.test(fit_model(split)).slices["income"]
    assert [part.rows for part in quartiles.values()] == [75] * 4


def test_group_may_be_the_index():
    frame = FRAME.set_axis(pd.Index(np.arange(1000) % 50, name="shop"))
    split = sealtune.seal(frame, target="churned", group="shop")
    assert split.development.equals(frame[frame.index.isin(split.development.index)])
    assert split.test(fit_model(split)).rows == 1000 - len(split.development)


def test_tuned_threshold_inside_a_pipeline_is_used():
    split = sealtune.seal(FRAME, target="churned")
    classifier = FixedThresholdClassifier(LogisticRegression(), threshold=0.1)
    model = make_pipeline(StandardScaler(), classifier).fit(split.development[COLUMNS], split.development.churned)
    sealed = FRAME.drop(split.development.index)
    assert split.test(model).confusion == confusion_matrix(sealed.churned, model.predict(sealed[COLUMNS])).tolist()


def test_class_codes_of_a_weak_model_are_not_guessed():
    is_bad = FRAME.usage + np.random.default_rng(0).normal(0, 3, 1000) > 1
    frame = FRAME.assign(churned=np.where(is_bad, "bad", "good"))
    split = sealtune.seal(frame, target="churned")
    codes = LabelEncoder().fit_transform(split.development.churned)
    model = fit_model(split, codes)
    with pytest.raises(sealtune.InputError, match=r"\['bad', 'good'\], pass that as `classes`"):
        split.test(model)
    with pytest.raises(sealtune.InputError, match="do not determine the order"):
        split.test(GaussianNB(priors=[0.5, 0.5]).fit(split.development[["age"]], 1 - codes))
    sealed = frame.drop(split.development.index)
    expected = roc_auc_score(sealed.churned == "bad", model.predict_proba(sealed[COLUMNS])[:, 0])
    assert split.test(model, classes=["bad", "good"]).roc_auc == pytest.approx(expected)


def test_labels_that_differ_in_case_stay_distinct():
    frame = FRAME.assign(churned=FRAME.churned.map({"yes": "X", "no": "x"}))
    split = sealtune.seal(frame, target="churned")
    model, sealed = fit_model(split), frame.drop(split.development.index)
    expected = roc_auc_score(sealed.churned == "X", model.predict_proba(sealed[COLUMNS])[:, 0])
    assert split.test(model).roc_auc == pytest.approx(expected)


def test_constant_predictions_do_not_spend_the_test():
    split = sealtune.seal(FRAME.assign(usage=FRAME.usage + 100), target="churned")
    rows = split.development
    with pytest.raises(sealtune.InputError, match=r"predicts 'yes' for all 800.*preprocessing"):
        split.test(LogisticRegression().fit(rows[COLUMNS] - [100, 0], rows.churned))
    with pytest.raises(sealtune.InputError, match=r"predicts 'no' for all 800.*`threshold`"):
        split.test(LogisticRegression(C=1e-4).fit(rows[COLUMNS], rows.churned))
    assert split.test(fit_model(split)).rows == 200


@pytest.mark.parametrize("dtype", [int, bool])
def test_label_one_in_over_two_thirds_of_the_rows_requires_positive(dtype):
    frame = FRAME.assign(churned=(FRAME.churned == "no").astype(dtype))
    with pytest.raises(sealtune.InputError, match=f"`positive={dtype(0)}`.*`positive={dtype(1)}`"):
        sealtune.seal(frame, target="churned")
    split = sealtune.seal(frame, target="churned", positive=dtype(1))
    model, sealed = fit_model(split), frame.drop(split.development.index)
    result = split.test(model, threshold=0.3)
    assert result.f1 == pytest.approx(f1_score(sealed.churned, model.predict_proba(sealed[COLUMNS])[:, 1] > 0.3))


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (False, True), ("FALSE", "TRUE"), (0.0, 1.0)])
@pytest.mark.parametrize("one_count", [20, 54, 66])
def test_label_one_is_positive_although_it_is_not_the_rarer(labels, one_count):
    column = pd.Series([labels[1]] * one_count + [labels[0]] * (100 - one_count))
    assert [label["value"] for label in find_classes(column, None, is_declared=False)] == list(labels)


def test_reopened_split_keeps_free_text_as_a_feature():
    notes = [f"call {number} ended with {label}" for number, label in enumerate(FRAME.churned)]
    frame = FRAME[["churned"]].assign(note=notes)
    sealtune.seal(frame, target="churned")
    split = sealtune.seal(frame, target="churned")
    model = make_pipeline(make_column_transformer((CountVectorizer(), "note")), LogisticRegression())
    assert split.test(model.fit(split.development[["note"]], split.development.churned)).f1 == 1


@pytest.mark.system
def test_undefined_slice_metrics_are_none_in_every_output():
    is_positive = FRAME.churned == "yes"
    segment = np.select([FRAME.usage > 0, is_positive, FRAME.usage < -1], ["mixed", "missed", "negative"], "other")
    study = sealtune.tune(FRAME.assign(segment=segment), drop="segment", slices="segment", **QUICK | {"trials": 1})
    study.select(threshold=0.7)
    study.test()
    claim = study.store.load_claim()
    negative, missed, mixed = (claim.result.slices["segment"][name] for name in ("negative", "missed", "mixed"))
    assert (negative.f1, negative.precision, negative.recall, negative.roc_auc) == (None,) * 4
    assert (missed.f1, missed.precision, missed.recall, missed.roc_auc) == (0, None, 0, None)
    assert mixed.roc_auc > 0.6
    assert claim.as_dict()["slices"]["segment"]["negative"]["f1_interval"] is None
    assert "undefined" in study.report().read_text()
    assert "undefined" in list(build_test_view(study, claim)[1][3].columns[3].cells)[2].plain

    stored = claim.model_dump(mode="json") | {"format": 1}
    for metrics in stored["result"]["slices"]["segment"].values():
        metrics |= {name: [0, 1] if name == "f1_interval" else 0 for name in metrics if metrics[name] is None}
    assert Claim.model_validate_json(json.dumps(stored)) == claim


def test_arrays_are_sealed_and_returned_in_their_form():
    inputs, labels = FRAME[COLUMNS].to_numpy(copy=True), FRAME.churned.to_numpy()
    split = sealtune.seal((inputs[:800], labels[:800]), validation_data=(inputs[800:], labels[800:]))
    development_inputs, development_labels = split.development
    assert np.array_equal(development_inputs[split.folds[0][1]], inputs[800:])
    model = LogisticRegression().fit(development_inputs, development_labels)
    is_sealed = ~(inputs[:, None] == development_inputs).all(axis=2).any(axis=1)
    expected = confusion_matrix(labels[is_sealed], model.predict(inputs[is_sealed])).tolist()
    inputs[:] = inputs[::-1]  # in-place changes do not reach the sealed rows
    assert split.test(model).confusion == expected
    with pytest.raises(sealtune.RefusedError):
        sealtune.seal((inputs[::-1], labels), name="again").test(model)


@pytest.mark.parametrize("activation", [torch.nn.Identity, torch.nn.Sigmoid])
def test_module_is_tested_on_a_sealed_dataset(activation):
    inputs = torch.randn(500, 2, 3, generator=torch.Generator().manual_seed(0))
    labels = (inputs.sum(dim=(1, 2)) > 1).long()
    split = sealtune.seal(torch.utils.data.TensorDataset(inputs, labels))
    assert len(split.development) == 400
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.5), torch.nn.Linear(6, 1))
    module[2].load_state_dict({"weight": torch.ones(1, 6), "bias": -torch.ones(1)})
    result = split.test(torch.nn.Sequential(module, activation()))
    assert (result.f1, result.rows, module.training) == (1, 100, True)
