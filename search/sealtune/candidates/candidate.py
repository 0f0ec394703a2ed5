"""The candidate that a selection describes: its trials, model, validation predictions and threshold."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial

from sealtune.candidates.sources import TREES, Source, build_model, list_ensemble_sources, load_validation_outputs
from sealtune.errors import InputError, SealtuneError
from sealtune.storage.claims import Claim
from sealtune.storage.selection import Rule, Selection
from sealtune.storage.study_store import DevelopmentRows, StudyStore
from sealtune.storage.trials import is_feasible
from sealtune.tracking.store import redact_secrets
from sealtune_objectives.inference.model import DecisionRule, Model
from sealtune_objectives.inference.network import Array, predict_classes
from sealtune_objectives.scoring.decision import offsets_to_threshold, threshold_to_offsets
from sealtune_objectives.scoring.metrics import Ranking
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
    def is_final(self) -> bool:
        """Whether `model` is the final fit on the development and test rows. It then counts as a refit."""
        return self.selection.tested_digest is not None

    @property
    def _refit_name(self) -> str:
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
        return f"{name} {self._refit_name}" if self.is_refit else name

    @property
    def params(self) -> dict[str, Any]:
        """The params of its runs and its logged model in MLflow."""
        params = {"members": self.describe_sources()} if self.selection.ensemble else dict(self.trial.params)
        return (
            params | {"val_metrics_from": f"the fold models, not this {self._refit_name}"} if self.is_refit else params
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
        return f"the {self._refit_name} of {self.describe_sources()}" if self.is_refit else self.describe_sources()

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


_MAX_LOG_ODDS = 30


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


_COST_NAMES = ("false_alarm_cost", "miss_cost")


def select_candidate(study: StudyStore, trial: int | None, ensemble: bool, rule: Rule) -> Candidate:
    """Return the candidate for the arguments of `select`. A rule alone keeps an earlier `trial` or `ensemble`.

    After `finalize`, a call without arguments returns to the tested model.
    """
    stored = study.load_selection()
    if stored.tested_digest and trial is None and not ensemble and rule.is_default:
        return load_candidate(study, stored.model_copy(update={"tested_digest": None}))
    if not rule.is_default:
        _validate_rule(rule, len(study.manifest.classes))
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


def _validate_rule(rule: Rule, n_classes: int) -> None:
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
