"""A study's search space: a learner's hyperparameters with the user's distributions, or a function of a trial."""

import ast
import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)
from optuna.trial import FrozenTrial, Trial

from sealtune.errors import InputError
from sealtune.settings import describe_changes
from sealtune.storage.search_state import format_container_choices
from sealtune.storage.trials import PARAMS_KEY
from sealtune.tuning.sampling import FunctionSampler, count_values, create_scratch_study
from sealtune_objectives.atomic_write import write_atomic

NumericDistribution = FloatDistribution | IntDistribution


@dataclass(frozen=True)
class HyperparameterSpec:
    """A hyperparameter that a learner knows by name."""

    default: Any
    """Its value in trial 0, and in every trial if it is not searched."""
    distribution: BaseDistribution | None
    """None if it is searched only when the user gives a distribution."""
    domain: BaseDistribution
    """The values that the user may give. It also supplies the type and the default scale of their range."""

    def check_value(self, setting: str, value: Any) -> None:
        is_comparable = isinstance(self.domain, CategoricalDistribution) or isinstance(value, int | float)
        if not is_comparable or clip_value(self.domain, value) != value:
            raise InputError(f"`{setting}` must lie within {format_distribution(self.domain)}, got {value!r}.")

    def build_distribution(self, name: str, dimension: Mapping[str, Any]) -> BaseDistribution:
        domain = self.domain
        values = dimension.get("choices") or (dimension["low"], dimension["high"])
        for value in values:
            self.check_value(f"space.{name}", value)
        if "choices" in dimension:
            return CategoricalDistribution(tuple(dict.fromkeys(values)))
        if not isinstance(domain, NumericDistribution):
            raise InputError(f"`space.{name}` requires a list of choices from {format_distribution(domain)}.")
        number_type = int if isinstance(domain, IntDistribution) else float
        log = domain.log if dimension["log"] is None else dimension["log"]
        return build_distribution(
            name, {**dimension, "low": number_type(values[0]), "high": number_type(values[1])}, log
        )


@dataclass(frozen=True)
class SearchSpace:
    distributions: dict[str, BaseDistribution]
    defaults: dict[str, Any]
    """The params of trial 0, including those that are not searched."""
    custom_names: tuple[str, ...]
    """The hyperparameters that only the user's code knows."""
    specs: Mapping[str, HyperparameterSpec] = field(default_factory=dict)

    @classmethod
    def from_specs(cls, specs: Mapping[str, HyperparameterSpec], dimensions: Mapping[str, Any]) -> "SearchSpace":
        """Apply the user's `dimensions` to `specs`. A custom hyperparameter starts in the middle of its range."""
        distributions = {}
        defaults = {}
        for name, spec in specs.items():
            distribution = spec.build_distribution(name, dimensions[name]) if name in dimensions else spec.distribution
            defaults[name] = spec.default
            if distribution is not None:
                distributions[name] = distribution
                defaults[name] = clip_value(distribution, spec.default)
        custom_names = tuple(name for name in dimensions if name not in specs)
        for name in custom_names:
            distributions[name] = build_distribution(name, dimensions[name], dimensions[name].get("log"))
            defaults[name] = get_midpoint(distributions[name])
        return cls(distributions, defaults, custom_names, specs)

    def suggest_params(self, trial: Trial) -> dict[str, Any]:
        for name, distribution in self.distributions.items():
            _suggest_value(trial, name, distribution)
        params = trial.params
        self.check_values(params)
        return params

    def list_suggested_names(self, fixed_params: dict[str, Any]) -> list[str]:
        """Return the names that a trial can suggest if it was enqueued with `fixed_params`."""
        return list(self.distributions)

    def check_values(self, params: Mapping[str, Any], setting: str = "space") -> None:
        """Raise `InputError` for a value that the learner cannot train with. Zero turns weight decay off."""
        for name, value in params.items():
            if name in self.specs and (name, value) != ("weight_decay", 0):
                self.specs[name].check_value(f"{setting}.{name}", value)

    def list_examples(self, directory: Path) -> list[dict[str, Any]]:
        """Return params for the preflight check, starting with those of trial 0. `directory` is the study's."""
        return [self.defaults]

    def list_searched_names(self, directory: Path) -> list[str]:
        return list(self.distributions)

    def get_searched_values(self, directory: Path) -> dict[str, tuple[Any, ...]]:
        """Return the values of each hyperparameter with which the preflight check tests whether it has an effect."""
        return {name: get_extremes(distribution) for name, distribution in self.distributions.items()}

    def get_default(self, name: str, distribution: BaseDistribution) -> Any:
        """Return the value that trial 0 takes from `distribution`."""
        return self.defaults[name]

    def get_job_params(self, trial: FrozenTrial) -> dict[str, Any]:
        """Return the params that `trial` trains with, including those that are not searched."""
        return {**self.defaults, **trial.user_attrs.get(PARAMS_KEY, trial.params)}

    def describe(self) -> dict[str, Any]:
        """Return each distribution as text, and the value of each hyperparameter that is not searched."""
        return self.defaults | {name: format_distribution(value) for name, value in self.distributions.items()}


def _suggest_value(trial: Trial, name: str, distribution: Any) -> None:
    if isinstance(distribution, CategoricalDistribution):
        trial.suggest_categorical(name, distribution.choices)
    else:
        suggest: Any = trial.suggest_int if isinstance(distribution, IntDistribution) else trial.suggest_float
        suggest(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)


def build_distribution(name: str, dimension: Mapping[str, Any], log: bool | None) -> BaseDistribution:
    """Convert an entry of `Settings.space`. A range with two integer bounds is a range of integers."""
    try:
        if "choices" in dimension:
            return CategoricalDistribution(dimension["choices"])
        low, high, step = dimension["low"], dimension["high"], dimension["step"]
        if isinstance(low, int) and isinstance(high, int):
            return IntDistribution(low, high, bool(log), 1 if step is None else int(step))
        return FloatDistribution(low, high, bool(log), step)
    except ValueError as error:
        raise InputError(f"`space.{name}` is invalid: {error}") from None


def check_grid(distributions: Mapping[str, BaseDistribution]) -> None:
    for name, distribution in distributions.items():
        if math.isinf(count_values(distribution)):
            raise InputError(
                f"`sampler='grid'` requires choices or a step, but `space.{name}` is the continuous range "
                f"{format_distribution(distribution)}. Two numbers are choices only as `{{'choices': [a, b]}}`."
            )


def format_distribution(distribution: Any) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return str(list(distribution.choices))
    default_step = 1 if isinstance(distribution, IntDistribution) else None
    scale = ", log" if distribution.log else ""
    step = "" if distribution.step == default_step else f", step {distribution.step}"
    return f"({distribution.low}, {distribution.high}{scale}{step})"


def clip_value(distribution: Any, value: Any) -> Any:
    """Return `value` if it is in `distribution`. Otherwise return the first choice, or the nearest step below it."""
    if isinstance(distribution, CategoricalDistribution):
        return value if value in distribution.choices else distribution.choices[0]
    value = min(max(value, distribution.low), distribution.high)
    if step := distribution.step:
        return distribution.low + math.floor((value - distribution.low) / step + 1e-9) * step
    return float(value)


def get_extremes(distribution: Any) -> tuple[Any, ...]:
    """Return the bounds of a range, or all choices."""
    if isinstance(distribution, CategoricalDistribution):
        return tuple(distribution.choices)
    return distribution.low, distribution.high


def get_midpoint(distribution: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[0]
    low, high = distribution.low, distribution.high
    return clip_value(distribution, math.sqrt(low * high) if distribution.log else (low + high) / 2)


_SAMPLE_COUNT, _MAX_EXAMPLE_COUNT = 64, 16
_EXAMPLES_FILE = "space_examples.json"


@dataclass(frozen=True, kw_only=True)
class FunctionSpace(SearchSpace):
    """A search space that the user's `space(trial)` function defines.

    `distributions` is empty, and `defaults` holds the values of the hyperparameters that the function omits.
    """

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
        params = _convert_to_json(dict(returned) if isinstance(returned, Mapping) else trial.params)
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

    return dict(json.loads(json.dumps(params, default=convert_value)))
