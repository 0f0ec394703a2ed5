"""Chooses the next job and decides when a trial ends. The same results in the same order give the same decisions."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
from optuna.pruners import WilcoxonPruner
from optuna.trial import FrozenTrial, TrialState

from sealtune.storage.search_state import SearchState
from sealtune.storage.trial_file import CheckpointStore, TrialOutputs
from sealtune.storage.trials import METRICS_KEY, FinishedTrial, TrialMetrics, is_own_finished_trial
from sealtune.tuning.optimizer import FoldPruner, Optimizer, SearchOptions
from sealtune_objectives.learner import EpochReport, FoldResult, Job
from sealtune_objectives.planning import ExecutionPlan
from sealtune_objectives.problem import Problem
from sealtune_objectives.scoring.decision import offsets_to_threshold
from sealtune_objectives.scoring.out_of_fold import OutOfFoldPredictions, combine_curves
from sealtune_objectives.scoring.predictions import Predictions


@dataclass
class ScheduledTrial:
    """The state of a running trial: its params and its finished folds."""

    record: FrozenTrial
    """Optuna's record, as it was when the trial was asked or, once it has ended, told."""
    informed_by: int
    """How many trials had finished when this one was proposed."""
    allowed_fold_count: int
    """How many folds it may train before the pruner must decide again."""
    epoch_metrics: list[dict[str, float]]
    """The epochs that the pruner has seen. The list is replaced and never changed, because snapshots share it."""
    started_fold_count: int = 0
    pending_folds: dict[int, FoldResult] = field(default_factory=dict)
    """Results that arrived before those of an earlier fold."""
    folds: list[FoldResult] = field(default_factory=list)
    """The results that count so far, in fold order."""
    pooled: OutOfFoldPredictions | None = None
    epochs_trained: int = 0
    state: TrialState = TrialState.RUNNING

    @property
    def number(self) -> int:
        return self.record.number

    @property
    def is_training(self) -> bool:
        return self.started_fold_count > len(self.folds)

    @property
    def elapsed_seconds(self) -> float:
        now = datetime.now()
        return (now - (self.record.datetime_start or now)).total_seconds()

    @property
    def value(self) -> float | None:
        return self.pooled.f1 if self.pooled and self.state == TrialState.COMPLETE else None

    def get_progress(self) -> dict[str, Any]:
        """Return the fields that a later run needs besides `record` and the saved folds."""
        return {name: getattr(self, name) for name in ("informed_by", "allowed_fold_count", "epoch_metrics")}

    def to_finished_trial(self, problem: Problem) -> FinishedTrial:
        metrics = TrialMetrics(self.epochs_trained, self.informed_by)
        outputs = TrialOutputs(combine_curves(self.folds))
        record = copy.deepcopy(self.record)
        fold_models = []
        if self.state == TrialState.FAIL:
            record.user_attrs["failure"] = self.folds[-1].failure if self.folds else record.user_attrs["failure"]
        elif self.state == TrialState.PRUNED:
            partial_f1 = self.pooled.f1 if self.pooled else record.value
            metrics = replace(metrics, partial_val_f1=partial_f1, folds=len(self.folds))
            if epochs := self.epoch_metrics:
                metrics = replace(metrics, epochs_trained=len(epochs), first_fold_f1=record.value)
                curves = {name: np.array([each[name] for each in epochs if name in each]) for name in epochs[0]}
                outputs = TrialOutputs(curves)
        elif self.pooled:
            metrics = self._add_validation_metrics(metrics, self.pooled, problem)
            if self.epoch_metrics:  # the steps are epochs
                metrics = replace(metrics, first_fold_f1=self.value)
            outputs = replace(outputs, logits=self.pooled.logits, offsets=self.pooled.offsets)
            fold_models = [fold.model for fold in self.folds if fold.model]
        record.value = self.value  # Optuna gives a pruned trial its last score, which is not comparable
        record.user_attrs[METRICS_KEY] = metrics.as_dict()
        # TPE reads these only from running trials.
        record.system_attrs = {key: value for key, value in record.system_attrs.items() if not key.startswith("tpe:")}
        return FinishedTrial(record, outputs, fold_models)

    def _add_validation_metrics(
        self, metrics: TrialMetrics, pooled: OutOfFoldPredictions, problem: Problem
    ) -> TrialMetrics:
        rows = pooled.rows
        scores = Predictions(
            problem.labels[rows], pooled.logits, pooled.predicted, problem.clusters[rows]
        ).compute_metrics()
        best_epochs = [fold.best_epoch for fold in self.folds if fold.best_epoch is not None]
        return replace(
            metrics,
            val_f1=scores.f1,
            val_precision=scores.precision,
            val_recall=scores.recall,
            val_roc_auc=scores.roc_auc,
            val_average_precision=scores.average_precision,
            val_f1_low=scores.f1_interval[0],
            val_f1_high=scores.f1_interval[1],
            val_positives=scores.positives,
            best_epoch=float(np.median(best_epochs)) if best_epochs else None,
            threshold=offsets_to_threshold(pooled.offsets) if problem.n_classes == 2 else None,
        )


_MIN_CONCURRENT_TRIALS = 12
_MAX_CACHED_RESULTS, _MAX_CACHED_BYTES = 256, 32 << 20
_TYPICAL_FOLDS_WITH_PRUNING = 2
_BATCHED_SAVE_DELAY_SECONDS = 5


class Scheduler:
    def __init__(
        self,
        problem: Problem,
        options: SearchOptions,
        state: SearchState,
        on_finish: Callable[[ScheduledTrial], None],
        on_change: Callable[[SearchState], None] = lambda _: None,
        checkpoints: CheckpointStore | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Continue the search from `state`. `on_change` receives each later state that it could continue from."""
        self._problem = problem
        self._options = options
        self._on_finish = on_finish
        self._on_change = on_change
        self._checkpoints = checkpoints
        self._fold_count = len(problem.folds)
        self.optimizer = Optimizer(options, state, warn)
        self.seed = self.optimizer.seed
        self._is_pruning = options.prune and self._fold_count > 1
        self._prunes_epochs = self._fold_count == 1 and not isinstance(self.optimizer.study.pruner, FoldPruner)
        self._is_serial = False
        self.save_delay = 0.0
        """The seconds for which a trial's results may stay in memory, so that short trials are written only once."""

        self._running_trials = {
            trial.number: ScheduledTrial(trial, **state.progress[str(trial.number)])
            for trial in state.trials
            if trial.state == TrialState.RUNNING and str(trial.number) in state.progress
        }
        remaining_count = options.trial_count - sum(map(is_own_finished_trial, state.trials))
        self._unasked_count = remaining_count - len(self._running_trials)
        # Limited so that TPE proposes at least half of the trials with knowledge of finished ones.
        self._max_running_trials = min(max(_MIN_CONCURRENT_TRIALS, options.trial_count // 4), remaining_count)
        self.max_concurrent_jobs = self._max_running_trials * self._fold_count
        folds_per_trial = min(self._fold_count, _TYPICAL_FOLDS_WITH_PRUNING) if self._is_pruning else self._fold_count
        self.expected_job_count = remaining_count * folds_per_trial

        self._requeued_jobs: deque[Job] = deque()
        self._cached_results: deque[FoldResult] = deque(maxlen=_MAX_CACHED_RESULTS)
        self._pending_callback_trials: deque[FrozenTrial] = deque()

    @property
    def is_done(self) -> bool:
        return not self._running_trials and not self._can_ask()

    def is_running(self, trial_number: int) -> bool:
        return trial_number in self._running_trials

    def set_default_pruning(self, is_enabled: bool) -> None:
        """Turn the default pruner on or off for the trials that start from now on. The user's pruner stays on."""
        if self._options.pruner is None:
            self._is_pruning = is_enabled and self._options.prune and self._fold_count > 1

    def set_plans(self, plans: Sequence[ExecutionPlan]) -> None:
        """Adapt to the workers' plans. Must be called before the first `get_next_job`."""
        self._is_serial = sum(plan.slots for plan in plans) == 1
        self.save_delay = _BATCHED_SAVE_DELAY_SECONDS if any(plan.slots > 1 for plan in plans) else 0

    def get_next_job(self, speculative: bool = True) -> Job | None:
        """Return a job to train. If `speculative`, it may be a fold of a trial that could still be pruned.

        A job that an earlier run finished, or that has the params and the fold of a recent result, is not trained.
        """
        while job := self._choose_job(speculative):
            if self._checkpoints and (saved := self._checkpoints.load_result(job)):
                self.record_results([saved])
            elif cached := self._find_cached_result(job):
                self._add_fold_result(replace(cached, job=job))
                self.publish_state()
            else:
                return job
        return None

    def requeue_jobs(self, jobs: Iterable[Job]) -> None:
        self._requeued_jobs.extend(jobs)

    def save_results(self, events: Iterable[EpochReport | FoldResult]) -> None:
        """Write finished folds to disk as they arrive, before `record_results`. May be called from any thread."""
        for event in events:
            trial = self._running_trials.get(event.job.trial)
            is_worth_saving = trial and (not self.save_delay or trial.elapsed_seconds > self.save_delay)
            if self._checkpoints and is_worth_saving and isinstance(event, FoldResult) and not event.failure:
                self._checkpoints.save_result(event)

    def record_epoch(self, report: EpochReport) -> None:
        if self._prunes_epochs and (trial := self._running_trials.get(report.job.trial)):
            self._add_epoch(trial, report.epoch, report.metrics)
            self.publish_state()

    def record_results(self, results: Iterable[FoldResult]) -> None:
        for result in results:
            if trial := self._running_trials.get(result.job.trial):
                trial.epochs_trained += result.epoch_count
                self._cache_result(result)
                self._add_fold_result(result)
                self.publish_state()

    def publish_state(self) -> None:
        """Pass the state to `on_change`, and call the callbacks, which may raise, for each newly finished trial."""
        while True:
            progress = {str(number): trial.get_progress() for number, trial in self._running_trials.items()}
            has_ended_early = self._unasked_count > 0 and self.is_done
            self._on_change(self.optimizer.get_state(progress, self._options.trial_count if has_ended_early else 0))
            if not self._pending_callback_trials:
                return
            finished = self._pending_callback_trials.popleft()
            for callback in self._options.callbacks:
                callback(self.optimizer.study, finished)

    def _can_ask(self) -> bool:
        return self._unasked_count > 0 and self.optimizer.can_ask

    def _choose_job(self, speculative: bool) -> Job | None:
        while self._requeued_jobs:
            job = self._requeued_jobs.popleft()
            if self.is_running(job.trial):
                return job
        trial = self._choose_trial(speculative)
        if trial is None:
            return None
        fold_index = trial.started_fold_count
        trial.started_fold_count += 1
        params = self._options.space.get_job_params(trial.record)
        # All trials use the same seed for a fold, which reduces the noise in their differences.
        seed = self._options.seed * 100 + fold_index
        directory = self._checkpoints.get_directory(trial.number, params, fold_index) if self._checkpoints else None
        return Job(trial.number, fold_index, params, seed, directory, reports_epochs=self._prunes_epochs)

    def _choose_trial(self, speculative: bool) -> ScheduledTrial | None:
        """Return the trial whose next fold should start.

        A single slot works on one trial at a time. Each choice then follows from the finished folds alone, and not from
        what was queued, so a resumed search makes the same choices.
        """
        trials = list(self._running_trials.values())
        if self._is_serial and (active := next((trial for trial in trials if trial.is_training), None)):
            return active if active.started_fold_count < active.allowed_fold_count else None
        trial = next((trial for trial in trials if trial.started_fold_count < trial.allowed_fold_count), None)
        while trial is None and len(trials) < self._max_running_trials and self._can_ask():
            trial = self._ask_trial()
        if trial is None and speculative:
            unfinished = [trial for trial in trials if trial.started_fold_count < self._fold_count]
            trial = min(unfinished, key=lambda trial: trial.started_fold_count, default=None)
            if trial and self._is_serial:
                trial.allowed_fold_count += 1
        return trial

    def _ask_trial(self) -> ScheduledTrial | None:
        """Return a new trial, or None if it ended without training."""
        record, state = self.optimizer.ask_trial()
        self._unasked_count -= 1
        allowed_fold_count = 1 if self._is_pruning and record.number > 0 else self._fold_count
        trial = ScheduledTrial(record, self.optimizer.finished_count, allowed_fold_count, [])
        self._running_trials[trial.number] = trial
        if state != TrialState.RUNNING:
            self._finish_trial(trial, state)
        self.publish_state()
        return trial if state == TrialState.RUNNING else None

    def _find_cached_result(self, job: Job) -> FoldResult | None:
        results = (each for each in self._cached_results if (each.job.fold, each.job.params) == (job.fold, job.params))
        return next(results, None)

    def _cache_result(self, result: FoldResult) -> None:
        if result.model is None:
            return
        self._cached_results.append(result)
        parameters = result.model.parameters
        size = sum(array.nbytes for array in (result.logits, *parameters.tensors.values())) + len(parameters.payload)
        while len(self._cached_results) > max(_MAX_CACHED_BYTES // size, 3 * self._fold_count):
            self._cached_results.popleft()

    def _add_epoch(self, trial: ScheduledTrial, epoch: int, metrics: Mapping[str, float]) -> None:
        """Report the epoch to the pruner, unless it repeats one from before an interruption."""
        last_step = self.optimizer.get_trial(trial.number).last_step
        if self.is_running(trial.number) and "val_f1" in metrics and (last_step is None or epoch > last_step):
            trial.epoch_metrics = [*trial.epoch_metrics, {name: float(value) for name, value in metrics.items()}]
            self.optimizer.report_score(trial.number, epoch, float(metrics["val_f1"]))
            if self.optimizer.should_prune(trial.number):
                self._finish_trial(trial, TrialState.PRUNED)

    def _add_fold_result(self, result: FoldResult) -> None:
        trial = self._running_trials[result.job.trial]
        if result.failure:
            trial.folds = [result]
            self._finish_trial(trial, TrialState.FAIL)
            return
        if self._prunes_epochs:  # a saved or cached result comes without reports
            for epoch in range(len(result.curves.get("val_f1", ()))):
                metrics = {name: curve[epoch] for name, curve in result.curves.items() if epoch < len(curve)}
                self._add_epoch(trial, epoch, metrics)
            if not self.is_running(trial.number):
                return
        trial.pending_folds[result.job.fold] = result
        while len(trial.folds) in trial.pending_folds:  # folds count in order, whichever finishes first
            trial.folds.append(trial.pending_folds.pop(len(trial.folds)))
            trial.pooled = OutOfFoldPredictions.from_folds(self._problem, trial.folds)
            if self._fold_count > 1:
                scored = trial.pooled
                if isinstance(self.optimizer.study.pruner, WilcoxonPruner):  # its test requires independent scores
                    scored = OutOfFoldPredictions.from_folds(self._problem, trial.folds[-1:])
                self.optimizer.report_score(trial.number, len(trial.folds), scored.f1)
            if self._is_pruning and trial.number == 0 and len(trial.folds) < self._fold_count:
                self.optimizer.should_prune(0)  # successive halving ranks only the scores that it was asked about
        if len(trial.folds) == self._fold_count:
            self._finish_trial(trial, TrialState.COMPLETE)
        if self._is_pruning:
            self._prune_waiting_trials()

    def _prune_waiting_trials(self) -> None:
        study = self.optimizer.study
        for trial in list(self._running_trials.values()):
            fold_count = len(trial.folds)
            if fold_count < trial.allowed_fold_count:
                continue
            if (
                fold_count == 1
                and isinstance(study.pruner, FoldPruner)
                and not study.pruner.can_rank_first_folds(study)
            ):
                continue
            if self.optimizer.should_prune(trial.number):
                self._finish_trial(trial, TrialState.PRUNED)
            else:
                trial.allowed_fold_count = fold_count + 1

    def _finish_trial(self, trial: ScheduledTrial, state: TrialState) -> None:
        trial.state = state
        trial.record = self.optimizer.tell_trial(trial.number, trial.value, state)
        del self._running_trials[trial.number]
        self._on_finish(trial)
        if self._options.callbacks:
            self._pending_callback_trials.append(self.optimizer.get_trial(trial.number))
