"""The data and settings that a worker needs to train a user's network."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.datasets.stored_rows import Rows
from sealtune_objectives.datasets.tensor_inputs import CollatedRows
from sealtune_objectives.inference.model import MemberKind, Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import NamedArrays
from sealtune_objectives.module.builder import Builder
from sealtune_objectives.problem import Problem
from sealtune_objectives.training.config import TrainingConfig

_MAX_ELEMENTS_PER_CHUNK = 4_000_000
_EXAMPLE_ROW_COUNT = 5


@dataclass(frozen=True)
class Task:
    problem: Problem
    builder: Builder
    config: TrainingConfig
    training_rows: list[Rows]
    """One entry per fold, because target encodings differ between folds."""
    validation_rows: Rows
    grad_clip: float | None = None
    collated: CollatedRows | None = None
    """Set if there is a `collate_fn`. The other rows are then its items."""
    allow_pickle: bool = False
    """Whether the pickle of a network with a `collate_fn` may refer to data."""

    def iter_model_inputs(self, indices: Array) -> Iterator[NamedArrays]:
        """Yield the rows at `indices`, which must fit in memory, in the batches that the stored model would get."""
        if self.collated:
            return self.collated.iter_batches(indices)
        return iter([self.validation_rows.take(indices)])

    def load_examples(self) -> NamedArrays:
        """Return a batch of a few training rows. With `collate_fn`, they are copies of one row."""
        rows = self.problem.folds[0].train
        return next(self.iter_model_inputs(np.resize(rows[:1] if self.collated else rows, _EXAMPLE_ROW_COUNT)))

    def list_row_chunks(self) -> list[Array]:
        """Return the indices of all rows, in chunks that are small enough to read at once."""
        row_count = len(self.problem.labels)
        chunk_size = max(_MAX_ELEMENTS_PER_CHUNK // self.builder.row_element_count, 1)
        return np.split(np.arange(row_count), range(chunk_size, row_count, chunk_size))


@dataclass(frozen=True)
class EncodedRows:
    """Encoded table rows, with the target encodings of `fold_index` if it is set, or else the out-of-fold ones."""

    encoded: EncodedProblem
    fold_index: int | None = None

    def take(self, indices: Array) -> NamedArrays:
        features = self.encoded.features[indices]
        targets = self.encoded.target_encodings
        if targets and self.fold_index is not None:
            features[:, targets.columns] = targets.values[self.fold_index, indices]
        return {"0": features}


class ExportedNetwork(NamedTuple):
    kind: MemberKind
    parameters: Parameters
    pickled_model: bytes
    """The user's module for `load_models`."""


class NetworkReport(NamedTuple):
    max_parameter_count: int
    ignored_names: tuple[str, ...]
    """The searched hyperparameters that have no effect."""
    output_count: int
