"""A search space that is a function of an Optuna trial, whose params may be conditional."""

import ast
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, distribution_to_json
from optuna.trial import FrozenTrial, Trial

from sealtune.errors import InputError
from sealtune.settings import describe_changes
from sealtune.storage.search_state import format_container_choices
from sealtune.tuning.sampling import FunctionSampler, create_scratch_study
from sealtune.tuning.search_space import SearchSpace, check_grid, clip_value, format_distribution, get_midpoint
from sealtune_objectives.atomic_write import write_atomic

_SAMPLE_COUNT, _MAX_EXAMPLE_COUNT = 64, 16
_EXAMPLES_FILE = "space_examples.json"


@dataclass(frozen=True, kw_only=True)
class FunctionSpace(SearchSpace):
    """`distributions` is empty, and `defaults` holds the values of the hyperparameters that the function omits."""

    function_name: str
    resolve_function: Callable[[str], Callable[..., Any]] | None
    """Called only to suggest params, so that a finished study opens without the function."""
    check_params: Callable[[dict[str, Any]], None]
    is_grid: bool

    def suggest_params(self, trial: Trial) -> dict[str, Any]:
        assert self.resolve_function
        returned = self.resolve_function(self.function_name)(trial)
        distributions = trial.distributions
        _check_choices(distributions)
        if self.is_grid:
            check_grid(distributions)
        params = _convert_to_json(trial.params if returned is None else returned)
        self.check_values(params)
        self.check_params(params)
        return params

    def list_suggested_names(self, fixed_params: dict[str, Any]) -> list[str]:
        study = create_scratch_study(optuna.samplers.RandomSampler(seed=0))
        names: set[str] = set()
        for _ in range(_SAMPLE_COUNT):
            names.update(self._replay_params(study, fixed_params).params)
            if names >= fixed_params.keys():
                break
        return sorted(names)

    def get_default(self, name: str, distribution: BaseDistribution) -> Any:
        return clip_value(distribution, self.defaults[name]) if name in self.defaults else get_midpoint(distribution)

    def describe(self) -> dict[str, Any]:
        return {"function": self.function_name}

    def list_examples(self, directory: Path) -> list[dict[str, Any]]:
        """Return the params of trial 0, and sampled params that reach the function's other branches and choices."""
        return [self.defaults | params for params in self._load_examples(directory)["params"]]

    def list_searched_names(self, directory: Path) -> list[str]:
        return list(self._load_examples(directory)["names"])

    def get_searched_values(self, directory: Path) -> dict[str, tuple[Any, ...]]:
        return {name: tuple(values) for name, values in self._load_examples(directory).get("values", {}).items()}

    def describe_changes(self, trials: Iterable[FrozenTrial]) -> list[str]:
        """Describe how the function's distributions differ from those of the first of `trials` for which they do."""
        study = create_scratch_study(FunctionSampler(self.get_default))
        for stored in trials:
            trial = self._replay_params(study, stored.params)
            before, after = (
                {name: format_distribution(value) for name, value in each.distributions.items()}
                for each in (stored, trial)
            )
            if changes := describe_changes(before, after, "space.", to_text=str):
                return changes
        return []

    def _replay_params(self, study: optuna.Study, params: dict[str, Any]) -> Trial:
        """Return a trial of `study` that was enqueued with `params`, with what it suggested before any rejection."""
        study.enqueue_trial(params)
        trial = study.ask()
        with suppress(optuna.TrialPruned, ValueError, InputError):
            self.suggest_params(trial)
        return trial

    def _load_examples(self, directory: Path) -> Any:
        """Sample the examples once and store them, because later commands check the network with the same ones."""
        path = directory / _EXAMPLES_FILE
        if not path.exists():
            write_atomic(path, json.dumps(self._sample_examples()).encode())
        return json.loads(path.read_bytes())

    def _sample_examples(self) -> dict[str, Any]:
        study = create_scratch_study(FunctionSampler(self.get_default))
        examples: list[dict[str, Any]] = []
        seen_cases: dict[tuple[str, Any], None] = {}
        returned_values: dict[str, list[Any]] = {}
        for index in range(_SAMPLE_COUNT):
            trial = study.ask()
            with suppress(optuna.TrialPruned):
                params = self.suggest_params(trial)
                for name, value in params.items():
                    returned_values.setdefault(name, []).append(value)
                cases = dict.fromkeys(
                    (name, repr(trial.params[name]) if isinstance(distribution, CategoricalDistribution) else None)
                    for name, distribution in trial.distributions.items()
                )
                if not examples or cases.keys() - seen_cases.keys():
                    examples.append(params)
                    seen_cases |= cases
            study.sampler = optuna.samplers.RandomSampler(seed=index)
        if not examples:
            raise InputError(f"The `space` function raised `TrialPruned` for all of {_SAMPLE_COUNT} sampled trials.")
        values = {name: _select_extremes(values) for name, values in returned_values.items()}
        return {"params": examples[:_MAX_EXAMPLE_COUNT], "names": list(dict(seen_cases.keys())), "values": values}


def _select_extremes(values: list[Any]) -> list[Any]:
    """Return the smallest and the largest of numbers, or else the first distinct values."""
    if all(isinstance(value, int | float) for value in values):
        return [min(values), max(values)]
    return list({repr(value): value for value in values}.values())[:_MAX_EXAMPLE_COUNT]


def _check_choices(distributions: dict[str, BaseDistribution]) -> None:
    """Raise `InputError` for choices that cannot be stored as JSON, or be restored from their `repr`."""
    for name, distribution in distributions.items():
        try:
            distribution_to_json(distribution)
            for text in format_container_choices({name: distribution}).values():
                ast.literal_eval(text)
        except (TypeError, ValueError, SyntaxError):
            raise InputError(
                f"The `space` function suggests {name!r} from {format_distribution(distribution)}, but choices must be "
                f"Python numbers, strings, booleans, None, or tuples, lists and dicts of these."
            ) from None


def _convert_to_json(params: Any) -> dict[str, Any]:
    """Return `params` as they are read from storage, so that a resumed trial receives the same values."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise InputError(
            f"The `space` function returned {value!r}, but params must be numbers, strings, booleans, None, or lists "
            f"and dicts of these. Return a name instead, and look it up where it is used."
        )

    if not isinstance(params, dict):
        raise InputError(f"The `space` function must return a dict of params, got {params!r}.")
    return dict(json.loads(json.dumps(params, default=convert_value)))
