"""Pruning between folds. It never stops a trial within a fold, because strong regularization converges slowly."""

from optuna import Study
from optuna.pruners import BasePruner
from optuna.trial import FrozenTrial

_MIN_TRIALS = 4
_KEPT_FRACTIONS = (0.2, 0.25, 0.5)  # after one fold, two folds, and three or more


class FoldPruner(BasePruner):
    """Keeps a trial while its F1, pooled over its completed folds, ranks near the top of all trials on those folds.

    A step is a number of folds. Only a higher score counts against a trial, because ties are common with few positives.
    """

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        if not (fold_count := trial.last_step):
            return False
        scores = _list_scores(study, fold_count)
        rank = sum(score > trial.intermediate_values[fold_count] for score in scores)
        kept_fraction = _KEPT_FRACTIONS[min(fold_count, len(_KEPT_FRACTIONS)) - 1]
        return len(scores) >= _MIN_TRIALS and rank >= len(scores) * kept_fraction

    def can_rank_first_folds(self, study: Study) -> bool:
        return len(_list_scores(study, 1)) >= _MIN_TRIALS


def _list_scores(study: Study, step: int) -> list[float]:
    trials = study.get_trials(deepcopy=False)
    return [trial.intermediate_values[step] for trial in trials if step in trial.intermediate_values]
