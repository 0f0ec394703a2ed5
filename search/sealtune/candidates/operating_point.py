"""The threshold that a rule gives on validation predictions, and the cost of the errors at it."""

import math
from dataclasses import dataclass

import numpy as np

from sealtune.errors import InputError
from sealtune.storage.selection import Rule
from sealtune_objectives.inference.network import Array, predict_classes
from sealtune_objectives.scoring.decision import threshold_to_offsets
from sealtune_objectives.scoring.metrics import Ranking
from sealtune_objectives.scoring.predictions import Predictions

_MAX_LOG_ODDS = 30
_COST_NAMES = ("false_alarm_cost", "miss_cost")


@dataclass(frozen=True)
class Costs:
    """The total error cost of the model, of predicting every row positive, and of predicting every row negative."""

    model: float
    flag_everyone: float
    flag_no_one: float

    @classmethod
    def from_confusion(cls, confusion: list[list[int]], false_alarm_cost: float, miss_cost: float) -> "Costs":
        (true_negatives, false_positives), (false_negatives, true_positives) = confusion
        return cls(
            model=false_positives * false_alarm_cost + false_negatives * miss_cost,
            flag_everyone=(true_negatives + false_positives) * false_alarm_cost,
            flag_no_one=(false_negatives + true_positives) * miss_cost,
        )

    def describe(self) -> str:
        return (
            f"{self.model:,.2f}, against {self.flag_everyone:,.2f} for predicting every row positive and "
            f"{self.flag_no_one:,.2f} for every row negative"
        )


def compute_threshold(rule: Rule, predictions: Predictions) -> float:
    """Return the threshold for `rule`, which must not be the default rule: the search tunes that threshold."""
    if rule.threshold is not None:
        return rule.threshold
    ranking = Ranking.from_scores(predictions.log_odds, predictions.labels == 1)
    if rule.costs:
        return _find_min_cost_threshold(ranking, *rule.costs)
    return float(compute_cut_thresholds(ranking)[_find_operating_point(ranking, rule)])


def compute_cut_thresholds(ranking: Ranking) -> Array:
    """Return, for each log-odds score of `ranking`, the probability midway to the next lower score."""
    scores = ranking.thresholds.astype(np.float64)
    return _to_probability((scores + np.append(scores[1:], scores[-1] - 1)) / 2)


def round_threshold(threshold: float, logits: Array) -> float:
    """Round `threshold` to the fewest digits that keep all predictions, so that it can be passed to `select`."""
    predicted = predict_classes(logits, threshold_to_offsets(threshold))
    for digits in range(3, 17):
        rounded = float(f"{threshold:.{digits}g}")
        if rounded < 1 and np.array_equal(predict_classes(logits, threshold_to_offsets(rounded)), predicted):
            return rounded
    return threshold


def _find_min_cost_threshold(ranking: Ranking, false_alarm_cost: float, miss_cost: float) -> float:
    positives = ranking.true_positives[-1]
    costs = false_alarm_cost * ranking.false_positives + miss_cost * (positives - ranking.true_positives)
    if miss_cost * positives < costs.min():  # predicting every row negative costs least
        return float(_to_probability(ranking.thresholds[0].astype(np.float64) + 0.5))
    return float(compute_cut_thresholds(ranking)[costs.argmin()])


def _find_operating_point(ranking: Ranking, rule: Rule) -> int:
    """Return the index with the highest recall at `min_precision`, or the highest precision at `min_recall`."""
    is_feasible = (ranking.precision >= (rule.min_precision or 0)) & (ranking.recall >= (rule.min_recall or 0))
    if not is_feasible.any():
        best = int(np.lexsort((ranking.recall, ranking.precision))[-1])
        raise InputError(
            f"No threshold reaches `min_precision={rule.min_precision}` on validation. The most reachable is "
            f"{np.floor(ranking.precision[best] * 1000) / 1000:.3f}, at recall {ranking.recall[best]:.3f}."
        )
    objective, tie_break = (
        (ranking.recall, ranking.precision) if rule.min_precision else (ranking.precision, ranking.recall)
    )
    return int(np.lexsort((tie_break, objective, is_feasible))[-1])


def _to_probability(log_odds: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS))))


def validate_rule(rule: Rule, n_classes: int) -> None:
    values = rule.model_dump(exclude_none=True)
    if len(values) > 1 and tuple(values) != _COST_NAMES:
        raise InputError(f"Pass only one threshold rule, got {', '.join(f'`{name}`' for name in values)}.")
    for name, value in values.items():
        if n_classes > 2:
            raise InputError(f"`{name}` needs two classes, but this study has {n_classes}.")
        if name in _COST_NAMES:
            if rule.costs is None:
                raise InputError("Pass both `false_alarm_cost` and `miss_cost`: their ratio determines the threshold.")
            if not 0 < value < math.inf:
                raise InputError(f"`{name}` must be a finite number above 0, got {value}.")
        elif not (0 < value < 1 or (value == 1 and name != "threshold")):
            raise InputError(f"`{name}` must lie between 0 and 1, got {value}.")
