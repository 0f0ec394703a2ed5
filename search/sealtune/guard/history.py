"""Look up each row of a table in the ledger. Its index has a small entry per record, which rules out most records.

Each matching method has a cheap filter here. The filters prefer false positives, which only cost reading a record.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

from sealtune.data.table import Origin, Table
from sealtune.errors import RefusedError
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.ledger import Ledger
from sealtune.guard.matching import (
    RowMatching,
    compute_run_keys,
    compute_sample_bound,
    find_rare_keys,
    find_run_starts,
    find_subsequence,
    hash_label_sequence,
    match_by_id,
    match_by_position,
    match_by_runs,
    match_by_values,
    match_subsequence,
)
from sealtune.guard.rank_matching import match_by_ranks
from sealtune.guard.ranks import RankReader, compute_signatures
from sealtune.guard.records import (
    IndexEntry,
    IndexEntryHeader,
    Partition,
    Ranks,
    SplitRecord,
    count_shared_keys,
    is_sealed,
)
from sealtune.guard.status import EarlierTest
from sealtune.splits.dependence import compute_kappa
from sealtune.splits.hashing import hash_values
from sealtune.splits.splitter import Splitter
from sealtune.storage.claims import Claim
from sealtune.storage.manifest import Manifest
from sealtune.storage.study_store import StudyStore
from sealtune_objectives.inference.network import Array

_MIN_SAMPLED_KEYS = 640
_ROWS_PER_KEY = 60
_MAX_GROUP_WIDTH = 64
_STORED_PROBES = 128
_QUERIED_PROBES = 24
_DISTANCE_BLOCKS = 32
_LEADING_RUNS = 200
_CANDIDATE_NATS = 6.0
"""The evidence at which a record becomes a candidate, in the unit of `SIGNIFICANCE_NATS`."""
# The most reliable matcher comes first, because later ones only add matches.
_MATCHERS = (
    match_by_position,
    match_by_values,
    partial(match_by_values, ranked=True),
    match_by_id,
    partial(match_by_position, compare_columns=True),
    match_by_ranks,
    match_by_runs,
    partial(match_by_values, allow_ambiguous=True),
    partial(match_by_values, ranked=True, allow_ambiguous=True),
    match_subsequence,
)


@dataclass
class History:
    partitions: Array
    """Each row's `Partition` in the latest record that contains it."""
    row_ids: Array
    tuned_on: Array
    """A mask of the rows that are development rows in any record."""
    tests: list[EarlierTest] = field(default_factory=list)
    """The tests of tables that share rows with this one, oldest first."""
    latest_record: str = ""
    """The name of the latest record that shares rows with the table."""

    @property
    def spent(self) -> Array:
        return np.asarray(np.any([np.zeros_like(self.tuned_on), *(test.spent for test in self.tests)], axis=0))

    def find_claim_covering(self, rows: Array) -> Claim | None:
        """Return the claim that scored the most rows in the mask `rows`. The latest claim wins ties."""
        return max(self.tests[::-1], key=lambda test: test.count_overlap(rows)).claim if self.tests else None


def load_history(table: TableFingerprint, ledger: Ledger) -> History:
    """Match `table` against the index's candidate records and, transitively, those that share rows with them."""
    entries = read_index(ledger)
    history = History(np.full(len(table), Partition.NEW, np.uint8), table.compute_row_ids(), np.zeros(len(table), bool))
    candidates = find_candidate_records(entries, table)
    pending = set(candidates)
    unread_row_ids = {name: entry.row_ids for name, entry in entries.items()}
    source_times = np.full(len(table), -1)
    while pending:
        name = max(pending)
        pending.remove(name)
        del unread_row_ids[name]
        record = ledger.read_split(name)
        positions = _find_positions(record, table, history, compare_content=name in candidates)
        is_matched = positions >= 0
        if not is_matched.any():
            continue
        history.latest_record = max(history.latest_record, name)
        record_time = int(name.partition("-")[0])
        is_first_match = is_matched & (history.partitions == Partition.NEW)
        history.row_ids[is_first_match] = record.row_ids[positions[is_first_match]]
        is_latest = is_matched & (source_times < record_time)
        history.partitions[is_latest] = record.sides[positions[is_latest]]
        source_times[is_latest] = record_time
        history.tuned_on |= is_matched & (record.sides[positions] == Partition.DEVELOPMENT)
        spent = is_matched & is_sealed(record.sides[positions])
        history.tests += [EarlierTest(claim, spent, len(record.sealed_ids)) for claim in ledger.list_claims([name])]
        # Records that share row ids with this one may contain the table's rows, even if their content has changed.
        pending.update(count_shared_keys(unread_row_ids, record.row_ids))
    # A test whose record was lost with the tracking store's artifacts is known only by its table's digest.
    for claim in ledger.list_claims(ledger.list_tested_splits().keys() - entries.keys()):
        if claim.table_digest == table.digest:
            history.tests.append(EarlierTest(claim, np.ones(len(table), bool), len(table)))
    history.tests.sort(key=lambda test: test.claim.time)
    return history


def match_rows(record: SplitRecord, table: TableFingerprint, known: Array, skipped: Array | bool = False) -> Array:
    """Return each row's position in `record`, or -1 if it is absent or the record has a different prediction target.

    `known` has the positions that are already known, and -1 elsewhere. Rows in the mask `skipped` are not matched.
    """
    matching = RowMatching(record, table, known.copy(), skipped)
    for matcher in _MATCHERS:
        if all(len(rows) for rows in matching.get_unmatched_rows()):
            matcher(matching)
    return matching.positions


def trace_development_rows(study: StudyStore, development: pd.DataFrame, record: SplitRecord) -> Array:
    """Return the position in another study's `record` of each row of `development`, or -1 where it is absent."""
    known = match_by_row_id(record, study.rows.row_ids)
    if (known >= 0).all():
        return known
    splitter = build_splitter(study.manifest, development, study.rows.labels, np.full(len(known), Origin.MAIN))
    return match_rows(record, TableFingerprint(splitter), known)


def build_splitter(manifest: Manifest, frame: pd.DataFrame, labels: Array, origins: Array) -> Splitter:
    """Return the splitter of rows that a study has stored."""
    row_shape = None if manifest.features else (len(frame.columns),)
    table = Table(frame, labels, origins, manifest.classes, manifest.settings, row_shape=row_shape)
    return Splitter(table, manifest.settings)


def match_by_row_id(record: SplitRecord, row_ids: Array) -> Array:
    """Return the position in `record` of each of `row_ids`, or -1 where it is absent."""
    recorded = pd.Series(np.arange(len(record.row_ids)), record.row_ids)
    return np.asarray(recorded[~recorded.index.duplicated()].reindex(row_ids, fill_value=-1).to_numpy())


def _find_positions(record: SplitRecord, table: TableFingerprint, history: History, compare_content: bool) -> Array:
    known = history.partitions != Partition.NEW
    positions = np.where(known, match_by_row_id(record, history.row_ids), -1)
    if not compare_content and known.all():
        return positions
    # If two records share row ids, the later was matched against the earlier when it was created. Skip those rows.
    skipped = (known & (positions >= 0).any()) | (table.is_later_than(record) & known.any())
    return match_rows(record, table, positions, skipped)


def read_index(ledger: Ledger) -> dict[str, IndexEntry]:
    """Return the entries by record name, oldest first. Rebuild missing or corrupt entries from their records."""
    entries = {}
    names, tested = set(ledger.list_split_names()), ledger.list_tested_splits().keys()
    # Every test made with this ledger must have a record. Reading a missing one restores it or raises.
    names |= {claim.split for claim in ledger.list_claims(tested - names) if claim.ledger == ledger.id}
    for name in sorted(names):
        if (entry := ledger.read_index_entry(name)) is None:
            try:
                entry = build_index_entry(ledger.read_split(name))
            except RefusedError:
                if name in tested:
                    raise
                continue  # without an entry, this untested split would block every table
            ledger.write_index_entry(name, entry)
        entries[name] = entry
    return entries


def build_index_entry(record: SplitRecord) -> IndexEntry:
    header, n_rows = record.header, len(record.sides)
    n_samples = max(_MIN_SAMPLED_KEYS, n_rows // _ROWS_PER_KEY)
    kept = [index for index, group in enumerate(header.value_groups) if len(group.columns) <= _MAX_GROUP_WIDTH] or [0]
    names = list(dict.fromkeys(name for index in kept for name in header.groups[index].columns))
    column_indices = pd.Index(header.columns).get_indexer(names)

    keys = np.zeros((len(kept), n_samples // len(kept)), np.uint64)
    key_rates = np.zeros(len(kept))
    for row, index in enumerate(kept):
        rare, _, rates = find_rare_keys(record.keys[index], header.groups[index].bits, compute_sample_bound(n_rows))
        keys[row, : len(rare)] = rare[: keys.shape[1]]
        key_rates[row] = rates[: keys.shape[1]].sum()

    points = record.ranks.points if record.ranks else np.zeros((n_rows, 0), np.uint8)
    run_keys, first_classes = _summarize_label_order(record.classes)
    id_rows = np.argsort(record.keys[-1])[:n_samples] if header.id_column else np.zeros(0, int)
    return IndexEntry(
        header=IndexEntryHeader(
            n_rows=n_rows,
            columns=names,
            groups=[[names.index(name) for name in header.groups[index].columns] for index in kept],
            ranked=[header.groups[index].ranked for index in kept],
            labels_digest=hash_label_sequence(record.classes),
            ranks=record.ranks.header if record.ranks else None,
        ),
        places=column_indices,
        sketches=record.sketches[column_indices],
        rare_keys=keys,
        key_sums=record.keys.sum(axis=1)[kept],
        key_rates=key_rates,
        id_keys=record.keys[-1][id_rows],
        id_classes=record.classes[id_rows],
        row_ids=np.sort(record.row_ids)[: n_samples // 2],
        run_keys=np.sort(run_keys)[: n_samples // 10],
        first_classes=first_classes,
        points=points[np.random.default_rng(0).choice(n_rows, min(_STORED_PROBES, n_rows), replace=False)],
        signatures=compute_signatures(points.T, record.classes),
    )


def find_candidate_records(entries: dict[str, IndexEntry], table: TableFingerprint) -> set[str]:
    """Return the names of the records that may contain some of the table's rows."""
    if not entries:
        return set()
    digest = hash_label_sequence(table.classes)
    run_keys, first_classes = _summarize_label_order(table.classes)
    ids = hash_values(table.frame[table.id_column]) if table.id_column else np.zeros(0, np.uint64)
    class_by_id = pd.Series(table.classes[: len(ids)], ids).groupby(level=0).first()
    reader = RankReader(table, is_filter=True)
    candidates = _find_by_values(entries, table)
    candidates.update(count_shared_keys({name: entry.run_keys for name, entry in entries.items()}, run_keys))
    return {
        name
        for name, entry in entries.items()
        if name in candidates
        or entry.header.labels_digest == digest
        or _has_matching_ids(entry, class_by_id)
        or _starts_as_subsequence(entry, first_classes, len(table))
        or _has_matching_ranks(entry, reader, len(table))
    }


def _find_by_values(entries: dict[str, IndexEntry], table: TableFingerprint) -> set[str]:
    aligned_groups = defaultdict(list)  # (table columns, ranked) -> [(record name, group index)]
    for name, entry in entries.items():
        header = entry.header
        aligned = table.align_columns(header.columns, entry.places, entry.sketches, header.n_rows)
        for index, (group, ranked) in enumerate(zip(header.groups, header.ranked, strict=True)):
            columns = tuple([aligned[column] for column in group])
            if None not in columns and (header.n_rows == len(table) or not ranked):
                aligned_groups[columns, ranked].append((name, index))

    evidence = dict.fromkeys(entries, 0.0)
    for (columns, ranked), groups in aligned_groups.items():
        keys = table.hashed.hash_rows(columns, ranked)
        total = keys.sum()
        evidence |= {name: np.inf for name, index in groups if entries[name].key_sums[index] == total}
        samples = {(name, index): entries[name].rare_keys[index] for name, index in groups}
        for (name, index), count in count_shared_keys(samples, keys).items():
            expected = len(table) * entries[name].key_rates[index] + 1e-9
            # The negative log of a Poisson tail bound, minus 1 nat that any group may get by chance.
            evidence[name] += max(count * np.log(max(count / expected, 1)) - max(count - expected, 0) - 1, 0)
    return {name for name, nats in evidence.items() if nats > _CANDIDATE_NATS}


def _has_matching_ids(entry: IndexEntry, class_by_id: pd.Series) -> bool:
    """Return whether rows with equal ids exist, and their classes may be related.

    Sequential ids occur in many tables, but with unrelated labels. Fewer than 5 minority rows are inconclusive.
    """
    indices = class_by_id.index.get_indexer(entry.id_keys) if len(entry.id_keys) else np.zeros(0, int)
    old = entry.id_classes[indices >= 0].clip(max=1)
    new = class_by_id.to_numpy()[indices[indices >= 0]].clip(max=1)
    return len(old) > 0 and (old.sum() < 5 or not abs(compute_kappa(old, new)) < 0.25)  # kappa may be NaN


def _summarize_label_order(classes: Array) -> tuple[Array, Array]:
    """Return the run keys and the classes of the leading runs. Both are empty for sorted or periodic labels."""
    run_keys = compute_run_keys(classes)[0]
    return run_keys, classes[: find_run_starts(classes)[:_LEADING_RUNS][-1] if len(run_keys) else 0]


def _starts_as_subsequence(entry: IndexEntry, first_classes: Array, n_rows: int) -> bool:
    n_short, n_long = sorted((n_rows, entry.header.n_rows))
    if not n_short < n_long < 2 * n_short:
        return False
    short, long = (first_classes, entry.first_classes) if n_rows == n_short else (entry.first_classes, first_classes)
    stop = int(len(short) // 2 * min(1.25 * n_long / n_short, 1.7))
    return bool(find_subsequence(short[: len(short) // 2], long, _CANDIDATE_NATS / 2, stop))


def _has_matching_ranks(entry: IndexEntry, reader: RankReader, n_rows: int) -> bool:
    if entry.header.ranks is None:
        return False
    max_shared_fraction = min(n_rows / entry.header.n_rows, 1)
    sample = Ranks(entry.header.ranks, entry.points[: int(_QUERIED_PROBES / max_shared_fraction)])
    return any(
        _find_probes(probes[: len(probes) // 3], points).any()  # this rejects most entries early
        and _find_probes(probes, points).mean() > 0.3 * max_shared_fraction
        for probes, points in reader.iter_aligned_points(sample, entry.signatures)
    )


def _find_probes(probes: Array, points: Array) -> Array:
    """Return a mask of the `probes` that are within 1 of one of `points`, or twice as close to it as to any other."""
    # Float32 holds these squared distances exactly, because the coordinates are bytes.
    distances = -2 * probes @ points.T
    distances += np.einsum("ij,ij->i", points, points)
    # The minima of a few blocks take one pass, and usually include the second smallest distance.
    block_starts = np.arange(0, len(points), len(points) // _DISTANCE_BLOCKS + 1)
    minima = np.minimum.reduceat(distances, block_starts, axis=1) + np.square(probes).sum(axis=1, keepdims=True)
    nearest = minima.min(axis=1, keepdims=True)
    return np.asarray((nearest[:, 0] <= 1) | ~((minima > nearest) & (minima < 4 * nearest)).any(axis=1))
