"""A model together with its validation predictions: what `select`, `test`, `promote` and `compare` operate on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial

from sealtune.candidates.sources import Source
from sealtune.candidates.thresholds import round_threshold
from sealtune.storage.claims import Claim
from sealtune.storage.development_rows import DevelopmentRows
from sealtune.storage.selection import Selection
from sealtune_objectives.inference.model import DecisionRule, Model
from sealtune_objectives.inference.network import Array
from sealtune_objectives.scoring.decision import offsets_to_threshold, threshold_to_offsets
from sealtune_objectives.scoring.predictions import Metrics, Predictions


@dataclass(frozen=True)
class Candidate:
    build_model: Callable[[DecisionRule, bool], Model]
    """Takes `is_refit`, and is called on first use. A summary needs neither the weights nor the user's code."""
    out_of_fold_logits: Array
    """`[row, class]`, for `rows.validation_indices`. They come from `fold_model`, as all validation metrics do."""
    sources: tuple[Source, ...]
    """What its members come from, best trial first."""
    is_refit: bool
    rows: DevelopmentRows
    tuned_rule: DecisionRule
    """The rule with the best F1 on `out_of_fold_logits`."""
    selection: Selection

    @property
    def trial(self) -> FrozenTrial:
        """Its only trial, or the best one of an ensemble."""
        assert self.sources[0].trial
        return self.sources[0].trial

    @property
    def trial_numbers(self) -> list[int]:
        return [source.trial.number for source in self.sources if source.trial]

    @property
    def name(self) -> str:
        """A short name for its runs and its logged model in MLflow."""
        name = "ensemble" if self.selection.ensemble else f"trial {self.trial.number}"
        return f"{name} refit" if self.is_refit else name

    @property
    def params(self) -> dict[str, Any]:
        """The params of its runs and its logged model in MLflow."""
        params = {"members": self.describe_sources()} if self.selection.ensemble else dict(self.trial.params)
        return params | {"val_metrics_from": "the fold models, not this refit"} if self.is_refit else params

    @cached_property
    def model(self) -> Model:
        """The model that is tested, promoted and served."""
        return self.build_model(self.decision_rule, self.is_refit)

    @cached_property
    def fold_model(self) -> Model:
        """The model whose members were validated. It differs from `model` only if `is_refit`."""
        return self.build_model(self.decision_rule, False) if self.is_refit else self.model

    @property
    def decision_rule(self) -> DecisionRule:
        threshold = self.selection.threshold
        return self.tuned_rule if threshold is None else DecisionRule(threshold_to_offsets(threshold).tolist())

    @property
    def threshold(self) -> float | None:
        """None with more than two classes."""
        offsets = self.decision_rule.offsets
        return offsets_to_threshold(np.array(offsets)) if len(offsets) == 2 else None

    @cached_property
    def rounded_threshold(self) -> float | None:
        return None if self.threshold is None else round_threshold(self.threshold, self.out_of_fold_logits)

    @cached_property
    def predictions(self) -> Predictions:
        return self.rows.build_predictions(self.out_of_fold_logits, self.decision_rule)

    @cached_property
    def tuned_predictions(self) -> Predictions:
        """The predictions under `tuned_rule`, whichever operating point is selected."""
        return self.rows.build_predictions(self.out_of_fold_logits, self.tuned_rule)

    @cached_property
    def metrics(self) -> Metrics:
        return self.predictions.compute_metrics()

    def describe_sources(self) -> str:
        numbers = ", ".join(map(str, self.trial_numbers))
        trials = f"trials {numbers}" if len(self.trial_numbers) > 1 else f"trial {numbers}"
        trees = " and boosted trees" if self.selection.has_trees else ""
        return f"the ensemble of {trials}{trees}" if self.selection.ensemble else trials

    def describe_model(self) -> str:
        return f"the refit of {self.describe_sources()}" if self.is_refit else self.describe_sources()

    def describe_operating_point(self) -> str:
        rule = self.selection.rule
        if self.threshold is None or rule.threshold:
            return rule.describe()
        return f"threshold {self.rounded_threshold}, for {rule.describe()}"

    def is_scored_by(self, claim: Claim) -> bool:
        """Return False if `select` has changed the trial or the threshold since `claim`."""
        return claim.model_digest == self.model.digest
