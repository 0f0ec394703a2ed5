"""The inputs of a learner: its settings and the development rows. There is no field for test rows."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import TableSchema

if TYPE_CHECKING:
    import pandas as pd

TENSOR_DIRECTORY = "inputs"
"""The subdirectory of a learner's directory to which tensor rows are written before `prepare_inputs` is called."""
RAW_DIRECTORY = "raw_inputs"
"""With an encoder: its inputs. `TENSOR_DIRECTORY` then holds its outputs."""


class LearnerError(ValueError):
    """The user's code or settings give a model that cannot be trained or exported."""


@dataclass(frozen=True)
class Fold:
    """The indices of one fold's training and validation rows."""

    train: Array
    validation: Array

    @property
    def is_in_sample(self) -> bool:
        """Whether it also trains on its validation rows, as a refit does."""
        return self.validation[0] in self.train


@dataclass(frozen=True)
class Problem:
    """The labels and folds of the development rows. With two classes, class 1 is the positive class."""

    labels: Array
    n_classes: int
    clusters: Array
    """The cluster id of each row. Rows that depend on each other share an id."""
    folds: tuple[Fold, ...]
    weights: Array | None = field(default=None, kw_only=True)
    """The user's weight of each row, or None if all rows count alike."""

    def compute_loss_weights(self, fold_index: int) -> Array | None:
        """Return `weights` with a mean of 1 in the fold's training rows, so that their unit has no effect."""
        if self.weights is None:
            return None
        return np.asarray(self.weights / self.weights[self.folds[fold_index].train].mean(), np.float32)

    def check_weights(self) -> None:
        for index, fold in enumerate(self.folds if self.weights is not None else ()):
            assert self.weights is not None
            totals = np.bincount(self.labels[fold.train], self.weights[fold.train], self.n_classes)
            if not (totals.all() and self.weights[fold.validation].any()):
                raise LearnerError(
                    f"In fold {index}, `weight` is zero for all training rows of a class, or for all validation rows."
                )

    @property
    def n_outputs(self) -> int:
        return 1 if self.n_classes == 2 else self.n_classes

    @property
    def n_training_rows(self) -> int:
        """The training row count of the largest fold."""
        return max(len(fold.train) for fold in self.folds)


@dataclass(frozen=True)
class TableInputs:
    frame: "pd.DataFrame"
    schema: TableSchema
    """The feature columns of `frame`."""
    text_columns: frozenset[str] = frozenset()
    """The category columns that a fit function receives as text."""
    row_labels: "pd.Index | None" = None
    """Each row's index label in the user's data, which a fit function receives as the index."""
    fitted_config: Any = None
    """The config of a preprocessor to apply, instead of fitting a new one."""


DecayForm = Literal["l2", "decoupled"]


@dataclass(frozen=True)
class TrainingConfig:
    hidden: tuple[int, ...]
    batch_size: int
    max_epochs: int
    decay_form: DecayForm = "l2"


def choose_batch_size(requested: int | None, training_row_count: int) -> int:
    default = 1024 if training_row_count > 100_000 else 256 if training_row_count > 2_000 else 128
    return min(requested or default, training_row_count)
