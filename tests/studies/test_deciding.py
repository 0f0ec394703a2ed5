"""Tests comparing and deleting studies."""

import shutil
from pathlib import Path

import pytest
from sklearn.metrics import f1_score

import sealtune
from support import QUICK, assert_stores_agree, create_client, make_customer_frame, run_cli

ONE_TRIAL = QUICK | {"trials": 1}


@pytest.mark.system
def test_compare_pairs_shared_rows_and_lists_differences(study):
    rows = make_customer_frame()[::-1][:900]
    ablated = sealtune.tune(rows, name="ablated", drop=["usage"], space={"dropout": (0.1, 0.2)}, **ONE_TRIAL)
    study.select(min_recall=0.99)  # a low-F1 rule must not affect the ranking
    comparison = run_cli("compare", "ablated", "churn", "--json").json
    assert (comparison["best"], comparison["measure"], comparison["ties"]) == ("churn", "F1", [])
    shared = ablated.validation_predictions.index.intersection(study.validation_predictions.index)
    predictions = ablated.validation_predictions.loc[shared]
    assert comparison["rows"] == len(shared)
    assert comparison["studies"][1]["score"] == pytest.approx(
        f1_score(predictions.churned, predictions.prediction, pos_label="yes")
    )
    assert comparison["studies"][1]["difference"] < -comparison["studies"][1]["margin"] < 0
    assert comparison["differences"]["columns"] == {"usage": {"churn": "number", "ablated": "dropped"}}
    assert list(comparison["differences"]["space"]) == ["dropout"]
    assert "data_digest" in comparison["differences"]["data"]

    ablated.select(min_recall=0.99)
    assert sealtune.compare(study, "ablated")["measure"] == "precision at recall 0.99"
    with pytest.raises(sealtune.InputError, match="two or more"):
        sealtune.compare("churn", "churn")
    with pytest.raises(sealtune.InputError, match="share 0 validation rows"):
        sealtune.compare("churn", sealtune.tune(make_customer_frame(seed=1), name="disjoint", **ONE_TRIAL))


@pytest.mark.system
def test_delete_removes_the_study_but_the_test_stays_spent(study, tmp_path):
    study.test()
    shutil.rmtree(tmp_path / "ledger")  # only the study still records the claim
    create_client().delete_experiment(create_client().get_experiment_by_name("churn").experiment_id)
    assert run_cli("delete", "churn", "--yes", "--json").json == {"deleted": "churn", "spared": []}
    assert not sealtune.studies()
    assert not [path for directory in ("mlruns/churn", ".sealtune/studies") for path in Path(directory).rglob("*.*")]
    assert list((tmp_path / "ledger" / "claims").iterdir())
    recreated = sealtune.tune("churn.csv", drop=["age"], **ONE_TRIAL)
    assert_stores_agree("churn", 1)
    with pytest.raises(sealtune.RefusedError):
        recreated.test()


@pytest.mark.system
def test_delete_requires_confirmation_and_keeps_the_champion_and_its_evidence(study):
    rows = make_customer_frame(5, seed=1)
    expected = sealtune.predict(study.promote().uri, rows)
    assert "--yes" in run_cli("delete", "churn", expect=2).stderr
    assert sealtune.delete("churn") == ["models:/churn/1"]
    assert sealtune.predict("models:/churn@champion", rows).equals(expected)
    with pytest.raises(sealtune.PromotionDeclinedError, match="no better than the champion"):
        sealtune.tune("churn.csv", drop=["usage"], **ONE_TRIAL).promote()
