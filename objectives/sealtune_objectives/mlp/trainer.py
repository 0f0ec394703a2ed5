"""The training loop: each queued job takes a free slot, and releases it when it stops."""

import gc
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial

import torch

from sealtune_objectives.datasets.encoded_problem import EncodedProblem
from sealtune_objectives.learner import EpochReport, FoldResult, Job
from sealtune_objectives.mlp.basis import Basis
from sealtune_objectives.mlp.batched_networks import BatchedNetworks
from sealtune_objectives.mlp.compiling import CompilationError
from sealtune_objectives.mlp.planning import MAX_CPU_SLOTS
from sealtune_objectives.mlp.step_check import StepMismatchError, check_step
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.training.early_stopping import CURVE_NAMES, RunningJob


class BatchedTrainer:
    def __init__(self, problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> None:
        self._networks = _create_networks(problem, basis, plan, seed)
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


def _create_networks(problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> BatchedNetworks:
    while True:
        try:
            return _create_checked_networks(problem, basis, plan, seed)
        except (torch.OutOfMemoryError, CompilationError, StepMismatchError) as error:
            plan = _choose_fallback(plan, error)
        gc.collect()
        torch.cuda.empty_cache()


def _create_checked_networks(problem: EncodedProblem, basis: Basis, plan: ExecutionPlan, seed: int) -> BatchedNetworks:
    networks = BatchedNetworks(problem, basis, plan, seed)
    if plan.compiled or plan.device != "cpu":
        check_step(networks)
    return networks


def _choose_fallback(plan: ExecutionPlan, error: Exception) -> ExecutionPlan:
    is_too_large = isinstance(error, torch.OutOfMemoryError)
    if is_too_large and plan.slots > 1:
        return replace(plan, slots=plan.slots // 2)
    if plan.compiled and not is_too_large:
        return replace(plan, compiled=False, fallback_reason=f"compiling failed: {error}")
    if plan.device == "cpu":
        raise error
    cause = "it has too little memory for a single network" if is_too_large else str(error)
    return ExecutionPlan(
        "cpu", min(plan.slots, MAX_CPU_SLOTS), fallback_reason=f"{plan.device} cannot be used: {cause}"
    )
