"""Assign a table's rows to partitions consistently with the ledger, and seal or preview that split.

The caller receives only development rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sealtune.data.arrays import TensorTable
from sealtune.data.labels import describe_counts
from sealtune.data.roles import get_declared_role
from sealtune.data.table import Origin, Table
from sealtune.errors import InputError, RefusedError
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.history import History, build_index_entry, load_history
from sealtune.guard.ledger import Ledger
from sealtune.guard.ranks import compute_ranks
from sealtune.guard.records import Partition, SplitRecord, is_sealed
from sealtune.guard.sealed_rows import SealedTable, store_sealed_tensors
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit, build_development_split, describe_columns
from sealtune.splits.partitions import select_latest_rows
from sealtune.splits.splitter import SplitOptions, Splitter
from sealtune.storage.claims import Claim
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import Label
from sealtune_objectives.scoring.metrics import count_positives
from sealtune_objectives.scoring.uncertainty import estimate_half_width

NEGLIGIBLE_FRACTION = 0.02
"""An overlap of at most this fraction of a test's rows is tolerated."""
_MIN_DEVELOPMENT_ROWS_PER_CLASS = 5
_MIN_TEST_ROWS_PER_CLASS = 2
_MAX_CLASSES_LISTED = 5
_MIN_RELIABLE_POSITIVES = 30
_TYPICAL_F1 = 0.7
_RETEST_EFFECTS = {
    "fresh_test": "seals rows that no study has used",
    "resplit": "seals former development rows and is labeled as a later look at used data",
}
_NEW_ROWS_REQUIRED = {
    "stratified": "new rows",
    "group": "rows of new groups, or a split by `time` instead of `group`",
    "time": "later rows",
    "test-data": "a `test_data` file of new rows",
}


@dataclass
class SealResult:
    """The information about a split that the guard exposes to a study."""

    development: DevelopmentSplit
    row_ids: Array
    kind: str
    test_counts: list[int]
    later_look: bool
    spent_by: Claim | None
    """The earlier claim that spent this split's test, if any."""
    split_name: str = ""
    """The name of the split's record in the ledger, set when the `seal_table` block exits."""


def allocate_partitions(splitter: Splitter, history: History) -> tuple[SealResult, Array, Array]:
    """Return the split, each row's `Partition`, and the indices of the rows to score.

    Testing those also spends the other sealed rows. Raise `InputError` or `RefusedError` if a partition is too small.
    """
    options = splitter.options
    if splitter.kind == "test-data" and not options.resplit:
        _check_not_swapped(splitter.table.origins == Origin.TEST_DATA, history)
    if options.resplit or options.fresh_test:
        retest_mode = "resplit" if options.resplit else "fresh_test"
        partitions, spent_by = _assign_partitions(splitter, history, retest_mode), None
    else:
        partitions, spent_by = _assign_without_retest(splitter, history)
    rows, test, notices = splitter.separate_rows(
        np.flatnonzero(partitions == Partition.DEVELOPMENT), np.flatnonzero(is_sealed(partitions))
    )
    if not ((spent_by or _can_be_tested(splitter, test)) and _can_be_tuned(splitter, rows)):
        raise _build_too_few_rows_error(splitter, history, partitions, rows, test)

    development = build_development_split(splitter, rows)
    development.notices += _describe_reassignments(partitions, splitter.kind, history) + notices
    dates = [name for name, kind in development.features.items() if kind == "date"]
    if splitter.kind == "stratified" and dates and not options.random_split:
        hint = f"The split is random. If the model will predict later rows, set `time={dates[0]!r}`."
        development.notices.append(hint)
    test_counts = _count_classes(splitter, test).tolist()
    positives = count_positives(splitter.table.labels[test], len(test_counts))
    if spent_by:
        development.warnings.append(describe_retest_options(splitter, history))
    elif positives < _MIN_RELIABLE_POSITIVES:
        unit = "positives" if len(test_counts) == 2 else "rows of its rarest class"
        development.warnings.append(
            f"The test holds only {positives} {unit}: at an F1 of {_TYPICAL_F1}, expect an interval of about "
            f"±{estimate_half_width(positives, _TYPICAL_F1):.2f}."
        )
    row_ids, later_look = history.row_ids[development.positions], Partition.RESEALED in partitions
    return SealResult(development, row_ids, splitter.kind, test_counts, later_look, spent_by), partitions, test


def describe_retest_options(splitter: Splitter, history: History) -> str:
    """Return advice on how to get another test of this table, naming only the settings that would succeed."""
    usable_modes = []
    for retest_mode in _RETEST_EFFECTS:
        partitions = _assign_partitions(splitter, history, retest_mode)
        can_be_tuned = _can_be_tuned(splitter, partitions == Partition.DEVELOPMENT)
        if can_be_tuned and _can_be_tested(splitter, is_sealed(partitions)):
            usable_modes.append(retest_mode)
    choices = ", or with ".join(f"`{mode}=True`, which {_RETEST_EFFECTS[mode]}" for mode in usable_modes)
    advice = f"For another test, tune under a new `name` with {choices}." if usable_modes else ""
    if "fresh_test" in usable_modes:
        return advice
    return f"A clean test needs {_NEW_ROWS_REQUIRED[splitter.kind]}. {advice}".strip()


def _check_not_swapped(in_test_file: Array, history: History) -> None:
    was_development = history.partitions[in_test_file] == Partition.DEVELOPMENT
    was_held_out = history.partitions[~in_test_file] >= Partition.SEALED
    if was_development.mean() > 0.5 and was_held_out.mean() > 0.5:
        raise RefusedError(
            "The files seem swapped: an earlier study tuned on the rows of `test_data` and sealed the rows of the "
            "main table. Swap them back, or set `resplit=True` for a test that is labeled as a later look at used "
            "data.",
            history.find_claim_covering(history.spent),
        )


def _assign_without_retest(splitter: Splitter, history: History) -> tuple[Array, Claim | None]:
    """Return the partitions and the claim that spent their test, if any."""
    partitions = _assign_partitions(splitter, history, retire_spent=False)
    sealed = is_sealed(partitions)
    if any(test.spends(sealed, NEGLIGIBLE_FRACTION) for test in history.tests):
        return partitions, history.find_claim_covering(sealed)
    if (history.spent & sealed).any():  # a negligible number of spent rows in an otherwise new table
        partitions = _assign_partitions(splitter, history)
    if history.tests and not _can_be_tested(splitter, is_sealed(partitions)):
        # The table was tested before, and a later split moved its spent rows to development.
        return partitions, history.find_claim_covering(history.spent)
    return partitions, None


def _assign_partitions(splitter: Splitter, history: History, retest_mode: str = "", retire_spent: bool = True) -> Array:
    """Return the `Partition` of each row. With `retire_spent`, rows that were already scored are not sealed."""
    previous, origins = history.partitions, splitter.table.origins
    # Retired rows are never sealed. They go to development where the kind of split allows.
    retired = (origins == Origin.VALIDATION_DATA) | (history.spent & retire_spent)
    used = (previous == Partition.DEVELOPMENT) | (previous == Partition.EXCLUDED)
    held_out = (previous >= Partition.SEALED) & ~retired
    unsealable = retired if retest_mode == "resplit" else retired | (previous == Partition.DEVELOPMENT)
    if splitter.kind == "test-data":
        is_test = (origins == Origin.TEST_DATA) & ~retired
    elif splitter.times is None:
        is_test = splitter.clusters.select_test_rows(held_out, unsealable, bool(retest_mode), splitter.kind == "group")
    elif Origin.VALIDATION_DATA in origins:
        raise InputError("With `time` and `validation_data`, `test_data` is also required.")
    else:  # the cutoff stays once its rows were scored, or if the table has no new row
        keep_cutoff = not retest_mode and bool((held_out & history.spent).any() or Partition.NEW not in previous)
        is_test = select_latest_rows(splitter.times, held_out, unsealable, retired, keep_cutoff)

    partitions = np.where(is_test, Partition.SEALED, Partition.DEVELOPMENT).astype(np.uint8)
    partitions[is_test & is_sealed(previous)] = previous[is_test & is_sealed(previous)]
    partitions[is_test & used] = Partition.RESEALED if retest_mode == "resplit" else Partition.EXCLUDED
    partitions[is_test & retired] = Partition.EXCLUDED
    return partitions


def _describe_reassignments(partitions: Array, kind: str, history: History) -> list[str]:
    notices = []
    was_sealed = is_sealed(history.partitions) & ~history.spent
    if lost_count := int((was_sealed & ~is_sealed(partitions)).sum()):
        kept_count = was_sealed.sum() - lost_count
        notices.append(
            f"This {kind} split keeps {kept_count:,} previously sealed rows; {lost_count:,} moved to development, so "
            "an earlier study's test of them would be a later look at used data."
        )
    if excluded_count := int((partitions == Partition.EXCLUDED).sum()):
        notices.append(
            f"{excluded_count:,} rows in the test partition were used before, so they are neither trained on nor "
            "scored."
        )
    return notices


def _count_classes(splitter: Splitter, rows: Array) -> Array:
    return np.bincount(splitter.table.labels[rows], minlength=len(splitter.table.classes))


def _can_be_tuned(splitter: Splitter, development: Array) -> bool:
    return bool(_count_classes(splitter, development).min() >= _MIN_DEVELOPMENT_ROWS_PER_CLASS)


def _can_be_tested(splitter: Splitter, test: Array) -> bool:
    return bool((_count_classes(splitter, test) >= _MIN_TEST_ROWS_PER_CLASS).sum() >= 2)


def _build_too_few_rows_error(
    splitter: Splitter, history: History, partitions: Array, development_rows: Array, test_rows: Array
) -> Exception:
    classes = splitter.table.classes
    development, test = _count_classes(splitter, development_rows), _count_classes(splitter, test_rows)
    counts = (
        f"Development would hold {_describe_rarest_classes(development, classes)}; the test "
        f"{_describe_rarest_classes(test, classes)}. Each class needs at least {_MIN_DEVELOPMENT_ROWS_PER_CLASS} "
        f"development rows, and at least two classes need {_MIN_TEST_ROWS_PER_CLASS} test rows."
    )
    if (history.partitions != Partition.NEW).any() and _can_be_tuned(splitter, ~is_sealed(partitions)):
        reason = f"Too few {'unspent' if splitter.options.resplit else 'unused'} rows remain to seal."
        advice = describe_retest_options(splitter, history)
        return RefusedError(f"{reason} {counts} {advice}", history.find_claim_covering(history.spent))
    deficient_counts = test if _can_be_tuned(splitter, development_rows) else development
    rarest = classes[np.lexsort((np.bincount(splitter.table.labels), deficient_counts))[0]]["text"]
    remedy = "Add rows" if len(classes) == 2 else "Merge it with another class, remove its rows, or add rows"
    scope = {"group": " in other groups", "time": " in both periods"}.get(splitter.kind, "")
    return InputError(f"Class {rarest!r} is too rare for a {splitter.kind} split. {counts} {remedy}{scope}.")


def _describe_rarest_classes(counts: Array, classes: list[Label]) -> str:
    if len(classes) <= 2 * _MAX_CLASSES_LISTED:
        return describe_counts(counts, classes)
    rarest = np.argsort(counts, kind="stable")[:_MAX_CLASSES_LISTED]
    listed = describe_counts(counts[rarest], [classes[index] for index in rarest])
    return f"{listed} and {counts.sum() - counts[rarest].sum():,} of {len(classes) - len(rarest)} other classes"


class SplitConflictError(Exception):
    """Another process changed the history of the table's rows during a `seal_table` block. Seal the table again."""


@contextmanager
def seal_table(table: Table, settings: Settings, ledger: Ledger, study_directory: Path) -> Iterator[SealResult]:
    """Split `table` and yield the result. The split is recorded only if the block exits without an exception.

    The block may run the user's code, so the ledger is unlocked during it. Raise `SplitConflictError` if the ledger
    then requires a different split.
    """
    splitter = Splitter(table, settings)
    splitter.check_independent()
    with ledger.lock():
        ledger.register_workspace(study_directory.parent)
        seal, sealed_table, record, latest_record = _plan_split(splitter, ledger)
        revision = ledger.get_revision()
    del splitter  # free its hashes, which are as large as the table
    yield seal
    if isinstance(table, TensorTable):
        store_sealed_tensors(study_directory, table.tensors, seal.development.positions)
    with ledger.lock():
        if ledger.get_revision() != revision:
            new_seal, _, new_record, latest_record = _plan_split(Splitter(table, settings), ledger)
            if new_record.to_bytes() != record.to_bytes() or new_seal.spent_by != seal.spent_by:
                raise SplitConflictError
        seal.split_name = ledger.add_split(record, build_index_entry(record), latest_record, study_directory)
    sealed_table.store(study_directory, table.index)


def _plan_split(splitter: Splitter, ledger: Ledger) -> tuple[SealResult, SealedTable, SplitRecord, str]:
    table, fingerprint = splitter.table, TableFingerprint(splitter)
    history = load_history(fingerprint, ledger)
    seal, partitions, test = allocate_partitions(splitter, history)
    record = fingerprint.build_record(history.row_ids, partitions, compute_ranks(fingerprint))
    # The study's copy marks as sealed only the rows that it will score.
    study_partitions = np.where(is_sealed(partitions), Partition.EXCLUDED, partitions).astype(np.uint8)
    study_partitions[test] = partitions[test]
    sealed_table = SealedTable(table.frame, table.labels, study_partitions, splitter.find_dependencies(test).clusters)
    return seal, sealed_table, record, history.latest_record


@dataclass(frozen=True, repr=False)
class Preview:
    """What `tune` would do with the data, as `dry_run=True` returns it.

    Attributes:
        columns: The role of each column.
        split: The kind of split.
        rows: The number of development, test and excluded rows.
        classes: The row count of each class, in development and in the test.
        folds: The number of training and validation rows of each fold.
        test_available: Whether the test rows are still unspent.
        later_look: Whether the test would be labeled as a later look at used data.
        notices: The notices that `tune` would print.
        warnings: The warnings that `tune` would print.
    """

    columns: dict[str, str]
    split: str
    rows: dict[str, int]
    classes: dict[str, dict[str, int]]
    folds: list[dict[str, int]]
    test_available: bool
    later_look: bool
    notices: list[str]
    warnings: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {"dry_run": True, **asdict(self)}

    def __repr__(self) -> str:
        width = max(map(len, self.columns))
        lines = ["Columns", *(f"  {name:<{width}}  {role}" for name, role in self.columns.items())]
        lines.append(f"Split: {self.split}")
        for partition, counts in self.classes.items():
            by_class = ", ".join(f"{count:,} of {label!r}" for label, count in counts.items())
            lines.append(f"  {partition:<12}{self.rows[partition]:>9,} rows ({by_class})")
        if self.rows["left_out"]:
            lines.append(f"  {'excluded':<12}{self.rows['left_out']:>9,} rows")
        for number, fold in enumerate(self.folds):
            lines.append(f"  fold {number}: trains on {fold['train']:,} rows, validates on {fold['validation']:,}")
        lines += [*self.notices, *(f"Warning: {warning}" for warning in self.warnings)]
        return "\n".join([*lines, "This was a dry run: nothing was sealed or written."])


def preview_split(table: Table, settings: Settings, ledger: Ledger) -> Preview:
    """Return a preview of the split. Raise the same errors as `seal_table`."""
    splitter = Splitter(table, settings)
    splitter.check_independent()
    history = load_history(TableFingerprint(splitter), Ledger(ledger.directory, read_only=True))
    seal = allocate_partitions(splitter, history)[0]
    development = seal.development
    names = [label["text"] for label in table.classes]
    counts = {"development": np.bincount(development.labels, minlength=len(names)).tolist(), "test": seal.test_counts}
    rows = {partition: sum(by_class) for partition, by_class in counts.items()}
    spent = [f"These test rows are spent. {seal.spent_by.describe()}"] if seal.spent_by else []
    # Omit the notices that `columns` repeats in full.
    column_notices = describe_columns(development.features, development.excluded)
    return Preview(
        columns=_describe_roles(table, splitter.options, development),
        split=seal.kind,
        rows=rows | {"left_out": len(table.labels) + table.unlabeled_count - sum(rows.values())},
        classes={partition: dict(zip(names, by_class, strict=True)) for partition, by_class in counts.items()},
        folds=[{"train": len(fold.train), "validation": len(fold.validation)} for fold in development.folds],
        test_available=seal.spent_by is None,
        later_look=seal.later_look,
        notices=[notice for notice in development.notices if notice not in column_notices],
        warnings=spent + development.warnings,
    )


def _describe_roles(table: Table, options: SplitOptions, development: DevelopmentSplit) -> dict[str, str]:
    roles = {options.target: "target"}
    if table.row_shape:
        roles["inputs"] = "model input"
    for name in [*table.frame.columns[table.array_column_count :], *table.unusable]:
        reason = development.excluded.get(name) or get_declared_role(name, options) or "metadata"
        roles[name] = development.features.get(name) or f"not a feature ({reason})"
    return roles
