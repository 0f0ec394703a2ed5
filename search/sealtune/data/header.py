"""Locate the header below any title rows, and look up columns by name."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import pandas as pd

from sealtune.errors import InputError
from sealtune.settings import suggest_close_match
from sealtune_objectives.inference.cells import normalize_name
from sealtune_objectives.inference.parsing import parse_numbers

HEADER_SEARCH_ROWS = 100


def find_header(rows: Sequence[Sequence[object]], expected: Collection[str]) -> int:
    """Return the index of the first row with the most `expected` names, among those over half the maximum width."""
    expected_names = set(map(normalize_name, expected))
    names = [[normalize_name(cell) for cell in row if cell is not None and normalize_name(cell)] for row in rows]
    max_width = max(map(len, names))
    return max(
        range(len(rows)),
        key=lambda index: (len(names[index]) > max_width / 2, len(expected_names.intersection(names[index]))),
    )


def check_header(rows: Sequence[Sequence[object]], expected: Collection[str], source: object) -> None:
    """Raise `InputError` if the header `rows[0]` has no `expected` name and resembles the data rows below it."""
    names = set(map(normalize_name, rows[0]))
    # In a row with decimal fractions, a cell that equals an expected name such as `1` is a coincidence.
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in names)
    matched_names = names.intersection(map(normalize_name, expected))
    if any(not (has_fractions and name.isdigit()) for name in matched_names):
        return
    table = pd.DataFrame([dict(enumerate(row)) for row in rows if row], dtype=object).astype("str")
    if len(table) < 2:
        return
    is_number = parse_numbers(table.iloc[0].str.strip(), ".").notna()
    has_number_below = parse_numbers(table.iloc[1].str.strip(), ".").notna()
    recurs = (table.iloc[1:] == table.iloc[0]).any() & (table.iloc[0] != "")
    is_word_above_number = has_number_below & ~is_number
    if (is_number | recurs).any() and not is_word_above_number.any():
        raise InputError(
            f"{source} has no header: its first row, {format_list(rows[0], 5)}, looks like data. Add a header row "
            f"that includes {format_list(expected, 3)}."
        )


def clean_column_name(name: object) -> str:
    return "" if name is None else " ".join(str(name).split())


def assign_clean_names(frame: pd.DataFrame, names: Iterable[object], source: object) -> pd.DataFrame:
    """Return `frame` with whitespace-normalized `names` and without unnamed empty columns. Reject duplicate names."""
    cleaned = [clean_column_name(name) for name in names]
    frame = frame.set_axis([name or f"Unnamed: {index}" for index, name in enumerate(cleaned)], axis=1)
    for name, count in Counter(frame.columns).items():
        if count > 1:
            raise InputError(f"{source} has {count} columns named {name!r}. Rename or remove all but one.")
    blank = [
        frame.columns[index] for index, name in enumerate(cleaned) if not name and frame.iloc[:, index].isna().all()
    ]
    return frame.drop(columns=blank)


def rename_to_match(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Rename the columns that differ from one of `names` only in case or whitespace."""
    by_normalized_name = {normalize_name(name): name for name in names if name not in frame}
    return frame.rename(
        columns=lambda name: name if name in names else by_normalized_name.get(normalize_name(name), name)
    )


def find_column(name: str, columns: Collection[str], purpose: str) -> str:
    if name in columns:
        return name
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if len(matches) == 1:
        return matches[0]
    hint = suggest_close_match(name, columns) or f" The columns are {format_list(columns)}."
    raise InputError(f"There is no column {name!r} for {purpose}.{hint}")


def format_list(names: Collection[object], limit: int = 12) -> str:
    shown = ", ".join(repr(str(name)[:60]) for name in list(names)[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
