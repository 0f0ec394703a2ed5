"""Locate the header below any title rows, and look up columns by name."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import pandas as pd

from sealtune.errors import InputError
from sealtune.settings import suggest_close_match
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.cells import normalize_name

HEADER_SEARCH_ROWS = 100


def find_header(rows: Sequence[Sequence[object]], expected: Collection[str], source: object) -> int:
    """Return the index of the first row that holds the `expected` names: the target, or the model's columns.

    If no row holds all of them, it is the first with the most, so that the caller can name the missing ones. A name
    that is alone in its row is a title, if another row holds it too. Raise `InputError` if no row holds any.
    """
    expected_names = set(map(normalize_name, expected))
    row_names = [{normalize_name(cell) for cell in row if cell is not None} - {""} for row in rows]
    matches = [(len(names & expected_names), len(names) > 1) for names in row_names]
    header = matches.index(max(matches))
    matched_names = row_names[header] & expected_names
    # In a row with decimal fractions, a cell that equals an expected name such as `1` is data.
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d+", name) for name in row_names[header])
    if any(not (has_fractions and name.isdigit()) for name in matched_names):
        return header

    cells = {clean_column_name(cell) for row in rows for cell in row}
    hint = suggest_close_match(next(iter(expected)), cells - matched_names)
    raise InputError(
        f"There is no column {format_list(expected, 3)} in {source}: the name differs, or the file has no header in "
        f"its first {HEADER_SEARCH_ROWS} lines. Its columns begin with {format_list(max(rows, key=len))}.{hint}"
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
