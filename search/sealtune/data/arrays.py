"""Loads arrays and Datasets as a `Table`, whose columns the guard uses to identify rows."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

import joblib
import numpy as np
import pandas as pd

from sealtune.data.collate import (
    CollateFunction,
    check_collate_function,
    copy_function,
    infer_collated_schema,
    infer_item_format,
)
from sealtune.data.limits import check_limit
from sealtune.data.row_content import read_contents
from sealtune.data.table import Origin, Table, load_table
from sealtune.errors import InputError
from sealtune.settings import ENCODER_AUGMENTATION_MESSAGE, Settings
from sealtune_objectives.datasets.loaders import map_in_loaders
from sealtune_objectives.datasets.stored_rows import IndexedRows, ItemRows, list_items
from sealtune_objectives.inference.cells import UnreadableInputError
from sealtune_objectives.inference.encoder import convert_table
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import (
    Collation,
    ItemFormat,
    NamedArrays,
    TensorRows,
    TensorSchema,
    TensorSpec,
    as_array,
    conform_tensors,
    count_row_elements,
    get_structure,
    is_dataset,
    iter_chunks,
    split_item,
)
from sealtune_objectives.training.sequential import preserve_random_state

_PROBED_ITEMS = 16
_REREAD_ITEMS = 128  # reveals a transform that is applied with a probability of a few percent
_MAX_COMPARED_LABELS = 5000
_MAX_COLLATED_ITEMS, _MAX_COLLATED_ELEMENTS = 1000, 50_000_000
_MAX_DEFAULT_LOADERS = 8
_EVAL_HINT = "Both must hold the same rows in the same order. For other rows, use `validation_data` or `test_data`."


@dataclass(frozen=True)
class DatasetSource:
    """The main data, with the arguments that apply only to a Dataset."""

    data: Any
    eval_dataset: Any = None
    collate_fn: CollateFunction | None = None


@dataclass(frozen=True, kw_only=True)
class TensorTable(Table):
    tensors: IndexedRows
    augmented: IndexedRows | None
    """The rows to train on, if `tensors` comes from `eval_dataset`."""
    moments: pd.DataFrame
    """Each row's `compute_cosine_moments`, by which the guard matches resized inputs."""


@dataclass(frozen=True)
class _Source:
    inputs: Any
    rows: TensorRows
    labels: Array | None
    """None if the Dataset's items include the labels."""
    metadata: pd.DataFrame
    """Columns such as the group, which are not model inputs."""


def is_tensor_data(data: Any) -> bool:
    return isinstance(data, tuple | DatasetSource) or is_dataset(data)


def load_arrays(provided_sources: dict[Origin, Any], settings: Settings) -> tuple[TensorTable, Settings]:
    """Return the table, and `settings` with resolved column names and `standardise`.

    Each source is a Dataset, `(inputs, labels)` or `(inputs, labels, metadata)`. `metadata` is an array of groups, or a
    DataFrame with the columns that `group`, `time`, `id`, `weight` and `slices` name.
    """
    options = provided_sources[Origin.MAIN]
    options = options if isinstance(options, DatasetSource) else DatasetSource(options)
    if not is_tensor_data(options.data):
        raise InputError(f"`collate_fn` and `eval_dataset` require a Dataset, got {type(options.data).__name__}.")
    if _has_bare_groups(options.data):
        settings = settings.model_copy(update={"group": "group"})
    try:
        with preserve_random_state():
            return _build_table(provided_sources | {Origin.MAIN: options.data}, options, settings)
    except UnreadableInputError as error:
        raise InputError(str(error)) from None


def _build_table(
    provided: dict[Origin, Any], options: DatasetSource, settings: Settings
) -> tuple[TensorTable, Settings]:
    sources = {origin: _parse_source(source) for origin, source in provided.items()}
    loader_count = _choose_loader_count(settings) if is_dataset(sources[Origin.MAIN].inputs) else 0
    augmented = None
    if options.eval_dataset is not None:
        augmented = sources[Origin.MAIN]
        sources[Origin.MAIN] = _parse_eval_dataset(options.eval_dataset, augmented)
    item_format = None
    if options.collate_fn and (settings.network or settings.fit or settings.encoder):
        options = replace(options, collate_fn=copy_function(options.collate_fn))
    if options.collate_fn:
        item_format = _infer_item_format(sources)
        sources = {origin: _read_as_items(source, item_format) for origin, source in sources.items()}
        augmented = augmented and _read_as_items(augmented, item_format)
    main = sources[Origin.MAIN]
    for origin, source in sources.items():
        name = "eval_dataset" if augmented and source is main else origin.name.lower()
        _check_is_deterministic(source.rows, name, bool(settings.encoder))
    if options.collate_fn:
        check_collate_function(options.collate_fn, main.inputs)

    schema = _infer_schema(main, item_format)
    # The guard's hashes of a row must not depend on the learner, so they use float32 under either default.
    is_single_array = schema["structure"] == "tensor" and not schema["from_dataset"]
    content_schema = (
        _cast_to_float32(schema)
        if is_single_array and (settings.encoder or settings.standardise is not False)
        else schema
    )
    settings = settings.model_copy(update={"standardise": resolve_standardise(settings, is_single_array)})
    contents = read_contents({origin: source.rows for origin, source in sources.items()}, content_schema, loader_count)
    frames = {}
    for origin, content in contents.items():
        metadata = sources[origin].metadata
        optional = settings.target, settings.weight if origin == Origin.TEST_DATA else None
        if missing := [name for name in main.metadata if name not in metadata and name not in optional]:
            raise InputError(
                f"The {origin.name.lower()} lacks the columns {missing}. Pass it as (inputs, labels, frame)."
            )
        extra_columns = metadata.drop(columns=settings.target, errors="ignore")
        labels = _build_label_column(sources[origin], content.labels).rename(settings.target)
        frames[origin] = pd.concat([content.cells, extra_columns, labels], axis=1)
    table, settings = load_table(dict(frames), settings)

    def select_rows(by_origin: Mapping[Origin, Any]) -> pd.DataFrame:
        frame = pd.concat({int(origin): part for origin, part in by_origin.items()})
        return frame.reindex(pd.MultiIndex.from_arrays([table.origins, table.index]))

    rows = {int(origin): source.rows for origin, source in sources.items()}
    schema = content_schema if settings.standardise and not settings.encoder else schema
    tensors = IndexedRows(schema, rows, table.origins, table.index.to_numpy(), loader_count)
    if options.collate_fn and item_format and (settings.network or settings.fit or settings.encoder):
        items = _sample_items(tensors, select_rows({origin: part.shapes for origin, part in contents.items()}))
        schema = infer_collated_schema(options.collate_fn, item_format, items, len(table.classes))
        tensors = replace(tensors, schema=schema)
    augmented_rows = None
    if augmented:
        augmented_rows = replace(
            tensors, schema=_infer_schema(augmented, item_format), sources=rows | {Origin.MAIN: augmented.rows}
        )
        _check_same_rows(augmented, augmented_rows.schema, main, contents[Origin.MAIN].labels, loader_count)
        tensors = replace(tensors, schema=schema | {"has_eval_dataset": True})
    values = {field.name: getattr(table, field.name) for field in fields(table)}
    values["row_shape"] = (contents[Origin.MAIN].cells.shape[1],)
    values["moments"] = select_rows({origin: content.moments for origin, content in contents.items()})
    return TensorTable(**values, tensors=tensors, augmented=augmented_rows), settings


def build_encoder_rows(frame: pd.DataFrame, collate_fn: CollateFunction | None) -> IndexedRows:
    """Return the typed feature columns of a table as the inputs of an encoder."""
    if not collate_fn and (names := [name for name, cells in frame.items() if cells.dtype.kind not in "fM"]):
        raise InputError(
            f"`encoder` receives a table as a matrix of numbers, but {names[0]!r} holds text. Set a `collate_fn` that "
            f"tokenizes it, or list it in `drop`."
        )
    rows, indices = convert_table(frame, bool(collate_fn)), np.arange(len(frame))
    source, item_format = _Source(rows, TensorRows(rows), None, pd.DataFrame()), None
    if collate_fn:
        collate_fn, item_format = copy_function(collate_fn), infer_item_format(rows[0])
        source = _read_as_items(source, item_format)
    try:
        schema = _infer_schema(source, item_format)
        if collate_fn and item_format:
            check_collate_function(collate_fn, rows)
            items = list_items(source.rows.take(_sample_indices(len(frame), _MAX_COLLATED_ITEMS)))
            schema = infer_collated_schema(collate_fn, item_format, items, class_count=2)
    except UnreadableInputError as error:
        raise InputError(str(error)) from None
    return IndexedRows.from_sources(schema, [(source.rows, indices)])


def _choose_loader_count(settings: Settings) -> int:
    """Return the number of loaders. The default is 0 with `workers=0`, and outside Linux, where forking is unsafe."""
    if settings.loader_workers is not None:
        return settings.loader_workers
    return min(joblib.cpu_count(), _MAX_DEFAULT_LOADERS) if sys.platform == "linux" and settings.workers != 0 else 0


def _parse_eval_dataset(eval_dataset: Any, augmented: _Source) -> _Source:
    if not (is_dataset(eval_dataset) and is_dataset(augmented.inputs)):
        raise InputError(
            f"`eval_dataset` and the data must both be Datasets, got {type(eval_dataset).__name__} and "
            f"{type(augmented.inputs).__name__}. To augment arrays, use `augment`."
        )
    rows = TensorRows(eval_dataset, augmented.rows.n_inputs)
    if len(rows) != len(augmented.rows):
        raise InputError(
            f"`eval_dataset` has {len(rows):,} items, and the Dataset {len(augmented.rows):,}. {_EVAL_HINT}"
        )
    return replace(augmented, inputs=eval_dataset, rows=rows)


def _check_same_rows(
    augmented: _Source, schema: TensorSchema, evaluation: _Source, eval_labels: list[Any], loader_count: int
) -> None:
    """Raise `InputError` unless both Datasets have the same inputs and, in a large sample, the same labels."""
    first = np.arange(1)
    names = [list(source.rows.take(first)) for source in (augmented, evaluation)]
    if names[0] != names[1]:
        raise InputError(f"The Dataset's items have the inputs {names[0]}, but those of `eval_dataset` {names[1]}.")

    def read_labels(indices: Array) -> list[Any]:
        parts, labels = augmented.rows.take_with_labels(indices)
        if "collation" not in schema:
            conform_tensors(schema, parts)
        return labels

    indices = _sample_indices(len(eval_labels), _MAX_COMPARED_LABELS)
    labels = chain.from_iterable(map_in_loaders(read_labels, list(iter_chunks(schema, indices)), loader_count))
    for index, label in zip(indices.tolist(), labels, strict=True):
        expected = eval_labels[index]
        if label != expected and not (pd.isna(label) or pd.isna(expected)):
            raise InputError(
                f"Item {index} has the label {label!r} in the Dataset, but {expected!r} in `eval_dataset`. {_EVAL_HINT}"
            )


def _infer_item_format(sources: dict[Origin, _Source]) -> ItemFormat:
    for origin, source in sources.items():
        if not is_dataset(source.inputs):
            raise InputError(f"{origin.prefix}`collate_fn` requires a Dataset or a list of (inputs, label) items.")
    return infer_item_format(sources[Origin.MAIN].inputs[0])


def _read_as_items(source: _Source, item_format: ItemFormat) -> _Source:
    return replace(source, rows=ItemRows(source.inputs, item_format))


def _sample_items(rows: IndexedRows, shapes: pd.DataFrame) -> list[NamedArrays]:
    """Return evenly spaced items, and the smallest and the largest along each axis."""
    count = min(_MAX_COLLATED_ELEMENTS // max(count_row_elements(rows.schema), 1), _MAX_COLLATED_ITEMS)
    extremes = [shapes.to_numpy().argmin(axis=0), shapes.to_numpy().argmax(axis=0)]
    return list_items(rows.take(np.concatenate([_sample_indices(len(shapes), max(count, _PROBED_ITEMS)), *extremes])))


def _sample_indices(row_count: int, count: int) -> Array:
    return np.unique(np.linspace(0, row_count - 1, count).astype(int))


def _has_bare_groups(source: Any) -> bool:
    return isinstance(source, tuple) and len(source) == 3 and not isinstance(source[2], pd.DataFrame)


def _parse_source(provided: Any) -> _Source:
    if isinstance(provided, tuple) and len(provided) > 3 and is_dataset(list(provided)):
        provided = list(provided)
    if is_dataset(provided):
        provided = (provided, None)
    if not isinstance(provided, tuple) or len(provided) not in (2, 3):
        raise InputError("Pass every set of rows as a Dataset, as (inputs, labels) or as (inputs, labels, groups).")
    inputs, labels, *rest = provided
    rows = TensorRows(inputs)
    check_limit("rows", len(rows), "The array")
    if not len(rows):
        raise InputError("The inputs hold no rows.")
    if labels is not None:
        labels = as_array(labels)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    extra_columns = [part for part in (labels, *rest) if part is not None]
    if (labels is not None and labels.ndim != 1) or any(len(part) != len(rows) for part in extra_columns):
        sizes = " and ".join(str(np.shape(part)) for part in extra_columns)
        raise InputError(f"There are {len(rows):,} rows of inputs, but labels or groups of shape {sizes}.")
    if _has_bare_groups(provided):
        groups = as_array(rest[0])
        if groups.dtype.kind == "f" and (groups % 1 > 0).any():
            raise InputError(
                "The third array holds each row's group, got fractional numbers. For row weights, pass "
                "`(inputs, labels, frame)` and name the frame's column in `weight`."
            )
        metadata = pd.DataFrame({"group": groups.tolist()})
    else:
        metadata = rest[0].reset_index(drop=True) if rest else pd.DataFrame(index=range(len(rows)))
    if labels is not None and is_dataset(inputs) and _is_last_part_an_input(inputs, labels):
        rows = TensorRows(inputs, n_inputs=len(inputs[0]))
    return _Source(inputs, rows, labels, metadata)


def _is_last_part_an_input(dataset: Any, labels: Array) -> bool:
    """Return whether the last part of an item is a one-element tensor that differs from its label."""
    first = dataset[0]
    if not isinstance(first, tuple | list) or np.shape(first[-1]) != (1,):
        return False
    return any(split_item(dataset[index])[1] != labels[index] for index in range(min(len(labels), _PROBED_ITEMS)))


def resolve_standardise(settings: Settings, is_single_array: bool) -> bool | None:
    """Return whether to standardize, or None if that does not apply. By default only the built-in network does."""
    if is_single_array or settings.encoder:
        return not (settings.network or settings.fit) if settings.standardise is None else settings.standardise
    if settings.standardise:
        raise InputError(
            "`standardise=True` requires inputs that are a single array, got a Dataset or several arrays. Remove the "
            "setting, and scale the inputs in your own code."
        )
    return None


def _cast_to_float32(schema: TensorSchema) -> TensorSchema:
    return {**schema, "parts": [{**part, "dtype": "float32"} for part in schema["parts"]]}


def _infer_schema(source: _Source, item_format: ItemFormat | None) -> TensorSchema:
    """Return the schema of `source`. With `item_format`, it describes the first item before collation."""
    if item_format:
        (item,) = list_items(source.rows.take(np.arange(1)))
        specs = [TensorSpec(name=name, shape=list(part.shape), dtype=part.dtype.name) for name, part in item.items()]
        collation = Collation(item_format=item_format)
        return TensorSchema(structure=item_format["structure"], parts=specs, from_dataset=True, collation=collation)
    from_dataset = is_dataset(source.inputs)
    inputs = source.inputs
    if from_dataset:
        inputs, _ = split_item(inputs[0], source.rows.n_inputs)
    structure = get_structure(inputs)
    parts = []
    for name, array in source.rows.take(np.arange(1)).items():
        if structure == "dict" and array.dtype.kind not in "biuf":
            raise InputError(
                f"Inputs must be numbers, got dtype {array.dtype} for {name!r}. Encode or remove it, "
                "in the Dataset or in a `collate_fn`."
            )
        if array.dtype.kind not in "biuf" or (structure == "tensor" and array.ndim < 2):
            raise InputError(
                f"Inputs must be numbers of shape (rows, ...), got dtype {array.dtype} with rows of shape "
                f"{array.shape[1:]}. Pass tabular data as one DataFrame, with `target`. Tokenize text in the "
                "Dataset or in a `collate_fn`."
            )
        parts.append(TensorSpec(name=name, shape=list(array.shape[1:]), dtype=array.dtype.name))
    return TensorSchema(structure=structure, parts=parts, from_dataset=from_dataset)


def _check_is_deterministic(rows: TensorRows, argument_name: str, has_encoder: bool) -> None:
    for index in _sample_indices(len(rows), _REREAD_ITEMS):
        first, second = ([part[0].tobytes() for part in rows.take(np.array([index])).values()] for _ in range(2))
        if first == second:
            continue
        if has_encoder:
            raise InputError(
                f"The Dataset's items differ between two reads (item {index}). {ENCODER_AUGMENTATION_MESSAGE}"
            )
        if argument_name == "main":
            raise InputError(
                f"The Dataset's items differ between two reads (item {index}), so validation and the test would score "
                f"random augmentations. Pass the same rows without random transforms as `eval_dataset`."
            )
        raise InputError(
            f"The items of `{argument_name}` differ between two reads (item {index}). Its rows are scored, so pass it "
            f"without random transforms."
        )


def _build_label_column(source: _Source, item_labels: list[Any]) -> pd.Series:
    if source.labels is None and None in item_labels:
        raise InputError("The Dataset's items are not (inputs, label). Pass (dataset, labels).")
    labels = pd.Series(item_labels if source.labels is None else source.labels)
    return labels.astype("category") if labels.dtype.kind in "iu" else labels
