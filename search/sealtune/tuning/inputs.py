"""Loads the user's data as a `Table`, and prepares a learner from its development rows."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from sealtune.data.arrays import TensorTable, is_tensor_data, load_arrays, resolve_standardise
from sealtune.data.labels import has_binary_labels
from sealtune.data.roles import find_text_columns
from sealtune.data.table import Origin, Table, load_table
from sealtune.execution.cluster import Cluster
from sealtune.settings import Settings
from sealtune.splits.development import DevelopmentSplit
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.study_store import StudyStore
from sealtune.tuning.encoder import prepare_encoder
from sealtune.tuning.learners import make_learner, prepare_inputs, translate_learner_errors
from sealtune.tuning.progress import Reporter
from sealtune_objectives.datasets.loaders import AugmentedRows, LoaderPool, read_seeded
from sealtune_objectives.datasets.stored_rows import ArrayInputs, IndexedRows, Inputs, StoredRows
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.reading import read_rows
from sealtune_objectives.inference.schema import ColumnKind
from sealtune_objectives.learner import Learner, Preprocessing
from sealtune_objectives.problem import TENSOR_DIRECTORY, Problem, TableInputs


def group_by_origin(sources: list[Any]) -> dict[Origin, Any]:
    """`sources` holds the main, validation and test data, each None if not given."""
    return {origin: source for origin, source in zip(Origin, sources, strict=True) if source is not None}


def load_sources(sources: list[Any], settings: Settings) -> tuple[Table, Settings]:
    provided = group_by_origin(sources)
    if is_tensor_data(sources[0]):
        return load_arrays(provided, settings)
    standardise = resolve_standardise(settings, is_single_array=True) if settings.encoder else None
    return load_table(provided, settings.model_copy(update={"standardise": standardise}))


def load_study_sources(study: StudyStore, sources: list[Any], settings: Settings) -> tuple[Table, Settings]:
    """Like `load_sources`, but a stored study keeps its positive class unless `positive` is set."""
    if settings.positive is not None or not (study.exists() and has_binary_labels(study.manifest.classes)):
        return load_sources(sources, settings)
    table, settings = load_sources(sources, settings.model_copy(update={"positive": study.manifest.class_names[1]}))
    return table, settings.model_copy(update={"positive": study.manifest.settings.positive})


def build_table_inputs(table: Table, features: dict[str, ColumnKind], development: pd.DataFrame) -> TableInputs:
    """Read `development` with `read_rows`, as prediction does, so that both parse values identically."""
    schema = table.build_schema(features, development)
    frame = read_rows(schema, development)
    return TableInputs(frame, schema, find_text_columns(frame, schema))


def get_augmented_rows(table: Table, positions: Array) -> IndexedRows | None:
    return table.augmented.subset(positions) if isinstance(table, TensorTable) and table.augmented else None


def start_loaders(rows: IndexedRows | None, settings: Settings, cleanup: ExitStack) -> AugmentedRows | None:
    """Let workers read `rows`, and no other items of the Dataset, until `cleanup` closes."""
    if rows is None:
        return None
    read = partial(read_seeded, rows.take)
    if settings.workers == 0 and not rows.loader_count:
        return AugmentedRows(read, prefetch_count=0)
    call = cleanup.enter_context(closing(LoaderPool(read, rows.loader_count))).call
    if settings.ray:
        from sealtune.execution.ray_cluster import relay_to_driver

        call = relay_to_driver(call)
    return AugmentedRows(call, prefetch_count=rows.loader_count + 1)


def prepare_learner(
    development: DevelopmentSplit,
    table: Table,
    settings: Settings,
    directory: Path,
    functions: FunctionRegistry,
    cluster: Cluster | None = None,
    augmented_rows: AugmentedRows | None = None,
    reporter: Reporter | None = None,
) -> tuple[Learner, Preprocessing]:
    folds = tuple(development.folds)
    problem = Problem(development.labels, len(table.classes), development.clusters, folds, weights=development.weights)
    source: IndexedRows | TableInputs
    if isinstance(table, TensorTable):
        source = table.tensors.subset(development.positions)
    else:
        source = build_table_inputs(table, development.features, development.frame)
        source = replace(source, row_labels=table.index[development.positions])
    with translate_learner_errors():
        problem.check_weights()
        if settings.encoder:
            prepare_encoder(source, settings, directory, functions, reporter or Reporter())
        elif isinstance(source, IndexedRows):
            StoredRows.write(directory / TENSOR_DIRECTORY, source)
    inputs: Inputs
    if isinstance(source, TableInputs) and not settings.encoder:
        inputs = source
    else:
        inputs = ArrayInputs(StoredRows(directory / TENSOR_DIRECTORY), bool(settings.standardise))
    preprocessing = prepare_inputs(settings, inputs, problem, directory)
    learner = make_learner(
        settings, problem, directory, preprocessing, functions, augmented_rows, cluster, is_new_study=True
    )
    return learner, preprocessing
