"""The `train` and `validation` arguments of a fit function."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from sealtune_objectives.datasets.stored_rows import RowsDataset
from sealtune_objectives.datasets.tensor_inputs import CollatedRows, TensorInputs
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.raw_columns import convert_to_matrix
from sealtune_objectives.inference.tensors import iter_chunks, unflatten_inputs

if TYPE_CHECKING:
    from sealtune_objectives.function.fit_context import FitContext

_MAX_EXAMPLE_ROWS = 32


@dataclass
class FoldData:
    """The training or the validation rows of one fold."""

    inputs: Any
    """A DataFrame of the feature columns with the user's index, the arrays, or a Dataset of `(inputs, label)`."""
    labels: Array
    """Class indices in `range(n_classes)`. With two classes, class 1 is the positive class."""
    seed: int
    device: str
    _context: "FitContext | None" = field(repr=False)
    """None in a pickled copy, such as one that a callback of the returned model holds."""
    _metric_prefix: str = field(repr=False)
    was_matrix_accessed: bool = False

    @property
    def matrix(self) -> Array:
        """The inputs as a float32 matrix. A model that is fitted on it receives the same format for prediction."""
        self.was_matrix_accessed = True
        return convert_to_matrix(self.inputs)

    @property
    def checkpoint_directory(self) -> Path:
        """A directory for this fold of this trial alone. It survives a kill, and is removed when the fold ends."""
        if self._context is None:
            raise RuntimeError("A pickled `train` has no `checkpoint_directory`. Read it in the fit function.")
        return self._context.open_checkpoint_directory()

    def report(self, *, epoch: float | None = None, **values: float) -> None:
        """Append one epoch to the curves, and end the fit function if its trial has been pruned.

        `validation.report(loss=...)` is logged as `epoch/val_loss`. With `epoch`, the values replace those of that
        epoch and later ones, which a function repeats if it resumes from an older checkpoint.
        """
        metrics = {f"{self._metric_prefix}_{name}": float(value) for name, value in values.items()}
        if self._context:
            self._context.record_report(metrics, None if epoch is None else float(epoch))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_context": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FoldData":
        """Return this object, so that a cloned estimator's callback still reports to the trial."""
        return self


class InputSource(Protocol):
    """A study's development rows."""

    @property
    def collated(self) -> CollatedRows | None:
        return None

    def get_fit_inputs(self, indices: Array, labels: Array, is_training: bool) -> Any: ...

    def iter_predict_inputs(self, indices: Array) -> Iterator[Any]:
        """Yield the inputs of the rows at `indices`, in chunks."""

    def load_example(self, indices: Array) -> Any:
        """Return the inputs of at least two of the rows at `indices`, as one batch."""
        return next(self.iter_predict_inputs(indices[[0, 0]] if self.collated else indices[:_MAX_EXAMPLE_ROWS]))

    def argsort_rows(self, indices: Array) -> Array:
        """Return the order of `indices` in which `iter_predict_inputs` yields the fewest chunks."""
        return self.collated.argsort_shapes(indices) if self.collated else np.arange(len(indices))


@dataclass(frozen=True)
class TableSource(InputSource):
    frame: pd.DataFrame
    """Its index is that of the user's data. Prediction does not pass it on, since new rows need not have it."""

    def get_fit_inputs(self, indices: Array, labels: Array, is_training: bool) -> Any:
        return self.frame.take(indices)

    def iter_predict_inputs(self, indices: Array) -> Iterator[Any]:
        yield self.frame.take(indices).reset_index(drop=True)


@dataclass(frozen=True)
class TensorSource(InputSource):
    tensors: TensorInputs

    @property
    def collated(self) -> CollatedRows | None:
        return self.tensors.collated

    def get_fit_inputs(self, indices: Array, labels: Array, is_training: bool) -> Any:
        schema = self.tensors.schema
        rows = self.tensors.training if is_training else self.tensors.validation
        if schema["from_dataset"]:
            return RowsDataset(schema, rows, indices, labels)
        return unflatten_inputs(schema["structure"], rows.take(indices))

    def iter_predict_inputs(self, indices: Array) -> Iterator[Any]:
        schema, collated = self.tensors.schema, self.tensors.collated
        batches = (
            collated.iter_batches(indices)
            if collated
            else map(self.tensors.validation.take, iter_chunks(schema, indices))
        )
        return (unflatten_inputs(schema["structure"], parts) for parts in batches)
