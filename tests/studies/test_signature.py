"""Tests that a logged model has a signature, and that it accepts every form of request nevertheless."""

import json
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema
from mlflow.utils.proto_json_utils import parse_tf_serving_input
from torch.utils.data import TensorDataset

import sealtune
from support import QUICK, make_customer_frame


def load_champion(study):
    uri = study.promote(replace=True).uri
    return mlflow.pyfunc.load_model(uri), Path(mlflow.artifacts.download_artifacts(uri))


def post_request(model, body, content_type="application/json"):
    text = body if isinstance(body, str) else json.dumps(body)
    response = scoring_server.invocations(text, content_type, model, model.metadata.get_input_schema())
    return pd.DataFrame(json.loads(response.response)["predictions"])


def assert_same_probabilities(actual, expected):
    np.testing.assert_allclose(actual.iloc[:, -1], expected.iloc[:, -1], atol=1e-6)


def build_json_requests(rows):
    records = json.loads(rows.to_json(orient="records"))
    return [
        {"dataframe_records": records},
        {"dataframe_split": json.loads(rows.to_json(orient="split"))},
        {"instances": records},
        {"inputs": records},
        {"inputs": {name: [record[name] for record in records] for name in rows}},
    ]


def test_table_model_accepts_every_form_and_its_example_is_synthetic(study):
    model, directory = load_champion(study)
    signature = model.metadata.signature
    assert signature.inputs.input_names() == study.summary()["features"]
    rows = make_customer_frame(30, seed=1)
    rows.loc[0, ["age", "plan"]] = None
    expected = study.predict(rows)
    assert signature.outputs.input_names() == list(expected)
    assert [output.name for output in signature.outputs.input_types()] == ["string", "double", "double"]

    typed = rows.astype({"age": "Int64", "plan": "category"})
    for request in (typed, rows.iloc[:, ::-1], rows.rename(columns=str.upper), rows.set_index("plan"), pa.table(rows)):
        assert_same_probabilities(model.predict(request), expected)
    for request in build_json_requests(rows):
        assert_same_probabilities(post_request(model, request), expected)
    with pytest.raises(mlflow.MlflowException, match="missing columns that the model requires: 'age'"):
        model.predict(rows.drop(columns="age"))

    assert len(post_request(model, (directory / "serving_input_example.json").read_text())) == 1
    assert set(model.input_example.iloc[0]) == {0.5, "example"}


@pytest.mark.filterwarnings("ignore")
def test_signatures_of_other_models_are_still_enforced(study):
    load_champion(study)
    signature = mlflow.models.ModelSignature(Schema([ColSpec("double", "usage")]))
    mlflow.pyfunc.save_model("other", python_model=lambda rows: rows, signature=signature, pip_requirements=[])
    with pytest.raises(mlflow.MlflowException, match="Failed to enforce schema"):
        mlflow.pyfunc.load_model("other").predict(pd.DataFrame({"usage": ["high"]}))


@pytest.mark.system
def test_csv_request_keeps_thousands_points_and_numeral_levels(databases):
    generator = np.random.default_rng(0)
    numbers = pd.DataFrame({name: generator.integers(1, 40, 1000) * 1000 for name in ("limit", "amount")})
    rows = numbers.map(lambda value: f"{value:,}".replace(",", "."))
    rows.loc[100:, "amount"] += ",50"
    rows["release"] = generator.choice(["1.1", "1.10", "beta"], 1000)
    rows["churned"] = (numbers.limit + numbers.amount > 50_000) | (rows.release == "1.10")
    rows.to_csv("rows.csv", sep=";", index=False)
    study = sealtune.tune("rows.csv", decimal=",", **QUICK | {"trials": 1})
    model, _ = load_champion(study)

    request = rows[:100].query("release != 'beta'").copy()
    request.loc[request.index[0], "limit"] = numbers.loc[request.index[0], "limit"] = None
    expected = study.predict(request)
    assert_same_probabilities(post_request(model, request.to_csv(index=False), "text/csv"), expected)
    parsed = request.assign(limit=numbers.limit, amount=numbers.amount)
    assert_same_probabilities(model.predict(parsed), expected)
    for body in [*build_json_requests(request), *build_json_requests(parsed)]:
        assert_same_probabilities(post_request(model, body), expected)
    with pytest.raises(mlflow.MlflowException, match="thousands separator"):
        post_request(model, build_json_requests(parsed.assign(limit=35.5))[0])
    assert len(model.predict(model.input_example)) == 1

    for body in build_json_requests(parsed.assign(limit="1.234")):  # a column of integers has only one reading
        assert_same_probabilities(post_request(model, body), study.predict(parsed.assign(limit=1234)))
    for cell, value in ((1.234, 1.234), ("1.234", 1234.0), (-35.125, -35.125)):
        expected = study.predict(parsed.assign(amount=value))
        for body in build_json_requests(parsed.assign(amount=cell)):
            if body.keys() & {"inputs", "instances"}:
                with pytest.raises(mlflow.MlflowException, match=r"'amount'.*ambiguous.*dataframe_records"):
                    post_request(model, body)
            else:
                assert_same_probabilities(post_request(model, body), expected)


class TwoInputNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.EmbeddingBag(5, 2), torch.nn.Linear(3, 2)

    def forward(self, tokens, numbers):
        return self.embedding(tokens) + self.head(numbers)


@pytest.mark.system
def test_tensor_model_accepts_tuples_tensors_datasets_and_other_dtypes(databases):
    generator = np.random.default_rng(0)
    tokens, numbers = generator.integers(0, 5, (300, 4)), generator.normal(size=(300, 3)).astype(np.float32)
    settings = {"trials": 1, "folds": 1, "max_epochs": 2, "baselines": False, "workers": 0, "name": "pair"}
    study = sealtune.tune(((tokens, numbers), numbers[:, 0] > 0.5), network=lambda *_: TwoInputNetwork(), **settings)
    model, directory = load_champion(study)
    assert [spec.shape for spec in model.metadata.get_input_schema()] == [(-1, 4), (-1, 3)]

    expected, tensors = study.predict((tokens, numbers)), (torch.tensor(tokens), torch.tensor(numbers))
    for request in ((tokens.astype(np.int32), numbers.astype(np.float64)), tensors, TensorDataset(*tensors)):
        assert_same_probabilities(model.predict(request), expected)
    assert_same_probabilities(post_request(model, {"inputs": {"0": tokens.tolist(), "1": numbers.tolist()}}), expected)
    with pytest.raises(mlflow.MlflowException, match="a cast would change"):
        model.predict((tokens + 0.5, numbers))
    large = {"inputs": {"0": [[2**53 + 1] * 4], "1": [[0, 0, 0]]}}
    assert parse_tf_serving_input(large, model.metadata.get_input_schema())["0"][0, 0] == 2**53 + 1
    assert len(post_request(model, (directory / "serving_input_example.json").read_text())) == 1
