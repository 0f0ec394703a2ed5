"""Hashes of cells and rows. A cell's canonical form, version 1, is a 64-bit hash that is independent of its dtype.

Ledgers store these hashes, so the results must never change and must not depend on how files are parsed. A different
canonical form requires a new version alongside this one.
"""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_integer_dtype, is_numeric_dtype

from sealtune.data.arrays import TensorTable
from sealtune.data.table import Table
from sealtune_objectives.inference.network import Array

_MISSING = np.uint64(0x6D697373696E6721)
_MISSING_TOKENS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null")
_MAX_EXACT_INTEGER = 2.0**53


def mix_bits(values: Array) -> Array:
    """Apply the SplitMix64 finalizer to each value."""
    mixed = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def canonicalize_text(value: object) -> str:
    """Return `value` as text with case, whitespace and Unicode form normalized, and `7.0` written as `7`."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return " ".join(unicodedata.normalize("NFKC", str(value)).split()).casefold()


def hash_values(column: pd.Series) -> Array:
    """Hash each cell. Integers are hashed exactly in any dtype, and other numbers as float32."""
    if is_datetime64_any_dtype(column):
        return mix_bits(column.to_numpy("datetime64[us]").view(np.uint64))
    if not is_numeric_dtype(column):
        codes, levels = _factorize_levels(column)
        return np.append(pd.util.hash_array(levels, categorize=False), _MISSING)[codes]
    values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    with np.errstate(over="ignore"):
        rounded = np.where(values == np.rint(values), values, values.astype(np.float32))
    bits = (rounded + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
    if is_integer_dtype(column) and (huge := np.abs(values) >= _MAX_EXACT_INTEGER).any():
        bits[huge] = column[huge].to_numpy().astype(np.uint64)
    bits[np.isnan(values)] = _MISSING
    return mix_bits(bits)


def hash_ranks(column: pd.Series) -> Array:
    """Hash each cell's rank or level count. For the same rows, this is invariant under rescaling and renaming."""
    if is_datetime64_any_dtype(column):
        values = column.to_numpy()
    elif is_numeric_dtype(column):
        values = column.to_numpy(dtype=np.float64, na_value=np.nan)
    else:
        codes = _factorize_levels(column)[0] + 1
        return mix_bits(np.bincount(codes)[codes])
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return mix_bits(np.cumsum(counts)[codes])


def _factorize_levels(column: pd.Series) -> tuple[Array, Array]:
    """Return each row's index into the distinct canonical texts (-1 if missing), and those texts."""
    codes, values = pd.factorize(column)
    texts = pd.Series([canonicalize_text(value) for value in values.tolist()], dtype=object)
    merged, levels = pd.factorize(texts.mask(texts.isin(_MISSING_TOKENS)))
    return np.append(merged, -1)[codes], np.array(levels, dtype=object)


def combine_hashes(hashes: Iterable[Array]) -> Array:
    """Combine several arrays of hashes element-wise. The result depends on their order."""
    remaining = iter(hashes)
    total = next(remaining).astype(np.uint64)
    for other in remaining:
        total *= np.uint64(0xD1342543DE82EF95)
        total += other
    return mix_bits(total)


def hash_with_labels(keys: Array, labels: Array) -> Array:
    return combine_hashes([keys, mix_bits(labels)])


class HashedTable:
    """A table with cached column hashes. They have 32 bits, which halves memory and suffices for column groups."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self._hashes: dict[tuple[str, bool], Array] = {}

    def hash_column(self, name: str, ranked: bool = False) -> Array:
        if (name, ranked) not in self._hashes:
            self._hashes[name, ranked] = (hash_ranks if ranked else hash_values)(self.frame[name]).astype(np.uint32)
        return self._hashes[name, ranked]

    def hash_rows(self, names: Iterable[str], ranked: bool = False) -> Array:
        return combine_hashes(self.hash_column(name, ranked) for name in names)

    def hash_content(self, names: Iterable[str], rows: Array | slice = slice(None)) -> Array:
        """Hash each of `rows`, independently of column names, column order and the rows outside `rows`."""
        total = np.zeros(len(self.frame), np.uint64)[rows]
        for name in names:
            hashes = self.hash_column(name)[rows]
            # Salt with the column's sum, so that swapping two cells of a row changes its hash.
            total += mix_bits(hashes ^ hashes.sum(dtype=np.uint64))
        return total


def renumber_by_frequency(labels: Array) -> Array:
    """Renumber classes by descending frequency, which depends on neither their names nor `positive`."""
    most_frequent_first = np.argsort(-np.bincount(labels), kind="stable")
    return np.asarray(np.argsort(most_frequent_first).astype(np.uint8)[labels])


def number_occurrences(keys: Array) -> Array:
    """Return 0 for the first occurrence of each key, 1 for the second, and so on."""
    series = pd.Series(keys)
    if series.is_unique:
        return np.zeros(len(keys), np.uint64)
    return np.asarray(series.groupby(series, sort=False).cumcount().to_numpy(np.uint64))


def make_keys_unique(keys: Array) -> Array:
    """Hash each key with its occurrence number, so that repeated keys become distinct."""
    return hash_with_labels(keys, number_occurrences(keys))


@dataclass(frozen=True)
class Digests:
    table: str
    """Changes with any cell, label or column name, but not with the order of rows or the file's format."""
    columns: dict[str, str]
    """Used to report which columns changed. Empty for tensors, whose columns are not the user's."""

    @classmethod
    def from_table(cls, table: Table) -> "Digests":
        salts = pd.util.hash_array(np.array(table.frame.columns, dtype=object))
        rows = combine_hashes([mix_bits(table.labels), mix_bits(table.origins)])
        columns = {}
        for name, salt in zip(table.frame, salts, strict=True):
            hashes = hash_values(table.frame[name])
            rows += mix_bits(hashes ^ salt)
            columns[name] = f"{hashes.sum():016x}"
        return cls(f"{mix_bits(rows).sum():016x}", {} if isinstance(table, TensorTable) else columns)
