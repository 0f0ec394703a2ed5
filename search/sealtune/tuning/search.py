"""Runs a study's remaining trials, and stores each one as it finishes."""

import time
from collections import Counter
from contextlib import closing

from sealtune.execution.cluster import Cluster, make_runner
from sealtune.storage.search_state import SearchState
from sealtune.storage.trials import TrialStore, is_feasible, is_own_finished_trial
from sealtune.tracking.publisher import Publisher
from sealtune.tuning.dispatcher import Dispatcher
from sealtune.tuning.options import SearchOptions
from sealtune.tuning.progress import Reporter
from sealtune.tuning.scheduler import Scheduler
from sealtune.tuning.trial import ScheduledTrial
from sealtune.tuning.writer import SearchWriter
from sealtune_objectives.learner import EpochReport, Learner, Runner
from sealtune_objectives.planning import ExecutionPlan


def run_search(
    learner: Learner,
    options: SearchOptions,
    trial_store: TrialStore,
    cluster: Cluster,
    deadline: float,
    reporter: Reporter,
    publisher: Publisher,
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
            dispatcher.run(should_stop, handle_epoch)
        scheduler.publish_state()
    trial_store.move_displaced_trials(trial_store.optuna_study)
    if scheduler.is_done and finished_count < options.trial_count:
        cause = "it was stopped" if scheduler.optimizer.has_untried_params else "every combination of params was tried"
        reporter.log_info(f"The search ended after {_format_count(finished_count, 'trial')}, because {cause}.")
    elif scheduler.is_done and options.sampler == "grid" and scheduler.optimizer.has_untried_params:
        reporter.warn(f"`trials={options.trial_count}` does not cover the grid. Raise it to try the other points.")
    return make_runner(dispatcher.first_worker)


def _describe_workers(plan: ExecutionPlan, worker_count: int) -> str:
    parts = [
        f"{_format_count(worker_count, 'worker')} on {plan.device}",
        f"{_format_count(plan.slots, 'network')} at a time",
    ]
    if plan.compiled:
        parts.append("compiled (up to a minute, the first time)")
    if plan.bfloat16:
        parts.append("bfloat16")
    return ", ".join(parts)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
