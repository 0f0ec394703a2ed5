"""A snapshot of a search, from which it continues as if it had not been interrupted."""

import ast
import copy
import copyreg
import io
import json
import pickle
import random
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution, distribution_to_json, json_to_distribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from sealtune.errors import SealtuneError
from sealtune_objectives.atomic_write import write_atomic

_FORMAT = 2
_CHOICES_KEY = "sealtune.choices"
"""In a trial's `system_attrs`: the `repr` of each param's choices that include containers, which JSON may change."""


class StatePickler(pickle.Pickler):
    """Pickles a lock as a new one, because Optuna's genetic samplers hold one."""

    dispatch_table = copyreg.dispatch_table | {type(threading.Lock()): lambda _: (threading.Lock, ())}


@dataclass(frozen=True)
class PickledState:
    """The state of a sampler or a pruner."""

    initial_digest: str
    """Identifies the object as the user passed it, before any trial changed it."""
    data: str
    """Its pickle in Base64, or empty if it cannot be pickled."""


@dataclass(frozen=True)
class SearchState:
    trials: list[FrozenTrial] = field(default_factory=list)
    """Every trial, in order of number. The file holds only those that Optuna's storage lacks."""
    progress: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The scheduler's record of each running trial, by trial number."""
    user_attrs: dict[str, Any] = field(default_factory=dict)
    system_attrs: dict[str, Any] = field(default_factory=dict)
    pickles: dict[str, PickledState] = field(default_factory=dict)
    """The states of `sampler` and `pruner`."""
    ended_trial_count: int = 0
    """The requested `trials` if the search ended early, by covering its space or by `study.stop`; otherwise 0."""
    random_states: dict[str, Any] = field(default_factory=dict)
    """What format 1 has in place of `pickles`: the state of each random generator of the sampler."""


def write_search_state(path: Path, state: SearchState) -> None:
    trials = list(map(_encode_trial, state.trials))
    pickles = {setting: asdict(pickled) for setting, pickled in state.pickles.items()}
    write_atomic(path, json.dumps(vars(state) | {"format": _FORMAT, "trials": trials, "pickles": pickles}).encode())


def read_search_state(path: Path) -> SearchState:
    if not path.exists():
        return SearchState()
    values = json.loads(path.read_bytes())
    if (version := values.pop("format", 1)) > _FORMAT:
        raise SealtuneError(f"{path} has format {version}, but this release reads up to {_FORMAT}. Upgrade sealtune.")
    trials = [restore_choices(_decode_trial(trial)) for trial in values["trials"]]
    pickles = {setting: PickledState(**pickled) for setting, pickled in values.get("pickles", {}).items()}
    return replace(SearchState(**values), trials=trials, pickles=pickles)


def restore_format_1_sampler(sampler: BaseSampler, random_states: dict[str, Any]) -> None:
    """Assign `random_states` to the generators of `sampler`, which pickling visits in the same order."""
    generators: list[Any] = []

    class GeneratorCollector(StatePickler):
        def persistent_id(self, value: Any) -> bool | None:
            if isinstance(value, np.random.RandomState | np.random.Generator | random.Random):
                generators.append(value)
                return True
            return None

    if not any(key.startswith(f"{type(sampler).__name__}.") for key in random_states):
        return
    with suppress(Exception):  # the user's class can raise any exception
        GeneratorCollector(io.BytesIO()).dump(sampler)
    if [type(generator).__name__ for generator in generators] != [key.split(":")[-1] for key in random_states]:
        sampler.reseed_rng()
        return
    for generator, state in zip(generators, random_states.values(), strict=True):
        if isinstance(generator, np.random.RandomState):
            generator.set_state(tuple(state))
        elif isinstance(generator, random.Random):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.bit_generator.state = state


def format_container_choices(distributions: dict[str, Any]) -> dict[str, str]:
    """Return the `repr` of the choices of each categorical distribution that has a container among them."""
    return {
        name: repr(distribution.choices)
        for name, distribution in distributions.items()
        if isinstance(distribution, CategoricalDistribution)
        and any(isinstance(choice, tuple | list | dict) for choice in distribution.choices)
    }


def convert_choices_to_json(trial: FrozenTrial) -> FrozenTrial:
    """Return `trial` as Optuna's storage reads it back. The storage rejects choices that differ from those it read."""
    if not format_container_choices(trial.distributions):
        return trial
    return _decode_trial(json.loads(json.dumps(_encode_trial(trial))))


def restore_choices(stored: FrozenTrial) -> FrozenTrial:
    """Reverse `convert_choices_to_json`, so that the params equal the choices of the `space` function again."""
    if _CHOICES_KEY not in stored.system_attrs:
        return stored
    trial = copy.deepcopy(stored)
    for name, text in stored.system_attrs[_CHOICES_KEY].items():
        index = stored.distributions[name].to_internal_repr(stored.params[name])
        trial.distributions[name] = CategoricalDistribution(ast.literal_eval(text))
        trial.params[name] = trial.distributions[name].to_external_repr(index)
    return trial


def _encode_trial(trial: FrozenTrial) -> dict[str, Any]:
    choices = format_container_choices(trial.distributions)
    return {
        "number": trial.number,
        "state": trial.state.name,
        "value": trial.value,
        "times": [time and time.isoformat() for time in (trial.datetime_start, trial.datetime_complete)],
        "params": trial.params,
        "distributions": {name: distribution_to_json(value) for name, value in trial.distributions.items()},
        "user_attrs": trial.user_attrs,
        "system_attrs": trial.system_attrs | ({_CHOICES_KEY: choices} if choices else {}),
        "intermediate_values": list(trial.intermediate_values.items()),
    }


def _decode_trial(values: Any) -> FrozenTrial:
    start_time, end_time = (text and datetime.fromisoformat(text) for text in values.pop("times"))
    values["state"] = TrialState[values["state"]]
    values["distributions"] = {name: json_to_distribution(text) for name, text in values["distributions"].items()}
    values["intermediate_values"] = dict(values["intermediate_values"])
    return FrozenTrial(**values, datetime_start=start_time, datetime_complete=end_time, trial_id=-1)
