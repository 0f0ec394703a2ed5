"""A user's `nn.Module` as a learner."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from sealtune_objectives.atomic_write import write_atomic
from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.datasets.encoding import prepare_encoded_table
from sealtune_objectives.datasets.loaders import AugmentedRows
from sealtune_objectives.datasets.stored_rows import ArrayInputs, Inputs, Rows
from sealtune_objectives.datasets.tensor_inputs import TensorInputs, prepare_tensors
from sealtune_objectives.inference.model import MemberKind, Parameters
from sealtune_objectives.inference.network import Array
from sealtune_objectives.learner import (
    FoldModel,
    Learner,
    LoadFunctions,
    Params,
    Preflight,
    Preprocessing,
    Runner,
    Trainer,
    TrainerFactory,
    TrialModels,
)
from sealtune_objectives.module.task import Builder, EncodedRows, LoopSettings, Task
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.problem import Fold, LearnerError, Problem, TrainingConfig
from sealtune_objectives.serialization.pickled_models import decode_pickle, encode_pickle, get_pickle_path

_SECONDS_PER_STEP, _SECONDS_PER_ELEMENT, _TYPICAL_EPOCHS = 2e-3, 5e-8, 35
_OUTPUT_COUNT_FILE = "output_count"
_PREFLIGHT_ROW_COUNT = 16
_LARGE_ROW_ELEMENTS, _LARGE_ROW_BATCH_SIZE = 10_000, 64
# A GPU finishes a small network's kernels faster than one Python process can launch them.
_SMALL_NETWORK_PARAMETERS, _SMALL_NETWORKS_PER_GPU = 2_000_000, 4
_MAX_GRAPH_SLOTS = 30  # torch has 32 streams for each device, and further ones alias them
_MAX_RESIDENT_CPU_BYTES, _MAX_RESIDENT_GPU_FRACTION, _MAX_GRAPH_MEMORY_FRACTION = 64 << 20, 1 / 8, 1 / 2


@dataclass(frozen=True)
class ModuleOptions:
    config: TrainingConfig
    study_directory: Path
    """Where exported networks are kept. The rows of a refit may be in another directory."""
    has_default_batch_size: bool
    standard_param_names: tuple[str, ...]
    """`build` receives all other params as keyword arguments."""
    preflight_params: list[Params]
    """The variants of the network that the preflight check builds."""
    capture_functions: Callable[[], LoadFunctions]
    """Called only for training and exporting, so that a finished study opens without the user's code."""
    choose_device: Callable[[Learner], DeviceInfo]
    """Returns the device that the search will train on."""
    start_process: Callable[[], AbstractContextManager[Runner]]
    """Starts the process that checks CUDA graphs."""
    augmented_rows: AugmentedRows | None = None
    function_names: tuple[str, ...] = ()
    """The function settings that the user set."""
    load_collate_fn: Callable[[], Parameters | None] = lambda: None
    allow_pickle: bool = False
    loop: LoopSettings = LoopSettings()  # noqa: RUF009 - it is immutable
    checks_schedule: bool = False
    """Whether to refuse a schedule that seems to be meant for epochs."""
    cuda_graphs: bool = False
    searched_values: Mapping[str, Collection[Any]] = field(default_factory=dict)
    """The bounds or choices of each searched hyperparameter that only the user's code can apply."""


def prepare_inputs(inputs: Inputs, problem: Problem, directory: Path) -> Preprocessing:
    if isinstance(inputs, ArrayInputs):
        return prepare_tensors(inputs)
    return prepare_encoded_table(inputs, problem, directory, with_ramps=True)


class ModuleLearner:
    def __init__(self, problem: Problem, directory: Path, preprocessing: Preprocessing, options: ModuleOptions) -> None:
        self.problem = problem
        self.workers_per_gpu = 1
        self._directory = directory
        self._preprocessing = preprocessing
        self._options = options
        self._graph_job_bytes: int | None = None
        """The GPU memory of one job, if concurrent CUDA graphs passed their check."""
        self._graph_failure: str | None = None

    def run_preflight_check(self, run: Runner, is_minimal: bool = False) -> Preflight:
        """Take each variant through a training step, export, storage and loading, with the code that a trial uses."""
        task, options = self._task, self._options
        steps = self._list_preflight_steps(self._select_preflight_rows())
        variants = options.preflight_params[:1] if is_minimal else options.preflight_params
        searched_values = {} if is_minimal else options.searched_values
        report = run(_check_network, os.getpid(), steps, variants, searched_values, options.checks_schedule)
        if isinstance(report, str):
            raise LearnerError(f"The network cannot be used: {report}")
        parameter_count, ignored_names, output_count = report
        if "loss" in options.function_names and not task.builder.stored_output_count:
            write_atomic(self._directory / _OUTPUT_COUNT_FILE, str(output_count).encode())
        if parameter_count <= _SMALL_NETWORK_PARAMETERS and task.builder.row_element_count <= _LARGE_ROW_ELEMENTS:
            self.workers_per_gpu = _SMALL_NETWORKS_PER_GPU
            if self._options.cuda_graphs:  # a large network keeps the GPU busy without them
                self._check_graphs()
        return Preflight(asdict(task.config), ignored_names)

    def estimate_job_seconds(self) -> float:
        return min(_TYPICAL_EPOCHS, self._task.config.max_epochs) * self._epoch_seconds

    def plan_execution(self, device: DeviceInfo, job_count: float, max_concurrent_jobs: int) -> ExecutionPlan:
        plan = self._plan_eager_execution(device)
        if plan.device == "cpu":
            return plan
        if self._graph_failure:
            return plan.without_graphs(self._graph_failure)
        if self._graph_job_bytes is None or not plan.has_resident_rows:
            return plan
        fitting_count = int(device.memory_bytes * _MAX_GRAPH_MEMORY_FRACTION) // self._graph_job_bytes
        slot_count = max(min(_MAX_GRAPH_SLOTS, max_concurrent_jobs, fitting_count), 1)
        return replace(plan, slots=slot_count, cuda_graphs=True)

    def make_trainer_factory(self) -> TrainerFactory:
        return partial(_start_trainer, self._task)

    def export_models(self, trial: TrialModels, run: Runner) -> list[FoldModel]:
        """Attach the network's structure, which holds no weights itself, to the weights of each model that lacks it.

        The structure is cached on disk, so that the digest is stable and later commands do not need the user's code.
        """
        kind: MemberKind
        directory = self._options.study_directory
        graph_path, pickle_path = (directory / "programs" / f"{trial.key}.{suffix}" for suffix in ("pt2", "json"))
        if not (graph_path.exists() or pickle_path.exists()):
            exported = run(_export_trial, self._task, trial._replace(models=trial.models[:1]))
            if isinstance(exported, str):
                raise LearnerError(
                    f"With the present `network`, trial {trial.key} does not reproduce its validation predictions: "
                    f"{exported}. If the network was edited, undo that or select another trial. Otherwise keep all its "
                    f"state in parameters and buffers, and tune under a new `name`."
                )
            kind, structure, pickled_model = exported
            write_atomic(get_pickle_path(directory, structure.payload), pickled_model)
            if kind == "torch_export":
                write_atomic(graph_path, structure.payload)
            else:
                write_atomic(pickle_path, encode_pickle(structure).encode())
        kind = "torch_export" if graph_path.exists() else "pickled_module"
        if kind == "torch_export":
            structure = Parameters(payload=graph_path.read_bytes(), options={"packages": ["torch"]})
        else:
            structure = decode_pickle(pickle_path.read_text())
        return [
            model if model.parameters.payload else FoldModel(kind, replace(structure, tensors=model.parameters.tensors))
            for model in trial.models
        ]

    def _plan_eager_execution(self, device: DeviceInfo) -> ExecutionPlan:
        is_cpu = device.device == "cpu"
        max_bytes = _MAX_RESIDENT_CPU_BYTES if is_cpu else device.memory_bytes * _MAX_RESIDENT_GPU_FRACTION
        return ExecutionPlan(
            device.device,
            slots=1,
            bfloat16=self._options.loop.bfloat16,
            has_resident_rows=self._count_resident_bytes() <= max_bytes,
        )

    def _count_resident_bytes(self) -> float:
        """Return the size of the rows in a device's memory, or infinity if each batch must be loaded anew."""
        if self._options.augmented_rows or "collate_fn" in self._options.function_names:
            return math.inf
        copy_count = len(set(map(id, [self._task.validation_rows, *self._task.training_rows])))
        return (
            copy_count
            * len(self.problem.labels)
            * sum(array[0].nbytes for array in self._task.load_examples().values())
        )

    def _check_graphs(self) -> None:
        plan = self._plan_eager_execution(self._options.choose_device(self))
        if plan.device == "cpu":
            return
        result: int | str = "the rows cannot stay in the GPU's memory"
        if plan.has_resident_rows:
            try:
                with self._options.start_process() as run:
                    result = run(_check_graphs, self._task, plan, self._options.preflight_params)
            except Exception:  # the check returns its own errors
                result = "the process that checked them exited"
        if isinstance(result, str):
            self._graph_failure = result
        else:
            self._graph_job_bytes, self.workers_per_gpu = result, 1

    def _select_preflight_rows(self) -> Array:
        """Return a few development rows, including the shortest and longest items, and a row that is not finite."""
        task = self._task
        rows = np.resize(self.problem.folds[0].train, _PREFLIGHT_ROW_COUNT)
        if task.collated:
            return np.append(rows, task.collated.items.find_extreme_items())
        for chunk in task.list_row_chunks():
            for array in task.validation_rows.take(chunk).values():
                is_finite = np.isfinite(array).reshape(len(chunk), -1).all(axis=1)
                if not is_finite.all():
                    return np.append(rows[:-1], chunk[is_finite.argmin()])
        return rows

    def _list_preflight_steps(self, rows: Array) -> list[tuple[Task, ExecutionPlan]]:
        """Return tasks with one small fold, which validates on `rows`.

        The first trains on the CPU, on stored rows, so that its outputs depend on the params alone. If the search
        trains on another device or rereads the user's Dataset, a second does so with one full batch.
        """
        task = self._task
        first = replace(task.with_small_fold(Fold(rows, rows)), training_rows=[task.validation_rows])
        steps = [(first, ExecutionPlan("cpu", slots=1, bfloat16=task.loop.bfloat16))]
        plan = self._plan_eager_execution(self._options.choose_device(self))
        if plan.device != "cpu" or self._options.augmented_rows:
            steps.append((task.with_small_fold(Fold(self.problem.folds[0].train, rows)), plan))
        return steps

    @cached_property
    def _task(self) -> Task:
        options, problem = self._options, self.problem
        config = options.config
        output_count_path = self._directory / _OUTPUT_COUNT_FILE
        make_builder = partial(
            Builder,
            options.capture_functions(),
            n_classes=problem.n_classes,
            function_names=options.function_names,
            standard_param_names=options.standard_param_names,
            stored_output_count=int(output_count_path.read_text()) if output_count_path.exists() else None,
        )
        training_rows: list[Rows]
        collated = None
        if self._preprocessing.input_kind == "tensors":
            tensors = TensorInputs.open(
                self._directory, self._preprocessing, options.augmented_rows, options.load_collate_fn()
            )
            validation_rows = tensors.validation
            training_rows = [tensors.training] * len(problem.folds)
            shapes = {part["name"]: tuple(part["shape"]) for part in tensors.schema["parts"]}
            collated = tensors.collated
            variable_axes = collated.variable_axes if collated else {}
            builder = make_builder(tensors.schema["structure"], shapes, variable_axes=variable_axes)
            is_dataset = tensors.schema["from_dataset"]
        else:
            encoded = EncodedProblem.open(self._directory, problem, config)
            validation_rows = EncodedRows(encoded)
            training_rows = [
                EncodedRows(encoded, fold_index) if encoded.target_encodings else validation_rows
                for fold_index in range(len(problem.folds))
            ]
            builder = make_builder("tensor", {"0": encoded.features.shape[1:]})
            is_dataset = False
        if options.has_default_batch_size and (is_dataset or builder.row_element_count > _LARGE_ROW_ELEMENTS):
            config = replace(config, batch_size=min(config.batch_size, _LARGE_ROW_BATCH_SIZE))
        return Task(
            problem, builder, config, training_rows, validation_rows, options.loop, collated, options.allow_pickle
        )

    @property
    def _epoch_seconds(self) -> float:
        task = self._task
        seconds_per_row = (
            _SECONDS_PER_STEP / task.config.batch_size + task.builder.row_element_count * _SECONDS_PER_ELEMENT
        )
        return self.problem.n_training_rows * seconds_per_row


# The functions below run in a worker, so that only the worker imports torch.
def _check_network(driver_pid: int, *arguments: Any) -> Any:
    from sealtune_objectives.module.preflight import check_network

    return check_network(os.getpid() != driver_pid, *arguments)


def _export_trial(task: Task, trial: TrialModels) -> Any:
    from sealtune_objectives.module.export import export_trial

    return export_trial(task, trial)


def _check_graphs(*arguments: Any) -> int | str:
    from sealtune_objectives.module.graph_check import check_graphs

    return check_graphs(*arguments)


def _start_trainer(task: Task, plan: ExecutionPlan, seed: int) -> Trainer:
    from sealtune_objectives.module.concurrent import ConcurrentTrainer
    from sealtune_objectives.module.training import start_eager_trainer

    return ConcurrentTrainer(task, plan) if plan.cuda_graphs else start_eager_trainer(task, plan)
