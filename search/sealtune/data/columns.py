"""Infer each column's type and format from the main table, and apply them to the validation and test data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype

from sealtune.errors import InputError
from sealtune.settings import LocaleOptions
from sealtune_objectives.inference import cells, parsing
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.reading import PANDAS_LITERAL_PATTERN, PANDAS_NA_TOKENS, check_float_ids
from sealtune_objectives.inference.schema import ColumnFormat, ColumnKind, Content

_MAX_SAMPLED_ROWS = 5_000
_MAX_INTEGER_DIGITS = 18  # any integer with this many digits fits in int64
_MAX_INVALID_FRACTION = 0.05
_MIN_OVERRIDE_FRACTION = 0.25
_POINT_DECIMAL = r"-?((0|\d{4,})\.\d+|\d+\.(\d\d?|\d{4,}))"
_TYPED_CONTENT: dict[str, Content] = {"M": "date", "m": "duration"}


def get_column_kind(column: pd.Series) -> ColumnKind:
    """Return the kind of a column that is already typed."""
    if cells.is_number_column(column):
        return "number"
    return "date" if column.dtype.kind == "M" else "category"


def infer_locales(frame: pd.DataFrame, configured: LocaleOptions) -> tuple[dict[str, ColumnFormat], LocaleOptions]:
    """Return the decimal mark and date order of each column, and those of the table as a whole.

    A column's own cells take precedence. If they are ambiguous, `configured` applies, or else the convention on which
    all unambiguous columns agree.
    """
    detected = {name: _detect_locale(column, configured) for name, column in frame.items()}
    shared = {}
    for key, setting in configured:
        conventions = {locale[key] for locale in detected.values() if key in locale}
        shared[key] = setting or (conventions.pop() if len(conventions) == 1 else None)
    column_formats: dict[str, Any] = {name: shared | locale for name, locale in detected.items()}
    return column_formats, LocaleOptions.model_validate(shared)


def infer_content(column: pd.Series) -> Content:
    """Infer the content type. Raise `UnreadableInputError` if a numeric or date column has a few unparsable cells."""
    if column.dtype.kind != "O":
        return "number" if cells.is_number_column(column) else _TYPED_CONTENT.get(column.dtype.kind, "text")
    text = cells.convert_to_text(column)
    if are_codes(text):
        return "text"
    if parse_literal_numbers(text) is not None:
        return "number"
    if text.dropna().str.fullmatch(parsing.ISO_DATE).all():
        return "date"
    codes, distinct = cells.factorize_text(text)
    rows = np.bincount(codes[codes >= 0], minlength=len(distinct))
    if distinct.str.fullmatch(parsing.DURATION).any() and parsing.parse_durations(distinct).notna().all():
        return "duration"
    content: Content = "number"
    is_valid = _is_parsable(distinct, parsing.parse_numbers, ".", ",")
    if rows[distinct.str.lower().str.fullmatch(parsing.DATE)].sum() > rows[is_valid].sum():
        content = "date"
        is_valid = _is_parsable(distinct, parsing.parse_dates, "month-first", "day-first")
    if is_valid.all():
        return content
    invalid_fraction = rows[~is_valid].sum() / rows.sum()
    is_varied = is_valid.sum() > 20  # too many values for a category, so more invalid cells count as errors
    has_few_words = (~is_valid).sum() <= 3 or invalid_fraction <= 4 * _MAX_INVALID_FRACTION
    if invalid_fraction <= _MAX_INVALID_FRACTION or (is_varied and has_few_words):
        remedy = "Correct or clear the cell, remove the line if it is not data, or set `category` or `drop`"
        cells.raise_cell_error(
            column, codes == np.argmin(is_valid), f"but otherwise {content}s. {remedy} for that column."
        )
    return "text"


def cast_column(column: pd.Series, column_format: ColumnFormat) -> pd.Series:
    """Convert `column` to its dtype in a `Table`. Integers and booleans stay exact, and text stays verbatim."""
    content = column_format["content"]
    if content == "text":
        return cells.convert_to_text(column.convert_dtypes() if cells.is_number_column(column) else column)
    if content == "number" and cells.is_number_column(column):
        return column
    literals = parse_literal_numbers(cells.convert_to_text(column)) if content == "number" else None
    if literals is not None and (literals.dtype.kind != "f" or column_format.get("decimal") != ","):
        return literals
    return pd.Series(cells.read_values(column, column_format), column.index, name=column.name)


def parse_literal_numbers(text: pd.Series) -> pd.Series | None:
    """Parse machine-formatted numbers or booleans exactly with Arrow's fast cast, or return None."""
    array = pa.array(text)
    for number_type in (pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            array[:100].cast(number_type)  # fail early, because a failing cast of a whole column is slow
            nullable = {pa.int64(): pd.Int64Dtype()} if array.null_count else {}
            numbers: pd.Series = array.cast(number_type).to_pandas(types_mapper=nullable.get)
            return numbers.set_axis(text.index).rename(text.name)
    if (lower := text.str.lower()).dropna().isin(["true", "false"]).all():
        return (lower == "true").astype("boolean").mask(text.isna())
    return None


def merges_levels(raw: pd.Series, numbers: pd.Series) -> bool:
    """Return whether parsing merged distinct codes such as `1.1` and `1.10`. Merging `1` and `1.0` is allowed."""
    if raw.dtype.kind != "O" or numbers.dtype.kind != "f":
        return False
    fractional = numbers % 1 > 0
    return bool(cells.convert_to_text(raw[fractional]).nunique() > numbers[fractional].nunique())


def _is_parsable(text: pd.Series, parse: Callable[[pd.Series, str], pd.Series], first: str, second: str) -> Array:
    values = parse(text, first)
    return np.asarray(values.fillna(parse(text[values.isna()], second)).notna())


def are_codes(text: pd.Series) -> bool:
    """Return whether `text` contains zero-padded codes such as `007`, or digit strings too long for int64."""
    is_padded = text.str.startswith("0").any() and text.str.match(r"0[\dxX]").any()
    if not is_padded and not (text.str.len() > _MAX_INTEGER_DIGITS).any():
        return False
    if not text.dropna().str.isalnum().all():
        return False
    if is_padded:
        return True
    numbers = parse_literal_numbers(text)
    return numbers is None or numbers.dtype.kind == "f"


def _detect_locale(column: pd.Series, configured: LocaleOptions) -> dict[str, str]:
    """Return the decimal mark or date order that the column's unambiguous cells show, if any."""
    if column.dtype.kind != "O":
        return {}
    raw = column[column.map(lambda cell: isinstance(cell, str))] if column.dtype == object else column.dropna()
    sample = cells.factorize_text(raw.iloc[:: len(raw) // _MAX_SAMPLED_ROWS + 1])[1]
    if sample.str.match(parsing.DAY_AND_MONTH).any() and sample.str.lower().str.fullmatch(parsing.DATE).mean() > 0.5:
        text = cells.factorize_text(raw)[1]
        days = text.str.replace(r"[ ,T].*", "", regex=True).drop_duplicates()
        too_large = days.str.extract(parsing.DAY_AND_MONTH).astype(float) > 12
        if too_large[0].any() and too_large[1].any():
            raise InputError(f"Column {column.name!r} mixes day-first and month-first dates. Use one date order.")
        return _choose_convention(
            "date_order", {"day-first": too_large[0].mean(), "month-first": too_large[1].mean()}, configured
        )
    if sample.str.fullmatch(_POINT_DECIMAL).mean() > 0.5:
        return {"decimal": "."}
    for text in (sample, raw.astype("str")):
        if not (has_mark := text.str.contains("[.,]")).any():
            continue
        marked = cells.factorize_text(text[has_mark])[1]
        by_point, by_comma = (parsing.parse_numbers(marked, mark).notna() for mark in ".,")
        if (by_point | by_comma).mean() <= 1 - _MAX_INVALID_FRACTION:
            break
        if (by_point != by_comma).any():
            return _choose_convention(
                "decimal", {".": (by_point & ~by_comma).mean(), ",": (by_comma & ~by_point).mean()}, configured
            )
    return {}


def _choose_convention(key: str, fractions: dict[str, float], configured: LocaleOptions) -> dict[str, str]:
    """Return the most frequent convention. It overrides a configured one only above `_MIN_OVERRIDE_FRACTION`."""
    convention = max(fractions, key=fractions.__getitem__)
    min_fraction = _MIN_OVERRIDE_FRACTION if getattr(configured, key) else 0
    return {key: convention} if fractions[convention] > min_fraction else {}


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
    must_be_values = bool(declared_as & {"number", "time", "weight"})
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
        column, column_format = _parse_values(parts, locales, bool(declared_as & {"number", "weight"}))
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
