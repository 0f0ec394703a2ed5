import html
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from sklearn.metrics import f1_score
from sklearn.tree import DecisionTreeClassifier

import sealtune
from sealtune.review.search_diagnostics import EnsembleComparison
from sealtune_objectives.scoring.uncertainty import Difference
from support import QUICK, find_runs, make_customer_frame, run_cli


def test_report_is_self_contained_and_includes_the_test_result(study):
    page = study.report(slice_by="Paperless").read_text()
    for part in ("Verdict", "Leaderboard", "generalization gap", "False alarms per 1,000", "<th>paperless", "sealed"):
        assert part in page
    assert (
        len(re.findall('src="data:image/svg', page)) == len(re.findall("(?:src|href)=", page)) == 4 + len(study.params)
    )
    assert "Test result" not in page
    f1 = study.test().f1
    assert f"<b>{f1:.3f}</b>" in Path(run_cli("report", "churn", "--json").json["report"]).read_text()
    assert "<table>" in study._repr_html_()


@pytest.mark.system
def test_select_applies_to_predictions_and_promotion(study):
    rows, default = make_customer_frame(500, seed=1), study.summary()
    predicted_positives = (study.predict(rows).prediction == "yes").sum()
    assert study.select(min_recall=0.95)["val_recall"] >= 0.95
    assert (sealtune.predict(study.promote().uri, rows).prediction == "yes").sum() > predicted_positives
    assert study.select(min_precision=0.9)["val_precision"] >= 0.9
    other = next(entry["trial"] for entry in default["leaderboard"] if not entry["winner"])
    chosen = run_cli("select", "churn", "--trial", other, "--threshold", 0.7, "--json").json
    assert (chosen["trial"], chosen["threshold"]) == (other, pytest.approx(0.7))
    predictions = study.predict(rows)
    assert ((predictions.probability_yes > 0.7) == (predictions.prediction == "yes")).all()
    assert study.select() == default
    with pytest.raises(sealtune.InputError, match="Trial 99 is not a complete trial"):
        study.select(99)


def test_listed_thresholds_match_their_scores_and_commands(study):
    cells = r"<td>([\d.e-]+)</td><td>([\d.]+)</td>\s*<td>([\d.]+)</td><td>[\d.]+</td>\s*"
    listed = re.findall(cells + '<td class="command"><code>(.*?)</code>', study.report().read_text())
    assert len(listed) >= 5
    rows = study.validation_predictions
    for threshold, precision, recall, command in listed:
        assert shlex.split(html.unescape(command)) == ["sealtune", "select", "churn", "--threshold", threshold]
        predicted_positives, positive = rows.probability_yes > float(threshold), rows.churned == "yes"
        assert (f"{positive[predicted_positives].mean():.3f}", f"{predicted_positives[positive].mean():.3f}") == (
            precision,
            recall,
        )


def test_select_by_cost_minimizes_and_reports_the_cost(study):
    rows = study.validation_predictions
    scores, positive = rows.probability_yes, rows.churned == "yes"
    costs = [25 * ((scores > cut) & ~positive).sum() + 400 * ((scores <= cut) & positive).sum() for cut in [0, *scores]]
    expected = {"model": min(costs), "flag_everyone": 25 * (~positive).sum(), "flag_no_one": 400 * positive.sum()}
    assert study.select(false_alarm_cost=25, miss_cost=400)["cost"] == expected
    assert f"{min(costs):,.2f}, against {expected['flag_everyone']:,.2f} for predicting every row" in repr(study)
    assert "the least cost at 25 a false alarm and 400 a miss" in run_cli("status").stdout
    for arguments, message in [
        ({"miss_cost": 1}, "Pass both"),
        ({"miss_cost": 1, "false_alarm_cost": 0}, "above 0"),
        ({"miss_cost": float("nan"), "false_alarm_cost": 1}, "above 0"),
        ({"miss_cost": 1, "false_alarm_cost": 1, "min_recall": 0.5}, "only one"),
    ]:
        with pytest.raises(sealtune.InputError, match=message):
            study.select(**arguments)


def test_predictions_and_importances_use_input_names_and_reveal_a_leak(databases):
    frame = make_customer_frame().set_index(pd.Index([f"c{n}" for n in range(1000)])).sample(frac=1, random_state=0)
    frame["notice <given>"] = (frame.churned == "yes") + np.random.default_rng(0).normal(0, 0.2, 1000)
    study = sealtune.tune(frame, name="s", drop=["age"], **QUICK | {"trials": 1})
    rows = study.validation_predictions
    assert len(rows) == 800
    assert rows.churned.tolist() == frame.churned[rows.index].tolist()
    assert f1_score(rows.churned, rows.prediction, pos_label="yes") == pytest.approx(study.val_f1)
    importances = study.importances
    assert set(importances.index) == set(frame) - {"age", "churned"}
    assert importances.index[0] == "notice <given>"
    assert importances.iloc[0] > 5 * importances.iloc[1]
    assert '<bdi>notice &lt;given&gt;</bdi></span><i style="width: 100.0%">' in study.report().read_text()
    assert run_cli("status", "s", "--features", "--json").json["columns"]["age"] == "dropped"


@pytest.mark.system
def test_study_with_an_encoder_has_a_report_but_no_importances(databases):
    inputs = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
    settings = {"max_epochs": 2, "trials": 1, "folds": 1, "workers": 0, "baselines": False}
    study = sealtune.tune((inputs, (inputs[:, 0] > 0.5).astype(int)), encoder=torch.nn.Tanh(), **settings)
    assert "Verdict" in study.report().read_text()
    with pytest.raises(sealtune.InputError, match="has an `encoder`"):
        study.importances  # noqa: B018


def test_unreachable_precision_error_states_the_maximum(databases):
    frame = make_customer_frame()
    frame.loc[frame.usage.nlargest(60).index[::2], "churned"] = "no"
    study = sealtune.tune(frame[["usage", "churned"]].round(), name="coarse", **QUICK | {"folds": 1})
    with pytest.raises(sealtune.InputError, match="most reachable is") as raised:
        study.select(min_precision=0.99)
    reachable = float(re.search(r"reachable is ([\d.]+\d)", str(raised.value))[1])
    assert study.select(min_precision=reachable)["val_precision"] >= reachable


@pytest.mark.system
def test_predict_parses_files_like_training_and_escapes_formulas(databases):
    frame = make_customer_frame().assign(plan=lambda rows: rows.plan.map({"basic": "007", "plus": "7", "max": "x"}))
    frame = frame.assign(key=[f"=A{n}" for n in range(1000)], churned=frame.churned.map({"yes": "=1+1", "no": "-1"}))
    study = sealtune.tune(frame, name="s", id="key", **QUICK)
    new = frame[frame.plan != "x"][:20]
    new.rename(columns=str.upper).to_csv("new.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    run_cli("predict", "s", "new.csv", "--output", "out.csv")
    written = pd.read_csv("out.csv", dtype={"prediction": str})
    assert written.key.tolist() == ("'" + new.key).tolist()
    assert set(written.prediction) == {"'=1+1", "-1"}
    np.testing.assert_allclose(written.iloc[:, -1], study.predict(new).iloc[:, -1])
    np.testing.assert_allclose(study.predict(new[:1]).iloc[:, -1], written.iloc[:1, -1], rtol=1e-5)
    with pytest.raises(sealtune.InputError, match="missing columns that the model requires: 'age'"):
        study.predict(new.drop(columns="age"))


def compute_cost(rows):
    return {"cost": (rows.prediction != rows.churned).sum(), "rows": len(rows)}


@pytest.mark.system
def test_result_includes_declared_metrics_and_slices(databases):
    with pytest.raises(sealtune.InputError, match=r"preflight check.*absent"):
        sealtune.tune(make_customer_frame(), name="broken", metrics=[lambda rows: rows.absent], **QUICK)
    result = sealtune.tune(
        make_customer_frame(), name="s", metrics=[compute_cost], slices=["plan", "income"], **QUICK
    ).test()
    assert result.metrics == {"cost": result.confusion[0][1] + result.confusion[1][0], "rows": 200}
    assert [sum(part.rows for part in result.slices[name].values()) for name in ("plan", "income")] == [200, 200]
    assert set(result.slices["plan"]) == {"basic", "plus", "max"}


@pytest.mark.system
def test_selection_after_the_test_is_reported_as_untested(study):
    study.test()
    assert not study.summary()["changed_since_test"]
    assert study.select(threshold=0.9)["changed_since_test"]
    assert "the model chosen now is untested" in repr(study)
    assert "before `select`" in run_cli("status").stdout


@pytest.mark.system
def test_every_page_gives_the_causes_of_failed_trials_as_text(databases):
    def fit(params, train, validation):
        if params["depth"] in (2, 3, 4):
            raise RuntimeError("<b>`folds=3`</b> [a](b)\nat https://ann:s3cret@host/")
        if params["depth"] > 5:
            raise ValueError(f"depth {params['depth']} " + "x" * 9000)
        return DecisionTreeClassifier(max_depth=3).fit(train.matrix, train.labels)

    depths = [8, 2, 3, 4, 6, 1, 7]
    settings = {"space": {"depth": (1, 9)}, "enqueue": [{"depth": depth} for depth in depths], "trials": 8}
    study = sealtune.tune(
        make_customer_frame(), name="s", target="churned", fit=fit, folds=1, workers=0, baselines=False, **settings
    )
    cause = "RuntimeError: <b>`folds=3`</b> [a](b) at https://ann:***@host/"
    assert study.summary()["failures"][0] == {"cause": cause, "trials": [2, 3, 4]}
    sentence = f"Trial 2 and 2 more failed: {cause}"
    assert sentence in repr(study)
    assert "1 more trial failed for other causes" in repr(study)
    assert len(repr(study)) < 2000
    assert sentence in run_cli("status", "s").stdout
    assert html.escape(sentence) in study.report().read_text()
    for run in (find_runs("s")[2], *find_runs("s", "study")):
        assert r"RuntimeError: &lt;b&gt;\`folds=3\`&lt;/b&gt; \[a\](b) at" in run.data.tags["mlflow.note.content"]
        assert "s3cret" not in str(run.data.tags)


def test_summary_has_no_line_that_calls_for_no_decision(study):
    summary = study.summary()
    assert abs(summary["ensemble"]["difference"]) <= summary["ensemble"]["margin"]
    assert [line.split()[0] for line in repr(study).splitlines()] == ["Study", "Best:", "Validation", "Test:"]


@pytest.mark.parametrize(
    ("gain", "is_selected", "expected"),
    [(0.1, False, True), (0.01, False, False), (-0.1, False, False), (0.1, True, False), (-0.1, True, True)],
)
def test_ensemble_is_mentioned_only_if_the_other_model_is_better_beyond_noise(gain, is_selected, expected):
    command = None if is_selected else "sealtune select s --ensemble"
    assert EnsembleComparison(None, None, Difference(gain, 0.05), command).needs_decision == expected


def test_shell_completes_study_names(study):
    environment = {"_SEALTUNE_COMPLETE": "complete_bash", "COMP_WORDS": "sealtune test ch", "COMP_CWORD": 2}
    assert run_cli(**environment).stdout.split() == ["churn"]


def test_cached_charts_give_the_same_report_and_follow_the_threshold(study, monkeypatch):
    shutil.rmtree(study.store.path / "cache")
    uncached = study.report().read_text()
    with monkeypatch.context() as patch:
        patch.setattr("sealtune.review.charts.Figure", None)
        patch.setattr("sealtune.review.report.compute_column_importances", None)
        assert sealtune.Study(study.name).report().read_text() == uncached
    study.select(min_recall=0.95)
    before, after = (set(re.findall('src="(.*?)"', page)) for page in (uncached, study.report().read_text()))
    assert len(after - before) == 1  # the precision-recall curve marks the operating point


def test_prediction_in_threads_equals_a_single_chunk_and_restores_the_blas_limit(study, monkeypatch):
    rows = pd.read_csv("churn.csv").set_axis(range(1000, 0, -1))
    expected = study.predict(rows)
    monkeypatch.setattr("sealtune_objectives.inference.predictor._MAX_CELLS_PER_CHUNK", 500)
    with threadpoolctl.threadpool_limits(2, "blas"):
        limits = threadpoolctl.threadpool_info()
        pd.testing.assert_frame_equal(study.predict(rows), expected, atol=1e-6)
        assert threadpoolctl.threadpool_info() == limits
