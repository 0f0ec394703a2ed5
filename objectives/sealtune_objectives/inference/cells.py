"""Conversion of cells to numbers, dates and category levels, independent of the column's dtype.

A cell's value never depends on other cells. Other cells can only cause it to be rejected as ambiguous.
"""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from .network import Array
from .parsing import DAY_AND_MONTH, ISO_DATE, parse_dates, parse_durations, parse_numbers
from .schema import ColumnFormat

MISSING_TOKENS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null")
MISSING_LEVEL = ""
_SPREADSHEET_ERRORS = (
    *("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!", "#FIELD!", "#BLOCKED!"),
    *("#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#GETTING_DATA", "#ERROR!"),
    # Excel exports them in the user's language: German, French and Spanish.
    *("#WERT!", "#BEZUG!", "#ZAHL!", "#NV", "#VALEUR!", "#NOM?", "#NOMBRE!", "#NUL!"),
    *("#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¡NUM!", "#¡NULO!", "#¿NOMBRE?", "#N/D"),
)
_NUMERAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_REMEDIES = {
    "number": "Format that column like 1234.5, or tune with `decimal='.'` or `decimal=','`.",
    "date": "Format that column like 2024-12-31, or tune with `date_order='day-first'` or `date_order='month-first'`.",
}


class UnreadableInputError(ValueError):
    """The input rows cannot be parsed in the format of the training rows."""


def normalize_name(name: object) -> str:
    """Return a key for comparing column names that ignores case, extra whitespace and Unicode normalization form."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def is_number_column(column: pd.Series) -> bool:
    return bool(is_numeric_dtype(column) or is_bool_dtype(column))


def unwrap_column(column: pd.Series) -> pd.Series:
    """Convert a sparse, categorical, Arrow boolean or Period column to a standard dtype. Return others unchanged."""
    if isinstance(column.dtype, pd.SparseDtype):
        return column.sparse.to_dense()
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = unwrap_column(pd.Series(column.cat.categories).infer_objects())
        # Nullable dtypes allow missing values.
        levels = levels.convert_dtypes() if levels.dtype.kind in "iub" else levels
        return pd.Series(
            levels.array.take(column.cat.codes.to_numpy(), allow_fill=True), column.index, name=column.name
        )
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "b":  # pandas does not treat it as numeric
        return column.astype("boolean")
    return column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else column


def mask_spreadsheet_errors(column: pd.Series) -> pd.Series:
    """Return `column` with the error values of spreadsheet formulas, such as `#DIV/0!`, as missing values."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = column.cat.categories
        is_error = mask_spreadsheet_errors(pd.Series(levels)).isna().to_numpy()
        return column.cat.remove_categories(levels[is_error]) if is_error.any() else column
    if column.dtype.kind not in "OU":
        return column
    if column.dtype == object:
        text = column.map(lambda cell: cell if isinstance(cell, str) else "").astype("str")
    else:
        text = column.astype("str")
    if not text.str.contains("#", regex=False).any():
        return column
    return column.mask(text.str.strip().str.upper().isin(_SPREADSHEET_ERRORS).to_numpy())


def convert_to_text(column: pd.Series) -> pd.Series:
    """Return `column` as stripped strings, with every token in `MISSING_TOKENS` converted to a missing value."""
    text = column.astype("str").str.strip()
    return text.mask(text.str.lower().isin(MISSING_TOKENS))


def factorize_text(column: pd.Series) -> tuple[Array, pd.Series]:
    """Return each row's index into the distinct values (-1 if missing), and those values as strings."""
    codes, raw_values = pd.factorize(column.astype("str"))
    merged, values = pd.factorize(convert_to_text(pd.Series(raw_values)))
    return np.append(merged, -1)[codes], pd.Series(values, dtype="str")


def normalize_level(value: Any) -> str:
    """Return the canonical key of a category or label: `7` equals `7.0`, and `Yes` equals ` yes`."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return normalize_name(value)


def factorize_levels(column: pd.Series) -> tuple[Array, list[str]]:
    """Return each row's index into the level keys (-1 if missing), and the keys. A Categorical's are not normalized."""
    codes, values = pd.factorize(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return codes, [str(value) for value in values]
    keys = pd.Series([normalize_level(value) for value in values.tolist()], dtype=object)
    merged, levels = pd.factorize(keys.mask(keys.isin(MISSING_TOKENS)))
    return np.append(merged, -1)[codes], levels.tolist()


def match_levels(column: pd.Series, levels: list[str]) -> Array:
    """Return each row's index into the training `levels`, or -1 if its value is not among them."""
    codes, keys = factorize_levels(column)
    index_by_level = {level: index for index, level in enumerate(levels)}
    if unmatched_numerals := [key for key in keys if key not in index_by_level and _NUMERAL.fullmatch(key)]:
        # A numeral that equals no level as text is matched by value, so 7 matches the level "007".
        index_by_value = {
            Decimal(level): index_by_level[level] for level in reversed(levels) if _NUMERAL.fullmatch(level)
        }
        index_by_level |= {key: index_by_value.get(Decimal(key), -1) for key in unmatched_numerals}
    index_by_code = np.array(
        [index_by_level.get(key, -1) for key in (*keys, MISSING_LEVEL)]
        # A missing cell has code -1, which selects the last entry.
    )
    return np.asarray(index_by_code[codes])


def convert_to_floats(column: pd.Series) -> Array:
    """Return a numeric or boolean `column` as float64, with NaN for missing values."""
    return np.asarray(column.to_numpy(dtype=np.float64, na_value=np.nan))


def read_values(column: pd.Series, column_format: ColumnFormat) -> Array:
    """Return the numbers, dates or durations in an unwrapped `column`, parsing them if they are text."""
    content, decimal, order = column_format["content"], column_format.get("decimal"), column_format.get("date_order")
    if content == "date" and column.dtype.kind == "M":
        return np.asarray(pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]"))
    if content == "date":
        if column.dtype == "str" and column.dropna().str.fullmatch(ISO_DATE).all():
            with suppress(ValueError, ImportError):  # fast path, as for numbers below
                return np.asarray(column.astype("timestamp[us][pyarrow]").astype("datetime64[us]").to_numpy())
        orders = ("day-first", "month-first") if order == "day-first" else ("month-first", "day-first")
        return _parse_column(column, content, parse_dates, orders, None if order else DAY_AND_MONTH)
    if content == "duration" and column.dtype.kind == "m":
        return convert_to_floats(column.astype("timedelta64[us]") / pd.Timedelta(milliseconds=1))
    if column_format.get("grouped"):  # MLflow's server passes the numbers of such a column as objects
        column = column.infer_objects() if column.dtype == object else column
    if is_number_column(column):
        numbers = convert_to_floats(column)
        if column_format.get("grouped") and (fractional := numbers % 1 > 0).any():
            reason = "but the training data had integers with '.' as thousands separator. Remove the separators."
            raise_cell_error(column, fractional, reason)
        return numbers
    if content == "duration":
        return _parse_column(column, content, lambda text, _: parse_durations(text), ("", ""), None)
    if decimal == "," and column.dtype == object:  # a spreadsheet column may mix numbers and strings
        column = column.map(lambda cell: cell if isinstance(cell, str) else str(cell).replace(".", ","), "ignore")
    if decimal != "," and column.dtype == "str":
        with suppress(ValueError, ImportError):  # fast path for machine-formatted numbers
            column[:100].astype("float64[pyarrow]")  # try a sample first: a failing cast of the whole column is slow
            return convert_to_floats(column.astype("float64[pyarrow]"))
    separators = (",", ".") if decimal == "," else (".", ",")
    return _parse_column(column, content, parse_numbers, separators, None if decimal else ".*,")


def raise_cell_error(column: pd.Series, is_invalid: Any, reason: str) -> NoReturn:
    """Raise `UnreadableInputError` for the first cell where `is_invalid` is true.

    The message gives a line number if the index is named "line", as it is for rows read from a file.
    """
    index = int(np.argmax(is_invalid))
    cell = str(column.iloc[index]).strip()[:80]
    index_name = column.index.name if column.index.name in ("line", "row") else "row"
    raise UnreadableInputError(
        f"The column {column.name!r} contains {cell!r} at {index_name} {column.index[index]}, {reason}"
    )


def _parse_column(
    column: pd.Series,
    content: str,
    parse: Callable[[pd.Series, str], pd.Series],
    conventions: tuple[str, str],
    ambiguous_pattern: str | None,
) -> Array:
    """Parse each cell with the first of the two `conventions` that accepts it.

    A cell that has different values under the two is rejected if it matches `ambiguous_pattern`, or if any cell of the
    column requires the second convention.
    """
    codes, text = factorize_text(column)
    values = parse(text, conventions[0])
    unparsed = text[values.isna()]
    if len(unparsed) or ambiguous_pattern:
        candidates = text if len(unparsed) else text[text.str.match(ambiguous_pattern)]
        alternative = parse(candidates, conventions[1]).reindex(text.index)
        values = values.fillna(alternative)
        if len(invalid := text.index[values.isna()]):
            raise_cell_error(
                column,
                codes == invalid[0],
                f"but the training data had {content}s. Correct the cell or leave it empty.",
            )
        if len(ambiguous := text.index[alternative.notna() & (alternative != values)]):
            context = f" because the column also contains {unparsed.iloc[0]!r}" if len(unparsed) else ""
            raise_cell_error(column, codes == ambiguous[0], f"which is ambiguous{context}. {_REMEDIES[content]}")
    return np.asarray(values.reindex(codes).to_numpy())
