"""The built-in network as a learner."""

from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.learner import FoldModel, Params, Preflight, Preprocessing, Runner, Trainer, TrainerFactory
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.planning import estimate_network_seconds, plan_execution
from sealtune_objectives.planning import DeviceInfo, ExecutionPlan
from sealtune_objectives.problem import ArrayInputs, Inputs, Problem
from sealtune_objectives.training.config import TrainingConfig

DEFAULT_HIDDEN_SIZES = (96, 64)


def prepare_inputs(inputs: Inputs, problem: Problem, directory: Path) -> Preprocessing:
    # This imports pandas, which a worker does not need.
    from sealtune_objectives.datasets.encoding import prepare_encoded_array, prepare_encoded_table

    if isinstance(inputs, ArrayInputs):
        return prepare_encoded_array(inputs, directory)
    return prepare_encoded_table(inputs, problem, directory, with_ramps=False)  # the network embeds numbers itself


class MlpLearner:
    workers_per_gpu = 1

    def __init__(self, problem: Problem, directory: Path, config: TrainingConfig) -> None:
        self.problem = problem
        self._directory = directory
        self._config = config

    def run_preflight_check(self, run: Runner) -> Preflight:
        return Preflight(asdict(self._config) | {"optimiser": "muon", "embedding_size": self._basis.embedding_size}, [])

    def estimate_job_seconds(self) -> float:
        return estimate_network_seconds(self._encoded, self._basis)

    def plan_execution(self, device: DeviceInfo, job_count: float, max_concurrent_jobs: int) -> ExecutionPlan:
        return plan_execution(self._encoded, self._basis, device, job_count, max_concurrent_jobs)

    def make_trainer_factory(self) -> TrainerFactory:
        return partial(_start_trainer, self._encoded, self._basis)

    def export_models(self, trial: int, params: Params, fold_models: list[FoldModel], run: Runner) -> list[FoldModel]:
        return fold_models

    @cached_property
    def _encoded(self) -> EncodedProblem:
        return EncodedProblem.open(self._directory, self.problem, self._config)

    @cached_property
    def _basis(self) -> Basis:
        return Basis.fit(self._encoded)


def _start_trainer(problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> Trainer:
    from sealtune_objectives.mlp.trainer import BatchedTrainer

    return BatchedTrainer(problem, basis, plan, seed)
