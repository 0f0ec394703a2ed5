"""Creates the samplers that `sampler` names, and adapts any sampler to a study that can be resumed."""

import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.samplers import BaseSampler, GridSampler, PartialFixedSampler, QMCSampler, RandomSampler, TPESampler
from optuna.samplers._lazy_random_state import LazyRandomState
from optuna.trial import FrozenTrial

from sealtune.tuning.coverage import Coverage

_STARTUP_TRIAL_COUNT = 4

Generator = np.random.RandomState | np.random.Generator | random.Random


def create_sampler(name: str, study_seed: int, run_seed: int) -> BaseSampler:
    """Return the sampler `name`. A grid is a finite space that is sampled without repeats."""
    if name == "qmc":
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            return QMCSampler(scramble=True, seed=study_seed, warn_independent_sampling=False)
    if name == "tpe":
        return TPESampler(seed=run_seed, n_startup_trials=_STARTUP_TRIAL_COUNT)
    return RandomSampler(seed=run_seed)


def can_replace_proposals(sampler: BaseSampler) -> bool:
    """Return whether `sampler` repeats params only by chance, as do Optuna's own unless they were given values."""
    is_builtin = type(sampler).__module__.startswith("optuna.")
    return is_builtin and not isinstance(sampler, GridSampler | PartialFixedSampler)


class FunctionSampler(RandomSampler):
    """Takes each value from `choose_value(name, distribution)`."""

    def __init__(self, choose_value: Callable[[str, BaseDistribution], Any]) -> None:
        super().__init__()
        self._choose_value = choose_value

    def sample_independent(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Any:
        return self._choose_value(name, distribution)


class NoRepeatSampler(BaseSampler):
    """Samples one trial with `sampler`, and replaces each value that could lead only to a combination in `coverage`."""

    def __init__(self, sampler: BaseSampler, coverage: Coverage) -> None:
        self._sampler = sampler
        self._coverage = coverage
        self._relative_params: dict[str, Any] = {}

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._sampler.infer_relative_search_space(study, trial)

    def sample_relative(self, study: Study, trial: FrozenTrial, space: dict[str, BaseDistribution]) -> dict[str, Any]:
        """Return no params, so that Optuna passes each one through `sample_independent`."""
        self._relative_params = self._sampler.sample_relative(study, trial, space)
        return {}

    def sample_independent(self, study: Study, trial: FrozenTrial, name: str, distribution: BaseDistribution) -> Any:
        proposal = self._relative_params.get(name)
        if name not in self._relative_params or not distribution._contains(distribution.to_internal_repr(proposal)):
            proposal = self._sampler.sample_independent(study, trial, name, distribution)
        return self._coverage.find_untried_value(trial, name, distribution, proposal)


def get_random_states(sampler: BaseSampler) -> dict[str, Any]:
    """Return the state of each random generator in `sampler`, as JSON values."""
    states: dict[str, Any] = {}
    for key, generator in _iter_generators(sampler):
        if isinstance(generator, np.random.RandomState):
            algorithm, words, *others = generator.get_state()
            states[key] = [algorithm, np.asarray(words).tolist(), *others]
        elif isinstance(generator, random.Random):
            states[key] = generator.getstate()
        elif isinstance(generator.bit_generator, np.random.PCG64):
            states[key] = generator.bit_generator.state
    return states


def set_random_states(sampler: BaseSampler, states: dict[str, Any]) -> None:
    """Restore the generators that `states` has. Otherwise a seeded sampler would propose its first params again."""
    for key, generator in _iter_generators(sampler):
        if state := states.get(key):
            if isinstance(generator, np.random.RandomState):
                generator.set_state(tuple(state))
            elif isinstance(generator, random.Random):
                generator.setstate((state[0], tuple(state[1]), state[2]))
            else:
                generator.bit_generator.state = state


def _iter_generators(sampler: BaseSampler, prefix: str = "") -> Iterator[tuple[str, Generator]]:
    for name, value in vars(sampler).items():
        key = f"{prefix}{type(sampler).__name__}.{name}"
        value = value.rng if isinstance(value, LazyRandomState) else value
        if isinstance(value, Generator):
            yield f"{key}:{type(value).__name__}", value
        elif isinstance(value, BaseSampler):
            yield from _iter_generators(value, f"{key}.")
