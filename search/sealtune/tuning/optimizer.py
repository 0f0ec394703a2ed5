"""Resolves the settings of a search to Optuna's objects, and runs Optuna's ask and tell with them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import optuna
from optuna import Study
from optuna.pruners import BasePruner, WilcoxonPruner
from optuna.samplers import BaseSampler, GridSampler, PartialFixedSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from sealtune.errors import InputError
from sealtune.settings import SAMPLER_NAMES, Settings, suggest_close_match
from sealtune.storage.functions import FunctionRegistry
from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.search_state import SearchState, restore_format_1_sampler
from sealtune.storage.trials import CODE_DIGEST_ATTR, IS_DEFAULT_KEY, PARAMS_KEY, is_feasible
from sealtune.tuning.default_spaces import build_search_space
from sealtune.tuning.sampling import (
    Coverage,
    FunctionSampler,
    NoRepeatSampler,
    Resumable,
    create_sampler,
    get_grid,
    is_grid_covered,
)
from sealtune.tuning.search_space import SearchSpace, check_grid
from sealtune_objectives.problem import Problem

_MIN_TRIALS = 4
_KEPT_FRACTIONS = (0.2, 0.25, 0.5)  # after one fold, two folds, and three or more


class FoldPruner(BasePruner):
    """Keeps a trial while its F1, pooled over its completed folds, ranks near the top of all trials on those folds.

    It never stops a trial within a fold, because strong regularization converges slowly.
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


@dataclass(frozen=True)
class SearchOptions:
    space: SearchSpace
    trial_count: int
    """The study's total, including trials that are already stored."""
    seed: int
    prune: bool
    study_name: str = "study"
    sampler: BaseSampler | str = "tpe"
    pruner: BasePruner | None = None
    callbacks: Sequence[Callable[[Study, FrozenTrial], None]] = ()
    enqueue: Sequence[dict[str, Any]] = ()
    code_digest: str | None = None
    """The digest of the user's code. It is recorded in each trial that is asked or continued."""


_INVALID_PARAMS_MESSAGE = "The enqueued params are invalid"


class _StoppableStudy(Study):
    """Provides `stop` to callbacks and samplers. Optuna's own raises outside of `optimize`."""

    is_stopped = False

    def stop(self) -> None:
        self.is_stopped = True


class Optimizer:
    """Runs ask and tell on a study in memory, because asking a stored study is ten times slower.

    It addresses trials by number, so that a trial of an earlier run needs no `optuna.Trial`.
    """

    def __init__(self, options: SearchOptions, state: SearchState, warn: Callable[[str], None]) -> None:
        self._options = options
        self._warn = warn
        self.finished_count = sum(trial.state.is_finished() for trial in state.trials)
        # A named sampler that replaces another needs a new seed, or it would propose the same params again.
        self.seed = int(np.random.SeedSequence([options.seed, self.finished_count]).generate_state(1)[0])
        if isinstance(options.sampler, str):
            sampler, sampler_name = create_sampler(options.sampler, options.seed, self.seed), options.sampler
        else:
            sampler, sampler_name = options.sampler, ""
        self._sampler = Resumable("sampler", sampler, state.pickles.get("sampler"), warn, sampler_name)
        self._pruner = Resumable("pruner", options.pruner or FoldPruner(), state.pickles.get("pruner"), warn)
        if state.random_states:
            restore_format_1_sampler(sampler, state.random_states)
            self._sampler.update_state()
        self._grid = get_grid(sampler) if isinstance(sampler, GridSampler) else None
        self._has_default_trial = not isinstance(sampler, GridSampler | PartialFixedSampler)  # they prescribe values
        self._coverage = Coverage()
        self._storage = optuna.storages.InMemoryStorage()  # with one study, a trial's id is its number
        name = options.study_name  # Hyperband assigns brackets by a hash of it
        with enter_library_scope():
            self._study_id = self._storage.create_new_study([StudyDirection.MAXIMIZE], name)
            self.study = _StoppableStudy(name, self._storage, self._sampler.instance, self._pruner.instance)
            self._restore_study(state)

    @property
    def can_ask(self) -> bool:
        if self.study.is_stopped:
            return False
        return self.has_untried_params or bool(self.study.get_trials(False, (TrialState.WAITING,)))

    @property
    def has_untried_params(self) -> bool:
        if self._grid is None:
            return not self._coverage.is_complete
        return not is_grid_covered(self._grid, self.study.get_trials(deepcopy=False))

    def get_trial(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(number)

    def ask_trial(self) -> tuple[FrozenTrial, TrialState]:
        """Start a trial. Return it with RUNNING, or with the state to end it in if it has no valid params."""
        trial, sampler, state = self.study.ask(), self.study.sampler, TrialState.RUNNING
        self._record_code_digest(trial.number)
        is_enqueued = _is_enqueued(self.get_trial(trial.number))
        if trial.number == 0:
            self._storage.set_trial_system_attr(0, IS_DEFAULT_KEY, self._has_default_trial and not is_enqueued)
        if trial.number == 0 and self._has_default_trial:
            self.study.sampler = FunctionSampler(self._options.space.get_default)
        elif isinstance(self._options.sampler, str):
            self.study.sampler = NoRepeatSampler(sampler, self._coverage)
        try:
            if (params := self._options.space.suggest_params(trial)) != trial.params:
                trial.set_user_attr(PARAMS_KEY, params)
        except optuna.TrialPruned:
            state = TrialState.PRUNED
        except (ValueError, InputError) as error:
            if not is_enqueued:
                raise
            # An enqueued trial stays in the storage, so raising would stop every later run too.
            trial.set_user_attr("failure", f"{_INVALID_PARAMS_MESSAGE}: {error}")
            state = TrialState.FAIL
        finally:
            self.study.sampler = sampler
        self._sampler.update_state()
        asked = self.get_trial(trial.number)
        if state == TrialState.RUNNING or (state == TrialState.PRUNED and asked.params):
            self._coverage.add_trial(asked)
        return asked, state

    def report_score(self, number: int, step: int, f1: float) -> None:
        self._storage.set_trial_intermediate_value(number, step, f1)

    def should_prune(self, number: int) -> bool:
        """Consult the pruner, which may record the trial's score. Trial 0, the reference, is never pruned."""
        is_pruned = self.study.pruner.prune(self.study, self.get_trial(number))
        self._pruner.update_state()
        return is_pruned and number > 0

    def tell_trial(self, number: int, value: float | None, state: TrialState) -> FrozenTrial:
        self.finished_count += 1
        try:
            self.study.tell(number, value, state)
        except ValueError as error:
            # Optuna ends the trial even if `after_trial` raises. An enqueued one would stop every later run too.
            trial = self.get_trial(number)
            if not (trial.state.is_finished() and _is_enqueued(trial)):
                raise
            self._warn(f"`sampler` cannot learn from the enqueued trial {number}: {error}")
        if not isinstance(self._options.sampler, str):  # a named sampler changes only when it is asked
            self._sampler.update_state()
        return self.get_trial(number)

    def get_state(self, progress: dict[str, dict[str, Any]], ended_trial_count: int) -> SearchState:
        """Return a snapshot. It needs no deep copy, because the storage replaces an object to change it."""
        return SearchState(
            self.study.get_trials(deepcopy=False),
            progress,
            self._storage.get_study_user_attrs(self._study_id),
            self._storage.get_study_system_attrs(self._study_id),
            {"sampler": self._sampler.state, "pruner": self._pruner.state},
            ended_trial_count,
        )

    def _restore_study(self, state: SearchState) -> None:
        for key, value in state.user_attrs.items():
            self.study.set_user_attr(key, value)
        for key, value in state.system_attrs.items():
            self._storage.set_study_system_attr(self._study_id, key, value)
        for trial in state.trials:
            self._storage.create_new_trial(self._study_id, trial)  # `add_trial` rejects an enqueued value out of range
            if trial.state == TrialState.RUNNING:
                self._record_code_digest(trial.number)
            is_rejected = trial.user_attrs.get("failure", "").startswith(_INVALID_PARAMS_MESSAGE)
            if trial.params and not is_rejected:
                self._coverage.add_trial(trial)
        if not state.trials and self._options.enqueue and self._has_default_trial:
            self.study.enqueue_trial({})  # reserves number 0 for the default params
        for params in self._options.enqueue:
            self.study.enqueue_trial(params, skip_if_exists=True)

    def _record_code_digest(self, number: int) -> None:
        if self._options.code_digest:
            self._storage.set_trial_user_attr(number, CODE_DIGEST_ATTR, self._options.code_digest)


def _is_enqueued(trial: FrozenTrial) -> bool:
    return bool(trial.system_attrs.get("fixed_params"))


def build_search_options(settings: Settings, problem: Problem, functions: FunctionRegistry) -> SearchOptions:
    space = build_search_space(settings, problem.n_training_rows, functions)
    sampler = settings.sampler
    if sampler not in SAMPLER_NAMES:
        sampler = _create_instance("sampler", functions.resolve(sampler), BaseSampler)
    pruner = _create_instance("pruner", functions.resolve(settings.pruner), BasePruner) if settings.pruner else None
    if isinstance(settings.space, dict):
        if sampler == "grid" or isinstance(sampler, GridSampler):
            space = _restrict_to_grid(space, list(settings.space), sampler)
        for params in settings.enqueue:
            space.check_values(params, "enqueue")
    if isinstance(pruner, WilcoxonPruner) and len(problem.folds) == 1:
        raise InputError("`WilcoxonPruner` compares trials fold by fold, so it requires `folds` of at least 2.")
    callbacks = [functions.resolve(name) for name in settings.callbacks]
    options = SearchOptions(
        space,
        settings.trials,
        settings.seed,
        settings.prune,
        settings.name,
        sampler,
        pruner,
        callbacks,
        settings.enqueue,
    )
    for params in settings.enqueue:
        _check_enqueued_params(options, params)
    return options


def _create_instance(setting: str, factory: Callable[[], Any], expected_type: type) -> Any:
    try:
        instance = factory()
    except TypeError as error:
        raise InputError(f"`{setting}` cannot be created without arguments: {error}") from None
    if not isinstance(instance, expected_type):
        raise InputError(f"`{setting}` must be an instance of Optuna's {expected_type.__name__}, got {instance!r}.")
    return instance


def _restrict_to_grid(space: SearchSpace, provided_names: list[str], sampler: BaseSampler | str) -> SearchSpace:
    """Search only the hyperparameters that the user named. The learner's others keep their default values."""
    names = provided_names
    if isinstance(sampler, GridSampler):
        names = list(get_grid(sampler))
        if unknown := [name for name in names if name not in space.distributions]:
            raise InputError(f"The grid of `sampler` has {unknown[0]!r}, which is not searched. Add it to `space`.")
        for name in provided_names:
            if name in space.distributions and name not in names and not space.distributions[name].single():
                raise InputError(f"`space.{name}` is missing from the grid of `sampler`. Add it, or fix its value.")
    distributions = {name: value for name, value in space.distributions.items() if name in names}
    if not distributions:
        raise InputError("`sampler='grid'` requires a `space` that lists the values to try.")
    if sampler == "grid":
        check_grid(distributions)
    return replace(space, distributions=distributions)


def _check_enqueued_params(options: SearchOptions, params: dict[str, Any]) -> None:
    """Raise `InputError` unless a copy of the sampler can ask and tell a trial that is enqueued with `params`."""
    try:
        sampler = copy.deepcopy(options.sampler)
    except Exception:  # the original must not see these trials, so check against the space alone
        sampler = "random"
    options = replace(options, sampler=sampler, pruner=None, enqueue=[params])
    failures: list[str] = []
    optimizer = Optimizer(options, SearchState(), warn=lambda _: None)
    for _ in optimizer.study.trials:  # the default trial, if there is one, and the enqueued trial
        trial, state = optimizer.ask_trial()
        if state == TrialState.FAIL:
            failures.append(trial.user_attrs["failure"].removeprefix(f"{_INVALID_PARAMS_MESSAGE}: "))
        elif state == TrialState.RUNNING:
            try:
                optimizer.study.tell(trial.number, 0.0, TrialState.COMPLETE)
            except ValueError as error:
                failures.append(str(error))
    if failures:
        values = ", ".join(f"{name!r} to {value!r}" for name, value in params.items())
        raise InputError(f"`enqueue` sets {values}, which `space` or `sampler` cannot take: {failures[0]}")
    names = options.space.list_suggested_names(params)
    if unknown := [name for name in params if name not in names]:
        hint = (
            suggest_close_match(unknown[0], names) or " Add it to `space`, or also set the params that it depends on."
        )
        raise InputError(f"`enqueue` sets {unknown[0]!r}, which is not searched.{hint}")
