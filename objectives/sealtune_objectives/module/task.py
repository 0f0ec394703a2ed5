"""The data, the settings and the user's code that a worker needs to train a user's network."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.datasets.stored_rows import Rows
from sealtune_objectives.datasets.tensor_inputs import CollatedRows
from sealtune_objectives.inference.model import MemberKind, Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.inference.tensors import NamedArrays, Structure, unflatten_inputs
from sealtune_objectives.learner import Job, LoadFunctions, Params
from sealtune_objectives.problem import Fold, Problem, TrainingConfig

_MAX_ELEMENTS_PER_CHUNK = 4_000_000
_EXAMPLE_ROW_COUNT = 5


@dataclass(frozen=True)
class Builder:
    load_functions: LoadFunctions
    """Returns `network` and the other functions that the user set. Each job and each check needs its own copy."""
    structure: Structure
    shapes: dict[str, tuple[int, ...]]
    """The shape of one row, by input name."""
    n_classes: int
    standard_param_names: tuple[str, ...] = ()
    function_names: Collection[str] = ()
    """The function settings that the user set."""
    variable_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The axes of `shapes` whose size differs between rows. They are None in `input_shape`."""
    stored_output_count: int | None = None
    """`n_outputs` as the study's preflight check found it, so that an export does not need `loss`."""

    @cached_property
    def n_outputs(self) -> int:
        if self.n_classes > 2:
            return self.n_classes
        if "loss" not in self.function_names:
            return 1
        if self.stored_output_count:
            return self.stored_output_count
        from sealtune_objectives.module.recipe import count_binary_outputs  # imports torch

        return count_binary_outputs(self.load_functions()["loss"])

    @property
    def input_shape(self) -> Any:
        shapes = {
            name: tuple(None if axis in self.variable_axes.get(name, ()) else size for axis, size in enumerate(shape))
            for name, shape in self.shapes.items()
        }
        return unflatten_inputs(self.structure, shapes)

    @property
    def row_element_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def build(self, function: Callable[..., Any], params: Params) -> Any:
        keywords = self._get_keywords(params)
        if "optimizer" in self.function_names:  # a hyperparameter that `function` does not name is the optimizer's
            parameters = inspect.signature(function).parameters
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                keywords = {name: value for name, value in keywords.items() if name in parameters}
        return function(*self._get_arguments(params), **keywords)

    def describe(self, params: Params) -> str:
        keywords = [f"{name}={value!r}" for name, value in self._get_keywords(params).items()]
        return f"build({', '.join([*map(repr, self._get_arguments(params)), *keywords])})"

    def _get_arguments(self, params: Params) -> tuple[Any, ...]:
        return self.input_shape, self.n_outputs, params["dropout"], params["norm"]

    def _get_keywords(self, params: Params) -> dict[str, Any]:
        return {name: value for name, value in params.items() if name not in self.standard_param_names}


class LoopSettings(NamedTuple):
    grad_clip: float | None = None
    steps_scheduler_by_epoch: bool = False
    bfloat16: bool = False
    """Whether the forward pass runs under autocast."""


@dataclass(frozen=True)
class Task:
    problem: Problem
    builder: Builder
    config: TrainingConfig
    training_rows: list[Rows]
    """One entry per fold, because target encodings differ between folds."""
    validation_rows: Rows
    loop: LoopSettings = LoopSettings()  # noqa: RUF009 - it is immutable
    collated: CollatedRows | None = None
    """Set if there is a `collate_fn`. The other rows are then its items."""
    allow_pickle: bool = False
    """Whether the pickle of a network with a `collate_fn` may refer to data."""
    schedule_row_count: int | None = None
    """The training rows that the schedule is meant for, if a check has replaced the fold with a smaller one."""

    def get_batch_size(self, params: Params) -> int:
        return min(int(params.get("batch_size", self.config.batch_size)), self.problem.n_training_rows)

    def count_batches(self, job: Job) -> int:
        """Return the number of batches in one epoch of `job`."""
        return math.ceil(len(self.problem.folds[job.fold].train) / self.get_batch_size(job.params))

    def count_scheduler_steps(self, job: Job) -> int:
        if self.loop.steps_scheduler_by_epoch:
            return self.config.max_epochs
        row_count = self.schedule_row_count or len(self.problem.folds[job.fold].train)
        return self.config.max_epochs * math.ceil(row_count / int(job.params.get("batch_size", self.config.batch_size)))

    def with_small_fold(self, fold: Fold) -> "Task":
        """Return a task for a check, which trains on `fold` alone but has the schedule of a real fold."""
        weights = None if self.problem.weights is None else np.ones_like(self.problem.weights)  # its rows may have none
        problem = replace(self.problem, folds=(fold,), weights=weights)
        return replace(self, problem=problem, schedule_row_count=self.problem.n_training_rows)

    def iter_model_inputs(self, indices: Array) -> Iterator[NamedArrays]:
        """Yield the rows at `indices`, which must fit in memory, in the batches that the stored model would get."""
        if self.collated:
            return self.collated.iter_batches(indices)
        return iter([self.validation_rows.take(indices)])

    def load_examples(self) -> NamedArrays:
        """Return a batch of a few training rows. With `collate_fn`, they are copies of one row."""
        rows = self.problem.folds[0].train
        return next(self.iter_model_inputs(np.resize(rows[:1] if self.collated else rows, _EXAMPLE_ROW_COUNT)))

    def list_row_chunks(self) -> list[Array]:
        """Return the indices of all rows, in chunks that are small enough to read at once."""
        row_count = len(self.problem.labels)
        chunk_size = max(_MAX_ELEMENTS_PER_CHUNK // self.builder.row_element_count, 1)
        return np.split(np.arange(row_count), range(chunk_size, row_count, chunk_size))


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


class ExportedNetwork(NamedTuple):
    kind: MemberKind
    parameters: Parameters
    pickled_model: bytes
    """The user's module for `load_models`."""


class NetworkReport(NamedTuple):
    max_parameter_count: int
    ignored_names: tuple[str, ...]
    """The searched hyperparameters that have no effect."""
    output_count: int
