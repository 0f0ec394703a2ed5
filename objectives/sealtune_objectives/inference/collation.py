"""A row's model inputs are the result of `collate_fn` for that item alone, so no other row's padding affects them."""

import base64
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby, islice
from typing import Any

import numpy as np

from .cells import UnreadableInputError
from .items import build_item, iter_items, read_item
from .network import Array
from .tensors import (
    LABEL_KEYS,
    CollationRule,
    NamedArrays,
    Structure,
    TensorSchema,
    as_array,
    cast_values,
    flatten_inputs,
    get_chunk_size,
    get_structure,
)

_MAX_ROWS_PER_BATCH = 256


class Collator:
    """Converts items to model inputs, by the rules or the pickled function in `schema`, or else by `function`."""

    def __init__(self, schema: TensorSchema, function: Callable[[list[Any]], Any] | None = None) -> None:
        self.schema = schema
        self.item_format = schema["collation"]["item_format"]
        self._rules = schema["collation"].get("rules")
        self._provided_function = function

    def collate_row(self, item: NamedArrays) -> NamedArrays:
        """Return the model inputs of `item`, without a batch dimension."""
        required = [rule["source"] for rule in self._rules or []] or [p["name"] for p in self.item_format["parts"]]
        if missing := sorted(set(required) - item.keys()):
            raise UnreadableInputError(f"The model expects items like those of its Dataset. Missing inputs: {missing}.")
        names = [part["name"] for part in self.schema["parts"]]
        if self._rules:
            arrays = {name: apply_rule(rule, item) for name, rule in zip(names, self._rules, strict=True)}
        else:
            batch = split_batch(self._function([build_item(self.item_format, item, 0)]), row_count=1)[1]
            arrays = {name: batch[name][0] for name in names}
        row = {}
        for part in self.schema["parts"]:
            array, variable_axes = arrays[part["name"]], part.get("variable_axes", [])
            shape = tuple(None if axis in variable_axes else size for axis, size in enumerate(part["shape"]))
            if tuple(None if axis in variable_axes else size for axis, size in enumerate(array.shape)) != shape:
                raise UnreadableInputError(f"The model expects rows of shape {shape}, got {array.shape}.")
            row[part["name"]] = np.asarray(array, part["dtype"])
        return row

    def compute_logits(self, function: Callable[[NamedArrays], Array], items: Iterable[NamedArrays]) -> Iterator[Array]:
        """Call `function` on batches of rows with equal shapes, and yield its results in the order of `items`."""
        rows = map(self.collate_row, items)
        while chunk := list(islice(rows, get_chunk_size(self.schema))):
            order = argsort_shapes(chunk)
            logits = [function(batch) for batch in iter_uniform_batches(chunk[index] for index in order)]
            yield np.concatenate(logits)[np.argsort(order)]

    def read_items(self, rows: Any) -> Iterator[NamedArrays]:
        """Yield the items of `rows`, which are items, or else a padded batch of model inputs."""
        input_names = {part["name"] for part in self.schema["parts"]}
        has_added_inputs = self._rules and input_names - {part["name"] for part in self.item_format["parts"]}
        for item in iter_items(rows):
            if has_added_inputs and isinstance(item, Mapping) and input_names <= set(map(str, item)):
                yield self._remove_padding({str(name): value for name, value in item.items()})
            else:
                yield read_item(self.item_format, item)

    def _remove_padding(self, row: Mapping[str, Any]) -> NamedArrays:
        """Return the item from which `row` was collated. The lengths and masks in `row` show where its padding is."""
        rules = [
            (rule, as_array(row[part["name"]]))
            for part, rule in zip(self.schema["parts"], self._rules or [], strict=True)
        ]
        dtypes = {part["name"]: part["dtype"] for part in self.item_format["parts"]}
        item = {
            rule["source"]: cast_values(values, dtypes[rule["source"]]) if values.dtype.kind != "f" else values
            for rule, values in rules
            if rule["kind"] == "values"
        }
        spans: dict[tuple[str, int], Array] = {}
        for rule, values in rules:
            if rule["kind"] != "values" and rule["source"] in item:
                is_length = rule["kind"] == "length"
                span = np.arange(int(values.item())) if is_length else np.flatnonzero(values == rule["fill"])
                key = rule["source"], rule["axis"]
                spans[key] = min(span, spans.get(key, span), key=len)
        for (source, axis), span in spans.items():
            item[source] = _slice_axis(item[source], axis, slice(span[0], span[-1] + 1) if len(span) else slice(0))
        return item

    @cached_property
    def _function(self) -> Any:
        return self._provided_function or pickle.loads(base64.b64decode(self.schema["collation"]["pickle"]))


def apply_rule(rule: CollationRule, item: NamedArrays) -> Array:
    values, axis = item[rule["source"]], rule["axis"]
    if not values.ndim:
        return values
    values = _slice_axis(values, axis, slice(rule["max_length"]))
    length = values.shape[axis]
    if rule["kind"] == "length":
        return np.array(length)
    if rule["kind"] == "mask":
        is_padding = np.zeros(length, bool) if rule["pad_id"] is None else values == rule["pad_id"]
        values, axis = np.where(is_padding, rule["pad"], rule["fill"]), 0
    pad_count = max(-length % rule["multiple"], rule["min_length"] - length)
    if not pad_count:
        return values
    return np.concatenate(
        [values, np.full((*values.shape[:axis], pad_count, *values.shape[axis + 1 :]), rule["pad"])], axis
    )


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


def _slice_axis(array: Array, axis: int, span: slice) -> Array:
    return array[(slice(None),) * axis + (span,)]
