"""Sends jobs to workers and collects results, in a fixed rotation so that the search does not depend on timing.

Epoch reports are shown as they arrive. A fit function's also reach the scheduler then, because it cannot wait its turn.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from queue import SimpleQueue

from sealtune.errors import InputError, SealtuneError
from sealtune.execution.cluster import Cluster, WorkerHandle, WorkerLostError
from sealtune.tuning.scheduler import Scheduler
from sealtune_objectives.learner import EpochReport, FoldResult, Job, Learner, TrackedRun
from sealtune_objectives.planning import ExecutionPlan, WorkloadEstimate

# Rounds that are queued for each worker, so that it does not wait while the driver samples or logs.
_QUEUED_ROUND_COUNT = 3
_MAX_CONSECUTIVE_CRASHES, _MAX_EXITS_PER_JOB = 5, 2
_JOBS_PER_BUSY_CORE = 2

_Round = Future[list[EpochReport | FoldResult]]


class _ListenerError(BaseException):
    """Wraps an exception of the driver, so that an in-process fit function's `except Exception` misses it."""


class _BrokenDeviceError(Exception):
    """A worker is alive, but must be replaced because its CUDA context is unusable."""


@dataclass
class _WorkerState:
    handle: WorkerHandle
    plan: ExecutionPlan
    seed: int
    rounds: deque[_Round] = field(default_factory=deque)
    jobs: list[Job] = field(default_factory=list)
    unsent_jobs: list[Job] = field(default_factory=list)
    """The part of `jobs` that is sent with the next round."""

    @property
    def capacity(self) -> int:
        """The number of jobs to assign. It exceeds the slot count, so that a freed slot is refilled at once."""
        return self.plan.slots + math.ceil(self.plan.slots / 4)

    @property
    def is_underused(self) -> bool:
        """Whether a speculative job costs nothing: a GPU computes empty slots too, and a CPU core may be idle."""
        return self.plan.device != "cpu" or len(self.jobs) < min(self.plan.slots, _JOBS_PER_BUSY_CORE)


class Dispatcher:
    def __init__(
        self, learner: Learner, scheduler: Scheduler, cluster: Cluster, log_info: Callable[[str], None] = lambda _: None
    ) -> None:
        self._scheduler = scheduler
        self._cluster = cluster
        self._log_info = log_info
        self._logged_fallbacks: set[str] = set()
        self._crash_count = 0
        self._exit_counts = Counter[tuple[int, int]]()
        self._get_run: Callable[[int], TrackedRun | None] = lambda _: None
        self._on_epoch: Callable[[EpochReport], None] = lambda _: None
        self._arrivals = SimpleQueue[_Round | list[EpochReport]]()
        self._arrived_rounds: set[_Round] = set()
        seconds = scheduler.expected_job_count * learner.estimate_job_seconds()
        workload = WorkloadEstimate(seconds, scheduler.max_concurrent_jobs, learner.workers_per_gpu)
        devices = cluster.allocate_devices(workload, log_info)
        job_count = scheduler.expected_job_count / len(devices)
        max_concurrent_jobs = math.ceil(scheduler.max_concurrent_jobs / len(devices))
        self._trainer_factory = cluster.share_trainer_factory(learner.make_trainer_factory())
        self._workers = []
        for index, device in enumerate(devices):
            plan = learner.plan_execution(device, job_count, max_concurrent_jobs)
            self._workers.append(_WorkerState(cluster.start_worker(), plan, scheduler.seed + index))
        self._update_pruning()

    @property
    def plans(self) -> list[ExecutionPlan]:
        return [worker.plan for worker in self._workers]

    @property
    def first_worker(self) -> WorkerHandle:
        return self._workers[0].handle

    def run(
        self,
        should_stop: Callable[[], bool],
        on_epoch: Callable[[EpochReport], None] = lambda _: None,
        get_run: Callable[[int], TrackedRun | None] = lambda _: None,
    ) -> None:
        """Run the search. `on_epoch` may receive a report more than once. `get_run` takes a trial's number."""
        self._get_run = get_run
        self._on_epoch = on_epoch
        self._load_trainers(self._workers.copy())
        while not self._scheduler.is_done and not should_stop():
            for worker in self._workers.copy():
                try:
                    self._run_round(worker)
                except _BrokenDeviceError:
                    self._replace_worker(worker)
                except WorkerLostError:
                    self._record_worker_exit(worker)
                    self._replace_worker(worker)

    def _load_trainers(self, workers: list[_WorkerState]) -> None:
        futures = [worker.handle.call("load", self._trainer_factory, worker.plan, worker.seed) for worker in workers]
        for worker, future in zip(workers, futures, strict=True):
            try:
                actual_plan = future.result()
            except WorkerLostError:
                if worker.plan.cuda_graphs:
                    worker.plan = worker.plan.without_graphs("a worker exited")
                self._replace_worker(worker)
            else:
                self._check_fallback(actual_plan, worker.plan)
                worker.plan = actual_plan
                self._update_pruning()
                is_in_process = worker.handle.is_in_process
                worker.handle.set_report_listener(self._receive_in_process if is_in_process else self._arrivals.put)

    def _update_pruning(self) -> None:
        """Turn pruning off while GPUs train all folds at once, because it would only discard finished ones."""
        gpu_slot_count = sum(plan.slots for plan in self.plans if plan.device != "cpu")
        self._scheduler.set_default_pruning(gpu_slot_count < self._scheduler.max_concurrent_jobs)

    def _check_fallback(self, actual: ExecutionPlan, requested: ExecutionPlan) -> None:
        reason = actual.fallback_reason
        if actual.device != requested.device and self._cluster.device != "auto":
            raise InputError(f"{reason}. Choose another `device`, or `device='auto'`.")
        if reason and reason not in self._logged_fallbacks:
            self._logged_fallbacks.add(reason)
            self._log_info(
                f"Warning: training is slower, on {actual.device} and uncompiled, because {reason.rstrip('.')}."
            )

    def _run_round(self, worker: _WorkerState) -> None:
        if len(worker.rounds) == _QUEUED_ROUND_COUNT:
            self._record_round(worker, self._wait_for_round(worker))
        cancelled = self._find_cancelled_trials(worker)
        worker.jobs = [job for job in worker.jobs if job.trial not in cancelled]
        self._assign_jobs()
        new_jobs = [job for job in worker.unsent_jobs if job.trial not in cancelled]
        worker.unsent_jobs = []
        worker.rounds.append(worker.handle.call("advance", new_jobs, worker.plan.epochs_per_round, cancelled))
        worker.rounds[-1].add_done_callback(self._arrivals.put)
        worker.rounds[-1].add_done_callback(self._save_round)

    def _save_round(self, finished: _Round) -> None:
        """Save finished folds at once, because a round may be recorded only after a long round of another worker."""
        if finished.exception() is None:
            self._scheduler.save_results(finished.result())

    def _wait_for_round(self, worker: _WorkerState) -> list[EpochReport | FoldResult]:
        """Return the events of the oldest round of `worker`, and meanwhile receive the reports of all workers."""
        awaited = worker.rounds.popleft()
        if worker.handle.is_in_process:
            try:
                awaited.result()
            except _ListenerError as error:
                raise error.args[0] from None
        while awaited not in self._arrived_rounds:
            arrival = self._arrivals.get()
            if isinstance(arrival, list):
                self._receive_reports(arrival)
                continue
            self._arrived_rounds.add(arrival)
            if arrival.exception() is None:
                self._receive_reports([event for event in arrival.result() if isinstance(event, EpochReport)])
        self._arrived_rounds.remove(awaited)
        if worker.plan.cuda_graphs and (failure := awaited.exception()):
            worker.plan = worker.plan.without_graphs(str(failure).strip().rpartition("\n")[2] or repr(failure))
            raise _BrokenDeviceError  # a failed capture can leave the worker's CUDA context unusable
        return awaited.result()

    def _receive_in_process(self, reports: list[EpochReport]) -> None:
        try:
            self._receive_reports(reports)
        except Exception as error:
            raise _ListenerError(error) from None

    def _receive_reports(self, reports: list[EpochReport]) -> None:
        for report in reports:
            if self._scheduler.is_running(report.job.trial):
                self._on_epoch(report)
                if self._workers[0].plan.trains_whole_jobs:
                    self._scheduler.record_epoch(report)
        self._stop_fit_functions()

    def _record_round(self, worker: _WorkerState, events: list[EpochReport | FoldResult]) -> None:
        for event in events:
            if isinstance(event, EpochReport):
                self._scheduler.record_epoch(event)
            else:
                worker.jobs = [job for job in worker.jobs if job != event.job]
                self._scheduler.record_results([event])
                self._crash_count = 0
                if event.has_broken_device:
                    raise _BrokenDeviceError
        self._stop_fit_functions()

    def _stop_fit_functions(self) -> None:
        """Cancel the running fit functions of ended trials. Their rounds are still collected, in the same order."""
        for worker in self._workers:
            if worker.plan.trains_whole_jobs and (cancelled := self._find_cancelled_trials(worker)):
                worker.handle.cancel_trials(cancelled)

    def _find_cancelled_trials(self, worker: _WorkerState) -> set[int]:
        return {job.trial for job in worker.jobs if not self._scheduler.is_running(job.trial)}

    def _assign_jobs(self) -> None:
        """Assign each job to the worker with the fewest, because every round waits for the busiest worker."""
        while available := [worker for worker in self._workers if len(worker.jobs) < worker.capacity]:
            worker = min(available, key=lambda worker: len(worker.jobs))
            job = self._scheduler.get_next_job(speculative=worker.is_underused)
            if job is None:
                break
            if worker.plan.logs_to_mlflow:
                job = replace(job, run=self._get_run(job.trial))
            worker.jobs.append(job)
            worker.unsent_jobs.append(job)

    def _record_worker_exit(self, worker: _WorkerState) -> None:
        """Count a worker's exit against its running job, and fail the trial at `_MAX_EXITS_PER_JOB` exits."""
        if worker.plan.slots > 1 or len(worker.jobs) == len(worker.unsent_jobs):
            return
        job = worker.jobs[0]  # a single slot trains its jobs in order
        self._exit_counts[job.trial, job.fold] += 1
        if self._exit_counts[job.trial, job.fold] >= _MAX_EXITS_PER_JOB:
            failure = "Its worker process exited twice while training it, which usually means too little memory."
            self._record_round(worker, [FoldResult(job, failure=failure)])

    def _replace_worker(self, worker: _WorkerState) -> None:
        """Requeue the jobs of a worker that exited, and start another unless too many have exited in a row."""
        self._scheduler.requeue_jobs(worker.jobs)
        worker.handle.close()
        self._crash_count += 1
        can_restart = self._crash_count < _MAX_CONSECUTIVE_CRASHES + len(self._workers)
        handle = self._cluster.restart_worker() if can_restart else None
        if handle:
            worker.handle = handle
            worker.jobs, worker.unsent_jobs = [], []
            worker.rounds.clear()
            self._load_trainers([worker])
        else:
            self._workers.remove(worker)
        if not self._workers:
            raise SealtuneError(
                f"{self._crash_count} consecutive worker processes exited, which usually means that they ran out of "
                f"memory. Completed trials are saved. Run the same command again with fewer `workers`."
            )
