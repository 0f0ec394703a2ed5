"""The development rows of a table, with their features, clusters and folds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from sealtune.data.roles import choose_features, find_target_leaks
from sealtune.data.table import Origin, Table
from sealtune.errors import InputError
from sealtune.splits.hashing import hash_with_labels
from sealtune.splits.partitions import build_forward_folds, build_stratified_folds
from sealtune.splits.splitter import RowDependencies, SplitOptions, Splitter
from sealtune_objectives.formatting import format_list
from sealtune_objectives.inference.cells import convert_to_floats
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import ColumnKind
from sealtune_objectives.problem import Fold
from sealtune_objectives.scoring.metrics import count_positives

_MAX_COLUMNS_LISTED = 8
_MAX_EXCLUDED_LISTED = 24


@dataclass
class DevelopmentSplit:
    """All the data that the search may access."""

    frame: pd.DataFrame
    labels: Array
    positions: Array
    """The position of each development row in the full table."""
    clusters: Array
    folds: list[Fold]
    features: dict[str, ColumnKind]
    excluded: dict[str, str]
    """The reason why each other column is not a feature."""
    notices: list[str]
    warnings: list[str]
    weights: Array | None


def split_without_test(table: Table, options: SplitOptions) -> DevelopmentSplit:
    """Use all rows for development, for a caller that holds its own test set. All columns but `group` are features."""
    keep = tuple(name for name in table.frame if name != options.group)
    splitter = Splitter(table, options.model_copy(update={"keep": keep}))
    rows = np.arange(len(table.labels))
    return build_development_split(splitter, splitter.separate_rows(rows, rows[:0])[0])


def build_development_split(splitter: Splitter, rows: Array) -> DevelopmentSplit:
    table = splitter.table
    # Sort by a hash of the inputs and the label, so that folds do not depend on the table's row order.
    content = splitter.hashed.hash_content(splitter.input_columns or splitter.content_columns, rows)
    rows = rows[np.argsort(hash_with_labels(content, table.labels[rows]), kind="stable")]
    dependencies = splitter.find_dependencies(rows)
    in_file = table.origins[rows] == Origin.VALIDATION_DATA
    folds, fold_notices = _build_folds(dependencies, splitter.strata[rows], in_file, len(table.classes))
    frame = table.frame.take(rows).reset_index(drop=True)
    labels = table.labels[rows]
    roles = choose_features(frame, splitter.options, table.row_shape)
    kinds, excluded = roles.features, roles.excluded | table.unusable
    notices = [f"{table.unlabeled_count:,} rows have no label, and are excluded."] if table.unlabeled_count else []
    notices += describe_columns(kinds, excluded) + fold_notices
    leaks = find_target_leaks(frame[list(kinds)], labels, len(table.classes))
    warnings = [
        f"Column {name!r} alone predicts the target with F1 {f1:.2f}. If it is not known at prediction time, set "
        f"`drop={name!r}`."
        for name, f1 in list(leaks.items())[:_MAX_COLUMNS_LISTED]
    ]
    weights = convert_to_floats(frame[splitter.options.weight]) if splitter.options.weight else None
    return DevelopmentSplit(
        frame, labels, rows, dependencies.clusters, folds, kinds, excluded, notices, warnings, weights
    )


def _build_folds(rows: RowDependencies, strata: Array, in_file: Array, n_classes: int) -> tuple[list[Fold], list[str]]:
    """Return the folds that train on every class, and notices about rows excluded for `validation_data` (`in_file`)."""
    labels, options = rows.labels, rows.options
    n_folds = options.folds or _choose_fold_count(len(labels), count_positives(labels, n_classes))
    if in_file.any():
        proposed = [Fold(np.flatnonzero(~in_file), np.flatnonzero(in_file))]
    elif rows.times is not None:
        proposed = build_forward_folds(rows.times, n_folds)
    else:
        proposed = build_stratified_folds(rows.clusters, labels, strata, n_folds, options.seed)
    counts = np.bincount(labels)
    usable = []
    for fold in proposed:
        train, validation, notices = rows.separate_rows(fold.train, fold.validation, "the validation file")
        if len(validation) and len(np.unique(labels[train])) == np.count_nonzero(counts):
            usable.append(Fold(train, validation))
    validated = {label for fold in usable for label in np.unique(labels[fold.validation])}
    if len(validated) < 2 or counts.argmin() not in validated:
        hint = f" Alternatively, reduce `gap={options.gap!r}`, which excludes rows." if options.gap else ""
        raise InputError(
            f"The {len(labels):,} development rows cannot be divided so that training and validation both contain "
            f"every class: the {counts.min():,} rows of the rarest class are in too few groups, periods or files. Add "
            f"data, or use another kind of split.{hint}"
        )
    return usable[:n_folds], notices if in_file.any() else []


def _choose_fold_count(n_rows: int, n_positives: int) -> int:
    """Return the default number of folds. Validation needs enough positives, and a large table has them in one."""
    if n_positives >= 10_000:
        return 1
    return 3 if n_positives >= 3_000 or n_rows >= 200_000 else 5


def describe_columns(kinds: dict[str, ColumnKind], excluded: dict[str, str]) -> list[str]:
    notices = []
    is_truncated = len(excluded) > _MAX_EXCLUDED_LISTED
    for kind, plural in (("number", "Numbers"), ("category", "Categories"), ("date", "Dates")):
        if names := [name for name in kinds if kinds[name] == kind]:
            notices.append(f"{plural} ({len(names):,}): {format_list(names, _MAX_COLUMNS_LISTED, str)}.")
            is_truncated |= len(names) > _MAX_COLUMNS_LISTED
    if excluded:
        reasons = format_list([f"{name} ({reason})" for name, reason in excluded.items()], _MAX_EXCLUDED_LISTED, str)
        notices.append(f"Not features: {reasons}. Override this with `keep`, `category` or `drop`.")
    if is_truncated:
        notices.append("`sealtune status STUDY --features` lists them all.")
    return notices
