"""A trial, from Optuna's `ask` until it is stored."""

import copy
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial, TrialState

from sealtune.storage.trial_file import TrialOutputs
from sealtune.storage.trial_metrics import METRICS_KEY, TrialMetrics
from sealtune.storage.trials import FinishedTrial
from sealtune_objectives.learner import FoldResult
from sealtune_objectives.problem import Problem
from sealtune_objectives.scoring.decision import offsets_to_threshold
from sealtune_objectives.scoring.out_of_fold import OutOfFoldPredictions, combine_curves
from sealtune_objectives.scoring.predictions import Predictions


@dataclass
class ScheduledTrial:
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
