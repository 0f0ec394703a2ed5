"""Read Excel workbooks into a frame indexed by row number."""

import io
import itertools
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from sealtune.data.header import HEADER_SEARCH_ROWS, assign_clean_names, find_header
from sealtune.data.limits import check_limit, check_shape
from sealtune.errors import InputError


def read_workbook(
    content: bytes, path: Path, expected: Collection[str], is_used: Callable[[str], bool]
) -> pd.DataFrame:
    """Read the first sheet that has a header with the `expected` names, down to its last non-empty row."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_limit("bytes of unpacked workbook", sum(part.file_size for part in archive.infolist()), path)
    sheets = list(_iter_sheets(content, data_only=True))
    heads = {
        (sheet_index, number): _trim_row(row)
        for sheet_index, sheet in enumerate(sheets)
        for number, row in enumerate(itertools.islice(sheet.values, HEADER_SEARCH_ROWS), start=1)
    }
    if not heads:
        return pd.DataFrame()
    chosen, header_row = list(heads)[find_header(list(heads.values()), expected, path)]
    names, first_row = heads[chosen, header_row], header_row + 1
    check_limit("columns", len(names), path)

    area = {"min_row": first_row, "max_col": len(names)}
    rows = {}
    valueless = set()
    for number, cells in enumerate(sheets[chosen].iter_rows(**area), first_row):
        # Cells absent from the file have no `row`. A formula that evaluated to empty text has another `data_type`.
        valueless |= {(c.row, c.column) for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "row")}
        if any(cell.value is not None for cell in cells):
            rows[number] = [cell.value for cell in cells]
    if valueless:
        with_formulas = list(_iter_sheets(content, data_only=False))[chosen]
        for cell in itertools.chain.from_iterable(with_formulas.iter_rows(**area)):
            if cell.data_type == "f" and (cell.row, cell.column) in valueless and is_used(names[cell.column - 1]):
                raise InputError(
                    f"Cell {cell.coordinate} of {path}, in column {names[cell.column - 1]!r}, is a formula without "
                    f"a stored value. Open the workbook in a spreadsheet program and save it, which computes it."
                )
    numbers = pd.RangeIndex(first_row, max(rows, default=0) + 1, name="row")
    check_shape(len(numbers), len(names), path)
    frame = pd.DataFrame(list(rows.values()), list(rows), range(len(names)), dtype=object)
    return assign_clean_names(frame.reindex(numbers), names, path)


def _iter_sheets(content: bytes, data_only: bool) -> Iterator[Any]:
    import openpyxl  # slow to import

    for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only).worksheets:
        sheet.reset_dimensions()  # the stored dimensions are often wrong
        yield sheet


def _trim_row(row: tuple[Any, ...]) -> tuple[Any, ...]:
    """Remove trailing cells that have formatting but no value."""
    width = max((index + 1 for index, cell in enumerate(row) if cell is not None), default=0)
    return tuple(row[:width])
