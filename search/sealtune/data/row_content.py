"""Reads tensor rows in one pass, into the columns by which the guard identifies them."""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sealtune.data.limits import LIMITS
from sealtune.data.table import Origin
from sealtune_objectives.datasets.loaders import map_in_loaders
from sealtune_objectives.datasets.stored_rows import list_items
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import (
    NamedArrays,
    TensorRows,
    TensorSchema,
    conform_tensors,
    count_row_elements,
    iter_chunks,
)

# Up to this total size, every element becomes a column. Above it, a row is a few sampled elements and a hash.
_MAX_CELLS = 50_000_000
_SAMPLED_ELEMENTS = 32
_RESERVED_COLUMNS = 100  # for the label and metadata columns
_LEADING_ELEMENTS = 64
_FREQUENCY_COUNT = 7
_MIN_ROW_ELEMENTS = 64


class Content(NamedTuple):
    cells: pd.DataFrame
    moments: pd.DataFrame
    shapes: pd.DataFrame
    """With a `collate_fn`, the size of each item along every axis of its parts."""
    labels: list[Any]
    """The label in each item, or None."""


def read_contents(
    sources: Mapping[Origin, TensorRows], schema: TensorSchema, loader_count: int
) -> dict[Origin, Content]:
    def read_sources(read_chunk: Callable[[TensorRows, Array], Content]) -> dict[Origin, Content]:
        contents = {}
        for origin, rows in sources.items():
            chunks = list(iter_chunks(schema, np.arange(len(rows))))
            *frames, labels = zip(*map_in_loaders(partial(read_chunk, rows), chunks, loader_count), strict=True)
            cells, moments, shapes = (pd.concat(parts, ignore_index=True) for parts in frames)
            contents[origin] = Content(cells, moments, shapes, list(chain.from_iterable(labels)))
        return contents

    element_indices = _select_elements(schema, sum(map(len, sources.values())))
    read_arrays = partial(_read_arrays, schema, element_indices)
    if "collation" not in schema:
        return read_sources(read_arrays)
    contents = read_sources(_read_items)
    has_text = any(part["type"] == "json" for part in schema["collation"]["item_format"]["parts"])
    if has_text or pd.concat(content.shapes for content in contents.values()).nunique().max() > 1:
        return contents
    # Items of one shape have the same columns with and without a `collate_fn`.
    arrays = read_sources(read_arrays)
    return {origin: arrays[origin]._replace(shapes=contents[origin].shapes) for origin in sources}


def _select_elements(schema: TensorSchema, n_rows: int) -> Array:
    width = count_row_elements(schema)
    fits_in_table = width <= LIMITS["columns"] - _RESERVED_COLUMNS and width * n_rows <= _MAX_CELLS
    if width <= _SAMPLED_ELEMENTS or fits_in_table:
        return np.arange(width)
    return np.linspace(0, width, _SAMPLED_ELEMENTS + 2)[1:-1].astype(int)


def _read_arrays(schema: TensorSchema, element_indices: Array, rows: TensorRows, indices: Array) -> Content:
    parts, labels = rows.take_with_labels(indices)
    if "collation" in schema:
        parts = {name: np.stack(list(items)) for name, items in parts.items()}
    parts = conform_tensors(schema, parts)
    flat = _flatten_parts(parts)
    cells = _build_cells(flat[:, element_indices], element_indices)
    if len(element_indices) < flat.shape[1]:
        cells = _append_hashes(cells, [hashlib.sha256(row.data).digest() for row in flat])
    return Content(cells, compute_cosine_moments(parts), pd.DataFrame(), labels)


def _read_items(rows: TensorRows, indices: Array) -> Content:
    """Represent each item by a hash, and by the leading elements of each part, which are padded with zeros."""
    parts, labels = rows.take_with_labels(indices)
    leading = np.zeros((len(indices), len(parts), _LEADING_ELEMENTS), np.float32)
    digests, shapes = [], []
    for position, item in enumerate(list_items(parts)):
        shapes.append([size for array in item.values() for size in array.shape])
        digest = hashlib.sha256(repr(shapes[-1]).encode())
        for part_index, array in enumerate(item.values()):
            values = array.astype(np.float32).ravel()
            leading[position, part_index, : len(values)] = values[:_LEADING_ELEMENTS]
            digest.update(array.astype(np.float64).tobytes())
        digests.append(digest.digest())
    cells = _build_cells(leading.reshape(len(indices), -1), np.arange(math.prod(leading.shape[1:])))
    return Content(_append_hashes(cells, digests), pd.DataFrame(), pd.DataFrame(shapes), labels)


def _build_cells(values: Array, element_indices: Array) -> pd.DataFrame:
    return pd.DataFrame(values, columns=[f"x{index}" for index in element_indices], copy=False)


def _append_hashes(cells: pd.DataFrame, digests: list[bytes]) -> pd.DataFrame:
    hashes = np.frombuffer(b"".join(digest[:8] for digest in digests), np.uint32).reshape(-1, 2)
    return pd.concat([cells, pd.DataFrame(hashes, columns=["content_a", "content_b"])], axis=1)


def _flatten_parts(parts: NamedArrays) -> Array:
    arrays = [array.reshape(len(array), -1) for array in parts.values()]
    flat = np.hstack(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])
    return flat.astype(np.float32) if flat.dtype == np.float16 else flat


def compute_cosine_moments(parts: NamedArrays) -> pd.DataFrame:
    """Return the lowest cosine coefficients of each row's mean profile along each axis, as `[row, coefficient]`.

    Resizing an image or resampling a signal hardly changes them. Short axes, such as channels, are only averaged.
    """
    moments = {}
    for part_index, array in enumerate(parts.values()):
        axes = range(1, array.ndim) if array[0].size >= _MIN_ROW_ELEMENTS else range(0)
        for axis_index, axis in enumerate(axis for axis in axes if array.shape[axis] > _FREQUENCY_COUNT):
            angles = np.pi * (np.arange(array.shape[axis]) + 0.5) / array.shape[axis]
            with np.errstate(invalid="ignore", over="ignore"):
                profiles = array.mean(axis=tuple(other for other in axes if other != axis), dtype=np.float32)
                for frequency in range(_FREQUENCY_COUNT):
                    moments[f"moment {part_index}.{axis_index}.{frequency}"] = profiles @ np.cos(frequency * angles)
    return pd.DataFrame(moments, dtype=np.float32)
