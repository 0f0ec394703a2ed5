"""Seal a table for a new study, or preview that in a dry run. The caller receives only development rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sealtune.data.arrays import TensorTable
from sealtune.data.roles import get_declared_role
from sealtune.data.table import Table
from sealtune.guard.allocation import SealResult, allocate_partitions
from sealtune.guard.fingerprint import TableFingerprint
from sealtune.guard.history import build_index_entry, load_history
from sealtune.guard.ledger import Ledger
from sealtune.guard.ranks import compute_ranks
from sealtune.guard.records import Partition, SplitRecord, is_sealed
from sealtune.guard.sealed_table import SealedTable
from sealtune.guard.sealed_tensors import store_sealed_tensors
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit, describe_columns
from sealtune.splits.options import SplitOptions
from sealtune.splits.splitter import Splitter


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
    sealed_table.store(study_directory)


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
