"""From what the user passed, to a table; and from its development rows, to a prepared learner."""

from pathlib import Path
from typing import Any

import pandas as pd

from sealtune.data.arrays import TensorTable, are_tensors, load_arrays
from sealtune.data.table import Origin, Table, load_table
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit
from sealtune.storage.functions import Functions
from sealtune.storage.learners import learner_errors, make_learner
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.schema import Kind
from sealtune_objectives.learner import Learner
from sealtune_objectives.problem import TENSOR_FOLDER, ArrayInputs, Inputs, Problem, TableInputs
from sealtune_objectives.training.tensor_rows import PickedRows, StoredRows


def by_origin(sources: list[Any]) -> dict[Origin, Any]:
    """`sources` holds the main, validation and test data, each None if not given."""
    return {origin: source for origin, source in zip(Origin, sources, strict=True) if source is not None}


def load_sources(sources: list[Any], settings: Settings) -> tuple[Table, Settings]:
    given = by_origin(sources)
    return load_arrays(given, settings) if are_tensors(sources[0]) else load_table(given, settings)


def table_inputs(table: Table, features: dict[str, Kind], development: pd.DataFrame) -> TableInputs:
    """Training reads its rows through the very function that prediction will."""
    schema = table.schema(features, development)
    return TableInputs(read_rows(schema, development), schema)


def varying_rows(table: Table, positions: Array) -> PickedRows | None:
    return table.tensors.subset(positions) if isinstance(table, TensorTable) and table.varies else None


def prepared_learner(
    development: DevelopmentSplit, table: Table, settings: Settings, folder: Path, functions: Functions
) -> Learner:
    problem = Problem(development.labels, len(table.classes), development.clusters, tuple(development.folds))
    learner = make_learner(settings, problem, folder, functions, varying_rows(table, development.positions))
    inputs: Inputs
    if isinstance(table, TensorTable):
        StoredRows.write(folder / TENSOR_FOLDER, table.tensors.subset(development.positions))
        inputs = ArrayInputs(StoredRows(folder / TENSOR_FOLDER), settings.standardise)
    else:
        inputs = table_inputs(table, development.features, development.frame)
    with learner_errors():
        learner.prepare(inputs)
    return learner
