from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import sealtune
from sealtune import SealtuneClassifier
from support import make_customer_frame

SMALL_CLASSIFIER = SealtuneClassifier(
    trials=1, folds=2, hidden=(16,), batch_size=32, max_epochs=30, device="cpu", workers=0
)
EXPECTED_FAILURES = {"check_classifiers_train": "`predict` uses the threshold tuned for F1, not the larger probability"}


@pytest.mark.system
@parametrize_with_checks([SMALL_CLASSIFIER], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_pipeline_accepts_raw_columns_and_writes_no_files(tmp_path):
    train, test = make_customer_frame(), make_customer_frame(500, seed=1)
    pipeline = make_pipeline(
        FunctionTransformer(lambda rows: rows.drop(columns="churned")), clone(SMALL_CLASSIFIER).set_params(trials=3)
    )
    pipeline.fit(train, train.churned, sealtuneclassifier__groups=np.arange(1000) % 20)
    assert f1_score(test.churned, pipeline.predict(test), pos_label="yes") == pytest.approx(
        pipeline[-1].val_f1_, abs=0.1
    )
    is_positive = pipeline.predict_proba(test)[:, 1] > pipeline[-1].threshold_
    assert (is_positive == (pipeline.predict(test) == "yes")).all()
    assert not list(Path().iterdir())
    assert not (tmp_path / "ledger").exists()


@pytest.mark.parametrize(("positive", "expected_label"), [(None, 1), (0, 0), (np.int64(1), 1)])
def test_positive_label_defaults_to_one(positive, expected_label):
    rows = make_customer_frame()
    stays = (rows.pop("churned") == "no").astype(int)
    fitted = clone(SMALL_CLASSIFIER).set_params(positive=positive).fit(pa.Table.from_pandas(rows), stays)
    f1 = f1_score(stays, fitted.predict(rows), average=None)
    assert np.abs(f1 - fitted.val_f1_).argmin() == expected_label
    with pytest.raises(ValueError, match="`positive='yes'` must be one of two labels"):
        fitted.set_params(positive="yes").fit(rows, stays)


def test_categorical_dtype_makes_numbers_categories():
    rows = make_customer_frame(300).astype({"calls": "category"})
    fitted = clone(SMALL_CLASSIFIER).fit(rows[["usage", "calls"]], rows.churned)
    assert [column["kind"] for column in fitted.predictor_.model.schema.inputs["columns"]] == ["number", "category"]


def test_list_of_two_integers_is_refused_as_ambiguous():
    frame = make_customer_frame(100)
    with pytest.raises(sealtune.InputError, match=r"`space\.patience` is ambiguous"):
        sealtune.SealtuneClassifier(space={"patience": [3, 6]}).fit(frame.drop(columns="churned"), frame.churned)
