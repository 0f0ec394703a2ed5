"""Build the learner of the built-in network directly, without a study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plain_training import MAX_EPOCHS, encode_minority_class, sample_development_indices
from sealtune.settings import Settings
from sealtune.tuning.default_spaces import build_search_space
from sealtune_objectives.learner import Preprocessing
from sealtune_objectives.mlp.learner import DEFAULT_HIDDEN_SIZES, MlpLearner, prepare_inputs
from sealtune_objectives.problem import Fold, Problem, TableInputs, TrainingConfig, choose_batch_size

DEFAULT_SPACE = build_search_space(Settings(target="y"), training_row_count=10_000)


def prepare_learner(
    frame: pd.DataFrame,
    labels: np.ndarray,
    folds: Sequence[Fold],
    directory: Path,
    batch_size: int | None = None,
    hidden: tuple[int, ...] = DEFAULT_HIDDEN_SIZES,
) -> tuple[MlpLearner, Preprocessing]:
    """Encode `frame` into `directory`. Return a binary classification learner and its preprocessing."""
    columns = [{"name": name, "kind": "number" if frame[name].dtype.kind in "biuf" else "category"} for name in frame]
    schema: Any = {"columns": columns, "decimal": None, "date_order": None}
    problem = Problem(labels, 2, np.arange(len(labels)), tuple(folds))
    preprocessing = prepare_inputs(TableInputs(frame, schema), problem, directory)
    config = TrainingConfig(hidden, choose_batch_size(batch_size, problem.n_training_rows), MAX_EPOCHS)
    return MlpLearner(problem, directory, config), preprocessing


def make_table_learner(
    frame: pd.DataFrame,
    target: str,
    n_folds: int,
    directory: Path,
    batch_size: int | None = None,
    hidden: tuple[int, ...] = DEFAULT_HIDDEN_SIZES,
) -> MlpLearner:
    """Return a learner with `n_folds` folds, each of which validates on a fifth of the development rows."""
    rows = frame.iloc[sample_development_indices(len(frame))].reset_index(drop=True)
    labels, fold_indices = encode_minority_class(rows.pop(target)), np.arange(len(rows)) % 5
    folds = [
        Fold(np.flatnonzero(fold_indices != fold_index), np.flatnonzero(fold_indices == fold_index))
        for fold_index in range(n_folds)
    ]
    return prepare_learner(rows, labels, folds, directory, batch_size, hidden)[0]
