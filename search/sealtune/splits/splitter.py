"""A table prepared for splitting: its column roles, its hashes and the dependencies between its rows."""

from functools import cached_property

import numpy as np
import pandas as pd

from sealtune.data.kinds import get_column_kind
from sealtune.data.roles import choose_features, find_content_columns
from sealtune.data.table import Origin, Table
from sealtune.errors import InputError
from sealtune.splits.boundary import Duplicates, RowDependencies
from sealtune.splits.dependence import DependenceCheck, limit_columns
from sealtune.splits.hashing import HashedTable, hash_with_labels, make_keys_unique, renumber_by_frequency
from sealtune.splits.options import SplitOptions
from sealtune.splits.partitions import StratifiedClusters
from sealtune_objectives.inference.cells import convert_to_floats
from sealtune_objectives.inference.network import Array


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
