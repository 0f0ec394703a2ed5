"""A split's rows in the form that the user passed them. Positions refer to the `Table`, and must be sorted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from sealtune.data.arrays import DatasetSource, TensorTable
from sealtune.data.collate import CollateFunction
from sealtune.data.header import clean_column_name
from sealtune.data.table import Origin, Table
from sealtune.settings import Settings
from sealtune_objectives.datasets.stored_rows import IndexedRows
from sealtune_objectives.inference.cells import normalize_name
from sealtune_objectives.inference.collation import iter_uniform_batches, split_batch
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import is_dataset, iter_chunks, unflatten_inputs


@dataclass(frozen=True)
class UserFrames:
    rows: pd.DataFrame
    test_file: pd.DataFrame | None
    """Separate from `rows`, so that it cannot affect their dtypes. Its positions start at `len(rows)`."""
    target: Any

    @classmethod
    def from_sources(cls, sources: dict[Origin, Any], table: Table, settings: Settings) -> "UserFrames":
        """Keep the user's own rows if all sources are DataFrames, and otherwise the rows as `tune` parses them."""
        if all(isinstance(source, pd.DataFrame) for source in sources.values()):
            main = sources[Origin.MAIN]
            parts = {
                origin: _align_columns(main, frame.iloc[table.source_positions[table.origins == origin]])
                for origin, frame in sources.items()
            }
        else:
            values = pd.Index([label["value"] for label in table.classes])
            typed = table.frame.assign(**{settings.target: values[table.labels]}).set_axis(table.source_positions)
            parts = {origin: typed[table.origins == origin] for origin in sources}
        test_file = parts.pop(Origin.TEST_DATA, None)
        rows = pd.concat(parts.values())
        dropped = [_find_column_label(rows, name) for name in settings.drop]
        return cls(rows.drop(columns=dropped, errors="ignore"), test_file, _find_column_label(rows, settings.target))

    def take(self, positions: Array) -> pd.DataFrame:
        return self.rows.iloc[positions].copy()

    def iter_inputs(self, positions: Array) -> Iterator[pd.DataFrame]:
        columns = self.rows.columns.drop(self.target, errors="ignore")
        if self.test_file is not None and positions[0] >= len(self.rows):
            yield self.test_file.iloc[positions - len(self.rows)][columns]
        else:
            yield self.rows.iloc[positions][columns]


@dataclass(frozen=True)
class UserTensors:
    sources: dict[Origin, Any]
    """The user's data by origin: a Dataset, or a tuple whose first element holds the inputs."""
    rows: IndexedRows
    eval_dataset: Any = None
    collate_fn: CollateFunction | None = None

    @classmethod
    def from_sources(cls, sources: dict[Origin, Any], table: TensorTable) -> "UserTensors":
        """Copy the arrays, so that shuffling them in place cannot detach the sealed rows from their labels."""
        main = sources[Origin.MAIN]
        main = main if isinstance(main, DatasetSource) else DatasetSource(main)
        copies = {
            origin: _take(source, np.arange(len(table.tensors.sources[origin])))
            for origin, source in (sources | {Origin.MAIN: main.data}).items()
        }
        return cls(copies, table.tensors, main.eval_dataset, main.collate_fn)

    def without_augmentation(self) -> "UserTensors":
        if self.eval_dataset is None:
            return self
        main = self.sources[Origin.MAIN]
        main = (self.eval_dataset, *main[1:]) if isinstance(main, tuple) else self.eval_dataset
        return replace(self, sources=self.sources | {Origin.MAIN: main}, eval_dataset=None)

    def take(self, positions: Array) -> Any:
        parts = [_take(self.sources[origin], indices) for origin, indices in self._iter_source_indices(positions)]
        return parts[0] if len(parts) == 1 else _concatenate(parts)

    def iter_inputs(self, positions: Array) -> Iterator[Any]:
        """Yield batches of inputs. The items of a Dataset are stacked as NumPy arrays, or collated one at a time."""
        schema = self.rows.schema
        for origin, indices in self._iter_source_indices(positions):
            source = self.without_augmentation().sources[origin]
            for batch in iter_chunks(schema, indices):
                if self.collate_fn:
                    yield from _collate_items(self.collate_fn, source if is_dataset(source) else source[0], batch)
                elif is_dataset(source) or is_dataset(source[0]):
                    yield unflatten_inputs(schema["structure"], self.rows.sources[origin].take(batch))
                else:
                    yield _take(source[0], batch)

    def _iter_source_indices(self, positions: Array) -> Iterator[tuple[Origin, Array]]:
        keys = self.rows.source_keys[positions]
        return ((Origin(key), self.rows.source_indices[positions[keys == key]]) for key in np.unique(keys).tolist())


def _collate_items(function: CollateFunction, dataset: Any, indices: Array) -> Iterator[Any]:
    batches = [split_batch(function([dataset[index]]), row_count=1) for index in indices.tolist()]
    rows = ({name: array[0, ...] for name, array in inputs.items()} for _, inputs, _ in batches)
    return (unflatten_inputs(batches[0][0], parts) for parts in iter_uniform_batches(rows))


def _take(rows: Any, indices: Array) -> Any:
    if is_dataset(rows):
        from torch.utils.data import Subset

        return Subset(rows, indices.tolist())
    if isinstance(rows, tuple):
        return tuple(None if part is None else _take(part, indices) for part in rows)
    if isinstance(rows, Mapping):
        return {name: _take(part, indices) for name, part in rows.items()}
    if isinstance(rows, pd.DataFrame | pd.Series):
        return rows.iloc[indices]
    return (rows if hasattr(rows, "shape") else np.asarray(rows))[indices]


def _concatenate(parts: list[Any]) -> Any:
    import torch

    first = parts[0]
    if is_dataset(first):
        return torch.utils.data.ConcatDataset(parts)
    if isinstance(first, tuple):
        return tuple(_concatenate(list(group)) for group in zip(*parts, strict=False))
    if isinstance(first, Mapping):
        return {name: _concatenate([part[name] for part in parts]) for name in first}
    if isinstance(first, pd.DataFrame | pd.Series):
        return pd.concat(map(type(first), parts))
    return torch.cat(list(map(torch.as_tensor, parts))) if torch.is_tensor(first) else np.concatenate(parts)


def _find_column_label(frame: pd.DataFrame, name: Any) -> Any:
    """Return the label of column `name` in `frame`, preferring a match with the same case."""
    matches = [label for label in frame.columns if clean_column_name(label) == clean_column_name(name)]
    matches += [label for label in frame.columns if normalize_name(label) == normalize_name(name)]
    return matches[0] if matches else name


def _align_columns(main: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Return `other` with the column labels and the categorical dtypes of `main`."""
    other = other.rename(columns=lambda name: name if name in main else _find_column_label(main, name))
    other = other.reindex(columns=main.columns)
    for name in main.select_dtypes("category"):
        cells = other[name].astype(object)
        other[name] = cells.where(cells.isin(main[name].cat.categories)).astype(main[name].dtype)
    return other
