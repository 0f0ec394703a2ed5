"""Applies the user's `collate_fn` to one item at a time, so that no row is padded to the length of another."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd

from .cells import UnreadableInputError
from .members import load_pickle
from .model import Parameters
from .network import Array
from .tensors import (
    LABEL_KEYS,
    ItemFormat,
    ItemPart,
    NamedArrays,
    Structure,
    TensorSchema,
    as_array,
    cast_values,
    flatten_inputs,
    get_chunk_size,
    get_structure,
    unflatten_inputs,
)

_MAX_ROWS_PER_BATCH = 256


class Collator:
    """Converts items to model inputs with the user's `collate_fn`, which `stored_function` holds as a pickle."""

    def __init__(self, schema: TensorSchema, stored_function: Parameters) -> None:
        self.schema = schema
        self.item_format = schema["collation"]["item_format"]
        self._stored_function = stored_function

    def collate_row(self, item: NamedArrays) -> NamedArrays:
        """Return the model inputs of `item`, without a batch dimension."""
        function = self._function
        try:
            _, batch, _ = split_batch(function([build_item(self.item_format, item, 0)]), row_count=1)
            return {part["name"]: np.asarray(batch[part["name"]][0], part["dtype"]) for part in self.schema["parts"]}
        except Exception as error:  # the user's function can raise anything
            missing = [part["name"] for part in self.item_format["parts"] if part["name"] not in item]
            cause = f"Missing inputs: {missing}" if missing else f"`collate_fn` raised {type(error).__name__}: {error}"
            raise UnreadableInputError(f"The model expects items like those of its Dataset. {cause}.") from error

    def map_batches(self, function: Callable[[NamedArrays], Array], rows: Any) -> Iterator[Array]:
        """Call `function` on batches of equal shapes, and yield its results in the order of `rows`."""
        collated_rows = self.iter_rows(rows)
        while chunk := list(islice(collated_rows, get_chunk_size(self.schema))):
            order = argsort_shapes(chunk)
            outputs = [function(batch) for batch in iter_uniform_batches(chunk[index] for index in order)]
            yield np.concatenate(outputs)[np.argsort(order)]

    def iter_rows(self, rows: Any) -> Iterator[NamedArrays]:
        """Yield the model inputs of each of `rows`. A row that has the inputs that `collate_fn` adds is collated."""
        dtypes = {part["name"]: part["dtype"] for part in self.schema["parts"]}
        has_added_inputs = dtypes.keys() - {part["name"] for part in self.item_format["parts"]}
        for item in iter_items(rows):
            if has_added_inputs and isinstance(item, Mapping) and dtypes.keys() <= set(map(str, item)):
                inputs = flatten_inputs(item)
                yield {name: cast_values(as_array(inputs[name]), dtype) for name, dtype in dtypes.items()}
            else:
                yield self.collate_row(read_item(self.item_format, item))

    @cached_property
    def _function(self) -> Any:
        return load_pickle(self._stored_function)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schema, self._stored_function)


def split_batch(batch: Any, row_count: int) -> tuple[Structure, NamedArrays, Array]:
    """Return the structure of the inputs, the inputs and the labels in `batch`, which `collate_fn` returned."""
    if isinstance(batch, Mapping) and (keys := [key for key in LABEL_KEYS if key in batch]):
        inputs, labels = {key: batch[key] for key in batch if key not in LABEL_KEYS}, batch[keys[0]]
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        inputs, labels = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]  # type: ignore[assignment]
    else:
        raise UnreadableInputError(
            f"`collate_fn` must return (inputs, labels), or a dict with 'labels', got {type(batch).__name__}."
        )
    parts = flatten_inputs(inputs)
    if any(hasattr(part, "batch_sizes") for part in (inputs, *parts.values())):
        raise UnreadableInputError(
            "`collate_fn` returns a PackedSequence. Return (padded, lengths), and pack them in the network's `forward`."
        )
    arrays = {name: as_array(part) for name, part in parts.items()}
    labels = as_array(labels)
    for name, array in {**{f"input {name!r}": array for name, array in arrays.items()}, "labels": labels}.items():
        if array.shape[:1] != (row_count,) or array.dtype.kind not in "biuf":
            raise UnreadableInputError(
                f"`collate_fn` must return numeric tensors with one row per item, and the labels last. For "
                f"{row_count} items it returned {name} with shape {array.shape} and dtype {array.dtype}. Pass "
                f"`batch_first=True` to pad_sequence, and do not mix items."
            )
    return get_structure(inputs), arrays, labels


def argsort_shapes(rows: Iterable[NamedArrays]) -> list[int]:
    shapes = list(map(_get_shapes, rows))
    return sorted(range(len(shapes)), key=shapes.__getitem__)


def iter_uniform_batches(rows: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    """Stack consecutive rows of equal shapes, which need no padding."""
    for _, group in groupby(rows, _get_shapes):
        while batch := list(islice(group, _MAX_ROWS_PER_BATCH)):
            yield {name: np.stack([row[name] for row in batch]) for name in batch[0]}


def _get_shapes(row: NamedArrays) -> list[tuple[int, ...]]:
    return [array.shape for array in row.values()]


def read_item(item_format: ItemFormat, item: Any) -> NamedArrays:
    """Return those parts of `item_format` that `item` has. The label of `item` is optional, and is ignored."""
    parts = item_format["parts"]
    if isinstance(item, tuple | list) and _starts_with_inputs(item_format, item):
        item = item[0]
    if isinstance(item, Mapping):  # a JSON request names even a single input, and the elements of a tuple
        is_single_input = item_format["structure"] == "tensor" and len(item) == 1
        values = {"0": next(iter(item.values()))} if is_single_input else {str(key): item[key] for key in item}
    else:
        elements = item if item_format["structure"] == "tuple" and isinstance(item, tuple | list) else [item]
        values = {str(index): element for index, element in enumerate(elements)}
    return {part["name"]: _encode_part(part, values[part["name"]]) for part in parts if part["name"] in values}


def build_item(item_format: ItemFormat, arrays: NamedArrays, label: int) -> Any:
    """Return an item with the structure and the types of those in the user's Dataset."""
    values = {
        part["name"]: _decode_part(part, arrays[part["name"]])
        for part in item_format["parts"]
        if part["name"] in arrays
    }
    inputs = unflatten_inputs(item_format["structure"], values)
    label_part = item_format["label"]
    typed_label = _decode_part(label_part, np.array(label, label_part["dtype"], ndmin=label_part["ndim"]))
    if item_format["is_pair"]:
        return inputs, typed_label
    return inputs | {label_part["name"]: typed_label} if isinstance(inputs, dict) else (*inputs, typed_label)


def iter_items(rows: Any) -> Iterator[Any]:
    """Yield the items of a Dataset or a list, or one dict for each row of a DataFrame, or of columns."""
    if isinstance(rows, tuple | Mapping | pd.DataFrame):
        columns = dict(enumerate(rows) if isinstance(rows, tuple) else rows.items())
        row_counts = [len(column) if hasattr(column, "__len__") else None for column in columns.values()]
        if len(set(row_counts)) != 1 or None in row_counts:
            raise UnreadableInputError(f"Every input must have one entry for each row, got lengths {row_counts}.")
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if isinstance(rows, str) or not hasattr(rows, "__len__"):
        raise UnreadableInputError(f"The model expects a list or a map-style Dataset of items, got {type(rows)}.")
    return iter(rows) if isinstance(rows, pd.Series) else (rows[index] for index in range(len(rows)))


def _starts_with_inputs(item_format: ItemFormat, item: tuple[Any, ...] | list[Any]) -> bool:
    """Return whether `item` is `(inputs, label)` or `(inputs,)`, as opposed to the inputs themselves."""
    if len(item) not in (1, 2) or isinstance(item[0], Mapping):
        return len(item) in (1, 2)
    if item_format["structure"] != "tensor":
        return item_format["is_pair"] and len(item) == 2 and isinstance(item[0], tuple | list) and _has_label(item)
    part = item_format["parts"][0]
    if part["type"] == "json":
        return isinstance(item, tuple) or (isinstance(item[0], list) and _has_label(item))
    return as_array(item[0]).ndim == part["ndim"]


def _has_label(item: tuple[Any, ...] | list[Any]) -> bool:
    return not isinstance(item[-1], tuple | list) and as_array(item[-1]).size == 1


def _encode_part(part: ItemPart, value: Any) -> Array:
    """Return `value` as an array. Text, and lists that are not numeric arrays, become the bytes of their JSON."""
    if part["type"] == "json":
        return np.frombuffer(json.dumps(value, default=lambda array: array.tolist()).encode(), np.uint8)
    array = as_array(value)
    if array.ndim != part["ndim"] or array.dtype.kind not in "biuf":
        raise UnreadableInputError(
            f"Input {part['name']!r} of each item must be numbers with {part['ndim']} dimensions, got dtype "
            f"{array.dtype} and shape {array.shape}."
        )
    return cast_values(array, part["dtype"])


def _decode_part(part: ItemPart, array: Array) -> Any:
    if part["type"] == "tensor":
        from .program import convert_to_tensor

        return convert_to_tensor(array)
    if part["type"] == "json":
        return json.loads(array.tobytes())
    return array.tolist() if part["type"] == "python" else array.copy()[()]
