"""The rows that a refit trains on: the development rows and, for a final fit, the spent test rows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sealtune.data.roles import find_text_columns
from sealtune.data.table import check_weights
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.encoder import encode_spent_rows
from sealtune.tuning.learners import translate_learner_errors
from sealtune.tuning.progress import Reporter
from sealtune_objectives.datasets.stored_rows import ArrayInputs, IndexedRows, Inputs, StoredRows
from sealtune_objectives.inference.cells import convert_to_floats
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.tensors import TensorRows
from sealtune_objectives.problem import TENSOR_DIRECTORY, Problem, TableInputs


@dataclass(frozen=True)
class TrainingRows:
    problem: Problem
    frame: pd.DataFrame
    """Its index holds the rows' positions in the study's full table."""
    row_labels: pd.Index | None
    directory: Path
    """Holds the rows in `TENSOR_DIRECTORY`, if the learner takes tensors."""

    @classmethod
    def from_study(cls, study: StudyStore) -> "TrainingRows":
        return cls(study.problem, study.load_development_frame(), study.load_row_labels(), study.path)

    @property
    def positions(self) -> Array:
        return np.asarray(self.frame.index)

    def add_spent_rows(self, study: StudyStore, directory: Path, device: str, reporter: Reporter) -> "TrainingRows":
        """Return these rows followed by the study's test rows. Tensors are written to `directory`."""
        from sealtune.guard.evaluation import load_spent_rows  # imports MLflow

        spent, settings = load_spent_rows(study), study.manifest.settings
        frame, weights = pd.concat([self.frame, spent.frame]), None
        if settings.weight:
            check_weights(frame[settings.weight])
            weights = convert_to_floats(frame[settings.weight])
        labels = np.concatenate([self.problem.labels, spent.labels])
        clusters = np.concatenate([self.problem.clusters, self.problem.clusters.max() + 1 + spent.clusters])
        tensors: tuple[Any, Array] | None = spent.tensors
        if settings.encoder:
            with translate_learner_errors():
                features = encode_spent_rows(study, spent, device, directory, reporter)
            tensors = TensorRows(features), np.arange(len(features))
        if tensors:
            stored = StoredRows(study.path / TENSOR_DIRECTORY)
            all_rows = IndexedRows.from_sources(stored.schema, [(stored, np.arange(len(stored))), tensors])
            StoredRows.write(directory / TENSOR_DIRECTORY, all_rows)
        row_labels = None if self.row_labels is None else self.row_labels.append(spent.row_labels)
        problem = replace(self.problem, labels=labels, clusters=clusters, weights=weights)
        return TrainingRows(problem, frame, row_labels, directory)

    def load_inputs(self, study: StudyStore, is_standardized: bool, fitted_config: Any) -> Inputs:
        preprocessing = study.load_preprocessing()
        if preprocessing.input_kind == "tensors":
            return ArrayInputs(StoredRows(self.directory / TENSOR_DIRECTORY), is_standardized, fitted_config)
        schema = preprocessing.input_schema
        frame = read_rows(schema, self.frame)
        return TableInputs(frame, schema, find_text_columns(frame, schema), self.row_labels, fitted_config)
