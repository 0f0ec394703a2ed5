"""The training loop, in which each queued job takes a free slot and releases it when it stops.

A compiled or GPU step is first verified against the eager step on the CPU. If that fails, a slower plan replaces it.
"""

import gc
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.learner import EpochReport, FoldResult, Job
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.batched_networks import BatchedNetworks
from sealtune_objectives.mlp.step import CompilationError
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.training.curves import map_tensors
from sealtune_objectives.training.early_stopping import CURVE_NAMES, RunningJob

_CHECK_NORMS = ("batch", "layer", "none")
_CHECK_PARAMS = {
    "dropout": 0.1,
    "weight_decay": 1e-4,
    "learning_rate": 0.01,
    "class_weight": 2.0,
    "embedding_rate": 1.0,
    "sparsity": 0.01,
    "gate_penalty": 1e-3,
}
# Relative tolerances. On real tables, bfloat16 rounding alone changes an update by up to 0.2.
_LOSS_TOLERANCE, _UPDATE_TOLERANCE = 0.03, 0.5


class BatchedTrainer:
    def __init__(
        self, problem: EncodedProblem, basis: Basis, max_cpu_slots: int, plan: ExecutionPlan, seed: int
    ) -> None:
        """`max_cpu_slots` limits the slots if `plan` fails on a GPU, and training falls back to the CPU."""
        self._networks = _create_networks(problem, basis, max_cpu_slots, plan, seed)
        self.plan = self._networks.plan
        self._max_epochs = problem.config.max_epochs
        self._queued_jobs: deque[Job] = deque()
        self._running_jobs: dict[int, RunningJob] = {}

    def advance(
        self, jobs: Iterable[Job], epochs: int, cancelled: Collection[int] = ()
    ) -> list[EpochReport | FoldResult]:
        self._queued_jobs = deque(job for job in (*self._queued_jobs, *jobs) if job.trial not in cancelled)
        self._running_jobs = {
            slot: running for slot, running in self._running_jobs.items() if running.job.trial not in cancelled
        }
        finished: list[EpochReport | FoldResult] = []
        for _ in range(epochs):
            self._fill_slots()
            if not self._running_jobs:
                break
            finished += self._train_epoch()
        return finished

    def _fill_slots(self) -> None:
        for slot in range(self.plan.slots):
            if self._queued_jobs and slot not in self._running_jobs:
                job = self._queued_jobs.popleft()
                self._networks.load(slot, job)
                self._running_jobs[slot] = RunningJob(job, self._max_epochs)

    def _compact_slots(self) -> None:
        """Move the running jobs to the first slots, sorted by norm, so that the step skips unused slots and norms."""
        slots = sorted(self._running_jobs, key=lambda slot: self._running_jobs[slot].job.params["norm"])
        self._running_jobs = dict(enumerate(self._running_jobs[slot] for slot in slots))
        self._networks.compact_slots(slots, [running.job for running in self._running_jobs.values()])

    def _train_epoch(self) -> list[EpochReport | FoldResult]:
        if self.plan.device == "cpu":
            self._compact_slots()
        metrics = self._networks.train_epoch().tolist()  # the only device synchronization in an epoch
        improved = [slot for slot, running in self._running_jobs.items() if running.record_epoch(metrics[slot])]
        self._networks.slots.save_best_state(improved)
        finished: list[EpochReport | FoldResult] = []
        for slot, running in list(self._running_jobs.items()):
            if result := running.get_result(partial(self._networks.export_best, slot, running.job)):
                finished.append(result)
                del self._running_jobs[slot]
            elif running.job.reports_epochs:
                epoch_metrics = dict(zip(CURVE_NAMES, metrics[slot], strict=True))
                finished.append(EpochReport(running.job, len(running.history) - 1, epoch_metrics))
        return finished


def _create_networks(
    problem: EncodedProblem, basis: Basis, max_cpu_slots: int, plan: ExecutionPlan, seed: int
) -> BatchedNetworks:
    while True:
        try:
            return _create_checked_networks(problem, basis, plan, seed)
        except (torch.OutOfMemoryError, CompilationError, StepMismatchError) as error:
            plan = _choose_fallback(plan, error, max_cpu_slots)
        gc.collect()
        torch.cuda.empty_cache()


def _create_checked_networks(problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> BatchedNetworks:
    networks = BatchedNetworks(problem, basis, plan, seed)
    if plan.compiled or plan.device != "cpu":
        check_step(networks)
    return networks


def _choose_fallback(plan: ExecutionPlan, error: Exception, max_cpu_slots: int) -> ExecutionPlan:
    is_too_large = isinstance(error, torch.OutOfMemoryError)
    if is_too_large and plan.slots > 1:
        return replace(plan, slots=plan.slots // 2)
    if plan.compiled and not is_too_large:
        return replace(plan, compiled=False, fallback_reason=f"compiling failed: {error}")
    if plan.device == "cpu":
        raise error
    cause = "it has too little memory for a single network" if is_too_large else str(error)
    return ExecutionPlan(
        "cpu", min(plan.slots, max_cpu_slots), fallback_reason=f"{plan.device} cannot be used: {cause}"
    )


class StepMismatchError(Exception):
    pass


def check_step(networks: BatchedNetworks) -> None:
    """Run one step and one validation, and raise `StepMismatchError` if the step differs from the eager CPU step.

    The first slots of `networks` are overwritten and remain loaded.
    """
    n_checked, n_folds = min(len(_CHECK_NORMS), networks.plan.slots), len(networks.problem.folds)
    for slot in range(n_checked):
        networks.load(slot, Job(slot, slot % n_folds, _CHECK_PARAMS | {"norm": _CHECK_NORMS[slot]}, seed=slot))
    networks.batches.shuffle()
    call = networks.bind_step(networks.slots.get_slice(0, n_checked))
    actual = call.keywords["state"]
    cpu_arguments = map_tensors(lambda tensor: tensor.to("cpu", copy=True), call.keywords)
    cpu_arguments["constants"] = cpu_arguments["constants"]._replace(compute_dtype=torch.get_default_dtype())
    expected = cpu_arguments["state"]
    initial_parameters = {name: tensor.clone() for name, tensor in expected.parameters.items()}

    call.func(**cpu_arguments)
    networks.step()
    # Shapes are constant, so training cannot run out of memory later if this call succeeds.
    networks.validate()

    _check_close("loss", actual.loss_sum.cpu(), expected.loss_sum, _LOSS_TOLERANCE)
    for name, before in initial_parameters.items():
        updates = actual.parameters[name].cpu() - before, expected.parameters[name] - before
        _check_close(f"update of {name}", *updates, _UPDATE_TOLERANCE)


def _check_close(quantity: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    relative_error = float((actual - expected).norm() / (expected.norm() + 1e-12))
    if not relative_error <= tolerance:
        raise StepMismatchError(
            f"its {quantity} differs from the eager CPU step's by {relative_error:.0%} (tolerance {tolerance:.0%})"
        )
