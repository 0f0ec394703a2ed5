"""Represent each cell by its percentile, which survives scaling, encoding, imputation and rounding."""

import re
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
import pandas as pd
import scipy  # it imports a submodule on first use, and most commands need none

from sealtune.data.columns import get_column_kind
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.records import RankedColumn, Ranks, RanksHeader
from sealtune.splits.hashing import canonicalize_text
from sealtune_objectives.inference.network import Array

MAX_PERCENTILE = 255
MAX_COMPARED_COLUMNS = 32
_MAX_STORED_COLUMNS = 2048
_MAX_STORED_CELLS = 32_000_000
_MAX_NUMERIC_COLUMNS = 8
_MAX_LEVELS = 64
_MAX_BITS_PER_COLUMN = 5
_MAX_SAMPLED_ROWS = 5000
_MIN_WEIGHTED_CLASS_SIZE = 200
_MIN_BLOCK_FRACTION = 0.05
_SIGNATURE_FREQUENCIES = np.pi * np.arange(1, 13)
_MAX_SIGNATURE_DISTANCE = 3.0
"""The limit on a squared distance times the smaller class's row count. Independent samples give about 6."""
_OUTLIER_RATIO = 10


def compute_row_weights(classes: Array) -> Array:
    """Return each row's weight in the percentiles, summing to `MAX_PERCENTILE`.

    Classes have equal total weight unless they are very small, so resampling one does not shift the percentiles.
    """
    weights = 1 / np.maximum(np.bincount(classes), _MIN_WEIGHTED_CLASS_SIZE)[classes]
    return np.asarray(MAX_PERCENTILE * weights / weights.sum())


def compute_percentiles(table: TableFingerprint, column: pd.Series) -> Array:
    """Return weighted percentiles from 0 to 255. Ties get their midpoint, and missing values that of the median."""
    name = str(column.name)
    if name not in table.percentile_cache:
        values = _encode_ordinal(column)
        missing = np.isnan(values)
        if missing.any() and not missing.all():
            values = np.where(missing, np.median(values[~missing]), values)
        codes = np.unique(values, return_inverse=True)[1]
        widths = np.bincount(codes, compute_row_weights(table.classes))
        table.percentile_cache[name] = (np.cumsum(widths) - widths / 2).round().astype(np.uint8)[codes]
    return table.percentile_cache[name]


def compute_ranks(table: TableFingerprint) -> Ranks | None:
    """Return the ranks to store with the table's record, or None if no column is informative."""
    columns, points = [], []
    for column in _select_columns(table):
        level_counts = None
        if _is_text(column):
            codes, counts = _encode_levels(column, table.classes)
            level_counts = counts.tolist()
            points.append(_compute_level_points(len(counts))[codes])
        else:
            points.append(compute_percentiles(table, column))
        index = -1 if column.name in table.moments else table.columns.index(column.name)
        columns.append(RankedColumn(name=column.name, place=index, level_counts=level_counts))
    header = RanksHeader(columns=columns, table_width=len(table.columns))
    return Ranks(header, np.column_stack(points)) if columns else None


def compute_signatures(columns: Array | list[Array], classes: Array) -> Array:
    """Return the cosine coefficients of each column's percentiles in the majority class and in the other classes.

    `columns` has shape `[column, row]`. A signature depends on the column's ties and on its relation to the labels,
    but not on its name, its scale or the row order.
    """
    signatures = []
    for points in columns:
        counts = _count_levels(points.astype(int), classes)
        frequencies = counts / np.maximum(counts.sum(axis=0), 1)
        widths = frequencies.mean(axis=1)
        signatures.append(np.cos(np.outer(_SIGNATURE_FREQUENCIES, np.cumsum(widths) - widths / 2)) @ frequencies)
    return np.array(signatures, np.float32).reshape(len(columns), 2 * len(_SIGNATURE_FREQUENCIES))


class RankReader:
    """Computes a table's coordinates along the columns of any record, caching each column."""

    def __init__(self, table: TableFingerprint, is_filter: bool = False) -> None:
        """With `is_filter`, skip redundant column alignments. That suffices to find candidate records."""
        self._table, self._is_filter = table, is_filter
        self._words = [_split_words(name) for name in table.columns]
        self._find = cache(self._find_column)
        self._blocks: dict[str, Array] = {}
        self._levels: dict[str, tuple[Array, Array]] = {}

    def iter_aligned_points(self, ranks: Ranks, signatures: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the recorded and the table's coordinates, as `[row, column]`, for each plausible column alignment.

        An alignment is only a hypothesis: one wrong column prevents all matches, and cannot cause one.
        """
        header = ranks.header
        cells = {index: recorded for index, recorded in enumerate(header.columns) if recorded.place >= 0}
        aligned = {index: self._find(recorded.name) for index, recorded in cells.items()}
        if all(column is None for column in aligned.values()) and header.table_width == len(self._table.columns):
            # No name matches, so align the columns by index.
            aligned = {index: self._find(self._table.columns[recorded.place]) for index, recorded in cells.items()}
        by_name = [(index, column) for index, column in aligned.items() if column is not None]
        # Levels of similar size can be mismatched, and the last columns are those that imputation changes most.
        numeric = [pair for pair in by_name if cells[pair[0]].level_counts is None][:_MAX_NUMERIC_COLUMNS]
        moments = self._table.moments
        by_moments = [(index, moments[old.name]) for index, old in enumerate(header.columns) if old.name in moments]
        if self._is_filter and len(numeric) == _MAX_NUMERIC_COLUMNS:
            by_name = numeric
        hypotheses = by_name, numeric, self._align_by_signatures(signatures), by_moments
        distinct = {tuple((index, column.name) for index, column in pairs): pairs for pairs in hypotheses}
        for pairs in distinct.values():
            if len(pairs) >= 2:
                axes = [self._build_axis(ranks, index, column) for index, column in pairs[:MAX_COMPARED_COLUMNS]]
                old_points, new_points = (np.array(points, np.float32).T for points in zip(*axes, strict=True))
                yield old_points, new_points

    @cached_property
    def _signed_columns(self) -> tuple[list[pd.Series], Array]:
        columns = _select_columns(self._table)
        percentiles = [compute_percentiles(self._table, column) for column in columns]
        return columns, compute_signatures(percentiles, self._table.classes)

    def _align_by_signatures(self, signatures: Array) -> list[tuple[int, pd.Series]]:
        """Return the columns that are mutual nearest neighbors, or nothing if most columns have no counterpart."""
        columns, new_signatures = self._signed_columns
        if min(len(signatures), len(columns)) < 2:
            return []
        distances = scipy.spatial.distance.cdist(signatures, new_signatures, "sqeuclidean")
        distances *= np.bincount(self._table.classes > 0).min()
        nearest = distances.argmin(axis=0)
        smallest, second_smallest = np.partition(distances, 1, axis=0)[:2]
        is_close = smallest < _MAX_SIGNATURE_DISTANCE
        if is_close.any():  # unchanged columns of the same rows have similar distances
            is_close &= smallest <= _OUTLIER_RATIO * np.median(smallest[is_close])
        # Removing rows moves the signature of a column with ties further, but such signatures are also distinctive.
        is_aligned = is_close | (_OUTLIER_RATIO * smallest < second_smallest)
        is_aligned &= distances.argmin(axis=1)[nearest] == np.arange(len(columns))
        if 2 * is_aligned.sum() < min(distances.shape):
            return []
        return sorted((int(nearest[index]), columns[index]) for index in np.flatnonzero(is_aligned))

    def _find_column(self, name: str) -> pd.Series | None:
        """Return the column `name`, or reconstruct it from an encoded form.

        `plan` is also found as `cat__plan` or as the indicators `plan_a` and `plan_b`, and `plan_a` is derived from
        `plan`.
        """
        frame = self._table.frame
        if (column_index := self._table.find_column_index(name)) >= 0:
            return frame.iloc[:, column_index]
        words = _split_words(name)
        derived = [frame.iloc[:, index] for index, other in enumerate(self._words) if words in other]
        if len(derived) == 1:
            return derived[0]
        dummies = [_encode_ordinal(column) for column in derived if column.iloc[:_MAX_SAMPLED_ROWS].nunique() <= 2]
        if dummies:
            codes = sum((index + 1) * (dummy > dummy.min()) for index, dummy in enumerate(dummies))
            return pd.Series(codes, name=name)
        for source in self._table.columns:
            if name.startswith(f"{source}_") and _is_text(frame[source]):
                return (frame[source] == name.removeprefix(f"{source}_")).rename(name)
        return None

    def _build_axis(self, ranks: Ranks, index: int, column: pd.Series) -> tuple[Array, Array]:
        """Return the coordinates of the recorded column `index` and of the table's `column`, on one scale."""
        name, recorded = str(column.name), ranks.points[:, index]
        if (level_counts := ranks.header.columns[index].level_counts) is not None:
            if name not in self._levels:
                self._levels[name] = _encode_levels(column, self._table.classes)
            codes, counts = self._levels[name]
            if len(counts) <= 2 * _MAX_LEVELS:
                return recorded, _match_level_points(np.array(level_counts), counts)[codes]
        points = compute_percentiles(self._table, column)
        if name not in self._blocks:
            self._blocks[name] = _find_blocks(points, compute_row_weights(self._table.classes))
        # Give the recorded coordinates the ties of the new column, which rounding may have introduced.
        return self._blocks[name][recorded], points


def _split_words(name: str) -> str:
    """Return the words of `name` delimited by spaces at both ends, so that `in` matches whole words only."""
    return re.sub(r"[\W_]+", " ", f" {canonicalize_text(name)} ")


def _select_columns(table: TableFingerprint) -> list[pd.Series]:
    """Return the columns to store: an array's moments, then those that identify a row most reliably."""
    scored = []
    for name in table.content_columns:
        column = table.frame[name]
        if table.entropies[name] > 0 and not (_is_text(column) and column.nunique() > _MAX_LEVELS):
            non_null_fraction = pd.notna(column.array[:: len(table) // _MAX_SAMPLED_ROWS + 1]).mean()
            # Imputation shifts ranks, and levels can be mismatched.
            score = min(table.entropies[name], _MAX_BITS_PER_COLUMN) * non_null_fraction**4 - _is_text(column)
            scored.append((round(score, 1), column))
    scored.sort(key=lambda pair: -pair[0])
    count = np.clip(_MAX_STORED_CELLS // len(table), MAX_COMPARED_COLUMNS, _MAX_STORED_COLUMNS)
    return [table.moments[name] for name in table.moments] + [column for _, column in scored[:count]]


def _find_blocks(points: Array, weights: Array) -> Array:
    """Map each percentile to the midpoint of its block of ties in `points`, or to itself if no block is large."""
    codes, midpoints = pd.factorize(points, sort=True)
    widths = np.bincount(codes, weights)
    percentiles = np.arange(MAX_PERCENTILE + 1)
    has_large_block = widths.max() >= _MIN_BLOCK_FRACTION * MAX_PERCENTILE
    return midpoints[np.searchsorted(np.cumsum(widths)[:-1], percentiles)] if has_large_block else percentiles


def _is_text(column: pd.Series) -> bool:
    return get_column_kind(column) == "category"


def _encode_ordinal(column: pd.Series) -> Array:
    """Return floats in the column's sort order. Text sorts alphabetically after missing values, as in encoders."""
    if _is_text(column):
        return np.asarray(pd.factorize(column, sort=True)[0].astype(float))
    if get_column_kind(column) == "date":
        return np.where(column.isna(), np.nan, column.to_numpy("datetime64[us]").astype(float))
    return np.asarray(column.to_numpy(dtype=float, na_value=np.nan))


def _encode_levels(column: pd.Series, classes: Array) -> tuple[Array, Array]:
    """Return each row's level index, and each level's row counts in the majority class and in the other classes."""
    codes = pd.factorize(_encode_ordinal(column), sort=True, use_na_sentinel=False)[0]
    return codes, _count_levels(codes, classes)


def _count_levels(codes: Array, classes: Array) -> Array:
    return np.bincount(2 * codes + (classes > 0), minlength=2 * (codes.max() + 1)).reshape(-1, 2)


def _compute_level_points(n_levels: int) -> Array:
    return ((np.arange(n_levels) + 0.5) * MAX_PERCENTILE / n_levels).round().astype(np.uint8)


def _match_level_points(old_counts: Array, new_counts: Array) -> Array:
    """Return a coordinate for each new level: that of the recorded level with the most similar class counts."""
    old = np.sqrt(old_counts)
    new = np.sqrt(new_counts * old_counts.sum(axis=0) / np.maximum(new_counts.sum(axis=0), 1))
    cost = ((old[:, None] - new[None]) ** 2).sum(axis=2)
    if len(old) == len(new):
        cost -= np.eye(len(old)) / 4  # break ties in favor of the same order
    nearest = cost.argmin(axis=0)
    old_levels, new_levels = scipy.optimize.linear_sum_assignment(cost)
    nearest[new_levels] = old_levels
    return np.asarray(_compute_level_points(len(old))[nearest])
