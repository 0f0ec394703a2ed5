"""Checks a user's `collate_fn`, and derives the rules by which a stored model repeats it without that code."""

import base64
import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from sealtune.errors import InputError
from sealtune_objectives.inference.cells import UnreadableInputError
from sealtune_objectives.inference.collation import apply_rule, split_batch
from sealtune_objectives.inference.items import build_item
from sealtune_objectives.inference.tensors import (
    LABEL_KEYS,
    Collation,
    CollationRule,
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
from sealtune_objectives.serialization.fitted_models import PICKLE_HINT, SerializationError, serialize_model

CollateFunction = Callable[[list[Any]], Any]
_CHECKED_BATCH_SIZE, _CHECKED_BATCH_COUNT = 8, 32
_LONG_SEQUENCE_LENGTH = 10_000  # above any usual truncation limit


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
    function: CollateFunction, item_format: ItemFormat, items: list[NamedArrays], class_count: int, allow_pickle: bool
) -> TensorSchema:
    """Return the schema of the model inputs that `function` makes of each of `items`, with the way to repeat that."""
    if is_dataset(getattr(function, "__self__", None)):
        raise InputError(
            "`collate_fn` is a method of a Dataset, so workers would receive that Dataset with its test rows. Make it "
            "a function or a static method."
        )
    structure = _check_labels(function, item_format, items, class_count)

    def collate_alone(item: NamedArrays) -> NamedArrays:
        _, inputs, _ = split_batch(function([build_item(item_format, item, 0)]), row_count=1)
        return {name: array[0, ...] for name, array in inputs.items()}

    rows = list(map(collate_alone, items))
    probes = _LengthProbes(collate_alone, item_format, items)
    parts, rules = [], {}
    for name, first in rows[0].items():
        rules[name] = probes.find_rule(name, list(zip(items, rows, strict=True)))
        shapes = [row[name].shape for row in rows]
        if len({len(shape) for shape in shapes}) > 1:
            raise InputError(
                f"`collate_fn` returns input {name!r} with rows of shapes {min(shapes)} and {max(shapes)}."
            )
        part = TensorSpec(name=name, shape=[max(sizes) for sizes in zip(*shapes, strict=True)], dtype=first.dtype.name)
        if (rule := rules[name]) and rule["multiple"] > 1:  # all rows may be padded to the same multiple
            shapes.append(probes.collate_resized(rule["min_length"] + 1)[name].shape)
        part["variable_axes"] = _find_variable_axes(shapes)
        parts.append(part)
    collation = Collation(item_format=item_format)
    if unmatched := [name for name, rule in rules.items() if rule is None]:
        if not allow_pickle:
            raise InputError(
                f"The stored model runs without your code, so `collate_fn` may only stack, pad, truncate and cast an "
                f"item's numbers, and add lengths and masks. It computes input {unmatched[0]!r} in another way. Move "
                f"that step, such as tokenizing or transposing, to the Dataset's `__getitem__` or to the network. To "
                f"store `collate_fn` in the model instead, {PICKLE_HINT}."
            )
        try:
            stored = serialize_model(function, items[0], collate_alone, allow_pickle=True).parameters
        except SerializationError as error:
            raise InputError(f"`collate_fn` cannot be pickled: {error.__cause__}") from None
        collation["pickle"] = base64.b64encode(stored.payload).decode()
        collation["packages"] = stored.options["packages"]
    else:
        collation["rules"] = [rule for rule in rules.values() if rule]
    return TensorSchema(structure=structure, parts=parts, from_dataset=True, collation=collation)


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


class _LengthProbes:
    """Collates synthetic items of chosen lengths, to find the limits of padding and truncation that no row reaches."""

    def __init__(
        self, collate_alone: Callable[[NamedArrays], NamedArrays], item_format: ItemFormat, items: list[NamedArrays]
    ) -> None:
        self._collate_alone = collate_alone
        self._variable_axes = {
            part["name"]: _find_variable_axes([item[part["name"]].shape for item in items])
            for part in item_format["parts"]
            if part["type"] != "json"
        }
        self._item = max(items, key=lambda item: min(array.size for array in item.values()))
        self._long_length = 2 * max(size for item in items for array in item.values() for size in (1, *array.shape))
        if all(len(axes) < 2 for axes in self._variable_axes.values()):
            self._long_length = max(self._long_length, _LONG_SEQUENCE_LENGTH)
        self._examples: dict[int, tuple[NamedArrays, NamedArrays]] = {}

    def find_rule(self, name: str, examples: list[tuple[NamedArrays, NamedArrays]]) -> CollationRule | None:
        """Return a rule that gives the model input `name` for each `(item, row)` of `examples` and of the probes."""
        for rule in self._iter_candidates(name):
            if all(
                np.array_equal(apply_rule(rule, item).astype(row[name].dtype), row[name], equal_nan=True)
                for item, row in (*examples, *self._examples.values())
            ):
                return rule
        return None

    def _iter_candidates(self, name: str) -> Iterator[CollationRule]:
        sources = sorted(self._variable_axes, key=lambda source: source != name)
        kinds: list[Any] = ["values", "length", "mask"]
        for kind, source in product(kinds, sources):
            ndim = self._item[source].ndim
            for axis in self._variable_axes[source] or [0]:
                rule = CollationRule(
                    kind=kind, source=source, axis=axis, max_length=None, min_length=0, multiple=1, pad=0, fill=1,
                    pad_id=None,
                )  # fmt: skip
                if self._variable_axes[source]:
                    self._fit_limits(rule, name)
                if kind != "mask":
                    yield rule
                    continue
                for pad_id, (fill, pad) in product([None, 0, 1] if ndim == 1 else [None], [(1, 0), (0, 1), (0, 0)]):
                    yield rule | {"pad_id": pad_id, "fill": fill, "pad": pad}

    def _fit_limits(self, rule: CollationRule, name: str) -> None:
        def measure_length(length: int) -> int:
            output = self.collate_resized(length)[name]
            return int(output.item() if rule["kind"] == "length" else output.shape[rule["axis"] * is_values])

        is_values = rule["kind"] == "values"
        with suppress(Exception):  # `collate_fn` may reject a length, and the output may not be of this kind
            if (max_length := measure_length(self._long_length)) < self._long_length:
                rule["max_length"] = max_length
        with suppress(Exception):
            if rule["kind"] != "length" and (min_length := measure_length(1)) > 1:
                rule["min_length"], rule["pad"] = min_length, self.collate_resized(1)[name].ravel()[-1].item()
                rule["multiple"] = max(measure_length(min_length + 1) - min_length, 1)

    def collate_resized(self, length: int) -> NamedArrays:
        if length not in self._examples:
            item = dict(self._item)
            for source, axes in self._variable_axes.items():
                for axis in axes:
                    item[source] = item[source].take(np.arange(length) % item[source].shape[axis], axis)
            self._examples[length] = item, self._collate_alone(item)
        return self._examples[length][1]


def _find_variable_axes(shapes: list[tuple[int, ...]]) -> list[int]:
    return [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
