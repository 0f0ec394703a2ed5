"""Checks a user's `collate_fn`, describes its items and its outputs, and pickles it for the stored model."""

import copy
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sealtune.errors import InputError
from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.datasets.stored_rows import StoredRows, list_items
from sealtune_objectives.inference.cells import UnreadableInputError
from sealtune_objectives.inference.collation import build_item, split_batch
from sealtune_objectives.inference.model import Parameters
from sealtune_objectives.inference.tensors import (
    LABEL_KEYS,
    Collation,
    ItemFormat,
    ItemPart,
    NamedArrays,
    Structure,
    TensorSchema,
    TensorSpec,
    as_array,
    flatten_inputs,
    get_structure,
    is_dataset,
    split_item,
)
from sealtune_objectives.problem import LearnerError
from sealtune_objectives.serialization.pickled_models import (
    DATA_HINT,
    DataInPickleError,
    decode_pickle,
    dump_by_value,
    encode_pickle,
)
from sealtune_objectives.serialization.user_code import Snapshot
from sealtune_objectives.user_errors import describe_error

CollateFunction = Callable[[list[Any]], Any]
_CHECKED_BATCH_SIZE, _CHECKED_BATCH_COUNT = 8, 32
_FILE_NAME = "collate_fn.json"
_MAX_SAMPLED_TEXTS = 5000


def infer_item_format(item: Any) -> ItemFormat:
    inputs, label = split_item(item)
    if label is None:
        raise InputError("With `collate_fn`, each item must be (inputs, label), or a dict with a 'label' or 'labels'.")
    structure = get_structure(inputs)
    label_key: Any = next(key for key in LABEL_KEYS if key in item) if isinstance(item, Mapping) else -1
    return ItemFormat(
        structure=structure,
        parts=[_describe_part(name, value) for name, value in flatten_inputs(inputs).items()],
        label=_describe_part(str(label_key), 0 if isinstance(label, str) else item[label_key]),
        is_pair=label_key == -1 and len(item) == 2,
    )


def _describe_part(name: str, value: Any) -> ItemPart:
    if not _is_plain_value(value):
        raise InputError(
            f"Input {name!r} of the Dataset's items has type {type(value).__name__}. With `collate_fn`, items may hold "
            f"tensors, arrays, numbers, strings and lists of numbers or strings. Convert it in `__getitem__`."
        )
    with suppress(ValueError):  # nested lists of different lengths
        if (array := as_array(value)).dtype.kind in "biuf":
            value_type: Any = "tensor" if hasattr(value, "detach") else "array" if hasattr(value, "dtype") else "python"
            return ItemPart(name=name, type=value_type, dtype=array.dtype.name, ndim=array.ndim)
    return ItemPart(name=name, type="json", dtype="uint8", ndim=1)


def _is_plain_value(value: Any, is_nested: bool = False) -> bool:
    if isinstance(value, list):
        return all(_is_plain_value(element, is_nested=True) for element in value)
    is_array = hasattr(value, "dtype") and not is_nested
    return is_array or value is None or isinstance(value, str | int | float | np.generic)


def check_collate_function(function: CollateFunction, dataset: Any) -> None:
    """Raise `InputError` unless `function` gives the same batch each time for the same items of `dataset`."""
    items = [dataset[index] for index in np.linspace(0, len(dataset) - 1, _CHECKED_BATCH_SIZE).astype(int).tolist()]
    results = set()
    for _ in range(_CHECKED_BATCH_COUNT):
        _, inputs, labels = split_batch(function(copy.deepcopy(items)), len(items))
        results.add(tuple(hash(array.tobytes()) for array in (*inputs.values(), labels)))
    if len(results) > 1:
        raise InputError(
            "`collate_fn` returns different batches for the same items, as with mixup or random masking, and "
            "validation and the test use it too. Move random changes of the inputs to `augment`, or to the Dataset "
            "with an `eval_dataset`. To mix labels, call mixup in the training loop of a `fit` function."
        )


def infer_collated_schema(
    function: CollateFunction, item_format: ItemFormat, items: list[NamedArrays], class_count: int
) -> TensorSchema:
    """Return the schema of the model inputs that `function` makes of each of `items`."""
    structure = _check_labels(function, item_format, items, class_count)
    rows = [split_batch(function([build_item(item_format, item, 0)]), row_count=1)[1] for item in items]
    parts = []
    for name, first in rows[0].items():
        shapes = [row[name].shape[1:] for row in rows]
        if len({len(shape) for shape in shapes}) > 1:
            raise InputError(
                f"`collate_fn` returns input {name!r} with rows of shapes {min(shapes)} and {max(shapes)}."
            )
        sizes_by_axis = list(zip(*shapes, strict=True))
        part = TensorSpec(name=name, shape=list(map(max, sizes_by_axis)), dtype=first.dtype.name)
        part["variable_axes"] = [axis for axis, sizes in enumerate(sizes_by_axis) if len(set(sizes)) > 1]
        parts.append(part)
    return TensorSchema(
        structure=structure, parts=parts, from_dataset=True, collation=Collation(item_format=item_format)
    )


def store_collate_fn(function: CollateFunction, rows: StoredRows, allows_data: bool, directory: Path) -> Parameters:
    """Pickle `function` by value. Unless `allows_data`, raise `InputError` if it refers to data, such as `rows`."""
    item_format = rows.schema["collation"]["item_format"]
    sample = list_items(rows.take(np.arange(min(len(rows), _MAX_SAMPLED_TEXTS))))
    names = [part["name"] for part in item_format["parts"] if part["type"] == "json"]
    row_texts = {str(json.loads(item[name].tobytes())) for item in sample for name in names}
    try:
        call = partial(copy_function(function), [build_item(item_format, sample[0], 0)])
        stored = dump_by_value(function, call, {}, None if allows_data else row_texts)
    except DataInPickleError as error:
        raise InputError(f"`collate_fn` cannot be stored with the model, because {error}. {DATA_HINT}.") from None
    except Exception as error:
        raise InputError(f"`collate_fn` cannot be pickled for the stored model: {describe_error(error)}") from None
    write_atomic(directory / _FILE_NAME, encode_pickle(stored).encode())
    return stored


def read_collate_fn(directory: Path) -> Parameters | None:
    return decode_pickle((directory / _FILE_NAME).read_text()) if (directory / _FILE_NAME).exists() else None


def copy_function(function: CollateFunction) -> CollateFunction:
    """Return a private copy, so that a cache or a log of the user's function receives no rows."""
    if is_dataset(getattr(function, "__self__", None)):
        raise InputError(
            "`collate_fn` is a method of a Dataset, so workers would receive that Dataset with its test rows. Make it "
            "a function or a static method."
        )
    try:
        return Snapshot({"collate_fn": function}).load()["collate_fn"]
    except LearnerError as error:
        raise InputError(str(error)) from None


def _check_labels(
    function: CollateFunction, item_format: ItemFormat, items: list[NamedArrays], class_count: int
) -> Structure:
    """Raise `InputError` unless `function` returns the labels that it receives. Return the structure of its inputs."""
    for labels in [[index] for index in range(class_count)] + [[0, 1, 1]]:
        batch = [build_item(item_format, items[index], label) for index, label in enumerate(labels)]
        try:
            structure, _, returned = split_batch(function(batch), len(labels))
            if sorted(returned.ravel().tolist()) == labels:
                continue
            outcome = f"returned {returned.tolist()}"
        except UnreadableInputError:
            raise
        except Exception as error:
            outcome = f"raised {type(error).__name__}: {error}"
        raise InputError(
            f"`collate_fn` receives tuples or dicts whose label is a class index, and must return those indices "
            f"unchanged, as its last value. For the labels {labels} it {outcome}. Encode labels in the Dataset, and "
            f"make one-hot or smoothed labels in `loss`."
        )
    return structure
