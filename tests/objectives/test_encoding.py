import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from sealtune_objectives.datasets.encoded_problem import compute_quantile_knots
from sealtune_objectives.datasets.encoding import encode_table
from sealtune_objectives.inference.cells import UnreadableInputError
from sealtune_objectives.inference.encoding import encode_rows, iter_encoded_rows
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.problem import Fold, Problem, TableInputs

KINDS = {"amount": "number", "code": "category", "day": "date"}


def make_schema(kinds):
    columns = [{"name": name, "kind": kind} for name, kind in kinds.items()]
    return {"columns": columns, "decimal": None, "date_order": None}


def fit_encoding(frame, kinds, labels=None, clusters=None):
    rows = np.arange(len(frame))
    folds = [Fold(rows[rows % 3 != fold_index], rows[rows % 3 == fold_index]) for fold_index in range(3)]
    labels = rows % 2 if labels is None else labels
    problem = Problem(labels, int(labels.max()) + 1, rows if clusters is None else clusters, tuple(folds))
    return encode_table(TableInputs(frame, make_schema(kinds)), problem)


@pytest.fixture
def encoding():
    days = pd.date_range("2024-01-01", periods=300)
    return fit_encoding(
        pd.DataFrame({"amount": np.arange(300), "code": ["007", "12", "x"] * 100, "day": days}), KINDS
    ).encoding


def encode_cells(encoding, **columns):
    return encode_rows(
        encoding, read_rows(make_schema(KINDS), {"amount": [7], "code": ["007"], "day": ["2024-03-05"]} | columns)
    )


@pytest.mark.parametrize(
    "columns",
    [
        {"amount": [7.0]},
        {"amount": [" 7 "]},
        {"amount": pd.array([7], "Int64")},
        {"code": [7]},
        {"code": [7.0]},
        {"code": ["7.0"]},
        {"code": pd.Categorical(["007"])},
        {"day": [pd.Timestamp("2024-03-05")]},
        {"day": ["5 March 2024"]},
        {"day": [pd.Timestamp("2024-03-05 01:00", tz="Europe/Paris")]},
        {"extra": ["ignored"]},
    ],
)
def test_encoding_is_independent_of_cell_dtype(encoding, columns):
    np.testing.assert_array_equal(encode_cells(encoding, **columns), encode_cells(encoding))


@pytest.mark.parametrize("name", KINDS)
def test_missing_value_markers_encode_to_equal_finite_features(encoding, name):
    inputs = np.concatenate([encode_cells(encoding, **{name: [cell]}) for cell in (None, np.nan, pd.NA, "", "?", "NA")])
    assert np.isfinite(inputs).all()
    assert (inputs == inputs[0]).all()


def test_outliers_and_unseen_levels_encode_to_bounded_features(encoding):
    for columns in ({"amount": [np.inf]}, {"amount": [-1e300]}, {"code": ["never seen"]}):
        assert np.abs(encode_cells(encoding, **columns)).max() < 20


def test_errors_name_the_unparsable_cell_and_the_missing_columns(encoding):
    with pytest.raises(UnreadableInputError, match="'amount' contains 'seven'"):
        encode_cells(encoding, amount=["seven"])
    with pytest.raises(UnreadableInputError, match=r"'code', 'day'|'day', 'code'"):
        read_rows(make_schema(KINDS), {"amount": [1]})


def test_training_outlier_does_not_change_the_column_scale():
    values = np.append(np.random.default_rng(0).normal(size=999), 1e12)
    assert fit_encoding(pd.DataFrame({"x": values}), {"x": "number"}).features[:999, 0].std() == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize(("effect", "min_auc", "max_auc"), [(0, 0.47, 0.53), (2, 0.7, 1)])
def test_target_encoding_keeps_signal_without_leaking_the_row_label(effect, min_auc, max_auc):
    rng = np.random.default_rng(0)
    levels = rng.integers(2000, size=12_000)
    labels = (rng.logistic(size=len(levels)) < effect * rng.normal(size=2000)[levels]).astype(int)
    fitted = fit_encoding(pd.DataFrame({"shop": [f"s{level}" for level in levels]}), {"shop": "category"}, labels)
    assert fitted.features.shape[1] < 60
    for values in (fitted.features[:, -1], *fitted.target_encodings.values[:, :, 0]):
        assert min_auc < roc_auc_score(labels, values) < max_auc


@pytest.mark.parametrize("n_classes", [2, 3])
def test_fold_features_are_independent_of_validation_labels_and_own_cluster(n_classes):
    rng, rows = np.random.default_rng(0), np.arange(1500)
    sizes = {"shop": 200, "plan": 3, "street": 150, "region": 4}
    frame = pd.DataFrame({name: rng.integers(size, size=len(rows)).astype(str) for name, size in sizes.items()})
    labels, clusters = rng.integers(n_classes, size=len(rows)), rows // 30

    def fit_with_shifted_labels(shift):
        return fit_encoding(frame, dict.fromkeys(sizes, "category"), (labels + shift) % n_classes, clusters)

    before, is_validation, is_in_cluster = fit_with_shifted_labels(0), rows % 3 == 1, clusters == 7
    after = fit_with_shifted_labels(is_validation)
    np.testing.assert_array_equal(after.target_encodings.values[1], before.target_encodings.values[1])
    np.testing.assert_array_equal(after.features[is_validation], before.features[is_validation])
    np.testing.assert_array_equal(
        np.flatnonzero((after.features != before.features).any(axis=0)), before.target_encodings.columns
    )
    has_changed = (
        fit_with_shifted_labels(is_in_cluster).target_encodings.values[1] != before.target_encodings.values[1]
    ).any(axis=1)
    assert has_changed.any()
    assert not has_changed[is_in_cluster & ~is_validation].any()
    for fold, features in enumerate(iter_encoded_rows(before.encoding, frame, range(3))):
        np.testing.assert_array_equal(features[rows % 3 == fold], before.features[rows % 3 == fold])


@pytest.mark.parametrize("zero_count", [0, 100, 20_000])
def test_dominant_value_does_not_reduce_the_knot_count(zero_count):
    knots = compute_quantile_knots(np.append(np.zeros(zero_count), np.arange(1, 1001)), max_knots=32)
    assert 30 <= len(knots) <= 32
    assert 1 in knots
    assert np.diff(knots).max() < 40
