"""The items of a Dataset that has a `collate_fn`, as named arrays whose shapes may differ between items."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .cells import UnreadableInputError
from .network import Array
from .tensors import ItemFormat, ItemPart, NamedArrays, as_array, cast_values, unflatten_inputs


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
