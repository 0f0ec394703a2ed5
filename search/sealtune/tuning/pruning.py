"""Pruning between folds. It never stops a trial within a fold, because strong regularization converges slowly."""

from collections.abc import Iterator
from itertools import islice

from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

from sealtune.storage.trials import is_feasible

_MIN_TRIALS = 4
_KEPT_FRACTIONS = (0.2, 0.25, 0.5)  # after one fold, two folds, and three or more


class FoldPruner(BasePruner):
    """Keeps a trial while its F1, pooled over its completed folds, ranks near the top of all trials on those folds.

    A step is a number of folds. Only a higher score counts against a trial, because ties are common with few positives.
    Trials that violate a constraint do not count, because they cannot be selected.
    """

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if not (fold_count := trial.last_step):
            return False
        scores = list(_iter_scores(study, fold_count))
        rank = sum(score > trial.intermediate_values[fold_count] for score in scores)
        kept_fraction = _KEPT_FRACTIONS[min(fold_count, len(_KEPT_FRACTIONS)) - 1]
        return len(scores) >= _MIN_TRIALS and rank >= len(scores) * kept_fraction

    def can_rank_first_folds(self, study: Study) -> bool:
        first_scores = list(islice(_iter_scores(study, 1), _MIN_TRIALS))
        return len(first_scores) == _MIN_TRIALS


def _iter_scores(study: Study, step: int) -> Iterator[float]:
    for trial in study.get_trials(deepcopy=False):
        if step in trial.intermediate_values and is_feasible(trial):
            yield trial.intermediate_values[step]
