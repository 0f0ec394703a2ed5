"""Builds a model's MLflow signature and input example from its schema alone, so that neither holds a real row.

The signature describes the model to serving platforms, and decides how MLflow's server decodes a request. It is not
enforced: `model_entry.py` passes every input to the model, which accepts more forms than a signature can express.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, Schema, TensorSpec
from mlflow.types.schema import AnyType

from sealtune_objectives.inference import model, schema, tensors
from sealtune_objectives.inference.predictor import build_prediction_frame

_MAX_EXAMPLE_ELEMENTS = 200_000  # MLflow writes the example as indented JSON
_MAX_EXAMPLE_COLUMNS = 500  # MLflow validates the example column by column
_OUTPUT_TYPE_BY_KIND = {"b": DataType.boolean, "i": DataType.long, "u": DataType.long, "f": DataType.double}


def build_signature(model_schema: model.Schema) -> ModelSignature:
    if model_schema.input_kind == "table":
        inputs: list[Any] = [
            ColSpec(DataType.string if _needs_text(column) else AnyType(), column["name"])
            for column in model_schema.inputs["columns"]
        ]
    elif collation := model_schema.inputs.get("collation"):  # the server would reject tensors of different lengths
        inputs = [ColSpec(AnyType(), part["name"]) for part in collation["item_format"]["parts"]]
    else:
        inputs = [
            TensorSpec(_get_request_dtype(part), (-1, *part["shape"]), part["name"])
            for part in model_schema.inputs["parts"]
        ]
    class_count = len(model_schema.classes)
    logits = np.zeros((1, class_count), np.float32)
    predictions = build_prediction_frame(logits, model.DecisionRule([0.0] * class_count), model_schema.classes)
    outputs: list[Any] = [
        ColSpec(_OUTPUT_TYPE_BY_KIND.get(dtype.kind, DataType.string), str(name))
        for name, dtype in predictions.dtypes.items()
    ]
    return ModelSignature(Schema(inputs), Schema(outputs))


def build_input_example(model_schema: model.Schema) -> Any:
    """Return one row of placeholder values, or None with a `collate_fn` or if a row is too large to log quickly."""
    if model_schema.input_kind == "table":
        row = {column["name"]: _get_placeholder(column) for column in model_schema.inputs["columns"]}
        names = pd.Index(list(row), dtype=object)  # MLflow compares it with a range; `str` raises in pandas 3.0
        return pd.DataFrame([row], columns=names) if len(row) <= _MAX_EXAMPLE_COLUMNS else None
    parts = model_schema.inputs["parts"]
    if "collation" in model_schema.inputs or sum(math.prod(part["shape"]) for part in parts) > _MAX_EXAMPLE_ELEMENTS:
        return None
    # With zeros, an attention mask would exclude every position.
    return {part["name"]: np.ones((1, *part["shape"]), _get_request_dtype(part)) for part in parts}


def _needs_text(column: schema.Column) -> bool:
    """Return whether type inference would change the cells of a text/csv request, as from `35.000` to 35."""
    return bool(column.get("grouped") or column.get("has_thousands_points") or column.get("fragile"))


def _get_placeholder(column: schema.Column) -> str | float:
    if column["kind"] == "category":
        return "example"
    if column["kind"] == "date":
        return "2000-01-01"
    return "1" if _needs_text(column) else 0.5


def _get_request_dtype(part: tensors.TensorSpec) -> np.dtype[Any]:
    """Declare narrow integers as float64, which holds them exactly and lets the model reject a fraction."""
    dtype = np.dtype(part["dtype"])
    return dtype if dtype.kind == "f" or dtype.itemsize == 8 else np.dtype(np.float64)
