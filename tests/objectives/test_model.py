"""`Model` as a value: serialization, the digest, and members of different kinds."""

from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest

from sealtune_objectives.datasets.encoding import encode_table
from sealtune_objectives.function.learner import fit_levels
from sealtune_objectives.inference.encoding import encode_rows
from sealtune_objectives.inference.model import DecisionRule, Member, Model, Parameters, Preprocessor, Schema
from sealtune_objectives.inference.network import _find_pieces
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.inference.raw_columns import build_feature_frame
from sealtune_objectives.problem import Fold, Problem, TableInputs
from sealtune_objectives.serialization.fitted_models import serialize_model

ROWS = np.arange(300)
FRAME = pd.DataFrame({"amount": np.random.default_rng(0).normal(size=300), "shop": [f"s{row % 100}" for row in ROWS]})
LABELS = (FRAME.amount > 0).to_numpy(int)
TABLE_SCHEMA = {
    "columns": [{"name": "amount", "kind": "number"}, {"name": "shop", "kind": "category"}],
    "decimal": None,
    "date_order": None,
}
SCHEMA = Schema("table", TABLE_SCHEMA, [{"value": 0, "text": "0"}, {"value": 1, "text": "1"}])


def make_mlp_member(encoding, fold_index, weight):
    """Return a single-layer member, and its positive-class logits computed without `Predictor`."""
    features = encode_rows(encoding, FRAME, fold_index)
    coefficients = np.random.default_rng(fold_index).normal(size=(1, features.shape[1])).astype(np.float32)
    parameters = Parameters({"0.weight": coefficients, "0.bias": np.float32([0.5])})
    member = Member("mlp", Preprocessor("encoded_table", encoding, fold_index), parameters, weight, fold_index)
    return member, features @ coefficients[0] + 0.5


def make_lightgbm_member(weight, validation_fold):
    """Return a LightGBM member, and its positive-class logits computed without `Predictor`."""
    config = fit_levels(TableInputs(FRAME, TABLE_SCHEMA))
    inputs = build_feature_frame(config, FRAME)
    classifier = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(inputs, LABELS)
    kind, parameters = serialize_model(classifier, inputs[:2], classifier.predict_proba, "native")
    member = Member(kind, Preprocessor("feature_frame", config), parameters, weight, validation_fold)
    return member, classifier.predict(inputs, raw_score=True)


@pytest.fixture(scope="module")
def members_with_logits():
    """The validation folds are 1, None, 0 and 1, so no member's index is its fold."""
    folds = [Fold(ROWS[:150], ROWS[150:]), Fold(ROWS[150:], ROWS[:150])]
    encoding = encode_table(TableInputs(FRAME, TABLE_SCHEMA), Problem(LABELS, 2, ROWS, tuple(folds))).encoding
    return [
        make_mlp_member(encoding, fold_index=1, weight=1.0),
        make_lightgbm_member(weight=3.0, validation_fold=None),
        make_mlp_member(encoding, fold_index=0, weight=0.5),
        make_lightgbm_member(weight=2.0, validation_fold=1),
    ]


@pytest.fixture
def model(members_with_logits):
    return Model(
        SCHEMA, tuple(member for member, _ in members_with_logits), DecisionRule([0.0, 0.25]), code={"a.py": b"0"}
    )


@pytest.fixture
def member_logits(members_with_logits):
    return np.array([logits for _, logits in members_with_logits])


def assert_logits_equal(model, expected):
    actual = Predictor(model).predict_logits(FRAME)
    np.testing.assert_array_equal(actual[:, 0], 0)
    np.testing.assert_allclose(actual[:, 1], expected, atol=1e-5)


def replace_member(model, index, **changes):
    members = list(model.members)
    members[index] = replace(members[index], **changes)
    return replace(model, members=tuple(members))


def test_round_trip_preserves_files_digest_and_predictions(model):
    loaded = Model.from_files(model.to_files())
    assert loaded.to_files() == model.to_files()
    assert loaded.digest == model.digest
    pd.testing.assert_frame_equal(Predictor(loaded).predict(FRAME), Predictor(model).predict(FRAME), check_exact=True)


def test_logits_are_the_weighted_mean_over_members_of_different_kinds(model, member_logits):
    assert [member.kind for member in model.members] == ["mlp", "lightgbm", "mlp", "lightgbm"]
    assert_logits_equal(model, np.average(member_logits, axis=0, weights=[1, 3, 0.5, 2]))
    assert "lightgbm" in model.packages


def test_select_fold_uses_validation_fold_and_not_the_member_index(model, member_logits):
    assert model.validation_folds == [0, 1]
    assert_logits_equal(model.select_fold(0), member_logits[2])
    assert_logits_equal(model.select_fold(1), (member_logits[0] + 2 * member_logits[3]) / 3)


def test_select_fold_drops_the_inherited_digest(model):
    upgraded = Model.from_files(replace(model, inherited_digest="legacy").to_files())
    assert upgraded.digest == "legacy"
    assert upgraded.select_fold(0).digest == model.select_fold(0).digest


def test_digest_changes_with_threshold_weight_payload_tensor_and_code(model):
    mlp, booster = model.members[0].parameters, model.members[1].parameters
    variants = [
        model,
        replace(model, decision_rule=DecisionRule([0.0, 0.26])),
        replace(model, code={"predictor.py": b"1"}),
        replace(model, code={"predictor.py": b"2"}),
        replace(model, code={"members.py": b"2"}),
        replace_member(model, 0, weight=1.5),
        replace_member(model, 1, parameters=replace(booster, payload=booster.payload + b"\n")),
        replace_member(model, 0, parameters=replace(mlp, tensors=mlp.tensors | {"0.bias": np.float32([0.6])})),
    ]
    assert len({variant.digest for variant in variants}) == len(variants)


def test_few_rows_find_the_same_pieces_as_many():
    starts = np.array([[0, 1, 2, 3, 4], [0, 1, 2, 2, 2]], np.float32)
    weights = {"embedding.starts": starts, "embedding.inputs": np.array([2, 0])}
    inputs = np.random.default_rng(0).integers(-1, 6, (3, 40)).astype(np.float32)
    one_at_a_time = [_find_pieces(weights, inputs[:, [row]]) for row in range(40)]
    np.testing.assert_array_equal(np.hstack(one_at_a_time), _find_pieces(weights, inputs))
