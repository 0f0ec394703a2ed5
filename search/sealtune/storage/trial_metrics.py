"""The metrics that are stored with a finished trial."""

from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial

METRICS_KEY = "figures"
"""The key of the metrics in a stored trial's `user_attrs`."""
CODE_DIGEST_ATTR = "code_digest"


@dataclass(frozen=True)
class TrialMetrics:
    """A field is None if it does not apply: `val_` metrics require all folds, and a learner may have no epochs."""

    epochs_trained: int
    """Summed over folds, excluding cached results."""
    informed_by: int
    """How many trials had finished when this one was proposed."""
    first_fold_f1: float | None = None
    partial_val_f1: float | None = None
    """A pruned trial's F1. It is separate from `val_f1`, because scores on fewer folds are not comparable."""
    folds: int | None = None
    """The number of folds that a pruned trial completed."""
    val_f1: float | None = None
    val_precision: float | None = None
    val_recall: float | None = None
    val_roc_auc: float | None = None
    val_average_precision: float | None = None
    val_f1_low: float | None = None
    val_f1_high: float | None = None
    val_positives: int | None = None
    best_epoch: float | None = None
    """The median over folds."""
    threshold: float | None = None

    @classmethod
    def from_trial(cls, trial: FrozenTrial) -> "TrialMetrics":
        first_fold_f1 = trial.intermediate_values.get(1, trial.value)  # a single holdout has no steps
        return cls(**{"first_fold_f1": first_fold_f1} | trial.user_attrs[METRICS_KEY])

    def as_dict(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


def build_trial_row(trial: FrozenTrial) -> dict[str, Any]:
    """Return the row of a finished trial in `Study.trials`."""
    row = {"trial": trial.number, "state": trial.state.name, **trial.params, **TrialMetrics.from_trial(trial).as_dict()}
    if CODE_DIGEST_ATTR in trial.user_attrs:
        row[CODE_DIGEST_ATTR] = trial.user_attrs[CODE_DIGEST_ATTR]
    return row
