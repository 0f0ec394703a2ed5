"""Infer column types from the main table, and apply them to the validation and test data."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sealtune.data.kinds import cast_column, infer_content, merges_levels
from sealtune.errors import InputError
from sealtune_objectives.inference import cells
from sealtune_objectives.inference.categories import PANDAS_LITERAL_PATTERN, PANDAS_NA_TOKENS, check_float_ids
from sealtune_objectives.inference.schema import ColumnFormat


@contextmanager
def prefix_input_errors(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (cells.UnreadableInputError, InputError) as error:
        raise InputError(f"{prefix}{error}") from None


def get_unusable_reason(column: pd.Series) -> str | None:
    """Return "lists" or "binary" if the column contains such cells, and None otherwise."""
    if column.dtype.kind not in "OS" or infer_dtype(column) == "string":
        return None
    types = set(map(type, column.dropna()))
    if types & {list, dict, set, tuple, np.ndarray}:
        return "lists"
    return "binary" if bytes in types else None


def concat_and_cast_column(
    parts: dict[str, pd.Series], locales: list[ColumnFormat], declared_as: set[str]
) -> tuple[pd.Series, ColumnFormat]:
    """Concatenate one column of all input tables, and return it typed, with its format.

    `parts` is keyed by error message prefix, main table first, and `locales` has one entry per part. `declared_as`
    contains the settings that name this column, such as "category" or "time".
    """
    main = next(iter(parts.values()))
    must_be_values = bool(declared_as & {"number", "time"})
    is_categorical = main.dtype == "category" and not must_be_values
    parts = {prefix: cells.unwrap_column(part) for prefix, part in parts.items()}
    main = next(iter(parts.values()))
    if is_categorical and infer_dtype(main) in ("string", "interval", "mixed", "mixed-integer"):
        return _keep_verbatim(pd.concat([part.astype("str") for part in parts.values()], ignore_index=True))

    is_category = is_categorical or "category" in declared_as
    may_be_text = is_category or bool(declared_as & {"drop", "id", "group"})
    for prefix, part in parts.items():
        if is_category and part.dtype.kind == "f":
            with prefix_input_errors(prefix):
                check_float_ids(part)
        if may_be_text and main.dtype.kind in "iu" and part.dtype.kind == "f":
            parts[prefix] = part.convert_dtypes()  # concatenating as floats would round large ids
    try:
        column, column_format = _parse_values(parts, locales, "number" in declared_as)
    except InputError:
        if must_be_values or not may_be_text:
            raise
        return _concat_as_text(parts)
    if not must_be_values:
        if may_be_text and merges_levels(main, column[: len(main)].set_axis(main.index)):
            return _concat_as_text(parts)
        if not may_be_text and _are_large_ids(column):
            return _concat_as_text(parts)
    return column, column_format


def find_fragile_levels(column: pd.Series, development: pd.Series, verbatim: bool) -> list[str]:
    """Return the levels of a text column that another reader would parse as a number, a boolean or a missing value.

    Numeric and boolean levels come only from `development`. If the column has missing cells, pandas' NA tokens such as
    `None` are treated as missing and omitted.
    """
    levels = development.dropna().drop_duplicates()
    retyped = levels[levels.str.fullmatch(PANDAS_LITERAL_PATTERN)]
    if not verbatim:
        retyped = retyped[~retyped.str.lower().duplicated()]
    markers = column[column.str.lower().isin(cells.MISSING_TOKENS) | column.isin(PANDAS_NA_TOKENS)]
    if column.hasnans:
        markers = markers[~markers.isin(PANDAS_NA_TOKENS)]
    return sorted({*retyped, *markers.unique()})


def _parse_values(
    parts: dict[str, pd.Series], locales: list[ColumnFormat], is_number: bool
) -> tuple[pd.Series, ColumnFormat]:
    main = next(iter(parts.values()))
    column_format = locales[0].copy()
    with prefix_input_errors():
        content = "number" if is_number else infer_content(main)
    column_format["content"] = content
    if content == "text":
        return _concat_as_text(parts)
    parsed = []
    for (prefix, part), part_locale in zip(parts.items(), locales, strict=True):
        # A validation or test file may resolve a convention that is ambiguous in the main table.
        part_format = column_format.copy()
        part_format["decimal"] = column_format["decimal"] or part_locale["decimal"]
        part_format["date_order"] = column_format["date_order"] or part_locale["date_order"]
        with prefix_input_errors(prefix):
            parsed.append(cast_column(part, part_format))
            if content == "number" and part_format["decimal"] is None and part.attrs.get("separator") == ";":
                _check_no_ambiguous_points(part)
    column = pd.concat(parsed, ignore_index=True)
    if column.dtype == object:  # booleans in one file, and numbers or missing values in another
        column = pd.Series(np.concatenate([cells.convert_to_floats(part) for part in parsed]))
    if content == "number" and column_format["decimal"] == "," and main.dtype == "str":
        has_points = bool(main.str.contains(".", regex=False).any())
        if not (column % 1 > 0).any():
            column_format["grouped"] = has_points
        elif has_points and not main.str.contains(r",\d{3}").any():
            column_format["has_thousands_points"] = True
    return column, column_format


def _check_no_ambiguous_points(column: pd.Series) -> None:
    """Raise if a cell contains a point, which in a semicolon-separated file may be a thousands separator."""
    if (is_ambiguous := column.str.contains(".", regex=False)).any():
        cells.raise_cell_error(column, is_ambiguous, "which is ambiguous. Set `decimal='.'` or `decimal=','`.")


def _concat_as_text(parts: dict[str, pd.Series]) -> tuple[pd.Series, ColumnFormat]:
    column_format = ColumnFormat(content="text")
    return pd.concat([cast_column(part, column_format) for part in parts.values()], ignore_index=True), column_format


def _keep_verbatim(text: pd.Series) -> tuple[pd.Series, ColumnFormat]:
    column = text.str.strip().replace("", None)
    levels = column.drop_duplicates()
    are_folded = len(set(cells.factorize_levels(levels)[0])) < len(levels)
    return column, ColumnFormat(content="text", verbatim=are_folded)


def _are_large_ids(column: pd.Series) -> bool:
    """Return whether the column has repeated integers that float64 cannot distinguish."""
    if column.dtype.kind not in "iu" or not (column.abs() >= 2**53).any():
        return False
    return bool(column.astype("float64").nunique() < column.nunique() <= len(column) / 2)
