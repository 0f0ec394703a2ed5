"""Publishes each trial as one MLflow run: the run's content, its updates, and the thread that sends them.

Importing this module does not import MLflow.
"""

import hashlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.trials import CODE_DIGEST_ATTR, TrialMetrics, is_default_trial
from sealtune.tracking.store import Tracking, redact_secrets
from sealtune.tracking.ui import SHARED_METRIC, escape_markdown
from sealtune_objectives.formatting import truncate_text
from sealtune_objectives.learner import Curves, EpochReport, TrackedRun
from sealtune_objectives.scoring.out_of_fold import split_curves

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

MAX_TAG_LENGTH, MAX_PARAM_LENGTH = 5000, 6000
NAME_TAG, NOTE_TAG, TRIAL_TAG = "mlflow.runName", "mlflow.note.content", "sealtune.trial"
_STATE_TAG, _FAILURE_TAG = "optuna.state", "sealtune.failure"
_TRIAL_METRIC_NAMES = {metric.name for metric in fields(TrialMetrics)}
_MAX_CAUSE_LENGTH = 400
_MAX_NAME_LENGTH = 200  # MLflow allows 250 characters, which must include a prefix such as `epoch/fold_1/`
_VALID_NAME = re.compile(r"[\w -][\w. -]*(/[\w -][\w. -]*)*")
_HASH_SUFFIX = re.compile(r"-[0-9a-f]{8}$")
_INTERVAL_SECONDS = 1  # logging in batches costs less, and takes less CPU time from the workers
# A shorter trial is logged once, when it ends, which costs a third less.
_MIN_RUNNING_MILLISECONDS, _MIN_MILLISECONDS_WITHOUT_CURVES = 1500, 10_000
_ABORT_TIMEOUT_SECONDS, _SERVER_TIMEOUT_SECONDS, _LOCAL_TIMEOUT_SECONDS = 3, 15, 300


class MetricPoint(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class RunningTrial:
    """The params and curves of a running trial. One thread adds reports, while another may read `points`."""

    number: int
    params: dict[str, Any]
    start_time: int
    tags: dict[str, str] = field(default_factory=dict)
    points: dict[tuple[str, int], MetricPoint] = field(default_factory=dict)
    """The points of its curves, by key and step."""
    is_shared: bool = False
    """Whether the user's code logs to its run too."""

    def add_report(self, report: EpochReport) -> None:
        step, timestamp = report.epoch, to_milliseconds(None)

        def add_point(name: str, value: float) -> None:
            key = _build_curve_key(report.job.fold, name)
            self.points.setdefault((key, step), MetricPoint(key, value, timestamp, step))

        for name, value in report.metrics.items():
            add_point(name, value)
        train_loss = self.points.get((_build_curve_key(report.job.fold, "train_loss"), step))
        val_loss = self.points.get((_build_curve_key(report.job.fold, "val_loss"), step))
        if train_loss and val_loss:
            add_point("gap", val_loss.value - train_loss.value)


@dataclass(frozen=True)
class TrialRun:
    status: str
    start_time: int
    end_time: int | None
    tags: dict[str, str]
    params: dict[str, str]
    points: list[MetricPoint]
    is_shared: bool = False

    @classmethod
    def from_running_trial(cls, trial: RunningTrial, tags: dict[str, str]) -> "TrialRun":
        points = list(trial.points.copy().values())
        # MLflow rejects a second value for a param, and the user's `log_params(params)` formats with `str`.
        params = {name: str(value) for name, value in trial.params.items()} if trial.is_shared else trial.params
        return cls("RUNNING", trial.start_time, None, tags | trial.tags, format_params(params), points, trial.is_shared)

    @classmethod
    def from_trial(
        cls, trial: FrozenTrial, curves: Curves, tags: dict[str, str], running: RunningTrial | None = None
    ) -> "TrialRun":
        """`running` adds the real timestamps of epochs, and the curves of folds that did not finish."""
        start_time, end_time = to_milliseconds(trial.datetime_start), to_milliseconds(trial.datetime_complete)
        metrics = TrialMetrics.from_trial(trial).as_dict()
        points = [MetricPoint(key, value, end_time, 0) for key, value in metrics.items()]
        points.sort(key=lambda point: point.key != SHARED_METRIC)  # the UI plots the first shared metric
        curve_points = {(point.key, point.step): point for point in _iter_curve_points(curves, start_time, end_time)}
        points += (curve_points | (running.points if running else {})).values()
        # A pruned trial is FINISHED, because MLflow displays KILLED as a failure.
        status = "FAILED" if trial.state == TrialState.FAIL else "FINISHED"
        tags = tags | _build_trial_tags(trial)
        if cause := describe_failure(trial):
            tags[NOTE_TAG] = f"This trial failed: {escape_markdown(cause)}\n\n{tags.get(NOTE_TAG, '')}"
        return cls(status, start_time, end_time, tags, format_params(trial.params), points)


def send_run(client: Any, experiment_id: str, run: TrialRun, existing_run_id: str | None) -> str:
    """Create `run`, or add it to the run `existing_run_id`, and return its id."""
    from mlflow.entities import Metric, Param, RunTag

    run_id: str = existing_run_id or client.create_run(experiment_id, run.start_time, run.tags).info.run_id
    metrics = [Metric(*point) for point in run.points]
    params = [Param(*item) for item in run.params.items()]
    tags = [RunTag(*item) for item in run.tags.items()] if existing_run_id else []
    client.log_batch(run_id, metrics, params, tags, synchronous=True)  # makes no request if all three are empty
    if run.end_time is not None:
        client.set_terminated(run_id, run.status, run.end_time)
    return run_id


class TrialRunWriter:
    """Writes each trial to one run, over any number of updates and resumptions."""

    def __init__(self, tracking: Tracking, experiment: "Experiment", study_runs: "list[Run]") -> None:
        self._client = tracking.client
        self._experiment_id = experiment.experiment_id
        runs = {int(run.data.tags[TRIAL_TAG]): run for run in study_runs if TRIAL_TAG in run.data.tags}
        self.run_ids = {number: str(run.info.run_id) for number, run in runs.items()}
        self._interrupted_runs = {number: run for number, run in runs.items() if _is_unfinished(run)}
        self.final_numbers = runs.keys() - self._interrupted_runs.keys()
        """The trials whose runs have ended, or were deleted by the user."""
        self._running_numbers = {number for number in self._interrupted_runs if runs[number].info.status == "RUNNING"}
        self._logged_runs: dict[int, TrialRun] = {}
        """The content that each unfinished run has in MLflow."""
        self._shared_runs: dict[str, TrialRun] = {}
        """The ended runs whose status, name or metrics the user's code may have overwritten, by id."""

    def write_runs(self, runs: dict[int, TrialRun]) -> None:
        """Create or update the run of each trial number, with the tags, params and points that it lacks."""
        for number, run in runs.items():
            if number in self.final_numbers:
                continue
            if interrupted := self._interrupted_runs.pop(number, None):
                self._reopen_run(number, interrupted, run)
            logged = self._logged_runs.pop(number, None)
            update = _subtract_logged_content(run, logged) if logged else run
            self.run_ids[number] = send_run(self._client, self._experiment_id, update, self.run_ids.get(number))
            if run.end_time is None:
                self._running_numbers.add(number)
                self._logged_runs[number] = replace(run, points=logged.points + update.points) if logged else run
            else:
                self._running_numbers.discard(number)
                self.final_numbers.add(number)
                if logged and logged.is_shared:
                    self._shared_runs[self.run_ids[number]] = run
                    self._restore_run(self.run_ids[number], run)

    def settle_runs(self) -> None:
        """Give each run its final status. A running one becomes KILLED, and a resumed trial can continue it."""
        while self._shared_runs:
            run_id, run = self._shared_runs.popitem()
            self._restore_run(run_id, run)  # a cancelled fold may have logged after its trial ended
            self._client.set_terminated(run_id, run.status, run.end_time)
        while self._running_numbers:
            number = self._running_numbers.pop()
            # MLflow shows KILLED with the icon of FAILED, so the name distinguishes them.
            self._client.update_run(self.run_ids[number], "KILLED", f"trial {number} (interrupted)")

    def _restore_run(self, run_id: str, run: TrialRun) -> None:
        """Log the trial's name and metrics again if the user's code has overwritten them, as it may `val_f1`.

        MLflow shows and sorts by the value with the highest step. NaN, which it sorts last, replaces a missing one.
        """
        expected = {point.key: point.value for point in run.points}
        actual = self._client.get_run(run_id)
        if actual.info.run_name != run.tags[NAME_TAG]:
            self._client.update_run(run_id, name=run.tags[NAME_TAG])
        for key, value in actual.data.metrics.items():
            if key in _TRIAL_METRIC_NAMES and not np.array_equal(value, expected.get(key, math.nan), equal_nan=True):
                step = 1 + max(point.step for point in self._client.get_metric_history(run_id, key))
                self._client.log_metric(run_id, key, expected.get(key, math.nan), step=step, synchronous=True)

    def _reopen_run(self, number: int, interrupted: "Run", run: TrialRun) -> None:
        run_id, data = interrupted.info.run_id, interrupted.data
        if all(data.params.get(key, value) == value for key, value in run.params.items()):
            self._client.update_run(run_id, "RUNNING", run.tags.get(NAME_TAG))
            points = [point for key in data.metrics for point in self._client.get_metric_history(run_id, key)]
            self._logged_runs[number] = replace(run, tags=data.tags, params=data.params, points=points)
        else:  # the interrupted trial was lost and its number reused, but MLflow cannot change a run's params
            self._client.update_run(run_id, "KILLED")
            self._client.delete_tag(run_id, TRIAL_TAG)
            self._client.delete_run(run_id)
            del self.run_ids[number]


class TrialLogger(Protocol):
    def set_status(self, status: str) -> None: ...
    def log_trials(self, trials: list[FrozenTrial], running_trials: Mapping[int, RunningTrial]) -> None: ...
    def log_running_trials(self, trials: list[RunningTrial]) -> None: ...
    def find_trial_run(self, number: int) -> TrackedRun | None: ...


RunsT = TypeVar("RunsT", bound=TrialLogger)


class Publisher(Generic[RunsT]):
    """Logs trials in a background thread, so that a slow or unreachable MLflow does not delay training."""

    def __init__(
        self, open_runs: Callable[[], RunsT], stored_trials: list[FrozenTrial], is_remote: bool, has_live_curves: bool
    ) -> None:
        """`open_runs` is called in the background thread, because importing MLflow takes seconds."""
        self.error: Exception | None = None
        self._min_milliseconds = _MIN_RUNNING_MILLISECONDS if has_live_curves else _MIN_MILLISECONDS_WITHOUT_CURVES
        self._open_runs = open_runs
        self._trials = stored_trials.copy()
        self._timeout = _SERVER_TIMEOUT_SECONDS if is_remote else _LOCAL_TIMEOUT_SECONDS
        self._running_trials: dict[int, RunningTrial] = {}
        self._logged_count = 0
        self._abort_status: str | None = None
        self._closed = threading.Event()
        self._is_cancelled = False
        self._runs: RunsT | None = None
        self._lock = threading.Lock()
        """Held while MLflow is written."""
        self._thread = threading.Thread(target=self._publish_trials, daemon=True)
        self._thread.start()

    def start_trial(self, trial: FrozenTrial) -> None:
        """Register a trial that is running, unless it is registered already."""
        if trial.number not in self._running_trials:
            start_time, tags = to_milliseconds(trial.datetime_start), _build_trial_tags(trial)
            self._running_trials[trial.number] = RunningTrial(trial.number, trial.params, start_time, tags)

    def open_trial_run(self, number: int) -> TrackedRun | None:
        """Create the run of a running trial now, for the user's code. Return None if MLflow cannot be reached."""
        trial = self._running_trials[number] = replace(self._running_trials[number], is_shared=True)
        if self.error or not self._lock.acquire(timeout=self._timeout):
            return None
        try:
            with enter_library_scope():
                runs = self._get_runs()
                runs.log_running_trials([trial])
                return runs.find_trial_run(number)
        except Exception as error:
            self._runs, self.error = None, error
            return None
        finally:
            self._lock.release()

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

    def close(self) -> RunsT | None:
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
                with self._lock:
                    self._log_backlog(self._abort_status if is_last_pass else None)
                self.error = None
            except Exception as error:
                # A request may have succeeded although its response was lost, so the next pass rereads the runs.
                self._runs = None
                self.error = error
            if is_last_pass:
                return
            self._closed.wait(_INTERVAL_SECONDS)

    def _get_runs(self) -> RunsT:
        if self._runs is None:
            self._runs = self._open_runs()
            self._runs.set_status("RUNNING")
        return self._runs

    @enter_library_scope()
    def _log_backlog(self, final_status: str | None) -> None:
        runs = self._get_runs()
        while self._logged_count < len(self._trials) and not self._is_cancelled:
            trial = self._trials[self._logged_count]
            runs.log_trials([trial], self._running_trials)
            self._logged_count += 1
            self._running_trials.pop(trial.number, None)
        if not self._is_cancelled:
            latest_start_time = to_milliseconds(None) - self._min_milliseconds
            running_trials = self._running_trials.copy().values()
            runs.log_running_trials([trial for trial in running_trials if trial.start_time <= latest_start_time])
            if final_status:
                runs.set_status(final_status)


def describe_failure(trial: FrozenTrial) -> str:
    """Return the cause of a failed trial as one short line without secrets, or an empty string."""
    cause = " ".join(redact_secrets(trial.user_attrs.get("failure") or "").split())
    return truncate_text(cause, _MAX_CAUSE_LENGTH)


def _build_trial_tags(trial: FrozenTrial) -> dict[str, str]:
    name = f"trial {trial.number}" + (" (default)" if is_default_trial(trial) else "")
    if trial.state in (TrialState.PRUNED, TrialState.FAIL):
        name += f" ({trial.state.name.lower()})"
    tags = {NAME_TAG: name, _STATE_TAG: trial.state.name}
    if trial.state == TrialState.PRUNED:
        tags["sealtune.pruned"] = "true"
    if failure := trial.user_attrs.get("failure"):
        tags[_FAILURE_TAG] = redact_secrets(failure)[:MAX_TAG_LENGTH]
    if code_digest := trial.user_attrs.get(CODE_DIGEST_ATTR):
        tags["sealtune.code_digest"] = code_digest
    return tags


def _subtract_logged_content(run: TrialRun, logged: TrialRun) -> TrialRun:
    logged_steps = {(point.key, point.step) for point in logged.points}
    points = [point for point in run.points if (point.key, point.step) not in logged_steps]
    tags = dict(run.tags.items() - logged.tags.items())
    if NOTE_TAG in logged.tags and _FAILURE_TAG not in tags:  # the user may have edited the description
        tags.pop(NOTE_TAG, None)
    params = {key: value for key, value in run.params.items() if key not in logged.params}
    return replace(run, tags=tags, params=params, points=points)


def _is_unfinished(run: "Run") -> bool:
    is_killed = run.info.status == "KILLED" and (not run.info.end_time or run.data.tags.get(_STATE_TAG) == "RUNNING")
    return bool(run.info.lifecycle_stage == "active" and (run.info.status == "RUNNING" or is_killed))


def _iter_curve_points(curves: Curves, start_time: int, end_time: int) -> Iterator[MetricPoint]:
    for fold, fold_curves in split_curves(curves).items():
        train_loss, val_loss = (fold_curves.get(name, np.empty(0)) for name in ("train_loss", "val_loss"))
        with np.errstate(invalid="ignore"):
            gap = {"gap": val_loss - train_loss} if len(train_loss) == len(val_loss) else {}
        for name, curve in (fold_curves | gap).items():
            for epoch, value in enumerate(curve.tolist()):
                # Interpolate timestamps, because the UI's default chart has time on its x-axis.
                timestamp = start_time + (end_time - start_time) * (epoch + 1) // len(curve)
                yield MetricPoint(_build_curve_key(fold, name), value, timestamp, epoch)


@cache
def _build_curve_key(fold: int, name: str) -> str:
    """Return the MLflow key of a curve. That of fold 0 omits the fold, because all trials train that one."""
    return f"epoch/fold_{fold}/{to_mlflow_key(name)}" if fold else f"epoch/{to_mlflow_key(name)}"


def to_milliseconds(timestamp: datetime | None) -> int:
    return int((timestamp or datetime.now()).timestamp() * 1000)


def to_mlflow_key(name: str) -> str:
    """Return the key of the param or metric `name`, which every MLflow store accepts. A valid name is unchanged.

    Any other gets a hash suffix, so that `a[0]` and `a(0)` stay distinct. So does a name that already ends like one.
    """
    if _VALID_NAME.fullmatch(name) and len(name) <= _MAX_NAME_LENGTH and not _HASH_SUFFIX.search(name):
        return name
    stem = re.sub(r"[^\w-]+", "_", name)[:_MAX_NAME_LENGTH]
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def format_params(params: dict[str, Any]) -> dict[str, str]:
    return {to_mlflow_key(name): _format_param(value)[:MAX_PARAM_LENGTH] for name, value in params.items()}


def _format_param(value: Any) -> str:
    """Format a float exactly and without an exponent, which a narrow UI column would truncate."""
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)
