"""A study's trials: their records in Optuna's storage, and their arrays in files.

The storage numbers trials in the order of insertion, so an unfinished trial is inserted as WAITING if a later one has
finished. No trial is stored as RUNNING, and so no crash can leave one.
"""

import copy
import logging
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import ArgumentError

from sealtune.errors import InputError, SealtuneError
from sealtune.storage import upgrades
from sealtune.storage.library_scope import enter_library_scope
from sealtune.storage.search_state import (
    SearchState,
    convert_choices_to_json,
    read_search_state,
    restore_choices,
    write_search_state,
)
from sealtune.storage.trial_file import CheckpointStore, TrialOutputs, read_fold_models, read_outputs, write_trial_file
from sealtune.storage.workspace import Workspace
from sealtune_objectives.inference.model import Model
from sealtune_objectives.learner import FoldModel

_STUDY_ID_KEY = "sealtune.study_id"
PARAMS_KEY = "returned_params"
"""In a trial's `user_attrs`: what a `space` function returned, if that differs from what it suggested."""
IS_DEFAULT_KEY = "sealtune.is_default"
"""In the `system_attrs` of trial 0: False if the sampler or an enqueued trial gave its params."""


@dataclass(frozen=True)
class FinishedTrial:
    record: FrozenTrial
    outputs: TrialOutputs
    fold_models: list[FoldModel]
    """Empty unless the trial is complete."""


def is_own_finished_trial(trial: FrozenTrial) -> bool:
    """Return whether sealtune has finished `trial`. One that the user added to the Optuna study does not count."""
    return trial.state.is_finished() and METRICS_KEY in trial.user_attrs


def is_default_trial(trial: FrozenTrial) -> bool:
    """Return whether `trial` has the default params. Trials of 0.3.0 have no `IS_DEFAULT_KEY`."""
    return trial.number == 0 and bool(trial.system_attrs.get(IS_DEFAULT_KEY, "grid_id" not in trial.system_attrs))


def is_feasible(trial: FrozenTrial) -> bool:
    """Return whether `trial` satisfies all its constraints. As in Optuna, a positive value is a violation."""
    return all(value <= 0 for value in trial.constraints.values())


class TrialStore:
    @enter_library_scope()
    def __init__(self, workspace: Workspace, name: str, study_id: str, directory: Path) -> None:
        self._directory = directory
        self._state_path = directory.parent / "search.json"
        self._stored_numbers: set[int] = set()
        self._stored_user_attrs: dict[str, Any] = {}
        self.checkpoints = CheckpointStore(directory.parent / "checkpoints")
        self._displaced_trials: deque[FrozenTrial] = deque()
        self._storage = _open_storage(workspace)
        try:  # load before creating, because the workspace may be read-only
            self.optuna_study = optuna.load_study(storage=self._storage, study_name=name)
        except KeyError:
            self.optuna_study = optuna.create_study(
                storage=self._storage, study_name=name, direction="maximize", load_if_exists=True
            )
        self._optuna_study_id = self._storage.get_study_id_from_name(name)
        stored_id = self.optuna_study.user_attrs.get(_STUDY_ID_KEY)
        if stored_id != study_id:
            if self.optuna_study.get_trials(deepcopy=False):
                raise InputError(f"Optuna's storage already holds another study named {name!r}. Use another `name`.")
            if any(directory.glob("*.safetensors")):  # new trials would overwrite these files
                raise InputError(
                    f"Optuna's storage does not have the trials of study {name!r}. Set SEALTUNE_STORAGE as it was when "
                    f"they ran, or restore .sealtune/optuna.db; otherwise use another `name`."
                )
            self.optuna_study.set_user_attr(_STUDY_ID_KEY, study_id)

    def list_trials(self) -> list[FrozenTrial]:
        """Return the finished trials in order of number. After an interruption, the numbers may have gaps."""
        return list(filter(is_own_finished_trial, self._load_trials()))

    def list_saved_trials(self) -> list[FrozenTrial]:
        """Return the finished trials, and those that the next run will continue."""
        return self.list_trials() + read_search_state(self._state_path).trials

    def has_reached(self, trial_count: int) -> bool:
        """Return whether a search for `trial_count` trials has ended, which it may do with fewer."""
        return trial_count <= max(len(self.list_trials()), read_search_state(self._state_path).ended_trial_count)

    def load_search_state(self, trial_count: int) -> SearchState:
        """Return the last saved state, without the trials that would exceed `trial_count`."""
        saved = read_search_state(self._state_path)
        trials = self._load_trials()
        self._stored_numbers = {trial.number for trial in trials if trial.state.is_finished()}
        self._stored_user_attrs = self.optuna_study.user_attrs
        unstored = [trial for trial in saved.trials if trial.number not in self._stored_numbers]
        for trial in unstored[: max(trial_count - len(self.list_trials()), 0)]:
            if trial.number < len(trials) and not trial.state.is_finished():
                self._store_trial(trial)  # detects whether an enqueued trial has taken its number
            if trial.number <= len(trials):
                trials[trial.number : trial.number + 1] = [trial]
        return replace(saved, trials=trials, user_attrs=self._stored_user_attrs)

    def write_arrays(self, trial: FinishedTrial) -> None:
        write_trial_file(self._get_path(trial.record.number), trial.outputs, trial.fold_models, self._directory.parent)

    def save_search_state(self, state: SearchState, delay: float) -> Iterator[FrozenTrial]:
        """Write `state`, then store its newly finished trials and yield each. Their arrays must have been written.

        For `delay` seconds a trial waits for earlier ones, because storing those twice takes several transactions.
        """
        unstored = [trial for trial in state.trials if trial.number not in self._stored_numbers]
        write_search_state(self._state_path, replace(state, trials=unstored, user_attrs={}))
        for key, value in state.user_attrs.items():
            if key not in self._stored_user_attrs or self._stored_user_attrs[key] != value:
                self.optuna_study.set_user_attr(key, value)
        self._stored_user_attrs = state.user_attrs
        cutoff = datetime.now() - timedelta(seconds=delay) if delay else datetime.max
        due_numbers = [trial.number for trial in unstored if (trial.datetime_complete or datetime.max) < cutoff]
        for trial in unstored:
            if not trial.state.is_finished() and trial.number > max(due_numbers, default=-1):
                break
            self._store_trial(trial)
            if trial.state.is_finished():
                self._stored_numbers.add(trial.number)
                self.checkpoints.remove_trial(trial.number)
            if is_own_finished_trial(trial):
                yield trial

    def move_displaced_trials(self, study: optuna.Study) -> None:
        """Enqueue in `study` each trial that the user enqueued under a number that the search had already assigned."""
        while self._displaced_trials:
            trial = self._displaced_trials.popleft()
            study.enqueue_trial(trial.system_attrs.get("fixed_params", {}), trial.user_attrs)

    def remove_stale_checkpoints(self) -> None:
        """Remove the files of every trial that is not running. The workers must have exited."""
        self.checkpoints.remove_others(set(map(int, read_search_state(self._state_path).progress)))

    def load_outputs(self, number: int) -> TrialOutputs:
        return read_outputs(self._get_path(number))

    def load_fold_models(self, number: int) -> list[FoldModel]:
        return read_fold_models(self._get_path(number), self._directory.parent)

    def restore_digest(self, model: Model, number: int) -> Model:
        """Return `model`, which was built from trial `number`, with the digest that claims refer to."""
        return upgrades.inherit_digest(model, self._get_path(number), self._directory.parent)

    def delete(self) -> None:
        optuna.delete_study(study_name=self.optuna_study.study_name, storage=self._storage)

    def _load_trials(self) -> list[FrozenTrial]:
        return list(map(restore_choices, self.optuna_study.get_trials(deepcopy=False)))

    def _store_trial(self, trial: FrozenTrial) -> None:
        storage, study_id = self._storage, self._optuna_study_id
        trial = convert_choices_to_json(trial)
        fixed_params = trial.system_attrs.get("fixed_params", trial.params)
        try:
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        except KeyError:
            if trial.state == TrialState.RUNNING:
                trial = copy.copy(trial)
                trial.state, trial.intermediate_values = TrialState.WAITING, {}
                trial.system_attrs = {"fixed_params": fixed_params}
            storage.create_new_trial(study_id, trial)
            return
        stored = storage.get_trial(trial_id)
        if stored.state.is_finished():
            raise SealtuneError(
                f"Another process added trial {trial.number} to Optuna's storage during the search. Run the same "
                f"command again to continue."
            )
        if stored.state == TrialState.WAITING and stored.system_attrs.get("fixed_params", {}) != fixed_params:
            self._displaced_trials.append(stored)
            storage.set_trial_system_attr(trial_id, "fixed_params", fixed_params)
        if trial.state.is_finished():
            self._finish_stored_trial(trial_id, stored, trial)

    def _finish_stored_trial(self, trial_id: int, stored: FrozenTrial, trial: FrozenTrial) -> None:
        """Copy `trial` into the row of `stored`. The state comes last, so an interrupted copy is repeated."""
        storage = self._storage
        if stored.datetime_start is None:
            storage.set_trial_state_values(trial_id, TrialState.RUNNING)  # the only way to set a start time
        for name, distribution in trial.distributions.items():
            if name not in stored.params:
                storage.set_trial_param(trial_id, name, distribution.to_internal_repr(trial.params[name]), distribution)
        for step, value in trial.intermediate_values.items():
            storage.set_trial_intermediate_value(trial_id, step, value)
        for key, value in trial.user_attrs.items():
            storage.set_trial_user_attr(trial_id, key, value)
        for key, value in trial.system_attrs.items():
            storage.set_trial_system_attr(trial_id, key, value)
        storage.set_trial_state_values(trial_id, trial.state, trial.values)

    def _get_path(self, number: int) -> Path:
        return self._directory / f"{number}.safetensors"


@contextmanager
def _preserve_alembic_log_level() -> Iterator[None]:
    """Restore the level, which Optuna sets whenever it opens a database."""
    logger = logging.getLogger("alembic")
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


@_preserve_alembic_log_level()
def _open_storage(workspace: Workspace) -> optuna.storages.RDBStorage:
    if url := os.environ.get("SEALTUNE_STORAGE"):
        try:
            with workspace.lock("storage") if os.access(workspace.root, os.W_OK) else nullcontext():
                return optuna.storages.RDBStorage(url)
        except (ImportError, ArgumentError) as error:
            raise InputError(
                f"SEALTUNE_STORAGE cannot be opened: {error} For PostgreSQL, install sealtune with its `postgres` "
                f"extra and write postgresql+psycopg2://user@host/database."
            ) from None
    url = workspace.ensure_database(
        workspace.private_directory / "optuna.db",
        lambda temp_url: optuna.storages.RDBStorage(temp_url).engine.dispose(),
    )
    return optuna.storages.RDBStorage(url, {"connect_args": {"timeout": 60}}, skip_table_creation=True)


METRICS_KEY = "figures"
"""The key of the metrics in a stored trial's `user_attrs`."""
CODE_DIGEST_ATTR = "code_digest"


@dataclass(frozen=True)
class TrialMetrics:
    """The metrics of a finished trial.

    A field is None if it does not apply: `val_` metrics require all folds, and a learner may have no epochs.
    """

    epochs_trained: int
    """Summed over folds, excluding cached results."""
    informed_by: int
    """How many trials had finished when this one was proposed."""
    first_fold_f1: float | None = None
    partial_val_f1: float | None = None
    """A pruned trial's F1. It is separate from `val_f1`, because scores on fewer folds are not comparable."""
    folds: int | None = None
    """The number of folds that a pruned trial completed."""
    val_f1: float | None = None
    val_precision: float | None = None
    val_recall: float | None = None
    val_roc_auc: float | None = None
    val_average_precision: float | None = None
    val_f1_low: float | None = None
    val_f1_high: float | None = None
    val_positives: int | None = None
    best_epoch: float | None = None
    """The median over folds."""
    threshold: float | None = None

    @classmethod
    def from_trial(cls, trial: FrozenTrial) -> "TrialMetrics":
        first_fold_f1 = trial.intermediate_values.get(1, trial.value)  # a single holdout has no steps
        return cls(**{"first_fold_f1": first_fold_f1} | trial.user_attrs[METRICS_KEY])

    def as_dict(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


def build_trial_row(trial: FrozenTrial) -> dict[str, Any]:
    """Return the row of a finished trial in `Study.trials`."""
    row = {"trial": trial.number, "state": trial.state.name, **trial.params, **TrialMetrics.from_trial(trial).as_dict()}
    if CODE_DIGEST_ATTR in trial.user_attrs:
        row[CODE_DIGEST_ATTR] = trial.user_attrs[CODE_DIGEST_ATTR]
    return row
