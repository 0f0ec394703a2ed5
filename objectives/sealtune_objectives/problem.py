"""The inputs of a learner, which are development rows only. There is no field for test rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.schema import TableSchema

if TYPE_CHECKING:
    import pandas as pd

TENSOR_DIRECTORY = "inputs"
"""The subdirectory of a learner's directory to which tensor rows are written before `prepare_inputs` is called."""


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
