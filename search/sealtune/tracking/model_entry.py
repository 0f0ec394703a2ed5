"""The file that MLflow runs to load a sealtune model. It is copied into the model, and needs no sealtune."""

import functools
import importlib.util
import re
import sys
import uuid
from pathlib import Path
from typing import Any

import mlflow.models
import mlflow.pyfunc
import numpy as np
import pandas as pd

_PARSES_INPUT = "sealtune_parses_input"
"""The key in an MLflow model's metadata that exempts it from the enforcement of its signature."""
_AMBIGUOUS_NUMERAL = re.compile(r"-?[1-9]\d{0,2}\.\d\d[1-9]")
"""Both the text of a float and an integer with a thousands separator. A float's text has no trailing zero."""


class SealtuneModel(mlflow.pyfunc.PythonModel):  # type: ignore[misc,name-defined,unused-ignore]
    def load_context(self, context: Any) -> None:
        directory = Path(context.artifacts["predictor"])
        # A unique package name lets each loaded model run the code that it was tested with.
        name = f"sealtune_shipped_{uuid.uuid4().hex}"
        package = importlib.util.spec_from_file_location(name, directory / "code" / "__init__.py")
        assert package is not None
        sys.modules[name] = importlib.util.module_from_spec(package)
        self.predictor = importlib.import_module(f"{name}.predictor").Predictor.from_directory(directory)
        _install_enforcement_exemption()

    # With this type hint MLflow passes any input through; with most others it would coerce the rows to a schema.
    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            _check_converted_numbers(self.predictor.model.schema, model_input)
            return self.predictor.predict(model_input)
        except ValueError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from None


def _check_converted_numbers(schema: Any, rows: Any) -> None:
    """Raise `ValueError` if a cell of a column of amounts such as `1.234,50` may be a JSON number that became text.

    In an `inputs` or `instances` request, MLflow's server converts 1.234 and "1.234" to the same NumPy string.
    """
    if schema.input_kind != "table" or not isinstance(rows, dict | list):
        return
    names = {column["name"] for column in schema.inputs["columns"] if column.get("has_thousands_points")}
    records = [record for record in (rows if isinstance(rows, list) else [rows]) if isinstance(record, dict)]
    for record in records:
        for name in names & record.keys():
            for cell in record[name] if isinstance(record[name], np.ndarray) else [record[name]]:
                if isinstance(cell, np.str_) and _AMBIGUOUS_NUMERAL.fullmatch(cell):
                    raise ValueError(
                        f"The column {name!r} contains {cell}, which is ambiguous: the training data had decimal "
                        f"commas, and an `inputs` or `instances` request does not distinguish numbers from text. Send "
                        f"the rows as `dataframe_records` or `dataframe_split`."
                    )


def _install_enforcement_exemption() -> None:
    """Make MLflow pass the input unchanged to models that have `_PARSES_INPUT`. Other models are not affected.

    Enforcing any signature rejects inputs that the predictor reads: Arrow tables, names in another case, other dtypes,
    tuples, tensors and Datasets. It also converts each `AnyType` cell in Python. MLflow has no option to disable it.
    """
    predict = mlflow.pyfunc.PyFuncModel.predict
    if hasattr(predict, _PARSES_INPUT):
        return

    @functools.wraps(predict)
    def predict_with_exemption(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if _PARSES_INPUT in (getattr(self.metadata, "metadata", None) or {}):
            return self.unwrap_python_model().predict(None, data)
        return predict(self, data, *args, **kwargs)

    setattr(predict_with_exemption, _PARSES_INPUT, True)
    mlflow.pyfunc.PyFuncModel.predict = predict_with_exemption


mlflow.models.set_model(SealtuneModel())
