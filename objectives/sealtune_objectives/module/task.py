"""The data and settings that a worker needs to train a user's network."""

from dataclasses import dataclass

import numpy as np

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.datasets.stored_rows import Rows
from sealtune_objectives.datasets.tensor_inputs import CollatedRows
from sealtune_objectives.inference.network import Array, Weights
from sealtune_objectives.inference.tensors import NamedArrays
from sealtune_objectives.module.builder import Builder
from sealtune_objectives.problem import Problem
from sealtune_objectives.training.config import TrainingConfig

_MAX_ELEMENTS_PER_CHUNK = 4_000_000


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

    def list_row_chunks(self) -> list[Array]:
        """Return the indices of all rows, in chunks that are small enough to read at once."""
        row_count = len(self.problem.labels)
        chunk_size = max(_MAX_ELEMENTS_PER_CHUNK // self.builder.row_element_count, 1)
        return np.split(np.arange(row_count), range(chunk_size, row_count, chunk_size))


@dataclass(frozen=True)
class ExportedNetwork:
    program: bytes
    architecture: str
    """The graph and the parameter shapes as text. A study stores a digest of it, so its form must not change."""
    original: bytes
    """The user's module, pickled without its weights."""


@dataclass(frozen=True)
class PreflightResult:
    """One variant of the network after a training step, with everything that is needed to load it."""

    exported: ExportedNetwork
    weights: Weights
    logits: Array
    """What the trained network computed for the validation rows, before it was stored."""
    tolerance: float
    """The rounding error that its dtypes and its device allow."""
    parameter_count: int
    outputs: list[float]
    """Its outputs during and after a seeded training step on the CPU."""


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
