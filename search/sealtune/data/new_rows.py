"""Predicts new rows with a study's model or a registered model, and writes the predictions as CSV."""

from collections.abc import Callable
from typing import IO, Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from sealtune.data.files import check_encoding_is_used, open_table
from sealtune.data.header import rename_to_match
from sealtune.data.table import decode_bytes
from sealtune.errors import InputError
from sealtune_objectives.inference.cells import normalize_name
from sealtune_objectives.inference.members import adapt_inputs, to_module_inputs
from sealtune_objectives.inference.model import Model, Schema
from sealtune_objectives.inference.predictor import Predictor, iter_member_inputs
from sealtune_objectives.inference.raw_columns import InputFormat
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.schema import Label
from sealtune_objectives.inference.tensors import TensorRows, conform_tensors

_FORMULA_PATTERN = r"^(?:[=@\t\r]|[-+].)"
_NUMBER_PATTERN = r"[-+]?[\d.,]+"


def predict_rows(
    schema: Schema, predict: Callable[[Any], pd.DataFrame], data: Any, encoding: str | None = None
) -> pd.DataFrame:
    """Return one prediction per row of `data`, including empty rows. The id column, if any, comes first."""
    check_encoding_is_used(encoding, [data])
    id_column = schema.id_column
    try:
        if schema.input_kind == "tensors":
            return predict(data)
        frame = _open_rows(schema, data, encoding)
        predictions = predict(frame)
    except ValueError as error:
        raise InputError(str(error)) from None
    if id_column in frame and id_column not in predictions:
        predictions.insert(0, id_column, frame[id_column])
    return predictions.set_axis(data.index) if isinstance(data, pd.DataFrame) else predictions.reset_index(drop=True)


def preprocess_rows(model: Model, data: Any) -> list[Any]:
    """Return `data`, which is a table or arrays, in the form that each member's own object takes."""
    if model.encoder:
        is_table = model.schema.input_kind == "table"
        features = Predictor(model).encode_rows(_open_rows(model.schema, data) if is_table else data)
        return preprocess_rows(model.without_encoder(), features)
    schema = model.schema
    if "collation" in schema.inputs:
        raise InputError("This study's models take the inputs that your `collate_fn` returns. Call it instead.")
    try:
        if schema.input_kind == "table":
            rows = read_rows(schema.inputs, _open_rows(schema, data))
        else:
            tensors = TensorRows(data, n_inputs=len(schema.inputs["parts"]))
            rows = conform_tensors(schema.inputs, tensors.take(np.arange(len(tensors))))
    except ValueError as error:
        raise InputError(str(error)) from None
    member_inputs = []
    for member in model.members:
        inputs = next(iter_member_inputs(schema, [member.preprocessor], rows))
        convert = adapt_inputs(lambda converted: converted, cast(InputFormat, member.parameters.options))
        takes_matrix = member.kind in ("torch_export", "pickled_module") and schema.input_kind == "table"
        member_inputs.append(to_module_inputs(inputs)[0] if takes_matrix else convert(inputs))
    return member_inputs


def _open_rows(schema: Schema, data: Any, encoding: str | None = None) -> pd.DataFrame:
    """Return the columns of the table or file `data` that a model with `schema` uses, under their training names."""
    names = [column["name"] for column in schema.inputs["columns"]] + ([schema.id_column] if schema.id_column else [])
    keys = set(map(normalize_name, names))
    return rename_to_match(open_table(data, names, encoding, lambda name: normalize_name(name) in keys), names)


def write_csv(classes: list[Label], predictions: pd.DataFrame, file: IO[bytes]) -> None:
    """Write `predictions` with the label texts of the training file, and with spreadsheet formulas escaped."""
    label_texts = {label["value"]: label["text"] for label in classes}
    predictions = predictions.assign(prediction=predictions["prediction"].map(label_texts))
    columns = [column if column.dtype == np.float64 else _escape_formulas(column) for _, column in predictions.items()]
    table = pa.table(columns, names=_escape_formulas(pd.Series(predictions.columns)).tolist())
    pyarrow.csv.write_csv(table, file)


def _escape_formulas(column: pd.Series) -> pd.Series:
    text = (decode_bytes(column) if column.dtype == object else column).astype("str")
    return text.mask(text.str.contains(_FORMULA_PATTERN) & ~text.str.fullmatch(_NUMBER_PATTERN), "'" + text)
