"""A fit function as a learner."""

import base64
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from sealtune_objectives.atomic_write import open_atomic, write_atomic
from sealtune_objectives.datasets.loaders import AugmentedRows
from sealtune_objectives.datasets.stored_rows import ArrayInputs, Inputs
from sealtune_objectives.datasets.tensor_inputs import TensorInputs, prepare_tensors
from sealtune_objectives.function.fitting import FoldFitter
from sealtune_objectives.function.fold_data import InputSource, TableSource, TensorSource
from sealtune_objectives.function.preflight import CheckingTrainer, PreflightResult, run_preflight_check
from sealtune_objectives.inference.cells import factorize_levels
from sealtune_objectives.inference.model import Parameters, Preprocessor
from sealtune_objectives.inference.raw_columns import RawColumn, RawSchema, build_feature_frame
from sealtune_objectives.learner import (
    FoldModel,
    Job,
    LoadFunctions,
    Params,
    Preflight,
    Preprocessing,
    Runner,
    TrainerFactory,
    TrialModels,
)
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.problem import Problem, TableInputs
from sealtune_objectives.serialization.fitted_models import PICKLE_KEY
from sealtune_objectives.serialization.pickled_models import get_pickle_path

_FEATURE_FILE, _SLOW_FIT_FILE = "columns.parquet", "slow_fit.json"
_SECONDS_PER_ROW, _MIN_JOB_SECONDS = 5e-5, 0.2


@dataclass(frozen=True)
class FitOptions:
    capture_functions: Callable[[], LoadFunctions]
    """Called only for training, so that a finished study opens without the user's code."""
    default_params: Params
    allow_pickle: bool = False
    device: str = "cpu"
    """The user's `device` setting."""
    stores_models: bool = True
    augmented_rows: AugmentedRows | None = None
    load_collate_fn: Callable[[], Parameters | None] = lambda: None


def prepare_inputs(inputs: Inputs, problem: Problem, directory: Path) -> Preprocessing:
    if isinstance(inputs, ArrayInputs):
        return prepare_tensors(inputs)
    config = inputs.fitted_config or fit_levels(inputs)
    frame = build_feature_frame(config, inputs.frame)
    if (labels := inputs.row_labels) is not None:
        has_mixed_types = labels.inferred_type.startswith("mixed") and labels.nlevels == 1
        frame = frame.set_axis(labels.astype("str") if has_mixed_types else labels)  # Parquet requires one dtype
    with open_atomic(directory / _FEATURE_FILE) as file:
        frame.to_parquet(file)
    return Preprocessing("table", inputs.schema, Preprocessor("feature_frame", config))


class FunctionLearner:
    def __init__(self, problem: Problem, directory: Path, preprocessing: Preprocessing, options: FitOptions) -> None:
        self.problem = problem
        self.workers_per_gpu = 0
        self._directory = directory
        self._preprocessing = preprocessing
        self._options = options
        self._check: PreflightResult | None = None

    def run_preflight_check(self, run: Runner, is_minimal: bool = False) -> Preflight:
        """Fit and check one model. A function that an earlier run found slow is not called."""
        path = self._directory / _SLOW_FIT_FILE
        if path.exists():
            self._check = PreflightResult(is_pending=True, **json.loads(path.read_bytes()))
        else:
            job = Job(0, 0, self._options.default_params, 0)
            self._check = run(run_preflight_check, self._fitter, job, self._options.device, os.getpid())
            self._check.raise_if_failed()
            if self._check.is_slow:
                write_atomic(path, json.dumps({"can_use_gpu": self._check.can_use_gpu}).encode())
        self.workers_per_gpu = 1 if self._check.can_use_gpu else 0
        return Preflight({})

    def estimate_job_seconds(self) -> float:
        return _MIN_JOB_SECONDS + self.problem.n_training_rows * _SECONDS_PER_ROW

    def plan_execution(self, device: DeviceInfo, job_count: float, max_concurrent_jobs: int) -> ExecutionPlan:
        logs_to_mlflow = bool(self._check and self._check.uses_mlflow)
        return ExecutionPlan(device.device, slots=1, trains_whole_jobs=True, logs_to_mlflow=logs_to_mlflow)

    def make_trainer_factory(self) -> TrainerFactory:
        if self._check and self._check.is_pending:
            return partial(CheckingTrainer, self._fitter, os.getpid())
        return self._fitter.start_trainer

    def export_models(self, trial: TrialModels, run: Runner) -> list[FoldModel]:
        exported = []
        for kind, parameters in trial.models:
            options, path = dict(parameters.options), get_pickle_path(self._directory, parameters.payload)
            if (content := options.pop(PICKLE_KEY, None)) and not path.exists():
                write_atomic(path, base64.b64decode(content))
            exported.append(FoldModel(kind, replace(parameters, options=options)))
        return exported

    @cached_property
    def _fitter(self) -> FoldFitter:
        options = self._options
        source: InputSource
        if self._preprocessing.input_kind == "tensors":
            collate_fn = options.load_collate_fn()
            source = TensorSource(
                TensorInputs.open(self._directory, self._preprocessing, options.augmented_rows, collate_fn)
            )
        else:
            source = TableSource(pd.read_parquet(self._directory / _FEATURE_FILE))
        return FoldFitter(
            options.capture_functions(), self.problem, source, options.allow_pickle, options.stores_models
        )


def fit_levels(inputs: TableInputs) -> RawSchema:
    """Return the columns of `inputs`, with the levels of each category column that is not free text."""
    columns = [RawColumn(name=column["name"], kind=column["kind"]) for column in inputs.schema["columns"]]
    for column in columns:
        if column["kind"] != "category" or column["name"] in inputs.text_columns:
            continue
        cells = inputs.frame[column["name"]]
        codes, keys = factorize_levels(cells)
        unique_codes, first_rows = np.unique(codes, return_index=True)
        spellings = cells.iloc[first_rows[unique_codes >= 0]].astype("str")
        order = np.argsort(spellings.to_numpy())
        column["levels"] = [keys[index] for index in order]
        column["spellings"] = spellings.iloc[order].tolist()
    return RawSchema(columns=columns)
