import json
import re
import tarfile

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import sealtune
from sealtune.cli.app import app
from sealtune.tracking.internals import use_as_global_store
from sealtune_objectives.inference.predictor import Predictor
from support import QUICK, REPOSITORY, create_client, find_runs, make_customer_frame, run_cli, start_cli, wait_for_cli

UNDERTRAINED = {"max_epochs": 1, "trials": 1}
ONE_TRIAL = QUICK | {"trials": 1}


def get_aliases(name="churn"):
    return {alias: int(version) for alias, version in create_client().get_registered_model(name).aliases.items()}


@pytest.mark.system
def test_only_a_better_version_becomes_champion_and_rollback_reverts_it(study):
    poor = sealtune.tune(make_customer_frame(), name="poor", **QUICK | UNDERTRAINED)
    assert [poor.promote("churn", replace=True).version for _ in range(2)] == [1, 1]
    better = study.promote()
    assert (better.version, better.alias) == (2, "champion")
    assert "more than noise), on 800 rows, out of fold or new for both" in better.reason
    assert run_cli("promote", "poor", "--model", "churn", "--json", expect=4).json["alias"] == "challenger"
    assert get_aliases() == {"champion": 2, "challenger": 1}
    poor.promote("churn", replace=True)
    assert get_aliases() == {"champion": 1}
    assert [sealtune.rollback("churn").version for _ in range(2)] == [2, 1]
    with pytest.raises(sealtune.InputError, match="no earlier champion"):
        sealtune.rollback("churn")
    tags = create_client().get_model_version("churn", "2").tags
    assert {"data", "split", "params", "threshold", "validation", "libraries", "sealtune.test"} <= set(tags)


@pytest.mark.system
def test_comparison_excludes_the_champions_training_rows(study, tmp_path, monkeypatch):
    sealtune.tune(make_customer_frame(), name="holdout", **QUICK | UNDERTRAINED | {"folds": 1}).promote(
        "churn", replace=True
    )
    monkeypatch.setenv("SEALTUNE_LEDGER", str(tmp_path / "a colleague's ledger"))
    new = sealtune.tune(pd.concat([make_customer_frame(), make_customer_frame(500, seed=1)]), name="grown", **QUICK)
    compared = int(re.search(r"on (\d+) rows", new.promote("churn").reason)[1])
    assert compared == pytest.approx(0.8 * (160 + 500), rel=0.05)
    with pytest.raises(sealtune.PromotionDeclinedError, match=r"cannot be compared.*'age'"):
        sealtune.tune(make_customer_frame(seed=3).drop(columns="age"), name="narrow", **QUICK).promote("churn")


def test_threshold_changed_after_the_test_is_untested(study):
    study.test()
    assert study.promote().tested
    study.select(threshold=0.2)
    assert not study.promote(replace=True).tested
    assert [create_client().get_model_version("churn", n).tags["sealtune.test"] for n in "12"] == ["tested", "untested"]


@pytest.mark.system
def test_concurrent_promotions_leave_one_champion_and_a_consistent_history(study):
    for seed in (1, 2):
        sealtune.tune(make_customer_frame(), name=f"s{seed}", seed=seed, **QUICK | UNDERTRAINED)
    processes = [
        start_cli("promote", name, "--model", "m", "--replace", "--json") for name in ("churn", "s1", "s2", "s2")
    ]
    assert sorted({wait_for_cli(process).json["version"] for process in processes}) == [1, 2, 3]
    history = [int(number) for number in create_client().get_registered_model("m").tags["sealtune.champions"].split()]
    assert history[:3] in ([1, 2, 3], [1, 2, 1])
    assert get_aliases("m") == {"champion": history[-1]}
    assert list(create_client().get_registered_model("m").tags) == ["sealtune.champions"]


@pytest.mark.system
def test_challenger_is_compared_under_the_champions_rule(study):
    ablated = sealtune.tune(make_customer_frame(), name="no usage", drop=["usage"], **ONE_TRIAL)
    study.select(min_recall=0.99)
    study.promote()
    with pytest.raises(sealtune.PromotionDeclinedError, match=r"`sealtune select 'no usage' --min-recall 0\.99`"):
        ablated.promote("churn")
    ablated.select(min_recall=0.99)
    with pytest.raises(sealtune.PromotionDeclinedError, match=r"no better.*precision at recall 0\.99"):
        ablated.promote("churn")

    ablated.select(false_alarm_cost=1, miss_cost=5)
    ablated.promote("churn", replace=True)
    study.select(false_alarm_cost=20, miss_cost=100)
    assert "It is better than the champion: cost per 1,000 rows" in study.promote().reason


@pytest.mark.system
def test_tie_is_promoted_only_with_new_rows_predicted_by_single_folds(databases, monkeypatch):
    def tune_linear(name, rows, **settings):  # lower variance than a network, so ties are reliable
        return sealtune.tune(
            rows, name=name, target="churned", fit="linear", trials=1, baselines=False, workers=0, **settings
        )

    worse, better = sorted(
        (tune_linear(f"s{n}", make_customer_frame(), seed=n) for n in (0, 1)), key=lambda tuned: tuned.val_f1
    )
    worse.promote("churn")
    with pytest.raises(sealtune.PromotionDeclinedError, match=r"\(\+.*within noise"):
        better.promote("churn")

    barely_grown = tune_linear("barely", pd.concat([make_customer_frame(), make_customer_frame(10, seed=1)]))
    with pytest.raises(sealtune.PromotionDeclinedError, match="only with a material amount of newer data"):
        barely_grown.promote("churn")

    grown = tune_linear("grown", pd.concat([make_customer_frame(), make_customer_frame(500, seed=1)]))
    predict_logits = Predictor.predict_logits

    def predict_with_one_member(predictor, rows):
        assert len(predictor.model.members) == 1
        return predict_logits(predictor, rows)

    monkeypatch.setattr(Predictor, "predict_logits", predict_with_one_member)
    assert re.search(r"no worse than the champion, and was trained on [34]\d\d rows", grown.promote("churn").reason)
    ablated = sealtune.tune(make_customer_frame(seed=2), name="ablated", drop=["usage"], **ONE_TRIAL)
    with pytest.raises(sealtune.PromotionDeclinedError, match="more than noise"):
        ablated.promote("churn")


@pytest.mark.system
def test_format_1_champion_is_compared_and_gets_its_rule_on_promotion(tmp_path):
    with tarfile.open(REPOSITORY / "tests" / "fixtures" / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    ablated = sealtune.tune(make_customer_frame(seed=2), name="ablated", drop=["usage"], **ONE_TRIAL)
    with pytest.raises(sealtune.PromotionDeclinedError, match="no better than the champion: F1"):
        ablated.promote("churn")
    create_client().set_model_version_tag("churn", "1", "threshold", "0.05")  # as after `select`
    with pytest.raises(sealtune.PromotionDeclinedError, match=r"select ablated --threshold 0\.05`"):
        ablated.promote("churn")
    assert sealtune.Study("churn").promote().version == 1
    assert create_client().get_model_version("churn", "1").tags["rule"] == "the best F1"


@pytest.mark.system
def test_ensemble_is_the_starred_champion_with_a_signature(study):
    study.select(ensemble=True)
    version = create_client().get_model_version("churn", str(study.promote().version))
    run = create_client().get_run(version.run_id)
    assert (run.info.run_name, "first_fold_f1" in run.data.metrics) == ("★ ensemble", True)
    assert "the ensemble of trials" in version.description
    assert mlflow.models.get_model_info(version.source).signature.inputs.input_names() == study.summary()["features"]


def test_promotion_under_another_rule_updates_the_description(study):
    threshold = study.select(min_recall=0.9)["threshold"]
    study.promote()
    client = create_client()
    client.update_model_version("churn", "1", client.get_model_version("churn", "1").description + "\n\nApproved: Ann")
    study.select(threshold=threshold)
    assert study.promote().version == 1
    version = client.get_model_version("churn", "1")
    assert version.tags["rule"] == f"the fixed threshold {threshold}"
    assert f"Threshold: {threshold}\n\nRule: {version.tags['rule']}" in version.description
    assert version.description.endswith("Approved: Ann")
    assert "at least" not in version.description + client.get_run(version.run_id).data.tags["mlflow.note.content"]


def test_logged_model_lists_its_versions(study):
    study.promote()
    study.promote("other")
    model = create_client().get_logged_model(
        create_client().get_model_version("churn", "1").source.removeprefix("models:/")
    )
    assert sorted(version["name"] for version in json.loads(model.tags["mlflow.modelVersions"])) == ["churn", "other"]


def test_requirements_decline_before_any_comparison(study):
    def assert_declined(pattern, **options):
        with pytest.raises(sealtune.PromotionDeclinedError, match=pattern) as raised:
            study.promote(replace=True, **options)
        return raised.value.promotion

    with pytest.raises(sealtune.InputError, match="min_f1"):
        study.promote(min_f1=80)
    assert_declined("Run `sealtune test churn` first", require_tested=True)
    assert_declined("is below `min_f1=", min_f1=study.val_f1 + 1e-6)
    assert get_aliases() == {"challenger": 1}
    study.test()
    assert study.promote(require_tested=True, min_f1=study.val_f1).alias == "champion"
    assert assert_declined("remains the champion", min_f1=1).alias == "champion"
    assert get_aliases() == {"champion": 1}
    study.select(threshold=0.2)
    assert_declined("test was of another trial or threshold", require_tested=True)


@pytest.mark.system
def test_model_at_the_floor_is_not_the_first_champion(study):
    rows = make_customer_frame(seed=4).assign(churned=make_customer_frame(seed=5).churned)
    noise = sealtune.tune(rows, name="noise", **QUICK | UNDERTRAINED)
    with pytest.raises(sealtune.PromotionDeclinedError, match="no better than the all-positive floor"):
        noise.promote()
    assert get_aliases("noise") == {"challenger": 1}
    for threshold, label in ((1e-12, "positive"), (0.999999, "negative")):
        study.select(threshold=threshold)
        with pytest.raises(sealtune.PromotionDeclinedError, match=f"predicts every validation row {label}"):
            study.promote()


def fit_logistic(params, train, validation):
    return LogisticRegression().fit(train.inputs, train.labels)


@pytest.mark.system
@pytest.mark.parametrize("time_column", ["day", None])
def test_rolling_window_moves_the_champion_only_forward(databases, time_column):
    rows = make_customer_frame(4000)[["usage", "calls", "churned"]].assign(day=np.arange(4000) // 4)
    rows["usage"] += np.random.default_rng(0).normal(0, 0.01, len(rows))

    def tune_window(start, stop):
        settings = {"time": "day"} if time_column else {"drop": ["day"], "random_split": True}
        settings |= {"name": f"{start}-{stop}", "fit": fit_logistic, "folds": 3, "fresh_test": bool(time_column)}
        return sealtune.tune(rows[start:stop], target="churned", trials=1, baselines=False, workers=0, **settings)

    older = tune_window(0, 3000)
    older.test()
    older.promote("model")
    newer = tune_window(1000, 4000)
    if time_column:
        assert "rows that are later than the champion's" in newer.promote("model").reason
    else:
        with pytest.raises(sealtune.PromotionDeclinedError, match="within noise"):
            newer.promote("model")
        newer.promote("model", replace=True)
    with pytest.raises(sealtune.PromotionDeclinedError, match="is older, by 'day'" if time_column else "within noise"):
        older.promote("model")
    assert get_aliases("model") == {"champion": 2, "challenger": 1}


@pytest.mark.system
def test_test_result_beside_a_final_fit_is_labelled_everywhere(study):
    label, client = "the same recipe before the final fit", create_client()
    test_f1 = study.test().f1
    assert not study.promote().final
    study.finalize()
    promotion = study.promote(require_tested=True)
    assert (promotion.version, promotion.alias, promotion.tested, promotion.final) == (2, "champion", True, True)
    assert study.summary()["final"]
    assert "on all 1,000 development and test rows" in repr(study)

    tested, final = (client.get_model_version("churn", number) for number in "12")
    run, model = client.get_run(final.run_id), client.get_logged_model(final.source.removeprefix("models:/"))
    assert label not in tested.description + str(tested.tags)
    assert final.run_id != tested.run_id
    assert run.data.metrics["test_f1_before_final_fit"] == test_f1
    assert "test_f1" not in run.data.metrics | final.tags | model.tags
    texts = [repr(study), run_cli("status").stdout, run_cli("status", "churn").stdout, final.description]
    texts += [final.tags["test_summary"], model.tags["test_summary"]]
    texts += [
        tags["mlflow.note.content"]
        for tags in (client.get_experiment_by_name("churn").tags, find_runs("churn", "study")[0].data.tags)
    ]
    for text in texts:
        lines = [line for line in text.splitlines() if f"{test_f1:.3f}" in line and "test" in line.lower()] or [text]
        assert all(label in line for line in lines)
    assert f"Test F1 of {label}<b>{test_f1:.3f}" in study.report().read_text()

    assert not study.select()["final"]
    assert study.promote(replace=True).version == 1
    assert label in run_cli("rollback", "churn").stdout
    assert not sealtune.rollback("churn").final


@pytest.mark.system
def test_tie_with_a_final_champion_needs_50_later_rows(databases):
    rows = make_customer_frame(4000)[["usage", "calls", "churned"]].assign(day=np.arange(4000))

    def tune_until(stop, **settings):
        settings |= {"name": str(stop), "fit": fit_logistic, "time": "day", "folds": 2, "baselines": False}
        return sealtune.tune(rows[:stop], target="churned", workers=0, **settings)

    reasons = []
    for stop in (3500, 3620, 3740, 3860):  # each period adds 3% of the table
        study = tune_until(stop, fresh_test=stop > 3500)
        study.test()
        study.finalize()
        reasons.append(study.promote("model", require_tested=True).reason)
    assert "has 120 development rows that are later than the champion's" in reasons[-1]
    assert "for those of version 3, which stand in for its final fit" in reasons[-1]
    assert f"on {len(study.validation_predictions):,} rows" in reasons[-1]  # including the champion's test rows
    study.select()
    with pytest.raises(sealtune.PromotionDeclinedError, match="within noise"):
        study.promote("model")


@pytest.mark.system
def test_pipeline_reads_one_json_object_from_every_command(study):
    summary = study.select(false_alarm_cost=1, miss_cost=4)
    declined = run_cli("promote", "churn", "--require-tested", "--json", expect=4).json
    assert (declined["tested"], "--require-tested" in declined["error"]) == (False, True)
    result = run_cli("test", "churn", "--json").json
    (_, false_positives), (false_negatives, _) = result["test_confusion"]
    assert result["threshold"] == summary["threshold"]
    assert result["cost"]["model"] == false_positives + 4 * false_negatives
    assert run_cli("promote", "churn", "--require-tested", "--min-f1", 0.3, "--json").json["alias"] == "champion"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["promote", "churn", "--min-f2", "0.5", "--json"], "--min-f2"),
        (["promote", "churn", "--json", "--min-f1", "high"], "--min-f1"),
        (["promote", "--json"], "STUDY"),
        (["promot", "churn", "--json"], "promot"),
        (["--json", "status"], "--json"),
    ],
)
def test_usage_error_is_printed_as_json(arguments, expected):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert expected in json.loads(result.stdout)["error"]


@pytest.mark.system
def test_unexpected_error_is_printed_as_json():
    process = start_cli("status", "--json", code="import sealtune; sealtune.studies = lambda: 1 / 0")
    stdout, stderr = process.communicate()
    assert (process.returncode, json.loads(stdout)) == (1, {"error": "ZeroDivisionError: division by zero"})
    assert "Traceback" in stderr


def test_promotion_ignores_the_global_tracking_uri_of_the_users_script(study, tmp_path):
    other_uri = f"sqlite:///{tmp_path}/other.db"
    with use_as_global_store(other_uri):
        assert study.promote().alias == "champion"
        assert mlflow.get_tracking_uri() == other_uri
