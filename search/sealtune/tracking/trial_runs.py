"""Builds the content of a trial's run, and logs it through MLflow's client. Importing it does not import MLflow."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from sealtune.storage.trial_metrics import TrialMetrics
from sealtune.storage.trials import is_default_trial
from sealtune.tracking.leaderboard import SHARED_METRIC
from sealtune.tracking.uri import redact_secrets
from sealtune_objectives.learner import Curves, EpochReport
from sealtune_objectives.scoring.out_of_fold import split_curves

MAX_TAG_LENGTH = 5000
NOTE_TAG = "mlflow.note.content"
_METRIC_DESCRIPTIONS = {
    SHARED_METRIC: "is what every trial can be compared on",
    "partial_val_f1": "is over the folds that it finished before it was pruned",
    "best_epoch": "is the median over folds",
    "epochs_trained": "is the sum over folds",
}


class MetricPoint(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int


@dataclass(frozen=True)
class RunningTrial:
    """What is known of a trial before it ends. One thread adds reports, while another may read `points`."""

    number: int
    params: dict[str, Any]
    start_time: int
    points: dict[tuple[str, int], MetricPoint] = field(default_factory=dict)
    """The points of its curves, by key and step."""
    is_default: bool = False

    def add_report(self, report: EpochReport) -> None:
        fold, step, timestamp = report.job.fold, report.epoch, to_milliseconds(None)

        def add_point(name: str, value: float) -> None:
            key = _build_curve_key(fold, name)
            self.points.setdefault((key, step), MetricPoint(key, value, timestamp, step))

        for name, value in report.metrics.items():
            add_point(name, value)
        train, val = (self.points.get((_build_curve_key(fold, name), step)) for name in ("train_loss", "val_loss"))
        if train and val:
            add_point("gap", val.value - train.value)


@dataclass(frozen=True)
class TrialRun:
    name: str
    status: str
    start_time: int
    end_time: int | None
    tags: dict[str, str]
    params: dict[str, str]
    points: list[MetricPoint]

    @classmethod
    def from_running_trial(cls, trial: RunningTrial, tags: dict[str, str]) -> "TrialRun":
        name = _build_run_name(trial.number, TrialState.RUNNING, trial.is_default)
        tags = tags | {"mlflow.runName": name, "optuna.state": TrialState.RUNNING.name}
        points = list(trial.points.copy().values())
        return cls(name, "RUNNING", trial.start_time, None, tags, format_params(trial.params), points)

    @classmethod
    def from_trial(
        cls, trial: FrozenTrial, curves: Curves, tags: dict[str, str], running: RunningTrial | None = None
    ) -> "TrialRun":
        """`running` adds the real timestamps of epochs, and the curves of folds that did not finish."""
        start_time, end_time = to_milliseconds(trial.datetime_start), to_milliseconds(trial.datetime_complete)
        name = _build_run_name(trial.number, trial.state, is_default_trial(trial))
        metrics = TrialMetrics.from_trial(trial).as_dict()
        note = " ".join(
            f"`{key}` {description}." for key, description in _METRIC_DESCRIPTIONS.items() if key in metrics
        )
        tags = tags | {"mlflow.runName": name, "optuna.state": trial.state.name, NOTE_TAG: note}
        if trial.state == TrialState.PRUNED:
            tags["sealtune.pruned"] = "true"
        if failure := trial.user_attrs.get("failure"):
            tags["sealtune.failure"] = redact_secrets(failure)[:MAX_TAG_LENGTH]
        points = [MetricPoint(key, value, end_time, 0) for key, value in metrics.items()]
        points.sort(key=lambda point: point.key != SHARED_METRIC)  # the UI plots the first shared metric
        curve_points = {(point.key, point.step): point for point in _iter_curve_points(curves, start_time, end_time)}
        points += (curve_points | (running.points if running else {})).values()
        # A pruned trial is FINISHED, because MLflow displays KILLED as a failure.
        status = "FAILED" if trial.state == TrialState.FAIL else "FINISHED"
        return cls(name, status, start_time, end_time, tags, format_params(trial.params), points)

    @classmethod
    def from_metrics(
        cls, name: str, tags: dict[str, str], params: dict[str, Any], metrics: dict[str, float]
    ) -> "TrialRun":
        now = to_milliseconds(None)
        points = [MetricPoint(key, value, now, 0) for key, value in metrics.items()]
        return cls(name, "FINISHED", now, now, tags | {"mlflow.runName": name}, format_params(params), points)


def send_run(client: Any, experiment: Any, run: TrialRun, existing_run_id: str | None) -> str:
    """Create `run`, or add it to the run `existing_run_id`, and return its id."""
    from mlflow.entities import Metric, Param, RunTag

    run_id: str = existing_run_id or client.create_run(experiment.experiment_id, run.start_time, run.tags).info.run_id
    metrics = [Metric(*point) for point in run.points]
    params = [Param(*item) for item in run.params.items()]
    tags = [RunTag(*item) for item in run.tags.items()] if existing_run_id else []
    client.log_batch(run_id, metrics, params, tags, synchronous=True)
    if run.end_time is not None:
        client.set_terminated(run_id, run.status, run.end_time)
    return run_id


def _build_run_name(number: int, state: TrialState, is_default: bool) -> str:
    suffixes = ["(default)"] if is_default else []
    if state in (TrialState.PRUNED, TrialState.FAIL):
        suffixes.append(f"({state.name.lower()})")
    return " ".join([f"trial {number}", *suffixes])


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
    """Fold 0 has the short key, because every trial trains it and can be compared on it."""
    return f"epoch/fold_{fold}/{to_metric_key(name)}" if fold else f"epoch/{to_metric_key(name)}"


def to_milliseconds(timestamp: datetime | None) -> int:
    return int((timestamp or datetime.now()).timestamp() * 1000)


def to_metric_key(text: str) -> str:
    """Convert `text` to a metric key that MLflow accepts."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:200]


def format_params(params: dict[str, Any]) -> dict[str, str]:
    return {name: _format_param(value) for name, value in params.items()}


def _format_param(value: Any) -> str:
    """Format a float exactly and without an exponent, which a narrow UI column would truncate."""
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)
