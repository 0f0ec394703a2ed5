"""Adapts a model that sealtune did not train, from `fit` or for `split.test`, to a function from inputs to logits."""

import re
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sealtune_objectives.inference.members import LogitFunction, adapt_inputs, wrap_classifier, wrap_module
from sealtune_objectives.inference.raw_columns import Fallback, InputFormat
from sealtune_objectives.serialization.fitted_models import SerializationError, get_library_name
from sealtune_objectives.serialization.user_code import is_module, is_user_module
from sealtune_objectives.user_errors import describe_error

_GENERATED_NAME = re.compile(r"(Column_)?\d+")  # what LightGBM and CatBoost call the columns of an array


@dataclass(frozen=True)
class AdaptedModel:
    fitted: Any
    """A classifier or a `LogitNetwork`."""
    compute_logits: LogitFunction


def adapt_model(fitted: Any, example: Any) -> AdaptedModel:
    """Adapt a module, which is moved to the CPU, or a classifier. `example` holds the inputs of a few rows."""
    if is_module(fitted):
        from sealtune_objectives.function.logit_network import LogitNetwork

        network = LogitNetwork.from_module(fitted, example)
        return AdaptedModel(network, wrap_module(network))
    if predict_proba := get_predict_proba(fitted):
        return AdaptedModel(fitted, wrap_classifier(predict_proba))
    raise SerializationError(f"it returned {type(fitted).__name__}, which has no predict_proba and is not an nn.Module")


def as_classifier(fitted: Any) -> Any:
    """Convert an XGBoost `Booster`, which accepts no DataFrame, to an `XGBClassifier`. Return other models as is."""
    if (get_library_name(fitted), type(fitted).__name__) != ("xgboost", "Booster"):
        return fitted
    classifier = sys.modules["xgboost"].XGBClassifier(enable_categorical=True)
    classifier.load_model(fitted.save_raw())
    return classifier


def get_predict_proba(fitted: Any) -> Callable[[Any], Any] | None:
    is_booster = (get_library_name(fitted), type(fitted).__name__) == ("lightgbm", "Booster")
    return getattr(fitted, "predict" if is_booster else "predict_proba", None)


def _get_feature_names(fitted: Any) -> list[Any]:
    """Return the column names that `fitted` recorded, as scikit-learn, XGBoost, LightGBM and CatBoost expose them."""
    if callable(getattr(fitted, "feature_name", None)):
        return list(fitted.feature_name())
    recorded = (getattr(fitted, attribute, None) for attribute in ("feature_names_in_", "feature_names_"))
    return next((list(names) for names in recorded if names is not None), [])


def get_fitted_columns(fitted: Any, columns: Iterable[Any]) -> list[Any]:
    """Return the `columns` that `fitted` was fitted on, in its order, or an empty list if any is missing."""
    names = _get_feature_names(fitted)
    columns_by_name = {str(name).replace(" ", "_"): name for name in columns}  # LightGBM replaces spaces
    columns_by_name |= {name: name for name in columns}
    return [columns_by_name[name] for name in names] if columns_by_name.keys() >= set(names) else []


def find_input_format(fitted: Any, model: LogitFunction, example: Any, was_matrix_accessed: bool) -> InputFormat:
    """Return the format in which the classifier `fitted` was given its training rows, such as those of `example`."""
    input_format = InputFormat()
    if isinstance(example, pd.DataFrame):
        if columns := get_fitted_columns(fitted, example.columns):
            input_format["columns"] = columns
        elif not was_matrix_accessed:
            _check_feature_names(fitted, example)
    if not was_matrix_accessed:
        return input_format
    # The fit function may have read the matrix for another purpose, or have named the matrix's columns.
    matrix_format: InputFormat = {**input_format, "takes_matrix": True}
    formats = [input_format, matrix_format] if "columns" in input_format else [matrix_format, input_format]
    return next((candidate for candidate in formats if not _find_error(model, candidate, example)), formats[0])


def add_fallbacks(model: LogitFunction, input_format: InputFormat, training_frame: pd.DataFrame) -> InputFormat:
    """Return `input_format` with the fallbacks that `model` needs to predict the rows of `build_unseen_rows`."""
    rows = build_unseen_rows(training_frame)
    if not _find_error(model, input_format, rows):
        return input_format
    number_fallbacks, category_fallbacks = {}, {}
    for name, cells in training_frame[input_format.get("columns", training_frame.columns)].items():
        if cells.dtype == "category":
            level = None if cells.hasnans else cells.mode().iloc[0]
            category_fallbacks[name] = Fallback(value=level, levels=sorted(cells.dropna().unique()))
        elif cells.dtype != "str" and not cells.hasnans:
            median = cells.quantile(0.5, interpolation="lower")
            number_fallbacks[name] = Fallback(value=median.isoformat() if cells.dtype.kind == "M" else float(median))
    for fallbacks in (number_fallbacks, category_fallbacks, number_fallbacks | category_fallbacks):
        candidate: InputFormat = {**input_format, "fallbacks": fallbacks}
        if not (error_message := _find_error(model, candidate, rows)):
            return candidate
    if len(complete_rows := training_frame.dropna()[:2]):
        adapt_inputs(model, input_format)(complete_rows)  # raises the model's own error if it rejects these too
    incomplete_columns = list(training_frame.columns[training_frame.isna().any()])
    raise SerializationError(
        f"its model cannot predict a row with missing values or empty text ({error_message}). Columns with missing "
        f"values in the training rows: {incomplete_columns or 'none'}. Handle them inside the returned model, for "
        f"example in a Pipeline"
    )


def build_unseen_rows(training_frame: pd.DataFrame) -> pd.DataFrame:
    """Return two rows of missing values, which is also how a level that no development row has reaches a model.

    The second row has levels that other development rows have, but `training_frame` does not.
    """
    columns = {}
    for name, cells in training_frame.items():
        if cells.dtype == "category":
            counts = np.bincount(cells.array.codes.astype(np.int64) + 1, minlength=len(cells.dtype.categories) + 1)
            absent_code = next(iter(np.flatnonzero(counts[1:] == 0)), -1)
            columns[name] = pd.Categorical.from_codes([-1, absent_code], dtype=cells.dtype)
        else:
            columns[name] = cells.array.take([-1, -1], allow_fill=True, fill_value="" if cells.dtype == "str" else None)
    return pd.DataFrame(columns)


def _check_feature_names(fitted: Any, example: pd.DataFrame) -> None:
    """Raise `SerializationError` if a library's model was fitted on columns that the data does not have."""
    if is_user_module(type(fitted).__module__):  # its `predict_proba` may derive them
        return
    known_names = {*example.columns, *(name.replace(" ", "_") for name in example.columns)}
    names = [str(name) for name in _get_feature_names(fitted)]
    if unknown_names := [name for name in names if name not in known_names and not _GENERATED_NAME.fullmatch(name)]:
        raise SerializationError(
            f"its model was fitted on columns that `train.inputs` does not have: {unknown_names[:10]}. Derive them "
            f"inside the returned model, for example in a Pipeline, so that new rows get them too"
        )


def _find_error(model: LogitFunction, input_format: InputFormat, rows: Any) -> str | None:
    """Return why `model` cannot predict `rows` in `input_format`, or None if it can."""
    try:
        with warnings.catch_warnings(action="ignore"):
            logits = adapt_inputs(model, input_format)(rows)
    except Exception as error:  # a user's model can raise anything
        return describe_error(error)
    return None if np.isfinite(logits).all() else "it returned NaN or infinite scores"
