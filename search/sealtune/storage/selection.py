"""The stored result of `select`: a trial or the ensemble, a threshold, and the rule that produced the threshold."""

import math
import shlex
from typing import Literal

from pydantic import BaseModel

from sealtune_objectives.formatting import format_number


class Rule(BaseModel, frozen=True):
    """The threshold arguments of `select`. With no field set, the threshold maximizes F1."""

    threshold: float | None = None
    min_precision: float | None = None
    min_recall: float | None = None
    false_alarm_cost: float | None = None
    miss_cost: float | None = None

    @property
    def is_default(self) -> bool:
        return self == Rule()

    @property
    def costs(self) -> tuple[float, float] | None:
        """The costs of a false positive and of a false negative, if both are set."""
        if self.false_alarm_cost is None or self.miss_cost is None:
            return None
        return self.false_alarm_cost, self.miss_cost

    def matches(self, other: "Rule") -> bool:
        """Return whether both rules choose the same threshold, as costs with equal ratios do."""
        if self.costs and other.costs:
            return math.isclose(self.costs[0] / self.costs[1], other.costs[0] / other.costs[1])
        return self == other

    def describe(self) -> str:
        if self.costs:
            false_alarm, miss = map(format_number, self.costs)
            return f"the least cost at {false_alarm} a false alarm and {miss} a miss"
        if self.min_precision:
            return f"a precision of at least {self.min_precision:g}"
        if self.min_recall:
            return f"a recall of at least {self.min_recall:g}"
        return f"the fixed threshold {self.threshold}" if self.threshold else "the best F1"


class Selection(BaseModel):
    """The user's choice. `trial` and `threshold` are None where the search's result applies."""

    format: Literal[3] = 3
    trial: int | None = None
    threshold: float | None = None
    rule: Rule = Rule()
    ensemble: bool = False
    has_trees: bool = False
    """Whether the ensemble includes the trees baseline. A baseline that is fitted later must not change the model."""
    threshold_trials: list[int] | None = None
    """The trials for which `threshold` was computed. Older selections name theirs in `trial`."""
    tested_digest: str | None = None
    """Set by `finalize`: the digest of the tested model, which the final fit of the same recipe replaces."""


def format_select_command(study_name: str, rule: Rule, trial_number: int | None = None, ensemble: bool = False) -> str:
    words = ["sealtune", "select", study_name]
    if ensemble:
        words.append("--ensemble")
    elif trial_number is not None:
        words += ["--trial", str(trial_number)]
    for name, value in rule.model_dump(exclude_none=True).items():
        words += [f"--{name.replace('_', '-')}", repr(value).removesuffix(".0")]
    return shlex.join(words)
