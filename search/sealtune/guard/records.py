"""The ledger's stored formats. A record holds the hashes and partitions of one split, never cell values.

The field names of the headers and dataclasses are keys of the stored files.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, Field

from sealtune_objectives.inference.network import Array

K = TypeVar("K")
_CHECKSUM_LENGTH = 32


class Partition(IntEnum):
    NEW = 0
    """The row is not in the ledger. This value is never stored."""
    DEVELOPMENT = 1
    SEALED = 2
    RESEALED = 3
    """The row was sealed with `resplit=True` after a study had used it."""
    EXCLUDED = 4
    """The row is held out, but is neither trained on nor scored."""


def is_sealed(partitions: Array) -> Array:
    return np.isin(partitions, (Partition.SEALED, Partition.RESEALED))


class ColumnGroup(BaseModel):
    """A set of columns that are hashed together. `bits` is the sum of their entropies."""

    columns: list[str]
    bits: float
    ranked: bool = False


class SplitHeader(BaseModel):
    format: Literal[2] = 2
    target: str
    columns: list[str]
    id_column: str | None
    groups: list[ColumnGroup]
    """The first group is the whole row. The last is the id column, if there is one."""
    table_digest: str
    last_time: float | None = None
    """The maximum of the `time` column."""
    lenient_matching: bool = Field(default=False, exclude=True)
    """Whether rows match without the checks that treat changed rows as new observations. It is never stored."""

    @property
    def value_groups(self) -> list[ColumnGroup]:
        return self.groups[:-1] if self.id_column else self.groups


class RankedColumn(BaseModel):
    name: str
    place: int
    """The column's index in the table, or -1 for one of an array's cosine moments."""
    level_counts: list[tuple[int, int]] | None
    """Each level's row counts in the majority class and in all other classes. None for a numeric column."""


class RanksHeader(BaseModel):
    format: Literal[1] = 1
    columns: list[RankedColumn]
    table_width: int


class _StoredArrays:
    """A header and arrays in one safetensors file, preceded by its checksum unless the file's name has that."""

    header: BaseModel
    _has_checksum = True

    def to_bytes(self) -> bytes:
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        content = bytes(safetensors.numpy.save(arrays, {"header": self.header.model_dump_json()}))
        return compute_checksum(content).encode() + content if self._has_checksum else content

    @classmethod
    def _unpack_fields(cls, content: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
        if cls._has_checksum:
            content = verify_checksum(content[_CHECKSUM_LENGTH:], content[:_CHECKSUM_LENGTH].decode())
        # safetensors reads metadata only from files, so parse its header: an 8-byte length followed by JSON.
        description = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return dict(json.loads(description["__metadata__"]["header"])), safetensors.numpy.load(content)


@dataclass(frozen=True)
class Ranks(_StoredArrays):
    """The percentile of each cell. Percentiles reveal more than hashes, so they are never sent to a server."""

    header: RanksHeader
    points: Array
    """Percentiles from 0 to 255, of shape `[row, column]`."""

    @classmethod
    def from_bytes(cls, content: bytes) -> "Ranks":
        header, arrays = cls._unpack_fields(content)
        return cls(RanksHeader.model_validate(header), **arrays)


@dataclass(frozen=True)
class SplitRecord(_StoredArrays):
    _has_checksum = False
    header: SplitHeader
    sketches: Array
    """Histograms of hashed values, of shape `[column, bucket]`, which identify a renamed column."""
    keys: Array
    """Row hashes, of shape `[group, row]`."""
    classes: Array
    """Each row's class index, numbered by descending frequency."""
    row_ids: Array
    """Ids inherited from earlier records, so that a row is tracked through any number of small changes."""
    sides: Array
    """Each row's `Partition`."""
    ranks: Ranks | None = None
    """Stored in a separate file. Records fetched from the tracking store and upgraded records have none."""

    @property
    def sealed_ids(self) -> Array:
        return self.row_ids[is_sealed(self.sides)]

    @classmethod
    def from_bytes(cls, content: bytes, ranks: Ranks | None = None) -> "SplitRecord":
        header, arrays = cls._unpack_fields(content)
        if header.get("format") == 1:
            # Format 1 has the same hashes, but no `last_time` and no ranks. It never treated changed rows as new
            # observations, and its records must keep refusing the tables that they refused when they were written.
            header |= {"format": 2, "lenient_matching": True}
        return cls(SplitHeader.model_validate(header), ranks=ranks, **arrays)


class IndexEntryHeader(BaseModel):
    format: Literal[2] = 2
    n_rows: int
    columns: list[str]
    """The columns that occur in `groups`."""
    groups: list[list[int]]
    """Each group's indices into `columns`."""
    ranked: list[bool]
    labels_digest: str
    ranks: RanksHeader | None


@dataclass(frozen=True)
class IndexEntry(_StoredArrays):
    """A record's entry in the ledger's index: samples that suffice to rule out an unrelated table."""

    header: IndexEntryHeader
    places: Array
    """The index in the recorded table of each of `header.columns`."""
    sketches: Array
    rare_keys: Array
    """Sampled keys, of shape `[group, sample]`, padded with zeros."""
    key_sums: Array
    key_rates: Array
    """For each group, the expected number of its rare keys that a new row from the same source matches."""
    id_keys: Array
    id_classes: Array
    row_ids: Array
    run_keys: Array
    first_classes: Array
    points: Array
    """A sample of the rows of `Ranks.points`."""
    signatures: Array
    """The distribution of each ranked column, as returned by `compute_signatures`."""

    @classmethod
    def from_bytes(cls, content: bytes) -> "IndexEntry":
        header, arrays = cls._unpack_fields(content)
        if header.get("format") == 1:  # format 1 has match radii, which are no longer used, and no signatures
            del arrays["reaches"]
            header["format"], arrays["signatures"] = 2, np.zeros(0)
        return cls(IndexEntryHeader.model_validate(header), **arrays)


def count_shared_keys(samples: Mapping[K, Array], keys: Array) -> dict[K, int]:
    """Return the number of elements that each of `samples` has in `keys`, omitting the samples that have none."""
    if not (samples and len(keys)):
        return {}
    keys, sampled = np.sort(keys), np.concatenate(list(samples.values()))
    is_shared = keys[np.searchsorted(keys, sampled).clip(max=len(keys) - 1)] == sampled
    owners = np.repeat(np.arange(len(samples)), [len(sample) for sample in samples.values()])
    return {name: count for name, count in zip(samples, np.bincount(owners[is_shared]), strict=False) if count}


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_CHECKSUM_LENGTH]


def verify_checksum(content: bytes, expected: str) -> bytes:
    if compute_checksum(content) != expected:
        raise ValueError("checksum mismatch")
    return content
