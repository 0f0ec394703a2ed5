"""The built-in network as a learner, and its choice of slot count, precision and compilation. It runs without torch."""

from dataclasses import asdict
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.datasets.stored_rows import ArrayInputs, Inputs
from sealtune_objectives.learner import (
    FoldModel,
    Preflight,
    Preprocessing,
    Runner,
    Trainer,
    TrainerFactory,
    TrialModels,
)
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan, choose_epochs_per_round
from sealtune_objectives.problem import Problem, TrainingConfig

DEFAULT_HIDDEN_SIZES = (96, 64)
_TYPICAL_EPOCHS = 16
# An uncompiled step on one core, per network: a fixed cost, a cost per activation and one per multiplication.
_STEP_SECONDS, _ACTIVATION_SECONDS, _PRODUCT_SECONDS = 250e-6, 5e-9, 3e-11
_MIN_SECONDS_FOR_COMPILING = 1000
_MIN_CPU_SLOTS = 10
_MIN_ACTIVATIONS_PER_STEP, _MAX_ACTIVATIONS_PER_STEP = 135_000, 1_000_000
# With fewer networks per slot, slots are empty for too large a fraction of the study.
_NETWORKS_PER_SLOT, _HOLDOUT_NETWORKS_PER_SLOT = 12, 6
_MAX_CPU_SLOTS, _MAX_GPU_SLOTS = 16, 256
_MIN_ACTIVATIONS_FOR_BFLOAT16 = 16_384  # on small products, converting costs as much as it saves


def prepare_inputs(inputs: Inputs, problem: Problem, directory: Path) -> Preprocessing:
    # This imports pandas, which a worker does not need.
    from sealtune_objectives.datasets.encoding import prepare_encoded_array, prepare_encoded_table

    if isinstance(inputs, ArrayInputs):
        return prepare_encoded_array(inputs, directory)
    return prepare_encoded_table(inputs, problem, directory, with_ramps=False)  # the network embeds numbers itself


class MlpLearner:
    workers_per_gpu = 1

    def __init__(self, problem: Problem, directory: Path, config: TrainingConfig, embeds_numbers: bool = True) -> None:
        self.problem = problem
        self._embeds_numbers = embeds_numbers
        self._directory = directory
        self._config = config

    def run_preflight_check(self, run: Runner, is_minimal: bool = False) -> Preflight:
        return Preflight(asdict(self._config) | {"optimiser": "muon", "embedding_size": self._basis.embedding_size})

    def estimate_job_seconds(self) -> float:
        return estimate_network_seconds(self._encoded, self._basis)

    def plan_execution(self, device: DeviceInfo, job_count: float, max_concurrent_jobs: int) -> ExecutionPlan:
        return plan_execution(self._encoded, self._basis, device, job_count, max_concurrent_jobs)

    def make_trainer_factory(self) -> TrainerFactory:
        return partial(_start_trainer, self._encoded, self._basis)

    def export_models(self, trial: TrialModels, run: Runner) -> list[FoldModel]:
        return trial.models

    @cached_property
    def _encoded(self) -> EncodedProblem:
        return EncodedProblem.open(self._directory, self.problem, self._config)

    @cached_property
    def _basis(self) -> Basis:
        return Basis.fit(self._encoded, self._embeds_numbers)


def _start_trainer(problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> Trainer:
    from sealtune_objectives.mlp.trainer import BatchedTrainer

    return BatchedTrainer(problem, basis, _MAX_CPU_SLOTS, plan, seed)


def estimate_network_seconds(problem: EncodedProblem, basis: Basis) -> float:
    """Estimate the time to train one network on one CPU core."""
    return min(_TYPICAL_EPOCHS, problem.config.max_epochs) * _estimate_epoch_seconds(problem, basis)


def plan_execution(
    problem: EncodedProblem, basis: Basis, device: DeviceInfo, job_count: float, max_concurrent_jobs: int
) -> ExecutionPlan:
    seconds = job_count * estimate_network_seconds(problem, basis)
    if device.device != "cpu":
        slots = max(1, min(_count_gpu_slots(problem, basis, device), _MAX_GPU_SLOTS, max_concurrent_jobs))
        compiled = device.can_compile and seconds > _MIN_SECONDS_FOR_COMPILING
        return ExecutionPlan(device.device, slots, compiled, device.has_bfloat16)

    activations = _count_activations(problem, basis) * problem.config.batch_size
    target_slots = max(
        int(job_count / (_NETWORKS_PER_SLOT if len(problem.folds) > 1 else _HOLDOUT_NETWORKS_PER_SLOT)),
        _MIN_CPU_SLOTS,
        _MIN_ACTIVATIONS_PER_STEP // activations,
    )
    slots = min(target_slots, max(_MAX_ACTIVATIONS_PER_STEP // activations, 2), _MAX_CPU_SLOTS, max_concurrent_jobs)
    bfloat16 = device.has_bfloat16 and activations >= _MIN_ACTIVATIONS_FOR_BFLOAT16
    return ExecutionPlan(
        "cpu", slots, False, bfloat16, choose_epochs_per_round(slots * _estimate_epoch_seconds(problem, basis))
    )


def _count_gpu_slots(problem: EncodedProblem, basis: Basis, device: DeviceInfo) -> int:
    rows = max(len(fold.train) + 8 * len(fold.validation) * problem.n_outputs for fold in problem.folds)
    slot_bytes = 4 * (12 * _count_weights(problem, basis) + 12 * _count_activations(problem, basis) * 4096 + 2 * rows)
    input_bytes = problem.features.nbytes
    if problem.target_encodings:
        input_bytes += problem.target_encodings.values.nbytes
    return (device.memory_bytes // 2 - input_bytes) // slot_bytes


def _estimate_epoch_seconds(problem: EncodedProblem, basis: Basis) -> float:
    per_row = _ACTIVATION_SECONDS * _count_activations(problem, basis) + _PRODUCT_SECONDS * _count_weights(
        problem, basis
    )
    return problem.steps_per_epoch * (_STEP_SECONDS + per_row * problem.config.batch_size)


def _count_activations(problem: EncodedProblem, basis: Basis) -> int:
    """Count activations per row. A basis function counts as a quarter, since it has no norm and no gradient."""
    return sum(problem.config.hidden) + basis.scale.size // 4


def _count_weights(problem: EncodedProblem, basis: Basis) -> int:
    widths = (basis.n_inputs, *problem.config.hidden, problem.n_outputs)
    return sum(n_in * n_out for n_in, n_out in pairwise(widths))
