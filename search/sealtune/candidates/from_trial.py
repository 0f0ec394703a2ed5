"""Builds the candidate that a selection describes: the best trial, a selected trial, or the ensemble."""

from dataclasses import replace
from functools import partial

from optuna.trial import FrozenTrial

from sealtune.candidates.candidate import Candidate
from sealtune.candidates.sources import TREES, Source, build_model, list_ensemble_sources, load_validation_outputs
from sealtune.candidates.thresholds import compute_threshold
from sealtune.errors import InputError, SealtuneError
from sealtune.storage.selection import Rule, Selection
from sealtune.storage.study_store import StudyStore
from sealtune.storage.trials import is_feasible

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
    logits, tuned_rule = load_validation_outputs(study, sources)
    return Candidate(
        build_model=partial(build_model, study, sources),
        out_of_fold_logits=logits,
        sources=sources,
        is_refit=bool(study.manifest.settings.refit),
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
        reason = f"all {len(failures)} trials failed. The first: {failures[0]} Fix that, and use a new `name`."
    raise SealtuneError(f"Study {study.name!r} has no model: {reason}")


def _find_trial(study_name: str, sorted_trials: list[FrozenTrial], number: int) -> FrozenTrial:
    for trial in sorted_trials:
        if trial.number == number:
            return trial
    best_numbers = ", ".join(str(trial.number) for trial in sort_trials(sorted_trials)[:10])
    raise InputError(f"Trial {number} is not a complete trial of {study_name!r}. The best are {best_numbers}.")
