"""Logs trials in a background thread, so that a slow or unreachable MLflow does not delay training."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from optuna.trial import FrozenTrial

from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.trials import is_default_trial
from sealtune.tracking.trial_runs import RunningTrial, to_milliseconds
from sealtune_objectives.learner import EpochReport

if TYPE_CHECKING:
    from sealtune.tracking.runs import StudyRuns

_INTERVAL_SECONDS = 1  # logging in batches costs less, and takes less CPU time from the workers
_MAX_TRIALS_PER_BATCH = 100
_MIN_RUNNING_MILLISECONDS = 1500  # a shorter trial is logged once, when it ends
_ABORT_TIMEOUT_SECONDS = 3
_SERVER_TIMEOUT_SECONDS = 15
_LOCAL_TIMEOUT_SECONDS = 300


class Publisher:
    def __init__(self, open_runs: Callable[[], "StudyRuns"], stored_trials: list[FrozenTrial], is_remote: bool) -> None:
        """`open_runs` is called in the background thread, because importing MLflow takes seconds."""
        self.error: Exception | None = None
        self._open_runs = open_runs
        self._trials = stored_trials.copy()
        self._timeout = _SERVER_TIMEOUT_SECONDS if is_remote else _LOCAL_TIMEOUT_SECONDS
        self._running_trials: dict[int, RunningTrial] = {}
        self._logged_count = 0
        self._abort_status: str | None = None
        self._closed = threading.Event()
        self._is_cancelled = False
        self._runs: StudyRuns | None = None
        self._thread = threading.Thread(target=self._publish_trials, daemon=True)
        self._thread.start()

    def start_trial(self, trial: FrozenTrial) -> None:
        """Register a trial that is running, unless it is registered already."""
        if trial.number not in self._running_trials:
            start_time = to_milliseconds(trial.datetime_start)
            self._running_trials[trial.number] = RunningTrial(
                trial.number, trial.params, start_time, is_default=is_default_trial(trial)
            )

    def add_epoch(self, report: EpochReport) -> None:
        self._running_trials[report.job.trial].add_report(report)

    def add_trial(self, trial: FrozenTrial) -> None:
        """Queue a trial that has been stored."""
        self._trials.append(trial)

    def abort(self, status: str) -> None:
        """Flush what a short timeout allows, and end the study's run with `status`."""
        self._abort_status = status
        self._closed.set()
        self._thread.join(_ABORT_TIMEOUT_SECONDS)
        self._is_cancelled = True

    def close(self) -> "StudyRuns | None":
        """Flush the queued trials. Return the runs, or None if a timeout passed in which no trial was logged."""
        self._closed.set()
        while self._thread.is_alive():
            previous_count = self._logged_count
            self._thread.join(self._timeout)
            if self._logged_count == previous_count:
                break
        self._is_cancelled = True
        return self._runs if self._logged_count == len(self._trials) else None

    def _publish_trials(self) -> None:
        while not self._is_cancelled:
            is_last_pass = self._closed.is_set()
            try:
                self._log_backlog(self._abort_status if is_last_pass else None)
                self.error = None
            except Exception as error:
                # A request may have succeeded although its response was lost, so the next pass rereads the runs.
                self._runs = None
                self.error = error
            if is_last_pass:
                return
            self._closed.wait(_INTERVAL_SECONDS)

    @enter_library_scope()
    def _log_backlog(self, final_status: str | None) -> None:
        if self._runs is None:
            self._runs = self._open_runs()
            self._runs.set_status("RUNNING")
        while self._logged_count < len(self._trials) and not self._is_cancelled:
            batch_size = _MAX_TRIALS_PER_BATCH if self._runs.tracking.is_workspace_store else 1
            batch = self._trials[self._logged_count : self._logged_count + batch_size]
            self._runs.log_trials(batch, self._running_trials)
            self._logged_count += len(batch)
            for trial in batch:
                self._running_trials.pop(trial.number, None)
        if not self._is_cancelled:
            latest_start_time = to_milliseconds(None) - _MIN_RUNNING_MILLISECONDS
            running_trials = self._running_trials.copy().values()
            self._runs.log_running_trials([trial for trial in running_trials if trial.start_time <= latest_start_time])
            if final_status:
                self._runs.set_status(final_status)
