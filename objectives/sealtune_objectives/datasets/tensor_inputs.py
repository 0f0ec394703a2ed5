"""Development rows that are tensors, for the learners that take them in their original shapes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sealtune_objectives.datasets.encoding import fit_scaling
from sealtune_objectives.datasets.loaders import AugmentedRows
from sealtune_objectives.datasets.stored_rows import ArrayInputs, Rows, ScaledRows, StoredRows, list_items
from sealtune_objectives.inference.collation import Collator, argsort_shapes, iter_uniform_batches
from sealtune_objectives.inference.model import Parameters, Preprocessor
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import NamedArrays, TensorSchema, iter_chunks
from sealtune_objectives.learner import Preprocessing
from sealtune_objectives.problem import TENSOR_DIRECTORY

_MAX_CACHE_BYTES, _ARRAY_OVERHEAD_BYTES = 128 << 20, 400


def prepare_tensors(inputs: ArrayInputs) -> Preprocessing:
    scaling = (inputs.fitted_config or fit_scaling(inputs.rows)) if inputs.is_standardized else None
    return Preprocessing("tensors", inputs.rows.schema, Preprocessor("tensors", scaling))


class CollatedRows:
    """Stored items as model inputs, each collated alone as in the stored model.

    Validation needs the same rows in every epoch of every trial, so rows are cached up to `_MAX_CACHE_BYTES`.
    """

    def __init__(self, collator: Collator, items: StoredRows) -> None:
        self.collator = collator
        self.items = items
        self._cache: dict[int, NamedArrays] = {}
        self._cache_bytes = 0

    @property
    def variable_axes(self) -> dict[str, list[int]]:
        return {part["name"]: part["variable_axes"] for part in self.collator.schema["parts"]}

    def iter_batches(self, indices: Array) -> Iterator[NamedArrays]:
        """Yield the rows at `indices` in that order. Consecutive rows of equal shapes share a batch."""
        for chunk in iter_chunks(self.collator.schema, indices):
            yield from iter_uniform_batches(self._iter_rows(chunk))

    def argsort_shapes(self, indices: Array) -> Array:
        """Return the order of `indices` in which `iter_batches` gives the fewest batches."""
        chunks = iter_chunks(self.collator.schema, indices)
        return np.array(argsort_shapes(row for chunk in chunks for row in self._iter_rows(chunk)), np.int64)

    def bind_first_item(self) -> Callable[[], NamedArrays]:
        """Return a picklable function that runs the stored `collate_fn` on one item."""
        return partial(self.collator.collate_row, *list_items(self.items.take(np.arange(1))))

    def _iter_rows(self, indices: Array) -> Iterator[NamedArrays]:
        is_cached = [index in self._cache for index in indices.tolist()]
        new_items = iter(() if all(is_cached) else list_items(self.items.take(indices[np.logical_not(is_cached)])))
        for index, is_hit in zip(indices.tolist(), is_cached, strict=True):
            row = self._cache[index] if is_hit else self.collator.collate_row(next(new_items))
            if not is_hit and self._cache_bytes < _MAX_CACHE_BYTES:
                self._cache[index] = {name: array.copy() for name, array in row.items()}  # a view keeps its base alive
                self._cache_bytes += sum(array.nbytes + _ARRAY_OVERHEAD_BYTES for array in row.values())
            yield row


@dataclass(frozen=True)
class TensorInputs:
    schema: TensorSchema
    training: Rows
    validation: Rows
    collated: CollatedRows | None

    @classmethod
    def open(
        cls,
        directory: Path,
        preprocessing: Preprocessing,
        augmented_rows: AugmentedRows | None,
        collate_fn: Parameters | None,
    ) -> "TensorInputs":
        """Open the stored rows. If `augmented_rows` is given, training reads those instead."""
        stored = StoredRows(directory / TENSOR_DIRECTORY)
        schema, rows = preprocessing.input_schema, ScaledRows(preprocessing.preprocessor.config, stored)
        collated = CollatedRows(Collator(schema, collate_fn), stored) if collate_fn else None
        return cls(schema, augmented_rows or rows, rows, collated)
