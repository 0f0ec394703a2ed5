"""Summarizes a study for `tune`, `status`, the MLflow run description and the report."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from optuna.trial import FrozenTrial

from sealtune.candidates.candidate import SPLIT_TEST_HINT, Candidate, load_candidate, sort_trials
from sealtune.candidates.operating_point import Costs
from sealtune.candidates.sources import load_refit_record, load_validation_outputs
from sealtune.guard.status import TestStatus, get_test_status
from sealtune.review.messages import VerbatimText
from sealtune.review.search_diagnostics import (
    EnsembleComparison,
    SearchTrend,
    compare_with_baselines,
    load_trial_predictions,
)
from sealtune.storage.claims import RETEST_HINT, Claim
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import TrialMetrics, is_default_trial, is_feasible
from sealtune.tracking.trial_runs import describe_failure
from sealtune.tracking.ui import FINAL_TEST_LABEL
from sealtune_objectives.formatting import format_count, format_value
from sealtune_objectives.scoring.metrics import compute_trivial_f1
from sealtune_objectives.scoring.predictions import Metrics
from sealtune_objectives.scoring.uncertainty import Difference

LEADERBOARD_LENGTH = 10
_MAX_LISTED_CAUSES = 3
_STATE_NAMES = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}


@dataclass(frozen=True)
class LeaderboardEntry:
    trial: FrozenTrial
    is_winner: bool
    is_tied: bool
    """Whether its paired difference from the winner is within noise."""
    is_member: bool
    """Whether it is in the selected ensemble."""

    def as_dict(self) -> dict[str, Any]:
        metrics = TrialMetrics.from_trial(self.trial)
        return {
            "trial": self.trial.number,
            "val_f1": self.trial.value,
            "val_f1_interval": [metrics.val_f1_low, metrics.val_f1_high],
            "params": self.trial.params,
            "winner": self.is_winner,
            "ties_with_winner": self.is_tied,
        }


class Summary:
    def __init__(self, study: StudyStore) -> None:
        self.candidate = candidate = load_candidate(study)
        self.study = study
        self.manifest = study.manifest
        self.trials = study.trials.list_trials()
        self.test_status = get_test_status(self.study)
        self._tuned = candidate.tuned_predictions
        self._trial_predictions = load_trial_predictions(study, candidate.trial)
        listed_trials = sort_trials(self.trials)[:LEADERBOARD_LENGTH]
        listed_trials += [
            source.trial for source in candidate.sources if source.trial and source.trial not in listed_trials
        ]
        members = candidate.trial_numbers if candidate.selection.ensemble else []
        self.leaderboard = [
            LeaderboardEntry(
                trial, trial.number == candidate.trial.number, self._is_tied(trial), trial.number in members
            )
            for trial in listed_trials
        ]
        self.param_names = list({name: None for entry in self.leaderboard for name in entry.trial.params})
        self.baselines = compare_with_baselines(candidate, study.load_baselines(), len(self.trials))
        self.floor_f1 = compute_trivial_f1(self._tuned.labels, self._tuned.n_classes)

    @cached_property
    def ensemble(self) -> EnsembleComparison | None:
        return EnsembleComparison.from_candidate(self.study, self.candidate)

    @cached_property
    def search_trend(self) -> SearchTrend:
        return SearchTrend.from_trials(self.study, self.trials)

    @cached_property
    def failures(self) -> dict[str, list[int]]:
        """The numbers of the failed trials by cause, the most frequent cause first."""
        numbers: dict[str, list[int]] = {}
        for trial in self.trials:
            if cause := describe_failure(trial):
                numbers.setdefault(cause, []).append(trial.number)
        return dict(sorted(numbers.items(), key=lambda item: -len(item[1])))

    @property
    def beats_floor(self) -> bool:
        """Whether the lower bound of the F1 interval exceeds `floor_f1`.

        It uses the F1-optimal threshold, because a recall or cost rule may lower F1 on purpose.
        """
        return self._tuned.f1_interval[0] > self.floor_f1

    @property
    def changed_since_test(self) -> bool:
        return self.test_status.own is not None and not self.candidate.is_scored_by(self.test_status.own)

    def format_floor_warning(self) -> str:
        floor_name = "the all-positive floor" if self._tuned.n_classes == 2 else "the floor that guessing reaches"
        return f"The model is no better than {floor_name}, {self.candidate.metrics.f1_name} {self.floor_f1:.3f}."

    def _compute_costs(self, metrics: Metrics) -> Costs | None:
        costs = self.candidate.selection.rule.costs
        return Costs.from_confusion(metrics.confusion, *costs) if costs else None

    def build_sentences(self) -> list[str]:
        """Return the summary as sentences. Advice is included only if the user has a decision to make."""
        candidate = self.candidate
        states = Counter(trial.state.name for trial in self.trials)
        counts = ", ".join(f"{states[status]} {word}" for status, word in _STATE_NAMES.items() if states[status])
        operating_point = "" if candidate.threshold is None else f" at {candidate.describe_operating_point()}"
        sentences = [
            f"Study {self.study.name!r}: {format_count(len(self.trials), 'trial')} ({counts}).",
            *self._describe_failures(),
            VerbatimText(self._describe_selection()),
            f"Validation {candidate.metrics.headline()}, optimistic because it was chosen on these rows. Precision "
            f"{candidate.metrics.precision:.3f}, recall {candidate.metrics.recall:.3f}{operating_point}.",
        ]
        sentences += self._describe_constraints()
        if candidate.is_refit:
            sentences.append(self._describe_refit())
        if costs := self._compute_costs(candidate.metrics):
            sentences.append(f"Cost on the {candidate.metrics.rows:,} validation rows: {costs.describe()}.")
        if not self.beats_floor:
            sentences.append(self.format_floor_warning())
        sentences += self._describe_baselines()
        if not self.test_status.own:  # a tested study takes no more trials, and another model would be untested
            sentences += self._list_advice()
        return [*sentences, *self._describe_test()]

    def describe_claim(self, claim: Claim) -> str:
        is_before_final_fit = self.candidate.is_final and self.candidate.is_scored_by(claim)
        return claim.describe() + (f" That is the result of {FINAL_TEST_LABEL}." if is_before_final_fit else "")

    def get_next_command(self) -> str:
        command = "test" if self.test_status.is_available else "promote"
        return f"sealtune {command} {shlex.quote(self.study.name)}"

    def as_dict(self) -> dict[str, Any]:
        candidate = self.candidate
        metrics = self.candidate.metrics
        earlier = self.test_status.spent_by
        has_default = any(map(is_default_trial, sort_trials(self.trials[:1])))
        gain = self._compute_gain_over(self.trials[0]) if has_default else None
        costs = self._compute_costs(metrics)
        return {
            "study": self.study.name,
            "trials": len(self.trials),
            "states": dict(Counter(_STATE_NAMES[trial.state.name] for trial in self.trials)),
            "epochs_trained": sum(TrialMetrics.from_trial(trial).epochs_trained for trial in self.trials),
            "trial": candidate.trial.number,
            "params": candidate.trial.params,
            "model": candidate.describe_model(),
            "refit": candidate.is_refit,
            "final": candidate.is_final,
            "members": list_members(self.study, candidate),
            "failures": [{"cause": cause, "trials": numbers} for cause, numbers in self.failures.items()],
            "ensemble": self.ensemble.as_dict() if self.ensemble else None,
            "more_trials_may_help": self.search_trend.may_improve,
            "threshold": candidate.threshold,
            "rule": candidate.selection.rule.model_dump(exclude_none=True),
            "operating_point": candidate.describe_operating_point(),
            "cost": asdict(costs) if costs else None,
            **{f"val_{name}": value for name, value in metrics.model_dump().items()},
            "val_f1_is_optimistic": True,
            "floor_f1": self.floor_f1,
            "beats_floor": self.beats_floor,
            "beats_default": gain.value > gain.margin if gain else None,
            "baselines": {baseline.name: baseline.as_dict() for baseline in self.baselines},
            "classes": self.manifest.class_names,
            "features": list(self.manifest.features),
            "rows": self.manifest.rows,
            "split": self.manifest.split_kind,
            "later_look": self.manifest.later_look,
            "test_available": self.test_status.is_available,
            "changed_since_test": self.changed_since_test,
            "test_state": self.test_status.state,
            "test": self.test_status.own.as_dict() if self.test_status.own else None,
            "earlier": earlier.as_dict() if earlier else None,
            "history": [claim.as_dict() for claim in self.test_status.history],
            "leaderboard": [entry.as_dict() for entry in self.leaderboard],
            "warnings": self.manifest.warnings,
        }

    def _describe_failures(self) -> Iterator[str]:
        causes = list(self.failures.items())
        for cause, (first, *others) in causes[:_MAX_LISTED_CAUSES]:
            yield VerbatimText(f"Trial {first}{f' and {len(others)} more' if others else ''} failed: {cause}")
        if count := sum(len(numbers) for _, numbers in causes[_MAX_LISTED_CAUSES:]):
            yield f"{format_count(count, 'more trial')} failed for other causes, which their runs in MLflow give."

    def _list_advice(self) -> Iterator[str]:
        if self.ensemble and self.ensemble.needs_decision:
            yield self.ensemble.describe()
        if self.search_trend.may_improve:
            yield self.search_trend.sentence
        if not self.study.trials.has_reached(self.manifest.settings.trials):
            yield f"It has not reached its {self.manifest.settings.trials} trials; the same `tune` resumes it."

    def _describe_test(self) -> Iterator[str]:
        claim = self.test_status.own
        if claim is None:
            yield describe_status(self.test_status, self.manifest.rows["test"], self.manifest.later_look)
            return
        yield f"Test: {self.describe_claim(claim)}"
        if self.changed_since_test:
            yield "That test was of another trial or threshold: the model chosen now is untested."
        elif claim.result and (costs := self._compute_costs(claim.result)):
            scope = f", for {FINAL_TEST_LABEL}" if self.candidate.is_final else ""
            yield f"Cost on the {claim.result.rows:,} test rows{scope}: {costs.describe()}."

    def _describe_selection(self) -> str:
        candidate = self.candidate
        selection, best = candidate.selection, sort_trials(self.trials)[0]
        params = ", ".join(f"{name} {format_value(value)}" for name, value in candidate.trial.params.items())
        with_params = f", with {params}" if params and not selection.ensemble else ""
        is_default = selection.trial is None and not selection.ensemble and selection.rule.is_default
        sentence = f"{'Best' if is_default else 'Selected'}: {candidate.describe_sources()}{with_params}."
        if selection.trial is None and candidate.trial.number != best.number:
            sentence += f" With trial {best.number}, the best by F1, no threshold gives {selection.rule.describe()}."
        return sentence

    def _describe_constraints(self) -> Iterator[str]:
        if not is_feasible(trial := self.candidate.trial):
            yield f"The selected trial violates its constraints, which must be at most 0: {trial.constraints}."
        elif count := sum(trial.value is not None and not is_feasible(trial) for trial in self.trials):
            yield f"The ranking excludes {format_count(count, 'complete trial')} with a violated constraint."

    def _describe_refit(self) -> str:
        is_final = self.candidate.is_final
        tested = "no held-out rows are left to score the final fit" if is_final else "only the test scores the refit"
        scope = f"The validation scores and the threshold come from its fold models; {tested}."
        refits = [refit for source in self.candidate.sources if (refit := load_refit_record(self.study, source))]
        if len(refits) < len(self.candidate.sources):
            return f"The refit has not been trained yet; the same `tune` trains it. {scope}"
        total = self.manifest.rows["development"] + (self.manifest.rows["test"] if is_final else 0)
        training = f"all {total:,} development{' and test' if is_final else ''} rows"
        if holdout_count := total - min(refit.training_row_count for refit in refits):
            training += f", except for {holdout_count:,} that a member with early stopping needs as a holdout"
        if len(refits) == 1 and (epoch_count := refits[0].epoch_count):
            training += f", for {format_count(epoch_count, 'epoch')}"
        return f"The model is {self.candidate.describe_model()} on {training}. {scope}"

    def _describe_baselines(self) -> Iterator[str]:
        if self.baselines and self.candidate.selection.threshold is not None:
            yield f"At the threshold of its best F1 it scores {self._tuned.f1:.3f}."
        for baseline in self.baselines:
            yield baseline.describe()
            is_better = baseline.difference.value < -baseline.difference.margin
            if baseline.name == "trees" and is_better and self.manifest.settings.fit != "trees":
                yield "To tune trees instead, run `tune` with `fit='trees'` under a new `name`."

    def _compute_gain_over(self, trial: FrozenTrial) -> Difference:
        best_of = max(len(self.trials) - 1, 1)
        return self._trial_predictions.compute_gain(load_trial_predictions(self.study, trial), best_of)

    def _is_tied(self, trial: FrozenTrial) -> bool:
        return trial.number != self.candidate.trial.number and self._compute_gain_over(trial).is_within_margin


def list_members(study: StudyStore, candidate: Candidate) -> list[dict[str, Any]]:
    members = []
    for source in candidate.sources:
        refit = load_refit_record(study, source) if candidate.is_refit else None
        if source.trial:
            val_f1 = source.trial.value
        else:
            val_f1 = study.rows.build_predictions(*load_validation_outputs(study, [source])).f1
        member = {
            "trial": source.trial.number if source.trial else None,
            "baseline": None if source.trial else source.key,
            "weight": source.weight,
            "val_f1": val_f1,
            "refit": refit.model_dump(exclude={"reference_indices"}) if refit else None,
        }
        members.append(member)
    return members


def describe_status(status: TestStatus, test_rows: int, later_look: bool) -> str:
    if status.own:
        return f"Test: {status.own.describe()}"
    if status.spent_by:
        return f"This study cannot be tested: {status.spent_by.describe()} {RETEST_HINT}"
    label = " Their score will be a later look at used data." if later_look else ""
    return f"Test: {test_rows:,} rows are sealed, and can be scored once.{label}"


def describe_split(split: StudyStore, status: TestStatus) -> list[str]:
    """Return the sentences that summarize a split created by `seal`, which has no trials."""
    manifest = split.manifest
    sentences = [
        f"Split {split.name!r}: {manifest.split_kind}, of {manifest.rows['development']:,} development rows, for "
        f"{manifest.settings.target!r}.",
        describe_status(status, manifest.rows["test"], manifest.later_look),
    ]
    return [*sentences, SPLIT_TEST_HINT] if status.state == "sealed" else sentences
