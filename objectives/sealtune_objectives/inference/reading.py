"""Conversion of raw rows to a model's typed columns, shared by training and every prediction path."""

import re
from collections import defaultdict
from collections.abc import Collection
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from .cells import (
    MISSING_TOKENS,
    UnreadableInputError,
    convert_to_floats,
    convert_to_text,
    mask_spreadsheet_errors,
    normalize_name,
    raise_cell_error,
    read_values,
    unwrap_column,
)
from .parsing import parse_numbers
from .schema import Column, ColumnFormat, Content, TableSchema

_MAX_LISTED_COLUMNS = 20
PANDAS_NA_TOKENS = (
    *("#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN"),
    *("<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null"),
)
PANDAS_LITERAL_PATTERN = r"(?i:true|false|[-+]?(inf|infinity|([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,3})?))"
_PANDAS_LITERAL = re.compile(PANDAS_LITERAL_PATTERN, re.ASCII)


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


def read_categories(column: pd.Series, column_format: ColumnFormat) -> pd.Series:
    """Return the levels of `column` as strings. The conversion is idempotent."""
    codes, _ = pd.factorize(column.map(repr) if column.dtype == object else column, use_na_sentinel=False)
    cells = column[~pd.Series(codes).duplicated().to_numpy()]
    check_float_ids(cells)
    levels = (
        _restore_text_levels(cells, column_format)
        if column_format["content"] == "text"
        else _format_levels(cells, column_format)
    )
    converted = levels.astype("category") if column_format.get("verbatim") else levels
    return pd.Series(converted.array.take(codes), column.index, name=column.name)


def check_float_ids(cells: pd.Series) -> None:
    """Raise `UnreadableInputError` if `cells` contains a float too large to represent an integer ID exactly."""
    if cells.dtype.kind in "fO":
        floats = cells if cells.dtype.kind == "f" else cells.map(lambda cell: cell if isinstance(cell, float) else 0)
        max_exact_integer = 2**24 if getattr(cells.dtype, "itemsize", 8) == 4 else 2**53
        magnitudes = np.abs(convert_to_floats(floats))
        if (is_inexact := np.isfinite(magnitudes) & (magnitudes >= max_exact_integer)).any():
            raise_cell_error(
                cells, is_inexact, "a float too large to represent an ID exactly. Pass that column as text or Int64."
            )


def _restore_text_levels(cells: pd.Series, column_format: ColumnFormat) -> pd.Series:
    """Restore training levels that pandas converts on reading, such as `007` from 7 and `None` from a missing cell."""
    if cells.dtype.kind in "Mm" and cells.notna().any():
        raise_cell_error(
            cells, cells.notna(), "but the training data had text. Pass that column as text in the same format."
        )
    fragile_levels = set(column_format.get("fragile", []))
    originals = defaultdict(list)
    for level in column_format.get("fragile", []):
        originals[_parse_literal(level)].append(level)
    levels = cells.astype("str").str.strip().to_numpy(object, copy=True)
    # The cells are distinct, and usually so few that a loop is faster than pandas' string methods.
    for index, (cell, text) in enumerate(zip(cells.tolist(), levels, strict=True)):
        if isinstance(cell, str) and text in fragile_levels:
            continue
        if not isinstance(text, str) or text in PANDAS_NA_TOKENS or text.lower() in MISSING_TOKENS:
            levels[index] = parsed = None
        elif _PANDAS_LITERAL.fullmatch(text):
            parsed = _parse_literal(text)
        else:
            continue
        matches = originals.get(parsed, [])
        if len(matches) > 1 and (parsed is None or not isinstance(cell, str)):
            reason = f"which matches both {matches[0]!r} and {matches[1]!r}. Pass that column as the original text."
            raise_cell_error(cells, np.arange(len(cells)) == index, reason)
        if len(matches) == 1:
            levels[index] = matches[0]
    return pd.Series(levels, dtype="str")


def _parse_literal(level: str) -> Decimal | str | None:
    """Return the value that pandas' type inference gives a fragile `level`, or None if it becomes missing."""
    if level in PANDAS_NA_TOKENS:
        return None
    return level.lower() if level.lower() in ("true", "false", *MISSING_TOKENS) else Decimal(level)


def _format_levels(cells: pd.Series, column_format: ColumnFormat) -> pd.Series:
    """Return one canonical string per number, date or duration. Other text is kept, and becomes an unseen level."""
    text = convert_to_text(cells).reset_index(drop=True).mask(lambda text: text.isin(PANDAS_NA_TOKENS))
    if column_format["content"] == "number" and cells.dtype.kind == "O":
        is_value = parse_numbers(text, ".").notna() | parse_numbers(text, ",").notna()
    else:
        is_value = text.str.contains(r"\d") | (column_format["content"] == "number")
    is_value = (is_value & text.notna()).to_numpy()
    values = read_values(cells[is_value], column_format)
    levels = text.to_numpy(object, copy=True)
    if column_format["content"] == "date":
        levels[is_value] = [str(pd.Timestamp(value)) for value in values]
    elif column_format["content"] == "duration":
        levels[is_value] = [str(pd.Timedelta(milliseconds=round(value))) for value in values]
    else:
        separator = column_format.get("decimal") or "."
        levels[is_value] = [
            _format_numeral(*pair).replace(".", separator) for pair in zip(levels[is_value], values, strict=True)
        ]
    return pd.Series(levels, dtype="str")


def _format_numeral(text: str, value: float) -> str:
    """Format an integer exactly, and any other value in single precision, where all file formats and parsers agree."""
    if text.removeprefix("-").isdecimal():
        return str(int(text))
    return str(int(value)) if value.is_integer() else np.format_float_positional(np.float32(value), trim="-")
