"""Resolves the settings of a search to Optuna's objects, and checks them against the search space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optuna import Study
from optuna.distributions import CategoricalDistribution
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler, GridSampler
from optuna.trial import FrozenTrial

from sealtune.errors import InputError
from sealtune.settings import SAMPLER_NAMES, Settings, suggest_close_match
from sealtune.storage.functions import FunctionRegistry
from sealtune.tuning.default_spaces import build_search_space
from sealtune.tuning.search_space import SearchSpace, check_grid, format_distribution
from sealtune_objectives.problem import Problem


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
            _check_enqueued_params(space, params)
    callbacks = [functions.resolve(name) for name in settings.callbacks]
    return SearchOptions(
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
        names = list(sampler._search_space)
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


def _check_enqueued_params(space: SearchSpace, params: dict[str, Any]) -> None:
    """As in Optuna, a number may lie outside its range."""
    for name, value in params.items():
        if (distribution := space.distributions.get(name)) is None:
            hint = suggest_close_match(name, space.distributions) or " Add it to `space`."
            raise InputError(f"`enqueue` sets {name!r}, which is not searched.{hint}")
        try:
            distribution.to_internal_repr(value)
            is_valid = isinstance(distribution, CategoricalDistribution) or isinstance(value, int | float)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"`enqueue` sets {name!r} to {value!r}, which is not in {format_distribution(distribution)}."
            )
    space.check_values(params, "enqueue")
