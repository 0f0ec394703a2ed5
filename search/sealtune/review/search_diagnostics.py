"""Compares a candidate, on validation predictions, with earlier trials, the ensemble and the baselines."""

from dataclasses import dataclass
from typing import Any

from optuna.trial import FrozenTrial

from sealtune.candidates.candidate import Candidate, build_ensemble_selection, load_candidate, sort_trials
from sealtune.storage.selection import Rule, format_select_command
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trial_file import TrialOutputs
from sealtune.tuning.sampling import Coverage, is_grid_covered
from sealtune_objectives.inference.model import DecisionRule
from sealtune_objectives.scoring.decision import offsets_to_threshold
from sealtune_objectives.scoring.predictions import Metrics, Predictions
from sealtune_objectives.scoring.uncertainty import Difference

_MIN_TRIALS_FOR_TREND = 8


def load_trial_predictions(study: StudyStore, trial: FrozenTrial) -> Predictions:
    """Return a complete trial's validation predictions, at the threshold of its best F1."""
    outputs = study.trials.load_outputs(trial.number)
    return study.rows.build_predictions(outputs.logits, DecisionRule(outputs.offsets.tolist()))


@dataclass(frozen=True)
class SearchTrend:
    """Whether the second half of the search improved on the first by more than noise."""

    may_improve: bool | None
    """None if there are too few trials to tell."""
    sentence: str = ""
    """The evidence, if `may_improve`."""

    @classmethod
    def from_trials(cls, study: StudyStore, trials: list[FrozenTrial]) -> "SearchTrend":
        coverage = Coverage()
        for trial in trials:
            if trial.params or trial.value is not None:  # otherwise it ended before any param was suggested
                coverage.add_trial(trial)
        grid = trials[-1].system_attrs.get("search_space")  # that of a `GridSampler`, whose points may lie in ranges
        if coverage.is_complete or (grid and is_grid_covered(grid, trials)):
            return cls(False)
        earlier_count = len(trials) // 2
        later_count = len(trials) - earlier_count
        earlier, best = sort_trials(trials[:earlier_count]), sort_trials(trials)[0]
        if len(trials) < _MIN_TRIALS_FOR_TREND or not earlier:
            return cls(None)
        gain = load_trial_predictions(study, best).compute_gain(load_trial_predictions(study, earlier[0]), later_count)
        if gain.is_within_margin:
            return cls(False)
        comparison = f"the last {later_count} trials improved on the best of the first {earlier_count}"
        return cls(True, f"More trials are likely to help: {comparison} by {gain.describe()}.")


@dataclass(frozen=True)
class EnsembleComparison:
    """The ensemble beside its best trial, each at the threshold of its best F1."""

    ensemble: Candidate
    metrics: Metrics
    gain: Difference
    command: str | None
    """The command that selects the ensemble, or None if it is selected."""

    @classmethod
    def from_candidate(cls, study: StudyStore, candidate: Candidate) -> "EnsembleComparison | None":
        """Return None if the study has only one possible member."""
        is_selected = candidate.selection.ensemble
        ensemble = candidate if is_selected else load_candidate(study, build_ensemble_selection(study))
        if len(ensemble.sources) < 2:
            return None
        predictions = ensemble.tuned_predictions
        gain = predictions.compute_gain(load_trial_predictions(study, ensemble.trial))
        command = None if is_selected else format_select_command(study.name, Rule(), ensemble=True)
        return cls(ensemble, predictions.compute_metrics(), gain, command)

    @property
    def needs_decision(self) -> bool:
        """Whether the model that is not selected, the ensemble or its best trial, is better by more than noise."""
        return not self.gain.is_within_margin and (self.gain.value > 0) == (self.command is not None)

    def describe(self) -> str:
        low, high = self.metrics.f1_interval
        trial = self.ensemble.trial
        sentence = (
            f"Validation {self.metrics.f1_name} is {self.metrics.f1:.3f} ({low:.3f} to {high:.3f}) for "
            f"{self.ensemble.describe_sources()}, against {trial.value:.3f} for trial {trial.number} alone: "
            f"{self.gain.describe()}."
        )
        return f"{sentence} To use the ensemble, run `{self.command}`." if self.command else sentence

    def as_dict(self) -> dict[str, Any]:
        return {
            "selected": self.command is None,
            "val_f1": self.metrics.f1,
            "val_f1_interval": self.metrics.f1_interval,
            "best_trial_val_f1": self.ensemble.trial.value,
            "difference": self.gain.value,
            "margin": self.gain.margin,
        }


_TITLES = {"linear": "logistic regression", "trees": "boosted trees"}


@dataclass(frozen=True)
class Baseline:
    name: str
    metrics: Metrics
    threshold: float | None
    difference: Difference
    """The candidate's F1 minus the baseline's, each at its F1-optimal threshold."""

    @property
    def title(self) -> str:
        return _TITLES[self.name]

    def describe(self) -> str:
        low, high = self.metrics.f1_interval
        relation = "beats" if self.difference.value > 0 else "loses to"
        if self.difference.is_within_margin:
            relation = "is level with"
        return (
            f"It {relation} the baseline of {self.title}, {self.metrics.f1_name} {self.metrics.f1:.3f} "
            f"({low:.3f} to {high:.3f}): "
            f"{self.difference.describe()}."
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            "val_f1": self.metrics.f1,
            "val_f1_interval": self.metrics.f1_interval,
            "difference": self.difference.value,
            "margin": self.difference.margin,
        }


def compare_with_baselines(
    candidate: Candidate, outputs_by_name: dict[str, TrialOutputs], trial_count: int
) -> list[Baseline]:
    tuned = candidate.tuned_predictions
    baselines = []
    for name, outputs in outputs_by_name.items():
        baseline = candidate.rows.build_predictions(outputs.logits, DecisionRule(outputs.offsets.tolist()))
        metrics = baseline.compute_metrics()
        # Selection from many trials biases the candidate's F1 upward, so only a positive difference is corrected.
        best_of = trial_count if tuned.f1 > metrics.f1 else 1
        threshold = offsets_to_threshold(outputs.offsets) if tuned.n_classes == 2 else None
        baselines.append(Baseline(name, metrics, threshold, tuned.compute_gain(baseline, best_of)))
    return baselines
