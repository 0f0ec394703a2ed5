"""Tensor inputs: an array, a tuple or dict of arrays, or a Dataset whose items contain one of those."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from .cells import UnreadableInputError
from .encoding import compress_tails
from .network import Array

Structure = Literal["tensor", "tuple", "dict"]
NamedArrays = dict[str, Array]
"""Arrays `[row, ...]` by input name. The elements of a tuple are named by their index."""
_MAX_ELEMENTS_PER_CHUNK, _MAX_ITEMS_PER_CHUNK = 4_000_000, 4096
LABEL_KEYS = ("label", "labels")
RAGGED_HINT = "Pad or crop all items to one shape, or tune with a `collate_fn` that pads each batch."


class TensorSpec(TypedDict):
    name: str
    shape: list[int]
    dtype: str
    variable_axes: NotRequired[list[int]]
    """The axes whose size differs between rows. For these, `shape` holds the largest size that was seen."""


class ItemPart(TypedDict):
    name: str
    type: Literal["tensor", "array", "python", "json"]
    dtype: str
    ndim: int


class ItemFormat(TypedDict):
    """The structure and the types of the items that a `collate_fn` takes."""

    structure: Structure
    parts: list[ItemPart]
    label: ItemPart
    is_pair: bool
    """Whether an item is `(inputs, label)`. Otherwise the label is in one tuple or dict with the inputs."""


class Collation(TypedDict):
    """The part of a schema that only a model with a `collate_fn` has."""

    item_format: ItemFormat


class TensorSchema(TypedDict):
    """The inputs that a model's members take."""

    structure: Structure
    parts: list[TensorSpec]
    from_dataset: bool
    collation: NotRequired[Collation]
    has_eval_dataset: NotRequired[bool]


class Scaling(TypedDict):
    """The mean and the standard deviation for each element of a flattened row."""

    centre: list[float]
    spread: list[float]


def is_dataset(rows: Any) -> bool:
    """Return whether `rows` is a collection of items, as opposed to an array, or a tuple or dict of arrays."""
    if isinstance(rows, list):
        return bool(rows) and _is_structured_item(rows[0])
    is_array = hasattr(rows, "shape") and (hasattr(rows, "__array__") or hasattr(rows, "toarray"))
    is_indexed = hasattr(rows, "__getitem__") and hasattr(rows, "__len__")
    return _is_iterable_dataset(rows) or (is_indexed and not is_array and not isinstance(rows, str | Mapping | tuple))


def _is_structured_item(item: Any) -> bool:
    """Return whether `item` has text, named parts or parts of different shapes, unlike a row of one array."""
    if not isinstance(item, tuple | list):
        return isinstance(item, Mapping)
    if any(isinstance(part, str) or _is_structured_item(part) for part in item):
        return True
    return len({as_array(part).shape for part in item}) > 1


def _is_iterable_dataset(rows: Any) -> bool:
    return any(base.__name__ == "IterableDataset" for base in type(rows).__mro__)  # avoids importing torch


def split_item(item: Any, n_inputs: int | None = None) -> tuple[Any, Any]:
    """Return a Dataset item's inputs, and its label or None. `(a, b, label)` is read as `((a, b), label)`.

    `n_inputs` decides whether a last element with a single value is an input or the label.
    """
    if type(item) is tuple and len(item) == 2 and hasattr(item[0], "shape") and type(item[1]) is int and n_inputs != 2:
        return item  # the most common form, which is tested first because every item passes through here
    if isinstance(item, Mapping):
        labels = [as_array(item[key]).item() for key in LABEL_KEYS if key in item]
        return {key: part for key, part in item.items() if key not in LABEL_KEYS}, next(iter(labels), None)
    if not isinstance(item, tuple | list):
        return item, None
    is_nested = isinstance(item[0], tuple | Mapping) or _is_tensor_list(item[0])
    may_have_label = len(item) > 1 and (is_nested or len(item) != n_inputs)
    has_label = may_have_label and not isinstance(item[-1], Mapping) and as_array(item[-1]).size == 1
    inputs, label = (item[:-1], as_array(item[-1]).item()) if has_label else (item, None)
    if len(inputs) == 1:
        inputs = inputs[0]
    return tuple(inputs) if _is_tensor_list(inputs) else inputs, label


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list) and all(hasattr(part, "shape") for part in value)


def get_structure(inputs: Any) -> Structure:
    if isinstance(inputs, Mapping):
        return "dict"
    return "tuple" if isinstance(inputs, tuple) else "tensor"


def flatten_inputs(inputs: Any) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        return {str(name): part for name, part in inputs.items()}
    return {str(index): part for index, part in enumerate(inputs if isinstance(inputs, tuple) else [inputs])}


def unflatten_inputs(structure: Structure, parts: Mapping[str, Any]) -> Any:
    """Invert `flatten_inputs`."""
    if structure == "dict":
        return dict(parts)
    return tuple(parts.values()) if structure == "tuple" else parts["0"]


def as_array(values: Any) -> Array:
    """Convert `values` to an array. NumPy has no bfloat16, so that dtype becomes float32, which is lossless."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    tensor = values.float() if str(values.dtype) == "torch.bfloat16" else values
    return np.asarray(tensor.numpy(force=True))


class TensorRows:
    """Random access to arrays or a Dataset. Only requested rows are read, so the data need not fit in memory."""

    def __init__(self, rows: Any, n_inputs: int | None = None) -> None:
        if _is_iterable_dataset(rows):
            raise UnreadableInputError(
                "An IterableDataset cannot be split, because rows are read by index. Pass a map-style Dataset, or "
                "`list(dataset)` if it fits in memory."
            )
        self.n_inputs = n_inputs
        self._dataset = rows if is_dataset(rows) else None
        self._arrays = {} if is_dataset(rows) else {name: as_array(part) for name, part in flatten_inputs(rows).items()}
        lengths = {len(rows)} if is_dataset(rows) else {array.shape[:1] for array in self._arrays.values()}
        if len(lengths) != 1 or () in lengths:
            shapes = [array.shape for array in self._arrays.values()]
            raise UnreadableInputError(
                f"Every input must be a dense array with one entry for each row, got shapes {shapes}."
            )

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())) if self._arrays else self._dataset)  # type: ignore[arg-type]

    def take(self, indices: Array) -> NamedArrays:
        return self.take_with_labels(indices)[0]

    def take_with_labels(self, indices: Array) -> tuple[NamedArrays, list[Any]]:
        """Return the inputs at `indices`, and each item's label, or None where it has none."""
        if self._dataset is None:
            return {name: array[indices] for name, array in self._arrays.items()}, [None] * len(indices)
        inputs, labels = zip(
            *(split_item(self._dataset[index], self.n_inputs) for index in indices.tolist()), strict=True
        )
        items = [{name: as_array(part) for name, part in flatten_inputs(item).items()} for item in inputs]
        shapes = [{name: part.shape for name, part in item.items()} for item in items]
        for index, shape in zip(indices, shapes, strict=True):
            if shape != shapes[0]:
                raise UnreadableInputError(
                    f"Items {indices[0]} and {index} of the Dataset have inputs of shapes "
                    f"{list(shapes[0].values())} and {list(shape.values())}. {RAGGED_HINT}"
                )
        return {name: np.stack([item[name] for item in items]) for name in items[0]}, list(labels)


def count_row_elements(schema: TensorSchema) -> int:
    return sum(math.prod(part["shape"]) for part in schema["parts"])


def get_chunk_size(schema: TensorSchema) -> int:
    chunk_size = max(_MAX_ELEMENTS_PER_CHUNK // max(count_row_elements(schema), 1), 1)
    return min(chunk_size, _MAX_ITEMS_PER_CHUNK) if schema["from_dataset"] else chunk_size


def iter_chunks(schema: TensorSchema, indices: Array) -> Iterator[Array]:
    chunk_size = get_chunk_size(schema)
    return (indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size))


def conform_tensors(schema: TensorSchema, parts: NamedArrays) -> NamedArrays:
    """Convert `parts` to the order, shapes and dtypes of `schema`. A JSON request does not preserve dtypes."""
    if missing := [part["name"] for part in schema["parts"] if part["name"] not in parts]:
        raise UnreadableInputError(f"The model expects a {schema['structure']} of inputs. Missing: {missing}.")
    conformed = {}
    for part in schema["parts"]:
        array = parts[part["name"]]
        shape = tuple(part["shape"])
        if array.shape[1:] not in (shape, (math.prod(shape),)):
            raise UnreadableInputError(
                f"The model expects rows of shape {shape}, got {array.shape[1:]}."
                + (f" {RAGGED_HINT}" if schema["from_dataset"] else "")
            )
        conformed[part["name"]] = cast_values(array, part["dtype"]).reshape(len(array), *shape)
    return conformed


def cast_values(array: Array, dtype: str) -> Array:
    with np.errstate(invalid="ignore"):
        typed = array.astype(dtype, copy=False)
    if typed.dtype.kind != "f" and typed is not array and (typed != array).any():
        raise UnreadableInputError(
            f"The model expects values of type {typed.dtype}, got {array.dtype} values that a cast would change."
        )
    return typed


def scale_tensors(scaling: Scaling | None, parts: NamedArrays) -> NamedArrays:
    """Standardize a single array. Without `scaling`, return `parts` unchanged."""
    if scaling is None:
        return parts
    array = parts["0"]
    center, spread = np.array(scaling["centre"], np.float32), np.array(scaling["spread"], np.float32)
    standardized = (array.reshape(len(array), -1) - center) / spread
    return {"0": compress_tails(standardized).reshape(array.shape)}
