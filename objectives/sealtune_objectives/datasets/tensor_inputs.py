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


def prepare_tensors(inputs: ArrayInputs) -> Preprocessing:
    scaling = (inputs.fitted_config or fit_scaling(inputs.rows)) if inputs.is_standardized else None
    return Preprocessing("tensors", inputs.rows.schema, Preprocessor("tensors", scaling))


@dataclass(frozen=True)
class CollatedRows:
    """Stored items as model inputs, each collated alone as in the stored model."""

    collator: Collator
    items: StoredRows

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
        return map(self.collator.collate_row, list_items(self.items.take(indices)))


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
