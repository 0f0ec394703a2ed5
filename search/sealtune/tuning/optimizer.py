"""The search's Optuna study. It is in memory, because asking a stored study is ten times slower."""

from typing import Any

import numpy as np
import optuna
from optuna.pruners import HyperbandPruner
from optuna.samplers import BaseSampler, GridSampler, PartialFixedSampler
from optuna.trial import FrozenTrial, TrialState

from sealtune.errors import InputError
from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.search_state import SearchState
from sealtune.storage.trial_metrics import CODE_DIGEST_ATTR
from sealtune.storage.trials import PARAMS_KEY
from sealtune.tuning import sampling
from sealtune.tuning.coverage import Coverage
from sealtune.tuning.options import SearchOptions
from sealtune.tuning.pruning import FoldPruner

_INVALID_PARAMS_MESSAGE = "The enqueued params are invalid"


class Optimizer:
    """Addresses trials by number, so that a trial of an earlier run needs no `optuna.Trial`."""

    def __init__(self, options: SearchOptions, state: SearchState) -> None:
        self._options = options
        self.finished_count = sum(trial.state.is_finished() for trial in state.trials)
        # Without stored random states, a resumed study needs a new seed, or it would propose the same params again.
        self.seed = int(np.random.SeedSequence([options.seed, self.finished_count]).generate_state(1)[0])
        sampler = options.sampler
        if isinstance(sampler, str):
            sampler = sampling.create_sampler(sampler, options.seed, self.seed)
        sampling.set_random_states(sampler, state.random_states)
        self._random_states = state.random_states
        self._storage = optuna.storages.InMemoryStorage()  # with one study, a trial's id is its number
        self._coverage = Coverage()
        with enter_library_scope():
            self.study = optuna.create_study(
                storage=self._storage,
                sampler=sampler,
                pruner=options.pruner or FoldPruner(),
                study_name=options.study_name,  # Hyperband assigns brackets by a hash of it
                direction="maximize",
            )
            self._restore_study(state)
        self.study._thread_local.in_optimize_loop = True  # otherwise `study.stop` raises

    @property
    def can_ask(self) -> bool:
        if self.study._stop_flag:
            return False
        return self.has_untried_params or bool(self.study.get_trials(False, (TrialState.WAITING,)))

    @property
    def has_untried_params(self) -> bool:
        sampler = self.study.sampler
        if not isinstance(sampler, GridSampler):
            return not self._coverage.is_complete
        # The sampler stops the study only when its last point has finished, and repeats running ones until then.
        attrs = [trial.system_attrs for trial in self.study.get_trials(deepcopy=False)]
        grid_ids = {each["grid_id"] for each in attrs if each.get("search_space") == sampler._search_space}
        return len(grid_ids) < len(sampler._all_grids)

    def get_trial(self, number: int) -> FrozenTrial:
        return self._storage.get_trial(number)

    def ask_trial(self) -> tuple[FrozenTrial, TrialState]:
        """Start a trial. Return it with RUNNING, or with the state to end it in if it has no valid params."""
        trial, sampler, state = self.study.ask(), self.study.sampler, TrialState.RUNNING
        self._record_code_digest(trial.number)
        self.study.sampler = self._adapt_sampler(trial.number)
        try:
            if (params := self._options.space.suggest_params(trial)) != trial.params:
                trial.set_user_attr(PARAMS_KEY, params)
        except optuna.TrialPruned:
            state = TrialState.PRUNED
        except (ValueError, InputError) as error:
            if not self.get_trial(trial.number).system_attrs.get("fixed_params"):
                raise
            # An enqueued trial stays in the storage, so raising would stop every later run too.
            trial.set_user_attr("failure", f"{_INVALID_PARAMS_MESSAGE}: {error}")
            state = TrialState.FAIL
        finally:
            self.study.sampler = sampler
        self._random_states = self._random_states | sampling.get_random_states(sampler)
        asked = self.get_trial(trial.number)
        if state == TrialState.RUNNING or (state == TrialState.PRUNED and asked.params):
            self._coverage.add_trial(asked)
        return asked, state

    def report_score(self, number: int, step: int, f1: float) -> None:
        self._storage.set_trial_intermediate_value(number, step, f1)

    def should_prune(self, number: int) -> bool:
        """Consult the pruner, which may record the trial's score. Trial 0, the reference, is never pruned."""
        return self.study.pruner.prune(self.study, self.get_trial(number)) and number > 0

    def tell_trial(self, number: int, value: float | None, state: TrialState) -> FrozenTrial:
        self.finished_count += 1
        return self.study.tell(number, value, state)

    def get_state(self, progress: dict[str, dict[str, Any]], ended_trial_count: int) -> SearchState:
        """Return a snapshot. It needs no deep copy, because the storage replaces an object to change it."""
        return SearchState(
            self.study.get_trials(deepcopy=False),
            progress,
            self._storage.get_study_user_attrs(self.study._study_id),
            self._storage.get_study_system_attrs(self.study._study_id),
            self._random_states,
            ended_trial_count,
        )

    def _restore_study(self, state: SearchState) -> None:
        study_id, pruner = self.study._study_id, self.study.pruner
        for key, value in state.user_attrs.items():
            self.study.set_user_attr(key, value)
        for key, value in state.system_attrs.items():
            self._storage.set_study_system_attr(study_id, key, value)
        for trial in state.trials:
            self._storage.create_new_trial(study_id, trial)  # `add_trial` rejects an enqueued value out of range
            if trial.state == TrialState.RUNNING:
                self._record_code_digest(trial.number)
            if isinstance(pruner, HyperbandPruner) and trial.intermediate_values and not pruner._pruners:
                pruner._try_initialization(self.study)  # its brackets depend on the first complete trial alone
            is_rejected = trial.user_attrs.get("failure", "").startswith(_INVALID_PARAMS_MESSAGE)
            if trial.params and not is_rejected:
                self._coverage.add_trial(trial)
        if not state.trials and self._options.enqueue and not isinstance(self.study.sampler, GridSampler):
            self.study.enqueue_trial({})  # reserves number 0 for the default params
        for params in self._options.enqueue:
            self.study.enqueue_trial(params, skip_if_exists=True)

    def _record_code_digest(self, number: int) -> None:
        if self._options.code_digest:
            self._storage.set_trial_user_attr(number, CODE_DIGEST_ATTR, self._options.code_digest)

    def _adapt_sampler(self, number: int) -> BaseSampler:
        sampler, space = self.study.sampler, self._options.space
        if number == 0 and not isinstance(sampler, GridSampler):  # a grid has no point to spare for the defaults
            fixed = sampler._fixed_params if isinstance(sampler, PartialFixedSampler) else {}
            return sampling.FunctionSampler(lambda name, values: fixed.get(name, space.get_default(name, values)))
        return sampling.NoRepeatSampler(sampler, self._coverage) if sampling.can_replace_proposals(sampler) else sampler
