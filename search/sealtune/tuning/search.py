"""Runs a study's remaining trials, and stores its trials and states in order, in a background thread."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from optuna.trial import FrozenTrial

from sealtune.execution.cluster import Cluster, make_runner
from sealtune.storage.search_state import SearchState
from sealtune.storage.trials import TrialStore, is_feasible, is_own_finished_trial
from sealtune.tracking.trial_runs import Publisher
from sealtune.tuning.dispatcher import Dispatcher
from sealtune.tuning.optimizer import SearchOptions
from sealtune.tuning.progress import Reporter
from sealtune.tuning.scheduler import ScheduledTrial, Scheduler
from sealtune_objectives.formatting import format_count
from sealtune_objectives.learner import EpochReport, Learner, Runner
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Problem


def run_search(
    learner: Learner,
    options: SearchOptions,
    trial_store: TrialStore,
    cluster: Cluster,
    deadline: float,
    reporter: Reporter,
    publisher: Publisher[Any],
) -> Runner:
    """Run trials, and return a runner on a worker that is still alive.

    After `deadline` (in `time.monotonic` seconds) the search stops as soon as trial 0 has ended and a trial is
    complete. The next run continues the trials that are still running.
    """
    state = trial_store.load_search_state(options.trial_count)
    stored_trials = list(filter(is_own_finished_trial, state.trials))
    complete_trials = [trial for trial in stored_trials if trial.value is not None]
    best_value = max((trial.value or 0 for trial in complete_trials if is_feasible(trial)), default=None)
    finished_count = len(stored_trials)

    def handle_finished_trial(trial: ScheduledTrial) -> None:
        nonlocal best_value, finished_count
        writer.add_trial(trial)
        finished_count += 1
        if trial.value is not None:
            complete_trials.append(trial.record)
            if is_feasible(trial.record):
                best_value = max(trial.value, best_value or 0)
        progress.show_trials(finished_count, best_value)

    def handle_state(state: SearchState) -> None:
        writer.set_state(state)
        for number in state.progress:
            publisher.start_trial(state.trials[int(number)])

    def handle_epoch(report: EpochReport) -> None:
        publisher.add_epoch(report)
        progress.show_epoch(report)

    def should_stop() -> bool:
        writer.check_writes()
        trial_store.move_displaced_trials(scheduler.optimizer.study)
        return bool(complete_trials) and not scheduler.is_running(0) and time.monotonic() > deadline

    with closing(SearchWriter(trial_store, learner.problem, publisher.add_trial)) as writer:
        scheduler = Scheduler(
            learner.problem, options, state, handle_finished_trial, handle_state, trial_store.checkpoints, reporter.warn
        )
        study = scheduler.optimizer.study
        trial_store.optuna_study.sampler, trial_store.optuna_study.pruner = study.sampler, study.pruner
        trial_store.move_displaced_trials(study)
        scheduler.publish_state()
        if scheduler.is_done:
            return make_runner(cluster.get_probe_worker())
        dispatcher = Dispatcher(learner, scheduler, cluster, reporter.log_info)
        scheduler.set_plans(dispatcher.plans)
        writer.delay = scheduler.save_delay
        for plan, worker_count in Counter(dispatcher.plans).items():
            reporter.log_info(f"Starting {_describe_workers(plan, worker_count)}.")
        with reporter.track_progress(finished_count, options.trial_count, learner.problem.n_classes) as progress:
            dispatcher.run(should_stop, handle_epoch, publisher.open_trial_run)
        scheduler.publish_state()
    trial_store.move_displaced_trials(trial_store.optuna_study)
    if scheduler.is_done and finished_count < options.trial_count:
        cause = "it was stopped" if scheduler.optimizer.has_untried_params else "every combination of params was tried"
        reporter.log_info(f"The search ended after {format_count(finished_count, 'trial')}, because {cause}.")
    elif scheduler.is_done and options.sampler == "grid" and scheduler.optimizer.has_untried_params:
        reporter.warn(f"`trials={options.trial_count}` does not cover the grid. Raise it to try the other points.")
    return make_runner(dispatcher.first_worker)


def _describe_workers(plan: ExecutionPlan, worker_count: int) -> str:
    parts = [
        f"{format_count(worker_count, 'worker')} on {plan.device}",
        f"{format_count(plan.slots, 'network')} at a time",
    ]
    if plan.compiled:
        parts.append("compiled (up to a minute, the first time)")
    if plan.bfloat16:
        parts.append("bfloat16")
    return ", ".join(parts)


_MAX_PENDING_WRITES = 16
_STATES_PER_DELAY = 5


class SearchWriter:
    def __init__(self, store: TrialStore, problem: Problem, on_stored: Callable[[FrozenTrial], None]) -> None:
        self.delay = 0.0
        """The seconds for which a finished trial may wait for earlier ones. States are written a few times as often."""
        self._store = store
        self._problem = problem
        self._on_stored = on_stored
        self._executor = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._records: dict[int, FrozenTrial] = {}
        self._state: SearchState | None = None
        self._is_state_submitted = True
        self._state_submit_time = -math.inf
        self._has_failed = False

    def add_trial(self, trial: ScheduledTrial) -> None:
        self._submit_write(partial(self._write_trial, trial))

    def set_state(self, state: SearchState) -> None:
        self._state, self._is_state_submitted = state, False
        self._submit_state_if_due()

    def check_writes(self, max_pending_count: int = _MAX_PENDING_WRITES) -> None:
        """Raise the error of a failed write, and wait until at most `max_pending_count` writes are pending."""
        self._submit_state_if_due()
        while self._writes and (self._writes[0].done() or len(self._writes) > max_pending_count):
            self._writes.popleft().result()

    def close(self) -> None:
        """Store the last state with all its finished trials."""
        if self._state:
            self._submit_write(partial(self._write_state, self._state, 0))
        self.delay, self._is_state_submitted = 0, True
        self._executor.shutdown()
        self.check_writes()

    def _submit_state_if_due(self) -> None:
        has_work = not self._is_state_submitted or (self.delay and self._records)
        if self._state and has_work and time.monotonic() - self._state_submit_time >= self.delay / _STATES_PER_DELAY:
            self._is_state_submitted, self._state_submit_time = True, time.monotonic()
            self._submit_write(partial(self._write_state, self._state, self.delay))

    def _submit_write(self, write: Callable[[], None]) -> None:
        def write_unless_failed() -> None:
            if not self._has_failed:  # a later state would refer to the files that are missing
                self._has_failed = True
                write()
                self._has_failed = False

        self._writes.append(self._executor.submit(write_unless_failed))

    def _write_trial(self, trial: ScheduledTrial) -> None:
        finished = trial.to_finished_trial(self._problem)
        self._store.write_arrays(finished)
        self._records[trial.number] = finished.record

    def _write_state(self, state: SearchState, delay: float) -> None:
        if not delay and state is not self._state:  # a newer state is queued
            return
        trials = [
            self._records.get(trial.number, trial) if trial.state.is_finished() else trial for trial in state.trials
        ]
        for trial in self._store.save_search_state(replace(state, trials=trials), delay):
            self._records.pop(trial.number, None)
            self._on_stored(trial)
