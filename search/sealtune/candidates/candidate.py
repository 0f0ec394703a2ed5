"""The candidate that a selection describes: its trials, its model and its validation predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial

from sealtune.candidates.operating_point import compute_threshold, round_threshold, validate_rule
from sealtune.candidates.sources import TREES, Source, build_model, list_ensemble_sources, load_validation_outputs
from sealtune.errors import InputError, SealtuneError
from sealtune.storage.claims import Claim
from sealtune.storage.selection import Rule, Selection
from sealtune.storage.study_store import DevelopmentRows, StudyStore
from sealtune.storage.trials import is_feasible
from sealtune.tracking.store import redact_secrets
from sealtune_objectives.inference.model import DecisionRule, Model
from sealtune_objectives.inference.network import Array
from sealtune_objectives.scoring.decision import offsets_to_threshold, threshold_to_offsets
from sealtune_objectives.scoring.predictions import Metrics, Predictions


@dataclass(frozen=True)
class Candidate:
    build_model: Callable[[DecisionRule, bool], Model]
    """Maps a decision rule and `is_refit` to the model. It is lazy, because a summary needs no weights."""
    out_of_fold_logits: Array
    """`[row, class]`, for `rows.validation_indices`. They come from `fold_model`, as all validation metrics do."""
    sources: tuple[Source, ...]
    """The trials and the baseline that provide its members, best trial first."""
    is_refit: bool
    rows: DevelopmentRows
    tuned_rule: DecisionRule
    """The rule with the best F1 on `out_of_fold_logits`."""
    selection: Selection

    @property
    def is_final(self) -> bool:
        """Whether `model` is the final fit on the development and test rows. It then counts as a refit."""
        return self.selection.tested_digest is not None

    @property
    def refit_name(self) -> str:
        return "final fit" if self.is_final else "refit"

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
        return f"{name} {self.refit_name}" if self.is_refit else name

    @property
    def params(self) -> dict[str, Any]:
        """The params of its runs and its logged model in MLflow."""
        params = {"members": self.describe_sources()} if self.selection.ensemble else dict(self.trial.params)
        return (
            params | {"val_metrics_from": f"the fold models, not this {self.refit_name}"} if self.is_refit else params
        )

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
        """The threshold as every page prints it: the user's own number, or the shortest equivalent one."""
        if self.threshold is None:
            return None
        return self.selection.rule.threshold or round_threshold(self.threshold, self.out_of_fold_logits)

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
        return f"the {self.refit_name} of {self.describe_sources()}" if self.is_refit else self.describe_sources()

    def describe_operating_point(self) -> str:
        rule = self.selection.rule
        if self.threshold is None or rule.threshold:
            return rule.describe()
        return f"threshold {self.rounded_threshold}, for {rule.describe()}"

    def is_scored_by(self, claim: Claim) -> bool:
        """Return False if `select` has changed the trial or the threshold since `claim`.

        A final fit has the claim of the model that it replaced.
        """
        return claim.model_digest == (self.selection.tested_digest or self.model.digest)


SPLIT_TEST_HINT = "It is tested in Python, by `split.test(model)`."


def sort_trials(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    """Return the complete trials that satisfy their constraints, by descending validation F1. Ties keep their order."""
    return list(filter(is_feasible, _sort_complete_trials(trials)))


def _sort_complete_trials(trials: list[FrozenTrial]) -> list[FrozenTrial]:
    return sorted((trial for trial in trials if trial.value is not None), key=lambda trial: -(trial.value or 0))


def load_candidate(study: StudyStore, selection: Selection | None = None) -> Candidate:
    """Return the candidate for `selection`, which defaults to the stored one.

    If better trials have finished since its threshold was computed, its rule is applied to them. If they cannot satisfy
    the rule, the earlier trials remain.
    """
    if study.manifest.guard_only:
        raise InputError(f"{study.name!r} is a split that `sealtune.seal` made, with no model. {SPLIT_TEST_HINT}")
    selection = selection or study.load_selection()
    complete = _list_complete_trials(study)
    if selection.trial is not None:
        return _build_candidate(study, [_find_trial(study.name, complete, selection.trial)], selection)
    candidate = _build_candidate(study, sort_trials(complete), selection)
    if selection.threshold_trials in (None, candidate.trial_numbers):
        return candidate
    try:
        return apply_rule(candidate, selection.rule)
    except InputError:  # no threshold reaches `min_precision`
        earlier = [trial for trial in complete if trial.number in (selection.threshold_trials or ())]
        return _build_candidate(study, earlier, selection)


def apply_rule(candidate: Candidate, rule: Rule) -> Candidate:
    """Return `candidate` with the threshold that `rule` gives on its validation predictions."""
    if rule.is_default:
        return candidate
    threshold = compute_threshold(rule, candidate.tuned_predictions)
    update = {"rule": rule, "threshold": threshold, "threshold_trials": candidate.trial_numbers}
    return replace(candidate, selection=candidate.selection.model_copy(update=update))


def _build_candidate(study: StudyStore, sorted_trials: list[FrozenTrial], selection: Selection) -> Candidate:
    sources: tuple[Source, ...] = (Source(sorted_trials[0]),)
    if selection.ensemble:
        sources = list_ensemble_sources(sorted_trials, selection.has_trees)
    is_final = selection.tested_digest is not None
    sources = tuple(replace(source, is_final=is_final) for source in sources)
    logits, tuned_rule = load_validation_outputs(study, sources)
    return Candidate(
        build_model=partial(build_model, study, sources),
        out_of_fold_logits=logits,
        sources=sources,
        is_refit=is_final or bool(study.manifest.settings.refit),
        rows=study.rows,
        tuned_rule=tuned_rule,
        selection=selection,
    )


def build_ensemble_selection(study: StudyStore) -> Selection:
    """Return the selection of the ensemble, which includes the trees baseline if the study has fitted it."""
    return Selection(ensemble=True, has_trees=TREES in study.load_baselines())


def _list_complete_trials(study: StudyStore) -> list[FrozenTrial]:
    """Return the complete trials, best first. Raises `SealtuneError` unless one of them satisfies its constraints."""
    trials = study.trials.list_trials()
    complete = _sort_complete_trials(trials)
    if any(map(is_feasible, complete)):
        return complete
    failures = [failure for trial in trials if (failure := trial.user_attrs.get("failure"))]
    reason = "no trial has finished. Run its `tune` command again."
    if complete:
        reason = (
            f"no complete trial satisfies its constraints, which must be at most 0. Trial {complete[0].number} has "
            f"{complete[0].constraints}. Run `tune` again with more `trials`, and `enqueue` params that satisfy them."
        )
    elif failures:
        cause = redact_secrets(failures[0])
        reason = f"all {len(failures)} trials failed. The first: {cause} Fix that, and use a new `name`."
    error_type = InputError if failures and not complete else SealtuneError
    raise error_type(f"Study {study.name!r} has no model: {reason}")


def _find_trial(study_name: str, sorted_trials: list[FrozenTrial], number: int) -> FrozenTrial:
    for trial in sorted_trials:
        if trial.number == number:
            return trial
    best_numbers = ", ".join(str(trial.number) for trial in sort_trials(sorted_trials)[:10])
    raise InputError(f"Trial {number} is not a complete trial of {study_name!r}. The best are {best_numbers}.")


def select_candidate(study: StudyStore, trial: int | None, ensemble: bool, rule: Rule) -> Candidate:
    """Return the candidate for the arguments of `select`. A rule alone keeps an earlier `trial` or `ensemble`.

    After `finalize`, a call without arguments returns to the tested model.
    """
    stored = study.load_selection()
    if stored.tested_digest and trial is None and not ensemble and rule.is_default:
        return load_candidate(study, stored.model_copy(update={"tested_digest": None}))
    if not rule.is_default:
        validate_rule(rule, len(study.manifest.classes))
        if trial is None and not ensemble:
            trial, ensemble = stored.trial, stored.ensemble
    if ensemble and trial is not None:
        raise InputError(f"`ensemble=True` takes the best trials, so it excludes `trial={trial}`. Pass only one.")
    candidate = load_candidate(study, build_ensemble_selection(study) if ensemble else Selection(trial=trial))
    if ensemble and len(candidate.sources) < 2:
        raise InputError(
            f"`ensemble=True` needs two members, but study {study.name!r} has 1 complete trial and no trees baseline. "
            f"Run `tune` again with more `trials`."
        )
    return apply_rule(candidate, rule)
