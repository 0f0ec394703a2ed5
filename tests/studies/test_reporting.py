"""Tests custom metrics and slices, which `tune` checks and which can change until the test."""

import pytest

import sealtune
from support import QUICK, make_customer_frame


def count_errors(rows):
    return (rows.prediction != rows.churned).sum()


def test_failing_metric_is_rejected_before_sealing():
    with pytest.raises(sealtune.InputError, match=r"preflight check.*metric.*absent"):
        sealtune.tune(make_customer_frame(), metrics=[lambda rows: rows.absent], **QUICK)
    assert not sealtune.studies()


def test_metrics_and_slices_can_change_only_before_the_test(study):
    with pytest.raises(sealtune.InputError, match="preflight check"):
        sealtune.tune("churn.csv", metrics=["math:sqrt"], **QUICK)
    sealtune.tune("churn.csv", slices=["plan"], **QUICK)
    result = sealtune.tune("churn.csv", metrics=[count_errors], **QUICK).test()
    assert result.metrics == {"count_errors": result.confusion[0][1] + result.confusion[1][0]}
    assert set(result.slices) == {"plan"}
    with pytest.raises(sealtune.RefusedError, match="can no longer change"):
        sealtune.tune("churn.csv", slices=["age"], **QUICK)


def test_changed_table_error_names_the_columns(study):
    changed = make_customer_frame().drop(columns="age").assign(calls=1, extra=2.5)
    with pytest.raises(sealtune.InputError, match=r"'age' is gone.*'extra' is new.*'calls' has other values"):
        sealtune.tune(changed, name="churn", **QUICK)
