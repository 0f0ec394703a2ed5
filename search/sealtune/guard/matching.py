"""Match a table's rows (`new`) one-to-one to a record's rows (`old`).

Rows match by the hashes of column groups, by their id, or by their position in the label sequence, which is invariant
under any feature transform.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.ranks import MAX_COMPARED_COLUMNS, compute_percentiles
from sealtune.guard.records import SplitRecord, compute_checksum
from sealtune.splits.dependence import compute_kappa
from sealtune.splits.hashing import combine_hashes, hash_values, hash_with_labels, make_keys_unique, mix_bits
from sealtune_objectives.inference.network import Array
from sealtune_objectives.scoring.metrics import confusion_matrix

SIGNIFICANCE_NATS = 12.0
"""The negative log p-value that matches must exceed, which corresponds to p = 1 / 160,000."""
# The minimum agreement of the labels, as Cohen's kappa.
_MIN_KAPPA_UNCHANGED_ROWS = 0.25
_MIN_KAPPA_RENAMED_TARGET = 0.6
_MIN_KAPPA_CHANGED_ROWS = 0.8
_MIN_KAPPA_OTHER_COLUMN = 0.9
_MAX_RARE_COUNT = 5
"""Only keys that occur at most this many times count as evidence."""
_MAX_ROUNDS = 4
_MAX_EVIDENCE_ROWS = 50_000
_NEAR_DUPLICATE_FRACTION = 0.02
"""In real tables, up to this fraction of rows equal another row in most columns."""
_RUNS_PER_KEY = 40
"""Two unrelated windows of this many runs of balanced random labels are equal with probability 1e-19."""
_MIN_RUNS = 12
_PERIODS_PER_REVERSED_BLOCK = 10
_MIN_UNIQUE_KEY_FRACTION = 0.5
_MAX_COMPARED_ROWS = 20_000


@dataclass(frozen=True)
class RowMatching:
    record: SplitRecord
    table: TableFingerprint
    positions: Array
    skipped: Array | bool

    def get_unmatched_rows(self) -> tuple[Array, Array]:
        """Return the indices of the old rows and of the new rows that can still be matched."""
        is_matched = self.positions >= 0
        is_excluded = is_matched | self.skipped
        is_later = self.table.is_later_than(self.record)
        # Rows later than the record's last row are new, provided that the matched rows confirm a common time scale.
        if is_matched.any() and not is_later[is_matched].any():
            is_excluded |= is_later
        match_counts = np.bincount(self.positions[is_matched], minlength=len(self.record.sides))
        return np.flatnonzero(match_counts == 0), np.flatnonzero(~is_excluded)

    def add(self, old: Array, new: Array) -> None:
        old_rows, new_rows = self.get_unmatched_rows()
        is_unmatched = np.isin(old, old_rows) & np.isin(new, new_rows) & ~pd.Index(old).duplicated()
        self.positions[new[is_unmatched]] = old[is_unmatched]

    def renumber_classes(self, old: Array, new: Array) -> Array:
        """Return the table's classes, each mapped to the recorded class most associated with it in these pairs."""
        class_count = 1 + int(max(self.record.classes.max(), self.table.classes.max()))
        counts = confusion_matrix(self.record.classes[old], self.table.classes[new], class_count)
        lift = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        numbers = np.where(counts.any(axis=0), lift.argmax(axis=0), np.arange(class_count))
        return np.asarray(numbers.astype(np.uint8)[self.table.classes])

    def do_labels_agree(self, old: Array, new: Array, rows_changed: bool = True) -> bool:
        """Return whether the labels of the pairs `(old, new)` represent the same prediction target.

        Unchanged rows may have had many labels corrected. Rows whose features and labels both changed are new
        observations, such as the next monthly snapshot of the same customers.
        """
        if not len(old):
            return False
        header, table = self.record.header, self.table
        recorded, renumbered = self.record.classes[old], self.renumber_classes(old, new)[new]
        agreement = np.fmax(compute_kappa(recorded, table.classes[new]), compute_kappa(recorded, renumbered))
        if header.target != table.target and (header.target in table.columns or table.target in header.columns):
            return bool(agreement >= _MIN_KAPPA_OTHER_COLUMN)
        min_kappa = _MIN_KAPPA_UNCHANGED_ROWS if header.target == table.target else _MIN_KAPPA_RENAMED_TARGET
        return math.isnan(agreement) or bool(agreement >= (_MIN_KAPPA_CHANGED_ROWS if rows_changed else min_kappa))


def match_equal_keys(old_keys: Array, new_keys: Array) -> tuple[Array, Array]:
    """Return the index pairs of equal keys. Repeated keys are matched in order of occurrence."""
    indices = pd.Index(make_keys_unique(old_keys)).get_indexer(make_keys_unique(new_keys))
    return indices[indices >= 0], np.flatnonzero(indices >= 0)


def is_significant(success_rate: float, chance: float, trial_count: int) -> bool:
    """Return whether `success_rate` in Bernoulli trials exceeds the probability `chance`, by the Chernoff bound."""
    divergence = scipy.special.rel_entr(success_rate, chance) + scipy.special.rel_entr(1 - success_rate, 1 - chance)
    return bool(success_rate > chance and trial_count * divergence > SIGNIFICANCE_NATS)


class _GroupKeys(NamedTuple):
    old: Array
    new: Array
    bits: float
    is_whole_row: bool


def match_by_values(matching: RowMatching, ranked: bool = False, allow_ambiguous: bool = False) -> None:
    """Match rows with equal keys. With `allow_ambiguous`, also match rows whose partial keys are not unique."""
    groups = _find_comparable_groups(matching, ranked)
    # The first round uses every significant group. Later rounds use only the strongest groups, to match rows in which
    # some cells were edited.
    for fraction_of_strongest in [0.0] + [0.9] * (_MAX_ROUNDS - 1):
        old, new = matching.get_unmatched_rows()
        strengths = [_compute_evidence(group, old, new) for group in groups if len(old) and len(new)]
        if not any(strengths):
            return
        threshold = fraction_of_strongest * max(strengths)
        chosen = [group for group, strength in zip(groups, strengths, strict=True) if strength > threshold]
        is_lenient = matching.record.header.lenient_matching and len(new) == len(matching.table)
        rows_changed = not (chosen[0].is_whole_row or all(strengths) or is_lenient)
        old_keys = combine_hashes(group.old for group in chosen)
        new_keys = combine_hashes(group.new for group in chosen)
        if not (allow_ambiguous or chosen[0].is_whole_row):
            old = old[~pd.Index(old_keys[old]).duplicated(keep=False)]
            new = new[~pd.Index(new_keys[new]).duplicated(keep=False)]
        old_indices, new_indices = match_equal_keys(old_keys[old], new_keys[new])
        # The class indices may have been permuted, so try both numberings.
        for classes in (matching.table.classes, matching.renumber_classes(old[old_indices], new[new_indices])):
            old_classes, new_classes = matching.record.classes[old], classes[new]
            old_indices, new_indices = _match_same_class_first(old_keys[old], new_keys[new], old_classes, new_classes)
            agrees_as_read = (old_classes[old_indices] == new_classes[new_indices]).sum() > len(old_indices) / 2
            if agrees_as_read and matching.do_labels_agree(old[old_indices], new[new_indices], rows_changed):
                matching.add(old[old_indices], new[new_indices])
                break


def match_by_id(matching: RowMatching) -> None:
    record, table = matching.record, matching.table
    name = table.id_column or record.header.id_column
    if record.header.id_column is None or name not in table.columns:
        return
    old, new = match_equal_keys(record.keys[-1], hash_values(table.frame[name]))
    # Sequential ids occur in many tables, so the labels must confirm the match. Labels that are sorted or periodic in
    # id order could agree by chance.
    by_id = table.frame[name].iloc[new].reset_index(drop=True).sort_values().index
    rows_changed = not record.header.lenient_matching
    if is_irregular(table.classes[new[by_id]]) and matching.do_labels_agree(old, new, rows_changed):
        matching.add(old, new)


def find_rare_keys(keys: Array, bits: float, bound: np.uint64) -> tuple[Array, Array, Array]:
    """Return the sorted rare keys up to `bound`, their counts, and each one's probability in a new row.

    This is the Good-Turing estimate: the rate of keys seen c times follows from the number of keys seen c + 1 times.
    """
    distinct, counts = np.unique(keys[keys <= bound], return_counts=True)
    count_frequencies = np.bincount(np.minimum(counts, _MAX_RARE_COUNT + 2), minlength=_MAX_RARE_COUNT + 3)
    rare_counts = counts[counts <= _MAX_RARE_COUNT]
    next_frequency = count_frequencies[rare_counts + 1]
    padded = next_frequency + 2 * np.sqrt(next_frequency + (counts > 1).any())  # add two standard errors
    rates = (rare_counts + 1) * padded / count_frequencies[rare_counts] / len(keys)
    min_rate = 4 * 2.0 ** -min(bits, 60)  # a lower bound, for deduplicated tables
    return distinct[counts <= _MAX_RARE_COUNT], rare_counts, rates + min_rate


def compute_sample_bound(n_rows: int) -> np.uint64:
    """Return a key threshold for subsampling. Keys are hashes, so it selects the same uniform sample in any table."""
    return np.uint64(min(_MAX_EVIDENCE_ROWS / n_rows, 0.999999) * 2.0**64)


def _find_comparable_groups(matching: RowMatching, ranked: bool) -> list[_GroupKeys]:
    record, table = matching.record, matching.table
    header = record.header
    if ranked and len(table) != len(record.sides):
        return []
    names = table.align_columns(header.columns, np.arange(len(header.columns)), record.sketches, len(record.sides))
    aligned = dict(zip(header.columns, names, strict=True))
    comparable = []
    for old_keys, group in zip(record.keys, header.value_groups, strict=False):
        columns = [aligned[name] for name in group.columns]
        if group.ranked != ranked or None in columns:
            continue
        new_keys = table.hashed.hash_rows(columns, ranked)
        if ranked and not header.lenient_matching:
            # The ranks of correlated columns match by chance in tables of equal length.
            first, *others = (table.hashed.hash_column(name, ranked) for name in columns)
            if old_keys.sum() != new_keys.sum() or all(np.array_equal(first, other) for other in others):
                continue
        comparable.append(_GroupKeys(old_keys, new_keys, group.bits, group.columns == header.groups[0].columns))
    return comparable


def _compute_evidence(group: _GroupKeys, old: Array, new: Array) -> float:
    """Return the fraction of the `old` rows' rare keys that occur in the `new` rows, or 0 if it is not significant."""
    if len(old) == len(group.old) == len(new) == len(group.new) and group.old.sum() == group.new.sum():
        return 1.0  # equal multisets of keys, which also identifies a table without rare keys
    bound = compute_sample_bound(min(len(old), len(new)))
    rare, counts, rates = find_rare_keys(group.old, group.bits, bound)
    old_keys, new_keys = (keys[keys <= bound] for keys in (group.old[old], group.new[new]))
    is_unmatched = pd.Index(rare).isin(old_keys)
    counts, expected = counts[is_unmatched], len(new) * rates[is_unmatched]
    is_seen = pd.Index(rare[is_unmatched]).isin(new_keys)
    min_seen_count = 0 if group.is_whole_row else _NEAR_DUPLICATE_FRACTION * min(len(old_keys), len(new_keys))
    if is_seen.sum() < max(min_seen_count, 1):
        return 0.0
    # Shared rows make a frequent key more likely to be seen. The opposite trend means that the tables divide a fixed
    # number of rows per key, such as a patient's visits. Their count is then not Poisson, and only its mean is known.
    is_fixed_count = len(old) == len(group.old) and counts[is_seen].mean() < counts.mean()
    chances = np.minimum(expected, 1) if is_fixed_count else -np.expm1(-expected)
    return float(is_seen.mean()) if is_significant(is_seen.mean(), chances.mean(), len(is_seen)) else 0.0


def _match_same_class_first(old_keys: Array, new_keys: Array, old_labels: Array, labels: Array) -> tuple[Array, Array]:
    old, new = match_equal_keys(hash_with_labels(old_keys, old_labels), hash_with_labels(new_keys, labels))
    old_rest = np.delete(np.arange(len(old_keys)), old)
    new_rest = np.delete(np.arange(len(new_keys)), new)
    more_old, more_new = match_equal_keys(old_keys[old_rest], new_keys[new_rest])
    return np.append(old, old_rest[more_old]), np.append(new, new_rest[more_new])


def find_run_starts(classes: Array) -> Array:
    """Return the start index of each run of equal labels, except the first run."""
    return np.flatnonzero(classes[1:] != classes[:-1]) + 1


def compute_run_keys(classes: Array) -> tuple[Array, Array]:
    """Return the hash and the first row of each unique window of runs. Both are empty for sorted or periodic labels."""
    starts = find_run_starts(classes)
    if len(starts) <= _RUNS_PER_KEY:
        return np.zeros(0, np.uint64), starts[:0]
    # The distance to the previous row of the same class is invariant under renumbering of the classes.
    since_last = pd.Series(np.arange(len(classes))).groupby(classes).diff().fillna(0).to_numpy(np.int64)
    hashes = mix_bits(since_last[starts])
    n_keys = len(starts) - _RUNS_PER_KEY + 1
    keys = combine_hashes(hashes[index : index + n_keys] for index in range(_RUNS_PER_KEY))
    is_unique = ~pd.Index(keys).duplicated(keep=False)
    if is_unique.mean() < _MIN_UNIQUE_KEY_FRACTION:
        is_unique[:] = False
    return keys[is_unique], starts[:n_keys][is_unique]


def is_irregular(classes: Array) -> bool:
    """Return whether the label sequence is neither sorted nor periodic."""
    n_runs = len(find_run_starts(classes))
    return n_runs >= _MIN_RUNS if n_runs <= _RUNS_PER_KEY else len(compute_run_keys(classes)[0]) > 0


def hash_label_sequence(classes: Array) -> str:
    """Return a digest of `classes` that does not depend on how they are numbered."""
    return compute_checksum(pd.factorize(classes)[0].astype(np.uint8).tobytes())


def match_by_position(matching: RowMatching, compare_columns: bool = False) -> None:
    """Match rows by position if both label sequences are equal and too irregular to be equal by chance.

    Unrelated tables that are sorted by label can have equal sequences. `compare_columns` tests their columns instead.
    """
    classes = matching.record.classes
    if hash_label_sequence(classes) != hash_label_sequence(matching.table.classes):
        return
    if _are_columns_correlated(matching) if compare_columns else len(compute_run_keys(classes)[0]):
        matching.add(np.arange(len(classes)), np.arange(len(classes)))


def match_by_runs(matching: RowMatching) -> None:
    """Match contiguous blocks of rows that kept their order, at any offset."""
    old_rows, new_rows = matching.get_unmatched_rows()
    old_classes = matching.record.classes[old_rows]
    old_keys, old_starts = compute_run_keys(old_classes)
    new_keys, new_starts = compute_run_keys(matching.table.classes[new_rows])
    old_indices, new_indices = match_equal_keys(old_keys, new_keys)
    if not len(old_indices):
        return
    old_anchors, new_anchors = old_starts[old_indices], new_starts[new_indices]
    new = np.arange(len(new_rows))
    anchor = np.maximum(np.searchsorted(new_anchors, new, side="right") - 1, 0)
    old = new + (old_anchors - new_anchors)[anchor]
    inside = (old >= 0) & (old < len(old_rows))
    classes = matching.renumber_classes(old_rows[old[inside]], new_rows[inside])[new_rows]
    differs = ~inside | (old_classes.take(old, mode="clip") != classes)
    # A block extends from its anchor to the first label that differs.
    differences = np.cumsum(differs)
    is_contiguous = ~differs & (differences == differences[new_anchors[anchor]])
    matching.add(old_rows[old[is_contiguous]], new_rows[is_contiguous])


def match_subsequence(matching: RowMatching) -> None:
    """Match rows if one label sequence is a subsequence of the other, as after scattered deletions or insertions.

    Within a run of equal labels, the choice of which rows match is arbitrary.
    """
    record, table = matching.record, matching.table
    if not (len(compute_run_keys(record.classes)[0]) and len(compute_run_keys(table.classes)[0])):
        return
    old, new = matching.get_unmatched_rows()
    short, long = sorted((record.classes[old], table.classes[new]), key=len)
    # The threshold is raised because the control is also noisy.
    if kept := find_subsequence(short, long, 1.5 * SIGNIFICANCE_NATS):
        matching.add(*((old[kept], new) if len(new) < len(old) else (old, new[kept])))


def find_subsequence(short: Array, long: Array, min_nats: float, stop: int | None = None) -> list[int]:
    """Return the indices of `short` in `long[:stop]`, or [] unless their negative log p-value exceeds `min_nats`."""
    # Removing rows can change the majority class, so also try with classes 0 and 1 swapped.
    for classes in (short, short ^ (short < 2)):
        indices = _scan_labels(classes, long[:stop])
        if len(indices) == len(short) and _compute_subsequence_significance(classes, long) > min_nats:
            return indices
    return []


def _compute_subsequence_significance(short: Array, long: Array) -> float:
    starts = find_run_starts(short)
    if len(starts) < _MIN_RUNS:
        return 0.0
    period = int(np.median(starts[2:] - starts[:-2]))
    # Truncate runs, because a single very long run would dominate the count of skipped labels.
    short, long = _truncate_runs(short, 3 * period), _truncate_runs(long, 3 * period)
    # The control reverses each block. It keeps the local class frequencies, but is not a true subsequence.
    step = _PERIODS_PER_REVERSED_BLOCK * period
    control = np.concatenate([short[index : index + step][::-1] for index in range(0, len(short), step)])
    skip_ratio = _compute_skip_rate(short, long) / _compute_skip_rate(control, long)
    # This is the Chernoff bound for a sum of exponential waiting times, one per run of a minority class.
    return len(starts) / 2 * (skip_ratio - 1 - math.log(skip_ratio)) if skip_ratio < 1 else 0.0


def _truncate_runs(classes: Array, max_length: int) -> Array:
    starts = np.append(0, find_run_starts(classes))
    index_in_run = np.arange(len(classes)) - np.repeat(starts, np.diff(starts, append=len(classes)))
    return np.asarray(classes[index_in_run < max_length])


def _compute_skip_rate(short: Array, long: Array) -> float:
    indices = _scan_labels(short, long)
    scanned_count = indices[-1] + 1 if len(indices) == len(short) else len(long)
    return (scanned_count - len(indices) + 1) / max(len(indices), 1)


def _scan_labels(short: Array, long: Array) -> list[int]:
    """Return the earliest increasing indices in `long` of the labels of `short`, until one is not found."""
    indices, find_label = [-1], long.tobytes().index
    with suppress(ValueError):
        for label in short.tobytes():
            indices.append(find_label(label, indices[-1] + 1))
    return indices[1:]


def _are_columns_correlated(matching: RowMatching) -> bool:
    """Return whether some new column's differences between adjacent rows of a class follow the recorded ranks'."""
    ranks, table = matching.record.ranks, matching.table
    if ranks is None:
        return False
    rows = np.argsort(table.classes[:_MAX_COMPARED_ROWS], kind="stable")
    rows = rows[: len(rows) // 2 * 2]
    columns = [table.moments[name] for name in table.moments]
    columns += [table.frame[name] for name in table.content_columns[:MAX_COMPARED_COLUMNS]]
    new_points = np.column_stack([compute_percentiles(table, column)[: len(rows) + 1] for column in columns])
    old_points = ranks.points[:, :MAX_COMPARED_COLUMNS]
    old_steps = np.sign(old_points[rows[::2]].astype(float) - old_points[rows[1::2]])
    new_steps = np.sign(new_points[rows[::2]].astype(float) - new_points[rows[1::2]])
    new_steps = new_steps[:, (new_steps != 0).mean(axis=0) > 0.5]  # sparse differences agree by chance
    # Remove the trend, because any two monotonic columns are correlated.
    old_steps -= old_steps.mean(axis=0)
    new_steps -= new_steps.mean(axis=0)
    # Under the null hypothesis, the explained sum of squares of steps in [-1, 1] is bounded by a chi-squared variable.
    explained = ((old_steps @ np.linalg.lstsq(old_steps, new_steps)[0]) ** 2).sum(axis=0)
    return bool((scipy.special.chdtrc(old_steps.shape[1], explained) < math.exp(-2 * SIGNIFICANCE_NATS)).any())
