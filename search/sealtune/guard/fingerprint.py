"""A table's fingerprint: hashes of column groups, chosen so that some group survives a change to other columns."""

import math
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sealtune.data.arrays import TensorTable
from sealtune.guard.records import ColumnGroup, Ranks, SplitHeader, SplitRecord
from sealtune.splits.hashing import (
    canonicalize_text,
    combine_hashes,
    hash_values,
    hash_with_labels,
    make_keys_unique,
    renumber_by_frequency,
)
from sealtune.splits.splitter import Splitter
from sealtune_objectives.inference.network import Array

_SKETCH_BUCKETS = 256
_MAX_SAMPLED_ROWS = 20_000
_MAX_KEYS = 6_000_000
_MIN_GROUPS = 8
_MAX_GROUPS = 40
_MAX_RANKED_GROUPS = 3
_MARGIN_BITS = 14
# Sketches of unrelated columns correlate by about 1/16; those of a column and a 10% sample of it by about 0.3.
_MIN_CORRELATION = 0.25
_IDENTICAL_BONUS, _SAME_NAME_BONUS, _SAME_INDEX_BONUS = 2.0, 0.5, 0.02


class TableFingerprint:
    def __init__(self, splitter: Splitter) -> None:
        table, options = splitter.table, splitter.options
        self.frame, self.hashed, self.content_columns = table.frame, splitter.hashed, splitter.content_columns
        self.target, self.id_column, self.times = options.target, options.id, splitter.times
        self.moments = table.moments if isinstance(table, TensorTable) else pd.DataFrame()
        self.columns: list[str] = list(self.frame.columns)
        self.classes = renumber_by_frequency(table.labels)
        self.percentile_cache: dict[str, Array] = {}
        self._row_hashes = hash_with_labels(self.hashed.hash_content(self.content_columns), self.classes)
        self.digest = f"{self._row_hashes.sum():016x}"
        buckets = (self.hashed.hash_column(name) >> 24 for name in self.columns)
        self._sketches = np.array([np.bincount(column, minlength=_SKETCH_BUCKETS) for column in buckets], np.int32)
        self._unit_sketches = _normalize_sketches(self._sketches)
        self._column_indices = {canonicalize_text(name): index for index, name in enumerate(self.columns)}

    def __len__(self) -> int:
        return len(self.classes)

    @cached_property
    def entropies(self) -> dict[str, float]:
        """The entropy of each content column, in bits."""
        return {name: compute_entropy(self.hashed.hash_column(name)) for name in self.content_columns}

    def find_column_index(self, name: str) -> int:
        """Return the index of the column `name`, ignoring case and padding, or -1 if there is none."""
        return self._column_indices.get(canonicalize_text(name), -1)

    def align_columns(self, names: list[str], indices: Array, sketches: Array, row_count: int) -> list[Any]:
        """Return this table's name for each recorded column, or None.

        A wrong name can hide a match between rows, but cannot create one.
        """
        score = _normalize_sketches(sketches) @ self._unit_sketches.T
        score = np.where(score > _MIN_CORRELATION, score, 0) + _IDENTICAL_BONUS * (score > 1 - 1e-6)
        all_indices = np.arange(len(self.columns))
        score += _SAME_NAME_BONUS * np.equal.outer([self.find_column_index(name) for name in names], all_indices)
        score += _SAME_INDEX_BONUS * np.equal.outer(indices, all_indices) * ((score > 0) | (row_count == len(self)))
        aligned: list[str | None] = [None] * len(names)
        for index in np.argsort(-score.max(axis=1), kind="stable"):
            best = score[index].argmax()
            if score[index, best] > 0:
                aligned[index] = self.columns[best]
                score[:, best] = 0
        return aligned

    def is_later_than(self, record: SplitRecord) -> Array:
        """Return a mask of the rows later than the record's last row. It is all False unless both have `time`."""
        if self.times is None or record.header.last_time is None:
            return np.zeros(len(self), bool)
        return self.times > record.header.last_time

    def compute_row_ids(self) -> Array:
        """Return ids for rows that are not in the ledger. They are deterministic, so all ledgers agree on them."""
        return make_keys_unique(combine_hashes([self._row_hashes, np.array(int(self.digest, 16), np.uint64)]))

    def build_record(self, row_ids: Array, partitions: Array, ranks: Ranks | None) -> SplitRecord:
        groups = [
            ColumnGroup(columns=names, bits=sum(self.entropies[name] for name in names))
            for names in self._choose_groups()
        ]
        groups_within_limit = [group for group in groups if len(group.columns) * len(self) <= _MAX_KEYS]
        groups += [group.model_copy(update={"ranked": True}) for group in groups_within_limit[:_MAX_RANKED_GROUPS]]
        keys = np.empty((len(groups) + bool(self.id_column), len(self)), np.uint64)
        for index, group in enumerate(groups):
            keys[index] = self.hashed.hash_rows(group.columns, group.ranked)
        if self.id_column:
            groups.append(ColumnGroup(columns=[self.id_column], bits=64))
            keys[-1] = hash_values(self.frame[self.id_column])
        header = SplitHeader(
            target=self.target,
            columns=self.columns,
            id_column=self.id_column,
            groups=groups,
            table_digest=self.digest,
            last_time=None if self.times is None else float(self.times.max()),
        )
        return SplitRecord(header, self._sketches, keys, self.classes, row_ids, partitions, ranks)

    def _choose_groups(self) -> list[list[str]]:
        """Return column groups: all columns, then groups omitting one high-entropy column, then random subsets."""
        # Entropies are rounded up so that tables from one source choose the same groups, which keeps index lookups few.
        rounded_bits = {name: math.ceil(bits) for name, bits in self.entropies.items() if bits > 0}
        by_entropy = sorted(rounded_bits, key=lambda name: -rounded_bits[name])
        group_count = min(max(_MAX_KEYS // len(self), _MIN_GROUPS), _MAX_GROUPS)
        chosen = [self.content_columns]
        use_counts = Counter[str]()
        random = np.random.default_rng(0)
        for attempt in range(10 * group_count):
            if attempt < min(len(rounded_bits), group_count // 3):
                pool = [name for name in rounded_bits if name != by_entropy[attempt]]
            else:
                kept = random.random(len(rounded_bits)) < (0.8, 0.6, 0.4)[attempt % 3]
                pool = [name for name, keep in zip(rounded_bits, kept, strict=True) if keep]
            pool.sort(key=lambda name: -rounded_bits[name] / (1 + use_counts[name]))
            group = self._take_identifying_prefix(pool)
            if len(group) >= 2 and group not in chosen:
                chosen.append(group)
                use_counts.update(group)
            if len(chosen) == group_count:
                break
        return chosen

    def _take_identifying_prefix(self, pool: list[str]) -> list[str]:
        """Return the shortest prefix of `pool` with enough entropy to identify a row, in table order.

        It has at least two columns if `pool` does, because the hash of a single cell can be inverted by enumeration.
        """
        cumulative_bits = np.cumsum([self.entropies[name] for name in pool])
        size = int(np.searchsorted(cumulative_bits, math.log2(len(self)) + _MARGIN_BITS)) + 1
        return sorted(pool[: max(size, 2)], key=self.columns.index)


def _normalize_sketches(sketches: Array) -> Array:
    """Center each sketch and scale it to unit norm, so that dot products are correlations."""
    centered = sketches - sketches.mean(axis=1, keepdims=True)
    return np.asarray(centered / np.maximum(np.linalg.norm(centered, axis=1, keepdims=True), 1e-9))


def compute_entropy(hashes: Array) -> float:
    frequencies = np.bincount(pd.factorize(hashes[:: len(hashes) // _MAX_SAMPLED_ROWS + 1])[0])
    frequencies = frequencies / frequencies.sum()
    return float(-(frequencies * np.log2(frequencies)).sum())
