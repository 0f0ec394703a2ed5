"""Tensor rows: selected from the user's data, stored as `.npy` files, and read one batch at a time.

With a `collate_fn`, the rows are the Dataset's items. Each part is then an object array that holds one array per row.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sealtune_objectives.atomic_write import open_atomic, write_atomic
from sealtune_objectives.datasets.loaders import map_in_loaders
from sealtune_objectives.inference.cells import UnreadableInputError
from sealtune_objectives.inference.collation import build_item, read_item
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import (
    ItemFormat,
    NamedArrays,
    Scaling,
    TensorRows,
    TensorSchema,
    conform_tensors,
    count_row_elements,
    iter_chunks,
    scale_tensors,
    split_item,
    unflatten_inputs,
)
from sealtune_objectives.problem import TableInputs

_SCHEMA_FILE = "schema.json"
_MAX_RESIDENT_ELEMENTS = 100_000_000


class Rows(Protocol):
    def take(self, indices: Array) -> NamedArrays: ...


def list_items(parts: NamedArrays) -> list[NamedArrays]:
    """Convert rows by part name to one dict for each row."""
    return [dict(zip(parts, arrays, strict=True)) for arrays in zip(*parts.values(), strict=True)]


class ItemRows(TensorRows):
    """Random access to the items of a Dataset that has a `collate_fn`."""

    def __init__(self, dataset: Any, item_format: ItemFormat) -> None:
        super().__init__(dataset)
        self._dataset: Any = dataset
        self._item_format = item_format

    def take_with_labels(self, indices: Array) -> tuple[NamedArrays, list[Any]]:
        parts = {part["name"]: np.empty(len(indices), object) for part in self._item_format["parts"]}
        labels = []
        for position, index in enumerate(indices.tolist()):
            item = self._dataset[index]
            arrays = read_item(self._item_format, item)
            if arrays.keys() != parts.keys():
                raise UnreadableInputError(f"Item {index} has the inputs {list(arrays)}, expected {list(parts)}.")
            for name, array in arrays.items():
                parts[name][position] = array.copy()  # the Dataset may reuse its buffer
            labels.append(split_item(item)[1])
        return parts, labels


@dataclass(frozen=True)
class IndexedRows:
    """A view in which row `i` is row `source_indices[i]` of `sources[source_keys[i]]`."""

    schema: TensorSchema
    sources: Mapping[int, TensorRows]
    source_keys: Array
    source_indices: Array
    loader_count: int = 0
    """The number of processes that `StoredRows.write` may use."""

    @classmethod
    def from_sources(cls, schema: TensorSchema, parts: Sequence[tuple[Any, Array]]) -> "IndexedRows":
        """Concatenate the rows of each pair of a source and indices in it."""
        keys = np.repeat(np.arange(len(parts)), [len(indices) for _, indices in parts])
        sources = {key: source for key, (source, _) in enumerate(parts)}
        return cls(schema, sources, keys, np.concatenate([indices for _, indices in parts]))

    def subset(self, indices: Array) -> "IndexedRows":
        keys = self.source_keys[indices]
        sources = {key: self.sources[key] for key in np.unique(keys).tolist()}
        return replace(self, sources=sources, source_keys=keys, source_indices=self.source_indices[indices])

    def take(self, indices: Array) -> NamedArrays:
        parts: NamedArrays = {}
        for key, source in self.sources.items():
            is_in_source = self.source_keys[indices] == key
            if is_in_source.any():
                source_parts = source.take(self.source_indices[indices[is_in_source]])
                if "collation" not in self.schema:
                    source_parts = conform_tensors(self.schema, source_parts)
                if is_in_source.all():
                    return source_parts
                for name, array in source_parts.items():
                    parts.setdefault(name, np.empty((len(indices), *array.shape[1:]), array.dtype))
                    parts[name][is_in_source] = array
        return parts


class StoredRows:
    """Part `i` is in `i.npy`. A part of items is flat, in `i.bin`, and `i.npy` holds the shape of each item."""

    def __init__(self, directory: Path) -> None:
        self.schema: TensorSchema = json.loads((directory / _SCHEMA_FILE).read_bytes())
        self._paths = {part["name"]: directory / f"{index}.npy" for index, part in enumerate(_list_parts(self.schema))}
        memmaps = self._open_memmaps()
        self._n_rows = len(next(iter(memmaps.values())))
        # Mapped pages stay resident, so large files are remapped for each batch.
        self._memmaps = memmaps if self._n_rows * count_row_elements(self.schema) <= _MAX_RESIDENT_ELEMENTS else None
        self._items = {}
        if "collation" in self.schema:
            for part in _list_parts(self.schema):
                name = part["name"]
                self._items[name] = _FlatItems.open(self._paths[name].with_suffix(".bin"), part["dtype"], memmaps[name])

    @classmethod
    def write(cls, directory: Path, rows: IndexedRows) -> "StoredRows":
        chunks = list(iter_chunks(rows.schema, np.arange(len(rows.source_indices))))
        (_write_items if "collation" in rows.schema else _write_arrays)(directory, rows, chunks)
        write_atomic(directory / _SCHEMA_FILE, json.dumps(rows.schema).encode())
        return cls(directory)

    def __len__(self) -> int:
        return self._n_rows

    def take(self, indices: Array) -> NamedArrays:
        if self._items:
            return {name: items.take(indices) for name, items in self._items.items()}
        return {name: array[indices] for name, array in (self._memmaps or self._open_memmaps()).items()}

    def find_extreme_items(self) -> Array:
        """Return the indices of the items that are the smallest or the largest along any axis."""
        shapes = np.hstack([items.shapes for items in self._items.values()])
        return np.unique([shapes.argmin(axis=0), shapes.argmax(axis=0)])

    def load_model_input(self, indices: Array) -> Any:
        """Return the rows at `indices` as arrays or, if they would need too much memory, as a Dataset."""
        if not self._items and len(indices) * count_row_elements(self.schema) <= _MAX_RESIDENT_ELEMENTS // 4:
            return unflatten_inputs(self.schema["structure"], self.take(indices))
        return RowsDataset(self.schema, self, indices, np.zeros(len(indices), np.int64))

    def _open_memmaps(self) -> NamedArrays:
        return {name: np.asarray(np.load(path, mmap_mode="r")) for name, path in self._paths.items()}


def _write_arrays(directory: Path, rows: IndexedRows, chunks: list[Array]) -> None:
    def write_chunk(indices: Array) -> None:  # a loader process writes its own chunks, instead of sending them back
        for name, array in rows.take(indices).items():
            with Path(files[name].name).open("r+b") as file:
                file.seek(header_sizes[name] + int(indices[0]) * array[:1].nbytes)
                file.write(np.ascontiguousarray(array).reshape(-1).data)

    with ExitStack() as stack:
        files, header_sizes = {}, {}
        for index, part in enumerate(rows.schema["parts"]):
            file = files[part["name"]] = stack.enter_context(open_atomic(directory / f"{index}.npy"))
            shape = (len(rows.source_indices), *part["shape"])
            header = {"descr": np.dtype(part["dtype"]).str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.flush()
            header_sizes[part["name"]] = file.tell()
        list(map_in_loaders(write_chunk, chunks, rows.loader_count))


def _write_items(directory: Path, rows: IndexedRows, chunks: list[Array]) -> None:
    shapes: dict[str, list[tuple[int, ...]]] = {part["name"]: [] for part in _list_parts(rows.schema)}
    with ExitStack() as stack:
        files = {
            name: stack.enter_context(open_atomic(directory / f"{index}.bin")) for index, name in enumerate(shapes)
        }
        for parts in map_in_loaders(rows.take, chunks, rows.loader_count):
            for name, items in parts.items():
                files[name].writelines(item.tobytes() for item in items)
                shapes[name] += [item.shape for item in items]
    for index, part_shapes in enumerate(shapes.values()):
        with open_atomic(directory / f"{index}.npy") as file:
            np.save(file, np.array(part_shapes, np.int64))


@dataclass(frozen=True)
class _FlatItems:
    values: Array
    shapes: Array
    offsets: Array

    @classmethod
    def open(cls, path: Path, dtype: str, shapes: Array) -> "_FlatItems":
        values = np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
        return cls(np.asarray(values), shapes, np.append(0, shapes.prod(axis=1).cumsum()))

    def take(self, indices: Array) -> Array:
        items = np.empty(len(indices), object)
        for position, index in enumerate(indices.tolist()):
            items[position] = self.values[self.offsets[index] : self.offsets[index + 1]].reshape(self.shapes[index])
        return items


def _list_parts(schema: TensorSchema) -> Sequence[Any]:
    return schema["collation"]["item_format"]["parts"] if "collation" in schema else schema["parts"]


@dataclass(frozen=True)
class ScaledRows:
    scaling: Scaling | None
    rows: Rows

    def take(self, indices: Array) -> NamedArrays:
        return scale_tensors(self.scaling, self.rows.take(indices))


@dataclass(frozen=True)
class RowsDataset:
    """A map-style Dataset of `(inputs, label)`."""

    schema: TensorSchema
    rows: Rows
    indices: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """A DataLoader calls this to read a whole batch at once."""
        parts, labels = self.rows.take(self.indices[indices]), self.labels[indices].tolist()
        if "collation" in self.schema:
            item_format = self.schema["collation"]["item_format"]
            return [build_item(item_format, *row) for row in zip(list_items(parts), labels, strict=True)]
        rows = ({name: array[position, ...] for name, array in parts.items()} for position in range(len(labels)))
        return [
            (unflatten_inputs(self.schema["structure"], row), label) for row, label in zip(rows, labels, strict=True)
        ]


@dataclass(frozen=True)
class ArrayInputs:
    rows: StoredRows
    is_standardized: bool
    """Only a single array can be standardized: a Dataset or several arrays keep their values."""
    fitted_config: Any = None
    """The scaling to apply, instead of fitting a new one."""


Inputs = TableInputs | ArrayInputs
