"""A table prepared for splitting, and the dependencies between its rows that must not cross a partition boundary."""

from functools import cached_property

import numpy as np
import pandas as pd

from sealtune.data.columns import get_column_kind
from sealtune.data.roles import RoleOptions, choose_features, find_content_columns
from sealtune.data.table import Origin, Table
from sealtune.errors import InputError
from sealtune.splits.dependence import DependenceCheck, limit_columns
from sealtune.splits.hashing import (
    HashedTable,
    hash_values,
    hash_with_labels,
    make_keys_unique,
    mix_bits,
    renumber_by_frequency,
)
from sealtune.splits.partitions import StratifiedClusters, assign_time_blocks
from sealtune_objectives.inference.cells import convert_to_floats
from sealtune_objectives.inference.network import Array

_MAX_FEW_COPIES = 5
_MAX_CLASS_FRACTION = 0.2
_MIN_EXPECTED_COUNT = 0.3
_MIN_OVERSAMPLED_FRACTION = 0.2
_MIN_Z_SCORE = 4
_SCORED_GROUP_FRACTION = 1 / 3
_MAX_FILE_OVERLAP = 0.2
_MAX_EXCLUDED_COPY_FRACTION = 0.5
_TIME_CLUSTERS = 20


class SplitOptions(RoleOptions):
    target: str
    stratify: str | None = None
    gap: float | str = 0.0
    """The gap as the user wrote it: a number, or a duration such as "7d"."""
    gap_length: float = 0.0
    """The gap in the unit of the time column, which is seconds for dates."""
    random_split: bool = False
    fresh_test: bool = False
    resplit: bool = False
    folds: int | None = None
    seed: int = 0


class Duplicates:
    """Rows with identical features, which are either copies of one row or different rows that coincide by chance."""

    def __init__(self, table: HashedTable, columns: list[str], rows: Array, labels: Array) -> None:
        self.labels = labels[rows]
        self.codes = pd.factorize(table.hash_rows(columns)[rows])[0] if columns else np.arange(len(rows))
        """An id per row, equal for identical rows."""
        sizes = np.bincount(self.codes)
        representatives = np.empty(len(sizes), np.int64)
        representatives[self.codes] = rows
        self._by_chance = _find_chance_duplicates(table, columns, representatives, sizes)
        has_mixed_labels = np.bincount(self.codes, self.labels != labels[representatives][self.codes]) > 0
        dominates_class = sizes > _MAX_CLASS_FRACTION * np.bincount(self.labels)[labels[representatives]]
        is_common_pattern = (sizes > _MAX_FEW_COPIES) & (self._by_chance | has_mixed_labels | dominates_class)
        self.cluster_ids = self._assign_ids(is_common_pattern)
        """Identical rows share an id, unless they form a common pattern."""
        self.copy_ids = self._assign_ids(is_common_pattern | self._by_chance)
        """Only true copies share an id."""

    def find_oversampled_classes(self) -> list[int]:
        """Return the classes with significantly more surplus copies than the class with the most distinct rows."""
        if self.codes.max() + 1 == len(self.codes):
            return []
        distinct = pd.DataFrame({"label": self.labels, "code": self.codes}).value_counts().reset_index()
        is_copied = ~self._by_chance[distinct["code"]] & ~distinct["code"].duplicated(keep=False)
        surplus = ((distinct["count"] - 1) * is_copied).groupby(distinct["label"]).sum()
        n_distinct = distinct["label"].value_counts().sort_index()
        fraction = surplus / (surplus + n_distinct)
        baseline = fraction[n_distinct.idxmax()]
        standard_error = np.sqrt(baseline * (1 - baseline) / n_distinct)
        min_excess = np.maximum(_MIN_OVERSAMPLED_FRACTION, _MIN_Z_SCORE * standard_error)
        return list(fraction.index[fraction - baseline > min_excess])

    def _assign_ids(self, is_divided: Array) -> Array:
        unique_ids = len(is_divided) + np.arange(len(self.codes))
        return np.asarray(pd.factorize(np.where(is_divided[self.codes], unique_ids, self.codes))[0])


def _find_chance_duplicates(table: HashedTable, columns: list[str], representatives: Array, sizes: Array) -> Array:
    """Return, per distinct row, whether independent columns would produce it about once in a table of this size."""
    by_chance = np.zeros(len(sizes), bool)
    repeated = np.flatnonzero(sizes > 1)
    is_one_text = len(columns) == 1 and table.frame[columns[0]].dtype == "str"
    if not repeated.size or (is_one_text and (sizes == 1).mean() > 0.5):
        return by_chance
    log_expected = np.full(len(repeated), np.log(sizes.sum()))
    for name in columns:
        # Count levels over distinct rows, because copies would inflate their own expected frequency.
        levels, _ = pd.factorize(table.hash_column(name)[representatives])
        log_expected += np.log(np.bincount(levels)[levels[repeated]] / len(sizes))
        if (log_expected < np.log(_MIN_EXPECTED_COUNT)).all():
            break
    by_chance[repeated] = log_expected > np.log(_MIN_EXPECTED_COUNT)
    return by_chance


class RowDependencies:
    """The attributes that make a set of rows depend on each other. Each array has one element per row."""

    def __init__(
        self, duplicates: Duplicates, groups: pd.Series | None, times: Array | None, options: SplitOptions
    ) -> None:
        self.duplicates, self.times, self.options = duplicates, times, options
        self.labels, self.copies = duplicates.labels, duplicates.copy_ids
        self.groups = None
        self.clusters = duplicates.cluster_ids if times is None else assign_time_blocks(times, _TIME_CLUSTERS)
        if groups is not None:  # a row with a missing group forms its own group with its duplicates
            self.groups = np.where(groups.isna(), mix_bits(mix_bits(duplicates.cluster_ids)), hash_values(groups))
            self.clusters = pd.factorize(self.groups)[0]

    def separate_rows(self, train: Array, scored: Array, scored_name: str) -> tuple[Array, Array, list[str]]:
        """Exclude rows from the index arrays `train` and `scored` until no dependency links them, and add notices."""
        n_rows = len(train) + len(scored)
        notices = []
        if self.groups is not None and len(shared := scored[np.isin(self.groups[scored], self.groups[train])]):
            # Assign each group that spans a time cutoff to one partition, and exclude its rows from the other.
            clusters = StratifiedClusters(self.groups, self.labels, np.zeros_like(self.groups), self.groups)
            scored = np.setdiff1d(scored, shared[clusters.assign_quantiles(shared) >= _SCORED_GROUP_FRACTION])
            train = train[~np.isin(self.groups[train], self.groups[scored])]
            excluded = n_rows - len(train) - len(scored)
            notices.append(f"{excluded:,} rows are excluded so that no {self.options.group!r} is in both partitions.")
        if self.times is not None and len(scored):
            in_gap = self.times[train] >= self.times[scored].min() - self.options.gap_length
            train = train[~in_gap]
            if in_gap.any():
                notices.append(f"{in_gap.sum():,} rows in the gap before {scored_name} are excluded.")
        is_copy = np.isin(self.copies[train], self.copies[scored])
        if is_copy.sum() > _MAX_EXCLUDED_COPY_FRACTION * len(train):
            remedy = f", or set `keep={self.options.time!r}` if time distinguishes them" if self.options.time else ""
            raise InputError(
                f"In the feature columns, {is_copy.sum():,} of {len(train):,} training rows are copies "
                f"of rows that would be scored. Remove the copies{remedy}."
            )
        if is_copy.any():
            notices.append(f"{is_copy.sum():,} development rows are copies of rows of {scored_name}, and are excluded.")
        return train[~is_copy], scored, notices

    def check_file_boundary(self, train: Array, scored: Array, argument: str) -> None:
        """Raise `InputError` if the user's file `argument` depends substantially on the training rows.

        A few duplicates and the rows in the gap are accepted, because `separate_rows` excludes them.
        """
        copied = np.isin(self.copies[scored], self.copies[train])
        # Small sets of duplicates among the training rows estimate the source's natural duplication rate.
        sizes = np.bincount(self.copies[train])
        baseline_fraction = sizes[(sizes > 1) & (sizes <= _MAX_FEW_COPIES)].sum() / len(train)
        if copied.mean() - baseline_fraction > _MAX_FILE_OVERLAP:
            raise InputError(
                f"{copied.sum():,} of the {len(scored):,} rows of {argument} are also among the training rows. Remove "
                f"them from one of the files."
            )
        if self.groups is not None and (shared := np.isin(self.groups[scored], self.groups[train])).any():
            raise InputError(
                f"{shared.sum():,} of the {len(scored):,} rows of {argument} have a {self.options.group!r} that also "
                "occurs in the training rows. Keep each group in one file, or pass a single table to be split by "
                "`group`."
            )
        if self.times is not None and (later := self.times[train] > self.times[scored].min()).any():
            raise InputError(
                f"By {self.options.time!r}, {later.sum():,} training rows are later than the first row of {argument}. "
                "That file must contain the latest rows. Alternatively, pass a single table to be split by `time`."
            )


class Splitter:
    def __init__(self, table: Table, settings: object) -> None:
        """`settings` has the attributes of `SplitOptions`."""
        self.table = table
        self.options = options = SplitOptions.model_validate(settings, from_attributes=True)
        self.hashed = HashedTable(table.frame)
        main = table.frame.iloc[: table.n_main]
        self.content_columns = find_content_columns(main, options.id)
        inputs = choose_features(main, options, table.row_shape).model_inputs
        self.input_columns = [name for name in self.content_columns if name in inputs]
        self.strata = self.hashed.hash_column(options.stratify) if options.stratify else np.zeros_like(table.labels)
        self.times = convert_to_times(table.frame[options.time]) if options.time else None
        if options.gap and not isinstance(options.gap, str) and get_column_kind(table.frame[options.time]) == "date":
            raise InputError(f"Column {options.time!r} contains dates, so `gap` needs a unit, as in {options.gap:g}d.")

    @property
    def kind(self) -> str:
        if (self.table.origins == Origin.TEST_DATA).any():
            return "test-data"
        if self.options.time:
            return "time"
        return "group" if self.options.group else "stratified"

    def check_independent(self) -> None:
        """Raise `InputError` if input files share dependent rows, or if a random split would separate such rows."""
        options, table = self.options, self.table
        for origin, argument in ((Origin.VALIDATION_DATA, "`validation_data`"), (Origin.TEST_DATA, "`test_data`")):
            if (in_file := np.flatnonzero(table.origins == origin)).size:
                self._dependencies.check_file_boundary(np.flatnonzero(table.origins < origin), in_file, argument)
        has_every_file = len(np.unique(table.origins)) == len(Origin)
        if options.group or options.time or options.random_split or has_every_file:
            return
        is_first = ~self._find_repeats(slice(None))
        rows = slice(table.n_main) if is_first.all() else np.flatnonzero(is_first[: table.n_main])
        metadata = table.frame.iloc[:, table.array_column_count :]
        levels = table.get_index_levels()
        keys = pd.concat([levels, metadata], axis=1).iloc[rows].reset_index(drop=True)
        features = limit_columns(table.frame[self.input_columns]).iloc[rows].reset_index(drop=True)
        unnamed_levels = tuple(name for name in levels if name not in table.index.names)
        check = DependenceCheck(features, table.labels[rows], keys, options, unnamed_levels)
        check.raise_if_dependent(is_tensor_input=bool(table.row_shape))

    @cached_property
    def clusters(self) -> StratifiedClusters:
        """The clusters, in an order that depends on the rows' content and not on their order or a seed."""
        labels = self.table.labels
        content = hash_with_labels(self.hashed.hash_content(self.content_columns), renumber_by_frequency(labels))
        return StratifiedClusters(self._dependencies.clusters, labels, self.strata, make_keys_unique(content))

    def separate_rows(self, development: Array, test: Array) -> tuple[Array, Array, list[str]]:
        """Return the rows of both partitions without dependencies between them or oversampled copies, and notices."""
        notices = []
        if oversampled := self._dependencies.duplicates.find_oversampled_classes():
            rows = np.concatenate([test, development])
            surplus = rows[self._find_repeats(rows) & np.isin(self.table.labels[rows], oversampled)]
            development, test = np.setdiff1d(development, surplus), np.setdiff1d(test, surplus)
            names = " and ".join(repr(self.table.classes[label]["text"]) for label in oversampled)
            notice = f"Class {names} looks oversampled. Each row counts once, so {len(surplus):,} copies are excluded."
            notices = [notice] if len(surplus) else []
        development, test, boundary_notices = self._dependencies.separate_rows(development, test, "the test")
        return development, test, notices + boundary_notices

    def find_dependencies(self, rows: Array) -> RowDependencies:
        """Return the dependencies among `rows`. Its methods take indices into `rows`."""
        duplicates = Duplicates(self.hashed, self.input_columns, rows, self.table.labels)
        groups = self.table.frame[self.options.group].iloc[rows] if self.options.group else None
        return RowDependencies(duplicates, groups, None if self.times is None else self.times[rows], self.options)

    @cached_property
    def _dependencies(self) -> RowDependencies:
        return self.find_dependencies(np.arange(len(self.table.labels)))

    def _find_repeats(self, rows: Array | slice) -> Array:
        """Return a mask of the `rows` that have the inputs, the label and the file of an earlier one."""
        keys = hash_with_labels(self._dependencies.duplicates.codes, self.table.labels)
        return np.asarray(pd.Index(hash_with_labels(keys, self.table.origins)[rows]).duplicated())


def convert_to_times(column: pd.Series) -> Array:
    """Return `column` as floats: Unix seconds for dates, and unchanged values for numbers."""
    if get_column_kind(column) == "category" or column.isna().any():
        problem = f"is empty in {column.isna().sum():,} rows" if column.isna().any() else f"holds {column.iloc[0]!r}"
        raise InputError(f"`time` needs a date or a number in every row, but column {column.name!r} {problem}.")
    if get_column_kind(column) == "date":
        return np.asarray(column.to_numpy("datetime64[us]").astype(np.int64) / 1e6)
    return convert_to_floats(column)
