"""Runs the search without the guard, storage or tracking, for a caller that holds its own test rows."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from optuna.trial import FrozenTrial

from sealtune.data.table import Table
from sealtune.errors import SealtuneError
from sealtune.execution.local_cluster import LocalCluster
from sealtune.settings import Settings
from sealtune.splits.development import split_without_test
from sealtune.splits.splitter import SplitOptions
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.search_state import SearchState
from sealtune.storage.trials import is_feasible
from sealtune.tuning.dispatcher import Dispatcher
from sealtune.tuning.inputs import prepare_learner
from sealtune.tuning.optimizer import build_search_options
from sealtune.tuning.scheduler import ScheduledTrial, Scheduler
from sealtune_objectives.inference.model import DecisionRule, Model, Schema
from sealtune_objectives.inference.predictor import Predictor
from sealtune_objectives.learner import FoldModel


def tune_unsealed(table: Table, settings: Settings, functions: FunctionRegistry) -> tuple[Predictor, FrozenTrial]:
    """Tune the built-in network on all rows of `table`, and return the best trial's predictor and record."""
    best: ScheduledTrial | None = None

    def keep_best_trial(trial: ScheduledTrial) -> None:
        nonlocal best
        if best is None or _rank_trial(trial) > _rank_trial(best):
            best = trial

    cluster = LocalCluster(settings.device, settings.workers)
    with tempfile.TemporaryDirectory() as temp_directory, closing(cluster):
        development = split_without_test(table, SplitOptions.model_validate(settings, from_attributes=True))
        learner, preprocessing = prepare_learner(development, table, settings, Path(temp_directory), functions)
        options = build_search_options(settings, learner.problem, functions)
        scheduler = Scheduler(learner.problem, options, SearchState(), keep_best_trial)
        Dispatcher(learner, scheduler, cluster).run(should_stop=lambda: False)
    assert best is not None
    finished = best.to_finished_trial(learner.problem)
    if finished.record.value is None:
        raise SealtuneError(f"Every trial failed. The first: {finished.record.user_attrs['failure']}")
    if not is_feasible(finished.record):
        raise SealtuneError("No trial satisfies the constraints of `space`.")
    schema = Schema(preprocessing.input_kind, preprocessing.input_schema, table.classes)
    members = preprocessing.build_members(map(_cast_to_float64, finished.fold_models))
    return Predictor(Model(schema, members, DecisionRule(finished.outputs.offsets.tolist()))), finished.record


def _rank_trial(trial: ScheduledTrial) -> tuple[bool, bool, float]:
    return trial.value is not None, is_feasible(trial.record), trial.value or 0


def _cast_to_float64(model: FoldModel) -> FoldModel:
    """Cast the weights. In float32 a row's output depends on its index in the batch, which scikit-learn forbids."""
    tensors = {
        name: array.astype(np.float64) if array.dtype.kind == "f" else array
        for name, array in model.parameters.tensors.items()
    }
    return FoldModel(model.kind, replace(model.parameters, tensors=tensors))
