"""Open a table in any supported format. Cells of text formats remain strings until `columns.py` infers their type."""

import codecs
import csv
import gzip
import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from sealtune.data.delimited import read_delimited
from sealtune.data.header import HEADER_SEARCH_ROWS, assign_clean_names, find_header
from sealtune.data.limits import check_limit, check_shape
from sealtune.errors import InputError
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.reading import add_index_columns

Source: TypeAlias = pd.DataFrame | pa.Table | str | os.PathLike[str]
_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_READ_ERRORS = (OSError, EOFError, ValueError, LookupError, ParseError, zlib.error, csv.Error, zipfile.BadZipFile)
# UTF-32 must be checked first, because its little-endian BOM starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF8,): "utf-8-sig",
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def open_table(
    source: Source, expected: Collection[str], encoding: str | None, is_used: Callable[[str], bool]
) -> pd.DataFrame:
    """Return the rows below the header, which is located by the `expected` column names. Empty rows are kept.

    For text files and workbooks, the index holds line or row numbers and is named "line" or "row". Otherwise it is
    unnamed.
    """
    if isinstance(source, str | os.PathLike):
        try:
            frame = _read_path(Path(source), expected, encoding, is_used)
        except InputError:
            raise
        except _READ_ERRORS as error:
            raise InputError(f"{source} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
        if frame.empty:
            raise InputError(f"{source} holds no rows.")
        return frame
    if not isinstance(source, pd.DataFrame) and not is_arrow_table(source):
        raise InputError(f"Pass a DataFrame, an Arrow or Polars table or a path, not a {type(source).__name__}.")
    frame = add_index_columns(source, expected) if isinstance(source, pd.DataFrame) else from_arrow(source)
    check_shape(len(frame), len(frame.columns), "The table")
    return assign_clean_names(frame.reset_index(drop=True), frame.columns, "The table")


def check_encoding_is_used(encoding: str | None, sources: Collection[Any]) -> None:
    """Raise `InputError` if `encoding` is set although none of `sources` can be a text file."""
    paths = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    binary_suffixes = _PARQUET_SUFFIXES + _WORKBOOK_SUFFIXES
    if encoding and all(path.is_dir() or path.suffix.lower() in binary_suffixes for path in paths):
        raise InputError("`encoding` has no effect, because the data is not a text file. Remove it.")


def is_arrow_table(source: object) -> bool:
    """Return whether `source` exports an Arrow stream, as PyArrow, Polars and DuckDB tables do."""
    return hasattr(source, "__arrow_c_stream__") and not isinstance(source, pd.DataFrame | pd.Series)


def from_arrow(table: Any) -> pd.DataFrame:
    """Convert `table` to pandas, with named index levels as columns and nullable integers kept exact."""
    table = pa.table(table)
    frame = table.to_pandas(date_as_object=False, integer_object_nulls=True)
    frame = add_index_columns(frame, frame.index.names).reset_index(drop=True)
    # Parquet restores the categorical dtype only for string columns.
    described = (table.schema.pandas_metadata or {}).get("columns", [])
    names = [column["name"] for column in described if column["pandas_type"] == "categorical"]
    return frame.astype({name: "category" for name in names if name in frame})


def _read_path(
    path: Path, expected: Collection[str], encoding: str | None, is_used: Callable[[str], bool]
) -> pd.DataFrame:
    if path.is_dir():
        return _read_parquet_directory(path)
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return _read_parquet(path, path)
    suffix, content = _decompress_file(path)
    if suffix in _PARQUET_SUFFIXES:
        return _read_parquet(pa.BufferReader(content), path)
    if suffix in _WORKBOOK_SUFFIXES:
        return _drop_repeated_headers(_read_workbook(content, path, expected, is_used))
    content = _transcode_to_utf8(content, encoding, path)
    if not content.strip():
        return pd.DataFrame()
    if suffix in (".jsonl", ".ndjson"):
        return _read_json_lines(content, path)
    return _drop_repeated_headers(read_delimited(content, path, expected))


def _decompress_file(path: Path) -> tuple[str, bytes]:
    """Return the suffix and content of the file, or of the single file in a .gz or .zip archive."""
    opener: Callable[[], Any]
    if path.suffix.lower() == ".gz":
        name, opener = path.stem, partial(gzip.open, path)
    elif path.suffix.lower() == ".zip":
        archive = zipfile.ZipFile(path)
        names = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise InputError(f"{path} must hold one file, without a password. It holds {format_list(names) or 'none'}.")
        name, opener = names[0], partial(archive.open, names[0])
    else:
        check_limit("bytes unpacked", path.stat().st_size, path)
        return path.suffix.lower(), path.read_bytes()
    suffix = Path(name).suffix.lower()
    n_lines = 0
    with opener() as stream:
        while block := stream.read(1 << 24):  # check the limits before loading the content
            if suffix not in _PARQUET_SUFFIXES + _WORKBOOK_SUFFIXES:
                n_lines += max(block.count(b"\n"), block.count(b"\r"))
            check_limit("rows", n_lines - 1, path)
            check_limit("bytes unpacked", stream.tell(), path)
    with opener() as stream:
        return suffix, stream.read()


def _transcode_to_utf8(content: bytes, encoding: str | None, path: Path) -> bytes:
    marked = [name for marks, name in _BYTE_ORDER_MARKS.items() if content.startswith(marks)]
    encoding = marked[0] if marked else encoding or "utf-8"
    remedy = "If it is text, specify its encoding, as in `encoding='cp1252'`. Otherwise use CSV, xlsx or Parquet."
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"Line {line} of {path} is not valid {encoding}. {remedy}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"Line {line} of {path} holds a NUL byte, so it is corrupt or not {encoding}. {remedy}")
    return text.encode()


def _read_parquet(source: Any, path: Path) -> pd.DataFrame:
    file = pyarrow.parquet.ParquetFile(source)
    check_shape(file.metadata.num_rows, len(file.schema_arrow), path)
    frame = from_arrow(file.read())
    return assign_clean_names(frame, frame.columns, path)


def _read_parquet_directory(path: Path) -> pd.DataFrame:
    """Read a Hive-partitioned dataset, in which subdirectories named `column=value` define columns."""
    from pyarrow.dataset import dataset, partitioning  # slow to import

    discovered = dataset(path, format="parquet", partitioning="hive")
    schemas = [part.physical_schema for part in discovered.get_fragments()]
    schema = pa.unify_schemas(schemas or [discovered.schema], promote_options="permissive")
    keys = pa.schema([(name, pa.string()) for name in discovered.schema.names if name not in schema.names])
    convert_to_text = partitioning(keys, flavor="hive")  # type inference would turn the code 007 into 7
    parts = dataset(path, pa.unify_schemas([schema, keys]), "parquet", partitioning=convert_to_text)
    check_shape(parts.count_rows(), len(parts.schema), path)
    frame = from_arrow(parts.to_table())
    frame.attrs["untyped"] = keys.names
    return assign_clean_names(frame, frame.columns, path)


def _read_json_lines(content: bytes, path: Path) -> pd.DataFrame:
    check_limit("rows", content.count(b"\n"), path)
    records = {}
    names = set[str]()
    for number, line in enumerate(io.StringIO(content.decode(), newline=None), start=1):
        if line.strip():
            try:
                records[number] = dict(json.loads(line).items())
            except (ValueError, AttributeError, RecursionError):
                cause = "starts a JSON array" if line.lstrip().startswith("[") else "is not a JSON object"
                raise InputError(f"Line {number} of {path} {cause}. Use one object per line.") from None
            names.update(records[number])
    check_shape(len(records), len(names), path)
    frame = pd.DataFrame(list(records.values()), index=pd.Index(list(records), name="line"), dtype=object)
    return assign_clean_names(frame, frame.columns, path)


def _drop_repeated_headers(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop rows that repeat the header. A single column is unchanged, because a level may equal its name."""
    repeats = frame if len(frame.columns) > 1 else frame[:0]
    for name in frame:
        repeats = repeats[repeats[name].astype("str").str.strip() == name]
        if repeats.empty:
            return frame
    return frame.drop(repeats.index)


def _read_workbook(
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
