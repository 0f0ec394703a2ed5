"""Conversion of raw rows to a model's typed columns, shared by training and every prediction path."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from .categories import read_categories
from .cells import UnreadableInputError, mask_spreadsheet_errors, normalize_name, read_values, unwrap_column
from .schema import Column, ColumnFormat, Content, TableSchema

_MAX_LISTED_COLUMNS = 20


def read_rows(schema: TableSchema, rows: Any) -> pd.DataFrame:
    """Return exactly the columns of `schema`, in order, as floats, dates and strings. The conversion is idempotent."""
    frame = _select_columns(rows, [column["name"] for column in schema["columns"]])
    typed = {
        column["name"]: _read_column(unwrap_column(frame[column["name"]]), column, schema)
        for column in schema["columns"]
    }
    return pd.DataFrame(typed, index=frame.index, copy=False)


def add_index_columns(frame: pd.DataFrame, names: Collection[object]) -> pd.DataFrame:
    """Return `frame` with a column for each index level named in `names`, unless that column already exists."""
    requested = set(map(normalize_name, names)) - set(map(normalize_name, frame.columns))
    levels = [name for name in frame.index.names if name is not None and normalize_name(name) in requested]
    return frame.assign(**{str(name): frame.index.get_level_values(name) for name in levels})


def _read_column(cells: pd.Series, column: Column, schema: TableSchema) -> Any:
    if schema.get("masks_spreadsheet_errors"):
        cells = mask_spreadsheet_errors(cells)
    if column["kind"] == "category" and "content" not in column:
        return cells.array  # passed through: `match_levels` matches the values to levels
    content: Content = "date" if column["kind"] == "date" else "number"
    column_format: ColumnFormat = {"content": content, "decimal": schema["decimal"], "date_order": schema["date_order"]}
    column_format.update(column)
    return (
        read_categories(cells, column_format).array
        if column["kind"] == "category"
        else read_values(cells, column_format)
    )


def _select_columns(rows: Any, names: list[str]) -> pd.DataFrame:
    if hasattr(rows, "to_pandas"):  # an Arrow or Polars table
        rows = rows.to_pandas()
    is_one_record = isinstance(rows, dict) and not any(np.ndim(value) for value in rows.values())
    frame = add_index_columns(pd.DataFrame([rows] if is_one_record else rows), names)
    if duplicated := [name for name in frame.columns[frame.columns.duplicated()] if name in names]:
        raise UnreadableInputError(f"The input has several columns named {duplicated[0]!r}. Keep only one.")
    index_by_name = {normalize_name(name): index for index, name in enumerate(frame.columns)}
    index_by_name |= {name: index for index, name in enumerate(frame.columns)}
    indices = {name: index_by_name.get(name, index_by_name.get(normalize_name(name))) for name in names}
    if missing := [name for name, index in indices.items() if index is None]:
        listed = ", ".join(map(repr, missing[:_MAX_LISTED_COLUMNS]))
        if len(missing) > _MAX_LISTED_COLUMNS:
            listed += f" and {len(missing) - _MAX_LISTED_COLUMNS} more"
        raise UnreadableInputError(f"The input is missing columns that the model requires: {listed}.")
    return frame.iloc[:, list(indices.values())].set_axis(list(indices), axis=1)
