"""Read delimited text into a frame of strings, indexed by line number."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from sealtune.data.header import HEADER_SEARCH_ROWS, assign_clean_names, find_header
from sealtune.data.limits import LIMITS, check_limit, check_shape
from sealtune.errors import InputError
from sealtune_objectives.inference.cells import normalize_name

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 1 << 24
_OTHER_FORMATS = {
    r"\A\s*\[\s*[\[{]": "is a JSON array. Save it as JSON Lines (.jsonl), with one object per line, or as CSV",
    r'\A\s*\{\s*"': "is JSON. If it has one object per line, name it .jsonl; otherwise save it as CSV",
    r"(?im)^@attribute\s": "is in Weka's ARFF format. Convert it to CSV",
}


class _SplitLine(NamedTuple):
    fields: list[str]
    separator: str
    line_number: int
    """The line on which the last field ends."""


def read_delimited(content: bytes, path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Parse the UTF-8 bytes `content`. Blank lines are skipped, unless the table has a single column."""
    head = io.StringIO(content[:_BLOCK_BYTES].decode(errors="ignore"), newline="")
    lines = list(itertools.islice(head, HEADER_SEARCH_ROWS))
    for pattern, cause in _OTHER_FORMATS.items():
        if re.search(pattern, "".join(lines)):
            raise InputError(f"{path} {cause}.")
    names, separator, header_line = _locate_header(lines, expected, path)
    first_line = header_line + 1
    check_shape(content.count(b"\n") - first_line + 1, len(names), path)

    frame = assign_clean_names(_parse_csv(content, separator, len(names), first_line, path), names, path)
    for name, column in frame.items():
        if len(oversize := column.index[column.str.len() > LIMITS["characters in a cell"]]):
            raise _build_oversize_error(f"Column {name!r} at line {oversize[0]} of {path}")
    if len(frame) and "\n" in str(frame.iloc[-1, -1]) and not content.rstrip().endswith(b'"'):
        raise InputError(f"Line {frame.index[-1]} of {path} opens a quote that is never closed. Fix that line.")
    frame.attrs["separator"] = separator
    return frame


def _locate_header(lines: list[str], expected: Collection[str], path: Path) -> _SplitLine:
    """Return the header, split by the separator that makes the `expected` names its fields."""
    splits = [split for separator in _SEPARATORS for split in _split_lines(lines, separator)]
    splits.sort(key=lambda split: (split.line_number, -len(split.fields)))
    rows = [split.fields for split in splits]
    check_limit("columns", max(map(len, rows)), path)
    try:
        return splits[find_header(rows, expected, path)]
    except InputError:
        words = set(map(normalize_name, "".join(lines).replace('"', " ").split()))
        if max(map(len, rows)) == 1 and words.intersection(map(normalize_name, expected)):
            raise InputError(
                f"{path} separates its fields by spaces. Save it with commas, semicolons or tabs."
            ) from None
        raise


def _split_lines(lines: list[str], separator: str) -> list[_SplitLine]:
    reader = csv.reader(lines, delimiter=separator)
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
    try:
        return [_SplitLine(fields, separator, reader.line_num) for fields in reader]
    finally:
        csv.field_size_limit(previous_limit)  # the limit applies to the whole process


def _parse_csv(content: bytes, separator: str, width: int, first_line: int, path: Path) -> pd.DataFrame:
    if width == 1:
        content = content.rstrip(b"\r\n") + b"\n"
    blank_lines = _find_blank_lines(content) if width > 1 else []
    lines = pd.RangeIndex(first_line, content.count(b"\n") + content.count(b"\r") + 2, name="line")
    lines = lines.difference(blank_lines, sort=False)
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def is_blank(row: pyarrow.csv.InvalidRow) -> bool:
        return not row.text.strip(f' "{_SEPARATORS}\x1a')

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "skip" if is_blank(row) else "error"

    positions = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=positions,
                skip_rows=first_line - 1,
                block_size=_BLOCK_BYTES,
                use_threads=False,  # with threads, invalid rows have no line number
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=width > 1,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(positions, pa.large_string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid as error:
        if "straddl" in str(error):  # Arrow's message for a row that is longer than a block
            raise _build_oversize_error(f"A row of {path}") from None
        if not invalid_rows or is_blank(row := invalid_rows[-1]):
            raise
        raise InputError(
            f"Line {lines[row.number - first_line]} of {path} has {row.actual_columns} "
            f"{'fields' if row.actual_columns > 1 else 'field'} where the header has {width}: {row.text[:80]!r}. "
            f"The header is line {first_line - 1}. Fix or remove one of these lines; a file must contain one table."
        ) from None
    skipped = [row.number - first_line for row in invalid_rows]
    return table.to_pandas().set_axis(lines[: len(table) + len(skipped)].delete(skipped))


def _find_blank_lines(content: bytes) -> list[int]:
    characters = np.frombuffer(content, np.uint8)
    ends = np.flatnonzero(characters == ord("\n"))
    ending_lengths = np.where(characters[ends - 1] == ord("\r"), 2, 1)
    lengths = np.diff(ends, prepend=-1) - ending_lengths
    return list(np.flatnonzero(lengths <= 0) + 1)


def _build_oversize_error(location: str) -> InputError:
    limit = f"{LIMITS['characters in a cell']:,} characters"
    return InputError(f"{location} holds a cell longer than the limit of {limit}. Shorten it, or close its quote.")
